"""Cross-validation folds that keep the promises of a set's own split, for `store.folds`, `compare` and `cv`."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.model_selection import BaseCrossValidator, GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from featurestore.analysis.examples import Examples, label_values, source_positions
from featurestore.analysis.result import within
from featurestore.build.builds import describe
from featurestore.build.dataset import TrainingData
from featurestore.build.fitting import Fold
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.build.materialize import Materializer
from featurestore.build.ranking.columns import (
    Codes,
    codes,
    floats,
    holds_classes,
    is_number,
    label_holds_classes,
    undictionary,
)
from featurestore.definitions.joins import time_column
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.durations import microseconds
from featurestore.engine.history.timing import label_known
from featurestore.engine.keys import group_numbers
from featurestore.errors import DataError, about, counted
from featurestore.expr.arrow import Mask, conform
from featurestore.expr.plan import ROW
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.files import StoredFile
from featurestore.transforms.fitting import quietly

MOST_FOLDS = 1_000


@surviving_gc
def folds(backend: Backend, build: Build, count: int) -> list[TrainingData]:
    """The folds of a build's train rows, each fitted on its own. Their files last as long as any of them is in use."""
    within("n", count, 2, MOST_FOLDS)
    key, folder, own = build.manifest.set_key, TemporaryDirectory(), dict[StoredFile, Path]()
    with start_job(backend) as job, about(f"set {build.manifest.set}"):
        job.load([key])
        job.read_as_built(build.manifest)
        whole = whole_set(job, key)
        train, classes = whole.split("train"), None
        if len(whole.label) == 1 and is_of_classes(build, label := undictionary(whole.values(whole.label, train))[0]):
            classes = codes(label)
        positions, manifests = np.flatnonzero(train), []
        for number, fold in enumerate(Folding.of(whole, train).cut(classes, count, 0), 1):
            with about(f"fold {number}"):
                in_source = Fold(positions[fold.train], positions[fold.test])
                manifest, _ = Materializer(job, key, f"{build.id}-fold-{number}-of-{count}", in_source).run()
            manifests.append((manifest, job.staging.add_json("manifests", manifest.model_dump_json())))
        for file in {each for manifest, own_file in manifests for each in (*manifest.files(), own_file)}:
            if (path := job.staging.path(file)).is_relative_to(job.staging.folder):
                own[file] = Path(shutil.move(path, Path(folder.name, path.name)))

    def locate(file: StoredFile, _keeps_alive: object = folder) -> Path:
        return own.get(file) or backend.files.path(file)

    threads = backend.settings.threads
    return [TrainingData(Build(file, locate), describe(manifest, None), threads) for manifest, file in manifests]


def whole_set(job: Job, key: Key) -> Examples:
    """A set's rows with its outliers, which only each fold's train rows lose: a model is scored on them, as in test."""
    layout = SetLayout(job.graph, key)
    drop = layout.settings.drop.model_copy(update={"outliers": None})
    layout.settings = layout.settings.model_copy(update={"drop": drop})
    return Examples.of(job, layout)


def is_of_classes(build: Build, label: pa.ChunkedArray) -> bool:
    """Whether a label holds classes, and not a quantity."""
    if not is_number(label):
        return not (pa.types.is_temporal(label.type) or pa.types.is_list(label.type))
    # A plan can be slow to load, so it is asked last.
    return not (floats(label) % 1).any() and (holds_classes(label) or label_holds_classes(build.plan, label))


@dataclass(frozen=True)
class Folding:
    """What the folds of some of a set's rows must keep to: their order in time, or their groups, or nothing."""

    size: int
    # Each row's time, the time at which its label is known, and the set's `gap`.
    times: Codes | None = None
    known: Codes | None = None
    gap: int = 0
    # Each row's group, and the columns that make the groups.
    groups: Codes | None = None
    by: tuple[str, ...] = ()

    @classmethod
    def of(cls, examples: Examples, rows: Mask) -> Self:
        layout, binder, size = examples.fitted.layout, examples.fitted.binder, int(np.count_nonzero(rows))
        # An unsplit set may hold history of its label, which is safe only if every fold is fitted on the past.
        if layout.split.method in ("time", "none") and (time := time_column(binder, layout.source)):
            values = examples.values({"time": time}, rows)[0]
            times = conform(values, "timestamp").cast(pa.int64()).to_numpy()
            known = np.max([times, *(label_known(node, values) for _, node in examples.fitted.outcomes())], axis=0)
            return cls(size, times, known, microseconds(layout.split.gap) if layout.split.gap else 0)
        by = {reference: layout.single(binder, reference) for reference in layout.split.by}
        by |= {link.part or link.key.name: binder.single("", link) for link in examples.fitted.review.fold_by}
        return cls(size, groups=group_numbers(examples.values(by, rows).columns) if by else None, by=tuple(by))

    @property
    def is_by_time(self) -> bool:
        return self.times is not None

    def take(self, rows: Codes) -> Self:
        """The folding of some of the rows, given by their positions."""
        times, known, groups = (None if each is None else each[rows] for each in (self.times, self.known, self.groups))
        return replace(self, size=len(rows), times=times, known=known, groups=groups)

    def describe(self, *, stratified: bool, shuffled: bool) -> str:
        words = ["stratified" * stratified, f"by {', '.join(self.by)}" * bool(self.by), "shuffled" * shuffled]
        return "by time" if self.is_by_time else ", ".join(filter(None, words)) or "in order"

    def cut(self, classes: Codes | None, count: int, seed: int | None) -> list[Fold]:
        """The folds, as positions among the rows. With no `seed`, rows are not shuffled."""
        if self.times is not None and self.known is not None:
            return _by_time(self.times, self.known, count, self.gap)
        if (units := self.size if self.groups is None else len(np.unique(self.groups))) < count:
            raise DataError(f"train has {counted(units, 'group' if self.by else 'row')}, too few for {count} folds.")
        if classes is not None and (largest := np.bincount(classes).max()) < count:
            raise DataError(f"the largest class has {counted(largest, 'train row')}, too few for {count} folds.")
        plain, stratified = (GroupKFold, StratifiedGroupKFold) if self.by else (KFold, StratifiedKFold)
        splitter = (plain if classes is None else stratified)(count, shuffle=seed is not None, random_state=seed)
        with quietly():  # of a class that is too rare to be in every fold
            return [Fold(*each) for each in splitter.split(np.zeros(self.size), classes, self.groups)]


class SetFolds(BaseCrossValidator):  # type: ignore[misc]
    """A scikit-learn splitter for rows from a transformer's `xy`, or any part of them. Get one from its `cv`."""

    def __init__(self, examples: Examples, count: int, seed: int) -> None:
        within("n", count, 2, MOST_FOLDS)
        within("seed", seed, 0, 2**32 - 1)
        members = examples.split(None)
        self._positions, self._folding = np.flatnonzero(members), Folding.of(examples, members)
        self._count, self._seed = count, seed

    def __repr__(self) -> str:
        return f"<{self._count} folds, {self._folding.describe(stratified=False, shuffled=True)}>"

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self._count

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[Fold]:
        """The positions in X to fit on and to score, for each fold. If y holds classes, the folds are stratified."""
        if groups is not None:
            raise DataError("these folds follow the set's own groups, so they take no `groups`. Set `by` on its split.")
        is_free = not (self._folding.is_by_time or self._folding.by)
        folding = Folding(len(X)) if is_free else self._folding.take(self._find(X))
        label = label_values(y, len(X)) if y is not None and np.ndim(y) == 1 else None
        classes = codes(label) if label is not None and holds_classes(label) else None
        return iter(folding.cut(classes, self._count, self._seed))

    def _find(self, X: Any) -> Codes:
        if (rows := source_positions(X)) is None or not np.isin(rows, self._positions).all():
            raise DataError(
                f"these folds need each row's group or time, which they find by the index '{ROW}' that `xy` gives. "
                "Keep that index on X, and call `cv` again if the source has changed."
            )
        return np.searchsorted(self._positions, rows)


def _by_time(times: Codes, known: Codes, count: int, gap: int) -> list[Fold]:
    """Each fold is scored on a stretch of time and fitted on the rows before it whose labels were `known` by then."""
    starts = np.sort(times)[np.arange(1, count + 1) * len(times) // (count + 1)]
    folds = [
        Fold(np.flatnonzero((times < start - gap) & (known <= start)), np.flatnonzero((times >= start) & (times < end)))
        for start, end in zip(starts, [*starts[1:], times.max() + 1], strict=True)
    ]
    if not all(len(fit) and len(scored) for fit, scored in folds):
        found = counted(len(np.unique(times)), "distinct time")
        raise DataError(f"train has {found}, too few or too uneven for {count} folds by time. Lower `folds`.")
    return folds
