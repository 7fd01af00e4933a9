"""Comparing two columns of numbers, which are sorted once and then only searched."""

import math
from itertools import pairwise
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import special

from featurestore.audit.columns import as_number
from featurestore.engine.resources import Resources
from featurestore.expr.arrays import Floats

_BINS = 10
_VALUES_AT_ONCE = 2**20


class Numbers:
    """Gathers up to `most` values. If they could take more than `room` bytes, they are kept in a scratch file."""

    def __init__(self, most: int, room: int, resources: Resources) -> None:
        self.known = self.missing = 0
        self._values: Floats
        if 8 * most <= room:
            self._values = np.empty(most)
        else:
            with TemporaryFile(dir=resources.scratch) as file:
                self._values = np.asarray(np.memmap(file, np.float64, "w+", shape=most))

    def add(self, values: pa.ChunkedArray) -> None:
        numbers = as_number(values)
        self.missing += numbers.null_count
        for chunk in numbers.drop_null().chunks:
            self._values[self.known : self.known + len(chunk)] = chunk.to_numpy()
            self.known += len(chunk)

    def sorted(self) -> Floats:
        values = self._values[: self.known]
        values.sort()
        return values


def by_rank(before: Numbers, after: Numbers) -> tuple[list[tuple[float, float]], dict[str, Any]]:
    """Each side's count in each decile of `before`, and the Kolmogorov-Smirnov test."""
    if not before.known or not after.known:
        return [(before.known, after.known)], {}
    a, b = before.sorted(), after.sorted()
    distance = max(_lead(a, b), _lead(b, a))
    p_value = float(special.kolmogorov(distance * math.sqrt(len(a) * len(b) / (len(a) + len(b)))))
    means = {"before": _mean(a), "after": _mean(b)}
    return _deciles(a, b), {"test": "ks", "statistic": distance, "p_value": p_value, "mean": means}


def _deciles(a: Floats, b: Floats) -> list[tuple[float, float]]:
    """A value's bin comes from the middle of its rank in `a`, so a very common value has a bin to itself."""
    tenths = np.arange(1, _BINS) * len(a)
    edges = a[(tenths - 1) // _BINS]
    goes_above = (a.searchsorted(edges, "left") + a.searchsorted(edges, "right")) * _BINS >= 2 * tenths

    def counts(values: Floats) -> list[int]:
        cuts = np.where(goes_above, values.searchsorted(edges, "left"), values.searchsorted(edges, "right"))
        return [stop - start for start, stop in pairwise([0, *cuts.tolist(), len(values)])]

    return list(zip(counts(a), counts(b), strict=True))


def _lead(a: Floats, b: Floats) -> float:
    """The most by which the share of `a` at or below some value exceeds the share of `b`."""

    def leads(positions: Any) -> Any:
        return (positions + 1) / len(a) - b.searchsorted(a[positions], "right") / len(b)

    # The lead grows by at most 1 / len(a) with each value, so few stretches can beat the best of their starts.
    stretch = math.isqrt(len(a)) // 16 + 1
    starts = np.arange(0, len(a), stretch)
    at_starts = leads(starts)
    hopeful = starts[at_starts + stretch / len(a) >= at_starts.max()]
    return max(
        float(leads(np.minimum(some[:, None] + np.arange(stretch), len(a) - 1)).max())
        for some in np.array_split(hopeful, len(hopeful) * stretch // _VALUES_AT_ONCE + 1)
    )


def _mean(values: Floats) -> float:
    """Dividing first keeps the sum of huge values finite."""
    parts = np.array_split(values, len(values) // 2**16 + 1)
    return float(sum((part / len(values)).sum() for part in parts))
