"""A point-in-time join: rows and events are sent to tasks by key, and each task joins its own as one machine would."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from featurestore.engine.frame import Frame
from featurestore.engine.history.keys import key_table
from featurestore.engine.history.read import SortCache, read_history
from featurestore.engine.spark.parcels import Delivery, Parcel, deal, task_of
from featurestore.engine.spark.shipping import Task
from featurestore.engine.spark.stretches import Stretch, stretches_of
from featurestore.engine.spark.tasks import Tasks
from featurestore.errors import about
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.history import History
from featurestore.expr.nodes import Column

# Beside the answers: the rows that found nothing, for each id after this prefix, and whether their task matched a key.
EMPTY, MATCHED = "#empty ", "#matched"


class Join:
    """`nodes` are as for `read_history`, and `count` tasks share the work."""

    def __init__(self, nodes: Mapping[str, History], events: Frame, count: int) -> None:
        self.count = count
        self._nodes = nodes
        self._node = node = next(iter(nodes.values()))
        self._stored = events.stored
        self._clocks = [clock for clock in (node.time, node.time and node.available) if clock]
        exprs = [expr for each in nodes.values() for expr in (each.value, each.where) if expr]
        reads = [*node.keys, *self._clocks, *(read for expr in exprs for read in expr.columns())]
        self._columns = list({read.id: read for read in reads}.values())
        # What the rows must bring: their keys, and then their time.
        self.reads = [arg for arg in node.args if isinstance(arg, Column)]

    def send_events(self, tasks: Tasks, events: Frame) -> DataFrame:
        return tasks.send(self._deal_events, stretches_of(events))

    def deal_rows(self, task: Task, rows: pa.Table) -> Iterator[Parcel]:
        return deal(rows, self._task_of(task, rows, self.reads[: len(self._node.keys)]))

    def answer(self, task: Task, delivery: Delivery) -> pa.Table:
        """New columns for the rows that were delivered. With no rows, the events are still checked."""
        rows, events = delivery.get("rows", _none(self.reads)), delivery.get("events", _none(self._columns))
        # The names in the source are for messages.
        source = Frame(Frame.of_table(events).parts, self._stored).attach(events)
        with nullcontext() if self._clocks or self.count == 1 else about("among one task's keys"):
            found = read_history(self._nodes, Frame.of_table(rows), source, SortCache(None, ""), task.resources)
        flags = {EMPTY + id: empty for id, empty in found.empty.items()} | {MATCHED: np.full(len(rows), found.matched)}
        return pa.table({**dict(zip(found.columns.column_names, found.columns.columns, strict=True)), **flags})

    def _deal_events(self, task: Task, stretch: Stretch) -> Iterator[Parcel]:
        events = stretch.read(self._columns)
        to = self._task_of(task, events, list(self._node.keys))
        if gaps := [events[clock.id].is_null().to_numpy() for clock in self._clocks if events[clock.id].null_count]:
            to = np.where(reduce(np.logical_or, gaps), 0, to)  # so that the refusal counts them all
        return deal(events, to, "events")

    def _task_of(self, task: Task, table: pa.Table, keys: list[Column]) -> np.ndarray:
        return task_of(key_table(table, keys, self._node.keys).columns, len(table), self.count, task.resources)


def _none(columns: list[Column]) -> pa.Table:
    return pa.table({column.id: pa.array([], ARROW_TYPES[column.type]) for column in columns})
