"""Statistics and exact counts of every row of a stream, in bounded memory.

Numbers are sorted to be counted, where they fit. DuckDB counts the rest, since it can spill to disk.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.analysis.stream import Stream
from featurestore.build.ranking.columns import count_distinct, floats, is_number
from featurestore.engine.resources import Resources
from featurestore.engine.statistics import MomentSums, quantiles, unit_of
from featurestore.errors import StoreError
from featurestore.expr.arrow import type_from_arrow
from featurestore.expr.keys import comparable

# So many values, and their powers, stay in the processor's cache.
_BLOCK = 2**15
_IQR_FACTOR = 1.5
# A mean this small beside the spread is what rounding left of zero.
_NOISE = 1e-14
_MEASURES = ("missing", "distinct", "mean", "std", "min", "median", "max", "skew", "kurtosis", "outliers")


class _Numbers:
    """What one pass learns of a column of numbers. A sample of them gives the quartiles, and a unit to measure in."""

    def __init__(self, sample: pa.ChunkedArray) -> None:
        known = floats(sample.drop_null())
        self._unit = unit_of(known)
        self._quartiles = quantiles(known.copy(), [0.25, 0.5, 0.75]) if len(known) else None
        self._blocks: list[MomentSums] = []
        self._outliers, self._least, self._greatest = 0, math.inf, -math.inf

    def add(self, values: pa.ChunkedArray) -> None:
        known = values.drop_null()
        for start in range(0, len(known), _BLOCK):
            x = floats(known.slice(start, _BLOCK))
            self._blocks.append(MomentSums.partial([x / self._unit], order=4))
            self._least, self._greatest = min(self._least, float(x.min())), max(self._greatest, float(x.max()))
            if self._quartiles:
                lower, _, upper = self._quartiles
                reach = _IQR_FACTOR * (upper - lower)
                self._outliers += int(np.count_nonzero((x < lower - reach) | (x > upper + reach)))

    @np.errstate(all="ignore")
    def measures(self) -> dict[str, Any]:
        """Skew and excess kurtosis are corrected for bias, as pandas' are."""
        if not self._blocks:
            return {}
        moments = MomentSums.merge(self._blocks)
        n, mean, m2 = np.float64(moments.count[0]), moments.mean()[0], moments.variance(ddof=0)[0]
        _, m3, m4 = moments.central[:, 0] / n
        found = {
            "mean": 0.0 if abs(mean) < _NOISE * np.sqrt(m2) else mean * self._unit,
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
    sorts = _can_sort(stream, resources)
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for some in resources.map(lambda group: _measure(stream, sample.select(group), sorts), stream.passes(numbers)):
        found |= some
    uncounted = sample.select([name for name in names if "distinct" not in found[name]]).schema
    for name, (known, distinct) in _count_in_sql(stream, uncounted, resources).items():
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


# Each count of distinct values needs a hash table of its own.
_COLUMNS_PER_QUERY = 8
_BYTES_TO_SORT = 24  # a value as read, without the gaps, and in order
_HASHED_COLUMNS = 4
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def _can_sort(stream: Stream, resources: Resources) -> bool:
    """Whether every thread has the memory to sort a whole column of numbers."""
    return stream.count * _BYTES_TO_SORT * resources.threads <= resources.memory_limit // 2


def _count_in_sql(stream: Stream, schema: pa.Schema, resources: Resources) -> dict[str, tuple[int, int]]:
    """For each column, how many values it has, and how many distinct ones."""
    fields, found = list(schema), []
    for start in range(0, len(fields), _COLUMNS_PER_QUERY):
        some = pa.schema(fields[start : start + _COLUMNS_PER_QUERY])
        counts = ", ".join(f"count(c{n}), count(DISTINCT c{n})" for n in range(len(some)))
        found += _query(f"SELECT {counts} FROM rows", stream, some, resources)[0]
    return dict(zip(schema.names, zip(found[::2], found[1::2], strict=True), strict=True))


def count_values(stream: Stream, field: pa.Field, most: int, resources: Resources) -> dict[str | None, int]:
    """The commonest values of a column, as text, each with its count."""
    query = f"SELECT c0::VARCHAR, count(*) FROM rows GROUP BY c0 ORDER BY 2 DESC, c0 LIMIT {most}"
    return dict(_query(query, stream, pa.schema([field]), resources))


def count_duplicates(stream: Stream, sample: pa.Table, resources: Resources) -> int:
    """The rows that repeat an earlier one in all of the sample's columns."""
    suspects = _alike_in_a_few_columns(stream, sample) if _can_sort(stream, resources) else stream
    if not suspects.count:
        return 0
    ((distinct,),) = _query("SELECT count(*) FROM (SELECT DISTINCT * FROM rows)", suspects, sample.schema, resources)
    return int(suspects.count - distinct)


def _alike_in_a_few_columns(stream: Stream, sample: pa.Table) -> Stream:
    """The rows that may have a duplicate. The most varied columns of numbers tell nearly all others apart."""
    head = sample.slice(0, 1000)
    variety = {name: count_distinct(head[name]) for name in head.column_names if is_number(head[name])}
    if not (names := sorted(variety, key=lambda name: -variety[name])[:_HASHED_COLUMNS]):
        return stream
    hashes = np.concatenate([*map(_hashes, stream.batches(names))])
    line = np.sort(hashes)
    repeated = line[1:][line[1:] == line[:-1]]
    if len(repeated) > len(hashes) // 2:  # too many for leaving out the rest to pay
        return stream
    return stream.where(pc.is_in(hashes, pa.array(repeated)).to_numpy(zero_copy_only=False))


def _hashes(table: pa.Table) -> NDArray[np.uint64]:
    hashes = np.zeros(len(table), np.uint64)
    for values in table.columns:
        hashes ^= floats(comparable(values)).view(np.uint64)
        hashes ^= hashes >> np.uint64(32)
        hashes *= _MIXER
    return hashes


def _query(query: str, stream: Stream, schema: pa.Schema, resources: Resources) -> list[Any]:
    """Runs on the table `rows`, whose columns are `c0`, `c1`..."""
    import duckdb

    renamed = pa.schema([(f"c{n}", field.type) for n, field in enumerate(schema)])
    tables = (table.rename_columns(renamed.names) for table in stream.batches(schema.names))
    reader = pa.RecordBatchReader.from_batches(renamed, (batch for table in tables for batch in table.to_batches()))
    with resources.new_cursor() as cursor:
        try:
            return cursor.register("rows", reader).execute(query).fetchall()
        except duckdb.OutOfMemoryException:
            raise StoreError("the rows are too wide to count. Name fewer `columns`, or raise `memory_limit`.") from None
