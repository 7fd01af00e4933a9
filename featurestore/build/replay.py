"""A build's rows again, from its own snapshots and its stored plan. Today's data plays no part."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.build.apply import Placement, apply, history
from featurestore.build.builds import describe
from featurestore.build.dataset import TrainingData
from featurestore.build.fit import draws, drop_outliers, fit
from featurestore.build.job import Job, start_job
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.engine.history.timing import with_completeness
from featurestore.engine.local import OUT, LocalEngine, Splits
from featurestore.engine.streams import side_by_side
from featurestore.expr.arrow import Mask
from featurestore.expr.history import History
from featurestore.expr.nodes import DRAW, Column, column
from featurestore.expr.plan import ROW, SPLIT, SPLITS, SYNTHETIC, Output, Plan, upstream
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.manifest import Snapshot

POSITION, SIDE = column(ROW, "int"), column(SPLIT, "string")
# Columns that are read together, so that a wide build takes no more memory than a narrow one.
COLUMNS_AT_ONCE = 64


class Replay:
    """The rows of a build's set before any resampling, in the source's order. A mask covers all the source's rows.

    Ask for streams from one thread. Each may then be read in another.
    """

    def __init__(self, job: Job, build: Build) -> None:
        self.job, self.build, self.manifest = job, build, build.manifest
        self.plan = _as_complete(build.plan, self.manifest.complete_until)
        self.table = TrainingData(build, describe(self.manifest, None), job.backend.settings.threads)
        self.is_resampled = SYNTHETIC in self.manifest.names("bookkeeping")
        self.definitions = self.plan.definitions(new_rows=False)
        self._names = {each.id: each.name for each in self.manifest.columns}
        job.read_as_built(self.manifest)
        self.events_of = history(job, self.plan)

    @cached_property
    def layout(self) -> SetLayout:
        self.job.load([key := self.manifest.set_key])
        return SetLayout(self.job.graph, key)

    @property
    def snapshot(self) -> Snapshot:
        """That of the source whose rows are the set's."""
        return self.job.snapshots[self.layout.source]

    @cached_property
    def splits(self) -> Splits:
        if self.is_resampled and not self.manifest.erased:  # its table lacks some train rows, and repeats others
            return fit(self.job, self.layout, until=drop_outliers).local.splits
        splits: Splits = np.full(self.manifest.source_rows, OUT, np.int8)
        for batch in self.table.batches(columns=[ROW, SPLIT]):
            batch = batch.drop_null()  # a synthetic row has no position
            splits[batch[ROW].to_numpy()] = pc.index_in(batch[SPLIT], pa.array(SPLITS)).to_numpy()
        return splits

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.splits != OUT))

    @cached_property
    def local(self) -> LocalEngine:
        """Every row of the source, divided as the build divided them."""
        rows = self.job.rows_of(self.job.versions_of(self.layout.key, self.layout.source))
        placement = Placement(self.splits, partial(draws, self.layout.split, self._fold_by()))
        return apply(self.job, self.plan, rows, placement)

    def has(self, columns: Iterable[Column]) -> bool:
        """Whether the set's rows have these columns. Some exist only on the rows that history reads."""
        raws = (self.plan.raw.get(id) for id in upstream(columns, self.definitions) if id not in self.definitions)
        return all(raw.source_name == self.plan.source for raw in raws if raw)

    def is_stored(self, each: Column) -> bool:
        return each.id in self._names and not self.is_resampled

    def rows_in(self, splits: Collection[str] = SPLITS) -> Mask:
        return np.isin(self.splits, [SPLITS.index(split) for split in splits])

    def sample(self, most: int, splits: Collection[str] = SPLITS) -> Mask:
        """Every row or, if there are more, about `most` of them. It is the same rows each time."""
        chosen = self.rows_in(splits)
        count = np.count_nonzero(chosen)
        chosen[chosen.copy()] = np.random.default_rng(0).random(count) * count < most
        return chosen

    def read(self, columns: Mapping[str, Column], chosen: Mask | None = None) -> Iterator[pa.Table]:
        """Any of the plan's columns, `POSITION` and `SIDE`: from the table where it holds them, else computed."""
        stored = {name: each for name, each in columns.items() if self.is_stored(each)}
        computed = {name: each for name, each in columns.items() if name not in stored}
        parts = [(self._fetch, stored), (self.compute, computed)]
        return side_by_side([read(some, chosen) for read, some in parts if some])

    def read_as_new(self, columns: Mapping[str, Column], chosen: Mask) -> Iterator[pa.Table]:
        """As `read`, but a cross-fitted column has the value that a new row would get."""
        crossed = {name: each for name, each in columns.items() if self.is_cross_fitted(each)}
        plain = {name: each for name, each in columns.items() if name not in crossed}
        parts = [(self.read, plain), (self._compute_as_new, crossed)]
        return side_by_side([read(some, chosen) for read, some in parts if some])

    def compute(self, columns: Mapping[str, Column], chosen: Mask | None = None) -> Iterator[pa.Table]:
        return self._run(self.local, columns, chosen)

    def _compute_as_new(self, columns: Mapping[str, Column], chosen: Mask | None) -> Iterator[pa.Table]:
        return self._run(self._unfolded, columns, chosen)

    @cached_property
    def _unfolded(self) -> LocalEngine:
        return apply(self.job, self.plan, self.local.frame.without([DRAW.id]), Placement(self.splits))

    def is_cross_fitted(self, each: Column) -> bool:
        return DRAW.id in upstream([each], self.definitions)

    def _fetch(self, columns: Mapping[str, Column], chosen: Mask | None) -> Iterator[pa.Table]:
        names = [self._names[each.id] for each in columns.values()]
        wanted, done = None if chosen is None else chosen[self.splits != OUT], 0
        for batch in self.table.batches(columns=names):
            table = pa.table(batch).select(names).rename_columns(list(columns))
            here, done = slice(done, done + batch.num_rows), done + batch.num_rows
            yield table if wanted is None or wanted[here].all() else table.take(np.flatnonzero(wanted[here]))

    def _run(self, local: LocalEngine, columns: Mapping[str, Column], chosen: Mask | None) -> Iterator[pa.Table]:
        chosen = self.rows_in() if chosen is None else chosen
        computed = {name: each for name, each in columns.items() if each not in (POSITION, SIDE)}
        rows = local.rows(computed.values(), chosen)
        batches = rows.batches(rows.program(computed))
        return batches if len(computed) == len(columns) else self._placed(batches, columns, chosen)

    def _placed(self, batches: Iterator[pa.Table], columns: Mapping[str, Column], chosen: Mask) -> Iterator[pa.Table]:
        """The batches, with those of `columns` that say where a row is."""
        positions, done = np.flatnonzero(chosen), 0
        for batch in batches:
            here, done = positions[done : done + batch.num_rows], done + batch.num_rows
            own = {POSITION: pa.array(here), SIDE: pa.array(SPLITS).take(self.splits[here])}
            yield pa.table({name: own[each] if each in own else batch[name] for name, each in columns.items()})

    def _fold_by(self) -> list[Column]:
        if keys := self.manifest.choices.get("folds"):
            return [column(id, type) for id, type in keys.items()]
        binder = self.layout.binder(self.job.graph, self.job.snapshot_of)
        for step, output in self.plan.outputs.values():
            if step.kind == "feature":
                binder.adopt(Key("feature", step.name, step.hash), output)
        return [self.layout.single(binder, reference) for reference in self.layout.split.by]


def _as_complete(plan: Plan, until: Mapping[str, int]) -> Plan:
    """The plan, with the outcomes of some sources known `until` a given time, whatever their newest rows are."""

    def pinned(output: Output) -> Output:
        if not isinstance(node := output.expr, History) or node.source not in until:
            return output
        return replace(output, expr=with_completeness({"": node}, lambda _: until[node.source])[""])

    steps = (replace(step, outputs=tuple(map(pinned, step.outputs))) for step in plan.steps)
    return replace(plan, steps=tuple(steps)) if until else plan


@contextmanager
def replaying(backend: Backend, build: Build) -> Iterator[Replay]:
    with start_job(backend) as job:
        yield Replay(job, build)
