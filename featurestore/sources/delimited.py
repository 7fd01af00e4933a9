"""CSV and its relatives. Arrow reads ordinary rows fast, and Python's reader takes over where they stop."""

import codecs
import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import whole
from featurestore.sources.columns import bytes_of, shown, trimmed
from featurestore.sources.headers import HEAD_ROWS, Head, HeadedTable, filled, find_header, is_value
from featurestore.sources.tables import RawBatch
from featurestore.threads import ThreadBudget

_SEPARATORS = "\t;|,"  # on a tie, commas are the likeliest to be part of the values
_BLOCK_BYTES = 2**22
_SLICE_BYTES = 2**18  # fits in a cache
_MANY_COLUMNS = 64
_QUOTE, _LF, _CR = b'"\n\r'


class Delimited(HeadedTable):
    """The file at `path` is in UTF-8."""

    unit = "line"

    def __init__(self, path: Path, options: ReadOptions, budget: ThreadBudget) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2**26))
        self._path, self._budget = path, budget
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, HEAD_ROWS + (options.header_row or 0)))
        if "\0" in "".join(lines[:1]):  # UTF-16 and binary files can pass for UTF-8
            raise UnicodeError
        skipped = self._lines_to_skip(options)
        lines = ["\n" if number in skipped else line for number, line in enumerate(lines, 1)]
        self._separator = options.separator or _separator(lines, options)
        head = _head(lines, self._separator, options)
        super().__init__(head, options, {"format": "csv", "separator": self._separator})
        self.skipped = {number: line.split(self._separator) for number, line in skipped.items()}

        body = [(number, cells) for number, cells in head if number > self.header_row]
        header = next((cells for number, cells in head if number == self.header_row), [])
        self._first_line = self.header_row + 1 + len(re.findall(r"\r\n?|\n", "".join(header)))
        self._first_line += not self.header_row and bool(_declared(lines))
        with path.open(encoding="utf-8", newline="") as file:
            self._first_byte = len("".join(islice(file, self._first_line - 1)).encode())
        rows = [cells for _, cells in body if filled(cells)]
        # Some programs end every row with a separator. In just one row, it more likely means that cells have shifted.
        self._spare_cell = all(len(cells) == len(self.names) + 1 for cells in rows)
        # Others leave off last columns that hold nothing. A row that lacks a column in use may have been cut short.
        in_use = max((place for cells in rows for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
        may_be_text = in_use < 2 <= len(self.names) - len(self.unnamed)  # whose separator is another
        is_evident = options.separator or sum(each in lines[0] for each in _SEPARATORS) == 1
        self.is_regular &= bool(is_evident) and self._first_line == 2
        self._fewest_cells = 1 if options.short_rows else len(self.names) if may_be_text else in_use

    def _lines_to_skip(self, options: ReadOptions) -> dict[int, str]:
        """The lines of `skip_rows` and `skip_footer`, by number."""
        listed, found = set(options.skip_rows), {}
        footer: deque[tuple[int, str]] = deque(maxlen=options.skip_footer or 0)
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            for number, line in enumerate(file if footer.maxlen else islice(file, max(listed, default=0)), 1):
                if number in listed:
                    found[number] = line
                elif line.strip(f' "\r\n{options.separator or _SEPARATORS}'):
                    footer.append((number, line))
        return found | dict(footer)

    def batches(self) -> Iterator[RawBatch]:
        return self.data_in(self._batches())

    def _batches(self) -> Iterator[RawBatch]:
        line, is_small = self._first_line, self._path.stat().st_size <= _BLOCK_BYTES
        is_usual = self._options.quote != "'" and not self._options.escape and max(self.skipped, default=0) < line
        blocks = self._blocks() if is_usual else [None]
        for parsed in self._budget.map_ahead(self._parse, blocks, 0 if is_small else None):
            if parsed is None:
                self.is_regular = False
                yield from self.batches_of(self._rows_from(line))
                return
            columns, heights = parsed
            ends = line + heights.cumsum()
            batch = RawBatch(columns, ends - heights)
            if not self._options.quote and (tall := heights > 1).any():
                for place, column in enumerate(columns):
                    if (suspect := pc.and_(pc.match_substring(column, self._separator), tall)).true_count:
                        numbers = batch.numbers[np.array(suspect.fill_null(False))].tolist()
                        for number, cell in zip(numbers, column.filter(suspect).to_pylist(), strict=True):
                            self._refuse_swallowed_rows(number, place, cell)
            yield batch
            line = int(ends[-1])

    def _refuse_swallowed_rows(self, line: int, place: int, cell: str) -> None:
        """Two stray quotes make one cell of the rows between them. Each of its lines then has a whole row's cells."""
        first, *others = (part.count(self._separator) for part in cell.splitlines() or [""])
        in_a_row = len(self.names) - 1
        # Prose holds commas and semicolons, so they need a whole row between the quotes as evidence.
        is_tall = len(others) > (self._separator in ",;")
        if in_a_row and is_tall and [first + place, *others] == [*[in_a_row] * len(others), place]:
            raise DataError(
                f"line {line} opens a quote that takes in what look like more rows: {shown(cell)}. "
                f"Set `quote: none` if quotes are part of the text, or `quote: '\"'` if this is one cell."
            )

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
        has_quotes = self._options.quote != "none"
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=self.names),
                pyarrow.csv.ParseOptions(
                    delimiter=self._separator, quote_char=has_quotes and '"', ignore_empty_lines=False
                ),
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
        if has_quotes and _QUOTE in block:
            heights += sum(map(_line_breaks, prose.values()))
            is_tall = heights.max() > 1
            # A misplaced quote swallows lines, or the end of the file, or leaves other quotes in a value.
            in_doubt = is_tall or block[-1] != _LF or any(_QUOTE in bytes_of(one)[0] for one in prose.values())
            in_doubt = in_doubt or self._separator in "\t|"  # whose writers often give quotes no meaning
            if in_doubt and not _is_well_quoted(block, self._separator, padding="" if is_tall else r"[ \t]*"):
                return None
        return [trimmed(column) if n in prose else column for n, column in enumerate(columns)], heights

    def _rows_from(self, first: int) -> Iterator[tuple[int, list[str]]]:
        line, skipped = first, self.skipped
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            lines = ("\n" if n in skipped else text for n, text in enumerate(islice(file, first - 1, None), first))
            reader = _reader(lines, self._separator, self._options, strict=True)
            try:
                for cells in reader:
                    following = first + reader.line_num
                    if following > line + 1 and not self._options.quote:
                        for place, cell in enumerate(cells):
                            self._refuse_swallowed_rows(line, place, cell)
                    if line not in skipped:
                        yield line, cells if len(cells) == len(self.names) else self._as_wide_as_header(line, cells)
                    line = following
            except csv.Error:
                raise DataError(
                    f'line {line} has a quote that does not close at the end of a cell. Inside quotes, write " as "", '
                    "or set `escape` if it has a backslash. If quotes are part of the text, set `quote: none`."
                ) from None

    def _as_wide_as_header(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.names)
        if not filled(cells):
            return [""] * width
        if self._fewest_cells <= len(cells) < width:
            return cells + [""] * (width - len(cells))
        if self._spare_cell and len(cells) == width + 1 and not cells[-1]:
            return cells[:-1]
        if len(cells) < width:
            way = "set `short_rows: true` if its last cells are empty, or `skip_rows` or `skip_footer` if it is no data"
        else:
            way = f"quote values that hold {self._separator!r}, or set `separator`, `header_row`, `quote` or `escape`"
        raise DataError(
            f"line {line} has {counted(len(cells), 'cell')}, but the header has {width}: "
            f"{shown(self._separator.join(cells))}. Correct it, {way}."
        )


def _reader(lines: Iterable[str], separator: str, options: ReadOptions, *, strict: bool = False) -> Any:
    quote = None if options.quote == "none" else options.quote or '"'
    if options.escape:
        # Python drops every backslash, but one that escapes nothing, as in MySQL's \N, is text.
        escapable = f"\\{quote or ''}{separator}\r\n"
        lines = (re.sub(r"(?s)\\(.)", lambda m: m[0] if m[1] in escapable else f"\\{m[0]}", line) for line in lines)
    return csv.reader(
        lines,
        delimiter=separator,
        quotechar=quote,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        escapechar=options.escape,
        skipinitialspace=True,
        strict=strict,
    )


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


def _head(lines: list[str], separator: str, options: ReadOptions) -> Head:
    reader = _reader(lines, separator, options)
    head, line = [], 1
    for cells in reader:
        head.append((line, [] if line == 1 and _declared(lines) else cells))
        line = reader.line_num + 1
    return head


def _declared(lines: list[str]) -> str | None:
    """The separator in a first line such as `sep=;`, which Excel understands."""
    match = re.fullmatch(r'"?sep=([\t -~])"?[\r\n]+', lines[0]) if lines else None
    return match[1] if match else None


def _separator(lines: list[str], options: ReadOptions) -> str:
    """The separator that splits the header, and splits most lines as it does the header."""

    def agreeing_lines(separator: str) -> int:
        head = _head(lines, separator, options)
        try:
            position = find_header(head, options.header_row)
        except DataError:
            return 0
        body = [cells for _, cells in head[position:] if filled(cells)]
        width = len(body[0])
        # One column of values such as `red|big` would pass for a title above two columns of text.
        under_one_cell = position == 1 and len(head[0][1]) == 1 and options.header_row is None
        if width == 1 or (under_one_cell and not any(is_value(cell) for cells in body for cell in cells)):
            return 0
        return sum(len(cells) == width for cells in body)

    text = "".join(lines)
    scores = {separator: agreeing_lines(separator) for separator in _SEPARATORS if separator in text}
    return _declared(lines) or (max(scores, key=scores.__getitem__) if any(scores.values()) else ",")
