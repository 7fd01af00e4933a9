"""A search from start to end: the rows that it may see, its rounds, the test, and the result."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from featurestore.analysis.discovery.candidates import Candidates, Family
from featurestore.analysis.discovery.definitions import FOUND, Candidate, Namer
from featurestore.analysis.discovery.proposal import Proposal
from featurestore.analysis.discovery.reach import Reach
from featurestore.analysis.discovery.search import Search, Task, Verdict, inputs, judge
from featurestore.analysis.discovery.trials import Trials
from featurestore.analysis.refits import Part, TrainRows
from featurestore.analysis.result import Analysis, FilePath, table_of, within
from featurestore.analysis.scoring import Scoring
from featurestore.build.dataset import TrainingData
from featurestore.build.fit import fit
from featurestore.build.fitting import Fold
from featurestore.build.job import Job
from featurestore.build.ranking.columns import Codes, codes, undictionary
from featurestore.definitions.binder import Binder
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.durations import microseconds
from featurestore.engine.keys import group_numbers
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, DefinitionError, FeatureStoreError, UnsuitableError, about, counted
from featurestore.expr.arrow import Floats
from featurestore.storage.backend import Backend
from featurestore.storage.draft import DraftBackend
from featurestore.transforms.fitting import quietly, without_autologging

_LEAST_ROWS = 100
_MOST_CLASSES = 50
_FOLDS = 3
_ROUNDS = 3
# A round ends when the model has turned down this many candidates in a row.
_PATIENCE = 7
# How many candidates each round computes at most, and how many of them share a pass.
_PER_ROUND, _PER_PASS = 1_000, 250
# What a row costs: the ranks and bins of every candidate, and one pass's values.
_BYTES_PER_ROW = 3 * _ROUNDS * _PER_ROUND + 12 * _PER_PASS
# In the test, rows are clustered into this many stretches of time, and in no fewer than the least.
_STRETCHES, _LEAST_CLUSTERS = 30, 10


@dataclass(frozen=True)
class Options:
    """The arguments of `FeatureStore.discover`."""

    budget: str | float
    max: int
    sample: int
    seed: int
    known: Sequence[str]
    exclude: Sequence[str]
    untimed: bool

    def __post_init__(self) -> None:
        within("max", self.max, 1, 1_000)
        within("sample", self.sample, _LEAST_ROWS, 10**9)
        within("seed", self.seed, 0, 2**32 - 1)
        if not self.seconds > 0:
            raise DefinitionError(f"`budget` must be a length of time, such as 90s or 5m, but is {self.budget}.")

    @property
    def seconds(self) -> float:
        if not isinstance(self.budget, str):
            return self.budget
        with about("`budget`"):
            return int(self.budget) if self.budget.isdecimal() else microseconds(self.budget) / 1e6


@dataclass(frozen=True, repr=False, kw_only=True)
class Discovery(Analysis):
    """What `discover` gives. Its `table` has a row for each candidate, with those that were kept first."""

    # The proposed features, and the name of the set that adds them. There are none unless they passed the test.
    features: list[str]
    training_set: str | None
    # The text of the definition file.
    definitions: str

    def __repr__(self) -> str:
        kept = self.table.iloc[: len(self.features)][["feature", "gain", "score"]]
        return "\n".join([self.title, *([repr(kept)] if self.features else []), *self.notes])


def discover(backend: Backend, data: TrainingData, options: Options, output: FilePath | None) -> Discovery:
    """Search for features to add to the set of a build, and write them to `output`."""
    target, manifest = _output_path(output) if output else None, data.stored.manifest
    head = backend.registry.versions.head(manifest.set_key)
    with about(f"set {manifest.set}"):
        if head.version.key != manifest.set_key or manifest.as_of:
            raise DefinitionError(f"discover adds to a set as it is today. Name it as '{manifest.set.name}'.")
        if len(data.labels) != 1:
            found = len(data.labels) or "none"
            raise UnsuitableError(f"discover needs a `label` of one column to predict, but it has {found}.")
    # The model is fitted hundreds of times on few columns, where more threads only wait for each other.
    with closing(DraftBackend.of(backend)) as draft, without_autologging(), quietly(), threadpool_limits(1, "openmp"):
        run = _Run(draft, data, options)
        search = run.search()
        proposal = Proposal(manifest.set.name, head.settings, run.task.metric, search.start, search.steps)
        proposal = replace(proposal, verdict=run.test(proposal) if search.steps else None)
    tried = f"{counted(len(search.screened), 'candidate')} were screened, and {len(search.tried):,} given to the model."
    text = proposal.text(notes := [tried, *run.notes])
    if target:
        _write(target, text)
    features = [each.name for each in proposal.candidates] if proposal.passes else []
    verdict = proposal.verdict._asdict() if proposal.verdict else dict.fromkeys(Verdict._fields)
    return Discovery(
        name="discover",
        title=f"Found {counted(len(features), 'feature')} for {manifest.set}",
        arrow=table_of(_log(search, run.trials.refused, passes=proposal.passes)),
        settings=vars(options),
        summary={"metric": run.task.metric, **verdict, "features": features},
        builds=[data.build],
        draw=proposal.draw,
        notes=[proposal.conclusion, *notes],
        features=features,
        training_set=proposal.name if features else None,
        definitions=text,
    )


class _Run:
    """The train rows of one build, of which a part is held out for the test and the rest is searched."""

    def __init__(self, draft: Backend, data: TrainingData, options: Options) -> None:
        self._draft, self._options, self._deadline = draft, options, time.monotonic() + options.seconds
        most = min(options.sample, max(draft.settings.memory_limit // 2 // _BYTES_PER_ROW, 10 * _LEAST_ROWS))
        self._rows = rows = _with_every_column(TrainRows.of(draft, data, most, len(data.features), options.seed))
        self.notes, self._offered = list(rows.notes), set[Candidate]()
        with about(f"set {rows.name}"):
            if len(rows.y) < _LEAST_ROWS:
                raise DataError(
                    f"discover needs {_LEAST_ROWS} train rows to tell a gain from chance, but it has {len(rows.y)}."
                )
            has_classes = Scoring("boosting").classifies(rows)
            self.task = Task(pd.Index(rows.y.unique()).sort_values() if has_classes else None)
            if has_classes and rows.y.nunique() > _MOST_CLASSES:
                raise UnsuitableError(
                    f"its label has {rows.y.nunique():,} classes, and discover takes {_MOST_CLASSES}. "
                    "Merge the rare ones with `rare`."
                )
            self._held_out = rows.folds(_FOLDS + 1, options.seed, stratify=False)[-1]
            searched = self._held_out.train
            classes = codes(rows.label.take(searched)) if has_classes else None
            self._folds = rows.folding.take(searched).cut(classes, _FOLDS, options.seed)
        self.trials = Trials(draft, rows, searched, self._folds)

    def search(self) -> Search:
        rows, searched = self._rows, self._held_out.train
        y, weights = rows.y.iloc[searched], None if rows.weights is None else rows.weights[searched]
        self._draft.progress("Scoring the set as it is", 0, 0)
        search = Search(self.task, y, weights, self._folds, self._base())
        with rows.recipe.job() as job:
            reach = self._reach(job)
            is_flag = pd.api.types.is_numeric_dtype(y) and y.nunique() <= 2
            classes = [] if self.task.classes is None or is_flag else y.value_counts().index.tolist()
            candidates = Candidates(reach, classes)
            self.notes += reach.notes
            for number in range(1, _ROUNDS + 1):
                kept, residuals = len(search.steps), search.residuals()
                families = candidates.around(search.best(12), residuals) if number > 1 else candidates.broad(residuals)
                self._offer(search, families, number)
                if not search.screened and not self._is_late():
                    raise DataError(self._nothing_to_search())
                # The first round leaves room for what the later ones make of its finds.
                self._choose(search, self._options.max if number > 1 else (self._options.max + 1) // 2)
                is_stuck = number > 1 and len(search.steps) == kept
                if is_stuck or search.columns == self._options.max or self._is_late():
                    break
        if self._is_late():
            self.notes.append("The search stopped at its budget, with the best so far.")
        if refused := len(self.trials.refused):
            self.notes.append(f"The leak rules or the data ruled out {counted(refused, 'candidate')}.")
        return search

    def test(self, proposal: Proposal) -> Verdict:
        """Fit the set with and without the proposals on the searched rows, and score both on the rest."""
        self._draft.progress("Testing on rows that the search never saw", 0, 0)
        rows, held_out = self._rows, self._held_out
        own = rows.recipe.versions[rows.recipe.key].settings
        recipe = self.trials.register(proposal.candidates, replace(proposal, settings=own).new_settings)
        with recipe.job() as job:
            fit(job, SetLayout(job.graph, recipe.key))  # some leak rules need all the rows of a build
            after = replace(rows, recipe=recipe).refit(job, held_out)[1:]
        with rows.recipe.job() as job:
            before = self._parts(job, held_out)
            clusterings = [each for each in self._clusterings(job) if len(np.unique(each)) >= _LEAST_CLUSTERS]
        if rows.folding.groups is not None:
            clusterings.append(rows.folding.groups[held_out.test])
        return judge(self.task, before, after, clusterings)

    def _clusterings(self, job: Job) -> Iterator[Codes]:
        """The held-out rows by their key, and by their time."""
        rows, scored, source = self._rows, self._held_out.test, self._rows.recipe.layout().source
        binder = Binder(job.graph, job.snapshot_of)
        if key := [binder.source_column(source, name).id for name in job.graph.source(source).key]:
            yield group_numbers(rows.raw.select(key).take(scored).columns)
        if rows.folding.times is not None:
            times = rows.folding.times[scored]
            yield np.searchsorted(np.sort(times), times) * _STRETCHES // len(times)

    def _parts(self, job: Job, fold: Fold, rows: TrainRows | None = None) -> Sequence[Part]:
        """What the set's own features are for the two parts of a fold."""
        rows = rows or self._rows
        if rows.data.features:
            return rows.refit(job, fold)[1:]
        weights = [None if rows.weights is None else rows.weights[each] for each in fold]
        return [Part(pd.DataFrame(index=each), rows.y.iloc[each], w) for each, w in zip(fold, weights, strict=True)]

    def _base(self) -> list[list[Floats]]:
        """The set's own features in each fold. Every train row stays, so that candidates line up with them."""
        rows, searched = self._rows, self._held_out.train
        if rows.data.features:
            settings = rows.recipe.versions[rows.recipe.key].settings
            whole = {name: value for name, value in settings.items() if name not in ("drop", "resample")}
            rows = replace(rows, recipe=self.trials.register([], whole))
        with rows.recipe.job() as job:
            parts = [self._parts(job, Fold(searched[train], searched[test]), rows) for train, test in self._folds]
        return [[_as_numbers(X) for X in inputs(*each)] for each in parts]

    def _reach(self, job: Job) -> Reach:
        versions, layout, options = self._draft.registry.versions, self._rows.recipe.layout(), self._options
        sources = sorted(head.version.key for head in versions.heads("source") if not head.archived)
        job.load(sources)
        sources = [each for each in sources if each.name not in options.exclude and self._can_read(job, each)]
        used = [key.name for key in self._rows.recipe.versions]
        columns = [name for each in sources for name in job.snapshot_of(each).columns]
        namer = Namer(versions.heads("feature"), [*used, *columns, *self._rows.data.features])
        names = {head.version.key.name for head in versions.heads("source")} - {layout.source.name}
        exclude = [each for each in options.exclude if each not in names]
        positions = self._rows.positions[self._held_out.train]
        layout = SetLayout(job.graph, layout.key)
        return Reach(
            job, layout, namer, sources, positions, known=options.known, exclude=exclude, untimed=options.untimed
        )

    def _can_read(self, job: Job, source: Key) -> bool:
        """The store may hold sources of other projects, whose data is not at hand."""
        try:
            job.snapshot_of(source)
        except FeatureStoreError:
            self.notes.append(f"Source '{source.name}' cannot be read, and was left out.")
            return False
        return True

    def _offer(self, search: Search, families: Iterable[Family], number: int) -> None:
        """Compute and screen the candidates that are new, many to a pass."""
        own, passes, count = set(self._rows.recipe.layout().settings.features), list[list[Family]](), 0
        for family in families:
            if self._is_late():
                break
            if count >= _PER_ROUND:
                self.notes.append(f"Round {number} stopped at {count:,} candidates. Narrow it with --exclude.")
                break
            new = [each for each in dict.fromkeys(family) if each not in self._offered]
            if count // _PER_PASS >= len(passes):
                passes.append([])
            passes[-1] += [new] if new else []
            self._offered.update(new)
            count += len(new)
        for done, each_pass in enumerate(passes):
            if self._is_late():
                break
            self._draft.progress(f"Round {number}: computing {count:,} candidates", done, len(passes))
            search.offer(self.trials.compute(each_pass), own)

    def _choose(self, search: Search, most: int) -> None:
        failures = 0
        # Whatever was computed gets one trial, however late it is.
        while failures < _PATIENCE and not (self._is_late() and search.tried):
            self._draft.progress("Choosing features", search.columns, self._options.max)
            if (kept := search.try_next(most - search.columns)) is None:
                return
            failures = 0 if kept else failures + 1

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline

    def _nothing_to_search(self) -> str:
        why = [*self.notes, *list(self.trials.refused.values())[:1]]
        return " ".join(
            [
                "there is nothing to search: its rows have no column to make a new feature of, and reach no other "
                "source. Give each source the `key` that the rows share with it.",
                *why,
            ]
        )


def _with_every_column(rows: TrainRows) -> TrainRows:
    """With all the raw columns of their source, since a candidate may read any."""
    with rows.recipe.job() as job:
        source, binder = rows.recipe.layout().source, Binder(job.graph, job.snapshot_of)
        every = (binder.raw_column(source, name) for name in job.snapshot_of(source).columns)
        columns = {each.id: each for each in every if each.id not in rows.raw.column_names}
        chosen = np.zeros(len(frame := job.frame_of(source)), bool)
        chosen[rows.positions] = True
        raw, added = rows.raw, undictionary(Rows(frame, {}, job.resources, chosen).collect(columns))
    for id in columns:
        raw = raw.append_column(id, added[id])
    return replace(rows, raw=raw)


def _as_numbers(X: pd.DataFrame) -> Floats:
    levels = {name: X[name].cat.codes for name in X.select_dtypes("category")}
    return np.asarray(X.assign(**levels).to_numpy(np.float64, na_value=np.nan))


def _log(search: Search, refused: dict[Candidate, str], *, passes: bool) -> Iterator[dict[str, Any]]:
    """A row for each candidate, saying how far it got."""
    steps = {step.candidate: step for step in search.steps}
    for each in dict.fromkeys([*steps, *search.tried, *search.screened, *refused]):
        step, kept = steps.get(each), "proposed" if passes else "failed the test"
        status = kept if step else "tried" if each in search.tried else "refused" if each in refused else "screened"
        yield {
            "feature": each.name,
            "gain": step and round(step.gain, 4),
            "score": step and round(step.score, 4),
            "status": status,
            "screening": search.screened.get(each),
            "loss_change": search.tried.get(each),
            "meaning": None if each in refused else each.describe(),
            "refusal": refused.get(each),
        }


def _output_path(output: FilePath) -> Path:
    """`output`, if definitions can be written there and nobody's own would be lost."""
    if (target := Path(output)).suffix.lower() not in (".yaml", ".yml"):
        raise DataError(f"discover writes definitions, so end the name '{target.name}' with .yaml.")
    if not target.parent.is_dir():
        raise DataError(f"cannot write {target}: there is no folder {target.parent}.")
    if target.is_dir() or (target.exists() and not target.read_bytes().startswith(f"# {FOUND}".encode())):
        raise DataError(f"{target} exists, and discover did not write it. Name another file.")
    return target


def _write(target: Path, text: str) -> None:
    try:
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise DataError(f"cannot write {target}: {error.strerror or error}.") from None
