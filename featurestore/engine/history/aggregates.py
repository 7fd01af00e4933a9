"""The aggregates of one value over several windows, gathered from a piece of the events at a time.

`Accumulator` makes the first pass, which is all that most aggregates need. The others take a second: `Nth` and
`Decayed` in order of time, and `Quantile`, `Distinct` and `Mode` in order of value. Each keeps only a few numbers for
each window and row, and its result holds all the rows for one window, then all the rows for the next.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.history import exact
from featurestore.engine.history.keys import DAY
from featurestore.engine.history.order import stable_order
from featurestore.engine.history.spans import Runs, Spans, count_up_to, select
from featurestore.engine.keys import ordinals
from featurestore.expr.arrow import LOWEST, Floats, Ints, Mask, masked, take
from featurestore.expr.keys import comparable

# What each aggregate is made from, beside the count.
_PARTS = {
    "sum": ["sum"],
    "mean": ["sum"],
    "var": ["sum", "squares"],
    "std": ["sum", "squares"],
    "slope": ["sum", "times"],
    "min": ["min"],
    "max": ["max"],
    "range": ["min", "max"],
    "first": ["first"],
    "last": ["last"],
    "lookup": ["last"],
    "time_since_first": ["first_time"],
    "time_since_last": ["last_time"],
}
# The half-lives in one period of `Decayed`.
_PERIOD = 256


class Seen(NamedTuple):
    """The events of one piece that count, and which rows see them."""

    values: pa.Array
    time: Ints
    valid_to: Ints | None
    spans: Spans


class Accumulator:
    """The aggregates that one pass gives. Pieces must come in order, and `now` is each row's time."""

    def __init__(self, aggs: Collection[str], type: pa.DataType, windows: int, now: Ints) -> None:
        self.count = np.zeros((windows, len(now)), np.int64)
        self._parts = {part for agg in aggs for part in _PARTS.get(agg, [])}
        if "any" in aggs and pa.types.is_boolean(type):
            self._parts.add("sum")
        self._type, self._now = type, now
        self._totals: dict[str, exact.Exact] = {}
        self._picks: dict[str, pa.Array] = {}

    def add(self, seen: Seen) -> None:
        values, time, valid_to, spans = seen
        if not (found := spans.count.ravel() > 0).any():
            return
        self.count += spans.count
        if "sum" in self._parts:
            self._add_totals(_numbers(values), time, spans)
        if self._parts & {"min", "max"}:
            ranks, restore = ordinals(values)
            if "min" in self._parts:
                self._pick("min", masked(restore(~spans.greatest(~ranks).ravel()), found), found, pc.less)
            if "max" in self._parts:
                self._pick("max", masked(restore(spans.greatest(ranks).ravel()), found), found, pc.greater)
        for part in self._parts & {"first", "first_time"}:
            unset = (self.count == spans.count).ravel()
            self._pick(part, _at(values if part == "first" else pa.array(time), spans.first, found), found & unset)
        for part in self._parts & {"last", "last_time"}:
            self._pick(part, _at(values if part == "last" else pa.array(time), spans.last, found), found)
        if valid_to is not None:
            self._pick("valid_to", _at(pa.array(valid_to), spans.last, found), found)

    def _add_totals(self, numbers: Ints | Floats, time: Ints, spans: Spans) -> None:
        def add(name: str, terms: Iterable[tuple[int, Ints]]) -> None:
            exact.add(self._totals.setdefault(name, {}), ((place, spans.total(digit)) for place, digit in terms))

        add("value", exact.digits(numbers))
        if "squares" in self._parts:
            add("value * value", exact.squares(numbers))
        if "times" in self._parts:
            times = dict(exact.digits(time))
            add("time", times.items())
            add("time * time", exact.product(times, times).items())
            add("time * value", exact.product(times, exact.carried(dict(exact.digits(numbers)))).items())

    def _pick(self, part: str, new: pa.Array, wins: Mask, beats: Callable[..., pa.Array] | None = None) -> None:
        """Take the `new` values where they win, and if `beats` is given, only where they beat the old ones."""
        if (old := self._picks.get(part)) is not None:
            better = beats(comparable(new), comparable(old)).fill_null(True) if beats else True
            new = pc.if_else(pc.and_(wins, better), new, old)
        self._picks[part] = new

    def result(self, agg: str) -> pa.Array:
        count = self.count
        match agg:
            case "count":
                return pa.array(count.ravel())
            case "any":
                return pa.array((self._sum if pa.types.is_boolean(self._type) else count).ravel() > 0)
            case "sum" if pa.types.is_floating(self._type):
                return _finite(self._sum)
            case "sum":
                return masked(*exact.to_ints(self._totals.get("value", {}), count.shape))
            case "mean":
                return _finite(self._sum / count)
            case "var" | "std":
                variance = self._comoment("value", "value") / (count * (count - 1.0))
                return _finite(variance if agg == "var" else np.sqrt(variance))
            case "slope":
                return _finite(self._comoment("time", "value") / self._comoment("time", "time") * DAY)
            case "range":
                low, high = (_numbers(self._picked(part, self._type)) for part in ("min", "max"))
                if pa.types.is_int64(self._type):
                    return masked(high - low, (high - low >= 0) & (count.ravel() > 0))
                return _finite(np.where(count.ravel() > 0, high - low, np.nan))
            case "time_since_first" | "time_since_last":
                then = self.times(_PARTS[agg][0])
                # Unsigned, since two times can be further apart than a signed integer holds.
                apart = (np.maximum(self._now, then) - np.minimum(self._now, then)).view(np.uint64) / 1e6
                return masked(np.where(then > self._now, -apart, apart), count > 0)
        return self._picked(_PARTS[agg][0], self._type)

    def times(self, part: str) -> Ints:
        """The `first_time`, `last_time` or `valid_to` for each window and row, or 0 where nothing was found."""
        return np.asarray(_numbers(self._picked(part, pa.int64())), np.int64).reshape(self.count.shape)

    @cached_property
    def _sum(self) -> Floats:
        return exact.to_floats(self._totals.get("value", {}), self.count.shape)

    def _picked(self, part: str, type: pa.DataType) -> pa.Array:
        return self._picks[part] if part in self._picks else pa.nulls(self.count.size, type)

    def _comoment(self, x: str, y: str) -> Floats:
        """`n * sum(x * y) - sum(x) * sum(y)`: the textbook formula, which is unstable only when it is rounded."""
        of_x, of_y, of_both = (exact.carried(self._totals.get(name, {})) for name in (x, y, f"{x} * {y}"))
        spread = exact.product(exact.carried({0: self.count}), of_both)
        exact.add(spread, ((place, -digit) for place, digit in exact.product(of_x, of_y).items()))
        return exact.to_floats(exact.carried(spread), self.count.shape)


class Nth:
    """The value that has `ranks` of each row's values before it in time. It is NULL where there is no such value."""

    def __init__(self, ranks: Ints, type: pa.DataType) -> None:
        self._ranks = ranks
        self._values = pa.nulls(ranks.size, type)

    def add(self, seen: Seen) -> None:
        if (here := (self._ranks >= 0) & (self._ranks < seen.spans.count)).any():
            found = _at(seen.values, seen.spans.nth(self._ranks, here), here.ravel())
            self._values = pc.if_else(here.ravel(), found, self._values)
        self._ranks = self._ranks - seen.spans.count

    def result(self) -> pa.Array:
        return self._values


class Decayed:
    """A count, a sum or a mean in which each event weighs `0.5 ** ((as_of - time) / half_life)`.

    Time is cut into periods, and an event is first weighed as of its period's end. That weight is at most 1 and is the
    same for every row, so it can be added exactly. A row takes the period of its `newest` event and the one before:
    an older event weighs less than `0.5 ** 256` of the newest.
    """

    def __init__(self, agg: str, half_life: int, newest: Ints, as_of: Ints) -> None:
        self._agg, self._half_life, self._as_of = agg, half_life, as_of
        self._period = newest // half_life // _PERIOD
        # By what is added up, and by how many periods before the newest event's.
        self._totals: dict[tuple[str, int], exact.Exact] = {}

    def add(self, seen: Seen) -> None:
        if not len(seen.time):
            return
        halvings, rest = np.divmod(seen.time, self._half_life)
        period, within = np.divmod(halvings, _PERIOD)
        weights = np.ldexp(np.exp2(rest / self._half_life), within - _PERIOD)
        terms = {"count": weights} if self._agg != "sum" else {}
        terms |= {"sum": weights * _numbers(seen.values)} if self._agg != "count" else {}
        # Most sources are shorter than one period.
        back = range(2 if period.min() < self._period.max(initial=LOWEST) else 1)
        totals_of = [seen.spans.totals_in(period, self._period - periods) for periods in back]
        for name, numbers in terms.items():
            for place, digit in exact.digits(numbers):
                for periods, totals in enumerate(totals_of):
                    exact.add(self._totals.setdefault((name, periods), {}), [(place, totals(digit))])

    def result(self) -> pa.Array:
        if self._agg == "mean":
            return _finite(self._at_end_of_period("sum") / self._at_end_of_period("count"))
        halvings, rest = np.divmod(self._as_of, self._half_life)
        scale = np.clip((self._period + 1) * _PERIOD - halvings, -4096, 4096)
        return _finite(np.ldexp(self._at_end_of_period(self._agg) / np.exp2(rest / self._half_life), scale))

    def _at_end_of_period(self, name: str) -> Floats:
        newer, older = (exact.to_floats(self._totals.get((name, back), {}), self._period.shape) for back in (0, 1))
        return newer + older * 0.5**_PERIOD


class Quantile:
    """The quantile at `q` of the `count` values that each row sees, interpolated between its two neighbours."""

    def __init__(self, count: Ints, key: Ints, q: float) -> None:
        self._key, self._found = key, count > 0
        position = (count - 1) * q
        self._share = position - np.floor(position)
        self._ranks = np.stack([np.floor(position), np.ceil(position)], axis=1).astype(np.int64)
        self._neighbours = np.zeros(self._ranks.shape)

    def add(self, values: pa.Array, runs: Runs) -> None:
        numbers = values.cast(pa.float64(), safe=False).to_numpy()
        for ranks, neighbours, leave, count in zip(self._ranks, self._neighbours, runs.leave, runs.count, strict=True):
            here = (ranks >= 0) & (ranks < count)
            seen = np.flatnonzero(leave > runs.enter)
            enter, rows = runs.enter[seen], here.nonzero()[1]
            # Numbering each key's events from 0 leaves fewer bits to find.
            key = self._key[enter]
            labels = np.arange(len(key)) - key.searchsorted(key)
            chosen = select(labels, enter, leave[seen], rows, ranks[here])
            neighbours[here] = numbers[seen[key.searchsorted(self._key[rows]) + chosen]]
            ranks -= count

    def result(self) -> pa.Array:
        low, high, share = self._neighbours[:, 0], self._neighbours[:, 1], self._share
        between = low + (high - low) * share
        return masked(np.where(np.isfinite(between), between, low * (1 - share) + high * share), self._found)


class Distinct:
    """How many different values each row sees. Equal values must come in order of `enter`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._count = np.zeros(shape, np.int64)
        self._value: pa.Scalar | None = None
        self._reach = np.zeros((shape[0], 1), np.int64)

    def add(self, values: pa.Array, runs: Runs) -> None:
        """Trim each run to the rows that no earlier run of its value has reached, and count what is left."""
        # Lifting each value's runs above those of the value before lets one running maximum serve them all.
        lift = _value_numbers(values, self._value) * (runs.rows + 1)
        reach = np.maximum.accumulate(np.hstack([self._reach, runs.leave + lift]), axis=1)
        for count, reached, leave in zip(self._count, reach[:, :-1] - lift, runs.leave, strict=True):
            enter = np.maximum(runs.enter, reached)
            count += count_up_to(enter, runs.rows) - count_up_to(np.maximum(enter, leave), runs.rows)
        self._value, self._reach = values[-1], reach[:, -1:] - lift[-1]

    def result(self) -> pa.Array:
        return pa.array(self._count.ravel())


class Mode:
    """The commonest value that each row sees and, of equals, the least. Each key's values must come in order."""

    def __init__(self, shape: tuple[int, ...], type: pa.DataType) -> None:
        self._best = pa.nulls(int(np.prod(shape)), type)
        self._most = np.zeros(shape, np.int64)
        # The last value so far, which the next batch may continue, and how often each row has seen it.
        self._open: pa.Scalar | None = None
        self._open_count = np.zeros(shape, np.int64)

    def add(self, values: pa.Array, runs: Runs) -> None:
        number = _value_numbers(values, self._open)
        if last := number[-1]:
            self._open_count += runs.only(number == 0).count
            self._close()
            if (complete := (number > 0) & (number < last)).any():
                self._add_complete(values.filter(complete), number[complete], runs.only(complete))
        self._open, self._open_count = values[-1], self._open_count + runs.only(number == last).count

    def _add_complete(self, values: pa.Array, number: Ints, runs: Runs) -> None:
        """A value's count is the same from one row at which it enters or leaves to the next: those are runs too."""
        size, scores = len(number), []
        event, change = np.tile(np.arange(size), 2), np.repeat([1, -1], size)
        for leave in runs.leave:
            rows = np.concatenate([runs.enter, leave])
            order = stable_order(number[event], rows)
            count, rows = change[order].cumsum(), rows[order]
            at = np.flatnonzero(count > 0)
            # The count comes first in a score. Of equal counts, the earlier event has the lesser value.
            score = count[at] * size + (size - 1 - event[order[at]])
            scores.append(Runs(rows[at], rows[at + 1][None], runs.rows).greatest(score)[0])
        count, from_end = np.divmod(np.stack(scores).clip(0), size)
        self._offer(take(values, (size - 1 - from_end).ravel()), count)

    def _close(self) -> None:
        if self._open is not None:
            self._offer(self._open, self._open_count)
        self._open, self._open_count = None, np.zeros_like(self._open_count)

    def _offer(self, values: pa.Array | pa.Scalar, count: Ints) -> None:
        self._best = pc.if_else((count > self._most).ravel(), values, self._best)
        self._most = np.maximum(self._most, count)

    def result(self) -> pa.Array:
        self._close()
        return self._best


def _value_numbers(values: pa.Array, previous: pa.Scalar | None) -> Ints:
    """A number that goes up at each change of value. It starts at 0 only if the first value is the `previous` one."""
    continues = previous is not None and values[0].equals(previous)
    numbers: Ints = np.concatenate([[not continues], np.diff(ordinals(values)[0]) != 0]).cumsum()
    return numbers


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
