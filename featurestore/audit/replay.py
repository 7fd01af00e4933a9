"""A build's rows again, from its own snapshots and its stored plan. Today's data plays no part."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.artifacts.build import Build
from featurestore.artifacts.manifest import ROW, SPLIT, SPLITS, SYNTHETIC
from featurestore.artifacts.plan import upstream
from featurestore.artifacts.snapshot import Snapshot
from featurestore.backend import Backend
from featurestore.backend.engines import events_of, own_frame
from featurestore.backend.job import Job, start_job
from featurestore.definitions.version import Key
from featurestore.engine.workspace import OUT, Splits, Workspace
from featurestore.expr.nodes import DRAW, Column, column
from featurestore.offline.build import describe
from featurestore.offline.dataset import TrainingData
from featurestore.offline.draws import RowHashes
from featurestore.offline.preparation import Preparation
from featurestore.planner.binder import Binder
from featurestore.planner.layout import SetLayout

POSITION, SIDE = column(ROW, "int"), column(SPLIT, "string")
# Columns that are read together, so that a wide build takes no more memory than a narrow one.
COLUMNS_AT_ONCE = 64


class Replay:
    """Its rows are the set's before any resampling, in the source's order."""

    def __init__(self, job: Job, build: Build) -> None:
        self.job, self.build, self.manifest, self.plan = job, build, build.manifest, build.plan
        self.table = TrainingData(build, describe(self.manifest, None))
        self.is_resampled = SYNTHETIC in self.manifest.names("bookkeeping")
        self.definitions = self.plan.definitions(new_rows=False)
        self._names = {each.id: each.name for each in self.manifest.columns}
        for read in self.manifest.sources.values():
            job.snapshots[Key("source", read.source.name, read.source.hash)] = read.snapshot
        self.events_of = events_of(job, list(job.snapshots))

    @cached_property
    def layout(self) -> SetLayout:
        self.job.load([key := Key("set", self.manifest.set.name, self.manifest.set.hash)])
        return SetLayout(self.job.graph, key)

    @property
    def snapshot(self) -> Snapshot:
        """That of the source whose rows are the set's."""
        return self.job.snapshots[self.layout.source]

    @cached_property
    def workspace(self) -> Workspace:
        """Every row of the source, divided as the build divided them."""
        own = [self.layout.source, *(key for key in self.job.snapshots if key.name == self.plan.source)]
        workspace = Workspace(own_frame(self.job, own), self.definitions, self.events_of, self.job.resources)
        splits = self._splits()
        workspace.divide(splits, RowHashes(self.layout.split, self._split_by(), workspace, splits != OUT).draws)
        return workspace

    def prepare(self) -> Preparation:
        """The set's rows, chosen afresh by today's code."""
        prepared = Preparation(self.job, self.layout)
        prepared.choose_rows()
        return prepared

    def has(self, columns: Iterable[Column]) -> bool:
        """Whether the set's rows have these columns. Some exist only on the rows that history reads."""
        reads = upstream(columns, self.definitions).keys() - self.definitions.keys()
        return all(self.plan.raw[id].source_name == self.plan.source for id in reads if id in self.plan.raw)

    def is_stored(self, each: Column) -> bool:
        return each.id in self._names and not self.is_resampled

    def is_cross_fitted(self, each: Column) -> bool:
        return DRAW.id in upstream([each], self.definitions)

    def read(self, columns: Mapping[str, Column], splits: Collection[str] = SPLITS) -> Iterator[pa.Table]:
        """Any of the plan's columns, `POSITION` and `SIDE`: from the table if it holds them all, else computed."""
        if not all(map(self.is_stored, columns.values())):
            yield from self.compute(columns, splits)
            return
        names = [self._names[each.id] for each in columns.values()]
        for batch in self.table.batches(columns=list(dict.fromkeys([*names, SPLIT]))):
            table = pa.table(batch).select(names).rename_columns(list(columns))
            yield table.filter(pc.is_in(batch[SPLIT], pa.array(splits, pa.string())))

    def compute(
        self, columns: Mapping[str, Column], splits: Collection[str] = SPLITS, *, as_new: bool = False
    ) -> Iterator[pa.Table]:
        """With `as_new`, a cross-fitted column has the value that a new row would get."""
        workspace = self.workspace
        if as_new:
            frame, definitions = workspace.frame.without([DRAW.id]), self.plan.definitions(new_rows=True)
            workspace = Workspace(frame, definitions, self.events_of, self.job.resources)
            workspace.splits = self.workspace.splits
        chosen = np.isin(workspace.splits, [SPLITS.index(split) for split in splits])
        computed = {name: each for name, each in columns.items() if each not in (POSITION, SIDE)}
        rows = workspace.rows(computed.values(), chosen)
        positions, done = np.flatnonzero(chosen), 0
        for batch in rows.batches(rows.program(computed)):
            here, done = positions[done : done + batch.num_rows], done + batch.num_rows
            own = {POSITION: pa.array(here), SIDE: pa.array(SPLITS).take(workspace.splits[here])}
            yield pa.table({name: own[each] if each in own else batch[name] for name, each in columns.items()})

    def sample(self, columns: Mapping[str, Column], most: int, splits: Collection[str] = SPLITS) -> pa.Table:
        """Every row or, if there are more, about `most` of them. It is the same rows each time."""
        count = sum(self.manifest.rows.get(split, 0) for split in splits) - self.manifest.row_changes.get("resample", 0)
        random = np.random.default_rng(0)
        tables = self.read(columns, splits)
        return pa.concat_tables(table.filter(random.random(table.num_rows) * count < most) for table in tables)

    def _splits(self) -> Splits:
        if self.is_resampled:  # its table lacks some train rows, and repeats others
            return self.prepare().workspace.splits
        splits: NDArray[np.int8] = np.full(self.manifest.source_rows, OUT, np.int8)
        for batch in self.table.batches(columns=[ROW, SPLIT]):
            splits[batch[ROW].to_numpy()] = pc.index_in(batch[SPLIT], pa.array(SPLITS)).to_numpy()
        return splits

    def _split_by(self) -> list[Column]:
        binder = Binder(self.job.graph, self.job.snapshot_of, self.layout.source)
        for step, output in self.plan.outputs.values():
            if step.kind == "feature":
                binder.adopt(Key("feature", step.name, step.hash), output)
        return [self.layout.single(binder, reference) for reference in self.layout.split.by]


@contextmanager
def replaying(backend: Backend, build: Build) -> Iterator[Replay]:
    with start_job(backend) as job:
        yield Replay(job, build)
