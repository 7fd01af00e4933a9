"""Handing tables to the user: as pandas, or in a file."""

from __future__ import annotations

import json
import os
import sys
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from featurestore.engine.streams import map_ahead
from featurestore.errors import DataError

if TYPE_CHECKING:
    import pandas as pd

_CSV_VALUES = 2**19  # that are turned into text at once


def to_pandas(table: pa.Table) -> pd.DataFrame:
    """Integers and booleans with NULLs get pandas' nullable types, so that they stay exact."""
    import pandas as pd

    nullable = {pa.int64(): pd.Int64Dtype(), pa.int8(): pd.Int8Dtype(), pa.bool_(): pd.BooleanDtype()}
    gapped = [field.name for field in table.schema if field.type in nullable and table[field.name].null_count]
    frame = table.drop_columns(gapped).to_pandas(date_as_object=False)
    if not gapped:
        return frame
    return pd.concat([frame, table.select(gapped).to_pandas(types_mapper=nullable.get)], axis=1)[table.column_names]


def like(given: Any, table: pa.Table) -> Any:
    """`table` as the same kind of frame as `given`, with its index. Anything else gets pandas."""
    if isinstance(given, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        return table
    if (polars := sys.modules.get("polars")) and isinstance(given, polars.DataFrame | polars.LazyFrame):
        return polars.from_arrow(table)
    frame = to_pandas(table)
    return frame.set_axis(given.index) if isinstance(given, type(frame)) else frame


def output_path(path: str | os.PathLike[str]) -> Path:
    """`path`, if a table can be written there."""
    target = Path(path)
    if target.suffix.lower() not in (".parquet", ".csv"):
        raise DataError(f"cannot tell a format from '{target.name}'. End the name with .parquet or .csv.")
    if not target.parent.is_dir():
        raise DataError(f"cannot write {target}: there is no folder {target.parent}.")
    return target


def write_file(batches: Iterable[pa.Table], path: str | os.PathLike[str]) -> int:
    """Write at least one batch as Parquet or CSV, and count the rows. The file appears whole or not at all."""
    target = output_path(path)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        count = (_write_csv if target.suffix.lower() == ".csv" else _write_parquet)(iter(batches), partial)
        partial.replace(target)
    except OSError as error:
        raise DataError(f"cannot write {target}: {os.strerror(error.errno) if error.errno else error}.") from None
    finally:
        partial.unlink(missing_ok=True)
    return count


def _write_csv(tables: Iterator[pa.Table], path: Path) -> int:
    def as_text(numbered: tuple[int, pa.Table]) -> tuple[int, pa.Buffer]:
        (number, table), text = numbered, pa.BufferOutputStream()
        pyarrow.csv.write_csv(_lists_as_json(table), text, pyarrow.csv.WriteOptions(include_header=not number))
        return table.num_rows, text.getvalue()

    def pieces() -> Iterator[pa.Table]:
        for table in tables:
            size = max(_CSV_VALUES // table.num_columns, 1_000)
            yield from (table.slice(start, size) for start in range(0, max(table.num_rows, 1), size))

    count = 0
    with path.open("wb") as file:
        for rows, text in map_ahead(as_text, enumerate(pieces()), pa.cpu_count()):
            file.write(text)
            count += rows
    return count


def _write_parquet(tables: Iterator[pa.Table], path: Path) -> int:
    """Each batch is encoded while the next is made."""
    first = next(tables)
    # Only text and small codes repeat enough to repay a dictionary.
    packed = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(path, first.schema, use_dictionary=packed) as writer, ThreadPoolExecutor(1) as encoder:
        count, writing = first.num_rows, encoder.submit(writer.write_table, first)
        for table in tables:
            writing.result()
            count, writing = count + table.num_rows, encoder.submit(writer.write_table, table)
        writing.result()
    return int(count)


def _lists_as_json(table: pa.Table) -> pa.Table:
    for position, field in enumerate(table.schema):
        if pa.types.is_list(field.type):
            texts = [
                None if items is None else json.dumps(items, ensure_ascii=False)
                for items in table[position].to_pylist()
            ]
            table = table.set_column(position, field.name, pa.array(texts, pa.string()))
    return table
