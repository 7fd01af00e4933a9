"""Applying a build's fitted plan to rows that it has never seen."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from featurestore.build.job import Job, events_of, start_job, surviving_gc
from featurestore.definitions.version import Key
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache
from featurestore.engine.local import EventsOf, LocalEngine
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.engine.tables import like, output_path, write_file
from featurestore.errors import DataError, about, counted
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import RawColumn, upstream
from featurestore.names import ColumnNames
from featurestore.sources.new_rows import read_new_rows
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.files import Staging
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry.builds import BuildEntry


@surviving_gc
def transform(
    backend: Backend, entry: BuildEntry, given: Any, output: str | os.PathLike[str] | None, *, label: bool
) -> Any:
    """A frame of the kind given or, with `output`, the number of rows written there."""
    target = output_path(output) if output else None
    with transform_rows(backend, backend.open(entry), given, label=label) as batches:
        return write_file(batches, target) if target else like(given, pa.concat_tables(batches))


@contextmanager
def transform_rows(backend: Backend, build: Build, given: Any, *, label: bool = False) -> Iterator[Iterator[pa.Table]]:
    """Batches of the `keep` columns that the rows can supply, the features and, if asked for, the label.

    History is looked up in today's sources, as of each row's time.
    """
    reader = RowReader.of(build, label=label)
    with start_job(backend) as job:
        events = history_of(job, build)
        frame = reader.read(given, job.staging, job.resources)
        outputs = reader.outputs(frame)
        rows = LocalEngine(frame, reader.definitions, events, job.resources).rows(outputs.values())
        yield rows.batches(rows.program(outputs))
        job.keep_ingests()


def history_of(job: Job, build: Build) -> EventsOf:
    """Today's data of the sources that the build read, in the columns and types that its plan expects."""
    manifest, plan = build.manifest, build.plan
    job.load([Key("set", manifest.set.name, manifest.set.hash)])
    sources = {short: Key("source", read.source.name, read.source.hash) for short, read in manifest.sources.items()}
    today = events_of(job, list(sources.values()))
    joins = [output.expr for _, output in plan.outputs.values() if isinstance(output.expr, History)]
    parts = [expr for join in joins for expr in (join.value, join.where, join.time, join.available, *join.keys) if expr]
    needed = {plan.raw[read.id] for expr in parts for read in expr.columns()}

    def events(source: str) -> tuple[Frame, SortCache]:
        (frame, cache), snapshot = today(source), job.snapshot_of(sources[source])
        stored = {raw.id: (_find_today(raw, snapshot), raw.type) for raw in needed if raw.source == source}
        return replace(frame, stored=stored), cache

    return events


def _find_today(raw: RawColumn, snapshot: Snapshot) -> str:
    name = ColumnNames(snapshot.columns, f"today's data of source '{raw.source_name}'").find(raw.name)
    found = snapshot.columns[name]
    if found != raw.type and (found, raw.type) not in (("int", "float"), ("date", "timestamp")):
        why = snapshot.reading.get("doubts", {}).get(name) or snapshot.reading.get("notes", {}).get(name, "")
        raise DataError(
            f"{raw.source_name}.{name} is now of type {found}, and the build was fitted on {raw.type}. "
            f"Correct the data, or build the set again. {why}".rstrip()
        )
    return name


def read_as_trained(
    given: Any,
    snapshots: Mapping[str, Snapshot],
    wanted: Mapping[str, RawColumn],
    optional: Collection[str],
    staging: Staging,
    resources: Resources,
) -> Frame:
    """A file or a frame, as each version of the rows' source would have read it. `snapshots` are by `name@hash`."""
    origin = Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else given
    frame = None
    for source, snapshot in snapshots.items():
        names = {id: raw.name for id, raw in wanted.items() if raw.source == source}
        read = read_new_rows(origin, snapshot.columns, snapshot.reading, names, optional, staging, resources)
        columns = {id: wanted[id].column for id in names if id in read}
        frame = read if frame is None else frame.attach(Rows(read, {}, resources).collect(columns))
    assert frame is not None
    return frame


@dataclass(frozen=True)
class RowReader:
    """Reads the columns that a plan needs from new rows."""

    definitions: Mapping[str, Expr]
    required: Mapping[str, Column]
    keep: Mapping[str, Column]
    raw: Mapping[str, RawColumn]
    # Those of each version of the rows' own source.
    snapshots: Mapping[str, Snapshot]

    @classmethod
    def of(cls, build: Build, *, label: bool) -> Self:
        plan, sources = build.plan, build.manifest.sources
        own = {source: read.snapshot for source, read in sources.items() if read.source.name == plan.source}
        required = {**plan.features, **(plan.label if label else {})}
        return cls(plan.definitions(new_rows=True), required, plan.keep, plan.raw, own)

    def read(self, given: Any, staging: Staging, resources: Resources) -> Frame:
        required = self._behind(self.required.values())
        optional = self._behind(self.keep.values()) - required
        wanted = {id: raw for id, raw in self.raw.items() if id in required | optional}
        with about("the new rows"):
            frame = read_as_trained(given, self.snapshots, wanted, optional, staging, resources)
            self._refuse_null_times(frame)
        return frame

    def _refuse_null_times(self, frame: Frame) -> None:
        nodes = (self.definitions.get(id) for id in upstream(self.required.values(), self.definitions))
        times = (node.args[-1] for node in nodes if isinstance(node, History) and node.time)
        for id in {read.id for time in times for read in time.columns()}:
            if count := sum(batch[id].null_count for _, batch in frame.scan([id])):
                raise DataError(
                    f"the time '{self.raw[id].name}' is NULL in {counted(count, 'row')}. History needs one."
                )

    def outputs(self, frame: Frame) -> dict[str, Column]:
        """The `keep` columns that the rows can supply, then those that are required."""
        keep = {name: each for name, each in self.keep.items() if all(id in frame for id in self._behind([each]))}
        return {**keep, **self.required}

    def _behind(self, columns: Iterable[Column]) -> set[str]:
        return upstream(columns, self.definitions).keys() - self.definitions.keys()
