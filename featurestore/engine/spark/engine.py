"""A set's rows on Spark.

A task reads one stretch of the snapshot for itself, and works on it as a local `LocalEngine`. A column that takes a
shuffle is sent back to the stretches and kept in the job's folder, where it outlives any executor.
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
from featurestore.engine.history.read import SortCache, read_history
from featurestore.engine.local import (
    TRAIN,
    EventsOf,
    LocalEngine,
    Splits,
    Work,
    joins_among,
    nameless,
    no_match,
    resting_on_splits,
)
from featurestore.engine.rows import Rows
from featurestore.engine.spark.groups import already_joined, deal_by_group, open_groups
from featurestore.engine.spark.joins import EMPTY, MATCHED, Join
from featurestore.engine.spark.parcels import Delivery, Parcel, deal
from featurestore.engine.spark.shipping import Task, explaining
from featurestore.engine.spark.statistics import Ranking, answer, select
from featurestore.engine.spark.stretches import Stretch, numbered, save, stretches_of
from featurestore.engine.spark.tasks import Job, Tasks, by_position, reply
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
class _Share:
    """A stretch, with the files that hold its other columns."""

    stretch: Stretch
    held: list[Path]

    def open(self, task: Task, definitions: Mapping[str, Expr], draws: Work[NDArray[np.int32]] | None) -> LocalEngine:
        local = LocalEngine(self.stretch.frame, definitions, already_joined, task.resources)
        local.start = self.stretch.start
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
        self._stretches = stretches_of(frame := frames[0])
        self._count, self.partitions = len(frame), len(frame.parts)
        self.sizes = [len(frame), 0, 0]
        # For the ids of some columns, each stretch's file of them.
        self._held: dict[tuple[str, ...], list[Path]] = {}
        self._draws: Work[NDArray[np.int32]] | None = None
        self._draws_read: list[Expr] = []
        for older in frames[1:] if len(frame) else ():
            self._hold_stored(older)

    def __len__(self) -> int:
        return self._count

    def each(self, work: Work[T], reads: Iterable[Expr]) -> list[T]:
        return self.tasks.map(*self._on_shares(lambda _, local: work(local), reads))

    def tables(self, work: Work[pa.Table], reads: Iterable[Expr], schema: pa.Schema) -> DataFrame:
        """What the work gives for each stretch, as rows that Spark can sort or aggregate."""
        return self.tasks.tables(*self._on_shares(lambda _, local: [work(local)], reads), schema)

    def send(self, work: Work[Iterable[Parcel]], reads: Iterable[Expr]) -> DataFrame:
        return self.tasks.send(*self._on_shares(lambda _, local: work(local), reads))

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
        self, keys: Sequence[Expr], work: Callable[[Task, LocalEngine], Iterable[Parcel]], reads: Sequence[Expr]
    ) -> DataFrame:
        """Work on whole groups. It can evaluate `reads`, and has the rows' positions in the column `ROW`."""
        columns = {read.id: read for expr in reads for read in expr.columns()}
        count = self.tasks.enough_for(len(self)) if keys else 1

        def deal_rows(local: LocalEngine) -> Iterator[Parcel]:
            rows = local.rows(columns.values()).collect(columns) if columns else blank(len(local))
            return deal_by_group(keys, count, numbered(rows, local.start), local)

        parcels = self.send(deal_rows, [*keys, *reads])
        return self.tasks.deliver(parcels, count, lambda task, got: work(task, open_groups(task, got["rows"])))

    def row_numbers(self, work: Work[pa.Table], types: Sequence[Type], reads: Iterable[Expr]) -> Column:
        """Spark sorts the rows' positions into files, where each one's own position is its place."""
        schema = by_position([*(ARROW_TYPES[type] for type in types), pa.int64()])
        rows = self.tables(lambda local: numbered(work(local), local.start), reads, schema)
        new, position, back = nameless("int"), schema.names[-1], self._way_back()
        with explaining():
            in_order = rows.orderBy(*(rows[name].asc_nulls_last() for name in schema.names))
            in_order.select(position).write.parquet(f"file:{(folder := self._folder / new.id[1:])}")
        places = Frame.of_files(sorted(folder.glob("part-*")), {ROW: (position, "int")})

        def send_back(_: Task, stretch: Stretch) -> Iterator[Parcel]:
            return back(numbered(stretch.read([column(ROW, "int")]), stretch.start).rename_columns([ROW, new.id]))

        self._hold([new.id], self.tasks.send(send_back, stretches_of(places)))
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

    def _on_shares(
        self, work: Callable[[Task, LocalEngine], T], reads: Iterable[Expr]
    ) -> tuple[Callable[[Task, _Share], T], list[_Share]]:
        """Work for a task, which takes along only the definitions that it reads, and the items to do it on."""
        definitions, draws = self._provide(list(reads)), self._draws
        held = self._held.values()
        shares = [_Share(each, [paths[number] for paths in held]) for number, each in enumerate(self._stretches)]
        return lambda task, share: work(task, share.open(task, definitions, draws)), shares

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
        node, back = next(iter(nodes.values())), self._way_back()
        events, _ = self._events_of(node.source)
        join, sample = Join(nodes, events, self.tasks.enough_for(len(self) + len(events))), stretches_of(events)[0]
        if not all(can_match(own.type, other.type) for own, other in zip(join.reads, node.keys, strict=False)):
            read_history(nodes, self._first_rows(), sample.frame, SortCache(None, ""), self.resources)  # refuses

        def deal_rows(task: Task, local: LocalEngine) -> Iterator[Parcel]:
            return join.deal_rows(task, numbered(Stretch(local.frame, 0).read(join.reads), local.start))

        def send_back(task: Task, delivery: Delivery) -> Iterable[Parcel]:
            found = join.answer(task, delivery)
            return back(found.append_column(ROW, delivery["rows"][ROW])) if len(found) else ()

        parcels = self.tasks.send(*self._on_shares(deal_rows, [])).union(join.send_events(self.tasks, events))
        paths = self._hold(nodes, self.tasks.deliver(parcels, join.count, send_back))
        if not any(pc.any(map_stream(path)[MATCHED]).as_py() for path in paths):
            raise no_match(node, self._first_rows(), events)

    def _first_rows(self) -> Frame:
        """Enough to show some keys in a message."""
        frame = self._stretches[0].frame
        for paths in self._held.values():
            frame = frame.attach(map_stream(paths[0]))
        return frame

    def _hold_by_group(self, id: str, keys: Sequence[Expr], work: Work[pa.Array], reads: Sequence[Expr]) -> None:
        back = self._way_back()

        def send_back(_: Task, local: LocalEngine) -> Iterator[Parcel]:
            return back(pa.table({id: work(local), ROW: local.frame.attached[ROW]}))

        self._hold([id], self.by_group(keys, send_back, reads))

    def _hold_stored(self, other: Frame) -> None:
        """The columns of another reading of the same rows, whose parts may end at different ones."""
        columns, back = [column(id, type) for id, (_, type) in other.stored.items()], self._way_back()
        parcels = self.tasks.send(lambda _, each: back(numbered(each.read(columns), each.start)), stretches_of(other))
        self._hold(other.stored, parcels)

    def _way_back(self) -> Callable[[pa.Table], Iterator[Parcel]]:
        """Sends rows to the stretches that their positions are in."""
        starts = np.array([stretch.start for stretch in self._stretches])
        return lambda rows: deal(rows, np.searchsorted(starts, rows[ROW].to_numpy(), "right") - 1)

    def _hold(self, ids: Iterable[str], parcels: DataFrame) -> list[Path]:
        """Keep columns that are on their way back, with a value for every row."""

        def keep(task: Task, delivery: Delivery) -> list[Parcel]:
            positions = (rows := delivery["rows"])[ROW].to_numpy()
            in_order = rows.drop_columns(ROW).take(pc.inverse_permutation(positions - positions.min()))
            return [reply(task, save(in_order, task.staging.folder))]

        paths = self._held[tuple(ids)] = self.tasks.results(self.tasks.deliver(parcels, len(self._stretches), keep))
        assert len(paths) == len(self._stretches)
        return paths
