"""Counts, sums and means by keys that are small whole numbers. Such a key is a position, so nothing need be hashed."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_MOST_CELLS = 2**21


class Tallies:
    """A cell for each combination of the keys' values, in their order with NULL last."""

    def __init__(self, keys: Sequence[pa.ChunkedArray], ranges: Sequence[range]) -> None:
        self._ranges = ranges
        self._shape = [len(values) + 1 for values in ranges]
        self._cells = np.zeros(len(keys[0]), np.intp)
        for key, values, size in zip(keys, ranges, self._shape, strict=True):
            self._cells *= size
            self._cells += (key.fill_null(values.stop) if key.null_count else key).to_numpy()
            self._cells -= values.start
        self._rows = np.bincount(self._cells, minlength=math.prod(self._shape))
        (self._filled,) = np.nonzero(self._rows)

    @classmethod
    def of(cls, keys: Sequence[pa.ChunkedArray]) -> Self | None:
        """None unless the keys suit."""
        if not all(key.type in (pa.int32(), pa.int64()) and key.null_count < len(key) for key in keys):
            return None
        ends = [pc.min_max(key).as_py() for key in keys]
        is_small = all(end["min"] >= 0 and end["max"] < _MOST_CELLS for end in ends)
        ranges = [range(end["min"], end["max"] + 1) for end in ends]
        return cls(keys, ranges) if is_small and math.prod(len(each) + 1 for each in ranges) <= _MOST_CELLS else None

    def keys(self) -> list[pa.ChunkedArray]:
        places = zip(np.unravel_index(self._filled, self._shape), self._ranges, strict=True)
        return [pa.chunked_array([pa.array(at + values.start, mask=at == len(values))]) for at, values in places]

    def measure(self, agg: str, values: pa.ChunkedArray | None) -> pa.ChunkedArray:
        """`agg` is `count`, or `sum` or `mean` of floats."""
        counts = self._counts(values)
        if values is None or agg == "count":
            return pa.chunked_array([counts])
        weights = (values.fill_null(0.0) if values.null_count else values).to_numpy()
        sums = np.bincount(self._cells, weights, len(self._rows))[self._filled]
        return pa.chunked_array([pa.array(sums if agg == "sum" else sums / np.maximum(counts, 1), mask=counts == 0)])

    def _counts(self, values: pa.ChunkedArray | None) -> NDArray[np.intp]:
        if values is None or not values.null_count:
            return self._rows[self._filled]
        missing = np.bincount(self._cells[values.is_null().to_numpy()], minlength=len(self._rows))
        counts: NDArray[np.intp] = (self._rows - missing)[self._filled]
        return counts
