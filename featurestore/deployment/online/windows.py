"""The lookups and aggregates of one window of a timeline.

The arithmetic is that of `engine/history/aggregates.py`, in Python's integers, and rounds in the same steps. So sums,
means and variances equal a build's to the last bit. `tests/deployment/test_live.py` holds the two together.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from copy import copy
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from featurestore.deployment.online.layout import TIME, decoder, instants_of
from featurestore.deployment.online.timeline import Measure, NodeColumn, Ranges, Span, State, States, ranges_of
from featurestore.engine.history.exact import BITS, digits
from featurestore.engine.history.keys import DAY
from featurestore.expr.arrow import HIGHEST, LOWEST
from featurestore.expr.history import History

# Every float is a whole multiple of one in this place of `exact.digits`.
_LOWEST_PLACE = -38
_SCALE = -_LOWEST_PLACE * BITS
# A sum is one integer with a lane of this many bits for each place, so that places never carry into each other.
_LANE = 64

# Gives a history value from the events in its window, the row's time, and its `Bounds`.
Statistic = Callable[["Window", int, tuple[int, int, int]], Any]


def _sums(states: States, column: int) -> Ranges:
    values = np.array(states.columns[column])
    places = digits(values if values.dtype.kind == "f" else values.astype(np.int64))
    lanes = [((place - _LOWEST_PLACE) * _LANE, digit.cumsum().data) for place, digit in places]

    def total(first: int, stop: int) -> int:
        packed = 0
        for shift, running in lanes:
            packed += running[stop - 1] - (first and running[first - 1]) << shift
        return packed

    return total


def _squares(states: States, column: int) -> Ranges:
    ratios = [value.as_integer_ratio() for value in states.columns[column]]
    return ranges_of([top * top << 2 * (_SCALE + 1 - bottom.bit_length()) for top, bottom in ratios], sum)


def _extreme(choose: Callable[[list[Any]], Any]) -> Measure:
    return Measure(lambda states, column: ranges_of(states.columns[column], choose), choose)


@cache
def _decayed(half_life: int, *, is_counted: bool) -> Measure:
    """Terms are the time of the newest event, and the total of some events' weights or weighted values at that time."""

    def combined(terms: list[tuple[int, float]]) -> tuple[int, float]:
        newest = terms[-1][0]
        return newest, sum(total * 2.0 ** ((time - newest) / half_life) for time, total in terms)

    def ranges(states: States, column: int) -> Ranges:
        values = [1.0] * len(states) if is_counted else states.columns[column]
        return ranges_of(list(zip(states.columns[TIME], values, strict=True)), combined)

    return Measure(ranges, combined)


_SUM, _SQUARES, _LEAST, _GREATEST = Measure(_sums, sum), Measure(_squares, sum), _extreme(min), _extreme(max)


class Window:
    """The states in some spans that have a value in one `column`. Statistics other than `count` need at least one."""

    __slots__ = ("_column", "_slices", "_sum", "count")

    def __init__(self, spans: list[Span], column: int) -> None:
        self._column, self.count = column, 0
        self._slices: list[tuple[NodeColumn, int, int]] = []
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

    def whole_sum(self) -> int:
        return sum(digit << BITS * place for place, digit in self._digits().items())

    def sum(self) -> float:
        return _rounded(self._digits())

    def variance(self) -> float:
        total = sum(digit << BITS * (place - _LOWEST_PLACE) for place, digit in self._digits().items())
        spread = self.count * self.total(_SQUARES) - total * total
        return _rounded(_places(spread, BITS, 2 * _LOWEST_PLACE)) / (self.count * (self.count - 1.0))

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
            self._sum = _places(self.total(_SUM), _LANE, _LOWEST_PLACE)
        return self._sum

    def total(self, measure: Measure) -> Any:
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


def statistic_of(node: History, columns: list[int]) -> Statistic:
    """The one-row form of a lookup or an aggregate. `columns` are the places of its `event_inputs` in a state."""
    if node.agg == "count" and not node.half_life:
        return lambda window, *_: window.count
    work = _lookup(node, columns) if node.agg == "lookup" else _aggregate(node, columns[0])
    zero = {"int": 0, "float": 0.0, "bool": False}
    if_empty = zero[node.type] if node.agg in ("count", "count_distinct", "sum", "any") else None
    finishes: dict[str, Callable[[Any], Any]] = {"int": _if_fits, "float": _if_finite, "list": copy}
    finish = finishes.get(node.type) or decoder(node.type)

    def statistic(window: Window, time: int, limits: tuple[int, int, int]) -> Any:
        if not window.count:
            return if_empty
        try:
            value = work(window, time, limits)
        except ArithmeticError:
            return None
        return finish(value) if finish and value is not None else value

    return statistic


def _lookup(node: History, columns: list[int]) -> Statistic:
    def find(window: Window, _: int, limits: tuple[int, int, int]) -> Any:
        state = window.state(-1)
        assert state
        if node.valid_to and (valid_to := state[columns[2]]) is not None:
            has_expired = instants_of([valid_to], node.valid_to.type, node.clock.zone)[0] < limits[1]
            return None if has_expired else state[columns[1]]
        return state[columns[1]]

    return find


def _aggregate(node: History, column: int) -> Statistic:
    if half_life := node.half_life:
        return lambda window, _, limits: _decayed_total(window, node.agg, half_life, limits[2])
    rank = node.nth - 1 if node.agg.endswith("first") else -node.nth
    if node.agg.startswith("time_since"):
        return lambda window, time, _: (state := window.state(rank)) and (time - state[TIME]) / 1e6
    statistics: dict[str, Callable[[Window], Any]] = {
        "sum": Window.sum if node.type == "float" else Window.whole_sum,
        "mean": lambda window: window.sum() / window.count,
        "var": Window.variance,
        "std": lambda window: math.sqrt(window.variance()),
        "min": lambda window: window.total(_LEAST),
        "max": lambda window: window.total(_GREATEST),
        "range": lambda window: window.total(_GREATEST) - window.total(_LEAST),
        "any": lambda window: node.value.type != "bool" or window.total(_GREATEST),
        "median": lambda window: window.quantile(0.5),
        "quantile": lambda window: window.quantile(node.q or 0),
        "count_distinct": Window.distinct,
        "mode": Window.mode,
        "slope": Window.slope,
    }
    statistics["first"] = statistics["last"] = lambda window: (state := window.state(rank)) and state[column]
    work = statistics[node.agg]
    return lambda window, _, __: work(window)


def _decayed_total(window: Window, agg: str, half_life: int, as_of: int) -> float:
    newest, total = window.total(_decayed(half_life, is_counted=agg == "count"))
    if agg == "mean":
        return float(total / window.total(_decayed(half_life, is_counted=True))[1])
    return float(total * 2.0 ** ((newest - as_of) / half_life))


def _if_fits(value: int) -> int | None:
    return value if LOWEST <= value <= HIGHEST else None


def _if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
