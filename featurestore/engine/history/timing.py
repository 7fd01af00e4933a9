"""The time rules of history: which moment a row reads a source at, and which events' times it looks for.

Times are arrays of microseconds since 1970. NULL is the lowest integer, and stays so. No rule ever gives a later row
an earlier bound, which is what lets the kernel sweep through sorted rows.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame
from featurestore.engine.history.keys import DAY, microseconds
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints, Mask
from featurestore.expr.history import Clock, History, Outcome
from featurestore.expr.values import EPOCH

_MICROSECOND = timedelta(microseconds=1)
# Python's calendar, with a margin. Beyond it, a zone is taken to keep the offset that it has at the edge.
_FIRST_DAY, _LAST_DAY = -719_000, 2_932_000


class Timing(NamedTuple):
    """The bounds of what rows see. Its methods take the rows' times.

    A row sees a state of an event if `start <= time < end` and `available <= as_of < replaced`.
    """

    clock: Clock
    is_lookup: bool
    offset: int
    outcome: Outcome | None
    within: int  # the length of an outcome's window

    @classmethod
    def of(cls, node: History) -> Self:
        within = (node.window or 0) if node.outcome else 0
        return cls(node.clock, node.agg == "lookup", node.offset, node.outcome, within)

    @property
    def looks_past_as_of(self) -> bool:
        """Whether an event whose time is later than the as-of moment can be seen."""
        return self.is_lookup and self.outcome is not None

    def as_of(self, times: Ints) -> Ints:
        """The moment at which the source is read. For an outcome, that is when it is known."""
        return self._moved(times, self.within + self.outcome.settle) if self.outcome else self._refreshed(times, 0)

    def end(self, times: Ints) -> Ints:
        """The first time that is too late. A lookup includes its moment, and a window does not."""
        if self.looks_past_as_of:
            return np.where(times == LOWEST, LOWEST, HIGHEST)
        if self.outcome:
            return self._moved(times, self.within)
        return shift(self._refreshed(times, -self.offset), int(self.is_lookup))

    def start(self, times: Ints, window: int) -> Ints:
        """The first time that is recent enough. A lookup's `max_age` counts from the row, however stale the source."""
        if self.outcome:
            return shift(self._moved(times, 0), int(self.outcome.strictly_later))
        return (self._moved if self.is_lookup else self._refreshed)(times, -self.offset - window)

    def has_expired(self, times: Ints, valid_to: Ints) -> Mask:
        """Whether the event that each row's lookup found had passed its `valid_to`."""
        return valid_to < self.end(times)

    def is_mature(self, times: Ints) -> Mask:
        """Whether the source is complete up to the moment at which each row's outcome is known."""
        assert self.outcome and self.outcome.complete_until is not None
        return self.as_of(times) <= self.outcome.complete_until

    def _moved(self, times: Ints, length: int) -> Ints:
        """The rows' own times, moved by a length."""
        if self.clock.calendar:
            return from_wall(shift(midnight(times, self.clock.row_zone), length), self.clock.zone)
        return shift(times, length)

    def _refreshed(self, times: Ints, length: int) -> Ints:
        """The last refresh that each row has seen, moved by a length."""
        clock = self.clock
        if clock.calendar:
            wall = _round_down(shift(midnight(times, clock.row_zone), -clock.delay), clock.refresh or 1)
            return from_wall(shift(wall, length), clock.zone)
        moment = shift(times, -clock.delay)
        return shift(last_refresh(moment, clock.refresh, clock.zone) if clock.refresh else moment, length)


def label_known(node: History, row_times: pa.ChunkedArray) -> Ints:
    """When each row's outcome is known."""
    return Timing.of(node).as_of(instants(row_times, node.clock.row_zone))


def label_window_end(node: History, row_times: pa.ChunkedArray) -> Ints:
    """The first time that each row's outcome does not count."""
    return Timing.of(node).end(instants(row_times, node.clock.row_zone))


def complete_until(node: History, events: Frame) -> int:
    """The time up to which an outcome's source holds every event.

    Unless the source says, that is the earlier of its greatest `time` and its greatest `available`.
    """
    assert node.outcome
    return min(newest(node, events)) if node.outcome.complete_until is None else node.outcome.complete_until


def newest(node: History, events: Frame) -> tuple[int, int]:
    """The greatest time among some events, and the greatest at which one became known."""
    assert node.time
    time, known = LOWEST, LOWEST
    for _, batch in events.scan(list({node.time.id, (node.available or node.time).id})):
        time = int(instants(batch[node.time.id], node.clock.zone).max(initial=time))
        known = int(availability(node, batch).max(initial=known))
    return time, known


def with_completeness(nodes: Mapping[str, History], find: Callable[[History], int]) -> dict[str, History]:
    """Nodes of one source, each outcome with its `complete_until`. If the source does not say, `find` does."""
    undecided = {id: node for id, node in nodes.items() if node.outcome and node.outcome.complete_until is None}
    until = find(next(iter(undecided.values()))) if undecided else None
    return dict(nodes) | {
        id: replace(node, outcome=node.outcome and replace(node.outcome, complete_until=until))
        for id, node in undecided.items()
    }


def availability(node: History, events: pa.Table) -> Ints:
    """When each event of a timed source became known. `events` has its columns by id."""
    known_by = node.available or node.time
    assert known_by
    return known_from(events[known_by.id], node.clock.zone, at_end=node.clock.known_at_end)


def known_from(available: pa.ChunkedArray, zone: str, *, at_end: bool) -> Ints:
    """When rows became known, given their `available` or else their `time`. With `at_end`, at the next midnight."""
    times = instants(available, zone)
    return from_wall(shift(midnight(times, zone), DAY), zone) if at_end else times


def instants(times: pa.ChunkedArray, zone: str) -> Ints:
    """A column of times, or of dates, each of which stands for its midnight in `zone`."""
    return from_wall(microseconds(times), zone) if pa.types.is_date(times.type) else microseconds(times)


def shift(times: Ints, length: int) -> Ints:
    """`times + length`, stopping at the ends of the 64-bit range."""
    if not length:
        return times
    if length < 0:
        length = min(-length, 2**64 - 1)
        return (np.maximum(times, LOWEST + length).view(np.uint64) - length).view(np.int64)
    return np.where(times == LOWEST, LOWEST, np.minimum(times, HIGHEST - length) + length)


def last_refresh(times: Ints, every: int, zone: str) -> Ints:
    """The last instant at which the clocks of `zone` came to a multiple of `every`, or jumped over one."""
    offsets = _offsets(times, partial(_offset_at_instant, zone)) if zone != "UTC" else 0
    marks = _round_down(times + offsets, every)
    found = marks - offsets
    if zone != "UTC":
        changed = _offsets(found, partial(_offset_at_instant, zone)) != offsets
        pairs, places = np.unique(np.stack([found[changed], marks[changed]], axis=1), axis=0, return_inverse=True)
        moments = [_refresh_across_change(guess, mark, every, zone) for guess, mark in pairs.tolist()]
        found[changed] = np.array(moments, np.int64)[places.ravel()]
    return found


def _refresh_across_change(guess: int, mark: int, every: int, zone: str) -> int:
    """When the clocks came to `mark`, given that they were changed less than `every` after the instant `guess`."""
    before = _offset_at_instant(zone, guess)
    change = guess + bisect_left(range(every), True, key=lambda step: _offset_at_instant(zone, guess + step) != before)
    had_reached_it = (change - 1 + before) // every * every == mark
    return mark - before if had_reached_it else change


def midnight(times: Ints, zone: str) -> Ints:
    """The start of each time's day, as the clocks of `zone` show it."""
    return _round_down(times if zone == "UTC" else times + _offsets(times, partial(_offset_at_instant, zone)), DAY)


def from_wall(wall: Ints, zone: str) -> Ints:
    """The instants at which the clocks of `zone` first show these times."""
    return wall if zone == "UTC" else wall - _offsets(wall, partial(_offset_at_wall, zone))


def _round_down(times: Ints, step: int) -> Ints:
    return np.where(times < LOWEST + step, LOWEST, times - times % step)


def _offsets(times: Ints, offset_at: Callable[[int], int]) -> Ints:
    """A zone's offset at each time. It is asked once for each day, and once for each time only on a day of change."""
    days = pa.array(times // DAY).dictionary_encode()
    starts, places = [day * DAY for day in days.dictionary.to_pylist()], days.indices.to_numpy()
    first, last = (np.array([offset_at(start + later) for start in starts], np.int64) for later in (0, DAY))
    offsets, changing = first[places], (first != last)[places]
    distinct, repeats = np.unique(times[changing], return_inverse=True)
    offsets[changing] = np.array([offset_at(time) for time in distinct.tolist()], np.int64)[repeats]
    # NULL stays NULL, and nothing overflows.
    return np.where((times < LOWEST + 2 * DAY) | (times > HIGHEST - 2 * DAY), 0, offsets)


def _offset_at_instant(zone: str, time: int) -> int:
    offset = (EPOCH + _in_calendar(time)).astimezone(ZoneInfo(zone)).utcoffset()
    return (offset or timedelta()) // _MICROSECOND


def _offset_at_wall(zone: str, wall: int) -> int:
    offset = (EPOCH + _in_calendar(wall)).replace(tzinfo=ZoneInfo(zone)).utcoffset()
    return (offset or timedelta()) // _MICROSECOND


def _in_calendar(time: int) -> timedelta:
    return min(max(time, _FIRST_DAY * DAY), _LAST_DAY * DAY) * _MICROSECOND
