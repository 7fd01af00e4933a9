"""Applying a build's fitted plan to a DataFrame. Nothing is computed until the result is used."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import to_arrow_schema

from featurestore.build.apply import RowReader, history
from featurestore.build.job import start_job
from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.engine.local import LocalEngine, joins_among
from featurestore.engine.spark.groups import already_joined, deal_by_group, open_groups
from featurestore.engine.spark.joins import Join
from featurestore.engine.spark.parcels import Delivery, Parcel, receive
from featurestore.engine.spark.shipping import Task
from featurestore.engine.spark.tasks import Batches, Tasks, by_position, rows_of
from featurestore.engine.streams import in_batches
from featurestore.errors import DataError
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill, bottom_up, column
from featurestore.expr.plan import ROW, SPLIT, upstream
from featurestore.expr.query import output_type
from featurestore.names import fold
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build

# Gives a task's rows, with their columns by id.
_Source = Callable[[Task, Batches], Iterable[pa.Table]]


@dataclass(frozen=True)
class _Shuffle:
    """Rows are dealt to `count` tasks, perhaps beside `events`, and there they gain columns."""

    count: int
    deal: Callable[[Task, pa.Table], Iterable[Parcel]]
    gain: Callable[[Task, Delivery], pa.Table]
    events: DataFrame | None = None


def transform(
    tasks: Tasks,
    backend: Backend,
    build: Build,
    given: DataFrame,
    output: str | os.PathLike[str] | None,
    *,
    label: bool,
) -> DataFrame:
    if output:
        raise DataError("a Spark DataFrame gives a DataFrame. Leave out `output`, and call `write` on the result.")
    reader = RowReader.of_build(build, label=label)
    rows, names = _narrowed(given, reader)
    with start_job(backend, distribute=True) as job:
        job.load([build.manifest.set_key])
        none = to_arrow_schema(rows.schema, timezone="UTC").empty_table().rename_columns([*names, ROW])
        outputs = reader.outputs(reader.read(none.select(range(len(names))), job.staging, job.resources))
        behind = _in_order(outputs.values(), reader.definitions)
        events_of, joins = history(job, build.plan), joins_among(behind, reader.definitions)
        sources = [next(iter(nodes.values())).source for nodes in joins]
        # The result outlives this job, so it must read snapshots that have joined the store.
        for name in sources:
            events_of(name)
        job.keep_ingests()
        shuffles = [_join(tasks, nodes, events_of(name)[0]) for nodes, name in zip(joins, sources, strict=True)]
    for id in behind:
        if isinstance(node := reader.definitions.get(id), Fill):
            shuffles.append(_fill(id, node, reader.definitions, tasks.enough_for(build.manifest.source_rows)))
    source: _Source = partial(_read, reader, names)
    for shuffle in shuffles:
        parcels = tasks.send_from(rows, partial(_deal, source, shuffle.deal))
        rows = (parcels.union(shuffle.events) if shuffle.events else parcels).repartitionById(shuffle.count, "to")
        source = partial(_receive, shuffle.gain)
    stored = (reader.definitions.get(each.id, each) for each in outputs.values())
    schema = by_position([*map(output_type, stored), pa.int64()])
    result = tasks.run(rows, partial(_compute, source, outputs, reader.definitions, schema), schema)
    position = schema.names[-1]
    return (result.orderBy(position) if shuffles else result).drop(position).toDF(*outputs)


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


def _join(tasks: Tasks, nodes: Mapping[str, History], events: Frame) -> _Shuffle:
    join = Join(nodes, events, tasks.enough_for(len(events)))

    def gain(task: Task, delivery: Delivery) -> pa.Table:
        return join.answer(task, delivery).select(list(nodes))

    return _Shuffle(join.count, join.deal_rows, gain, join.send_events(tasks, events))


def _fill(id: str, node: Fill, definitions: Mapping[str, Expr], count: int) -> _Shuffle:
    def deal(task: Task, rows: pa.Table) -> Iterator[Parcel]:
        return deal_by_group(node.args[1 : 1 + node.by], count, rows, _local(task, rows, definitions))

    def gain(task: Task, delivery: Delivery) -> pa.Table:
        local = open_groups(task, delivery["rows"])
        local.definitions = definitions
        return pa.table({id: local.fill(node)})

    return _Shuffle(count, deal, gain)


def _local(task: Task, rows: pa.Table, definitions: Mapping[str, Expr]) -> LocalEngine:
    return LocalEngine(Frame.of_table(rows), definitions, already_joined, task.resources)


def _read(reader: RowReader, names: list[str], task: Task, batches: Batches) -> Iterator[pa.Table]:
    for table in in_batches(map(pa.table, batches), BATCH_ROWS):
        frame = reader.read(table.select(range(len(names))).rename_columns(names), task.staging, task.resources)
        yield pa.table({**frame.attached, ROW: table[-1]})


def _deal(
    source: _Source, deal: Callable[[Task, pa.Table], Iterable[Parcel]], task: Task, batches: Batches
) -> Iterator[Parcel]:
    for rows in source(task, batches):
        yield from deal(task, rows)


def _receive(gain: Callable[[Task, Delivery], pa.Table], task: Task, batches: Batches) -> Iterator[pa.Table]:
    delivery = dict(receive(batches, task.scratch))
    if "rows" in delivery:
        rows = delivery["rows"] = delivery["rows"].sort_by(ROW)
        gained = gain(task, delivery)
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
