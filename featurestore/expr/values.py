"""The one Python form of each type, its JSON form, and the one meaning of a date or a time that is written as text.

Formula literals, settings and arguments are read here. `sources.values` builds on it to read data.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from featurestore.errors import UnsuitableError
from featurestore.expr.nodes import Type

INT_MIN, INT_MAX = -(2**63), 2**63 - 1
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FIRST_TIME, LAST_TIME = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
FLAG_PAIRS = {"true": "false", "t": "f", "yes": "no", "y": "n"}
FLAGS = dict.fromkeys([*FLAG_PAIRS, "1"], True) | dict.fromkeys([*FLAG_PAIRS.values(), "0"], False)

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
_NUMBERS_SHOWN = 3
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
    """`value` in the Python form of `type`. Dates and times may be text. Nothing is lost, but NaN is NULL."""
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
            return as_date(parse_time(value)) if type == "date" else in_utc(parse_time(value), _ZONE.get())
        case "timestamp", date():
            return in_utc(value, _ZONE.get())
        case "date", date():
            return as_date(value)
    raise ValueError


def as_json(value: Any) -> Any:
    """The JSON form of a value, which `as_type` reads back. Of a fitted table's bytes, only the size is given."""
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return value.isoformat() if isinstance(value, date) else value


def abridged(cell: Any) -> Any:
    """The JSON form of a fitted table's cell, for people: a long list of numbers becomes text that gives its start."""
    if isinstance(cell, list) and len(cell) > _NUMBERS_SHOWN and isinstance(cell[0], float):
        return f"{', '.join(f'{number:.4g}' for number in cell[:_NUMBERS_SHOWN])} and {len(cell) - _NUMBERS_SHOWN} more"
    return as_json(cell)


# Dates and times

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/](?:\d{4}|\d\d)|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH}\.?,?[-/ ]?|{_MONTH}\.?[-/ ]\d\d?(?:st|nd|rd|th)?,?[-/ ])"
    rf"(?:\d{{4}}|\d\d)|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?|\d{{8}}"
)
_HOUR, _SIXTY = r"(?:[01]\d|2[0-3])", r"[0-5]\d"
_CLOCK = (
    rf"(?:T|,? +| at )(?:(?:\d|{_HOUR}):{_SIXTY}(?::(?:{_SIXTY}|60)(?:[.,]\d+)?)?|24:00(?::00)?)"
    rf"|[T ]{_HOUR}|T{_HOUR}{_SIXTY}(?:{_SIXTY}(?:[.,]\d+)?)?"
)
# Both Python and Arrow read this pattern.
TIME_PATTERN = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>{_DAY})"
    rf"(?:(?P<clock>{_CLOCK})[ \u202f]?(?P<half>[ap]m)? ?"
    rf"(?P<zone>(?:Z|UTC|GMT)?(?:[+-]{_HOUR}(?::?{_SIXTY}(?::{_SIXTY})?)?)?))?$"
).replace(r"\u202f", "\N{NARROW NO-BREAK SPACE}")
_ISO = re.compile(rf"\d{{4}}-\d\d-\d\d([T ]{_HOUR}:\d\d:{_SIXTY}(\.\d{{1,6}})?(Z|[+-]{_HOUR}:{_SIXTY})?)?", re.ASCII)
# PostgreSQL's words for the ends of time.
ENDLESS = {"infinity": LAST_TIME, "-infinity": FIRST_TIME}


class AmbiguousError(ValueError):
    """Text has several meanings. The argument names the source's setting that chooses one."""


@cache
def _time_pattern() -> re.Pattern[str]:
    return re.compile(TIME_PATTERN, re.ASCII)


def match_time(text: str) -> re.Match[str] | None:
    """The `day`, `clock`, `half` of the day and `zone` of text that is laid out as a date or a time."""
    return _time_pattern().fullmatch(text)


def parse_time(text: str, order: str | None = None) -> datetime:
    """The time that text such as `2024-03-25T10:00Z`, `25/03/2024` or `Mar 25, 2024 10:00 AM` spells.

    It has a zone only if the text has one. `order`, such as `dmy`, is needed only where the text does not show it.
    Raises ValueError.
    """
    if _ISO.fullmatch(text):
        return datetime.fromisoformat(text)
    if text in ENDLESS:
        return ENDLESS[text]
    if not (match := match_time(text)):
        raise ValueError(text)
    midnight = datetime.combine(_day(match["day"], order), time(), _zone(match["zone"]))
    try:
        return midnight + _since_midnight(match["clock"] or "0", (match["half"] or "").lower())
    except OverflowError:  # 24:00 on the calendar's last day
        return LAST_TIME


@lru_cache(maxsize=2**16)
def days_by_order(text: str) -> dict[str, date]:
    """The day that `text` means in each order that gives one. The order makes no difference to most spellings."""
    numbers = re.findall(r"\d+", text)
    if name := re.search(_MONTH, text.lower()):
        day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
        numbers = [year, str(_MONTHS[name[0]]), day]
    elif len(numbers) == 1:
        numbers = [text[:4], text[4:6], text[6:]]
    days = {}
    for order in ("dmy", "mdy", "ymd"):
        parts = dict(zip("ymd" if name or len(numbers[0]) == 4 else order, numbers, strict=True))
        if len(parts["y"]) > 1 and len(parts["d"]) <= 2:
            with suppress(ValueError):
                days[order] = date(_year(parts["y"]), int(parts["m"]), int(parts["d"]))
    return days


def _year(digits: str) -> int:
    """Two digits mean 1969 to 2068, as they do to POSIX."""
    return int(digits) if len(digits) == 4 else 1969 + (int(digits) - 69) % 100


@lru_cache(maxsize=2**16)
def _day(text: str, order: str | None) -> date:
    meanings = days_by_order(text)
    if order in meanings:
        return meanings[order]
    days = set(meanings.values())
    if len(days) == 1 and (not order or {"dmy", "mdy"} <= meanings.keys()):
        return days.pop()
    raise AmbiguousError("date_order") if days and not order else ValueError(text)


@lru_cache(maxsize=2**12)
def _since_midnight(clock: str, half: str) -> timedelta:
    whole, _, fraction = clock.lstrip(", ").replace(",", ".").partition(".")
    hour, minute, second, *_ = (*map(int, re.findall(r"\d\d?", whole)), 0, 0)
    if half and hour <= 12:
        hour = hour % 12 + 12 * (half == "pm")
    return timedelta(0, (hour * 60 + minute) * 60 + second, int(fraction[:6].ljust(6, "0")))


@lru_cache(maxsize=256)
def _zone(text: str | None) -> tzinfo | None:
    if not text:
        return None
    offset = _since_midnight(f"{text} 0", "")
    return timezone(-offset if "-" in text else offset)


def in_utc(moment: date, zone: tzinfo = UTC) -> datetime:
    """The instant of a time, or of a date's midnight. One that has no zone of its own is in `zone`.

    A time that the clocks showed twice is its first occurrence, and one that they skipped is the moment when they
    jumped. One that its offset takes past the calendar's end, as with a placeholder of 9999-12-31, stops there.
    """
    if not isinstance(moment, datetime):
        moment = datetime.combine(moment, time())
    offset = moment.utcoffset()
    if not offset and (offset is not None or zone is UTC):
        return datetime.combine(moment.date(), moment.time(), UTC)  # a plain datetime, even from one of pandas'
    wall = datetime.combine(moment.date(), moment.time().replace(fold=0))
    if offset is None:
        # Only in a gap is the offset before a change, which `fold=0` gives, the smaller of the two.
        while (offset := zone.utcoffset(wall)) < zone.utcoffset(wall.replace(fold=1)):  # type: ignore[operator]
            wall = wall.replace(second=0, microsecond=0) + timedelta(minutes=1)
    try:
        return (wall - offset).replace(tzinfo=UTC)  # type: ignore[operator]
    except OverflowError:
        return FIRST_TIME if wall.year == 1 else LAST_TIME


def as_date(moment: date) -> date:
    """A date, or the day of a time that is midnight on its own clock. Raises ValueError for any other time."""
    if not isinstance(moment, datetime):
        return moment
    if moment.time() != time() and moment != LAST_TIME:
        raise ValueError(moment)
    return moment.date()
