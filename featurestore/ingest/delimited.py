"""CSV and its relatives. Arrow reads ordinary lines fast, and Python's reader takes over where they stop."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from featurestore.errors import DataError, counted
from featurestore.ingest.headers import HEAD_ROWS, Head, filled, find_header, names_in
from featurestore.ingest.options import ReadOptions
from featurestore.ingest.tables import Batch, RawTable, batches_of_rows, trimmed

_SEPARATORS = "\t;|,"  # on a tie, commas are the likeliest to be part of the values
_BLOCK_BYTES = 2**20  # Arrow reads dozens of blocks ahead
_BATCH_BYTES = 2**24


class Delimited(RawTable):
    """The file at `path` is in UTF-8."""

    unit = "line"
    is_text = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2**26))
        self._path = path
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(islice(file, HEAD_ROWS + (options.header_row or 0)))
        if any("\0" in line for line in lines):
            raise UnicodeError
        self._separator = options.separator or _separator(lines, options.header_row)
        head = _head(lines, self._separator)
        position = find_header(head, options.header_row)
        number, cells = head[position]
        layout = {"format": "csv", "separator": self._separator, "header_row": number}
        super().__init__(names_in(number, cells, options.header_row), layout)
        self._first_line = number + 1 + len(re.findall(r"\r\n?|\n", "".join(cells)))

    def batches(self) -> Iterator[Batch]:
        return self.without_empty_rows(self._batches())

    def _batches(self) -> Iterator[Batch]:
        line = self._first_line
        with suppress(pa.ArrowInvalid):
            for columns in self._blocks():
                if not all(map(_is_ordinary, columns)):
                    break
                yield Batch(list(map(_tidied, columns)), np.arange(line, line := line + len(columns[0])))
            else:
                return
        yield from batches_of_rows(self._rows_from(line), len(self.names))

    def _blocks(self) -> Iterator[list[pa.Array]]:
        with (
            pa.OSFile(str(self._path)) as file,
            pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=_BLOCK_BYTES, skip_rows=self._first_line - 1, column_names=self.names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, newlines_in_values=True, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(self.names, pa.string()), null_values=[""], strings_can_be_null=True
                ),
            ) as reader,
        ):
            while blocks := list(islice(reader, _BATCH_BYTES // _BLOCK_BYTES)):
                yield pa.concat_batches(blocks).columns

    def _rows_from(self, first: int) -> Iterator[tuple[int, list[str]]]:
        width, line = len(self.names), first
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                islice(file, first - 1, None), delimiter=self._separator, skipinitialspace=True, strict=True
            )
            try:
                for cells in reader:
                    if len(cells) != width:
                        if filled(cells[width:] if len(cells) > width else cells):
                            raise DataError(
                                f"line {line} has {counted(len(cells), 'cell')}, but the header has {width}. Correct the "
                                f"line, put quotes around values that hold {self._separator!r}, or set `header_row`."
                            )
                        cells = (cells + [""] * width)[:width]
                    yield line, cells
                    line = first + reader.line_num
            except csv.Error:
                raise DataError(
                    f'line {line} has a quote that does not close at the end of a cell. Inside quotes, write " as "".'
                ) from None


def _bytes(column: pa.StringArray) -> np.ndarray:
    return np.frombuffer(column.buffers()[2] or b"", np.uint8)


def _is_ordinary(column: pa.StringArray) -> bool:
    """Arrow lets a stray quote swallow lines, and keeps quotes that follow a space as part of the value."""
    data = _bytes(column).tobytes()
    if b"\n" in data or b"\r" in data:
        return False
    return b'"' not in data or not pc.match_substring_regex(column, '^ +"').true_count


def _tidied(column: pa.StringArray) -> pa.StringArray:
    # As signed bytes, every space that Unicode knows starts with one that is no greater than ASCII's.
    return trimmed(column) if _bytes(column).view(np.int8).min(initial=127) <= ord(" ") else column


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
        widths = [len(cells) for _, cells in head[position:] if filled(cells)]
        return widths.count(widths[0]) if widths[0] > 1 else 0

    scores = {separator: agreeing_lines(separator) for separator in _SEPARATORS}
    return _declared(lines) or (max(scores, key=scores.__getitem__) if any(scores.values()) else ",")
