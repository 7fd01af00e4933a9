"""A source's rows before their types are decided: the form that every format is read into."""

import json
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from featurestore import limits
from featurestore.engine.streams import map_stream, write_stream
from featurestore.errors import DataError
from featurestore.expr.arrow import whole
from featurestore.sources.columns import simplified
from featurestore.sources.inference import Facts, Sighting

CELLS_IN_BATCH = 500_000  # as Python objects
BATCH_BYTES = 2**24
_ROWS_PER_SAMPLE = 100

T = TypeVar("T")


@dataclass(frozen=True)
class RawBatch:
    """Consecutive rows, and the line or row of the source that each came from."""

    columns: list[pa.Array]
    numbers: np.ndarray
    # By name, the columns of text that were parsed to prove them plain floats.
    floats: dict[str, pa.Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.numbers)


class RawTable(ABC):
    """Rows that can be read more than once."""

    unit = "row"
    # Whether strings may spell numbers, dates and flags, and have no meaning in their surrounding spaces.
    is_text = False
    # Whether the format has numbers of its own, so that digits which it holds as text may be meant as text.
    has_numbers = False
    # Whether its rows so far would be read in the same way in any file with its header, as a pack requires.
    is_regular = False

    def __init__(self, names: Sequence[str], layout: dict[str, Any]) -> None:
        check_width(len(names))
        if odd := next((name for name in names if "\0" in name), None):
            raise DataError(f"the column name {odd!r:.60} holds a NUL character. Remove it.")
        self.names = _distinct(names)
        self.unnamed = [name for name, given in zip(self.names, names, strict=True) if not given]
        self.nested: list[str] = []  # the columns that are fields of objects
        self.layout = layout
        self.empty_rows = 0
        # By column, the facts that its cells do not show.
        self.facts: dict[str, Facts] = {}
        # The rows that `skip_rows` and `skip_footer` leave out, by number.
        self.skipped: dict[int, Sequence[str]] = {}
        self.starts = [0]  # the number of each file's first line or row, if it has several

    @abstractmethod
    def batches(self) -> Iterator[RawBatch]: ...

    def place(self, number: int) -> str:
        """Where a row is, in a message's words."""
        return f"{self.unit} {number}"

    def files_of(self, numbers: np.ndarray) -> np.ndarray:
        """For each of some rows, which of the table's files holds it."""
        return np.searchsorted(self.starts, numbers, "right") - 1

    def rows_by_file(self, batch: RawBatch) -> np.ndarray:
        """How many of a batch's rows each of the table's files holds."""
        return np.diff(batch.numbers.searchsorted(self.starts), append=len(batch))

    def note_orders(self, columns: Iterable[pa.Array | pa.ChunkedArray]) -> None:
        """Add to the facts the order of each column that is an ordered category."""
        for name, column in zip(self.names, columns, strict=False):
            if pa.types.is_dictionary(column.type) and column.type.ordered:
                for chunk in getattr(column, "chunks", [column]):
                    listing = json.dumps(simplified(chunk.dictionary).to_pylist(), default=str)
                    self.facts.setdefault(name, {})[f"categories:{listing}"] = Sighting(1)


def check_width(columns: int) -> None:
    if columns > limits.SOURCE_COLUMNS:
        raise DataError(f"it has {columns:,} columns, and the limit is {limits.SOURCE_COLUMNS:,}.")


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


def in_runs(rows: Iterable[T], most: int, size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of at most `most` rows, and fewer if they are long. Only a sample of them is measured."""
    rows, run, size = iter(rows), list[T](), 0
    while more := list(islice(rows, min(_ROWS_PER_SAMPLE, most - len(run)))):
        run += more
        size += size_of(more[0]) * len(more)
        if len(run) == most or size >= BATCH_BYTES // 2:
            yield run
            run, size = [], 0
    if run:
        yield run


def text_size(cells: Iterable[object]) -> int:
    return sum(len(cell) for cell in cells if isinstance(cell, str | bytes))


def numbered(batches: Iterable[Collection[pa.Array]]) -> Iterator[RawBatch]:
    """Batches of typed columns, with their rows counted from 1."""
    first = 1
    for columns in batches:
        rows = len(next(iter(columns), ()))
        yield RawBatch([simplified(column) for column in columns], np.arange(first, first + rows))
        first += rows


class SpilledBatches:
    """Batches that wait on disk until a source has been read to its end. The caller removes the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: list[Path] = []

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[RawBatch]:
        for path in self._paths:
            numbers, *columns = map(whole, map_stream(path).columns)
            yield RawBatch(columns, numbers.to_numpy())

    def append(self, batch: RawBatch) -> None:
        self._paths.append(self._folder / f"{uuid.uuid4().hex}.arrow")
        write_stream(self._paths[-1], [pa.table([batch.numbers, *batch.columns], [""] * (1 + len(batch.columns)))])
