"""Excel and OpenDocument sheets."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from featurestore.definitions.reading import ReadOptions
from featurestore.errors import DataError, listed, suggest
from featurestore.sources.headers import HEAD_ROWS, find_header, names_in
from featurestore.sources.tables import Batch, RawTable, batches_of_rows, without_total


class Sheet(RawTable):
    """A sheet is read whole, as it has at most a million rows."""

    is_text = True

    def __init__(self, path: Path, options: ReadOptions) -> None:
        try:
            with CalamineWorkbook.from_path(path) as workbook:
                name = _choose(workbook, options.sheet)
                rows = workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        except CalamineError as error:
            raise DataError(
                f"it cannot be opened as a workbook ({error}). Save it again, without a password."
            ) from None
        first = rows[: HEAD_ROWS + (options.header_row or 0)]
        head = [
            (number, ["" if cell is None else str(cell) for cell in _cells(row)]) for number, row in enumerate(first, 1)
        ]
        position = find_header(head, options.header_row)
        self._header = head[position][0]
        self._total_row = options.total_row
        self._rows = rows[self._header :]
        layout = {"format": "workbook", "sheet": name, "header_row": self._header}
        super().__init__(names_in(head, position, options.header_row), layout)

    def batches(self) -> Iterator[Batch]:
        rows = enumerate(map(_cells, self._rows), self._header + 1)
        return without_total(self.without_empty_rows(batches_of_rows(rows, len(self.names))), self._total_row)


def _choose(workbook: CalamineWorkbook, wanted: str | None) -> str:
    if wanted is not None:
        if wanted not in workbook.sheet_names:
            raise DataError(f"it has no sheet '{wanted}'.{suggest(wanted, workbook.sheet_names)}")
        return wanted
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if len(names) > 1:
        names = [name for name in names if workbook.get_sheet_by_name(name, load_merged_cells=False).height]
    if len(names) > 1:
        raise DataError(f"it has the sheets {listed(map(repr, names))}. Choose one with `sheet`.")
    if not names:
        raise DataError("it is empty.")
    return names[0]


def _cells(row: Sequence[object]) -> list[object]:
    """Excel stores every number as a float, and gives an empty cell as empty text."""
    return [
        int(cell)
        if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53
        else None
        if cell == ""
        else cell
        for cell in row
    ]
