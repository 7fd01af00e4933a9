"""Finds the row that names the columns, beneath any title."""

import re
from collections import Counter
from collections.abc import Sequence

from featurestore.errors import DataError
from featurestore.sources.dates import moment_type
from featurestore.sources.numbers import number_facts

HEAD_ROWS = 100
Head = Sequence[tuple[int, Sequence[str]]]  # the first rows of a file, each after its number


def filled(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def find_header(head: Head, header_row: int | None) -> int:
    """The position in `head` of the header."""
    rows = [position for position, (_, cells) in enumerate(head) if filled(cells)]
    if not rows:
        raise DataError("it is empty.")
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


def names_in(head: Head, position: int, header_row: int | None) -> list[str]:
    """The names in a header. A first row of data would be lost if it were taken for one."""
    number, cells = head[position]
    names = [cell.strip() for cell in cells]
    values = [name for name in names if is_value(name)]
    counts_up = values == [str(count) for count in range(len(values))] and len(values) > 1
    if not header_row and values and (len(values) == filled(names) or is_value(names[0])) and not counts_up:
        raise DataError(
            f"row {number} holds values such as {values[0]!r} where the names of the columns should be. "
            f"Add a header, or set `header_row`."
        )
    if not header_row and (numbers := _numbers_above_numbers(names, head[position + 1 :])):
        raise DataError(
            f"row {number} may be data, since it holds numbers such as {numbers[0]!r} above other numbers. "
            f"Add a header, or set `header_row: {number}` if that row does name the columns."
        )
    return names


def _numbers_above_numbers(names: Sequence[str], body: Head) -> list[str]:
    """Nothing if they are years, or count up as the names of a matrix's columns do."""

    def is_numeric(place: int) -> bool:
        below = [cell for _, row in body if place < len(row) and (cell := row[place].strip()[:100])]
        return 2 * sum(bool(number_facts(cell)) for cell in below) > len(below)

    found = [name for place, name in enumerate(names) if number_facts(name[:100]) and is_numeric(place)]
    indices = [int(name) for name in found if re.fullmatch(r"[0-9]{1,9}", name)]
    counts_up = len(found) > 1 and indices and indices == [*range(indices[0], indices[0] + len(found))]
    return [] if counts_up else [name for name in found if is_value(name)]


def is_value(cell: str) -> bool:
    """Whether it is a number or a date. A year often names a column."""
    cell = cell.strip()[:100]
    return bool(number_facts(cell) or moment_type(cell)) and not re.fullmatch(r"(19|20)\d\d", cell)
