"""A source's rows before their types are decided: the form that every format is read into."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore import limits
from featurestore.errors import DataError
from featurestore.expr.arrow import whole
from featurestore.sources.numbers import bytes_of

CELLS_IN_BATCH = 500_000  # as Python objects
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


@dataclass(frozen=True)
class Batch:
    """Consecutive rows, and the line or row of the source that each came from."""

    columns: list[pa.Array]
    numbers: np.ndarray
    # By name, the columns of text that a survey parsed to prove them plain floats.
    floats: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)

    def trimmed(self) -> "Batch":
        return Batch(list(map(trimmed, self.columns)), self.numbers)


class RawTable(ABC):
    """Rows that can be read more than once."""

    unit = "row"
    # Whether strings may spell numbers, dates and flags, and have no meaning in their surrounding spaces.
    is_text = False

    def __init__(self, names: Sequence[str], layout: dict[str, Any]) -> None:
        check_width(len(names))
        self.names = _distinct(names)
        self.unnamed = [name for name, given in zip(self.names, names, strict=True) if not given]
        self.layout = layout
        self.empty_rows = 0

    @abstractmethod
    def batches(self) -> Iterator[Batch]: ...

    def without_empty_rows(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Skip and count wholly empty rows. Between the values of a single column, they are NULLs."""
        self.empty_rows = 0
        waiting = np.empty(0, np.int64)
        for batch in batches:
            if all(column.null_count for column in batch.columns):
                filled = np.array(reduce(pc.or_, (column.is_valid() for column in batch.columns)))
            else:
                filled = np.ones(len(batch), bool)
            if len(self.names) == 1 and filled.any():
                if len(waiting):
                    yield Batch([pa.nulls(len(waiting))], waiting)
                    self.empty_rows, waiting = 0, waiting[:0]
                filled[: np.flatnonzero(filled)[-1]] = True
            if not filled.all():
                self.empty_rows += int((~filled).sum())
                if len(self.names) == 1:
                    waiting = np.append(waiting, batch.numbers[~filled])
                batch = Batch([column.filter(filled) for column in batch.columns], batch.numbers[filled])
            if len(batch):
                yield batch


def check_width(columns: int) -> None:
    if columns > limits.SOURCE_COLUMNS:
        raise DataError(f"it has {columns:,} columns, and the limit is {limits.SOURCE_COLUMNS:,}.")


def without_total(batches: Iterator[Batch], total_row: bool | None) -> Iterator[Batch]:
    """A spreadsheet's last row may add up the others, and would then be a wild outlier in every column."""
    if (last := next(batches, None)) is None:
        return
    for batch in batches:
        yield last
        last = batch
    label, *others = (str(column[-1]) for column in last.columns if column[-1].is_valid)
    if total_row is not False and others and re.fullmatch(r"(?i)(grand )?totals?:?|sum", label):
        if not total_row:
            raise DataError(
                f"row {last.numbers[-1]}, the last, starts with {label!r}. "
                "Set `total_row` to true if it is a sum to skip, or to false if it is data."
            )
        last = Batch([column[:-1] for column in last.columns], last.numbers[:-1])
    yield last


def _distinct(names: Sequence[str]) -> list[str]:
    """A name for every column. No column keeps a repeated name, so that using it is refused and never a guess."""
    counts, taken = Counter(names), set(names)
    distinct = []
    for position, name in enumerate(names, 1):
        if not name or counts[name] > 1:
            number = 1 if name else position
            while (numbered := f"{name or 'column'}_{number}") in taken:
                number += 1
            taken.add(name := numbered)
        distinct.append(name)
    return distinct


def numbered(batches: Iterable[Collection[pa.Array]]) -> Iterator[Batch]:
    first = 1
    for columns in batches:
        rows = len(next(iter(columns), ()))
        yield Batch([plain(column) for column in columns], np.arange(first, first + rows))
        first += rows


def plain(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, in the simplest Arrow type that holds its values."""
    type = values.type
    if pa.types.is_dictionary(type):
        if type.value_type == pa.string_view():
            values = values.cast(pa.dictionary(type.index_type, pa.string()))
        return plain(values.cast(values.type.value_type))
    if type in (pa.large_string(), pa.string_view()) or pa.types.is_time(type):
        values = values.cast(pa.string())
    elif pa.types.is_decimal(type) and type.scale > 0:
        values = values.cast(pa.string()).cast(pa.float64())  # Arrow's direct cast does not round correctly
    elif pa.types.is_duration(type):
        values = pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), float(_PER_SECOND[type.unit]))
    elif type == pa.uuid():
        values = pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    return whole(values)


def trimmed(values: pa.Array) -> pa.Array:
    """Text without its surrounding spaces, and NULL where nothing is left."""
    if values.type != pa.string():
        return values
    data, offsets = bytes_of(values)
    # As signed numbers, the bytes of every space that Unicode knows are no greater than ASCII's.
    edges = (data.view(np.int8).take(edge, mode="clip") for edge in (offsets[:-1], offsets[1:] - 1))
    if len(data) and any(edge.min(initial=127) <= ord(" ") for edge in edges):
        values = pc.utf8_trim_whitespace(values)
    empty = pc.equal(pc.binary_length(values), 0)
    return pc.if_else(empty, None, values) if empty.true_count else values


def column_of(cells: Sequence[object]) -> pa.Array:
    """Python objects as an array of their own type, or as text if they have several."""
    types = set(map(type, cells)) - {type(None)}
    if dict in types:
        return pa.array([cell if cell is None else {} for cell in cells], pa.struct([]))
    # Given other mixtures, Arrow would cut times down to dates, or take a number for a time.
    numbers = bool not in types and all(issubclass(type, Number) for type in types)
    if len(types) <= 1 or numbers or all(issubclass(type, datetime) for type in types):
        with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
            return plain(pa.array(cells, from_pandas=True))
    if list in types and len(types) == 1:
        return pa.array([list(map(_text, cell)) if isinstance(cell, list) else None for cell in cells])
    return pa.array([_text(cell) for cell in cells], pa.string())


def _text(cell: object) -> str | None:
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", str(cell)):
        return f"{cell}0"  # so that its point is never taken to part thousands
    return str(cell).encode(errors="backslashreplace").decode()


def batches_of_rows(rows: Iterable[tuple[int, Sequence[object]]], width: int) -> Iterator[Batch]:
    """Numbered rows of cells from a file, as trimmed columns."""
    rows = iter(rows)
    while chunk := list(islice(rows, CELLS_IN_BATCH // width)):
        numbers, cells = zip(*chunk, strict=True)
        yield Batch([trimmed(column_of(column)) for column in zip(*cells, strict=True)], np.array(numbers))
