"""Exact counts of a stream's values and rows. DuckDB does what is too large, or not numbers, since it can spill."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.analysis.reading import Stream
from featurestore.build.ranking.columns import count_distinct, floats, is_number
from featurestore.engine.resources import Resources
from featurestore.errors import StoreError

# Each count of distinct values needs a hash table of its own.
_COLUMNS_PER_QUERY = 8
_BYTES_TO_SORT = 24  # a value as read, without the gaps, and in order
_HASHED_COLUMNS = 4
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def can_sort(stream: Stream, resources: Resources) -> bool:
    """Whether every thread has the memory to sort a whole column of numbers."""
    return stream.count * _BYTES_TO_SORT * resources.threads <= resources.memory_limit // 2


def count_in_sql(stream: Stream, schema: pa.Schema, resources: Resources) -> dict[str, tuple[int, int]]:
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
    suspects = _alike_in_a_few_columns(stream, sample) if can_sort(stream, resources) else stream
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
        hashes ^= (floats(values) + 0.0).view(np.uint64)  # adding makes -0.0 into 0.0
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
