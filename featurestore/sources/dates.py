"""Dates and times as people write them: `2024-03-25T10:00Z`, `25/03/2024 10:00`, `Mar 25, 2024 10:00 AM`."""

import re
from contextlib import suppress
from datetime import date
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import ARROW_TYPES

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: n for n, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, 4, 9)}
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/](?:\d{4}|\d\d)|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[-/ ]?{_MONTH}\.?,?[-/ ]?|{_MONTH}\.?[-/ ]\d\d?(?:st|nd|rd|th)?,?[-/ ])"
    rf"(?:\d{{4}}|\d\d)|\d{{4}}[-/ ]{_MONTH}[-/ ]\d\d?"
)
# Both Python and Arrow read this pattern.
_MOMENT = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>{_DAY}|\d{{8}})"
    r"(?:(?:T|,? +| at )(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?"
    r"[ \x{202f}]?(?P<half>[ap]m)? ?(?P<zone>(?:Z|UTC|GMT)?(?:(?P<hours>[+-]\d\d):?(?P<minutes>\d\d)?)?))?$"
)
_PYTHON_MOMENT = re.compile(_MOMENT.replace(r"\x{202f}", "\u202f"), re.ASCII)
_ANY_ORDER = ("dmy", "mdy", "ymd")


@lru_cache(maxsize=4096)
def moment_type(shape: str) -> str | None:
    """`date` or `timestamp`, if the text is laid out as one."""
    if match := _PYTHON_MOMENT.match(shape):
        return "timestamp" if match["hour"] else "date"
    return None


@lru_cache(maxsize=2**16)
def _days(text: str) -> dict[str, date]:
    """The day that `text` means in each order that gives one. The order makes no difference to most spellings."""
    numbers = re.findall(r"\d+", text)
    if len(numbers) == 1:
        numbers = [text[:4], text[4:6], text[6:]]
    if name := re.search(_MONTH, text.lower()):
        day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
        numbers = [year, str(_MONTHS[name[0]]), day]
    days = {}
    for order in _ANY_ORDER:
        parts = dict(zip("ymd" if name or len(numbers[0]) == 4 else order, numbers, strict=True))
        if len(parts["y"]) > 1 and len(parts["d"]) <= 2:
            with suppress(ValueError):
                days[order] = date(_year(parts["y"]), int(parts["m"]), int(parts["d"]))
    return days


def _year(digits: str) -> int:
    """Two digits mean 1969 to 2068, as they do to POSIX."""
    return int(digits) if len(digits) == 4 else 1969 + (int(digits) - 69) % 100


def read_iso(values: pa.StringArray) -> pa.Array | None:
    """The quick way, for ISO 8601 that has a zone throughout or nowhere."""
    for type in (pa.timestamp("us"), ARROW_TYPES["timestamp"]):
        with suppress(pa.ArrowInvalid):
            values[:16].cast(type)  # Arrow is slow to fail on many values
            return values.cast(type)
    return None


def order_facts(values: pa.StringArray) -> dict[str, int]:
    """What these dates show of their order, with the first row to show each. One that cannot exist is `string`."""
    if read_iso(values) is not None:
        return {}
    parts = pc.extract_regex(values, _MOMENT)
    days = pc.struct_field(parts, "day")
    firsts: dict[str, str] = {}
    for text in pc.unique(days).drop_null().to_pylist():
        meanings = _days(text)
        if not meanings:
            firsts.setdefault("string", text)
        elif len(set(meanings.values())) > 1 or not {"dmy", "mdy"} <= meanings.keys():
            firsts.setdefault(f"order:{' '.join(meanings)}", text)
    facts = {fact: pc.index(days, text).as_py() for fact, text in firsts.items()}
    if len(impossible := np.flatnonzero(_clock(parts) < 0)):
        facts.setdefault("string", int(impossible[0]))
    return facts


def read_moments(values: pa.StringArray, order: str | None, timezone: str) -> pa.Array:
    """The values as UTC times. Raises ValueError unless every one is a date or a time."""
    if (quick := read_iso(values)) is not None:
        return in_utc(quick, timezone)
    parts = pc.extract_regex(values, _MOMENT)
    clock = _clock(parts)
    if parts.null_count > values.null_count or (clock < 0).any():
        raise ValueError("not a time")
    texts = pc.struct_field(parts, "day").dictionary_encode()
    days = pa.array([_day(text, order) for text in texts.dictionary.to_pylist()], pa.date32()).take(texts.indices)
    local = pc.add(days.cast(pa.timestamp("us")), pa.array(clock, pa.duration("us")))
    west = pc.starts_with(pc.struct_field(parts, "hours"), "-").fill_null(False).to_numpy(zero_copy_only=False)
    offset = (60 * _number(parts, "hours") + _number(parts, "minutes")) * np.where(west, -60_000_000, 60_000_000)
    zoned = in_utc(pc.subtract(local, pa.array(offset, pa.duration("us"))), "UTC")
    return pc.if_else(pc.equal(pc.struct_field(parts, "zone"), ""), in_utc(local, timezone), zoned)


def _day(text: str, order: str | None) -> date:
    meanings = _days(text)
    if order in meanings:
        return meanings[order]
    if len(set(meanings.values())) == 1 and (not order or {"dmy", "mdy"} <= meanings.keys()):
        return next(iter(meanings.values()))
    raise ValueError(text)


def _clock(parts: pa.StructArray) -> np.ndarray:
    """Microseconds since midnight, or -1 for a time that no clock shows."""
    hour, minute, second = (_number(parts, name) for name in ("hour", "minute", "second"))
    half = pc.utf8_lower(pc.struct_field(parts, "half")).fill_null("")
    am, pm = (pc.equal(half, name).to_numpy(zero_copy_only=False) for name in ("am", "pm"))
    hour = np.where(am & (hour == 12), 0, hour + 12 * (pm & (hour < 12)))
    fraction = pc.utf8_slice_codeunits(pc.utf8_rpad(pc.struct_field(parts, "fraction"), 6, "0"), 0, 6)
    clock = ((hour * 60 + minute) * 60 + second) * 10**6 + fraction.cast(pa.int64()).fill_null(0).to_numpy()
    return np.where((clock <= 86_400 * 10**6) & (minute < 60) & (second <= 60), clock, -1)


def _number(parts: pa.StructArray, name: str) -> np.ndarray:
    digits = pc.utf8_lpad(pc.utf8_ltrim(pc.struct_field(parts, name), "+-"), 1, "0")
    return np.asarray(digits.cast(pa.int64()).fill_null(0))


def in_utc(times: pa.Array, timezone: str) -> pa.Array:
    """Dates or times as instants. Those with no zone of their own are in `timezone`."""
    if timezone != "UTC" and not getattr(times.type, "tz", None):
        local = times.cast(pa.timestamp("us"), safe=False)
        times = pc.assume_timezone(local, timezone, ambiguous="earliest", nonexistent="latest")
    return times.cast(ARROW_TYPES["timestamp"], safe=False)
