"""Which events each row sees, in a form that reduces them at a cost that does not depend on how many they are.

Rows and events are both sorted by key and time. Each reduction gives an array with a line for each window and a column
for each row.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from featurestore.engine.history.order import running_total, search
from featurestore.expr.arrow import LOWEST, Ints, Mask


@dataclass(frozen=True)
class Ranges:
    """Each row sees the events from `start` to `stop`. This holds when every event is known once it has happened."""

    start: Ints  # by window and row
    stop: Ints  # by row
    events: int

    def only(self, kept: Mask) -> Self:
        before = running_total(kept)
        return type(self)(before[self.start], before[self.stop], int(before[-1]))

    @cached_property
    def count(self) -> Ints:
        return self.stop - self.start

    def total(self, values: Ints) -> Ints:
        before = running_total(values)
        return before[self.stop] - before[self.start]

    def greatest(self, values: Ints) -> Ints:
        """Any range is covered by two blocks whose length is a power of two."""
        found = np.full(self.start.size, LOWEST)
        start, count, levels = self.start.ravel(), self.count.ravel(), _level(self.count.ravel())
        for level in range(levels.max(initial=-1) + 1):
            if level:
                values = np.maximum(values[: -(2 ** (level - 1))], values[2 ** (level - 1) :])
            at = np.flatnonzero(levels == level)
            first = start[at]
            found[at] = np.maximum(values[first], values[first + count[at] - 2**level])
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


def count_up_to(positions: Ints, size: int) -> Ints:
    """For each number below `size`, how many of the positions are no greater."""
    return np.bincount(positions, minlength=size)[:size].cumsum()


def _level(lengths: Ints) -> np.typing.NDArray[np.int8]:
    """The base-2 logarithm, rounded down, as read from a float's exponent. It is negative for zero."""
    return ((lengths + 0.5).view(np.int64) >> 52).astype(np.int8) + np.int8(1)
