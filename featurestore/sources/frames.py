"""pandas, Polars and Arrow frames."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from featurestore.engine.frame import BATCH_ROWS
from featurestore.errors import DataError
from featurestore.sources.tables import Batch, RawTable, column_of, numbered


class InMemory(RawTable):
    """With `needed`, a pandas frame's other columns are left unconverted, and read as NULL."""

    def __init__(self, frame: Any, needed: Callable[[str], bool] = lambda name: True) -> None:
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(frame, pandas.DataFrame):
            levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
            series = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
            names = [str(name) for name, _ in series]
            self._columns = [_of_pandas(one) if needed(str(name)) else pa.nulls(len(one)) for name, one in series]
        else:
            table = _to_arrow(frame)
            names, self._columns = table.column_names, table.columns
        if not names:
            raise DataError("the frame has no columns.")
        super().__init__(names, {"format": "frame"})

    def batches(self) -> Iterator[Batch]:
        starts = range(0, max(len(self._columns[0]), 1), BATCH_ROWS)
        return numbered([column.slice(start, BATCH_ROWS) for column in self._columns] for start in starts)


def _of_pandas(series: Any) -> pa.Array:
    if series.dtype != object:
        with suppress(pa.ArrowException, TypeError):
            return pa.array(series, from_pandas=True)
    cells = series.to_numpy(object, copy=True)
    cells[series.isna()] = None
    return column_of(cells.tolist())


def _to_arrow(frame: Any) -> pa.Table:
    try:
        return frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError):
        raise DataError(
            f"a {type(frame).__name__} cannot be read as rows. Pass a pandas, Polars or Arrow frame."
        ) from None
