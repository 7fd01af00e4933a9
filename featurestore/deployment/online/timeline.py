"""One key's events in memory, as a tree that finds any window of them.

The states are the leaves of a shallow tree, in order of time. Each node remembers the totals of what is beneath it, so
a window is a few slices of a few nodes, however many events it holds, and a new state costs only the nodes above it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, compress
from operator import add, attrgetter, itemgetter
from typing import Any, NamedTuple

from featurestore.deployment.online.layout import AVAILABLE, ID, POSITION, REPLACED, TIME
from featurestore.expr.arrow import HIGHEST, LOWEST

# One state of an event: the columns in `layout.CLOCKS`, and then its values.
State = tuple[Any, ...]
# How many items a node is given. It is split at twice as many.
_FAN_OUT = 128
# Inserting one state takes about as long as loading so many.
_LOADS_PER_INSERT = 40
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
        """These states, with `later` ones in place of any of the same events."""
        ids, own = set(later.columns[ID]), self.columns[ID]
        kept = self if ids.isdisjoint(own) else self.where([id not in ids for id in own])
        both = kept + later
        if not kept or _ORDER(kept[-1]) < _ORDER(later[0]):
            return both
        order = sorted(range(len(both)), key=list(zip(*_ORDER(both.columns), strict=True)).__getitem__)
        return States(map(itemgetter(*order), both.columns))


class Timeline:
    """The states of one key's events."""

    def __init__(self, states: States) -> None:
        self._load(states)

    def _load(self, states: States) -> None:
        self._loaded = states
        vars(self).pop("events", None)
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
        if len(events) > 2 + len(self.events) // _LOADS_PER_INSERT:
            later = sorted(chain.from_iterable(events.values()), key=_ORDER)
            self._load(self._root.states().updated(States(zip(*later, strict=True))))
            return
        for id, states in events.items():
            old, self.events[id] = self.states_of(id), states
            for state in old:
                if state not in states:
                    self._root.remove(state)
            for state in states:
                if state not in old and len(halves := self._root.insert(state)) > 1:
                    self._root = _Node(halves)

    def spans(self, start: int, end: int, as_of: int, hidden: Any) -> list[Span]:
        """The states that are current at `as_of` and whose times are in `[start, end)`, but for the event `hidden`."""
        own = () if hidden is None else [state for state in self.states_of(hidden) if start <= state[TIME] < end]
        found: list[Span] = []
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
        self.items, self.columns = items, dict[int, NodeColumn]()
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

    def states(self) -> States:
        if isinstance(self.items, States):
            return self.items
        return States(map(chain.from_iterable, zip(*(node.states().columns for node in self.items), strict=True)))

    def _holder(self, state: State) -> int:
        """The position of the only item that could be the state, or hold it."""
        return max(bisect_right(self.items, _ORDER(state), key=_ORDER if self.is_leaf else attrgetter("first")) - 1, 0)

    def cover(self, start: int, end: int, as_of: int, own: Sequence[State], found: list[Span]) -> None:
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

    def column(self, number: int) -> NodeColumn:
        if not (found := self.columns.get(number)):
            found = self.columns[number] = NodeColumn(self, number)
        return found


Span = tuple[_Node, int, int]
# Gives the total of the items from one position to another. There is at least one.
Ranges = Callable[[int, int], Any]


class Measure(NamedTuple):
    """A total that is worked out for the `ranges` of a column of a leaf's states, and `combined` over any nodes."""

    ranges: Callable[[States, int], Ranges]
    combined: Callable[[list[Any]], Any]


class NodeColumn:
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
        self.ranges: dict[Measure, Ranges] = {}
        self.totals: dict[Measure, Any] = {}

    def over(self, measure: Measure, first: int, stop: int) -> Any:
        if not (ranges := self.ranges.get(measure)):
            ranges = self.ranges[measure] = self._ranges(measure)
        return ranges(first, stop)

    def _ranges(self, measure: Measure) -> Ranges:
        if self.is_leaf:
            return measure.ranges(self.items, self.number)
        for child in self.items:
            if measure not in child.totals:
                child.totals[measure] = child._ranges(measure)(0, len(child.items))
        return ranges_of([child.totals[measure] for child in self.items], measure.combined)

    def state(self, rank: int) -> State:
        if self.is_leaf:
            return tuple(self.items[rank])
        at = bisect_right(self.counts, rank) - 1
        return tuple(self.items[at].state(rank - self.counts[at]))

    def read(self, column: int, first: int = 0, stop: int | None = None) -> Iterable[Any]:
        """Any `column` of the states."""
        if self.is_leaf:
            return tuple(self.items.columns[column][first:stop])
        return chain.from_iterable(child.read(column) for child in self.items[first:stop])


def ranges_of(terms: Sequence[Any], combined: Callable[[Any], Any]) -> Ranges:
    """The totals of any run of `terms`. A sum takes one subtraction."""
    if combined is sum:
        running = [0, *accumulate(terms)]
        return lambda first, stop: running[stop] - running[first]
    return lambda first, stop: combined(terms[first:stop])
