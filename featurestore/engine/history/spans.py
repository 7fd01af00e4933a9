"""Which events each row sees, in a form that reduces them at a cost that does not depend on how many they are.

Rows and events are both sorted by key and time. Each reduction gives an array with a line for each window and a column
for each row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from featurestore.engine.history.order import running_total, search, stable_order
from featurestore.expr.arrow import LOWEST, Ints, Mask

# Given a number for each event, gives a total for each window and row.
Totals = Callable[[Ints], Ints]
Array = TypeVar("Array", Ints, Mask)


@dataclass(frozen=True)
class Ranges:
    """Each row sees the events from `start` to `stop`. This holds when every event is known once it has happened."""

    start: Ints  # by window and row
    stop: Ints  # by row
    events: int

    def only(self, kept: Mask) -> Self:
        before = running_total(kept)
        return type(self)(before.take(self.start), before.take(self.stop), int(before[-1]))

    def new_from(self) -> Ints:
        """For each row, where those of its events start that no row before it sees."""
        start: Ints = np.maximum(self.start.min(axis=0), np.concatenate([[0], self.stop[:-1]]))
        return start

    @cached_property
    def count(self) -> Ints:
        return self.stop - self.start

    def total(self, values: Ints) -> Ints:
        before = running_total(values)
        return before.take(self.stop) - before.take(self.start)

    def totals_in(self, period: Ints, wanted: Ints) -> Totals:
        """Totals over just those events whose `period` is the one `wanted` for the window and row."""
        stop = np.broadcast_to(self.stop, self.start.shape)
        start = search(period, wanted, self.start, stop)
        return Ranges(start, search(period, wanted + 1, start, stop), self.events).total

    def nth(self, ranks: Ints, wanted: Mask) -> Ints:
        """For each window and row that is `wanted`, the event that has `ranks` of the row's events before it."""
        return np.where(wanted, self.start + ranks, 0)

    def greatest(self, values: Ints) -> Ints:
        """Any range is covered by two blocks whose length is a power of two."""
        found = np.full(self.start.size, LOWEST)
        start, count, levels = self.start.ravel(), self.count.ravel(), _level(self.count.ravel())
        for level in range(levels.max(initial=-1) + 1):
            if level:
                values = np.maximum(values[: -(2 ** (level - 1))], values[2 ** (level - 1) :])
            at = np.flatnonzero(levels == level)
            first = start.take(at)
            found[at] = np.maximum(values.take(first), values.take(first + (count.take(at) - 2**level)))
        return found.reshape(self.start.shape)

    @cached_property
    def first(self) -> Ints:
        return self.start

    @cached_property
    def last(self) -> Ints:
        return np.broadcast_to(self.stop - 1, self.start.shape)

    def runs(self) -> "Runs":
        """The same, seen from the events."""
        leave = np.stack([count_up_to(start, self.events) for start in self.start])
        return Runs(count_up_to(self.stop, self.events), leave, len(self.stop))


@dataclass(frozen=True)
class Runs:
    """Each event is seen by the rows from `enter` to `leave`. Unlike a range of events, this survives late arrivals."""

    enter: Ints  # by event
    leave: Ints  # by window and event
    rows: int

    def delayed(self, available: Ints, time: Ints) -> Self:
        """Hide each event from the rows whose `time` is before it was `available`."""
        enter, stop = self.enter.copy(), self.leave.max(axis=0)
        late = np.flatnonzero((available > time.take(enter, mode="clip")) & (enter < stop))
        enter[late] = search(time, available[late], enter[late], stop[late])
        return type(self)(enter, np.maximum(self.leave, enter), self.rows)

    def replaced(self, until: Ints, time: Ints) -> Self:
        """Hide each event from the rows whose `time` is `until` or later."""
        gone = search(time, until, self.enter, self.leave.max(axis=0))
        return type(self)(self.enter, np.minimum(self.leave, gone), self.rows)

    def without_own(self, event_id: Ints, row_id: Ints) -> tuple[Self, Ints]:
        """Hide each event from the rows that have its id, by cutting its run in two at each of them.

        Ids are small integers. Returns the new runs, and for each the event that it belongs to.
        """
        rows = stable_order(row_id)
        places = row_id[rows] * (self.rows + 1) + rows
        first, stop = (places.searchsorted(event_id * (self.rows + 1) + at) for at in (self.enter, self.leave.max(0)))
        event = np.repeat(np.arange(len(first)), stop - first + 1)
        # The place, in `rows`, of the row at which each run is cut short. An event's last run is not.
        cut = first[event] + np.arange(len(event)) - running_total(stop - first + 1)[event]
        enter = np.where(cut > first[event], rows.take(cut - 1, mode="clip") + 1, self.enter[event])
        leave = np.minimum(self.leave[:, event], np.where(cut < stop[event], rows.take(cut, mode="clip"), self.rows))
        return type(self)(enter, np.maximum(leave, enter), self.rows), event

    def only(self, kept: Mask) -> Self:
        return type(self)(self.enter[kept], self.leave.compress(kept, axis=1), self.rows)

    @cached_property
    def count(self) -> Ints:
        entered = count_up_to(self.enter, self.rows)
        return np.stack([entered - count_up_to(leave, self.rows) for leave in self.leave])

    def total(self, values: Ints) -> Ints:
        changes = np.zeros((len(self.leave), self.rows + 1), np.int64)
        np.add.at(changes[0], self.enter, values)
        changes[1:] = changes[0]
        for change, leave in zip(changes, self.leave, strict=True):
            np.subtract.at(change, leave, values)
        return changes[:, :-1].cumsum(axis=1)

    def totals_in(self, period: Ints, wanted: Ints) -> Totals:
        """Totals over just those events whose `period` is the one `wanted` for the window and row.

        With events in order of period and row, a total is what has entered by then, less what has left.
        """
        periods, number = np.unique(period, return_inverse=True)
        asked = periods.searchsorted(wanted)
        is_there = periods.take(asked, mode="clip") == wanted
        # A period that has no events is asked about before anything has entered.
        places = np.where(is_there, asked * (self.rows + 1) + np.arange(self.rows), -1)

        def passed(rows: Ints, places: Ints) -> tuple[Ints, Ints]:
            order = stable_order(marks := number * (self.rows + 1) + rows)
            return order, marks[order].searchsorted(places, "right")

        entering, entered = passed(self.enter, places)
        leaving = [passed(leave, line) for leave, line in zip(self.leave, places, strict=True)]

        def totals(values: Ints) -> Ints:
            left = np.stack([running_total(values[order])[count] for order, count in leaving])
            return running_total(values[entering])[entered] - left

        return totals

    def nth(self, ranks: Ints, wanted: Mask) -> Ints:
        """For each window and row that is `wanted`, the event that has `ranks` of the row's events before it."""
        found = np.zeros(ranks.shape, np.int64)
        for line, leave in enumerate(self.leave):
            seen, rows = np.flatnonzero(leave > self.enter), np.flatnonzero(wanted[line])
            found[line, rows] = seen[
                select(np.arange(len(seen)), self.enter[seen], leave[seen], rows, ranks[line, rows])
            ]
        return found

    def greatest(self, values: Ints) -> Ints:
        """Each event marks the two blocks of rows that cover its run, and each block hands its mark to its halves."""
        found = []
        for leave in self.leave:
            seen = np.flatnonzero(leave > self.enter)
            enter, leave, marks = self.enter[seen], leave[seen], values[seen]
            levels = _level(leave - enter).astype(np.int64)
            blocks = np.full((levels.max(initial=0) + 1, self.rows), LOWEST)
            for first in (enter, leave - (1 << levels)):
                np.maximum.at(blocks.ravel(), levels * self.rows + first, marks)
            for level in range(len(blocks) - 1, 0, -1):
                above, below, half = blocks[level], blocks[level - 1], 2 ** (level - 1)
                np.maximum(below, above, out=below)
                np.maximum(below[half:], above[:-half], out=below[half:])
            found.append(blocks[0].copy())
        return np.stack(found)

    @cached_property
    def first(self) -> Ints:
        return ~self.greatest(~np.arange(len(self.enter)))

    @cached_property
    def last(self) -> Ints:
        return self.greatest(np.arange(len(self.enter)))

    def runs(self) -> Self:
        return self


@dataclass(frozen=True)
class Mixed:
    """`Ranges` of the events that were on time and never revised, which are quicker, and `Runs` of the few others."""

    is_plain: Mask  # by event
    plain: Ranges
    others: Runs

    def only(self, kept: Mask) -> Self:
        plain, others = self._apart(kept)
        return type(self)(self.is_plain.compress(kept), self.plain.only(plain), self.others.only(others))

    @cached_property
    def count(self) -> Ints:
        return self.plain.count + self.others.count

    def total(self, values: Ints) -> Ints:
        plain, others = self._apart(values)
        return self.plain.total(plain) + self.others.total(others)

    def totals_in(self, period: Ints, wanted: Ints) -> Totals:
        return self.runs().totals_in(period, wanted)

    def greatest(self, values: Ints) -> Ints:
        plain, others = self._apart(values)
        return np.maximum(self.plain.greatest(plain), self.others.greatest(others))

    @cached_property
    def first(self) -> Ints:
        return ~self.greatest(~np.arange(len(self.is_plain)))

    @cached_property
    def last(self) -> Ints:
        return self.greatest(np.arange(len(self.is_plain)))

    def nth(self, ranks: Ints, wanted: Mask) -> Ints:
        return self.runs().nth(ranks, wanted)

    def runs(self) -> Runs:
        plain, (in_plain, in_others) = self.plain.runs(), self._places
        enter, leave = (
            np.empty(len(self.is_plain), np.int64),
            np.empty((len(plain.leave), len(self.is_plain)), np.int64),
        )
        enter[in_plain], enter[in_others] = plain.enter, self.others.enter
        leave[:, in_plain], leave[:, in_others] = plain.leave, self.others.leave
        return Runs(enter, leave, plain.rows)

    @cached_property
    def _places(self) -> tuple[Ints, Ints]:
        return np.flatnonzero(self.is_plain), np.flatnonzero(~self.is_plain)

    def _apart(self, values: Array) -> tuple[Array, Array]:
        return values.take(self._places[0]), values.take(self._places[1])


Spans = Ranges | Runs | Mixed


def select(labels: Ints, enter: Ints, leave: Ints, rows: Ints, ranks: Ints) -> Ints:
    """For each of `rows`, the label that has that rank among those of the events that it sees.

    This is a wavelet matrix over the log of events entering and leaving. It finds every answer's bits from the top.
    """
    if not len(rows):
        return rows
    events, when = labels.astype(np.int32), np.concatenate([enter, leave])
    log = np.concatenate([events << 1 | 1, events << 1])[stable_order(when)]
    start, stop = np.zeros_like(rows), count_up_to(when, int(rows.max()) + 1)[rows]
    chosen = np.zeros_like(rows)
    for bit in reversed(range(int(labels.max()).bit_length())):
        low = log & (2 << bit) == 0
        lows, present = running_total(low), running_total(low * ((log & 1) * 2 - 1))
        below = present[stop] - present[start]
        high = ranks >= below
        ranks, chosen = ranks - below * high, chosen << 1 | high
        start, stop = (lows[at] + high * (lows[-1] + at - 2 * lows[at]) for at in (start, stop))
        log = log[np.argsort(~low, kind="stable")]
    return chosen


def count_up_to(positions: Ints, size: int) -> Ints:
    """For each number below `size`, how many of the positions are no greater."""
    return np.bincount(positions, minlength=size)[:size].cumsum()


def _level(lengths: Ints) -> np.typing.NDArray[np.int8]:
    """The base-2 logarithm, rounded down, as read from a float's exponent. It is negative for zero."""
    return ((lengths + 0.5).view(np.int64) >> 52).astype(np.int8) + np.int8(1)
