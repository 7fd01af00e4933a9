"""A point-in-time join: rows and events are sent to tasks by key, and each task joins its own as one machine would.

Some columns of the events take a shuffle of their own first: when each state is replaced, which goes by `id`, and each
hop of a join of joins. Those are sent back to the events' stretches, and travel on from there with the stored columns.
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
from featurestore.engine.spark.parcels import Delivery, Parcel, deal, task_of
from featurestore.engine.spark.shipping import Task
from featurestore.engine.spark.stretches import Stretch, numbered, stretches_of
from featurestore.engine.spark.tasks import Tasks, reply
from featurestore.errors import about
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, column
from featurestore.expr.plan import ROW, upstream

# Beside the answers: the rows that found nothing, for each id after this prefix, and whether their task matched a key.
EMPTY, MATCHED = "#empty ", "#matched"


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

    def send_events(self, tasks: Tasks, events: Frame, events_of: EventsOf | None = None) -> DataFrame:
        """The events, on their way to the tasks that join them. A join of joins needs `events_of`."""

        def complete_until(node: History) -> int:
            found = tasks.map(lambda _, stretch: newest(node, stretch.frame), stretches_of(events))
            return int(np.max(found, axis=0).min())

        # No task has all the events, so none could tell how far they go.
        self._nodes = with_completeness(self._nodes, complete_until)
        source = _Events(tasks, events, derived_in(self._nodes.values()))
        if self._node.id:
            source.add_replacements(self._node)
        for nodes in joins_among(source.derived, source.derived):
            assert events_of
            source.add_history(nodes, events_of)
        return source.send(self._columns, self._deal_events)

    def deal_rows(self, task: Task, rows: pa.Table) -> Iterator[Parcel]:
        return deal(rows, self._task_of(task, rows, self._node.row_keys))

    def answer(self, task: Task, delivery: Delivery) -> pa.Table:
        """New columns for the rows that were delivered. With no rows, the events are still checked."""
        rows, events = delivery.get("rows", _none(self.reads)), delivery.get("events", _none(self._columns))
        # The names in the source are for messages.
        source = Frame(Frame.of_table(events).parts, self._stored).attach(events)
        with nullcontext() if self._clocks or self.count == 1 else about("among one task's keys"):
            found = read_history(self._nodes, Frame.of_table(rows), source, SortCache(None, ""), task.resources)
        flags = {EMPTY + id: empty for id, empty in found.empty.items()} | {MATCHED: np.full(len(rows), found.matched)}
        return pa.table({**dict(zip(found.columns.column_names, found.columns.columns, strict=True)), **flags})

    def _deal_events(self, task: Task, events: pa.Table) -> Iterator[Parcel]:
        to = self._task_of(task, events, self._node.keys)
        if gaps := [events[clock.id].is_null().to_numpy() for clock in self._clocks if events[clock.id].null_count]:
            to = np.where(reduce(np.logical_or, gaps), 0, to)  # so that the refusal counts them all
        return deal(events.drop_columns(ROW), to, "events")

    def _task_of(self, task: Task, table: pa.Table, keys: Sequence[Column]) -> np.ndarray:
        return task_of(key_table(table, keys, self._node.keys).columns, len(table), self.count, task.resources)


class _Events:
    """A source's stretches, and the further columns that are on their way back to them. `derived` defines those."""

    def __init__(self, tasks: Tasks, frame: Frame, derived: Mapping[str, Expr]) -> None:
        self.derived = derived
        self._tasks, self._frame = tasks, frame
        self._stretches = stretches_of(frame)
        self._starts = np.array([stretch.start for stretch in self._stretches])
        self._returning: dict[tuple[str, ...], DataFrame] = {}

    def send(self, columns: Sequence[Column], work: Callable[[Task, pa.Table], Iterable[Parcel]]) -> DataFrame:
        """The parcels that `work` makes of each stretch, given these columns and its rows' positions."""
        derived, stretches, starts = self.derived, self._stretches, self._starts

        def on_stretch(task: Task, stretch: Stretch, further: Iterable[pa.Table] = ()) -> Iterable[Parcel]:
            frame = with_formulas(reduce(Frame.attach, further, stretch.frame), columns, derived, task.resources)
            batches = frame.scan(list(dict.fromkeys(column.id for column in columns)))
            return work(task, numbered(pa.concat_tables(batch for _, batch in batches), stretch.start))

        def on_return(task: Task, delivery: Delivery) -> Iterable[Parcel]:
            some_row = next(iter(delivery.values()))[ROW][0].as_py()
            stretch = stretches[np.searchsorted(starts, some_row, "right") - 1]
            return on_stretch(task, stretch, (_in_order(table, stretch.start) for table in delivery.values()))

        reads = upstream(columns, derived).keys()
        if not (needed := [parcels for ids, parcels in self._returning.items() if not reads.isdisjoint(ids)]):
            return self._tasks.send(on_stretch, stretches)
        return self._tasks.deliver(reduce(DataFrame.union, needed), len(stretches), on_return)

    def add_replacements(self, node: History) -> None:
        count, back = self._tasks.enough_for(len(self._frame)), self._way_back([revisions.REPLACED])

        def deal_states(task: Task, stretch: Stretch) -> Iterator[Parcel]:
            for start, batch in (frame := stretch.frame).scan(revisions.state_columns(node, frame)):
                states = revisions.states_of(node, batch, stretch.start + start, task.resources)
                yield from deal(states, task_of(states.columns[: len(node.id)], len(states), count, task.resources))

        def send_back(_: Task, delivery: Delivery) -> Iterator[Parcel]:
            states = delivery["rows"]
            return back(pa.table({revisions.REPLACED: revisions.replacements(node, states), ROW: states[ROW]}))

        states = self._tasks.send(deal_states, self._stretches)
        self._returning[(revisions.REPLACED,)] = self._tasks.deliver(states, count, send_back)

    def add_history(self, nodes: Mapping[str, History], events_of: EventsOf) -> None:
        """One hop: a join whose rows are these events."""
        tasks, node, back = self._tasks, next(iter(nodes.values())), self._way_back([*nodes])
        others, _ = events_of(node.source)
        join = Join(nodes, others, tasks.enough_for(len(self._frame) + len(others)))
        parcels = join.send_events(tasks, others, events_of).union(self.send(join.reads, join.deal_rows))

        def has_match(task: Task, delivery: Delivery) -> list[Parcel]:
            return [reply(task, pc.any(join.answer(task, delivery)[MATCHED]).as_py())]

        def send_back(task: Task, delivery: Delivery) -> Iterable[Parcel]:
            found = join.answer(task, delivery).select([*nodes])
            return back(found.append_column(ROW, delivery["rows"][ROW])) if len(found) else ()

        if len(self._frame) and not any(tasks.results(tasks.deliver(parcels, join.count, has_match))):
            raise no_match(node, self._frame, others)
        self._returning[tuple(nodes)] = tasks.deliver(parcels, join.count, send_back)

    def _way_back(self, ids: Sequence[str]) -> Callable[[pa.Table], Iterator[Parcel]]:
        """Sends the columns with these ids to the stretches that their rows' positions are in."""
        starts = self._starts
        return lambda rows: deal(rows, np.searchsorted(starts, rows[ROW].to_numpy(), "right") - 1, ids[0])


def _in_order(rows: pa.Table, start: int) -> pa.Table:
    return rows.drop_columns(ROW).take(pc.inverse_permutation(rows[ROW].to_numpy() - start))


def _none(columns: list[Column]) -> pa.Table:
    return pa.table({column.id: pa.array([], ARROW_TYPES[column.type]) for column in columns})
