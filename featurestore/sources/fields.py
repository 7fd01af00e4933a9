"""What a caller gives to be served: each field of a row or a frame is found by name, and read as training read it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa

from featurestore.errors import DataError, suggest
from featurestore.expr.nodes import Type
from featurestore.expr.values import INT_MAX, INT_MIN, in_utc, parse_time
from featurestore.names import ColumnNames, fold
from featurestore.sources.columns import CellError, shown
from featurestore.sources.frames import cells_of, frame_columns, read_frame_column
from featurestore.sources.values import Rule, UnreadableError, read_value

_WHOLE, _DECIMAL = re.compile(r"-?[0-9]{1,18}"), re.compile(r"-?[0-9]{1,18}(?:\.[0-9]+)?")


class FieldError(DataError):
    """A value that the caller must give is missing, or is not what it should be."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Field:
    """The caller's `name` for the column `id` of a plan and, for a source's column, the rule that was `recorded`."""

    name: str
    id: str
    type: Type
    recorded: Rule | None = None

    @cached_property
    def rule(self) -> Rule:
        return replace(self.recorded or Rule(), type=self.type)

    @cached_property
    def read(self) -> Callable[[Any], Any]:
        """Gives a value in the Python form of the field's type. That form, and its canonical text, take a short cut."""
        rule, read, finite = self.rule, self._read, math.isfinite
        nulls, trim = rule.null_values, rule.trimmed
        zone = UTC if rule.timezone == "UTC" else ZoneInfo(rule.timezone)
        is_decimal = (_WHOLE if rule.decimal == "," else _DECIMAL).fullmatch

        def text(value: Any) -> Any:
            if type(value) is str and value.isascii() and value not in nulls:
                return value if not trim or (value and value.strip() is value) else read(value)
            return None if value is None else read(value)

        def number(value: Any) -> Any:
            if value is None or ((kind := type(value)) is float and finite(value)):
                return value
            is_plain = is_decimal(value) if kind is str else kind is int and INT_MIN <= value <= INT_MAX
            return float(value) if is_plain else read(value)

        def whole(value: Any) -> Any:
            if value is None or ((kind := type(value)) is int and INT_MIN <= value <= INT_MAX):
                return value
            return int(value) if kind is str and _WHOLE.fullmatch(value) else read(value)

        def flag(value: Any) -> Any:
            return value if type(value) is bool else read(value)

        def moment(value: Any) -> Any:
            try:
                time = parse_time(value, rule.date_order) if type(value) is str and "-" in value[4:5] else value
            except ValueError:
                return read(value)
            return read(value) if type(time) is not datetime else time if time.tzinfo is UTC else in_utc(time, zone)

        if self.type == "string":
            return text
        short_cuts = {"float": number, "int": whole, "bool": flag, "timestamp": moment}
        return read if nulls or rule.bits or rule.epoch else short_cuts.get(self.type, read)

    def read_values(self, column: Any) -> list[Any]:
        """One of `columns_of` a frame, in the Python form of the field's type. It suits a few rows."""
        values: list[Any] = []
        try:
            for cell in cells_of(self._once(column), self.rule):
                values.append(self.read(cell))
        except CellError as error:
            raise self._refusal(error.cell, error.advice, f"row {error.row}: ") from None
        except FieldError as error:
            raise FieldError(f"row {len(values)}: {error}", self.name) from None
        return values

    def read_column(self, column: Any) -> pa.ChunkedArray:
        """One of `columns_of` a frame, in the Arrow form of the field's type."""
        try:
            return read_frame_column(self._once(column), self.rule)
        except CellError as error:
            raise self._refusal(error.cell, error.advice, f"row {error.row}: ") from None

    def _read(self, given: Any) -> Any:
        try:
            return read_value(given, self.rule)
        except UnreadableError as error:
            raise self._refusal(given, error.advice) from None

    def _once(self, column: Any) -> Any:
        if column is None:
            raise FieldError(f"field '{self.name}' is given twice. Keep one column of that name.", self.name)
        return column

    def _refusal(self, given: Any, advice: str, row: str = "") -> FieldError:
        message = f"{row}field '{self.name}' must be {self.rule.wanted}, or null, but is {shown(given)}. {advice}"
        return FieldError(message.rstrip(), self.name)


class Fields:
    """Finds fields whatever their letter case or surrounding spaces. Other names are ignored."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.all = list(fields)
        self.types = {field.name: field.type for field in self.all}
        self._readers = [(field.id, field.name, field.read) for field in self.all]
        self._spellings = Counter(map(fold, self.types))

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Each field's value, by id."""
        if type(row) is dict:
            try:
                return {id: read(row[name]) for id, name, read in self._readers}
            except KeyError:
                pass
        found = self.find(names_of(row))
        return {id: read(row[found[name]]) for id, name, read in self._readers}

    def find(self, given: Iterable[Any]) -> dict[str, str]:
        """The caller's spelling of each field."""
        names, found = ColumnNames((name for name in given if isinstance(name, str)), "the row"), {}
        for name in self.types:
            # Fields that differ only by case must be spelled exactly.
            if name not in (names if self._spellings[fold(name)] == 1 else list(names)):
                near = suggest(name, (other for other in names if fold(other) not in self._spellings))
                hint = near.replace("Did you mean", "Is it") if "Did" in near else " Give null if it has no value."
                raise FieldError(f"field '{name}' is missing.{hint}", name)
            found[name] = names.find(name)
        return found


def names_of(row: Any) -> list[str]:
    """The names in a dict, or in anything like one, such as a pandas row."""
    if not hasattr(row, "keys"):
        raise FieldError(f"a row must map names to values, but this is of type {type(row).__name__}.")
    return [name for name in row.keys() if isinstance(name, str)]  # noqa: SIM118 (a Series iterates over its values)


def columns_of(frame: Any) -> tuple[Mapping[str, Any], int]:
    """The columns of a pandas, Polars or Arrow frame, with None for a name that two share, and its number of rows."""
    columns: dict[str, Any] = {}
    rows = len(frame) if hasattr(frame, "columns") else 0
    for name, column in frame_columns(frame):
        columns[name], rows = None if name in columns else column, len(column)
    return columns, rows
