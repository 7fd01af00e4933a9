"""A set's rows on Spark.

A task reads one partition of the snapshot for itself, and works on it as a local `LocalEngine`. A column that takes a
shuffle is sent back to the partitions and kept in the job's folder, where it outlives any executor.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyspark.sql import DataFrame

from featurestore import limits
from featurestore.engine.frame import Frame, blank
from featurestore.engine.history.keys import can_match
from featurestore.engine.history.read import EventsOf, joins_among, no_match, refuse_other_key_types, with_formulas
from featurestore.engine.local import (
    EMPTY,
    TRAIN,
    LocalEngine,
    Splits,
    Work,
    nameless,
    resting_on_splits,
)
from featurestore.engine.rows import Rows
from featurestore.engine.spark.joins import MATCHED, Join
from featurestore.engine.spark.partitions import (
    Partition,
    already_joined,
    in_row_order,
    numbered,
    open_groups,
    partitions_of,
    route_by_group,
    save,
    way_back,
)
from featurestore.engine.spark.shuffle import Block, Received
from featurestore.engine.spark.statistics import Ranking, answer, select
from featurestore.engine.spark.tasks import Job, Task, Tasks, by_position, reply, translating_errors
from featurestore.engine.streams import map_stream
from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.history import History
from featurestore.expr.nodes import DRAW, Column, Expr, Fill, Type, column
from featurestore.expr.plan import ROW, SPLIT, upstream
from featurestore.transforms.needs import Need

T = TypeVar("T")

log = logging.getLogger("featurestore")


@dataclass(frozen=True)
class _PartitionFiles:
    """A partition, with the files that hold its other columns."""

    partition: Partition
    held: list[Path]

    def open(self, task: Task, definitions: Mapping[str, Expr], draws: Work[NDArray[np.int32]] | None) -> LocalEngine:
        local = LocalEngine(self.partition.frame, definitions, already_joined, task.resources)
        local.start = self.partition.start
        if draws:
            local.set_draws(draws, [])
        for path in self.held:
            local.frame = local.frame.attach(map_stream(path))
        attached = local.frame.attached
        if SPLIT in attached:
            local.splits = attached[SPLIT].to_numpy()
        local.found_nothing = {id: attached[EMPTY + id].to_numpy() for id in attached if EMPTY + id in attached}
        return local


class SparkEngine:
    """An `Engine` for the rows of the first of `frames`. The others hold more columns of the same rows."""

    def __init__(
        self, tasks: Tasks, job: Job, frames: Sequence[Frame], definitions: Mapping[str, Expr], events_of: EventsOf
    ) -> None:
        self.tasks = tasks
        self.definitions = definitions
        self.resources = job.resources
        self._folder = job.staging.folder
        self._events_of = events_of
        self._partitions = partitions_of(frame := frames[0])
        self._count, self.partitions = len(frame), len(frame.parts)
        self.sizes = [len(frame), 0, 0]
        # For the ids of some columns, each partition's file of them.
        self._held: dict[tuple[str, ...], list[Path]] = {}
        self._draws: Work[NDArray[np.int32]] | None = None
        self._draws_read: list[Expr] = []
        for older in frames[1:] if len(frame) else ():
            self._hold_stored(older)

    def __len__(self) -> int:
        return self._count

    def each(self, work: Work[T], reads: Iterable[Expr]) -> list[T]:
        return self.tasks.map(*self._on_partitions(lambda _, local: work(local), reads))

    def tables(self, work: Work[pa.Table], reads: Iterable[Expr], schema: pa.Schema) -> DataFrame:
        """What the work gives for each partition, as rows that Spark can sort or aggregate."""
        return self.tasks.tables(*self._on_partitions(lambda _, local: [work(local)], reads), schema)

    def send(self, work: Work[Iterable[Block]], reads: Iterable[Expr]) -> DataFrame:
        return self.tasks.send(*self._on_partitions(lambda _, local: work(local), reads))

    def assign(self, work: Work[Splits], reads: Iterable[Expr]) -> None:
        folder = self._folder

        def keep(local: LocalEngine) -> tuple[Path, list[int]]:
            local.splits = work(local)
            return save(pa.table({SPLIT: local.splits}), folder), local.sizes

        paths, sizes = zip(*self.each(keep, reads), strict=True)
        self._forget_splits()
        self._held[(SPLIT,)], self.sizes = list(paths), np.sum(sizes, axis=0).tolist()

    def set_draws(self, work: Work[NDArray[np.int32]], reads: Iterable[Expr]) -> None:
        self._forget_splits()
        self._draws, self._draws_read = work, list(reads)

    def by_key(self, keys: Sequence[Column], work: Work[pa.Array], type: Type, reads: Sequence[Column] = ()) -> Column:
        self._hold_by_group((new := nameless(type)).id, keys, work, [*keys, *reads])
        return new

    def by_group(
        self, keys: Sequence[Expr], work: Callable[[Task, LocalEngine], Iterable[Block]], reads: Sequence[Expr]
    ) -> DataFrame:
        """Work on whole groups. It can evaluate `reads`, and has the rows' positions in the column `ROW`."""
        columns = {read.id: read for expr in reads for read in expr.columns()}
        count = self.tasks.enough_for(len(self)) if keys else 1

        def route_rows(local: LocalEngine) -> Iterator[Block]:
            rows = local.rows(columns.values()).collect(columns) if columns else blank(len(local))
            return route_by_group(keys, count, numbered(rows, local.start), local)

        blocks = self.send(route_rows, [*keys, *reads])
        return self.tasks.shuffle(blocks, count, lambda task, got: work(task, open_groups(task, got["rows"])))

    def row_numbers(self, work: Work[pa.Table], types: Sequence[Type], reads: Iterable[Expr]) -> Column:
        """Spark sorts the rows' positions into files, where each one's own position is its place."""
        schema = by_position([*(ARROW_TYPES[type] for type in types), pa.int64()])
        rows = self.tables(lambda local: numbered(work(local), local.start), reads, schema)
        new, position, back = nameless("int"), schema.names[-1], way_back(self._partitions)
        with translating_errors():
            in_order = rows.orderBy(*(rows[name].asc_nulls_last() for name in schema.names))
            in_order.select(position).write.parquet(f"file:{(folder := self._folder / new.id[1:])}")
        places = Frame.of_files(sorted(folder.glob("part-*")), {ROW: (position, "int")})

        def send_back(_: Task, partition: Partition) -> Iterator[Block]:
            return back(numbered(partition.read([column(ROW, "int")]), partition.start).rename_columns([ROW, new.id]))

        self._hold([new.id], self.tasks.send(send_back, partitions_of(places)))
        return new

    def nth_smallest(self, work: Work[NDArray[np.int64]], reads: Iterable[Expr], rank: int) -> int:
        return int(select(self, [Ranking(work, list(reads), lambda _: [rank])])[0].values[0][0])

    def answer(self, needs: Sequence[Need], reads: Iterable[Expr]) -> list[Any]:
        self._provide(list(reads))
        return answer(needs, self)

    def gather(self, step: str, columns: Sequence[Column]) -> Rows:
        self.check_fits_on_driver(step, self.sizes[TRAIN] * len(columns))
        folder, by_id = self._folder, {each.id: each for each in columns}
        paths = self.each(lambda local: save(local.train(by_id.values()).collect(by_id), folder), columns)
        return Rows(Frame.of_table(pa.concat_tables(map(map_stream, paths))), {}, self.resources)

    def check_fits_on_driver(self, step: str, values: int) -> None:
        if values > limits.SPARK_DRIVER_VALUES:
            raise DataError(
                f"{step} runs on the driver alone, and its {values:,} values are past the limit of "
                f"{limits.SPARK_DRIVER_VALUES:,}. Remove it, or choose fewer rows with `where`."
            )
        log.info("%s runs on the driver alone.", step)

    def _on_partitions(
        self, work: Callable[[Task, LocalEngine], T], reads: Iterable[Expr]
    ) -> tuple[Callable[[Task, _PartitionFiles], T], list[_PartitionFiles]]:
        """Work for a task, which takes along only the definitions that it reads, and the items to do it on."""
        definitions, draws = self._provide(list(reads)), self._draws
        held = self._held.values()
        items = [
            _PartitionFiles(each, [paths[number] for paths in held]) for number, each in enumerate(self._partitions)
        ]
        return lambda task, files: work(task, files.open(task, definitions, draws)), items

    def _provide(self, exprs: list[Expr]) -> dict[str, Expr]:
        """Hold the history and the fills behind `exprs`, and give all the definitions behind them."""
        ids = upstream(exprs, self.definitions)
        ids |= upstream(self._draws_read, self.definitions) if DRAW.id in ids else {}
        for nodes in joins_among([id for id in ids if not self._holds(id)], self.definitions):
            self._join(nodes)
        for id in ids:
            if isinstance(node := self.definitions.get(id), Fill) and not self._holds(id):
                if not node.by:
                    log.info("A `fill` with no `by` runs in one task.")
                self._hold_by_group(id, node.args[1 : 1 + node.by], partial(LocalEngine.fill, node=node), node.args)
        return {id: self.definitions[id] for id in ids if id in self.definitions}

    def _holds(self, id: str) -> bool:
        return any(id in ids for ids in self._held)

    def _forget_splits(self) -> None:
        stale = resting_on_splits(self.definitions)
        self._held = {ids: paths for ids, paths in self._held.items() if stale.isdisjoint(ids)}

    def _join(self, nodes: dict[str, History]) -> None:
        node, back = next(iter(nodes.values())), way_back(self._partitions)
        events, _ = self._events_of(node.source)
        join = Join(nodes, events, self.tasks.enough_for(len(self) + len(events)))
        if not all(can_match(own.type, other.type) for own, other in zip(node.row_keys, node.keys, strict=True)):
            refuse_other_key_types(node, self._first_rows(join.reads), partitions_of(events)[0].frame)

        def route_rows(task: Task, local: LocalEngine) -> Iterator[Block]:
            rows = local.rows(join.reads).collect({read.id: read for read in join.reads})
            return join.route_rows(task, numbered(rows, local.start))

        def send_back(task: Task, received: Received) -> Iterable[Block]:
            found = join.answer(task, received)
            return back(found.append_column(ROW, received["rows"][ROW])) if len(found) else ()

        sent_events = join.send_events(self.tasks, events, self._events_of)
        blocks = self.tasks.send(*self._on_partitions(route_rows, join.reads)).union(sent_events)
        paths = self._hold(nodes, self.tasks.shuffle(blocks, join.count, send_back))
        if not any(pc.any(map_stream(path)[MATCHED]).as_py() for path in paths):
            raise no_match(node, self._first_rows(join.reads), events)

    def _first_rows(self, columns: Sequence[Column]) -> Frame:
        """The first partition with these columns, which is enough to show some keys in a message."""
        frame = self._partitions[0].frame
        for paths in self._held.values():
            frame = frame.attach(map_stream(paths[0]))
        return with_formulas(frame, columns, self.definitions, self.resources)

    def _hold_by_group(self, id: str, keys: Sequence[Expr], work: Work[pa.Array], reads: Sequence[Expr]) -> None:
        back = way_back(self._partitions)

        def send_back(_: Task, local: LocalEngine) -> Iterator[Block]:
            return back(pa.table({id: work(local), ROW: local.frame.attached[ROW]}))

        self._hold([id], self.by_group(keys, send_back, reads))

    def _hold_stored(self, other: Frame) -> None:
        """The columns of another reading of the same rows, whose parts may end at different ones."""
        columns, back = [column(id, type) for id, (_, type) in other.stored.items()], way_back(self._partitions)
        blocks = self.tasks.send(lambda _, each: back(numbered(each.read(columns), each.start)), partitions_of(other))
        self._hold(other.stored, blocks)

    def _hold(self, ids: Iterable[str], blocks: DataFrame) -> list[Path]:
        """Keep columns that are on their way back, with a value for every row."""

        def keep(task: Task, received: Received) -> list[Block]:
            return [reply(task, save(in_row_order(received["rows"]), task.staging.folder))]

        paths = self._held[tuple(ids)] = self.tasks.results(self.tasks.shuffle(blocks, len(self._partitions), keep))
        assert len(paths) == len(self._partitions)
        return paths
