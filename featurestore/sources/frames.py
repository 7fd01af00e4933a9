"""pandas, Polars and Arrow frames: their columns, read by a rule or as the table of a source."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import BATCH_ROWS
from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.sources.columns import CellError, column_of, printed, read_cells, read_column, simplified
from featurestore.sources.tables import RawBatch, RawTable
from featurestore.sources.values import Rule, lost_word_advice, python_value

_SLICE_ROWS = 2**18


def frame_columns(frame: Any) -> list[tuple[str, Any]]:
    """The names and columns of a pandas, Polars or Arrow frame. A named pandas index is a column."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(frame, pandas.DataFrame):
        levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
        named = [*((name, pandas.Series(frame.index.get_level_values(name))) for name in levels), *frame.items()]
        return [(str(name), column) for name, column in named]
    if isinstance(frame, pa.RecordBatchReader):
        frame = frame.read_all()  # an error in making its rows must reach the caller as it is
    try:
        table = frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError):
        one = " For one row, use `transform_row` or `inverse_row`." if isinstance(frame, dict) else ""
        raise DataError(
            f"a {type(frame).__name__} cannot be read as rows. Pass a pandas, Polars or Arrow frame.{one}"
        ) from None
    return list(zip(table.column_names, table.columns, strict=True))


def arrow_of(column: Any) -> pa.Array | pa.ChunkedArray | None:
    """A frame's column as Arrow holds it, or None if only Python's objects can."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if column.dtype.name == "category" and arrow_of(categories := column.cat.categories) is None:
        # Such as the intervals of `pd.cut`.
        labels = pa.array([printed(python_value(category)) for category in categories], pa.string())
        codes = column.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, labels, mask=codes < 0, ordered=column.cat.ordered)
    if column.dtype.name.startswith(("object", "interval", "period", "Sparse", "complex")):
        return None
    with suppress(pa.ArrowException, TypeError):
        return pa.array(column, from_pandas=True)
    return None


def read_frame_column(column: Any, rule: Rule) -> pa.ChunkedArray:
    """`read_column` for one of `frame_columns`, or for a NumPy array."""
    assert rule.type
    if (values := arrow_of(column)) is None:
        cells = cells_of(column, rule)
        if not _is_text(cells):
            return pa.chunked_array([pa.array(read_cells(cells, rule), ARROW_TYPES[rule.type])])
        values = pa.array(cells, pa.string())
    elif rule.words and values.null_count:
        cells_of(column, rule)
    pieces = []
    for start in range(0, len(values), _SLICE_ROWS):
        try:
            pieces.append(read_column(simplified(values.slice(start, _SLICE_ROWS)), rule))
        except CellError as error:
            error.row += start
            raise
    return pa.chunked_array(pieces, ARROW_TYPES[rule.type])


def _is_text(cells: Sequence[Any]) -> bool:
    return all(cell is None or (type(cell) is str and cell.isascii()) for cell in cells)


def cells_of(column: Any, rule: Rule) -> list[Any]:
    """A frame's column as Python's objects. Raises CellError if pandas may have turned a category into NaN."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        cells = simplified(column).to_pylist()
        return [None if cell != cell else cell for cell in cells] if rule.words else list(cells)
    cells = column.tolist()
    if rule.words and (gaps := [row for row, cell in enumerate(cells) if type(cell) is float and cell != cell]):
        # A column that still holds the word was read with care, so its NaNs are missing values.
        if not any(type(cell) is str and cell in rule.words for cell in cells):
            raise CellError(gaps[0], cells[gaps[0]], lost_word_advice(rule))
        for row in gaps:
            cells[row] = None
    return list(cells)


class InMemory(RawTable):
    """A pandas, Polars or Arrow frame."""

    def __init__(self, frame: Any) -> None:
        if not (named := frame_columns(frame)):
            raise DataError("the frame has no columns.")
        super().__init__([name for name, _ in named], {"format": "frame"})
        # Arrow's arrays, or lists of Python's objects.
        self._columns = [column.tolist() if (held := arrow_of(column)) is None else held for _, column in named]
        self.note_orders(pa.nulls(0) if isinstance(column, list) else column for column in self._columns)

    def batches(self) -> Iterator[RawBatch]:
        for start in range(0, max(len(self._columns[0]), 1), BATCH_ROWS):
            slices = [column[start : start + BATCH_ROWS] for column in self._columns]
            columns = [_of_objects(cells) if isinstance(cells, list) else simplified(cells) for cells in slices]
            yield RawBatch(columns, start + 1 + np.arange(len(columns[0])))


def _of_objects(cells: list[Any]) -> pa.Array:
    """In a pandas column of objects, NaN stands for a missing value of any type."""
    return column_of([None if type(cell) is float and cell != cell else cell for cell in cells])
