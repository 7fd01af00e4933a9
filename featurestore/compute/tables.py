"""Handing tables to the user: as pandas, or in a file."""

from __future__ import annotations

import json
import os
import sys
import uuid
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from featurestore.errors import DataError

if TYPE_CHECKING:
    import pandas as pd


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
    is_csv, partial = target.suffix.lower() == ".csv", target.with_name(f".{uuid.uuid4().hex}.partial")
    tables = map(_lists_as_json, batches) if is_csv else iter(batches)
    first, count = next(tables), 0
    # Only text and small codes repeat enough to repay a dictionary.
    packed = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    try:
        with (
            pyarrow.csv.CSVWriter(partial, first.schema)
            if is_csv
            else pq.ParquetWriter(partial, first.schema, use_dictionary=packed)
        ) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
                count += table.num_rows
        partial.replace(target)
    except OSError as error:
        raise DataError(f"cannot write {target}: {os.strerror(error.errno) if error.errno else error}.") from None
    finally:
        partial.unlink(missing_ok=True)
    return count


def _lists_as_json(table: pa.Table) -> pa.Table:
    for position, field in enumerate(table.schema):
        if pa.types.is_list(field.type):
            texts = [
                None if items is None else json.dumps(items, ensure_ascii=False)
                for items in table[position].to_pylist()
            ]
            table = table.set_column(position, field.name, pa.array(texts, pa.string()))
    return table
