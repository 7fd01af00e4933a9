"""Statistics of numbers, written once for the local engine, Spark, `profile` and `drift`.

`MomentSums` and `Covariance` are mergeable. `partial` summarizes some rows, `merge` makes one summary of several, and
the other methods finish it. The result does not depend, beyond its last digit, on how the rows were divided.
Quantiles cannot be merged, so a `ValueBuffer` gathers all their values.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from featurestore.engine.resources import Resources
from featurestore.expr.arrow import Floats, Ints, empty

_LEADING_BITS = np.int64(-(2**27))  # of a float: its sign, its exponent and 26 bits of its digits
_EPSILON = np.finfo(np.float64).eps
# An overflow leaves an infinity or a NaN in the result, where the caller finds it.
_quietly = np.errstate(all="ignore")


@dataclass(frozen=True)
class MomentSums:
    """The count, sum and central moments of each of some groups of numbers.

    A plain sum of values near 1e15 drops the very digits in which they differ. So the sum is held in two parts: `high`
    adds the values' leading bits and `low` the rest, and each has bits to spare for the carries.
    """

    count: Ints
    high: Floats
    low: Floats
    # A row for each power from the second up to the `order`: the sums of those powers of the distances from the mean.
    central: Floats

    @classmethod
    @_quietly
    def partial(cls, columns: Iterable[NDArray[Any]], order: int) -> Self:
        """A group for each array. This is the fast path for whole columns, which sums with SIMD."""
        sums = np.array([[len(values), *_sums(values, order)] for values in columns]).reshape(-1, order + 2).T
        return cls(sums[0].astype(np.int64), sums[1], sums[2], sums[3:])

    @classmethod
    @_quietly
    def partial_by_group(cls, read: Callable[[], Iterable[tuple[Ints, NDArray[Any]]]], count: Ints, order: int) -> Self:
        """`read` gives blocks of group numbers and values, and `count` the size of each group. `order` is 1 or 2."""
        moments = cls(count, np.zeros(len(count)), np.zeros(len(count)), np.zeros((order - 1, len(count))))
        for groups, values in read():
            numbers = values.astype(np.float64, copy=False)
            np.add.at(moments.high, groups, leading := _leading(numbers))
            if (rest := numbers - leading).any():
                np.add.at(moments.low, groups, rest)
        for squares in moments.central:
            rough, remainder = moments.mean_in_parts()
            for groups, values in read():
                gaps = values - rough.take(groups) - remainder.take(groups)
                np.add.at(squares, groups, gaps * gaps)
        return moments

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """The moments of all the rows, from those of several sets of rows that have the same groups."""
        if len(parts) == 1:
            return parts[0]
        size = len(parts[0].count)
        count, high, low, central = (np.hstack(each) for each in zip(*(vars(p).values() for p in parts), strict=True))
        return cls(count, high, low, central).pooled(np.tile(np.arange(size), len(parts)), size)

    @_quietly
    def pooled(self, groups: Ints, size: int) -> Self:
        """The moments of `size` larger groups. `groups` says which of them each of these belongs to."""

        def add(values: NDArray[Any]) -> Floats:
            return np.bincount(groups, values, size).astype(np.float64, copy=False)

        count, high = add(self.count).astype(np.int64), add(_leading(self.high))
        low = add(self.high - _leading(self.high) + self.low)
        pooled = type(self)(count, high, low, np.empty((len(self.central), size)))
        if len(self.central):
            # The binomial theorem moves each sum of powers from its own group's mean to the larger group's.
            shift, own = self.distance_from(pooled, groups), [self.count, np.zeros(len(groups)), *self.central]
            for power in range(2, len(own)):
                terms = (math.comb(power, k) * own[k] * shift ** (power - k) for k in range(power + 1) if k != 1)
                pooled.central[power - 2] = sum(map(add, terms))
        return pooled

    @_quietly
    def mean_in_parts(self) -> tuple[Floats, Floats]:
        """The leading bits of each mean, and the remainder. Together they are more precise than one float."""
        count = np.maximum(self.count, 1)
        rough = _leading((self.high + self.low) / count)
        return rough, (self.high - rough * count + self.low) / count

    def distance_from(self, other: Self, groups: Ints) -> Floats:
        """Each mean less that of its group in `other`. It is 0 for a group with no values."""
        rough, remainder = self.mean_in_parts()
        for own, others in zip((rough, remainder), other.mean_in_parts(), strict=True):
            own -= others[groups]
        return np.where(self.count > 0, rough + remainder, 0.0)

    @_quietly
    def sum(self) -> Floats:
        """Each group's sum. Like the mean and the variance, it is NaN for a group with too few values."""
        return np.where(self.count > 0, self.high + self.low, np.nan)

    @_quietly
    def mean(self) -> Floats:
        return np.where(self.count > 0, np.add(*self.mean_in_parts()), np.nan)

    @_quietly
    def variance(self, ddof: int) -> Floats:
        """It is 0 where the spread is less than a float's precision at the mean, and so is made of rounding alone."""
        squares = self.central[0]
        squares = np.where(np.sqrt(squares / self.count) <= _EPSILON * np.abs(self.mean()), 0.0, squares)
        return np.where(self.count > ddof, squares / (self.count - ddof), np.nan)


def unit_of(values: Floats) -> float:
    """A power of two near the largest of the values. Dividing by it is exact, and keeps their powers finite."""
    return math.ldexp(1.0, math.frexp(np.abs(values).max(initial=0.0))[1] - 1)


def _sums(values: NDArray[Any], order: int) -> list[float]:
    """`high`, `low` and the central moments of one array."""
    if not (count := len(values)):
        return [0.0] * (order + 1)
    high, low = float(values.sum(dtype=np.float64)), 0.0
    gaps = values - (mean := high / count)
    squares = float(np.einsum("i,i->", gaps, gaps))
    # Only for values that lie close together does it matter that `mean` is rounded. Their gaps are then exact.
    if not squares > count * mean * mean * 2**-20:
        leading, error = float(_leading(np.array(mean))), float(gaps.sum())
        high, low = leading * count, (mean - leading) * count + error
        gaps -= error / count
        squares = float(np.einsum("i,i->", gaps, gaps))
    powers = [squares]
    if order > 2:
        square = gaps * gaps
        powers += [float(np.einsum("i,i->", square, factor)) for factor in (gaps, square)]
    return [high, low, *powers[: order - 1]]


def _leading(values: Floats) -> Floats:
    return (values.view(np.int64) & _LEADING_BITS).view(np.float64)


@dataclass(frozen=True)
class Covariance:
    """The moments of some columns over the same rows, and the sums of products of their distances from their means."""

    columns: MomentSums
    products: Floats

    @classmethod
    @_quietly
    def partial(cls, values: Floats) -> Self:
        """`values` has a row for each column, and is overwritten."""
        columns = MomentSums.partial(values, order=2)
        for part in columns.mean_in_parts():
            values -= part[:, None]
        return cls(columns, values @ values.T)

    @classmethod
    @_quietly
    def merge(cls, parts: Sequence[Self]) -> Self:
        columns = MomentSums.merge([part.columns for part in parts])
        products = np.zeros_like(parts[0].products)
        for part in parts:
            shift = part.columns.distance_from(columns, np.arange(len(products)))
            products += part.products + np.outer(shift * part.columns.count, shift)
        return cls(columns, products)

    def finish(self) -> tuple[int, Floats, Floats]:
        """The count of rows, the means, and the sample covariance matrix."""
        count, varies = int(self.columns.count[0]), self.columns.variance(ddof=0) != 0
        covariance = np.where(np.outer(varies, varies), self.products, 0.0) / max(count - 1, 1)
        return count, self.columns.mean() if count else np.zeros(len(varies)), covariance


class ValueBuffer:
    """Gathers up to `most` numbers from any threads: in memory, or in a scratch file past `room` bytes."""

    def __init__(self, most: int, dtype: str, room: int, resources: Resources) -> None:
        self.count = 0
        self._dtype = dtype
        self._lock = threading.Lock()
        self._path = resources.new_path() if 8 * most > room else None
        self._memory = empty(0 if self._path else most, dtype)

    def add(self, values: NDArray[Any]) -> None:
        with self._lock:
            start, self.count = self.count, self.count + len(values)
            if self._path:
                # On a full disk a write raises an error, where filling a mapped file would kill the process.
                with self._path.open("ab") as file:
                    file.write(np.ascontiguousarray(values, self._dtype).data)
                return
        self._memory[start : start + len(values)] = values

    def values(self) -> NDArray[Any]:
        """All that were added, in no fixed order. No more may be added. The caller may reorder them."""
        if self._path and self.count:
            self._memory = np.asarray(np.memmap(self._path, self._dtype, "r+"))
            with suppress(PermissionError):  # Windows keeps a mapped file, which then goes with the scratch folder
                self._path.unlink()
            self._path = None
        return self._memory[: self.count]


def quantiles(values: NDArray[Any], at: Sequence[float]) -> list[float]:
    """As `np.quantile`, which is several times slower because it selects many ranks without SIMD. Reorders `values`."""
    position = np.asarray(at) * (len(values) - 1)
    below = position.astype(np.intp)
    above = np.minimum(below + 1, len(values) - 1)
    _put_in_place(values, np.union1d(below, above))
    return list(interpolate(values[below], values[above], position - below).tolist())


def interpolate(low: NDArray[Any], high: NDArray[Any], share: Floats | float) -> Floats:
    """The point `share` of the way from `low` to `high`, measured from the nearer end, as NumPy's quantiles are."""
    low, high = low.astype(np.float64), high.astype(np.float64)
    half_step = high / 2 - low / 2  # the whole step may overflow
    with np.errstate(over="ignore"):
        return np.asarray(np.where(share < 0.5, low + half_step * (2 * share), high - half_step * (2 * (1 - share))))


def _put_in_place(values: NDArray[Any], ranks: NDArray[np.intp]) -> None:
    """Move to each of some rising positions the value that sorting would put there."""
    if len(ranks) * 1_000 > len(values):
        values.sort()
    elif len(ranks) == 1 and ranks[0] in (0, len(values) - 1):
        found = values.argmax() if ranks[0] else values.argmin()
        values[[ranks[0], found]] = values[[found, ranks[0]]]
    elif len(ranks):
        values.partition(middle := ranks[half := len(ranks) // 2])
        _put_in_place(values[:middle], ranks[:half])
        _put_in_place(values[middle + 1 :], ranks[half + 1 :] - middle - 1)
