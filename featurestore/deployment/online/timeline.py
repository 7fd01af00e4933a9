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
from functools import cache, cached_property
from itertools import accumulate, chain, compress
from operator import add, attrgetter, itemgetter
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


class States:
    """Some states in order, held by column as a record holds them. So loading a busy key makes no object for each.

    The columns are tuples, which the garbage collector soon stops looking through.
    """

    __slots__ = ("columns",)

    def __init__(self, columns: Iterable[Iterable[Any]]) -> None:
        self.columns = tuple(map(tuple, columns))

    def __len__(self) -> int:
        return len(self.columns[TIME])

    def __getitem__(self, at: int | slice) -> Any:
        found = [column[at] for column in self.columns]
        return States(found) if isinstance(at, slice) else tuple(found)

    def __add__(self, other: States) -> States:
        return States(map(add, self.columns, other.columns))

    def where(self, kept: Sequence[bool]) -> States:
        return States(compress(column, kept) for column in self.columns)

    def by_id(self) -> dict[Any, tuple[State, ...]]:
        events: dict[Any, tuple[State, ...]] = {}
        for state in zip(*self.columns, strict=True):
            events[state[ID]] = (*events.get(state[ID], ()), state)
        return events

    def updated(self, later: States) -> States:
        """These states, with those of a `later` segment in place of any of the same events."""
        ids, own = set(later.columns[ID]), self.columns[ID]
        kept = self if ids.isdisjoint(own) else self.where([id not in ids for id in own])
        both = kept + later
        if not kept or _ORDER(kept[-1]) < _ORDER(later[0]):
            return both
        return States(map(itemgetter(*np.lexsort(_ORDER(both.columns)[::-1]).tolist()), both.columns))


class Timeline:
    """The states of one key's events."""

    def __init__(self, states: States) -> None:
        self._loaded = states
        nodes = [_Node(states[at : at + _FAN_OUT]) for at in range(0, len(states) or 1, _FAN_OUT)]
        while len(nodes) > 1:
            nodes = [_Node(nodes[at : at + _FAN_OUT]) for at in range(0, len(nodes), _FAN_OUT)]
        self._root = nodes[0]

    @cached_property
    def events(self) -> dict[Any, Any]:
        """By id, each event's states or, for one that has a single state as it was loaded, that state's position."""
        ids = self._loaded.columns[ID]
        positions = dict(zip(ids, range(len(ids)), strict=True))
        if len(positions) == len(ids):
            return positions
        revised = {id for at, id in enumerate(ids) if positions[id] != at}
        return positions | self._loaded.where([id in revised for id in ids]).by_id()

    def states_of(self, id: Any) -> tuple[State, ...]:
        found = self.events.get(id, ())
        return (self._loaded[found],) if isinstance(found, int) else found

    def put(self, events: Mapping[Any, tuple[State, ...]]) -> None:
        """Give some events, by id, these states in place of those that they had."""
        for id, states in events.items():
            old, self.events[id] = self.states_of(id), states
            for state in old:
                if state not in states:
                    self._root.remove(state)
            for state in states:
                if state not in old and len(halves := self._root.insert(state)) > 1:
                    self._root = _Node(halves)

    def spans(self, start: int, end: int, as_of: int, hidden: Any) -> list[_Span]:
        """The states that are current at `as_of` and whose times are in `[start, end)`, but for the event `hidden`."""
        own = () if hidden is None else [state for state in self.states_of(hidden) if start <= state[TIME] < end]
        found: list[_Span] = []
        self._root.cover(start, end, as_of, own, found)
        return found


class _Node:
    """Some states or, if it is not a leaf, some nodes. Totals are of the states that nothing has replaced."""

    __slots__ = ("changed", "changes", "columns", "first", "is_leaf", "items", "last", "times")

    def __init__(self, items: Any) -> None:
        self.is_leaf = isinstance(items, States)
        # Bounds on the order of its states. They stay as they are when it is emptied.
        self.first, self.last = (LOWEST, LOWEST, LOWEST), LOWEST
        self._hold(items)

    def _hold(self, items: Any) -> None:
        self.items, self.columns = items, dict[int, _Column]()
        # For each item, the time at which it begins, and the last moment at which what a row sees of it changes.
        if self.is_leaf:
            self.times, changes, replaced = itemgetter(TIME, AVAILABLE, REPLACED)(items.columns)
            if replaced.count(HIGHEST) < len(replaced):
                changes = [since if until == HIGHEST else until for since, until in zip(changes, replaced, strict=True)]
        else:
            self.times, changes = [node.first[TIME] for node in items], [node.changed for node in items]
        self.changes: Sequence[int] = changes
        # From this moment on, its totals are of just the states that a row sees.
        self.changed = max(self.changes, default=LOWEST)
        if items:
            self.first = _ORDER(items[0]) if self.is_leaf else items[0].first
            self.last = self.times[-1] if self.is_leaf else items[-1].last

    def insert(self, state: State) -> list[_Node]:
        """Add a state. Gives this node or, if that splits it, its two halves."""
        items = self.items
        if self.is_leaf:
            at = bisect_right(items, _ORDER(state), key=_ORDER)
            items = States((*old[:at], new, *old[at:]) for old, new in zip(items.columns, state, strict=True))
        else:
            at = self._holder(state)
            items[at : at + 1] = items[at].insert(state)
        if len(items) >= 2 * _FAN_OUT:
            return [_Node(items[:_FAN_OUT]), _Node(items[_FAN_OUT:])]
        self._hold(items)
        return [self]

    def remove(self, state: State) -> None:
        items, at = self.items, self._holder(state)
        if not self.is_leaf:
            items[at].remove(state)
        self._hold(items[:at] + items[at + 1 :] if self.is_leaf else items)

    def _holder(self, state: State) -> int:
        """The position of the only item that could be the state, or hold it."""
        return max(bisect_right(self.items, _ORDER(state), key=_ORDER if self.is_leaf else attrgetter("first")) - 1, 0)

    def cover(self, start: int, end: int, as_of: int, own: Sequence[State], found: list[_Span]) -> None:
        """Add to `found`, in order, the slices of nodes that hold what `Timeline.spans` asks for."""
        items, times = self.items, self.times
        first, stop = bisect_left(times, start), bisect_left(times, end)
        # The items that cannot be taken whole, by their totals.
        apart = [at for at in range(first, stop) if self.changes[at] > as_of] if self.changed > as_of else []
        if own:
            apart = sorted({*apart, *(at for at in map(self._holder, own) if first <= at < stop)})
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
                found.append((_Node(States(zip((*item[:REPLACED], HIGHEST, *item[ID:])))), 0, 1))
        if first < stop:
            found.append((self, first, stop))

    def column(self, number: int) -> _Column:
        if not (found := self.columns.get(number)):
            found = self.columns[number] = _Column(self, number)
        return found


_Span = tuple[_Node, int, int]
# Gives the total of the items from one position to another. There is at least one.
_Ranges = Callable[[int, int], Any]


class _Measure(NamedTuple):
    """A total that is worked out for the `ranges` of a column of a leaf's states, and `combined` over any nodes."""

    ranges: Callable[[States, int], _Ranges]
    combined: Callable[[list[Any]], Any]


class _Column:
    """Those of a node's items that have a value in one column: states, or else the same column of its children."""

    __slots__ = ("counts", "is_leaf", "items", "number", "places", "ranges", "totals")

    def __init__(self, node: _Node, number: int) -> None:
        self.number, self.is_leaf = number, node.is_leaf
        items, kept = node.items, []
        if node.is_leaf:
            values, replaced = items.columns[number], items.columns[REPLACED]
            if None in values or replaced.count(HIGHEST) < len(replaced):
                kept = [value is not None and until == HIGHEST for value, until in zip(values, replaced, strict=True)]
            self.items = items.where(kept) if kept else items
        else:
            children = [child.column(number) for child in items]
            self.items = list(compress(children, kept := [child.counts[-1] > 0 for child in children]))
        # For each position in the node, the position here. And for each of those, how many values come before it.
        self.places: Sequence[int] = range(len(items) + 1) if all(kept) else [0, *accumulate(map(int, kept))]
        self.counts: Sequence[int] = (
            range(len(self.items) + 1) if node.is_leaf else [0, *accumulate(each.counts[-1] for each in self.items)]
        )
        self.ranges: dict[_Measure, _Ranges] = {}
        self.totals: dict[_Measure, Any] = {}

    def over(self, measure: _Measure, first: int, stop: int) -> Any:
        if not (ranges := self.ranges.get(measure)):
            ranges = self.ranges[measure] = self._ranges(measure)
        return ranges(first, stop)

    def _ranges(self, measure: _Measure) -> _Ranges:
        if self.is_leaf:
            return measure.ranges(self.items, self.number)
        for child in self.items:
            if measure not in child.totals:
                child.totals[measure] = child._ranges(measure)(0, len(child.items))
        return _ranges_of([child.totals[measure] for child in self.items], measure.combined)

    def state(self, rank: int) -> State:
        if self.is_leaf:
            return tuple(self.items[rank])
        at = bisect_right(self.counts, rank) - 1
        return tuple(self.items[at].state(rank - self.counts[at]))

    def read(self, column: int, first: int = 0, stop: int | None = None) -> Iterator[Any]:
        """Any `column` of the states."""
        if self.is_leaf:
            return iter(self.items.columns[column][first:stop])
        return chain.from_iterable(child.read(column) for child in self.items[first:stop])


def _ranges_of(terms: Sequence[Any], combined: Callable[[Any], Any]) -> _Ranges:
    if combined is sum:
        running = [0, *accumulate(terms)]
        return lambda first, stop: running[stop] - running[first]
    return lambda first, stop: combined(terms[first:stop])


def _sums(states: States, column: int) -> _Ranges:
    values = np.array(states.columns[column])
    places = digits(values if values.dtype.kind == "f" else values.astype(np.int64))
    lanes = [((place - _LOWEST_PLACE) * _LANE, digit.cumsum().data) for place, digit in places]

    def total(first: int, stop: int) -> int:
        packed = 0
        for shift, running in lanes:
            packed += running[stop - 1] - (first and running[first - 1]) << shift
        return packed

    return total


def _squares(states: States, column: int) -> _Ranges:
    ratios = [value.as_integer_ratio() for value in states.columns[column]]
    return _ranges_of([top * top << 2 * (_SCALE + 1 - bottom.bit_length()) for top, bottom in ratios], sum)


def _extreme(choose: Callable[[list[Any]], Any]) -> _Measure:
    return _Measure(lambda states, column: _ranges_of(states.columns[column], choose), choose)


@cache
def _decayed(half_life: int, *, is_counted: bool) -> _Measure:
    """Terms are the time of the newest event, and the total of some events' weights or weighted values at that time."""

    def combined(terms: list[tuple[int, float]]) -> tuple[int, float]:
        newest = terms[-1][0]
        return newest, sum(total * 2.0 ** ((time - newest) / half_life) for time, total in terms)

    def ranges(states: States, column: int) -> _Ranges:
        values = [1.0] * len(states) if is_counted else states.columns[column]
        return _ranges_of(list(zip(states.columns[TIME], values, strict=True)), combined)

    return _Measure(ranges, combined)


_SUM, _SQUARES, _LEAST, _GREATEST = _Measure(_sums, sum), _Measure(_squares, sum), _extreme(min), _extreme(max)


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

    def values(self, column: int | None = None) -> list[Any]:
        """The values, or another `column` of their states."""
        number = self._column if column is None else column
        return list(chain.from_iterable(values.read(number, first, stop) for values, first, stop in self._slices))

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
        ratios = (value.as_integer_ratio() for value in self.values())
        times, values = self.values(TIME), [top << _SCALE + 1 - bottom.bit_length() for top, bottom in ratios]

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
