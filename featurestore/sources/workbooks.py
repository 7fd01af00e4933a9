"""Excel and OpenDocument sheets."""

import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from featurestore import limits
from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, listed, suggest
from featurestore.sources.headers import HEAD_ROWS, HeadedTable
from featurestore.sources.inference import Sighting
from featurestore.sources.tables import RawBatch
from featurestore.sources.values import EXACT_FLOATS

_Range = tuple[tuple[int, int], tuple[int, int]]  # the first and last cells, as rows and columns counted from 0
_CELL = rb'<(?:\w+:)?c r="([A-Z]+)(\d+)"'
_FILLED = re.compile(_CELL + rb"[^>/]*><(?!/)")
# A formula whose result is empty text has the type `str`.
_UNSAVED = re.compile(_CELL + rb'(?![^>]*"str")[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>')
_SMALL_XML = 2**24


class Sheet(HeadedTable):
    """A sheet is read whole, as it has at most a million rows."""

    has_numbers = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        try:
            with CalamineWorkbook.from_path(path) as workbook:
                name = _choose(workbook, path, options.sheet)
                unsaved = _UNSAVED.findall(xml) if b"<f" in (xml := _checked_xml(path, name)) else []
                is_ods = path.suffix.lower() == ".ods"
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)
                if not xml and sheet.end:  # no packed format holds more than a few cells in a byte
                    _check_area(sheet.end[0] + 1, sheet.end[1] + 1, filled=10 * path.stat().st_size)
                if is_ods:
                    _refuse_merged_rows(path)
                cells, merged = sheet.to_python(skip_empty_area=False), [] if is_ods else sheet.merged_cell_ranges
        except (CalamineError, ElementTree.ParseError) as error:
            raise DataError(
                f"it cannot be opened as a workbook ({error}). Save it again, without a password."
            ) from None
        rows = {number: list(map(_cell, row)) for number, row in enumerate(cells, 1)}
        skipped = {number: rows.pop(number) for number in set(options.skip_rows) & rows.keys()}
        if options.skip_footer:
            in_use = [number for number, row in rows.items() if _count_filled(row)]
            skipped |= {number: rows.pop(number) for number in in_use[-options.skip_footer :]}
        if options.header_row:
            _fill(rows, [cells for cells in merged if cells[1][0] < options.header_row and cells[0][1] == cells[1][1]])
        last = HEAD_ROWS + (options.header_row or 0)
        head = [(number, _texts(rows[number])) for number in range(1, last) if number in rows]
        super().__init__(head, options, {"format": "workbook", "sheet": name})
        self.skipped = {number: _texts(row) for number, row in skipped.items()}
        self._rows = {number: row for number, row in rows.items() if number > self.header_row}
        self._unmerge([cells for cells in merged if cells[0][0] + 1 in self._rows])
        for letters, row in reversed(unsaved):
            if int(row) > self.header_row and int(row) not in skipped and _position(letters) <= len(self.names):
                seen = Sighting(1, place=f"cell {letters.decode()}{row.decode()}")
                self.facts[self.names[_position(letters) - 1]] = {"unsaved": seen}

    def batches(self) -> Iterator[RawBatch]:
        return self.data_in(self.batches_of(self._rows.items()))

    def _unmerge(self, merged: list[_Range]) -> None:
        """A merged cell's value belongs to every cell that it covers. A row with nothing else is a heading."""
        for (top, left), (_, right) in merged:
            row = self._rows[top + 1]
            if right > left and _count_filled(row) == 1 == _count_filled(row[left:right]):
                raise DataError(
                    f"row {top + 1} is one merged cell, {row[left]!r:.60}, and not data. "
                    "List it under `skip_rows`, or count it in `skip_footer`."
                )
        _fill(self._rows, merged)


def _fill(rows: dict[int, list[Any]], merged: list[_Range]) -> None:
    for (top, left), (bottom, right) in merged:
        if first := rows.get(top + 1, [])[left : left + 1]:
            for number in range(top + 1, min(bottom + 1, next(reversed(rows))) + 1):
                if row := rows.get(number):
                    row[left : right + 1] = first * len(row[left : right + 1])


def _refuse_merged_rows(path: Path) -> None:
    """Calamine cannot say which cells of an .ods file are merged."""
    with zipfile.ZipFile(path) as archive:
        if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
            raise DataError("it has cells that are merged across rows. Unmerge them, or save it as .xlsx.")


def _choose(workbook: CalamineWorkbook, path: Path, wanted: str | None) -> str:
    if wanted is not None:
        if wanted not in workbook.sheet_names:
            raise DataError(f"it has no sheet '{wanted}'.{suggest(wanted, workbook.sheet_names)}")
        return wanted
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if len(names) > 1:
        for name in names:
            _checked_xml(path, name)
        names = [name for name in names if workbook.get_sheet_by_name(name, load_merged_cells=False).height]
    if len(names) > 1:
        raise DataError(f"it has the sheets {listed(map(repr, names))}. Choose one with `sheet`.")
    if not names:
        raise DataError("it is empty.")
    return names[0]


def _checked_xml(path: Path, name: str) -> bytes:
    """The XML of a sheet of an .xlsx file, or nothing for another format.

    Calamine takes memory for every cell up to the furthest, so a stray one far from the table is refused first.
    """
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return b""
    with zipfile.ZipFile(path) as archive:
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        ids = {value for each in sheets if each.get("name") == name for key, value in each.items() if "}id" in key}
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = [PurePosixPath("/xl", link.get("Target", "")) for link in links if link.get("Id") in ids]
        xml = b"".join(archive.read(str(target)[1:]) for target in targets if str(target)[1:] in archive.namelist())
    if len(xml) < _SMALL_XML and (cells := _FILLED.findall(xml)):
        columns = max(map(_position, {letters for letters, _ in cells}))
        _check_area(int(cells[-1][1]), columns, filled=len(cells))
    return xml


def _check_area(rows: int, columns: int, filled: int) -> None:
    if rows * columns - filled > limits.SHEET_EMPTY_CELLS:
        raise DataError(
            f"its sheet reaches row {rows:,} and column {columns:,}, and more than {limits.SHEET_EMPTY_CELLS:,} of "
            "those cells are empty, which is the limit. Delete the cells that lie far from the table."
        )


def _position(letters: bytes) -> int:
    """The number of a column such as AB, counted from 1."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters)))


def _cell(cell: Any) -> Any:
    """Excel stores every number as a float, and gives an empty cell as empty text."""
    if type(cell) is float and cell.is_integer() and abs(cell) <= EXACT_FLOATS:
        return int(cell)
    return None if cell == "" else cell


def _texts(row: list[Any]) -> list[str]:
    return ["" if cell is None else str(cell) for cell in row]


def _count_filled(row: list[Any]) -> int:
    return len(row) - row.count(None)
