"""Cross-validation folds that keep the promises of a set's own split, for `store.folds` and `compare`."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from featurestore.analysis.examples import Examples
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
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.files import StoredFile
from featurestore.transforms.fitting import quietly

_MOST_FOLDS = 1_000


@surviving_gc
def folds(backend: Backend, build: Build, count: int) -> list[TrainingData]:
    """The folds of a build's train rows, each fitted on its own. Their files last as long as any of them is in use."""
    within("n", count, 2, _MOST_FOLDS)
    key, folder, own = build.manifest.set_key, TemporaryDirectory(), dict[StoredFile, Path]()
    with start_job(backend) as job, about(f"set {build.manifest.set}"):
        job.load([key])
        job.read_as_built(build.manifest)
        whole = whole_set(job, key)
        train, classes = whole.split("train"), None
        if len(whole.label) == 1 and is_of_classes(build, label := undictionary(whole.values(whole.label, train))[0]):
            classes = codes(label)
        positions, manifests = np.flatnonzero(train), []
        for number, fold in enumerate(cut_folds(whole, train, classes, count, 0)[1], 1):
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


def cut_folds(
    examples: Examples, rows: Mask, classes: Codes | None, count: int, seed: int | None
) -> tuple[str, list[Fold]]:
    """How the folds were cut, and the folds, as positions among `rows`. With no `seed`, rows are not shuffled."""
    layout, binder = examples.fitted.layout, examples.fitted.binder
    # An unsplit set may hold history of its label, which is safe only if every fold is fitted on the past.
    if layout.split.method in ("time", "none") and (time := time_column(binder, layout.source)):
        values = examples.values({"time": time}, rows)[0]
        times = conform(values, "timestamp").cast(pa.int64()).to_numpy()
        known = np.max([times, *(label_known(node, values) for _, node in examples.fitted.outcomes())], axis=0)
        return "by time", _by_time(times, known, count, microseconds(layout.split.gap) if layout.split.gap else 0)
    by = {reference: layout.single(binder, reference) for reference in layout.split.by}
    by |= {link.part or link.key.name: binder.single("", link) for link in examples.fitted.review.fold_by}
    groups = group_numbers(examples.values(by, rows).columns) if by else None
    size = int(np.count_nonzero(rows))
    if (units := size if groups is None else int(groups.max()) + 1) < count:
        raise DataError(f"train has {counted(units, 'group' if by else 'row')}, too few for {count} folds.")
    if classes is not None and (largest := np.bincount(classes).max()) < count:
        raise DataError(f"the largest class has {counted(largest, 'train row')}, too few for {count} folds.")
    plain, stratified = (GroupKFold, StratifiedGroupKFold) if by else (KFold, StratifiedKFold)
    splitter = (plain if classes is None else stratified)(count, shuffle=seed is not None, random_state=seed)
    with quietly():  # of a class that is too rare to be in every fold
        folds = [Fold(*each) for each in splitter.split(np.zeros(size), classes, groups)]
    words = ["stratified" * (classes is not None), f"by {', '.join(by)}" * bool(by), "shuffled" * (seed is not None)]
    return ", ".join(filter(None, words)) or "in order", folds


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
