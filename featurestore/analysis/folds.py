"""Cross-validation folds that keep the promises of a set's own split."""

import warnings

import numpy as np
import pyarrow as pa
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from featurestore.analysis.examples import Examples
from featurestore.build.ranking.columns import Codes
from featurestore.definitions.joins import time_column
from featurestore.durations import microseconds
from featurestore.engine.keys import group_numbers
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import Mask, conform

# The positions of the rows to fit on, and of those to score.
Fold = tuple[Codes, Codes]


def cut_folds(
    examples: Examples, rows: Mask, classes: Codes | None, count: int, seed: int | None
) -> tuple[str, list[Fold]]:
    """How the folds were cut, and the folds. With no `seed`, rows are not shuffled."""
    layout, binder = examples.fitted.layout, examples.fitted.binder
    # An unsplit set may hold history of its label, which is safe only if every fold is fitted on the past.
    if layout.split.method in ("time", "none") and (time := time_column(binder, layout.source)):
        times = conform(examples.values({"time": time}, rows)[0], "timestamp").cast(pa.int64()).to_numpy()
        return "by time", _by_time(times, count, microseconds(layout.split.gap) if layout.split.gap else 0)
    by = {reference: layout.single(binder, reference) for reference in layout.split.by}
    groups = group_numbers(examples.values(by, rows).columns) if by else None
    size = int(np.count_nonzero(rows))
    if (units := size if groups is None else int(groups.max()) + 1) < count:
        raise DataError(f"train has {counted(units, 'group' if by else 'row')}, too few for {count} folds.")
    if classes is not None and (largest := np.bincount(classes).max()) < count:
        raise DataError(f"the largest class has {counted(largest, 'train row')}, too few for {count} folds.")
    plain, stratified = (GroupKFold, StratifiedGroupKFold) if by else (KFold, StratifiedKFold)
    splitter = (plain if classes is None else stratified)(count, shuffle=seed is not None, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # of a class that is too rare to be in every fold
        folds = list(splitter.split(np.zeros(size), classes, groups))
    words = ["stratified" * (classes is not None), f"by {', '.join(by)}" * bool(by), "shuffled" * (seed is not None)]
    return ", ".join(filter(None, words)) or "in order", folds


def _by_time(times: Codes, count: int, gap: int) -> list[Fold]:
    """Each fold is scored on a stretch of time and fitted on all before it. Rows of one time stay together."""
    starts = np.sort(times)[np.arange(1, count + 1) * len(times) // (count + 1)]
    folds = [
        (np.flatnonzero(times < start - gap), np.flatnonzero((times >= start) & (times < end)))
        for start, end in zip(starts, [*starts[1:], times.max() + 1], strict=True)
    ]
    if not all(len(fit) and len(scored) for fit, scored in folds):
        found = counted(len(np.unique(times)), "distinct time")
        raise DataError(f"train has {found}, too few or too uneven for {count} folds by time. Lower `folds`.")
    return folds
