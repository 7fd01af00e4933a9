"""Tables that people lay out, in text files and on sheets: finding the header beneath a title, and the data's end."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError
from featurestore.sources.columns import column_of, parts_of, shown, texts_in, trimmed
from featurestore.sources.facts import facts_of
from featurestore.sources.tables import CELLS_IN_BATCH, RawBatch, RawTable, in_runs, text_size
from featurestore.sources.values import MARKERS

HEAD_ROWS = 100
Head = Sequence[tuple[int, Sequence[str]]]  # the first rows of a file, each after its number
_NUMBERS = {"int", "float", "long", "padded"}
_FOOTER_ROWS = 50
_REMARK = re.compile(r"\S\s+\S+\s+\S|:(\s|$)|^[*#©(\[]")
_TOTAL = re.compile(r"(?i)((grand|sub) ?)?totals?:?|sum")


class HeadedTable(RawTable):
    """A table whose header is one of the rows of its `head`, unless `header_row` is 0."""

    is_text = True

    def __init__(self, head: Head, options: ReadOptions, layout: dict[str, Any]) -> None:
        self._options = options
        position = find_header(head, options.header_row)
        if options.header_row == 0:
            self.header_row, names = 0, [""] * max(len(cells) for _, cells in head if filled(cells))
        else:
            self.header_row, names = head[position][0], _names_in(head, position, options.header_row)
        if options.header_row is None and (labels := _row_of_labels(head[position + 1 :], options)):
            raise DataError(
                f"{self.unit} {labels[0]} holds words such as {shown(labels[1])} above numbers or dates, and may be "
                f"labels or units. Set `skip_rows: [{labels[0]}]` if so, or `header_row: {self.header_row}` if not."
            )
        self._header = names
        super().__init__(names, {**layout, "header_row": self.header_row})
        are_words = all(name and not is_value(name) and not _is_number(name) for name in names)
        self.is_regular = self.header_row == 1 and len(names) > 1 and are_words

    def batches_of(self, rows: Iterable[tuple[int, Sequence[object]]]) -> Iterator[RawBatch]:
        """Numbered rows of cells, as trimmed columns."""
        for chunk in in_runs(rows, CELLS_IN_BATCH // len(self.names), lambda row: text_size(row[1])):
            numbers, cells = zip(*chunk, strict=True)
            yield RawBatch([trimmed(column_of(column)) for column in zip(*cells, strict=True)], np.array(numbers))

    def data_in(self, batches: Iterable[RawBatch]) -> Iterator[RawBatch]:
        """The rows that are data. One that may be a second header, a footnote or a total is refused."""
        last = None
        for batch in self._without_empty_rows(batches):
            self._refuse_second_header(batch)
            if last is not None:
                yield last
            last = batch
        if last is not None:
            self._refuse_footnotes(last)
            yield self._without_total(last)

    def _without_empty_rows(self, batches: Iterable[RawBatch]) -> Iterator[RawBatch]:
        """Skip and count wholly empty rows. Between the values of a single column, they are NULLs."""
        self.empty_rows = 0
        waiting = np.empty(0, np.int64)
        for batch in batches:
            if all(column.null_count for column in batch.columns):
                used = np.array(reduce(pc.or_, (column.is_valid() for column in batch.columns)))
            else:
                used = np.ones(len(batch), bool)
            if len(self.names) == 1 and used.any():
                if len(waiting):
                    yield RawBatch([pa.nulls(len(waiting))], waiting)
                    self.empty_rows, waiting = 0, waiting[:0]
                used[: np.flatnonzero(used)[-1]] = True
            if not used.all():
                self.empty_rows += int((~used).sum())
                if len(self.names) == 1:
                    waiting = np.append(waiting, batch.numbers[~used])
                batch = RawBatch([column.filter(used) for column in batch.columns], batch.numbers[used])
            if len(batch):
                yield batch

    def _refuse_second_header(self, batch: RawBatch) -> None:
        """Files that were joined end to end each bring their own."""
        named = [(name, column) for name, column in zip(self._header, batch.columns, strict=True) if name]
        if len(named) < 2 or all(is_value(name) for name, _ in named):
            return
        rows = np.arange(len(batch))
        for name, column in named:
            own = texts_in(column) if len(rows) == len(batch) else texts_in(column).take(rows)
            if not (same := pc.equal(own, name)).true_count:
                return
            rows = rows[np.array(same.fill_null(False))]
        raise DataError(f"{self.unit} {batch.numbers[rows[0]]} repeats the header. List it under `skip_rows`.")

    def _refuse_footnotes(self, batch: RawBatch) -> None:
        """Last rows that hold nothing but a remark would be rows of NULLs."""
        if self._options.skip_footer is not None or (len(self.names) - len(self.unnamed) < 2 and self.header_row):
            return
        start = max(len(batch) - _FOOTER_ROWS, 0)
        tail = [_row(batch, row) for row in range(start, len(batch))]
        count = next((count for count, cells in enumerate(reversed(tail)) if len(cells) > 1), 0)
        lone = [cells[0] for cells in tail[len(tail) - count :] if cells]
        if any(_REMARK.search(text) and not is_value(text) for text in lone):
            raise DataError(
                f"{self.unit} {batch.numbers[-count]} holds only {shown(lone[0])}, and may be a footnote. "
                f"Set `skip_footer: {count}` if it is, or `skip_footer: 0` if it is data."
            )

    def _without_total(self, batch: RawBatch) -> RawBatch:
        """A spreadsheet's last row may add up the others, and would then be a wild outlier in every column."""
        label, *others = _row(batch, len(batch) - 1)
        is_total = others and _TOTAL.fullmatch(label)
        if not is_total or self._options.total_row is False:
            return batch
        if not self._options.total_row:
            raise DataError(
                f"row {batch.numbers[-1]}, the last, starts with {label!r}. "
                "Set `total_row` to true if it is a sum to skip, or to false if it is data."
            )
        return RawBatch([column[:-1] for column in batch.columns], batch.numbers[:-1])


def may_be_labels(batch: RawBatch, rows: np.ndarray) -> np.ndarray:
    """For each of some rows of text, whether it could be taken for labels if it came first."""
    cells = zip(*(column.take(rows).to_pylist() for column in batch.columns), strict=True)
    return np.array([not any(map(is_value, filter(None, row))) for row in cells], bool)


def may_be_footers(batch: RawBatch, rows: np.ndarray) -> np.ndarray:
    """For each of some rows of text, whether it could be taken for a footnote or a total if it came last."""
    columns = [column.take(rows) for column in batch.columns]
    is_lone = np.sum([np.array(column.is_valid()) for column in columns], axis=0) < 2
    return np.asarray(is_lone | [bool(_TOTAL.fullmatch(label)) for label in pc.coalesce(*columns).to_pylist()])


def _row(batch: RawBatch, row: int) -> list[str]:
    """The cells of a row that are not empty."""
    cells = (part[row] for column in batch.columns for part in parts_of(column) or [column])
    return [str(cell) for cell in cells if cell.is_valid]


def filled(cells: Sequence[str]) -> int:
    """How many cells are not empty."""
    return sum(map(bool, map(str.strip, cells)))


def find_header(head: Head, header_row: int | None) -> int:
    """The position in `head` of the header or, if `header_row` is 0, of the first row."""
    rows = [position for position, (_, cells) in enumerate(head) if filled(cells)]
    if not rows:
        raise DataError("it is empty.")
    if header_row == 0:
        return rows[0]
    if header_row:
        if (found := next((position for position in rows if head[position][0] == header_row), None)) is None:
            raise DataError(f"`header_row` is {header_row}, but that row names no columns.")
        return found
    width = Counter(len(head[position][1]) for position in reversed(rows)).most_common(1)[0][0]
    body = [head[position][1] for position in rows if len(head[position][1]) == width]
    used = sum(any(cell.strip() for cell in column) for column in zip(*body, strict=True))
    only_titles = True
    for position in rows:
        cells = head[position][1]
        after_gap = position > rows[0] and not filled(head[position - 1][1])
        # pandas and R leave the first name out.
        names_all = len(cells) == width and filled(cells) >= used - (not cells[0].strip())
        if names_all and not any(map(is_value, cells)) and (only_titles or after_gap):
            return position
        if 2 * filled(cells) > max(used, 2) and not cells[0].startswith("#"):
            if names_all:
                break
            if only_titles and len(cells) == width and not any(map(is_value, cells)):
                return position
            only_titles = False
    return rows[0]


def _names_in(head: Head, position: int, header_row: int | None) -> list[str]:
    """The names in a header. A first row of data would be lost if it were taken for one."""
    number, cells = head[position]
    names = [cell.strip() for cell in cells]
    values = [name for name in names if is_value(name)]
    counts_up = values == [str(count) for count in range(len(values))] and len(values) > 1
    if not header_row and values and (len(values) == filled(names) or is_value(names[0])) and not counts_up:
        raise DataError(
            f"row {number} holds values such as {values[0]!r} where the names of the columns should be. "
            "Set `header_row` to the row that names them, or to 0 if none does."
        )
    if not header_row and (numbers := _numbers_above_numbers(names, head[position + 1 :])):
        raise DataError(
            f"row {number} may be data, since it holds numbers such as {numbers[0]!r} above other numbers. "
            f"Set `header_row: {number}` if it names the columns, or `header_row: 0` if no row does."
        )
    if not header_row and (rival := _fuller_header(names, head[position + 1 :])):
        raise DataError(f"either row {number} or row {rival} may name the columns. Set `header_row` to one of them.")
    return names


def _fuller_header(names: Sequence[str], body: Head) -> int | None:
    """The number of the next row, if it names a column that the header does not, with words above values."""
    (number, first), *rest = [row for row in body if filled(row[1])] or [(0, [])]
    fills_gap = any(cell.strip() and not name for name, cell in zip(names[1:], first[1:], strict=False))
    has_values = any(is_value(cell) for _, cells in rest for cell in cells)
    return number if fills_gap and has_values and not any(map(is_value, first)) else None


def _row_of_labels(body: Head, options: ReadOptions) -> tuple[int, str] | None:
    """The first row's number and one of its words, if it has words and no values above several columns of values."""
    (number, first), *rest = [row for row in body if filled(row[1])] or [(0, [])]
    if not rest or any(map(is_value, first)):
        return None
    nulls = chain(*options.nulls.values()) if isinstance(options.nulls, dict) else options.nulls
    missing, above = {"", *MARKERS, *nulls}, []
    for place, cell in enumerate(first):
        below = [text for _, row in rest if place < len(row) and (text := row[place].strip()) not in missing]
        above += [cell.strip()] if 2 * sum(map(is_value, below)) > len(below) else []
    words = [cell for cell in above if cell not in missing]
    # The same word throughout is more likely the file's own marker of a missing value.
    return (number, words[0]) if words and len(set(above)) > 1 else None


def _numbers_above_numbers(names: Sequence[str], body: Head) -> list[str]:
    """Nothing if they are years, or count up as the names of a matrix's columns do."""

    def is_numeric(place: int) -> bool:
        below = [cell for _, row in body if place < len(row) and (cell := row[place].strip())]
        return 2 * sum(_is_number(cell) for cell in below) > len(below)

    found = [name for place, name in enumerate(names) if _is_number(name) and is_numeric(place)]
    indices = [int(name) for name in found if re.fullmatch(r"[0-9]{1,9}", name)]
    counts_up = len(found) > 1 and indices and indices == [*range(indices[0], indices[0] + len(found))]
    return [] if counts_up else [name for name in found if is_value(name)]


def _is_number(cell: str) -> bool:
    return not _NUMBERS.isdisjoint(facts_of(cell))


def is_value(cell: str) -> bool:
    """Whether it is a number or a date. A year often names a column."""
    kinds, cell = {*_NUMBERS, "date", "timestamp"}, cell.strip()
    return not kinds.isdisjoint(facts_of(cell)) and not re.fullmatch(r"(19|20)\d\d|-?infinity", cell)
