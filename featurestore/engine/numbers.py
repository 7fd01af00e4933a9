"""Statistics of whole columns of numbers. Each batch is summarized while it is in the processor's cache."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self, TypeGuard

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.engine.aggregates import TOO_LARGE
from featurestore.engine.frame import Part
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr.arrow import known_numbers, sort_and_count, whole
from featurestore.expr.nodes import Expr, identity
from featurestore.transforms.needs import Need, Quantiles, Stat

_MOMENTS = {"mean", "var", "var_pop"}
_SUMMARIZED = {"count", "min", "max", *_MOMENTS}
_SORTED = {"median", "count_distinct"}


def is_about_numbers(need: Need) -> TypeGuard[Stat | Quantiles]:
    if isinstance(need, Stat):
        return need.agg in _SUMMARIZED | _SORTED and need.of is not None and need.of.type in ("int", "float")
    return isinstance(need, Quantiles)


def answer_numbers(needs: Sequence[Any], train: Rows) -> list[Any]:
    """The answer to each of some needs that are about numbers, from one pass."""
    columns = {identity(need.of): _Column(need.of) for need in needs}
    for need in needs:
        columns[identity(need.of)].prepare_for(need, train)
    program = train.program({str(number): each.expr for number, each in enumerate(columns.values())})

    def read(part: Part) -> list[list["_Summary"]]:
        return [
            [
                column.read(known_numbers(whole(values), wanted))
                for column, values in zip(columns.values(), batch.columns, strict=True)
            ]
            for batch, wanted in train.marked_batches(program, part)
        ]

    # Merged in the order of the rows, so that the last digits do not depend on which thread was first.
    batches = [batch for part in train.resources.map(read, train.frame.parts) for batch in part]
    for column, summaries in zip(columns.values(), zip(*batches, strict=True), strict=True):
        column.summary = reduce(_Summary.merged, summaries)
    return [columns[identity(need.of)].answer(need) for need in needs]


@dataclass(frozen=True)
class _Summary:
    count: int = 0
    low: Any = None
    high: Any = None
    mean: float = 0.0
    squares: float = 0.0  # of the distances from the mean, which keep the digits that a sum of squares would lose

    @classmethod
    def of(cls, values: NDArray[Any], *, moments: bool) -> Self:
        if not len(values):
            return cls()
        mean = squares = 0.0
        if moments:
            with np.errstate(all="ignore"):
                mean = float(values.sum(dtype=np.float64)) / len(values)
                squares = float(np.einsum("i,i->", gaps := values - mean, gaps))
        return cls(len(values), values.min().item(), values.max().item(), mean, squares)

    def merged(self, other: "_Summary") -> "_Summary":
        if not (self.count and other.count):
            return self if self.count else other
        count, shift = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + shift * shift * (self.count * other.count / count)
        low, high = min(self.low, other.low), max(self.high, other.high)
        return _Summary(count, low, high, self.mean + shift * (other.count / count), squares)

    def answer(self, agg: str) -> Any:
        if agg in (plain := {"count": self.count, "min": self.low, "max": self.high}):
            return plain[agg]
        if (count := self.count - (agg == "var")) <= 0:
            return None
        if not math.isfinite(found := self.mean if agg == "mean" else self.squares / count):
            raise DataError(TOO_LARGE)
        return found


class _Column:
    """Only quantiles and distinct counts need all the values at once, in any order. Threads may share it."""

    def __init__(self, expr: Expr) -> None:
        self.expr = expr
        self.summary = _Summary()
        self._summarized: set[str] = set()
        self._values: NDArray[Any] | None = None
        self._count = 0
        self._lock = threading.Lock()

    def prepare_for(self, need: Stat | Quantiles, train: Rows) -> None:
        if isinstance(need, Stat) and need.agg in _SUMMARIZED:
            self._summarized.add(need.agg)
        elif self._values is None:
            self._values = _room_for(len(train), "f8" if self.expr.type == "float" else "i8", train.resources)

    def read(self, values: NDArray[Any]) -> _Summary:
        if self._values is not None:
            with self._lock:
                start, self._count = self._count, self._count + len(values)
            self._values[start : start + len(values)] = values
        return (
            _Summary.of(values, moments=not self._summarized.isdisjoint(_MOMENTS)) if self._summarized else _Summary()
        )

    def answer(self, need: Stat | Quantiles) -> Any:
        if isinstance(need, Stat) and need.agg in _SUMMARIZED:
            return self.summary.answer(need.agg)
        assert self._values is not None
        values = self._values[: self._count]
        if isinstance(need, Stat) and need.agg == "count_distinct":
            return sort_and_count(values)
        if not len(values):
            return None
        return _quantiles(values, need.at) if isinstance(need, Quantiles) else _quantiles(values, [0.5])[0]


def _room_for(count: int, dtype: str, resources: Resources) -> NDArray[Any]:
    if 8 * count > resources.thread_memory:
        return np.memmap(resources.new_path(), dtype, "w+", shape=count)
    # Arrow's allocator reuses the last column's memory, where NumPy's would have the kernel clear more.
    return np.frombuffer(pa.allocate_buffer(8 * count), dtype)


def _quantiles(values: NDArray[Any], at: Sequence[float]) -> list[float]:
    """As `np.quantile`, which is several times slower because it selects many ranks without SIMD."""
    position = np.asarray(at) * (len(values) - 1)
    below = position.astype(np.intp)
    above = np.minimum(below + 1, len(values) - 1)
    _put_in_place(values, np.union1d(below, above))
    low, high = values[below].astype(np.float64), values[above].astype(np.float64)
    share, step = position - below, high - low
    return [float(q) for q in np.where(share < 0.5, low + step * share, high - step * (1 - share))]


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
