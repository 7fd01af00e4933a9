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

from featurestore.build.dataset import train_levels
from featurestore.build.job import Job, start_job, surviving_gc, undefined
from featurestore.build.new_events import NewEvents, event_inputs
from featurestore.build.surprises import watched
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import EventsOf, SortCache
from featurestore.engine.local import LocalEngine, Splits
from featurestore.engine.model_frames import for_models, model_names
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.engine.tables import like, output_path, write_file
from featurestore.errors import DataError, about, counted
from featurestore.expr.arrow import ARROW_TYPES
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


def apply(
    job: Job, plan: Plan, rows: Frame, placement: Placement | None = None, *, independent: bool = False
) -> LocalEngine:
    """`rows`, able to give any column of `plan`. A column is computed when it is read.

    `rows` hold raw columns by id. They are new to the plan, unless `placement` says where its build put them.
    New rows are history for each other, unless they are `independent`.
    """
    definitions, events_of = plan.definitions(new_rows=not (placement and placement.draws)), history(job, plan)
    if not placement and not independent:
        events_of = NewEvents(plan, rows, events_of, job.resources)
        definitions = {id: events_of.seen_by(expr) for id, expr in definitions.items()}
    local = LocalEngine(undefined(rows, definitions), definitions, events_of, job.resources)
    if placement:
        local.divide(placement.splits, partial(placement.draws, local) if placement.draws else None)
    return local


def history(job: Job, plan: Plan) -> EventsOf:
    """The job's data of the sources that `plan` reads history of: checked, and in the types that it expects."""

    def events(source: str) -> tuple[Frame, SortCache]:
        (frame, cache), snapshot = job.events_of(source), job.snapshot_of(job.source(source))
        hops = [hop for hop in _hops(output.expr for _, output in plan.outputs.values()) if hop.source == source]
        needed = {plan.raw[read.id] for hop in hops for read in hop.stored_columns()}
        stored = {raw.id: (_find_today(raw, snapshot), raw.type) for raw in needed}
        return replace(frame, stored={**frame.stored, **stored}), cache

    return events


def _hops(exprs: Iterable[Expr]) -> list[History]:
    return [hop for expr in exprs if isinstance(expr, History) for hop in expr.hops()]


def _find_today(raw: RawColumn, snapshot: Snapshot) -> str:
    name = ColumnNames(snapshot.columns, f"today's data of source '{raw.source_name}'").find(raw.name)
    found = snapshot.columns[name]
    # A list of numbers is in doubt for all but `unpack`, and the build has shown what it is used for.
    if (doubt := snapshot.reading.get("doubts", {}).get(name)) and not found == raw.type == "list":
        raise DataError(f"source '{raw.source_name}': {doubt}")
    if found != raw.type and (found, raw.type) not in (("int", "float"), ("date", "timestamp")):
        raise DataError(
            f"{raw.source_name}.{name} is now of type {found}, and the build was fitted on {raw.type}. "
            f"Correct the data, or build the set again. {snapshot.reading.get('notes', {}).get(name, '')}".rstrip()
        )
    return name


@surviving_gc
def transform(
    backend: Backend,
    build: Build,
    given: Any,
    output: str | os.PathLike[str] | None,
    *,
    label: bool = False,
    independent: bool = False,
    exact: bool = False,
) -> Any:
    """The features of new rows, as a frame of the kind given or, with `output`, the number of rows written there."""
    target, reader = (
        output_path(output) if output else None,
        RowReader.of_build(build, label=label, independent=independent),
    )
    with applying(backend, build, reader, given, independent=independent) as local:
        batches = watched(build, levels := train_levels(build), local, reader.outputs(local.frame))
        if target:
            return write_file(batches, target, local.resources.budget, exact=exact)
        return for_models(like(given, pa.concat_tables(batches)), model_names(build.plan.features), levels)


@contextmanager
def applying(
    backend: Backend, build: Build, reader: "RowReader", given: Any, *, independent: bool = False
) -> Iterator[LocalEngine]:
    """A build's plan, applied to a file or a frame of new rows. Their history comes from today's sources."""
    with start_job(backend) as job:
        job.load([build.manifest.set_key])
        plan = build.plan.for_new_rows
        yield apply(job, plan, reader.read(given, job.staging, job.resources), independent=independent)
        job.keep_ingests()


@dataclass(frozen=True)
class RowReader:
    """Reads from new rows the raw columns behind the `required` ones, and others if the rows have them."""

    definitions: Mapping[str, Expr]
    required: Mapping[str, Column]
    keep: Mapping[str, Column]
    raw: Mapping[str, RawColumn]
    # By `name@hash`, how each version of the rows' own source was read in training.
    snapshots: Mapping[str, Snapshot]
    subject: str = "the new rows"
    # The ids of the columns that make the rows history for each other.
    as_events: Collection[str] = ()

    @classmethod
    def of_build(cls, build: Build, *, label: bool = False, independent: bool = False) -> Self:
        plan, sources = build.plan.for_new_rows, build.manifest.sources
        own = {source: read.snapshot for source, read in sources.items() if read.source.name == plan.source}
        required = {**plan.features, **(plan.label if label else {})}
        return cls(
            plan.definitions(new_rows=True),
            required,
            plan.keep,
            plan.raw,
            own,
            as_events=() if independent else event_inputs(plan),
        )

    def read(self, given: Any, staging: Staging, resources: Resources) -> Frame:
        """A file or a frame, with each value read as training read it."""
        # A row needs its id only so as not to see itself, and a row that has none is not in the source.
        ids = {each.id: each for node in self._joins() for each in node.row_id}
        required = self._behind(self.required.values(), ids=False)
        optional = {*self._behind(self.keep.values()), *self.as_events, *ids} - required
        with about(self.subject):
            frame = self._read(given, required | optional, optional, staging, resources)
            self._refuse_null_times(frame)
        lacking = {id: pa.nulls(len(frame), ARROW_TYPES[each.type]) for id, each in ids.items() if id not in frame}
        return frame.attach(pa.table(lacking))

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
            types = snapshot.columns | {name: self.raw[id].type for id, name in names.items()}
            read = read_new_rows(origin, types, snapshot.reading, names, optional, staging, resources)
            columns = {id: self.raw[id].column for id in names if id in read}
            frame = read if frame is None else frame.attach(Rows(read, {}, resources).collect(columns))
        assert frame is not None
        return frame

    def _refuse_null_times(self, frame: Frame) -> None:
        for id in {node.row_time.id for node in self._joins() if node.row_time}:
            if count := sum(batch[id].null_count for _, batch in frame.scan([id])):
                raise DataError(
                    f"the time '{self.raw[id].name}' is NULL in {counted(count, 'row')}. History needs one."
                )

    def _joins(self) -> list[History]:
        nodes = (self.definitions.get(id) for id in upstream(self.required.values(), self.definitions))
        return [node for node in nodes if isinstance(node, History)]

    def _behind(self, columns: Iterable[Column], *, ids: bool = True) -> set[str]:
        """The raw columns that some columns read, with or without the ids that only keep a row from seeing itself."""
        definitions = self.definitions if ids else {id: _without_id(expr) for id, expr in self.definitions.items()}
        return upstream(columns, definitions).keys() - definitions.keys()


def _without_id(expr: Expr) -> Expr:
    return replace(expr, args=(*expr.row_keys, expr.args[-1])) if isinstance(expr, History) and expr.time else expr
