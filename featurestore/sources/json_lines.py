"""JSON Lines, and JSON arrays of records. The field `plan` of an object `user` is the column `user.plan`.

Python's reader says what lines mean, and Arrow reads those whose keys and types it has seen before.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from featurestore import limits
from featurestore.errors import DataError
from featurestore.expr.arrow import whole
from featurestore.sources.columns import column_of, simplified, trimmed
from featurestore.sources.tables import CELLS_IN_BATCH, RawBatch, RawTable, SpilledBatches, check_width, in_runs
from featurestore.threads import ThreadBudget

_HEAD_LINES = 500
# Arrow gives every nested key a column, so objects that are used as maps would fill the memory.
_LONGEST_TYPE = 2000
_MOST_FIELDS = 200

_Keys = tuple[str, ...]  # the way from a record to one of its fields


class _Lines(NamedTuple):
    """The lines of one batch, and the types and columns that were known when they were read."""

    lines: list[str]
    numbers: np.ndarray
    types: dict[str, pa.DataType]
    columns: list[_Keys]


class JsonLines(RawTable):
    """The file at `path` is in UTF-8. Its columns are the keys of all its objects, so its batches wait in `folder`."""

    unit = "line"
    is_text = has_numbers = True

    def __init__(self, path: Path, folder: Path, budget: ThreadBudget) -> None:
        if lines := _as_lines(path, folder):
            path, self.unit = lines, "record"
        self._path, self._folder, self._budget = path, folder, budget
        self._types: dict[str, pa.DataType] = {}
        self._fields: dict[str, dict[_Keys, None]] = {}
        self._columns: list[_Keys] = []
        if head := next(self._runs(_HEAD_LINES), None):
            self._learn(_records(head))
        batches = self._read()
        if not self._types:
            raise DataError("it is empty.")
        blank_lines = self.empty_rows
        super().__init__([".".join(map(str.strip, keys)) for keys in self._columns], {"format": "json lines"})
        self.nested = [name for name, keys in zip(self.names, self._columns, strict=True) if len(keys) > 1]
        self.empty_rows = blank_lines
        self.is_regular = all(len(own) <= _MOST_FIELDS for own in self._fields.values())
        self._batches = batches or self._read()

    def batches(self) -> Iterator[RawBatch]:
        return iter(self._batches)

    def _read(self) -> SpilledBatches:
        """Learn every key. There are no batches if one was new, since they would not all have the same columns."""
        batches, known = SpilledBatches(self._folder), self._columns
        for run, columns in self._budget.map_ahead(lambda run: (run, _quick_columns(run)), self._runs()):
            if columns is None:
                self._learn(records := _records(run))
            if len(self._types) > limits.SOURCE_COLUMNS:
                check_width(len({key for run in self._runs(_HEAD_LINES) for record in _records(run) for key in record}))
            if self._columns == known:
                if columns is None:
                    columns = [trimmed(column_of([_cell(record, keys) for record in records])) for keys in known]
                batches.append(RawBatch(columns, run.numbers))
        return batches if self._columns == known else SpilledBatches(self._folder)

    def _runs(self, size: int | None = None) -> Iterator[_Lines]:
        self.empty_rows, number = 0, 1
        with self._path.open(encoding="utf-8-sig") as file:
            while lines := next(in_runs(file, size or max(CELLS_IN_BATCH // max(len(self._columns), 1), 1), len), None):
                filled = ~np.fromiter(map(str.isspace, lines), bool, len(lines))
                numbers, number = number + np.flatnonzero(filled), number + len(lines)
                self.empty_rows += len(lines) - len(numbers)
                if len(numbers):
                    yield _Lines(list(compress(lines, filled.tolist())), numbers, dict(self._types), self._columns)

    def _learn(self, records: list[dict[str, Any]]) -> None:
        """Note each key, and the type to expect of it from now on."""
        cells = defaultdict(list)
        for record in records:
            for key, cell in record.items():
                cells[key].append(cell)
        for key, own in cells.items():
            self._types.setdefault(key, pa.null())
            self._learn_fields(self._fields.setdefault(key, {}), (key,), own)
            kinds = set(map(type, own)) - {type(None)}
            if len(kinds) == 1 or kinds == {int, float}:
                with suppress(pa.ArrowException, UnicodeError):
                    if len(str(found := pa.infer_type(own, from_pandas=True))) <= _LONGEST_TYPE:
                        self._types[key] = pa.list_(pa.string()) if found == pa.list_(pa.null()) else found
        self._columns = [
            keys for key, own in self._fields.items() for keys in [(key,), *(own if len(own) <= _MOST_FIELDS else ())]
        ]

    def _learn_fields(self, known: dict[_Keys, None], keys: _Keys, cells: list[Any]) -> None:
        """Note the fields of the objects among some cells. One with a great many is a map, and gets no columns."""
        objects = [cell for cell in cells if type(cell) is dict]
        for key in dict.fromkeys(key for each in objects for key in each):
            if len(known) <= _MOST_FIELDS:
                known[*keys, key] = None
                self._learn_fields(known, (*keys, key), [each.get(key) for each in objects])


def _as_lines(path: Path, folder: Path) -> Path | None:
    """A copy with a record on each line, if the file is one JSON array. That is read into memory whole."""
    with path.open(encoding="utf-8-sig") as file:
        if not file.read(1000).lstrip().startswith("["):
            return None
        file.seek(0)
        try:
            records = json.load(file)
        except (json.JSONDecodeError, RecursionError) as error:
            raise DataError(f"it starts as a JSON array, but is not one ({error}). Correct it.") from None
    with (copy := folder / "records.jsonl").open("w") as lines:
        lines.writelines(f"{json.dumps(record)}\n" for record in records)
    return copy


def _cell(value: Any, keys: _Keys) -> Any:
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value


def _field(values: pa.Array, keys: _Keys) -> pa.Array:
    for key in keys:
        has_it = pa.types.is_struct(values.type) and values.type.get_field_index(key) >= 0
        values = pc.struct_field(values, [key]) if has_it else pa.nulls(len(values))
    return values


def _records(run: _Lines) -> list[dict[str, Any]]:
    records = []
    for number, line in zip(run.numbers.tolist(), run.lines, strict=True):
        try:
            record, fault = json.loads(line), "it is another kind of value"
        except (ValueError, RecursionError) as error:
            record, fault = None, str(error).replace("line 1 ", "")
        if not isinstance(record, dict):
            raise DataError(
                f"line {number} is not a JSON object: {fault}. It starts {line.strip()[:40]!r}. "
                "Write one object on each line, or one array of objects."
            )
        records.append(record)
    return records


def _quick_columns(run: _Lines) -> list[pa.Array] | None:
    """The columns as Arrow reads them, or None unless Python's reader would agree."""
    block = "".join(run.lines).encode()
    # Arrow pays no heed to lines. No object can span these breaks, so as many rows as lines means one on each.
    if not block.startswith(b"{") or block.count(b"}\n{") != len(run.lines) - 1:
        return None
    with suppress(ValueError, OverflowError, pa.ArrowException):
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(pa.schema(run.types), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
        if len(table) == len(run.lines) > 0 and table.num_columns:
            columns = dict(zip(run.types, map(whole, table.columns), strict=True))
            if all(_floats_agree(column, block) for column in columns.values()):
                return [_as_python_gives(_field(columns[keys[0]], keys[1:])) for keys in run.columns]
    return None


def _floats_agree(values: pa.Array, block: bytes, in_list: bool = False) -> bool:
    """Arrow rounds long integers among floats, and takes `Inf`, `-NaN` and `-0` in ways of its own."""
    if pa.types.is_struct(values.type):
        return all(_floats_agree(field, block) for field in values.flatten())
    if pa.types.is_list(values.type):
        return _floats_agree(values.flatten(), block, in_list=True)
    if values.type != pa.float64():
        return True
    floats = values.drop_null().to_numpy()
    if (np.abs(floats) >= 2**53).any():
        return False
    # The items of a list become text, in which a whole number's spelling depends on its type.
    if in_list and len(floats) and (np.isnan(floats).any() or (floats == floats.round()).all()):
        return False
    has_odd_values = np.isnan(floats).any() or np.signbit(floats[floats == 0]).any()
    return not (has_odd_values and re.search(rb"-(?:NaN|0[\s,\]}])", block))


def _as_python_gives(values: pa.Array) -> pa.Array:
    if values.type == pa.float64() and (missing := pc.is_nan(values)).true_count:
        values = pc.if_else(missing, None, values)
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if pa.types.is_list(values.type) and values.flatten().null_count == len(values.flatten()):  # no item shows a type
        return pa.array(values.to_pylist(), pa.list_(pa.null()))
    return trimmed(simplified(values))
