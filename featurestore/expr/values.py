"""The one Python form of each type, and its JSON form."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, date, datetime, time, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from featurestore.errors import UnsuitableError
from featurestore.expr.nodes import Type

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

# A bool is an int and a datetime is a date, so the order matters.
_CLASSES: dict[type, Type] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "string",
    datetime: "timestamp",
    date: "date",
    list: "list",
    tuple: "list",
}
_ZONE: ContextVar[tzinfo] = ContextVar("zone", default=UTC)


@contextmanager
def local_times(zone: str) -> Iterator[None]:
    """Inside, a time that is written with no offset is in `zone`, not in UTC."""
    token = _ZONE.set(ZoneInfo(zone))
    try:
        yield
    finally:
        _ZONE.reset(token)


def plain(value: Any) -> Any:
    """A NumPy value as a Python one."""
    return value.tolist() if hasattr(value, "tolist") else value


def type_of(value: Any) -> Type:
    for kind, type in _CLASSES.items():
        if isinstance(value, kind):
            return type
    raise UnsuitableError(f"{value!r} is not text, a number, true or false, a date, a time or a list of text.")


def as_type(value: Any, type: Type) -> Any:
    """`value` in the Python form of `type`. Dates and times may be ISO text. Nothing is lost, but NaN is NULL."""
    value = plain(value)
    try:
        return None if value is None else _convert(value, type)
    except (ValueError, OverflowError):
        hint = " Write it like 2026-01-31 or 2026-01-31 09:30:00." if type in ("date", "timestamp") else ""
        raise UnsuitableError(f"{value!r:.60} is not a valid {type}.{hint}") from None


def _convert(value: Any, type: Type) -> Any:
    match type, value:
        case _, float() if not math.isfinite(value):
            return None
        case "bool", int() | float() if value in (0, 1):
            return bool(value)
        case "int", int() | float() if value == int(value) and INT_MIN <= value <= INT_MAX:
            return int(value)
        case "float", int() | float():
            return float(value)
        case "string", str():
            return value.encode().decode()  # Half a surrogate pair is not text.
        case "list", list() | tuple():
            return [as_type(item, "string") for item in value]
        case "date" | "timestamp", str():
            return _convert(datetime.fromisoformat(value), type)
        case "timestamp", datetime():
            moment = (value if value.tzinfo else value.replace(tzinfo=_ZONE.get())).astimezone(UTC)
            return datetime.combine(moment.date(), moment.time(), UTC)
        case "timestamp", date():
            return _convert(datetime.combine(value, time()), type)
        case "date", datetime():
            if (moment := value.astimezone(UTC) if value.tzinfo else value).time() == time():
                return moment.date()
        case "date", date():
            return value
    raise ValueError


def as_json(value: Any) -> Any:
    """The JSON form of a value, which `as_type` reads back."""
    return value.isoformat() if isinstance(value, date) else value
