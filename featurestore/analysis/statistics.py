"""Statistics of every row of a stream, in bounded memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.analysis.counts import can_sort, count_in_sql
from featurestore.analysis.reading import Stream
from featurestore.build.ranking.columns import count_distinct, floats, is_number
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import Floats, type_from_arrow

# So many values, and their powers, stay in the processor's cache.
_BLOCK = 2**15
_IQR_FACTOR = 1.5
# A mean this small beside the spread is what rounding left of zero.
_NOISE = 1e-14
_MEASURES = ("missing", "distinct", "mean", "std", "min", "median", "max", "skew", "kurtosis", "outliers")


class _Numbers:
    """What one pass learns of a column of numbers, given a sample of them.

    Powers are summed about the sample's mean and in units of its largest value, so they neither cancel nor overflow.
    """

    def __init__(self, sample: pa.ChunkedArray) -> None:
        known = floats(sample.drop_null())
        self._unit = 2.0 ** math.floor(math.log2(np.abs(known).max())) if known.any() else 1.0
        self._centre = float(np.mean(known / self._unit)) if len(known) else 0.0
        self._quartiles = np.quantile(np.sort(known), [0.25, 0.5, 0.75]).tolist() if len(known) else None
        self._sums, self._outliers, self._least, self._greatest = np.zeros(5), 0, math.inf, -math.inf

    def add(self, values: pa.ChunkedArray) -> None:
        known = values.drop_null()
        for start in range(0, len(known), _BLOCK):
            self._add(floats(known.slice(start, _BLOCK)))

    def _add(self, x: Floats) -> None:
        z = x / self._unit - self._centre
        squares = z * z
        self._sums += len(z), z.sum(), squares.sum(), (squares * z).sum(), (squares * squares).sum()
        self._least, self._greatest = min(self._least, float(x.min())), max(self._greatest, float(x.max()))
        if self._quartiles:
            lower, _, upper = self._quartiles
            reach = _IQR_FACTOR * (upper - lower)
            self._outliers += int(np.count_nonzero((x < lower - reach) | (x > upper + reach)))

    def measures(self) -> dict[str, Any]:
        """Skew and excess kurtosis are corrected for bias, as pandas' are."""
        if not (n := self._sums[0]):
            return {}
        _, mean, second, third, fourth = self._sums / n
        m2 = second - mean**2 if self._least < self._greatest else np.float64(0)
        centre = self._centre + mean
        m3 = third - 3 * mean * second + 2 * mean**3
        m4 = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        with np.errstate(all="ignore"):
            found = {
                "mean": 0.0 if abs(centre) < _NOISE * np.sqrt(m2) else centre * self._unit,
                "std": np.sqrt(m2 * n / (n - 1)) * self._unit,
                "skew": m3 / m2**1.5 * np.sqrt(n * (n - 1)) / (n - 2),
                "kurtosis": ((n + 1) * (m4 / m2**2 - 3) + 6) * (n - 1) / ((n - 2) * (n - 3)),
            }
        ranks = {"median": self._quartiles[1], "outliers": self._outliers} if self._quartiles else {}
        defined = {name: float(value) for name, value in found.items() if np.isfinite(value)}
        return defined | ranks | {"min": self._least, "max": self._greatest}


def describe(stream: Stream, sample: pa.Table, names: Sequence[str], resources: Resources) -> list[dict[str, Any]]:
    """A row for each column. Only quartiles, and so the bounds of outliers, come from `sample`."""
    numbers = [name for name in names if is_number(sample[name])]
    sorts = can_sort(stream, resources)
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for some in resources.map(lambda group: _measure(stream, sample.select(group), sorts), stream.passes(numbers)):
        found |= some
    uncounted = sample.select([name for name in names if "distinct" not in found[name]]).schema
    for name, (known, distinct) in count_in_sql(stream, uncounted, resources).items():
        found[name] |= {"missing": stream.count - known, "distinct": distinct}
    return [_row(name, sample[name].type, found[name]) for name in names]


def _measure(stream: Stream, sample: pa.Table, sorts: bool) -> dict[str, dict[str, Any]]:
    """One pass over the sample's columns, which hold numbers. With `sorts`, it keeps their values to count them."""
    numbers, held = {name: _Numbers(sample[name]) for name in sample.column_names}, []
    for batch in stream.batches(sample.column_names):
        for name, each in numbers.items():
            each.add(batch[name])
        held += [batch] if sorts else []
    found = {name: each.measures() for name, each in numbers.items()}
    for name, values in zip(numbers, pa.concat_tables(held).columns, strict=True) if sorts else ():
        found[name] |= {"missing": values.null_count, "distinct": count_distinct(values)}
    return found


def _row(name: str, type: pa.DataType, found: dict[str, Any]) -> dict[str, Any]:
    row = {"column": name, "type": type_from_arrow(type)} | {key: found.get(key) for key in _MEASURES}
    return row | {"outliers": None} if found["distinct"] <= 2 else row  # a flag's rarer value is no outlier
