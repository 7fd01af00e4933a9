"""CSV and its relatives. Arrow reads ordinary lines fast, and Python's reader takes over where they stop."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from featurestore.compute.streams import map_ahead
from featurestore.errors import DataError, counted
from featurestore.ingest.headers import HEAD_ROWS, Head, filled, find_header, is_value, names_in
from featurestore.ingest.numbers import bytes_of
from featurestore.ingest.options import ReadOptions
from featurestore.ingest.tables import Batch, RawTable, batches_of_rows, plain, trimmed, without_total

_SEPARATORS = "\t;|,"  # on a tie, commas are the likeliest to be part of the values
_BLOCK_BYTES = 2**23


class Delimited(RawTable):
    """The file at `path` is in UTF-8."""

    unit = "line"
    is_text = True

    def __init__(self, path: Path, options: ReadOptions, threads: int) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2**26))
        self._path = path
        self._threads = threads
        self._total_row = options.total_row
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, HEAD_ROWS + (options.header_row or 0)))
        if "\0" in "".join(lines[:1]):  # UTF-16 and binary files can pass for UTF-8
            raise UnicodeError
        self._separator = options.separator or _separator(lines, options.header_row)
        head = _head(lines, self._separator)
        position = find_header(head, options.header_row)
        number, cells = head[position]
        layout = {"format": "csv", "separator": self._separator, "header_row": number}
        super().__init__(names_in(head, position, options.header_row), layout)
        self._first_line = number + 1 + len(re.findall(r"\r\n?|\n", "".join(cells)))
        # Some programs end every row with a separator. In just one row, it more likely means that cells have shifted.
        self._spare_cell = all(len(row) == len(cells) + 1 for _, row in head[position + 1 :] if filled(row))

    def batches(self) -> Iterator[Batch]:
        return without_total(self.without_empty_rows(self._batches()), self._total_row)

    def _batches(self) -> Iterator[Batch]:
        line = self._first_line
        for columns in map_ahead(self._parse, enumerate(self._blocks()), self._threads):
            if columns is None:
                yield from batches_of_rows(self._rows_from(line), len(self.names))
                return
            yield Batch(columns, np.arange(line, line := line + len(columns[0])))

    def _blocks(self) -> Iterator[bytes | None]:
        """Runs of whole lines. None stands for one whose last line has no end in sight."""
        with self._path.open("rb") as file:
            while file.peek(1):
                start = file.tell()
                file.seek(start + _BLOCK_BYTES)
                rest = len(file.readline(_BLOCK_BYTES))
                if rest == _BLOCK_BYTES:
                    yield None
                    return
                file.seek(start)
                yield file.read(_BLOCK_BYTES + rest)

    def _parse(self, numbered: tuple[int, bytes | None]) -> list[pa.Array] | None:
        """The columns of a block, or None unless each of its lines is one ordinary row."""
        number, block = numbered
        if block is None:
            return None
        skipped = 0 if number else self._first_line - 1
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, skip_rows=skipped, column_names=self.names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self.names, pa.string()), null_values=[""], strings_can_be_null=True
                ),
            )
        except pa.ArrowInvalid:
            return None
        columns = list(map(plain, table.columns))
        if b'"' in block and not _quotes_are_ordinary(block, skipped + len(table), columns):
            return None
        return list(map(trimmed, columns))

    def _rows_from(self, first: int) -> Iterator[tuple[int, list[str]]]:
        width, line = len(self.names), first
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                islice(file, first - 1, None), delimiter=self._separator, skipinitialspace=True, strict=True
            )
            try:
                for cells in reader:
                    if len(cells) != width and not filled(cells):
                        cells = [""] * width
                    elif self._spare_cell and len(cells) == width + 1 and not cells[-1]:
                        cells.pop()
                    elif len(cells) != width:
                        raise DataError(
                            f"line {line} has {counted(len(cells), 'cell')}, but the header has {width}. Correct it, "
                            f"quote values that hold {self._separator!r}, or set `separator` or `header_row`."
                        )
                    yield line, cells
                    line = first + reader.line_num
            except csv.Error:
                raise DataError(
                    f'line {line} has a quote that does not close at the end of a cell. Inside quotes, write " as "".'
                ) from None


def _quotes_are_ordinary(block: bytes, rows: int, columns: list[pa.StringArray]) -> bool:
    """Arrow lets a stray quote swallow lines, and keeps a quote that follows a space as part of the value."""
    if rows != np.count_nonzero(np.frombuffer(block, np.uint8)[:-1] == ord("\n")) + 1:
        return False
    if any(column[-1].is_valid and column[-1].as_py().endswith("\n") for column in columns if len(column)):
        return False  # the block ends inside quotes
    quoting = (column for column in columns if ord('"') in bytes_of(column)[0])
    return not any(pc.starts_with(trimmed(column), '"').true_count for column in quoting)


def _head(lines: list[str], separator: str) -> Head:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    head, line = [], 1
    for cells in reader:
        head.append((line, [] if line == 1 and _declared(lines) else cells))
        line = reader.line_num + 1
    return head


def _declared(lines: list[str]) -> str | None:
    """The separator in a first line such as `sep=;`, which Excel understands."""
    match = re.fullmatch(r'"?sep=([\t -~])"?[\r\n]+', lines[0]) if lines else None
    return match[1] if match else None


def _separator(lines: list[str], header_row: int | None) -> str:
    """The separator that splits the header, and splits most lines as it does the header."""

    def agreeing_lines(separator: str) -> int:
        head = _head(lines, separator)
        try:
            position = find_header(head, header_row)
        except DataError:
            return 0
        body = [cells for _, cells in head[position:] if filled(cells)]
        width = len(body[0])
        # One column of values such as `red|big` would pass for a title above two columns of text.
        under_one_cell = position == 1 and len(head[0][1]) == 1 and not header_row
        if width == 1 or (under_one_cell and not any(is_value(cell) for cells in body for cell in cells)):
            return 0
        return sum(len(cells) == width for cells in body)

    scores = {separator: agreeing_lines(separator) for separator in _SEPARATORS}
    return _declared(lines) or (max(scores, key=scores.__getitem__) if any(scores.values()) else ",")
