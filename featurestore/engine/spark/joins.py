"""A point-in-time join: rows and events are sent to tasks by key, and each task joins its own as one machine would.

Some columns of the events take a shuffle of their own first: when each state is replaced, which goes by `id`, and each
hop of a join of joins. Those are sent back to the events' partitions, and travel on from there with the stored columns.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from featurestore.engine.frame import Frame
from featurestore.engine.history import revisions
from featurestore.engine.history.keys import key_table
from featurestore.engine.history.read import (
    EventsOf,
    SortCache,
    derived_in,
    joins_among,
    no_match,
    read_history,
    with_formulas,
)
from featurestore.engine.history.timing import newest, with_completeness
from featurestore.engine.local import EMPTY
from featurestore.engine.spark.partitions import Partition, in_row_order, numbered, partitions_of, way_back
from featurestore.engine.spark.shuffle import Block, Received, route, task_of
from featurestore.engine.spark.tasks import Task, Tasks, reply
from featurestore.errors import about
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, column
from featurestore.expr.plan import ROW, upstream

# Beside the answers: the rows that found nothing, under `EMPTY`, and whether their task matched a key.
MATCHED = "#matched"


class Join:
    """`nodes` are as for `read_history`, and `count` tasks share the work. Call `send_events` first."""

    def __init__(self, nodes: Mapping[str, History], events: Frame, count: int) -> None:
        self.count = count
        self._nodes = nodes
        self._node = node = next(iter(nodes.values()))
        self._stored = events.stored
        self._clocks = [clock for clock in (node.time, node.time and node.available) if clock]
        exprs = [expr for each in nodes.values() for expr in (each.value, each.where, each.valid_to) if expr]
        states = [*node.id, column(revisions.REPLACED, "int"), *filter(None, [node.deleted])] if node.id else []
        reads = [*node.keys, *self._clocks, *states, *(read for expr in exprs for read in expr.columns())]
        self._columns = list({read.id: read for read in reads}.values())
        # What the rows must bring: their keys, perhaps their id, and then their time.
        self.reads = node.row_columns

    def send_events(self, tasks: Tasks, events: Frame, events_of: EventsOf) -> DataFrame:
        """The events, on their way to the tasks that join them."""

        def complete_until(node: History) -> int:
            found = tasks.map(lambda _, partition: newest(node, partition.frame), partitions_of(events))
            return int(np.max(found, axis=0).min())

        # No task has all the events, so none could tell how far they go.
        self._nodes = with_completeness(self._nodes, complete_until)
        source = _Events(tasks, events, derived_in(self._nodes.values()))
        if self._node.id:
            source.add_replacements(self._node)
        for nodes in joins_among(source.derived, source.derived):
            source.add_history(nodes, events_of)
        return source.send(self._columns, self._route_events)

    def route_rows(self, task: Task, rows: pa.Table) -> Iterator[Block]:
        return route(rows, self._task_of(task, rows, self._node.row_keys))

    def answer(self, task: Task, received: Received) -> pa.Table:
        """New columns for the rows that were received. With no rows, the events are still checked."""
        rows, events = received.get("rows", _none(self.reads)), received.get("events", _none(self._columns))
        # The names in the source are for messages.
        source = Frame(Frame.of_table(events).parts, self._stored).attach(events)
        with nullcontext() if self._clocks or self.count == 1 else about("among one task's keys"):
            found = read_history(self._nodes, Frame.of_table(rows), source, SortCache(None, ""), task.resources)
        flags = {EMPTY + id: empty for id, empty in found.empty.items()} | {MATCHED: np.full(len(rows), found.matched)}
        return pa.table({**dict(zip(found.columns.column_names, found.columns.columns, strict=True)), **flags})

    def _route_events(self, task: Task, events: pa.Table) -> Iterator[Block]:
        to = self._task_of(task, events, self._node.keys)
        if gaps := [events[clock.id].is_null().to_numpy() for clock in self._clocks if events[clock.id].null_count]:
            to = np.where(reduce(np.logical_or, gaps), 0, to)  # so that the refusal counts them all
        return route(events.drop_columns(ROW), to, "events")

    def _task_of(self, task: Task, table: pa.Table, keys: Sequence[Column]) -> np.ndarray:
        return task_of(key_table(table, keys, self._node.keys).columns, len(table), self.count, task.resources)


class _Events:
    """A source's partitions, and the further columns that are on their way back to them. `derived` defines those."""

    def __init__(self, tasks: Tasks, frame: Frame, derived: Mapping[str, Expr]) -> None:
        self.derived = derived
        self._tasks, self._frame = tasks, frame
        self._partitions = partitions_of(frame)
        self._starts = np.array([partition.start for partition in self._partitions])
        self._returning: dict[tuple[str, ...], DataFrame] = {}

    def send(self, columns: Sequence[Column], work: Callable[[Task, pa.Table], Iterable[Block]]) -> DataFrame:
        """The blocks that `work` makes of each partition, given these columns and its rows' positions."""
        derived, partitions, starts = self.derived, self._partitions, self._starts

        def on_partition(task: Task, partition: Partition, further: Iterable[pa.Table] = ()) -> Iterable[Block]:
            frame = with_formulas(reduce(Frame.attach, further, partition.frame), columns, derived, task.resources)
            batches = frame.scan(list(dict.fromkeys(column.id for column in columns)))
            return work(task, numbered(pa.concat_tables(batch for _, batch in batches), partition.start))

        def on_return(task: Task, received: Received) -> Iterable[Block]:
            some_row = next(iter(received.values()))[ROW][0].as_py()
            partition = partitions[np.searchsorted(starts, some_row, "right") - 1]
            return on_partition(task, partition, map(in_row_order, received.values()))

        reads = upstream(columns, derived).keys()
        if not (needed := [blocks for ids, blocks in self._returning.items() if not reads.isdisjoint(ids)]):
            return self._tasks.send(on_partition, partitions)
        return self._tasks.shuffle(reduce(DataFrame.union, needed), len(partitions), on_return)

    def add_replacements(self, node: History) -> None:
        count, back = self._tasks.enough_for(len(self._frame)), way_back(self._partitions, revisions.REPLACED)

        def route_states(task: Task, partition: Partition) -> Iterator[Block]:
            for start, batch in (frame := partition.frame).scan(revisions.state_columns(node, frame)):
                states = revisions.states_of(node, batch, partition.start + start, task.resources)
                yield from route(states, task_of(states.columns[: len(node.id)], len(states), count, task.resources))

        def send_back(_: Task, received: Received) -> Iterator[Block]:
            states = received["rows"]
            return back(pa.table({revisions.REPLACED: revisions.replacements(node, states), ROW: states[ROW]}))

        states = self._tasks.send(route_states, self._partitions)
        self._returning[(revisions.REPLACED,)] = self._tasks.shuffle(states, count, send_back)

    def add_history(self, nodes: Mapping[str, History], events_of: EventsOf) -> None:
        """One hop: a join whose rows are these events."""
        tasks, node, back = self._tasks, next(iter(nodes.values())), way_back(self._partitions, next(iter(nodes)))
        others, _ = events_of(node.source)
        join = Join(nodes, others, tasks.enough_for(len(self._frame) + len(others)))
        blocks = join.send_events(tasks, others, events_of).union(self.send(join.reads, join.route_rows))

        def has_match(task: Task, received: Received) -> list[Block]:
            return [reply(task, pc.any(join.answer(task, received)[MATCHED]).as_py())]

        def send_back(task: Task, received: Received) -> Iterable[Block]:
            found = join.answer(task, received).select([*nodes])
            return back(found.append_column(ROW, received["rows"][ROW])) if len(found) else ()

        if len(self._frame) and not any(tasks.results(tasks.shuffle(blocks, join.count, has_match))):
            raise no_match(node, self._frame, others)
        self._returning[tuple(nodes)] = tasks.shuffle(blocks, join.count, send_back)


def _none(columns: list[Column]) -> pa.Table:
    return pa.table({column.id: pa.array([], ARROW_TYPES[column.type]) for column in columns})
