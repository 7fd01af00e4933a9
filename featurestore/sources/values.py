"""The one reader of values: what a cell or a field means, given its column's rule.

Files, frames and requests all come here. `columns` has quicker ways to the same results, for canonical spellings.
"""

import json
import math
import re
import struct
from ast import literal_eval
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo

from featurestore.expr.nodes import Type
from featurestore.expr.values import EPOCH, FLAGS, INT_MAX, INT_MIN, AmbiguousError, as_date, in_utc, parse_time, plain

# These mean missing wherever text is not expected.
MARKERS = (
    *("NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "Null", "None", "NaN", "nan", "NaT", "\\N"),
    *("#DIV/0!", "#VALUE!", "#NUM!", "#REF!", "#NAME?"),
    *("inf", "-inf", "Inf", "-Inf", "Infinity", "-Infinity"),
)
EXACT_FLOATS = 2**53  # A float this large may be a neighbouring integer, rounded.
MICROSECONDS = {"unix_s": 10**6, "unix_ms": 10**3}
_MISSING = frozenset(("", *MARKERS))
_FLAGS = FLAGS | {"1.0": True, "0.0": False}
_NOUNS: dict[Type | None, str] = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "date": "a date such as 2026-01-31",
    "timestamp": "a time such as 2026-01-31T09:30:00Z",
    "list": "a list of text",
}


@dataclass(frozen=True)
class Rule:
    """How one column's cells become values. A snapshot records it, so that new rows are read in the same way.

    A `decimal` or a `date_order` of None means that training did not show one: each value must then show its own.
    """

    type: Type | None = None
    decimal: str | None = None
    currency: str | None = None  # the one sign that numbers may carry, which may be `%`
    date_order: str | None = None
    timezone: str = "UTC"
    epoch: str | None = None  # `unix_s` or `unix_ms`, if numbers are times
    bits: int | None = None  # 16 or 32, if training's floats were that narrow
    nulls: tuple[str, ...] = ()
    # Whether `nulls` is all that a text column treats as missing, whatever the rest of the source does.
    only_nulls: bool = False
    # Whether spaces around text are dropped, and empty text is NULL.
    trimmed: bool = False
    # What a text column takes besides text. The number 1234 cannot say whether it was once `01234`.
    # A list that takes only `numbers` holds each as the shortest text that gives it back, for `unpack` to read.
    accepts: Literal["anything", "integers", "text", "numbers"] = "anything"
    # Categories, such as `None`, that pandas turns into NaN when it reads a file.
    words: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        changed = {name: value for name, usual in _DEFAULTS.items() if (value := getattr(self, name)) != usual}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}

    @classmethod
    def from_json(cls, recorded: Mapping[str, Any]) -> Self:
        return cls(**{**recorded, **{name: tuple(recorded.get(name, ())) for name in ("nulls", "words")}})

    @property
    def wanted(self) -> str:
        """What a value must be, in a message's words."""
        ways = {"decimal mark": self.decimal, "sign": self.currency, "date order": self.date_order, "type": self.epoch}
        return _NOUNS[self.type] + "".join(f", with {way} '{setting}'" for way, setting in ways.items() if setting)

    @cached_property
    def null_numbers(self) -> frozenset[int | float]:
        """The `nulls` that are numbers, exactly."""
        numbers = (marker for marker in self.nulls if _PLAIN_NUMBER.fullmatch(marker))
        return frozenset(int(marker) if marker.lstrip("+-").isdigit() else float(marker) for marker in numbers)

    @cached_property
    def null_values(self) -> frozenset[Any]:
        """The `nulls` as values of the column's type, so that a marker is found however it is written."""
        if self.type in (None, "bool", "list"):
            return frozenset()
        found = set()
        for marker in self.nulls:
            for rule in (self, replace(self, decimal=".")):
                with suppress(ValueError, ArithmeticError):
                    found.add(_READERS[self.type](marker, rule))
                    break
        return frozenset(found - {None})


_DEFAULTS = {each.name: each.default for each in fields(Rule)}


class UnreadableError(ValueError):
    """A value does not fit its rule. `advice` is a sentence that gives the way out, if there is a particular one."""

    def __init__(self, advice: str = "") -> None:
        super().__init__(advice)
        self.advice = advice


def read_value(given: Any, rule: Rule) -> Any:
    """`given` in the Python form of the rule's type, or None if it is missing. Raises UnreadableError."""
    try:
        value = python_value(given)
        if value is None or rule.type is None:
            return None
        if isinstance(value, str):
            text = value if rule.type == "string" and not rule.trimmed else value.strip()
            if text in rule.nulls or (text in _MISSING if rule.type != "string" else rule.trimmed and not text):
                return None
            value = text
        elif isinstance(value, float) and not math.isfinite(value):
            if rule.words and math.isnan(value):
                raise UnreadableError(lost_word_advice(rule))
            return None
        elif rule.nulls and type(value) in (int, float, Decimal) and value in rule.null_numbers:
            return None
        read = _READERS[rule.type](value, rule)
    except UnreadableError:
        raise
    except AmbiguousError as error:
        raise UnreadableError(f"It can be read in more than one way. Set the source's `{error}`.") from None
    except (ValueError, ArithmeticError):
        raise UnreadableError from None
    return None if rule.null_values and read in rule.null_values else read


def lost_word_advice(rule: Rule) -> str:
    return (
        f"In training, {rule.words[0]!r} was a category, and pandas reads that as NaN. Pass the file itself, read it "
        "with `keep_default_na=False`, or give None for a missing value. If it means missing, list it under `nulls`."
    )


def python_value(value: Any) -> Any:
    """A value from NumPy, pandas or a database as a built-in one. A duration is seconds, and a time of day is text."""
    kind = type(value).__name__
    if kind in ("str", "int", "float", "NoneType"):
        return value
    if kind in ("NAType", "NaTType"):
        return None
    if kind in ("datetime64", "timedelta64"):
        value = value.astype(f"{kind}[us]")
    value = plain(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, time):
        return value.isoformat("microseconds")
    if isinstance(value, Decimal) and not value.is_finite():
        return None
    return str(value) if kind in ("UUID", "Interval", "Period") else value


def as_text(value: Any) -> str:
    """The one spelling of a value. pandas turns integers into floats when one is missing, so 7.0 is `7`."""
    match value:
        case str():
            return value.encode().decode()  # half a surrogate pair is not text
        case bool():
            return str(value).lower()
        case float() if abs(value) >= EXACT_FLOATS:
            raise UnreadableError("A float so large has lost its last digits. Give it as text or as an integer.")
        case int() | float() | Decimal() if value == int(value):
            return str(int(value))
        case float():
            return repr(value)
        case Decimal():
            return f"{value:f}".rstrip("0")
        case datetime():
            return value.isoformat(" ", "microseconds")
        case date():
            return value.isoformat()
        case bytes():
            return value.decode()
    raise ValueError(value)


def _read_text(value: Any, rule: Rule) -> str:
    if not isinstance(value, str) and rule.accepts != "anything":
        is_integer = type(value) in (int, float, Decimal) and value == int(value)
        if rule.accepts == "text" or not is_integer:
            raise UnreadableError(
                "Its spelling, such as a leading zero, may have been lost. Give it as text: in pandas, `dtype=str`."
            )
    return as_text(value)


def _read_int(value: Any, rule: Rule) -> int:
    number = _number(value, rule)
    is_exact = not isinstance(number, float) or abs(number) < EXACT_FLOATS
    if is_exact and INT_MIN <= number <= INT_MAX and number == int(number):
        return int(number)
    raise ValueError(value)


def _read_float(value: Any, rule: Rule) -> float | None:
    number = float(_number(value, rule))
    if rule.bits:
        code = "<f" if rule.bits == 32 else "<e"
        (number,) = struct.unpack(code, struct.pack(code, number))
    return number if math.isfinite(number) else None


def _read_flag(value: Any, _: Rule) -> bool:
    if (flag := _FLAGS.get(as_text(value).lower())) is None:
        raise ValueError(value)
    return flag


def _read_date(value: Any, rule: Rule) -> date:
    return as_date(value if isinstance(value, date) else parse_time(as_text(value), rule.date_order))


def _read_timestamp(value: Any, rule: Rule) -> datetime:
    is_number = type(value) in (int, float, Decimal) or (isinstance(value, str) and _PLAIN_NUMBER.fullmatch(value))
    if is_number and rule.epoch:
        if not abs(count := Decimal(str(value))) < EXACT_FLOATS:
            raise ValueError(value)
        return EPOCH + timedelta(microseconds=math.floor(count * MICROSECONDS[rule.epoch]))
    if is_number and len(as_text(value)) != len("20260131"):
        raise UnreadableError("For a time counted from 1970, give the column the type `unix_s` or `unix_ms`.")
    moment = value if isinstance(value, date) else parse_time(as_text(value), rule.date_order)
    return in_utc(moment) if rule.timezone == "UTC" else in_utc(moment, ZoneInfo(rule.timezone))


def _read_list(value: Any, rule: Rule) -> list[str | None]:
    items = _parse_list(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        raise ValueError(value)
    spell = _number_as_text if rule.accepts == "numbers" else as_text
    return [None if item is None or item != item else spell(item) for item in map(python_value, items)]


def _number_as_text(item: Any) -> str:
    if isinstance(item, bool) or not isinstance(item, int | float | Decimal | str):
        raise UnreadableError("Each item of this list must be a number.")
    return item if isinstance(item, str) else repr(float(item))


def _parse_list(text: str) -> object:
    """A list as JSON or Python writes it."""
    for parse in (json.loads, literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    raise ValueError(text)


_READERS: dict[Type | None, Callable[[Any, Rule], Any]] = {
    "string": _read_text,
    "int": _read_int,
    "float": _read_float,
    "bool": _read_flag,
    "date": _read_date,
    "timestamp": _read_timestamp,
    "list": _read_list,
}

# Numbers as people write them: `1234.5`, `1.234,5`, `$1,234.50`, `1 234`, `(12.00)`, `7%`.

_PLAIN_NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_CURRENCIES = "$\xa2-\xa5\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20c0\ufdfc\uff04\uffe0\uffe1\uffe5\uffe6"
_SIGN = re.compile(rf"(?:^|(?<=^[+-]) ?)[A-Z]{{0,2}}[{_CURRENCIES}]\s?|\s?[{_CURRENCIES}%]$")
_BY_DECIMAL_MARK = {
    decimal: re.compile(
        rf"[+-]?(?=[{decimal}]?\d)"
        rf"(\d*|[1-9]\d{{0,2}}(?P<mark>[{thousands}{_SPACES}])(\d{{3}}(?P=mark))*\d{{3}}|[1-9]\d?(,\d\d)+,\d{{3}}{indian})"
        rf"([{decimal}]\d*)?([eE][+-]?\d+)?",
        re.ASCII,
    )
    for decimal, thousands, indian in ((".", ",", ""), (",", ".", "(?!)"))
}
_TO_PLAIN = {".": str.maketrans("", "", f",{_SPACES}"), ",": str.maketrans(",", ".", f".{_SPACES}")}


def number_readings(text: str) -> tuple[dict[str, str], str]:
    """The plain spelling of a number under each decimal mark that fits it, and its currency or percent sign."""
    text, sign = text.replace("\N{MINUS SIGN}", "-"), ""
    # Accountants bracket a loss, but a bare (212) is more likely an area code.
    if text.startswith("(") and text.endswith(")") and not text[1:-1].isdigit():
        text = f"-{text[1:-1]}"
    elif text.endswith("-") and not text.startswith("-"):
        text = f"-{text[:-1]}"
    if found := _SIGN.search(text):
        text, sign = text[: found.start()] + text[found.end() :], found[0].strip()
    marks = (mark for mark, pattern in _BY_DECIMAL_MARK.items() if pattern.fullmatch(text))
    return {mark: text.translate(_TO_PLAIN[mark]) for mark in marks}, sign


def _number(value: Any, rule: Rule) -> int | float | Decimal:
    if isinstance(value, int | float | Decimal):
        return value
    if not isinstance(value, str):
        raise ValueError(value)
    if rule.decimal != "," and _PLAIN_NUMBER.fullmatch(value):
        return Decimal(value)
    readings, sign = number_readings(value)
    fitting = {spelling for mark, spelling in readings.items() if rule.decimal in (None, mark)}
    if not fitting:
        raise ValueError(value)
    if sign and sign != rule.currency:
        raise UnreadableError(f"The column's other numbers have no sign {sign!r}.")
    if len(fitting) > 1:
        raise AmbiguousError("decimal")
    number = Decimal(fitting.pop())
    return number.scaleb(-2) if sign == "%" else number
