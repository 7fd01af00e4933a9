"""Many small files, read as one table.

A pack must give just what its files would give one by one. If that is not certain it is refused, and the caller
reads the files in smaller packs, or alone.
"""

import gzip
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import pyarrow as pa

from featurestore.definitions.reading import ReadOptions
from featurestore.engine.frame import BATCH_ROWS
from featurestore.errors import DataError
from featurestore.expr.arrow import flags
from featurestore.sources.delimited import Delimited
from featurestore.sources.headers import may_be_footers, may_be_labels
from featurestore.sources.origins import SMALL_BYTES, UserFile, read_bytes
from featurestore.sources.parquet import Parquet
from featurestore.sources.tables import BATCH_BYTES, RawBatch, RawTable, numbered

_MOST_UNPACKED = 16 * SMALL_BYTES
_BARE_RETURN = re.compile(rb"\r(?!\n)")


def _require(condition: object) -> None:
    if not condition:
        raise DataError("its files cannot be read as one.")


class Pack(RawTable):
    """The rows of `files`, whose lines or rows are numbered straight through. `starts` has each file's first."""

    def __init__(self, model: RawTable, files: Sequence[UserFile]) -> None:
        _require(all([*file.partition] == [*files[0].partition] for file in files))
        super().__init__(model.names, model.layout)
        self.unit, self.is_text, self.has_numbers = model.unit, model.is_text, model.has_numbers
        self.nested = model.nested
        self._files, self._header_lines = files, 0

    def place(self, number: int) -> str:
        file = int(self.files_of(np.array([number]))[0])
        return f"{self._files[file].name}, {self.unit} {number - self.starts[file] + 1 + self._header_lines}"


class ParquetPack(Pack):
    """Plain Parquet files that have one schema."""

    def __init__(self, files: Sequence[UserFile]) -> None:
        self._model = Parquet(files[0].path)
        _require(self._model.is_plain())
        super().__init__(self._model, files)
        self.starts = [sys.maxsize] * len(files)  # each is known once its file is reached

    def batches(self) -> Iterator[RawBatch]:
        return numbered(pa.Table.from_batches(blocks, self._model.schema).columns for blocks in self._blocks())

    def _blocks(self) -> Iterator[list[pa.RecordBatch]]:
        waiting, number, rows, size = list[pa.RecordBatch](), 1, 0, 0
        for position, file in enumerate(self._files):
            self.starts[position] = number
            blocks = self._model.blocks_of_twin(read_bytes(file.path))
            _require(blocks is not None)
            for block in blocks or ():
                if rows >= BATCH_ROWS or size >= BATCH_BYTES:
                    yield waiting
                    waiting, rows, size = [], 0, 0
                waiting.append(block)
                number, rows, size = number + len(block), rows + len(block), size + block.get_total_buffer_size()
        yield waiting


def join_lines(files: Sequence[UserFile], target: Path, options: ReadOptions, *, has_header: bool) -> list[int]:
    """Write text files end to end in UTF-8, under one header. Gives the line at which each starts, and the end."""
    _require(not (options.skip_rows or options.skip_footer))
    starts, header = [1 + has_header], None
    with target.open("wb") as joined:
        for file in files:
            text = _text_of(file, options.encoding)
            if header is None:
                joined.write(header := text[: text.find(b"\n") + 1] if has_header else b"")
            _require(text.startswith(header or b"{") and not (b"\r" in text and _BARE_RETURN.search(text)))
            text += b"" if text.endswith(b"\n") else b"\n"
            joined.write(memoryview(text)[len(header) :])
            starts.append(starts[-1] + text.count(b"\n") - has_header)
    return starts


def _text_of(file: UserFile, encoding: str) -> bytes:
    if file.name.lower().endswith(".gz"):
        with gzip.open(file.path) as packed:
            _require(len(text := packed.read(_MOST_UNPACKED)) < _MOST_UNPACKED)
    else:
        text = read_bytes(file.path)
    return text if encoding == "utf-8" else text.decode(encoding).encode()


class TextPack(Pack):
    """CSV or JSON Lines that `join_lines` has made one `table` of.

    A reader looks hardest at a file's first and last rows, and at its columns. Each file in which those may be
    unusual is also read alone, with `open_alone`.
    """

    def __init__(
        self,
        table: RawTable,
        starts: list[int],
        files: Sequence[UserFile],
        open_alone: Callable[[UserFile], AbstractContextManager[RawTable]],
    ) -> None:
        _require(table.is_regular)
        super().__init__(table, files)
        self._table, self._open_alone = table, open_alone
        self.starts, self._lines, self._header_lines = starts[:-1], np.diff(starts), starts[0] - 1

    def batches(self) -> Iterator[RawBatch]:
        table, count, is_csv = self._table, len(self._files), isinstance(self._table, Delimited)
        rows, begun, unusual = np.zeros(count, np.int64), self._lines == 0, np.zeros(count, bool)
        for batch in table.batches():
            owners = self.files_of(batch.numbers)
            rows += self.rows_by_file(batch)
            firsts = np.flatnonzero(np.diff(owners, prepend=-1))
            # A row that runs on from the file before, as after a stray quote, would take in this one's first line.
            begun[owners[firsts]] |= batch.numbers[firsts] == np.take(self.starts, owners[firsts])
            unusual[owners[firsts]] |= _odd_ends(batch, firsts) if is_csv else _lacks_keys(table, batch, firsts)
            yield batch
        _require(table.is_regular and begun.all())
        self.empty_rows = table.empty_rows
        for file in np.flatnonzero(unusual).tolist():
            with self._open_alone(self._files[file]) as alone:
                _require(sum(map(len, alone.batches())) == rows[file] and alone.layout == self.layout)
                _require({*alone.names} - {*alone.nested} == {*self.names} - {*self.nested})


def _odd_ends(batch: RawBatch, firsts: np.ndarray) -> np.ndarray:
    """For each run of rows that starts at one of `firsts`, whether its first or last row may not be data."""
    return np.asarray(may_be_labels(batch, firsts) | may_be_footers(batch, np.append(firsts[1:], len(batch)) - 1))


def _lacks_keys(table: RawTable, batch: RawBatch, firsts: np.ndarray) -> np.ndarray:
    """For each run of rows that starts at one of `firsts`, whether some column has no value in it."""
    columns = (column for name, column in zip(table.names, batch.columns, strict=True) if name not in table.nested)
    has_values = [np.logical_or.reduceat(flags(column.is_valid()), firsts) for column in columns]
    return np.asarray(~np.all(has_values, axis=0))
