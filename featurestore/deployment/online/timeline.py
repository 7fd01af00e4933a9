"""One key's events in memory, and the aggregates of any window of them.

The states are the leaves of a shallow tree, in order of time. Each node remembers the totals of what is beneath it, so
a window is a few slices of a few nodes, however many events it holds, and a new state costs only the nodes above it.

The arithmetic is that of `engine/history/aggregates.py`, in Python's integers, and rounds in the same steps. So sums,
means and variances equal a build's to the last bit. `tests/deployment/test_live.py` holds the two together.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, compress
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from featurestore.deployment.online.layout import AVAILABLE, ID, POSITION, REPLACED, TIME
from featurestore.engine.history.exact import BITS, digits
from featurestore.engine.history.keys import DAY
from featurestore.expr.arrow import HIGHEST, LOWEST

# One state of an event: the columns in `layout.CLOCKS`, and then its values.
State = tuple[Any, ...]
# How many items a node is given. It is split at twice as many.
_FAN_OUT = 128
# Every float is a whole multiple of one in this place of `exact.digits`.
_LOWEST_PLACE = -38
_SCALE = -_LOWEST_PLACE * BITS
# A sum is one integer with a lane of this many bits for each place, so that places never carry into each other.
_LANE = 64
_ORDER = itemgetter(TIME, AVAILABLE, POSITION)


class Timeline:
    """The states of one key's events. `states` must be in order."""

    def __init__(self, states: list[State]) -> None:
        self.events: dict[Any, tuple[State, ...]] = dict(zip(map(itemgetter(ID), states), zip(states), strict=True))
        if len(self.events) < len(states):
            self.events = {}
            for state in states:
                self.events[state[ID]] = (*self.events.get(state[ID], ()), state)
        nodes = [_Node(states[at : at + _FAN_OUT], True) for at in range(0, len(states) or 1, _FAN_OUT)]
        while len(nodes) > 1:
            nodes = [_Node(nodes[at : at + _FAN_OUT], False) for at in range(0, len(nodes), _FAN_OUT)]
        self._root = nodes[0]

    def put(self, events: Mapping[Any, tuple[State, ...]]) -> None:
        """Give some events, by id, these states in place of those that they had."""
        for id, states in events.items():
            old, self.events[id] = self.events.get(id, ()), states
            for state in old:
                if state not in states:
                    self._root.remove(state)
            for state in states:
                if state not in old and (second := self._root.insert(state)):
                    self._root = _Node([self._root, second], False)

    def spans(self, start: int, end: int, as_of: int, hidden: Any) -> list[_Span]:
        """The states that are current at `as_of` and whose times are in `[start, end)`, but for the event `hidden`."""
        own = self.events.get(hidden, ())
        own = tuple(state for state in own if start <= state[TIME] < end) if own else ()
        found: list[_Span] = []
        self._root.cover(start, end, as_of, own, found)
        return found


class _Node:
    """Some states or, if it is not a leaf, some nodes. Totals are of the states that nothing has replaced."""

    __slots__ = ("changed", "changes", "columns", "first", "is_leaf", "items", "last", "times")

    def __init__(self, items: list[Any], is_leaf: bool) -> None:
        self.items, self.is_leaf = items, is_leaf
        # Bounds on the order of its states. They stay as they are when it is emptied.
        self.first, self.last = (LOWEST, LOWEST, LOWEST), LOWEST
        # For each item, the time at which it begins, and the last moment at which what a row sees of it changes.
        self.times: list[int] = []
        self.changes: list[int] = []
        self._renew(0, 0, len(items))

    def _renew(self, first: int, old_stop: int, stop: int) -> None:
        """Take note that the items from `first` to `old_stop` have become those from `first` to `stop`."""
        items, new = self.items, self.items[first:stop]
        self.columns: dict[int, _Column] = {}
        if self.is_leaf:
            self.times[first:old_stop] = [state[TIME] for state in new]
            self.changes[first:old_stop] = [each[AVAILABLE if each[REPLACED] == HIGHEST else REPLACED] for each in new]
        else:
            self.times[first:old_stop] = [node.first[TIME] for node in new]
            self.changes[first:old_stop] = [node.changed for node in new]
        # From this moment on, its totals are of just the states that a row sees.
        self.changed: int = max(self.changes, default=LOWEST)
        if items:
            self.first = _ORDER(items[0]) if self.is_leaf else items[0].first
            self.last = self.times[-1] if self.is_leaf else items[-1].last

    def insert(self, state: State) -> _Node | None:
        """Add a state. If that splits the node, the result is its second half."""
        items = self.items
        if self.is_leaf:
            items.insert(at := bisect_right(items, _ORDER(state), key=_ORDER), state)
            self._renew(at, at, at + 1)
        else:
            added = items[at := self._holder(state)].insert(state)
            items[at + 1 : at + 1] = [added] if added else []
            self._renew(at, at + 1, at + 1 + bool(added))
        if len(items) < 2 * _FAN_OUT:
            return None
        second, self.items = _Node(items[_FAN_OUT:], self.is_leaf), items[:_FAN_OUT]
        self._renew(_FAN_OUT, len(items), _FAN_OUT)
        return second

    def remove(self, state: State) -> None:
        if self.is_leaf:
            del self.items[at := bisect_left(self.items, _ORDER(state), key=_ORDER)]
            self._renew(at, at + 1, at)
        else:
            self.items[at := self._holder(state)].remove(state)
            self._renew(at, at + 1, at + 1)

    def _holder(self, state: State) -> int:
        return max(bisect_right(self.items, _ORDER(state), key=lambda node: node.first) - 1, 0)

    def cover(self, start: int, end: int, as_of: int, own: Sequence[State], found: list[_Span]) -> None:
        """Add to `found`, in order, the slices of nodes that hold what `Timeline.spans` asks for."""
        items, times = self.items, self.times
        first, stop = bisect_left(times, start), bisect_left(times, end)
        # The items that cannot be taken whole, by their totals.
        apart = [at for at in range(first, stop) if self.changes[at] > as_of] if self.changed > as_of else []
        if own:
            holders = (items.index(state) if self.is_leaf else self._holder(state) for state in own if self._has(state))
            apart = sorted({*apart, *(at for at in holders if first <= at < stop)})
        if not self.is_leaf:
            if first and items[first - 1].last >= start:
                items[first - 1].cover(start, end, as_of, own, found)
            if first < stop and items[stop - 1].last >= end and stop - 1 not in apart:
                apart.append(stop - 1)
        for at in apart:
            if first < at:
                found.append((self, first, at))
            first, item = at + 1, items[at]
            if not self.is_leaf:
                item.cover(start, end, as_of, own, found)
            elif item[AVAILABLE] <= as_of < item[REPLACED] and item not in own:
                found.append((_Node([(*item[:REPLACED], HIGHEST, *item[ID:])], True), 0, 1))
        if first < stop:
            found.append((self, first, stop))

    def _has(self, state: State) -> bool:
        return state in self.items if self.is_leaf else self.first[TIME] <= state[TIME] <= self.last

    def column(self, number: int) -> _Column:
        if not (found := self.columns.get(number)):
            found = self.columns[number] = _Column(self, number)
        return found


_Span = tuple[_Node, int, int]


class _Measure(NamedTuple):
    """Something that can be worked out for each of a leaf's states, and then `combined` over any number of them."""

    terms: Callable[[list[State], int], list[Any]]
    combined: Callable[[list[Any]], Any]


class _Column:
    """Those of a node's items that have a value in one column: states, or else the same column of its children."""

    __slots__ = ("counts", "is_leaf", "items", "number", "places", "running", "terms", "totals")

    def __init__(self, node: _Node, number: int) -> None:
        self.number, self.is_leaf = number, node.is_leaf
        if node.is_leaf:
            items, kept = node.items, [state[number] is not None and state[REPLACED] == HIGHEST for state in node.items]
        else:
            items = [child.column(number) for child in node.items]
            kept = [child.counts[-1] > 0 for child in items]
        self.items: list[Any] = list(compress(items, kept))
        # For each position in the node, the position here. And for each of those, how many values come before it.
        self.places: Sequence[int] = range(len(kept) + 1) if all(kept) else [0, *accumulate(map(int, kept))]
        self.counts: Sequence[int] = (
            range(len(self.items) + 1) if node.is_leaf else [0, *accumulate(each.counts[-1] for each in self.items)]
        )
        self.terms: dict[_Measure, list[Any]] = {}
        self.running: dict[_Measure, list[int]] = {}
        self.totals: dict[_Measure, Any] = {}

    def over(self, measure: _Measure, first: int, stop: int) -> Any:
        if measure.combined is sum:
            if not (running := self.running.get(measure)):
                running = self.running[measure] = [0, *accumulate(self._terms(measure))]
            return running[stop] - running[first]
        if not (terms := self.terms.get(measure)):
            terms = self.terms[measure] = self._terms(measure)
        return measure.combined(terms[first:stop])

    def _terms(self, measure: _Measure) -> list[Any]:
        if self.is_leaf:
            return measure.terms(self.items, self.number)
        for child in self.items:
            if measure not in child.totals:
                child.totals[measure] = measure.combined(child._terms(measure))
        return [child.totals[measure] for child in self.items]

    def state(self, rank: int) -> State:
        if self.is_leaf:
            return tuple(self.items[rank])
        at = bisect_right(self.counts, rank) - 1
        return tuple(self.items[at].state(rank - self.counts[at]))

    def states(self, first: int = 0, stop: int | None = None) -> Iterator[State]:
        if self.is_leaf:
            yield from self.items[first:stop]
        else:
            for child in self.items[first:stop]:
                yield from child.states()


def _values(states: list[State], column: int) -> list[Any]:
    return [state[column] for state in states]


def _in_lanes(states: list[State], column: int) -> list[int]:
    values = np.array(_values(states, column))
    packed, places = [0] * len(states), dict(digits(values if values.dtype.kind == "f" else values.astype(np.int64)))
    # Small integers are quicker, so the shift that all places share comes last.
    lowest = min(places, default=0)
    for place, some in places.items():
        shift = (place - lowest) * _LANE
        packed = [total + (digit << shift) for total, digit in zip(packed, some.tolist(), strict=True)]
    shift = (lowest - _LOWEST_PLACE) * _LANE
    return [total << shift for total in packed]


def _squares(states: list[State], column: int) -> list[int]:
    ratios = [state[column].as_integer_ratio() for state in states]
    return [top * top << 2 * (_SCALE + 1 - bottom.bit_length()) for top, bottom in ratios]


@cache
def _decayed(half_life: int, *, is_counted: bool) -> _Measure:
    """Terms are the time of the newest event, and the total of some events' weights or weighted values at that time."""

    def combined(terms: list[tuple[int, float]]) -> tuple[int, float]:
        newest = terms[-1][0]
        return newest, sum(total * 2.0 ** ((time - newest) / half_life) for time, total in terms)

    return _Measure(
        lambda states, column: [(state[TIME], 1.0 if is_counted else state[column]) for state in states], combined
    )


_SUM, _SQUARES = _Measure(_in_lanes, sum), _Measure(_squares, sum)
_LEAST, _GREATEST = _Measure(_values, min), _Measure(_values, max)


class Window:
    """The states in some spans that have a value in one `column`. Statistics other than `count` need at least one."""

    __slots__ = ("_column", "_slices", "_sum", "count")

    def __init__(self, spans: list[_Span], column: int) -> None:
        self._column, self.count = column, 0
        self._slices: list[tuple[_Column, int, int]] = []
        self._sum: dict[int, int] | None = None
        for node, first, stop in spans:
            values = node.columns.get(column) or node.column(column)
            if (first := values.places[first]) < (stop := values.places[stop]):
                self._slices.append((values, first, stop))
                self.count += values.counts[stop] - values.counts[first]

    def state(self, rank: int) -> State | None:
        """The state that has so many before it. A negative rank counts from the end."""
        if not -self.count <= rank < self.count:
            return None
        rank %= self.count
        for values, first, stop in self._slices:
            if rank < (size := values.counts[stop] - values.counts[first]):
                return values.state(values.counts[first] + rank)
            rank -= size
        raise AssertionError

    def states(self) -> list[State]:
        return [state for values, first, stop in self._slices for state in values.states(first, stop)]

    def values(self) -> list[Any]:
        return _values(self.states(), self._column)

    def least(self) -> Any:
        return self._measured(_LEAST)

    def greatest(self) -> Any:
        return self._measured(_GREATEST)

    def whole_sum(self) -> int:
        return sum(digit << BITS * place for place, digit in self._digits().items())

    def sum(self) -> float:
        return _rounded(self._digits())

    def variance(self) -> float:
        total = sum(digit << BITS * (place - _LOWEST_PLACE) for place, digit in self._digits().items())
        spread = self.count * self._measured(_SQUARES) - total * total
        return _rounded(_places(spread, BITS, 2 * _LOWEST_PLACE)) / (self.count * (self.count - 1.0))

    def decayed(self, half_life: int, *, is_counted: bool) -> tuple[int, float]:
        """The time of the newest event, and the total at that time of the weights, or else of the weighted values."""
        newest, total = self._measured(_decayed(half_life, is_counted=is_counted))
        return newest, total

    def slope(self) -> float:
        states = self.states()
        ratios = (value.as_integer_ratio() for value in _values(states, self._column))
        times, values = _values(states, TIME), [top << _SCALE + 1 - bottom.bit_length() for top, bottom in ratios]

        def comoment(others: list[int], lowest: int) -> float:
            spread = self.count * sum(map(int.__mul__, times, others)) - sum(times) * sum(others)
            return _rounded(_places(spread, BITS, lowest))

        return comoment(values, _LOWEST_PLACE) / comoment(times, 0) * DAY

    def quantile(self, q: float) -> float:
        values, position = sorted(self.values()), (self.count - 1) * q
        low, high, share = float(values[math.floor(position)]), float(values[math.ceil(position)]), position % 1
        between = low + (high - low) * share
        return between if math.isfinite(between) else low * (1 - share) + high * share

    def distinct(self) -> int:
        return len({tuple(value) if type(value) is list else value for value in self.values()})

    def mode(self) -> Any:
        return min(Counter(self.values()).items(), key=lambda counted: (-counted[1], counted[0]))[0]

    def _digits(self) -> dict[int, int]:
        if self._sum is None:
            self._sum = _places(self._measured(_SUM), _LANE, _LOWEST_PLACE)
        return self._sum

    def _measured(self, measure: _Measure) -> Any:
        return measure.combined([values.over(measure, first, stop) for values, first, stop in self._slices])


def _places(number: int, bits: int, lowest: int) -> dict[int, int]:
    """The digits of a number by place, from the `lowest` up. Each has so many bits, and is near zero."""
    empty = max((number & -number).bit_length() - 1, 0) // bits
    number, place, half, found = number >> empty * bits, lowest + empty, 1 << bits - 1, {}
    while number:
        number, digit = divmod(number + half, 2 * half)
        found[place], place = digit - half, place + 1
    return found


def _rounded(places: dict[int, int]) -> float:
    """As `exact.to_floats`. It raises OverflowError where that is not finite."""
    total = 0.0
    for place in reversed(places):
        total += math.ldexp(places[place], BITS * place)
    return total


def merged(segments: Iterable[list[State]]) -> list[State]:
    """The states of some segments, oldest first, in order. A later segment's states replace those of the same event."""
    states: list[State] = []
    for later in segments:
        if states and later:
            ids = {state[ID] for state in later}
            later = sorted([*(state for state in states if state[ID] not in ids), *later], key=_ORDER)
        states = later or states
    return states
