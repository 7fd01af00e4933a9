"""Handing tables to the user: as pandas, or in a file."""

from __future__ import annotations

import logging
import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from featurestore.errors import DataError, counted
from featurestore.expr.arrow import slots, whole
from featurestore.expr.keys import as_text
from featurestore.threads import ONE_THREAD, ThreadBudget

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("featurestore")

_ROWS_PER_PAGE = 2**16
# The most that is turned into text at once.
_CSV_VALUES, _CSV_BYTES = 2**19, 2**25
# Spreadsheets skip leading space, and some take the full-width forms of these four signs too.
_FORMULA = r"^(?:[\t\r]|[\s\p{Z}]*[-=+@\x{FF0D}\x{FF1D}\x{FF0B}\x{FF20}])"
_NUMBER_OR_SIGN = r"^ *[-+](?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)? *$"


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


def write_file(
    batches: Iterable[pa.Table], path: str | os.PathLike[str], budget: ThreadBudget = ONE_THREAD, *, exact: bool = False
) -> int:
    """Write at least one batch as Parquet or CSV, and count the rows. The file appears whole or not at all.

    In a CSV file, text that a spreadsheet would run as a formula gets a leading apostrophe, unless `exact` is set.
    """
    target, escaped = output_path(path), 0
    try:
        with _replacing(target) as partial:
            if target.suffix.lower() == ".csv":
                rows, escaped = _write_csv(batches, partial, budget, exact)
            else:
                rows = _write_parquet(iter(batches), partial, budget)
    except OSError as error:
        raise DataError(f"cannot write {target}: {os.strerror(error.errno) if error.errno else error}.") from None
    if escaped:
        log.warning(
            "%s: escaped %s that a spreadsheet would run as a formula, with a leading '. "
            "To keep text as it is, use --exact (in Python, exact=True) or Parquet.",
            target.name,
            counted(escaped, "cell"),
        )
    return rows


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """A hidden file that becomes `target` at the end of the block. A failure removes it, and so does SIGTERM."""
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")

    def terminate(*_: object) -> None:
        partial.unlink(missing_ok=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    with ExitStack() as closing:
        # By default the signal ends Python with no clean-up. A program that has its own handler keeps it.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            closing.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        closing.callback(partial.unlink, missing_ok=True)
        yield partial
        partial.replace(target)


def _write_parquet(tables: Iterator[pa.Table], path: Path, budget: ThreadBudget) -> int:
    """Each batch is encoded while the next is made."""
    table: pa.Table | None = (first := next(tables))
    # Floats seldom repeat and hardly compress, and trying takes longer than writing them.
    # The differences of integers are packed faster than a dictionary's codes. Flags are too many to keep statistics of.
    integers = [field.name for field in first.schema if pa.types.is_integer(field.type)]
    others = [field for field in first.schema if not pa.types.is_floating(field.type)]
    packed = [field.name for field in others if not pa.types.is_integer(field.type)]
    rows = 0
    with pq.ParquetWriter(
        path,
        first.schema,
        use_dictionary=packed,
        compression=dict.fromkeys(packed, "snappy"),
        column_encoding=dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
        write_statistics=[field.name for field in others if field.type != pa.int8()],
        write_batch_size=_ROWS_PER_PAGE,
        max_rows_per_page=_ROWS_PER_PAGE,
    ) as writer:
        while table is not None:
            with budget.start(writer.write_table, table) as writing:
                rows, table = rows + table.num_rows, next(tables, None)
                writing.result()
    return rows


def _write_csv(tables: Iterable[pa.Table], path: Path, budget: ThreadBudget, exact: bool) -> tuple[int, int]:
    """Gives the count of rows, and of cells that were escaped."""

    def pieces() -> Iterator[pa.Table]:
        for number, table in enumerate(tables):
            if not number:
                yield pa.table([[name] for name in table.column_names], names=table.column_names)
            size = max(_CSV_VALUES // table.num_columns, 1_000)
            size = min(size, _CSV_BYTES * table.num_rows // max(table.nbytes, 1) + 1)
            yield from (table.slice(start, size) for start in range(0, table.num_rows, size))

    def encode(table: pa.Table) -> tuple[pa.Buffer, int, int]:
        columns, escaped = [*map(whole, table.columns)], 0
        for position, values in enumerate(columns):
            if pa.types.is_list(values.type):
                columns[position] = as_text(values)
            elif pa.types.is_string(values.type) and not exact:
                columns[position], count = _escape_formulas(values)
                escaped += count
        return _csv_lines(columns), table.num_rows, escaped

    lines = escaped = 0
    with path.open("wb") as file:
        for text, more_lines, more_escaped in budget.map_ahead(encode, pieces()):
            file.write(text)
            lines, escaped = lines + more_lines, escaped + more_escaped
    return lines - 1, escaped


def _csv_lines(columns: list[pa.Array]) -> pa.Buffer:
    """The rows as CSV text. Only text is quoted, so NULL, which is an empty cell, differs from empty text."""
    cells = [each for kind, run in groupby(columns, _kind) for each in _cells([*run], kind)]
    lines = pc.binary_join_element_wise(*cells, "", null_handling="replace")
    text, ends = lines.buffers()[2], slots(pc.binary_length(lines)).cumsum()
    np.frombuffer(text, np.uint8)[ends - 1] = ord("\n")  # in place of each row's last comma
    return text[: ends[-1]]


def _kind(values: pa.Array) -> pa.DataType | None:
    """Neighbours of one kind can share a NumPy matrix. A float's NULL becomes NaN, but an integer has none."""
    is_whole = pa.types.is_signed_integer(values.type) and not values.null_count
    return values.type if is_whole or pa.types.is_float64(values.type) else None


def _cells(columns: list[pa.Array], kind: pa.DataType | None) -> list[pa.Array | str]:
    """Some neighbouring columns as text, with a comma after each. Numbers come back as one column."""
    if kind is None:
        texts = (_quoted(values) if pa.types.is_string(values.type) else values.cast(pa.string()) for values in columns)
        return [each for values in texts for each in (values, ",")]
    matrix = np.stack([values.to_numpy(zero_copy_only=False) for values in columns], axis=1)
    is_digits = pa.types.is_integer(kind) and matrix.min() >= 0 and matrix.max() <= 9
    return [_print_digits(matrix) if is_digits else _print_numbers(matrix)]


def _print_digits(matrix: NDArray[Any]) -> pa.Array:
    """Each row as text. Flags and codes are often most of a table, and all their rows have one length."""
    text = np.full((len(matrix), width := 2 * matrix.shape[1]), ord(","), np.uint8)
    text[:, ::2] = matrix + ord("0")
    return _cut(text, np.arange(len(matrix) + 1) * width)


def _print_numbers(matrix: NDArray[Any]) -> pa.Array:
    """Each row as text. A JSON list is nearly CSV, and orjson prints floats three times as fast as Arrow does."""
    import orjson

    # One more number gives the last cell its comma.
    text = orjson.dumps(np.append(matrix, matrix[0, 0]), option=orjson.OPT_SERIALIZE_NUMPY)
    if np.isnan(matrix).any():
        text = text.replace(b"null", b"")
    commas, width = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(",")), matrix.shape[1]
    return _cut(text, np.append(0, commas[width - 1 :: width]) + 1)


def _cut(text: bytes | NDArray[np.uint8], offsets: NDArray[Any]) -> pa.Array:
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(text))


def _quoted(texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('"', pc.replace_substring(texts, '"', '""'), '"', "")


def _escape_formulas(texts: pa.Array) -> tuple[pa.Array, int]:
    """The texts with an apostrophe before each that a spreadsheet would run, and how many those are."""
    if not (is_formula := pc.match_substring_regex(texts, _FORMULA)).true_count:
        return texts, 0
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, _NUMBER_OR_SIGN))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts), is_formula.true_count
