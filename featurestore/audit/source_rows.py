"""The source rows behind a value of history, found by a plain scan rather than by the join that computed it.

The time rules are written here a second time, for one row, so that `explain` checks the kernel and does not repeat it.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.build.replay import Replay
from featurestore.engine.frame import Frame
from featurestore.engine.history.keys import DAY, key_table, microseconds
from featurestore.engine.keys import group_numbers
from featurestore.engine.local import LocalEngine
from featurestore.engine.rows import Rows
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints, Mask, python_values, type_from_arrow
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, column
from featurestore.expr.plan import ROW
from featurestore.expr.values import EPOCH, as_json
from featurestore.storage.manifest import Origin

# Of a longer history, only so many rows are listed. All are counted.
MOST_ROWS = 1_000
# In a join of joins, the next hop is followed for this many of those rows, and later hops for one of theirs.
MOST_FOLLOWED = 10
_SECOND = 1_000_000


def plain_value(values: pa.ChunkedArray) -> Any:
    """The JSON form of a column's first value."""
    return as_json(python_values(values[:1], type_from_arrow(values.type))[0])


def place_of(origins: Sequence[Origin], position: int) -> dict[str, Any]:
    """The user's file that held a row, and its place among that file's rows, from 0."""
    for origin in origins:
        if position < origin.rows:
            break
        position -= origin.rows
    return {"file": origin.name, "file_sha256": origin.sha256, "file_row": position}


class SourceRows:
    """Finds the evidence for one row of a build. Its columns of history share the scans for its keys."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._scans: dict[Hashable, tuple[pa.Table, pa.Table | None]] = {}

    def rows_behind(
        self, node: History, arguments: Sequence[pa.ChunkedArray], follow: int = MOST_FOLLOWED
    ) -> dict[str, Any]:
        """`arguments` hold the row's key, perhaps its id, and its time."""
        of_key, states = self._scan(node, arguments)
        bounds = _Bounds.of(node, arguments[-1])
        used, left_out = _choose(
            node, bounds, self._engine(node, Frame.of_table(of_key)), states, arguments[len(node.keys) : -1]
        )
        listed = used[:MOST_ROWS] if node.agg == "first" else used[-MOST_ROWS:]
        rows = self._describe(node, self._engine(node, Frame.of_table(of_key.take(listed))), states, follow)
        return {
            "source": str(self._replay.manifest.sources[node.source].source),
            "key": {self._name(key): plain_value(own) for key, own in zip(node.keys, arguments, strict=False)},
            "agg": node.agg,
            **bounds.shown(node, arguments[-1]),
            "row_count": len(used),
            **left_out,
            "rows": rows,
        }

    def _engine(self, node: History, events: Frame) -> LocalEngine:
        """Some events, with their derived columns. The kernel gives those, and `_describe` scans for their evidence."""
        return LocalEngine(events, node.derived, self._replay.events_of, self._replay.job.resources)

    def _scan(self, node: History, arguments: Sequence[pa.ChunkedArray]) -> tuple[pa.Table, pa.Table | None]:
        """The source's rows that have the row's key and, if it has an `id`, all the states of their events."""
        wanted = key_table(_table(node.row_keys, arguments), node.row_keys, node.keys)
        stored = {read.id: read for read in node.stored_columns()}
        scan = node.source, *(key.id for key in node.keys), *map(plain_value, wanted.columns), *stored
        if scan not in self._scans:
            every = self._engine(node, self._replay.events_of(node.source)[0])
            of_key = _collect(every, stored.values(), _among(every.rows(node.keys), node.keys, wanted))
            states = None
            if node.id:
                related = _among(every.rows(node.id), node.id, key_table(of_key, node.id, node.id))
                states = _collect(every, [*node.id, *filter(None, [node.available])], related)
            self._scans[scan] = of_key, states
        return self._scans[scan]

    def _describe(
        self, node: History, listed: LocalEngine, states: pa.Table | None, follow: int
    ) -> list[dict[str, Any]]:
        parts = {"time": node.time, "available": node.available, "valid_to": node.valid_to, "value": node.value}
        shown = {name: expr for name, expr in parts.items() if expr}
        values, positions = listed.collect(shown.values()), listed.frame.attached[ROW].to_numpy()
        origins = self._replay.manifest.sources[node.source].snapshot.origins(self._replay.build.locate)
        rows = [
            place_of(origins, position)
            | {name: plain_value(cells[at:]) for name, cells in zip(shown, values.columns, strict=True)}
            for at, position in enumerate(positions.tolist())
        ]
        if states is not None:
            ids, (number, count) = listed.collect(node.id).columns, _state_numbers(node, states)
            for at, (row, place) in enumerate(zip(rows, states[ROW].to_numpy().searchsorted(positions), strict=True)):
                row["id"] = {
                    self._name(part): plain_value(cells[at:]) for part, cells in zip(node.id, ids, strict=True)
                }
                row |= {"state": int(number[place]), "states": int(count[place])}
        followed = range(len(rows))[:follow] if node.agg == "first" else range(len(rows))[-follow:]
        for id, hop in node.derived.items():
            if isinstance(hop, History):
                result, *arguments = listed.collect([column(id, hop.type), *hop.args]).columns
                for at in followed:
                    history = self.rows_behind(hop, [each[at : at + 1] for each in arguments], follow=1)
                    found = {"column": self._name_of(id), "result": plain_value(result[at:]), "history": history}
                    rows[at].setdefault("hops", []).append(found)
        return rows

    def _name(self, read: Column) -> str:
        raw = self._replay.plan.raw.get(read.id)
        return raw.name if raw else self._name_of(read.id)

    def _name_of(self, derived: str) -> str:
        """A derived column's id is its source, a slash, and the id of the feature or column that it stands for."""
        return self._replay.plan.name_of(derived.partition("/")[2])


@dataclass(frozen=True)
class _Bounds:
    """One row sees the events from `start` to just before `end`, in the states that they had at `as_of`."""

    start: int
    end: int
    as_of: int

    @classmethod
    def of(cls, node: History, row_time: pa.ChunkedArray) -> "_Bounds":
        if not node.time:
            return cls(LOWEST, HIGHEST, HIGHEST)
        if row_time.null_count:
            return cls(LOWEST, LOWEST, LOWEST)
        return cls.at(node, int(_instants(row_time, node.clock.row_zone)[0]))

    @classmethod
    def at(cls, node: History, time: int) -> "_Bounds":
        clock, window, is_lookup = node.clock, node.window, node.agg == "lookup"
        # With dates on both sides, lengths are measured on the wall clock.
        now = _to_wall(time, clock.row_zone) // DAY * DAY if clock.calendar else time

        def instant(moment: int) -> int:
            return _from_wall(moment, clock.zone) if clock.calendar else moment

        if node.outcome:
            known = instant(now + node.known_after)
            if window is None:
                return cls(LOWEST, HIGHEST, known)
            return cls(instant(now) + node.outcome.strictly_later, instant(now + window), known)
        as_of = _last_refresh(now - clock.delay, clock.refresh, "UTC" if clock.calendar else clock.zone)
        start = LOWEST if window is None else instant((now if is_lookup else as_of) - node.offset - window)
        return cls(max(start, LOWEST), instant(as_of - node.offset) + is_lookup, instant(as_of))

    def shown(self, node: History, row_time: pa.ChunkedArray) -> dict[str, Any]:
        """`until` is the last time that a lookup takes, or the first that a window does not."""
        if not node.time or row_time.null_count:
            return {"as_of": None, "since": None, "until": None}
        own = int(_instants(row_time, node.clock.row_zone)[0])
        as_of, until = (
            plain_value(row_time) if time == own else _iso(time)
            for time in (self.as_of, self.end - (node.agg == "lookup"))
        )
        return {"as_of": as_of, "since": _iso(self.start), "until": until}


def _choose(
    node: History, bounds: _Bounds, events: LocalEngine, states: pa.Table | None, own_id: Sequence[pa.ChunkedArray]
) -> tuple[Ints, dict[str, int]]:
    """The places, in order of time, of those of a key's events that were used, and why others were not."""
    table, size = pa.table(dict(events.frame.attached)), len(events)
    time = _instants(table[node.time.id], node.clock.zone) if node.time else np.zeros(size, np.int64)
    available = _available(node, table) if node.time and (node.available or node.clock.known_at_end) else None
    known = (time < bounds.end) & (True if available is None else available <= bounds.as_of)
    for outcome in node.outcomes_read:
        known &= _each(time, partial(_label_known, outcome)) <= bounds.as_of
    counts = np.array(events.collect([node.where])[0].fill_null(False), bool) if node.where else np.ones(size, bool)
    left_out = {"not_yet_known": int(np.count_nonzero(counts & ~known))}
    counts &= known & (time >= bounds.start)
    if states is not None:
        current, deleted = _current(node, states, bounds.as_of), _deleted(node, table)
        counts &= ~deleted
        is_current = np.isin(table[ROW].to_numpy(), current)
        left_out["replaced"] = int(np.count_nonzero(counts & ~is_current))
        counts &= is_current
    if node.row_id:
        own = key_table(_table(node.row_id, own_id), node.row_id, node.id)
        counts &= ~_is_in(key_table(table, node.id, node.id), own)
    if node.agg != "lookup":
        counts &= events.collect([node.value])[0].is_valid().to_numpy()
    used = np.flatnonzero(counts)
    used = used[np.lexsort([time[used]] if available is None else [available[used], time[used]])]
    if node.agg == "lookup":
        used = used[-1:]
        if node.valid_to and len(used) and (valid_to := table[node.valid_to.id].take(used)).null_count == 0:
            left_out["expired"] = int(_instants(valid_to, node.clock.zone)[0] < bounds.end)
            used = used[left_out["expired"] :]
    return used, left_out


def _label_known(outcome: History, time: int) -> int:
    return _Bounds.at(outcome, time).as_of


def _current(node: History, states: pa.Table, as_of: int) -> Ints:
    """The positions of the states that were current: of each event's, the last that was available."""
    event, available, order = _state_order(node, states)
    order = order[available[order] <= as_of]
    is_last = np.diff(event[order], append=-1) != 0
    positions: Ints = states[ROW].to_numpy()[order[is_last]]
    return positions


def _state_numbers(node: History, states: pa.Table) -> tuple[Ints, Ints]:
    """For each state, its number among those of its event, from 1, and how many those are."""
    event, _, order = _state_order(node, states)
    number = np.empty(len(event), np.int64)
    number[order] = np.arange(len(event)) - event[order].searchsorted(event[order]) + 1
    return number, np.bincount(event)[event]


def _state_order(node: History, states: pa.Table) -> tuple[Ints, Ints, Ints]:
    """Each state's event and availability, and the order that sorts by those and then by position."""
    event = group_numbers(states[part.id] for part in node.id)
    available = _available(node, states) if node.available else np.full(len(event), LOWEST)
    return event, available, np.lexsort([available, event])


def _deleted(node: History, table: pa.Table) -> Mask:
    if not node.deleted:
        return np.zeros(len(table), bool)
    return np.array(table[node.deleted.id].cast(pa.bool_()).fill_null(False), bool)


def _available(node: History, table: pa.Table) -> Ints:
    known_by, zone = node.available or node.time, node.clock.zone
    assert known_by
    times = _instants(table[known_by.id], zone)
    if not node.clock.known_at_end:
        return times
    return _each(times, lambda time: _from_wall((_to_wall(time, zone) // DAY + 1) * DAY, zone))


def _among(events: Rows, columns: Sequence[Column], wanted: pa.Table) -> Mask:
    """Which events have, in `columns`, the values of some row of `wanted`."""
    batches = events.batches(events.program({each.id: each for each in columns}))
    return np.concatenate([_is_in(key_table(batch, columns, columns), wanted) for batch in batches])


def _is_in(keys: pa.Table, wanted: pa.Table) -> Mask:
    """A NULL matches nothing."""
    wanted = wanted.drop_null()
    found = np.array(pc.is_in(keys[0], wanted[0].combine_chunks()), bool)
    if keys.num_columns > 1:
        numbers = group_numbers(pa.concat_tables([wanted, keys.filter(found)]).columns)
        found[found.copy()] = np.isin(numbers[len(wanted) :], numbers[: len(wanted)])
    return found


def _collect(events: LocalEngine, columns: Iterable[Column], chosen: Mask) -> pa.Table:
    by_id: dict[str, Expr] = {each.id: each for each in columns}
    return events.rows(by_id.values(), chosen).collect(by_id).append_column(ROW, [np.flatnonzero(chosen)])


def _table(columns: Sequence[Column], values: Sequence[pa.ChunkedArray]) -> pa.Table:
    return pa.table({read.id: each for read, each in zip(columns, values, strict=False)})


def _instants(times: pa.ChunkedArray, zone: str) -> Ints:
    """A date stands for its midnight in `zone`."""
    ticks = microseconds(times)
    return _each(ticks, lambda wall: _from_wall(wall, zone)) if pa.types.is_date(times.type) else ticks


def _each(times: Ints, rule: Callable[[int], int]) -> Ints:
    """A rule for one time, applied to each that is not NULL."""
    distinct, places = np.unique(times, return_inverse=True)
    return np.array([time if time == LOWEST else rule(time) for time in distinct.tolist()], np.int64)[places]


@lru_cache(maxsize=64)
def _last_refresh(time: int, every: int | None, zone: str) -> int:
    """Round down on the wall clock. If the clocks have changed since then, walk back to when they came to that mark."""
    if not every:
        return time
    mark = (wall := _to_wall(time, zone)) // every * every
    if _to_wall(found := time - (wall - mark), zone) == mark:
        return found
    found = time // _SECOND * _SECOND
    while _to_wall(found - _SECOND, zone) // every * every == mark:
        found -= _SECOND
    return found


def _to_wall(time: int, zone: str) -> int:
    return time + _offset(_near(time).astimezone(ZoneInfo(zone)))


def _from_wall(wall: int, zone: str) -> int:
    return wall - _offset(_near(wall).replace(tzinfo=ZoneInfo(zone)))


def _offset(moment: datetime) -> int:
    return (moment.utcoffset() or timedelta()) // timedelta.resolution


def _near(time: int) -> datetime:
    """The time, or the nearest that Python can put in any zone."""
    first, last = (datetime(year, 6, 1, tzinfo=UTC) - EPOCH for year in (1, 9999))
    return EPOCH + min(max(timedelta(microseconds=time), first), last)


def _iso(time: int) -> str | None:
    """None for a time outside the calendar."""
    try:
        return (EPOCH + timedelta(microseconds=time)).isoformat()
    except OverflowError:
        return None
