"""Work for Spark beside a build: snapshotting files, reading a build as a DataFrame, and transforming a DataFrame.

A DataFrame that is returned is lazy: nothing is computed until it is used. New rows that are history for each other
are also read once at the start, to add them to the events.
"""

import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_schema

from featurestore.build.apply import RowReader, history
from featurestore.build.dataset import Groups, Selection
from featurestore.build.job import start_job
from featurestore.build.new_events import NewEvents
from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.engine.history.read import EventsOf, joins_among, with_formulas
from featurestore.engine.local import LocalEngine
from featurestore.engine.spark.joins import Join
from featurestore.engine.spark.partitions import already_joined, open_groups, route_by_group, save
from featurestore.engine.spark.shuffle import Block, Received, receive
from featurestore.engine.spark.tasks import SHARING, Batches, Task, Tasks, by_position, reply, rows_of
from featurestore.engine.streams import in_batches, map_stream
from featurestore.errors import DataError, StoreError
from featurestore.expr.batch import output_type
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill, bottom_up, column
from featurestore.expr.plan import ROW, SPLIT, upstream
from featurestore.names import fold
from featurestore.sources.origins import UserFile
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build

# Gives a task's rows, with their columns by id.
_Source = Callable[[Task, Batches], Iterable[pa.Table]]


@dataclass(frozen=True)
class _Shuffle:
    """Rows are routed to `count` tasks, perhaps beside `events`, and there they gain columns."""

    count: int
    route: Callable[[Task, pa.Table], Iterable[Block]]
    gain: Callable[[Task, Received], pa.Table]
    events: DataFrame | None = None


def transform(
    tasks: Tasks,
    backend: Backend,
    build: Build,
    given: DataFrame,
    output: str | os.PathLike[str] | None,
    *,
    label: bool,
    independent: bool,
) -> DataFrame:
    if output:
        raise DataError("a Spark DataFrame gives a DataFrame. Leave out `output`, and call `write` on the result.")
    reader = RowReader.of_build(build, label=label, independent=independent)
    rows, names = _narrowed(given, reader)
    with start_job(backend, distribute=True) as job:
        job.load([build.manifest.set_key])
        none = to_arrow_schema(rows.schema, timezone="UTC").empty_table().rename_columns([*names, ROW])
        outputs = reader.outputs(reader.read(none.select(range(len(names))), job.staging, job.resources))
        plan, definitions = build.plan.for_new_rows, reader.definitions
        behind, events_of = _in_order(outputs.values(), definitions), history(job, plan)
        joins = joins_among(behind, definitions)
        # The result outlives this job, so it must read snapshots that have joined the store.
        for source_name in {hop.source for nodes in joins for node in nodes.values() for hop in node.hops()}:
            events_of(source_name)
        job.keep_ingests()
        if reader.as_events:
            folder = _folder_for(given.sparkSession, backend)
            new_rows = _saved(tasks, rows, partial(_read, reader, names), folder)
            events_of = NewEvents(plan, new_rows, events_of, job.resources, folder)
            definitions = {id: events_of.seen_by(expr) for id, expr in definitions.items()}
        shuffles = [_join(tasks, nodes, events_of, definitions) for nodes in joins_among(behind, definitions)]
    for id in behind:
        if isinstance(node := definitions.get(id), Fill):
            shuffles.append(_fill(id, node, definitions, tasks.enough_for(build.manifest.source_rows)))
    source: _Source = partial(_read, reader, names)
    for shuffle in shuffles:
        blocks = tasks.send_from(rows, partial(_route, source, shuffle.route))
        rows = (blocks.union(shuffle.events) if shuffle.events else blocks).repartitionById(shuffle.count, "to")
        source = partial(_receive, shuffle.gain)
    stored = (definitions.get(each.id, each) for each in outputs.values())
    schema = by_position([*map(output_type, stored), pa.int64()])
    result = tasks.run(rows, partial(_compute, source, outputs, definitions, schema), schema)
    position = schema.names[-1]
    return (result.orderBy(position) if shuffles else result).drop(position).toDF(*outputs)


def _folder_for(session: SparkSession, backend: Backend) -> Path:
    """A new folder that executors can see, and that lasts as long as any DataFrame of the session can."""
    (folder := backend.files.cache / "new_rows" / uuid.uuid4().hex).mkdir(parents=True)
    weakref.finalize(session, shutil.rmtree, folder, ignore_errors=True)
    return folder


def _saved(tasks: Tasks, rows: DataFrame, source: _Source, folder: Path) -> Frame:
    """The rows, computed now by the executors, as files in `folder` that this process maps into memory."""

    def save_each(task: Task, batches: Batches) -> Iterator[Block]:
        return (reply(task, save(table.drop_columns(ROW), folder)) for table in source(task, batches))

    tables = [map_stream(path) for path in tasks.results(tasks.send_from(rows, save_each))]
    return Frame.of_table(pa.concat_tables(tables) if tables else pa.table({}))


def _narrowed(given: DataFrame, reader: RowReader) -> tuple[DataFrame, list[str]]:
    """The columns that the plan may read and then each row's position, and the names of those columns."""
    known = {fold(raw.name) for raw in reader.raw.values()}
    chosen = [place for place, name in enumerate(given.columns) if fold(name) in known] or [0]
    plain = given.toDF(*(f"c{place}" for place in range(len(given.columns))))
    rows = plain.select(*(f"c{place}" for place in chosen), sql.monotonically_increasing_id().alias("position"))
    return rows, [given.columns[place] for place in chosen]


def _in_order(outputs: Iterable[Column], definitions: Mapping[str, Expr]) -> list[str]:
    """The ids behind some columns, each after those that it reads."""
    columns = upstream(outputs, definitions)

    def below(node: Expr) -> list[Column]:
        return [columns[read.id] for read in definitions[id].columns()] if (id := ids[node]) in definitions else []

    ids: dict[Expr, str] = {each: id for id, each in columns.items()}
    return [ids[node] for node in bottom_up(columns.values(), below)]


def _join(tasks: Tasks, nodes: Mapping[str, History], events_of: EventsOf, definitions: Mapping[str, Expr]) -> _Shuffle:
    events, _ = events_of(next(iter(nodes.values())).source)
    join = Join(nodes, events, tasks.enough_for(len(events)))

    def route_keyed(task: Task, rows: pa.Table) -> Iterator[Block]:
        keyed = with_formulas(Frame.of_table(rows), join.reads, definitions, task.resources)  # a key may be a feature
        return join.route_rows(task, pa.table(dict(keyed.attached)))

    def gain(task: Task, received: Received) -> pa.Table:
        return join.answer(task, received).select(list(nodes))

    return _Shuffle(join.count, route_keyed, gain, join.send_events(tasks, events, events_of))


def _fill(id: str, node: Fill, definitions: Mapping[str, Expr], count: int) -> _Shuffle:
    def route(task: Task, rows: pa.Table) -> Iterator[Block]:
        return route_by_group(node.args[1 : 1 + node.by], count, rows, _local(task, rows, definitions))

    def gain(task: Task, received: Received) -> pa.Table:
        local = open_groups(task, received["rows"])
        local.definitions = definitions
        return pa.table({id: local.fill(node)})

    return _Shuffle(count, route, gain)


def _local(task: Task, rows: pa.Table, definitions: Mapping[str, Expr]) -> LocalEngine:
    return LocalEngine(Frame.of_table(rows), definitions, already_joined, task.resources)


def _read(reader: RowReader, names: list[str], task: Task, batches: Batches) -> Iterator[pa.Table]:
    for table in in_batches(map(pa.table, batches), BATCH_ROWS):
        frame = reader.read(table.select(range(len(names))).rename_columns(names), task.staging, task.resources)
        yield pa.table({**frame.attached, ROW: table[-1]})


def _route(
    source: _Source, route: Callable[[Task, pa.Table], Iterable[Block]], task: Task, batches: Batches
) -> Iterator[Block]:
    for rows in source(task, batches):
        yield from route(task, rows)


def _receive(gain: Callable[[Task, Received], pa.Table], task: Task, batches: Batches) -> Iterator[pa.Table]:
    received = dict(receive(batches, task.scratch))
    if "rows" in received:
        rows = received["rows"] = received["rows"].sort_by(ROW)
        gained = gain(task, received)
        yield pa.table({name: table[name] for table in (rows, gained) for name in table.column_names if name != SPLIT})


def _compute(
    source: _Source,
    outputs: Mapping[str, Column],
    definitions: Mapping[str, Expr],
    schema: pa.Schema,
    task: Task,
    batches: Batches,
) -> Batches:
    for table in source(task, batches):
        rows = _local(task, table, definitions).rows(outputs.values())
        yield from rows_of(rows.batches(rows.program({**outputs, ROW: column(ROW, "int")})), schema)


T = TypeVar("T")


def each_file(tasks: Tasks, work: Callable[[UserFile], T], files: Sequence[UserFile]) -> list[T]:
    def on_file(_: Task, seen: tuple[UserFile, int]) -> tuple[UserFile, T]:
        file, size = seen
        if not file.path.is_file() or file.path.stat().st_size != size:
            raise StoreError(f"an executor does not see {file.path} as the driver does. {SHARING}")
        return file, work(file)

    found = tasks.map(on_file, [(file, file.path.stat().st_size) for file in files])
    for file, (noted, _) in zip(files, found, strict=True):
        vars(file).update(vars(noted))
    return [result for _, result in found]


def read_table(tasks: Tasks, selection: Selection) -> DataFrame:
    """A partition for each set of files that hold the same rows."""
    numbers = sorted({column.group for column in selection.wanted})
    groups = [selection.groups[number] for number in numbers]
    paths = {file: selection.locate(file) for files in groups for file in files}
    shapes = {tuple(pq.read_metadata(paths[file]).num_rows for file in files) for files in groups}
    pieces = [[[file] for file in files] for files in zip(*groups, strict=True)] if len(shapes) == 1 else [[*groups]]
    wanted = [column.model_copy(update={"group": numbers.index(column.group)}) for column in selection.wanted]
    schemas = [pq.read_schema(paths[files[0]]) for files in groups]
    types = {column.name: schemas[column.group].field(column.stored_as).type for column in wanted} | {
        SPLIT: pa.string()
    }

    def selected(piece: Groups) -> Selection:
        own = {file: paths[file] for files in piece for file in files}
        return replace(selection, groups=piece, wanted=wanted, locate=own.__getitem__)

    schema = by_position(types[name] for name in selection.names)
    return tasks.tables(lambda _, each: each.stream(), [*map(selected, pieces)], schema).toDF(*selection.names)
