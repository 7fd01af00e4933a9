"""Applying a build's fitted plan to rows that it has never seen."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from featurestore.artifacts.build import Build
from featurestore.artifacts.plan import upstream
from featurestore.backend import Backend
from featurestore.backend.job import Job, start_job
from featurestore.compute.frame import Frame
from featurestore.compute.tables import like, output_path, write_file
from featurestore.definitions.version import Key
from featurestore.errors import about
from featurestore.expr.nodes import Column, Expr
from featurestore.ingest.new_rows import read_new_rows
from featurestore.offline.preparation import events_of
from featurestore.offline.rows import Rows
from featurestore.offline.workspace import Workspace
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
    plan, manifest = build.plan, build.manifest
    definitions = plan.definitions(new_rows=True)
    required = {**plan.features, **(plan.label if label else {})}
    with start_job(backend) as job:
        job.load([Key("set", manifest.set.name, manifest.set.hash)])
        with about("the new rows"):
            frame = _read(job, build, given, _raw(required, definitions), _raw(plan.keep, definitions))
        keep = {
            name: each for name, each in plan.keep.items() if all(id in frame for id in _raw({name: each}, definitions))
        }
        outputs = {**keep, **required}
        sources = [Key("source", read.source.name, read.source.hash) for read in manifest.sources.values()]
        rows = Workspace(frame, definitions, events_of(job, sources), job.resources).rows(outputs.values())
        yield rows.batches(rows.program(outputs))
        job.keep_ingests()


def _raw(columns: Mapping[str, Column], definitions: Mapping[str, Expr]) -> set[str]:
    return upstream(columns.values(), definitions).keys() - definitions.keys()


def _read(job: Job, build: Build, given: Any, required: set[str], optional: set[str]) -> Frame:
    """The rows, as each version of the source that the plan reads would have read them."""
    origin = Path(given).expanduser().absolute() if isinstance(given, str | os.PathLike) else given
    frames = []
    for source, read in build.manifest.sources.items():
        if read.source.name == build.plan.source:
            wanted = {
                id: raw.name for id, raw in build.plan.raw.items() if raw.source == source and id in required | optional
            }
            columns, reading = read.snapshot.columns, read.snapshot.reading
            frame = read_new_rows(origin, columns, reading, wanted, optional - required, job.staging, job.resources)
            frames.append((frame, {id: build.plan.raw[id].column for id in wanted if id in frame}))
    frame = frames[0][0]
    for other, ids in frames[1:]:
        frame = frame.attach(Rows(other, {}, job.resources).collect(ids))
    return frame
