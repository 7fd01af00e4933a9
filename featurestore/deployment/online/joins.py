"""Giving rows their history from a publication, one row at a time, in Python."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from featurestore.deployment.online.layout import (
    BucketCodec,
    EventTable,
    Header,
    ValueTable,
    buckets_of,
    decoder,
    needs_event_time,
    record_key,
    slot_of,
    time_slot,
)
from featurestore.engine.history.timing import Timing
from featurestore.expr.arrow import LOWEST
from featurestore.expr.history import History
from featurestore.expr.nodes import Expr
from featurestore.expr.plan import upstream
from featurestore.expr.scalar import RowProgram

# A row's values by id. Under ROW_TIME is its time in microseconds, and under OVERRIDE any history that its caller gave.
RowValues = dict[str, Any]
ROW_TIME, OVERRIDE = "#time", "#override"
# Gives some buckets of the publication.
Read = Callable[[Sequence[int]], list[bytes | None]]
# Gives, for a row's time, the `start` and the `end` of the times that it sees, and its as-of moment.
Bounds = Callable[[int], tuple[int, int, int]]
# Given a table of events and some history that shares its arguments, makes what gives rows their values of it.
EventJoins = Callable[[EventTable, Mapping[str, History]], Callable[[list[RowValues]], None]]
# Gives a history value, from a record's slots and the row's time.
_Reader = Callable[[list[Any], int], Any]


def bounds_of(node: History) -> Bounds:
    """The one-row form of `Timing`. Only calendars and refreshes, which are rare here, take the arrays' slower way."""
    timing, window = Timing.of(node), node.window
    if node.clock.calendar or node.clock.refresh:

        @lru_cache(maxsize=16)
        def by_arrays(time: int) -> tuple[int, int, int]:
            times = np.array([time])
            start = LOWEST if window is None else int(timing.start(times, window)[0])
            return start, int(timing.end(times)[0]), int(timing.as_of(times)[0])

        return by_arrays
    # With no calendar, each bound lies a fixed length from the row's time.
    epoch = np.zeros(1, np.int64)
    start, end, as_of = (
        int(at[0]) for at in (timing.start(epoch, window or 0), timing.end(epoch), timing.as_of(epoch))
    )
    if window is None:
        return lambda time: (LOWEST, time + end, time + as_of)
    return lambda time: (time + start, time + end, time + as_of)


@dataclass
class _ValueJoin:
    """The history values that one record of a `ValueTable` holds."""

    number: int
    # The times at which the table's second period, and each later one, begins.
    changes: list[int]
    key: list[str]  # the ids of the row's columns
    defaults: list[Any]
    readers: list[tuple[str, _Reader]]


@dataclass
class Stage:
    """The joins whose keys are known once the earlier stages are done. `compute` gives the keys that are formulas."""

    buckets: BucketCodec
    size: int
    compute: Callable[[RowValues], RowValues] | None
    on_values: list[_ValueJoin] = field(default_factory=list)
    on_events: list[Callable[[list[RowValues]], None]] = field(default_factory=list)

    def keys(self, rows: list[RowValues]) -> tuple[list[bytes], list[int]]:
        """The keys of the records that the rows need, and the buckets in which to look for them."""
        keys = []
        for values in rows:
            if self.compute:
                values |= self.compute(values)
            for join in self.on_values:
                number = join.number + bisect_right(join.changes, values[ROW_TIME])
                keys.append(record_key(number, [values[id] for id in join.key]))
        return keys, buckets_of(keys, self.size)

    def fill(self, rows: list[RowValues], keys: list[bytes], numbers: list[int], found: list[bytes | None]) -> None:
        """Give the rows this stage's values, from the buckets that `keys` asked for."""
        for fill in self.on_events:
            fill(rows)
        records = map(self.buckets.find, keys, numbers, found)
        for values in rows:
            time = values[ROW_TIME]
            for join in self.on_values:
                slots = next(records) or join.defaults
                for id, read in join.readers:
                    values[id] = read(slots, time)
            if OVERRIDE in values:
                values |= values[OVERRIDE]


def plan_stages(definitions: Mapping[str, Expr], header: Header | None, on_events: EventJoins | None) -> list[Stage]:
    """How to give rows each node of history among `definitions`, all of which the publication has. There is a stage."""
    history = {id: node for id, node in definitions.items() if isinstance(node, History)}
    formulas = {id: expr for id, expr in definitions.items() if id not in history}

    @cache
    def depth(id: str) -> int:
        return max((1 + depth(read) for read in upstream(history[id].args, formulas) if read in history), default=0)

    stages = []
    for level in range(1 + max(map(depth, history), default=0)):
        nodes = {id: node for id, node in history.items() if depth(id) == level}
        computed = {read.id: read for node in nodes.values() for read in node.row_columns if read.id in formulas}
        buckets, size = (BucketCodec(header.id), header.buckets) if header else (BucketCodec(""), 0)
        stages.append(stage := Stage(buckets, size, RowProgram(computed, formulas).run if computed else None))
        for table, joined in _by_record(nodes, header) if header else ():
            if isinstance(table, ValueTable):
                stage.on_values.append(_value_join(table, joined))
            else:
                assert on_events
                stage.on_events.append(on_events(table, joined))
    return stages


def run_stages(stages: Sequence[Stage], rows: list[RowValues], read: Read) -> None:
    for stage in stages:
        keys, numbers = stage.keys(rows)
        stage.fill(rows, keys, numbers, read(numbers))


def table_of(id: str, node: History, header: Header) -> ValueTable | EventTable | None:
    """The table from which a publication serves a history value, if it has one."""
    slot = slot_of(id, node)
    return header.table_of(slot) or header.table_of(time_slot(slot))


def _by_record(
    nodes: Mapping[str, History], header: Header
) -> list[tuple[ValueTable | EventTable, dict[str, History]]]:
    joins: dict[object, tuple[ValueTable | EventTable, dict[str, History]]] = {}
    for name, node in nodes.items():
        table = table_of(name, node, header)
        assert table
        joins.setdefault((id(table), *(read.id for read in node.row_columns)), (table, {}))[1][name] = node
    return list(joins.values())


def _value_join(table: ValueTable, nodes: Mapping[str, History]) -> _ValueJoin:
    key = [read.id for read in next(iter(nodes.values())).row_keys]
    readers = [(id, _reader(slot_of(id, node), node, list(table.slots))) for id, node in nodes.items()]
    return _ValueJoin(table.number, table.periods[1:-1], key, list(table.slots.values()), readers)


def _reader(slot: str, node: History, slots: list[str]) -> _Reader:
    """Ages count from the row's own time, however old the finished values are."""
    if not needs_event_time(node):
        return _stored(slots.index(slot), node)
    when, is_lookup = slots.index(time_slot(slot)), node.agg == "lookup"
    value: _Reader = _stored(slots.index(slot), node) if is_lookup else lambda record, now: (now - record[when]) / 1e6
    # A newest event can grow too old. In a periodic source, only `max_age` moves between one refresh and the next.
    expires = is_lookup or (node.agg == "time_since_last" and not node.clock.refresh)
    bounds = bounds_of(replace(node, window=node.window if expires else None, clock=replace(node.clock, refresh=None)))

    def read(record: list[Any], now: int) -> Any:
        return None if record[when] is None or record[when] < bounds(now)[0] else value(record, now)

    return read


def _stored(position: int, node: History) -> _Reader:
    if decode := decoder(node.type):
        return lambda record, _: decode(record[position])
    return lambda record, _: record[position]
