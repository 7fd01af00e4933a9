"""Takes erased keys out of a snapshot's files. Each of their rows becomes all NULL, so the others stay in place."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.keys import first_of_each, group_numbers
from featurestore.expr.arrow import Mask, conform, python_values
from featurestore.sources.columns import type_of
from featurestore.sources.stored import CopyWriter
from featurestore.storage.erasures import ErasedKeys
from featurestore.threads import ThreadBudget

# The store's own column in a batch of pushed rows, which says no more than a position does.
_ORDER = "#order"


def are_erased(keys: ErasedKeys, columns: Sequence[pa.ChunkedArray]) -> Mask:
    """Which rows hold one of `keys`, given the key's columns. Each distinct key is hashed once."""
    if not len(columns[0]) or any(each.type == pa.null() for each in columns):
        return np.zeros(len(columns[0]), bool)
    types = [type_of(each.type) or "string" for each in columns]
    columns = [conform(_plain(each), type) for each, type in zip(columns, types, strict=True)]
    numbers = group_numbers(columns)
    firsts = np.flatnonzero(first_of_each(numbers))
    parts = (python_values(each.take(firsts), type) for each, type in zip(columns, types, strict=True))
    return np.isin(numbers, numbers[firsts][np.fromiter(map(keys.holds, zip(*parts, strict=True)), bool)])


def erased_rows(path: Path, erased: Sequence[ErasedKeys]) -> Mask:
    """The rows of a Parquet file that hold an erased key."""
    with pq.ParquetFile(path) as file:
        found = np.zeros(file.metadata.num_rows, bool)
        for keys in erased:
            if names := keys.columns_among(file.schema_arrow.names):
                found |= are_erased(keys, file.read(names).select(names).columns)
    return found


def must_be_rewritten(path: Path, rows: Mask) -> bool:
    """Whether a file may hold an erased key: in `rows`, or in a dictionary, which can list values that no row has."""
    return bool(rows.any()) or any(map(pa.types.is_dictionary, pq.read_schema(path).types))


def write_blanked(path: Path, rows: Mask, target: Path, budget: ThreadBudget) -> str:
    """Copy a Parquet file with NULL in every column of `rows`, and give the copy's SHA-256."""
    with pq.ParquetFile(path) as file, CopyWriter(target, budget) as writer:
        writer.write(_blanked(file.schema_arrow.empty_table(), rows[:0]))
        start = 0
        for batch in file.iter_batches(BATCH_ROWS):
            writer.write(_blanked(pa.table(batch), rows[start : (start := start + len(batch))]))
    return writer.sha256


def _blanked(table: pa.Table, rows: Mask) -> pa.Table:
    """The new table has none of the old one's metadata, in which pandas can keep values too."""
    positions = pa.array(np.arange(len(table)), mask=rows)
    columns = [
        each if name == _ORDER else _plain(each).take(positions)
        for name, each in zip(table.column_names, table.columns, strict=True)
    ]
    return pa.table(columns, names=table.column_names)


def _plain(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
