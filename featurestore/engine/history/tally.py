"""Aggregates of one value over several windows, gathered a piece of the events at a time."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.history import exact
from featurestore.engine.history.order import comparable, ordinals
from featurestore.engine.history.spans import Ranges, Runs
from featurestore.expr.arrow import Floats, Ints, Mask, masked, take

# What each aggregate is made from, beside the count.
_PARTS = {
    "sum": ["sum"],
    "mean": ["sum"],
    "var": ["sum", "squares"],
    "std": ["sum", "squares"],
    "min": ["min"],
    "max": ["max"],
    "range": ["min", "max"],
    "first": ["first"],
    "last": ["last"],
    "lookup": ["last"],
    "time_since_last": ["last_time"],
}


class Tally:
    """Pieces must come in order. Results hold all the rows for one window, then all the rows for the next."""

    def __init__(self, aggs: Collection[str], type: pa.DataType, windows: int, time: Ints) -> None:
        self.count = np.zeros((windows, len(time)), np.int64)
        self._parts = {part for agg in aggs for part in _PARTS.get(agg, [])}
        self._type, self._time = type, time
        self._sum: exact.Exact = {}
        self._squares: exact.Exact = {}
        self._picks: dict[str, pa.Array] = {}

    def add(self, values: pa.Array, time: Ints, spans: Ranges | Runs) -> None:
        if not (found := spans.count.ravel() > 0).any():
            return
        self.count += spans.count
        if "sum" in self._parts:
            self._add_powers(_numbers(values), spans)
        if self._parts & {"min", "max"}:
            ranks, restore = ordinals(values)
            if "min" in self._parts:
                self._pick("min", masked(restore(~spans.greatest(~ranks).ravel()), found), found, pc.less)
            if "max" in self._parts:
                self._pick("max", masked(restore(spans.greatest(ranks).ravel()), found), found, pc.greater)
        if "first" in self._parts:
            unset = (self.count == spans.count).ravel()
            self._pick("first", _at(values, spans.first, found), found & unset)
        if "last" in self._parts:
            self._pick("last", _at(values, spans.last, found), found)
        if "last_time" in self._parts:
            self._pick("last_time", _at(pa.array(time), spans.last, found), found)

    def _add_powers(self, numbers: Ints | Floats, spans: Ranges | Runs) -> None:
        exact.add(self._sum, ((place, spans.total(digit)) for place, digit in exact.digits(numbers)))
        if "squares" in self._parts:
            exact.add(self._squares, ((place, spans.total(digit)) for place, digit in exact.squares(numbers)))

    def _pick(self, part: str, new: pa.Array, wins: Mask, beats: Callable[..., pa.Array] | None = None) -> None:
        """Take the `new` values where they win, and if `beats` is given, only where they beat the old ones."""
        if (old := self._picks.get(part)) is not None:
            better = beats(comparable(new), comparable(old)).fill_null(True) if beats else True
            new = pc.if_else(pc.and_(wins, better), new, old)
        self._picks[part] = new

    def result(self, agg: str) -> pa.Array:
        count, shape = self.count, self.count.shape
        match agg:
            case "count":
                return pa.array(count.ravel())
            case "sum" if pa.types.is_floating(self._type):
                return _finite(exact.to_floats(self._sum, shape))
            case "sum":
                return masked(*exact.to_ints(self._sum, shape))
            case "mean":
                return _finite(exact.to_floats(self._sum, shape) / count)
            case "var":
                return _finite(self._variance())
            case "std":
                return _finite(np.sqrt(self._variance()))
            case "range":
                low, high = (_numbers(self._picked(part, self._type)) for part in ("min", "max"))
                if pa.types.is_int64(self._type):
                    return masked(high - low, (high - low >= 0) & (count.ravel() > 0))
                return _finite(np.where(count.ravel() > 0, high - low, np.nan))
            case "time_since_last":
                waited = self._time - _numbers(self._picked("last_time", pa.int64())).reshape(shape)
                return masked(waited.view(np.uint64) / 1e6, count > 0)
        return self._picked(_PARTS[agg][0], self._type)

    def _picked(self, part: str, type: pa.DataType) -> pa.Array:
        return self._picks[part] if part in self._picks else pa.nulls(self.count.size, type)

    def _variance(self) -> Floats:
        """The textbook formula, which is unstable only when it is rounded."""
        count, total = self.count, exact.carried(self._sum)
        spread = exact.product(exact.carried({0: count}), exact.carried(self._squares))
        exact.add(spread, ((place, -digit) for place, digit in exact.product(total, total).items()))
        return exact.to_floats(exact.carried(spread), count.shape) / (count * (count - 1.0))


def _at(values: pa.Array, positions: Ints, found: Mask) -> pa.Array:
    return masked(take(values, positions.ravel() * found), found)


def _finite(values: Floats) -> pa.Array:
    return masked(values, np.isfinite(values))


def _numbers(values: pa.Array) -> Ints | Floats:
    """Floats as they are and the rest as integers, with NULL as 0."""
    if not pa.types.is_floating(values.type):
        values = values.cast(pa.int64())
    numbers: Ints | Floats = (values.fill_null(0) if values.null_count else values).to_numpy()
    return numbers
