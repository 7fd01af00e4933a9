"""Applying a build's fitted plan to rows that it has never seen."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from featurestore.artifacts.build import Build
from featurestore.artifacts.files import Staging
from featurestore.artifacts.plan import RawColumn, upstream
from featurestore.artifacts.snapshot import Snapshot
from featurestore.backend import Backend
from featurestore.backend.job import Job, start_job
from featurestore.compute.frame import Frame
from featurestore.compute.resources import Resources
from featurestore.compute.tables import like, output_path, write_file
from featurestore.definitions.version import Key
from featurestore.errors import about
from featurestore.expr.nodes import Column, Expr
from featurestore.ingest.new_rows import read_new_rows
from featurestore.offline.preparation import events_of
from featurestore.offline.rows import Rows
from featurestore.offline.workspace import EventsOf, Workspace
from featurestore.registry.builds import BuildEntry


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
        rows = Workspace(frame, reader.definitions, events, job.resources).rows(outputs.values())
        yield rows.batches(rows.program(outputs))
        job.keep_ingests()


def history_of(job: Job, build: Build) -> EventsOf:
    """Today's data of the sources that the build read."""
    manifest = build.manifest
    job.load([Key("set", manifest.set.name, manifest.set.hash)])
    return events_of(job, [Key("source", read.source.name, read.source.hash) for read in manifest.sources.values()])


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
            return read_as_trained(given, self.snapshots, wanted, optional, staging, resources)

    def outputs(self, frame: Frame) -> dict[str, Column]:
        """The `keep` columns that the rows can supply, then those that are required."""
        keep = {name: each for name, each in self.keep.items() if all(id in frame for id in self._behind([each]))}
        return {**keep, **self.required}

    def _behind(self, columns: Iterable[Column]) -> set[str]:
        return upstream(columns, self.definitions).keys() - self.definitions.keys()
