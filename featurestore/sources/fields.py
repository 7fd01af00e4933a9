"""The values that a caller gives: each is found by its name, checked, and read as training read it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from zoneinfo import ZoneInfo

from featurestore.errors import DataError, UnsuitableError, suggest
from featurestore.expr.nodes import NUMERIC, TEMPORAL, Type
from featurestore.expr.values import INT_MAX, INT_MIN, as_type, plain
from featurestore.names import ColumnNames, fold
from featurestore.sources.formatted import AmbiguousError, read_one
from featurestore.sources.rules import Rule

_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)
_WHOLE = re.compile(r"[+-]?[0-9]{1,40}")
_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_EXACT = 2**53  # A float this large may be a neighbouring integer, rounded.
_NO_SOURCE = Rule()
_REFUSALS = (DataError, UnsuitableError, ValueError, OverflowError)
_WANTED: dict[Type, str] = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "date": "a date such as 2026-01-31",
    "timestamp": "a time such as 2026-01-31T09:30:00Z",
    "list": "a list of text",
}


class FieldError(DataError):
    """A value that the caller must give is missing, or is not what it should be."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Field:
    """The caller's `name` for the column `id` of a plan, and how its source was read."""

    name: str
    id: str
    type: Type
    rule: Rule = _NO_SOURCE
    markers: tuple[str, ...] = ()  # these mean missing only where text is not expected
    trimmed: bool = False

    def read(self, given: Any) -> Any:
        """`given` in the Python form of the field's type."""
        try:
            value = _python(given)
            return self._read_text(value) if isinstance(value, str) else self._read_value(value)
        except _REFUSALS as error:
            shown = repr(given) if not isinstance(given, int) or given.bit_length() < 200 else "a huge number"
            why = ", which can be read in more than one way" if isinstance(error, AmbiguousError) else ""
            raise FieldError(
                f"field '{self.name}' must be {_WANTED[self.type]}, or null, but is {shown:.60}{why}.", self.name
            ) from None

    @property
    def takes_formatted(self) -> bool:
        """Whether it is a source's column, whose text may spell a value of another type."""
        return self.rule.type not in (None, "string")

    @cached_property
    def quick(self) -> Callable[[Any], Any]:
        """`read`, with a short cut for a value that is already in its form."""
        read, nulls, finite = self.read, frozenset(self.rule.nulls), math.isfinite
        if self.type == "string":
            trim = self.trimmed

            def text(value: Any) -> Any:
                if type(value) is str and value.isascii() and value not in nulls:
                    return value if not trim or (value and value.strip() is value) else read(value)
                return read(value)

            return text
        if self.type == "float" and not self.null_numbers:
            return lambda value: value if value is None or (type(value) is float and finite(value)) else read(value)
        if self.type == "int" and not self.null_numbers:
            return lambda value: value if type(value) is int and INT_MIN <= value <= INT_MAX else read(value)
        return read

    @cached_property
    def null_numbers(self) -> frozenset[float]:
        return frozenset(float(marker) for marker in self.rule.nulls if _NUMBER.fullmatch(marker))

    def _read_text(self, given: str) -> Any:
        """Text as programs write it is read here, a hundred times sooner than by the source's reader."""
        try:
            return self._as_type(self._parse(given))
        except _REFUSALS:
            if not self.takes_formatted:
                raise
            return read_one(given.strip(), self.rule)

    def _read_value(self, value: Any) -> Any:
        return None if type(value) in (int, float) and value in self.null_numbers else self._as_type(value)

    def _as_type(self, value: Any) -> Any:
        match self.type, value:
            case "float", bool():
                raise ValueError
            case "int" | "string", float() if _EXACT <= abs(value) < math.inf:
                raise ValueError
            case "string", int() | float() if not isinstance(value, bool):  # pandas reads identifiers as numbers
                return None if (whole := as_type(value, "int")) is None else str(whole)
            case "timestamp", date() if self.rule.timezone != "UTC" and not getattr(value, "tzinfo", None):
                return _in_zone(value, ZoneInfo(self.rule.timezone))
            case "list", list() | tuple():
                return [as_type(str(item) if type(item) is int else item, "string") for item in value]
        return as_type(value, self.type)

    def _parse(self, given: str) -> Any:
        bare = given.strip()
        text = bare if self.trimmed else given
        if text in self.rule.nulls or (self.trimmed and not text):
            return None
        if self.type == "string":
            return text
        if not bare or bare in self.markers:
            return None
        if self.type in TEMPORAL:
            return datetime.fromisoformat(bare)
        if self.type == "bool":
            return _TRUTHS.get(bare.lower(), bare)
        if self.type in NUMERIC and _WHOLE.fullmatch(bare):
            return int(bare)
        # Where the decimal mark is a comma, a point parts thousands.
        if self.type in NUMERIC and self.rule.decimal != "," and _NUMBER.fullmatch(bare):
            return float(bare)
        raise ValueError


def _python(value: Any) -> Any:
    """A value from NumPy, pandas or a database as a plain one."""
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind == "datetime64":
        return value.astype("datetime64[us]").item()
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    return plain(value)


def _in_zone(local: date, zone: ZoneInfo) -> datetime:
    """Of a time that the clocks showed twice, the first. For one that they skipped, the moment when they jumped."""
    wall = datetime.combine(local, local.time() if isinstance(local, datetime) else time())
    while (moment := wall.replace(tzinfo=zone, fold=0).astimezone(UTC)).astimezone(zone).replace(tzinfo=None) != wall:
        wall = wall.replace(second=0, microsecond=0) + timedelta(minutes=1)
    return moment


class Fields:
    """Finds fields whatever their letter case or surrounding spaces. Other names are ignored."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.all = list(fields)
        self.types = {field.name: field.type for field in self.all}
        self._readers = [(field.id, field.name, field.quick) for field in self.all]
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
