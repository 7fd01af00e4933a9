"""JSON Lines. Python's reader says what lines mean, and Arrow reads those whose keys and types it has seen before."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from featurestore import limits
from featurestore.engine.streams import map_ahead
from featurestore.errors import DataError
from featurestore.expr.arrow import whole
from featurestore.sources.spools import Spool
from featurestore.sources.tables import CELLS_IN_BATCH, Batch, RawTable, check_width, column_of, trimmed

_HEAD_LINES = 500
# Arrow gives every nested key a column, so objects that are used as maps would fill the memory.
_LONGEST_TYPE = 2000


class _Run(NamedTuple):
    """The lines of one batch, and the types that were known when they were read."""

    lines: list[str]
    numbers: np.ndarray
    types: dict[str, pa.DataType]


class JsonLines(RawTable):
    """The file at `path` is in UTF-8. Its columns are the keys of all its objects, so its batches wait in `folder`."""

    unit = "line"
    is_text = True

    def __init__(self, path: Path, folder: Path, threads: int) -> None:
        self._path, self._folder, self._threads = path, folder, threads
        self._types: dict[str, pa.DataType] = {}
        if head := next(self._runs(_HEAD_LINES), None):
            self._learn(_records(head))
        spool = self._read()
        if not self._types:
            raise DataError("it is empty.")
        blank_lines = self.empty_rows
        super().__init__([key.strip() for key in self._types], {"format": "json lines"})
        self.empty_rows = blank_lines
        self._spool = spool or self._read()

    def batches(self) -> Iterator[Batch]:
        return iter(self._spool)

    def _read(self) -> Spool:
        """Learn every key. The spool is empty if one was new, since batches then have another shape."""
        spool, width = Spool(self._folder), len(self._types)
        for run, columns in map_ahead(lambda run: (run, _quick_columns(run)), self._runs(), self._threads):
            if columns is None:
                self._learn(records := _records(run))
            if len(self._types) > limits.SOURCE_COLUMNS:
                check_width(len({key for run in self._runs(_HEAD_LINES) for record in _records(run) for key in record}))
            if len(self._types) == width:
                if columns is None:
                    columns = [trimmed(column_of([record.get(key) for record in records])) for key in self._types]
                spool.append(Batch(columns, run.numbers))
        return spool if len(self._types) == width else Spool(self._folder)

    def _runs(self, size: int | None = None) -> Iterator[_Run]:
        self.empty_rows, number = 0, 1
        with self._path.open(encoding="utf-8-sig") as file:
            while True:
                wanted = size or max(CELLS_IN_BATCH // max(len(self._types), 1), 1)
                lines: list[str] = []
                numbers = []
                while more := list(islice(file, wanted - len(lines))):
                    filled = ~np.fromiter(map(str.isspace, more), bool, len(more))
                    lines += more if filled.all() else compress(more, filled)
                    numbers.append(number + np.flatnonzero(filled))
                    self.empty_rows += len(more) - len(numbers[-1])
                    number += len(more)
                if not lines:
                    return
                yield _Run(lines, np.concatenate(numbers), dict(self._types))

    def _learn(self, records: list[dict[str, Any]]) -> None:
        """Note each key, and the type to expect of it from now on."""
        cells = defaultdict(list)
        for record in records:
            for key, cell in record.items():
                cells[key].append(cell)
        for key, own in cells.items():
            self._types.setdefault(key, pa.null())
            kinds = set(map(type, own)) - {type(None)}
            if len(kinds) == 1 or kinds == {int, float}:
                with suppress(pa.ArrowException, UnicodeError):
                    if len(str(found := pa.infer_type(own, from_pandas=True))) <= _LONGEST_TYPE:
                        self._types[key] = pa.list_(pa.string()) if found == pa.list_(pa.null()) else found


def _records(run: _Run) -> list[dict[str, Any]]:
    records = []
    for number, line in zip(run.numbers.tolist(), run.lines, strict=True):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise DataError(
                f"line {number} is not a JSON object: it starts {line.strip()[:40]!r}. Write one on each line."
            )
        records.append(record)
    return records


def _quick_columns(run: _Run) -> list[pa.Array] | None:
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
            columns = list(map(whole, table.columns))
            if all(_floats_agree(column, block) for column in columns):
                return list(map(_as_python_gives, columns))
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
    if pa.types.is_struct(values.type):
        return pa.StructArray.from_buffers(pa.struct([]), len(values), values.buffers()[:1], children=[])
    return trimmed(values)
