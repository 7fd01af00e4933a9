"""The one apply: running a fitted plan on rows, with their history from the job's sources."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache
from featurestore.engine.local import EventsOf, LocalEngine, Splits
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.engine.tables import like, output_path, write_file
from featurestore.errors import DataError, about, counted
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import Plan, RawColumn, upstream
from featurestore.names import ColumnNames
from featurestore.sources.new_rows import read_new_rows
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.files import Staging
from featurestore.storage.manifest import Snapshot


class Placement(NamedTuple):
    """Where a build put its own rows. Without `draws`, train rows are in no fold, and are encoded as new rows are."""

    splits: Splits
    draws: Callable[[LocalEngine], NDArray[np.int32]] | None = None


def apply(job: Job, plan: Plan, rows: Frame, placement: Placement | None = None) -> LocalEngine:
    """`rows`, able to give any column of `plan`. A column is computed when it is read.

    `rows` hold raw columns by id. They are new to the plan, unless `placement` says where its build put them.
    """
    is_new = not (placement and placement.draws)
    local = LocalEngine(rows, plan.definitions(new_rows=is_new), history(job, plan), job.resources)
    if placement:
        local.divide(placement.splits, partial(placement.draws, local) if placement.draws else None)
    return local


def history(job: Job, plan: Plan) -> EventsOf:
    """The job's data of the sources that `plan` reads history of: checked, and in the columns that it expects."""

    def events(source: str) -> tuple[Frame, SortCache]:
        (frame, cache), snapshot = job.events_of(source), job.snapshot_of(job.source(source))
        joins = [output.expr for _, output in plan.outputs.values() if isinstance(output.expr, History)]
        parts = [part for join in joins for part in (join.value, join.where, join.time, join.available, *join.keys)]
        needed = {plan.raw[read.id] for part in parts if part for read in part.columns()}
        stored = {raw.id: (_find_today(raw, snapshot), raw.type) for raw in needed if raw.source == source}
        return replace(frame, stored=stored), cache

    return events


def _find_today(raw: RawColumn, snapshot: Snapshot) -> str:
    name = ColumnNames(snapshot.columns, f"today's data of source '{raw.source_name}'").find(raw.name)
    found = snapshot.columns[name]
    if doubt := snapshot.reading.get("doubts", {}).get(name):
        raise DataError(f"source '{raw.source_name}': {doubt}")
    if found != raw.type and (found, raw.type) not in (("int", "float"), ("date", "timestamp")):
        raise DataError(
            f"{raw.source_name}.{name} is now of type {found}, and the build was fitted on {raw.type}. "
            f"Correct the data, or build the set again. {snapshot.reading.get('notes', {}).get(name, '')}".rstrip()
        )
    return name


@surviving_gc
def transform(backend: Backend, build: Build, given: Any, output: str | os.PathLike[str] | None, *, label: bool) -> Any:
    """The features of new rows, as a frame of the kind given or, with `output`, the number of rows written there."""
    target, reader = output_path(output) if output else None, RowReader.of_build(build, label=label)
    with applying(backend, build, reader, given) as local:
        rows = local.rows((outputs := reader.outputs(local.frame)).values())
        batches = rows.batches(rows.program(outputs))
        return write_file(batches, target) if target else like(given, pa.concat_tables(batches))


@contextmanager
def applying(backend: Backend, build: Build, reader: "RowReader", given: Any) -> Iterator[LocalEngine]:
    """A build's plan, applied to a file or a frame of new rows. Their history comes from today's sources."""
    with start_job(backend) as job:
        job.load([build.manifest.set_key])
        yield apply(job, build.plan, reader.read(given, job.staging, job.resources))
        job.keep_ingests()


@dataclass(frozen=True)
class RowReader:
    """Reads from new rows the raw columns behind the `required` ones, and those behind `keep` that they have."""

    definitions: Mapping[str, Expr]
    required: Mapping[str, Column]
    keep: Mapping[str, Column]
    raw: Mapping[str, RawColumn]
    # By `name@hash`, how each version of the rows' own source was read in training.
    snapshots: Mapping[str, Snapshot]
    subject: str = "the new rows"

    @classmethod
    def of_build(cls, build: Build, *, label: bool = False) -> Self:
        plan, sources = build.plan, build.manifest.sources
        own = {source: read.snapshot for source, read in sources.items() if read.source.name == plan.source}
        required = {**plan.features, **(plan.label if label else {})}
        return cls(plan.definitions(new_rows=True), required, plan.keep, plan.raw, own)

    def read(self, given: Any, staging: Staging, resources: Resources) -> Frame:
        """A file or a frame, with each value read as training read it."""
        required = self._behind(self.required.values())
        optional = self._behind(self.keep.values()) - required
        with about(self.subject):
            frame = self._read(given, required | optional, optional, staging, resources)
            self._refuse_null_times(frame)
        return frame

    def outputs(self, frame: Frame) -> dict[str, Column]:
        """The `keep` columns that the rows can supply, then those that are required."""
        keep = {name: each for name, each in self.keep.items() if all(id in frame for id in self._behind([each]))}
        return {**keep, **self.required}

    def _read(
        self, given: Any, ids: Collection[str], optional: Collection[str], staging: Staging, resources: Resources
    ) -> Frame:
        origin = Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else given
        frame = None
        for source, snapshot in self.snapshots.items():
            names = {id: raw.name for id, raw in self.raw.items() if id in ids and raw.source == source}
            read = read_new_rows(origin, snapshot.columns, snapshot.reading, names, optional, staging, resources)
            columns = {id: self.raw[id].column for id in names if id in read}
            frame = read if frame is None else frame.attach(Rows(read, {}, resources).collect(columns))
        assert frame is not None
        return frame

    def _refuse_null_times(self, frame: Frame) -> None:
        nodes = (self.definitions.get(id) for id in upstream(self.required.values(), self.definitions))
        times = (node.args[-1] for node in nodes if isinstance(node, History) and node.time)
        for id in {read.id for time in times for read in time.columns()}:
            if count := sum(batch[id].null_count for _, batch in frame.scan([id])):
                raise DataError(
                    f"the time '{self.raw[id].name}' is NULL in {counted(count, 'row')}. History needs one."
                )

    def _behind(self, columns: Iterable[Column]) -> set[str]:
        return upstream(columns, self.definitions).keys() - self.definitions.keys()
