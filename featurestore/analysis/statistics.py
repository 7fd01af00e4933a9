"""Statistics of every row of a stream, in bounded memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from featurestore.analysis.reading import Stream
from featurestore.compute.resources import Resources
from featurestore.errors import StoreError
from featurestore.expr.arrow import type_from_arrow
from featurestore.ranking.arrays import floats
from featurestore.ranking.kinds import is_number

# Each count of distinct values needs a hash table of its own.
_COLUMNS_PER_PASS = 8
_IQR_FACTOR = 1.5
# A mean this small beside the spread is what rounding left of zero.
_NOISE = 1e-14
_MEASURES = ("mean", "std", "min", "median", "max", "skew", "kurtosis", "outliers")


class _Numbers:
    """What one pass learns of a column of numbers, given a sample of them.

    Powers are summed about the sample's mean and in units of its largest value, so they neither cancel nor overflow.
    """

    def __init__(self, sample: pa.ChunkedArray) -> None:
        known = floats(sample.drop_null())
        self._unit = 2.0 ** math.floor(math.log2(np.abs(known).max())) if known.any() else 1.0
        self._centre = float(np.mean(known / self._unit)) if len(known) else 0.0
        self._quartiles = np.quantile(known, [0.25, 0.5, 0.75]).tolist() if len(known) else None
        self._sums, self._outliers, self._least, self._greatest = np.zeros(5), 0, math.inf, -math.inf

    def add(self, values: pa.ChunkedArray) -> None:
        if not len(x := floats(values.drop_null())):
            return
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
    numbers = {name: _Numbers(sample[name]) for name in names if is_number(sample[name])}
    rows = []
    for start in range(0, len(names), _COLUMNS_PER_PASS):
        some = sample.select(names[start : start + _COLUMNS_PER_PASS])
        counts = ", ".join(f"count(c{n}), count(DISTINCT c{n})" for n in range(some.num_columns))
        (found,) = _query(f"SELECT {counts} FROM rows", stream, some.schema, resources, numbers)
        for field, known, distinct in zip(some.schema, found[::2], found[1::2], strict=True):
            counted = {"missing": stream.count - known, "distinct": distinct}
            measures = dict.fromkeys(_MEASURES) | (numbers[field.name].measures() if field.name in numbers else {})
            measures |= {"outliers": None} if distinct <= 2 else {}  # a flag's rarer value is no outlier
            rows.append({"column": field.name, "type": type_from_arrow(field.type)} | counted | measures)
    return rows


def count_duplicates(stream: Stream, schema: pa.Schema, resources: Resources) -> int:
    """The rows that repeat an earlier one."""
    ((distinct,),) = _query("SELECT count(*) FROM (SELECT DISTINCT * FROM rows)", stream, schema, resources, {})
    return int(stream.count - distinct)


def count_values(stream: Stream, field: pa.Field, most: int, resources: Resources) -> dict[str | None, int]:
    """The commonest values of a column, as text, each with its count."""
    query = f"SELECT c0::VARCHAR, count(*) FROM rows GROUP BY c0 ORDER BY 2 DESC, c0 LIMIT {most}"
    return dict(_query(query, stream, pa.schema([field]), resources, {}))


def _query(
    query: str, stream: Stream, schema: pa.Schema, resources: Resources, numbers: Mapping[str, _Numbers]
) -> list[Any]:
    """Runs on the table `rows`, whose columns are `c0`, `c1`... Each batch is shown to `numbers` on its way."""
    renamed = pa.schema([(f"c{n}", field.type) for n, field in enumerate(schema)])

    def batches() -> Any:
        for table in stream.batches(schema.names):
            for name in numbers.keys() & set(schema.names):
                numbers[name].add(table[name])
            yield from table.rename_columns(renamed.names).to_batches()

    with resources.new_cursor() as cursor:
        try:
            return (
                cursor.register("rows", pa.RecordBatchReader.from_batches(renamed, batches())).execute(query).fetchall()
            )
        except duckdb.OutOfMemoryException:
            raise StoreError("the rows are too wide to count. Name fewer `columns`, or raise `memory_limit`.") from None
