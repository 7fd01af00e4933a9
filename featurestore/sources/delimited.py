"""CSV and its relatives. Arrow reads ordinary rows fast, and Python's reader takes over where they stop."""

import codecs
import csv
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from featurestore.definitions.reading import ReadOptions
from featurestore.engine.streams import map_ahead
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import whole
from featurestore.sources.headers import HEAD_ROWS, Head, filled, find_header, is_value, names_in
from featurestore.sources.numbers import bytes_of
from featurestore.sources.tables import Batch, RawTable, batches_of_rows, trimmed, without_total

_SEPARATORS = "\t;|,"  # on a tie, commas are the likeliest to be part of the values
_BLOCK_BYTES = 2**22
_SLICE_BYTES = 2**18  # fits in a cache
_MANY_COLUMNS = 64
_QUOTE, _LF, _CR = b'"\n\r'


class Delimited(RawTable):
    """The file at `path` is in UTF-8."""

    unit = "line"
    is_text = True

    def __init__(self, path: Path, options: ReadOptions, threads: int) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2**26))
        self._path = path
        self._threads = threads if path.stat().st_size > _BLOCK_BYTES else 1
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
        with path.open(encoding="utf-8", newline="") as file:
            self._first_byte = len("".join(islice(file, self._first_line - 1)).encode())
        # Some programs end every row with a separator. In just one row, it more likely means that cells have shifted.
        self._spare_cell = all(len(row) == len(cells) + 1 for _, row in head[position + 1 :] if filled(row))

    def batches(self) -> Iterator[Batch]:
        return without_total(self.without_empty_rows(self._batches()), self._total_row)

    def _batches(self) -> Iterator[Batch]:
        line = self._first_line
        for parsed in map_ahead(self._parse, self._blocks(), self._threads):
            if parsed is None:
                yield from batches_of_rows(self._rows_from(line), len(self.names))
                return
            columns, heights = parsed
            ends = line + heights.cumsum()
            yield Batch(columns, ends - heights)
            line = int(ends[-1])

    def _blocks(self) -> Iterator[bytes | None]:
        """Runs of whole lines, which most likely end where a row does. None stands for a line with no end in sight."""
        size = _BLOCK_BYTES * (2 if len(self.names) > _MANY_COLUMNS else 1)
        with self._path.open("rb") as file:
            file.seek(self._first_byte)
            while file.peek(1):
                start = file.tell()
                file.seek(start + size)
                rest = len(file.readline(_BLOCK_BYTES))
                if rest == _BLOCK_BYTES:
                    yield None
                    return
                file.seek(start)
                block = file.read(size + rest)
                if _count_quotes(block) % 2:
                    block += _until_quote_closes(file)
                yield block

    def _parse(self, block: bytes | None) -> tuple[list[pa.Array], np.ndarray] | None:
        """The columns of a block and how many lines each row takes, or None unless every row is ordinary."""
        if block is None or block.startswith(codecs.BOM_UTF8):  # Arrow would drop it
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=self.names),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self.names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
            columns = list(map(whole, table.columns))
            prose = {position: column for position, column in enumerate(columns) if _is_prose(column)}
            for column in prose.values():
                column.validate(full=True)  # as UTF-8
        except pa.ArrowInvalid:
            return None
        heights = np.ones(len(table), np.int64)
        if _QUOTE in block:
            heights += sum(map(_line_breaks, prose.values()))
            is_tall = heights.max() > 1
            # A misplaced quote swallows lines, or the end of the file, or leaves other quotes in a value.
            in_doubt = is_tall or block[-1] != _LF or any(_QUOTE in bytes_of(one)[0] for one in prose.values())
            if in_doubt and not _is_well_quoted(block, self._separator, padding="" if is_tall else r"[ \t]*"):
                return None
        return [trimmed(column) if n in prose else column for n, column in enumerate(columns)], heights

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


def _count_quotes(block: bytes) -> int:
    """Several times as fast as `bytes.count`."""
    data = np.frombuffer(block, np.uint8)
    return sum(int(np.count_nonzero(data[n : n + _SLICE_BYTES] == _QUOTE)) for n in range(0, len(data), _SLICE_BYTES))


def _until_quote_closes(file: BinaryIO) -> bytes:
    """The next lines, up to one with an odd number of quotes. Nothing if none is near, as the quote is then a stray."""
    start, lines = file.tell(), bytearray()
    while len(lines) < _BLOCK_BYTES and (line := file.readline(_BLOCK_BYTES)).endswith(b"\n"):
        lines += line
        if line.count(_QUOTE) % 2:
            return bytes(lines)
    file.seek(start)
    return b""


def _is_prose(column: pa.StringArray) -> bool:
    """Whether it may hold a space, a line break, a quote or a byte beyond ASCII. Others need no closer look."""
    return bool(bytes_of(column)[0].view(np.int8).min(initial=127) <= _QUOTE)


def _line_breaks(column: pa.StringArray) -> np.ndarray:
    """How many each value holds. As in Python's reader, a carriage return is one unless a line feed follows it."""
    data, offsets = bytes_of(column)
    breaks = data == _LF
    returns = np.flatnonzero(data == _CR)
    breaks[returns[(data.take(returns + 1, mode="clip") != _LF) | np.isin(returns + 1, offsets)]] = True
    return np.diff(np.flatnonzero(breaks).searchsorted(offsets))


def _is_well_quoted(block: bytes, separator: str, padding: str) -> bool:
    """Whether each quote that opens a cell comes first in it, and closes with only `padding` after it."""
    ends = rf"\x{ord(separator):02x}\r\n"
    cell = rf'(?:"(?:[^"]|"")*"{padding}| *(?:[^ "{ends}][^{ends}]*)?)'
    return bool(pc.match_substring_regex(pa.scalar(block), rf"\A{cell}(?:[{ends}]{cell})*\z").as_py())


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

    text = "".join(lines)
    scores = {separator: agreeing_lines(separator) for separator in _SEPARATORS if separator in text}
    return _declared(lines) or (max(scores, key=scores.__getitem__) if any(scores.values()) else ",")
