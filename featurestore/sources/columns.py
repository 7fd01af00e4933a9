"""Columns of cells, as Arrow arrays: making them from Python's objects, and reading them by a rule.

Canonical spellings are read in bulk, and so are formatted numbers and times that `read_value` shows how to make
canonical. Every other cell goes to `read_value`, once for each distinct value.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from functools import reduce
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import ARROW_TYPES, conform, flags, slots, whole
from featurestore.expr.nodes import Type
from featurestore.expr.values import EPOCH, FIRST_TIME, LAST_TIME, in_utc
from featurestore.sources.values import (
    EXACT_FLOATS,
    MARKERS,
    MICROSECONDS,
    Rule,
    UnreadableError,
    python_value,
    read_value,
)

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MICROSECOND, _DAY = timedelta(microseconds=1), 86_400 * 10**6
_FIRST, _LAST = (FIRST_TIME - EPOCH) // _MICROSECOND, (LAST_TIME - EPOCH) // _MICROSECOND
_WALL_TIME = pa.timestamp("us")
_ZERO, _NINE = b"09"
_FEWEST_FORMATTED = 100  # fewer values are read sooner one by one
_MOST_DIGITS = 25
_DAY_AND_CLOCK = (
    r"^(?P<day>[^:]*\d) (?P<hour>\d\d?)(?P<rest>:\d\d(?::[0-5]\d(?:\.\d{1,6})?)?)(?: ?(?P<half>[AaPp][Mm]))?$"
)
_ARROW_REFUSALS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


class CellError(ValueError):
    """The cell in `row`, counted from 0, does not fit its column's rule."""

    def __init__(self, row: int, cell: Any, advice: str) -> None:
        self.row, self.cell, self.advice = row, cell, advice


def shown(cell: Any) -> str:
    """A cell, short enough for a message."""
    if isinstance(cell, int) and cell.bit_length() > 200:
        return "a huge number"
    text = repr(cell) if isinstance(cell, str) else str(cell)
    return text if len(text) <= 62 else f"{text[:60]}..."


# Making columns


def type_of(type: pa.DataType) -> Type | None:
    """The type that holds values of an Arrow type, if one does."""
    kinds = pa.types
    if kinds.is_dictionary(type):
        return type_of(type.value_type)
    if kinds.is_integer(type) or (kinds.is_decimal(type) and type.scale <= 0):
        return "int"
    if kinds.is_floating(type) or kinds.is_decimal(type) or kinds.is_duration(type):
        return "float"
    if kinds.is_boolean(type):
        return "bool"
    if kinds.is_date(type):
        return "date"
    if kinds.is_timestamp(type):
        return "timestamp"
    if type in (pa.string(), pa.large_string(), pa.string_view(), pa.null(), pa.uuid()) or kinds.is_time(type):
        return "string"
    if kinds.is_list(type) or kinds.is_large_list(type) or kinds.is_fixed_size_list(type):
        return "list" if type_of(type.value_type) == "string" else None
    return None


def holds_number_lists(type: pa.DataType) -> bool:
    is_list = pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type)
    return bool(is_list and (pa.types.is_integer(type.value_type) or pa.types.is_floating(type.value_type)))


def simplified(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, in the simplest Arrow type that holds its values exactly. Of an object, only its presence is kept."""
    type, kinds = values.type, pa.types
    if kinds.is_dictionary(type):
        if type.value_type == pa.string_view():
            values = values.cast(pa.dictionary(type.index_type, pa.string()))
        return simplified(values.cast(values.type.value_type))
    if type in (pa.large_string(), pa.string_view()) or kinds.is_time(type):
        values = values.cast(pa.string())
    elif kinds.is_decimal(type) and type.bit_width < 128:
        values = values.cast(pa.decimal128(type.precision, type.scale))
    elif kinds.is_duration(type):
        values = pc.divide(values.cast(pa.int64()).cast(pa.float64(), safe=False), float(_PER_SECOND[type.unit]))
    elif type == pa.uuid():
        values = pa.array(map(python_value, values.to_pylist()), pa.string())
    elif kinds.is_struct(type):
        return pc.if_else(whole(values.is_valid()), pa.scalar({}, pa.struct([])), None)
    return whole(values)


def parts_of(values: pa.Array) -> list[pa.Array]:
    """The arrays of a column whose cells have several types: one for each type, NULL elsewhere. Else none."""
    return list(values.flatten()) if pa.types.is_struct(values.type) else []


def texts_in(values: pa.Array) -> pa.StringArray:
    """The cells that are text, with NULL in place of the others."""
    own = (part for part in parts_of(values) or [values] if part.type == pa.string())
    return next(own, None) or pa.nulls(len(values), pa.string())


def column_of(cells: Sequence[Any]) -> pa.Array:
    """Python's objects as an array. If they have several types each keeps its own, in one of its `parts_of`."""
    types = set(map(type, cells)) - {type(None)}
    if not types <= {str, bool, int, float, date, datetime, list, dict}:
        cells = list(map(python_value, cells))
        types = set(map(type, cells)) - {type(None)}
    if types == {dict}:
        return pa.array([cell if cell is None else {} for cell in cells], pa.struct([]))
    has_times = any(issubclass(type, datetime) for type in types)
    # Arrow would cut times down to dates, take a number for a time, or give one time's zone to the others.
    zones = {not getattr(cell, "tzinfo", None) for cell in cells if cell} if has_times else ()
    if (len(types) <= 1 or types == {int, float}) and len(zones) <= 1:
        with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
            return simplified(pa.array(cells, from_pandas=True))
    if len(types) > 1:
        kinds = sorted(types, key=str)
        parts = [column_of([cell if type(cell) is kind else None for cell in cells]) for kind in kinds]
        return _joined(parts)
    if list in types:
        return pa.array([cell and [item if item is None else printed(item) for item in cell] for cell in cells])
    if types == {int}:  # some need more than 64 bits
        with suppress(pa.ArrowException):
            return pa.array(cells, pa.decimal256(76))
    return pa.array([cell if cell is None else printed(cell) for cell in cells], pa.string())


def printed(cell: object) -> str:
    """Any object as text that Arrow can hold."""
    return str(Decimal(cell) if type(cell) is int else cell).encode(errors="backslashreplace").decode()


def _joined(parts: Sequence[pa.Array]) -> pa.Array:
    empty = reduce(pc.and_, (part.is_null() for part in parts))
    return pa.StructArray.from_arrays(parts, list(map(str, range(len(parts)))), mask=empty)


def bytes_of(values: pa.StringArray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the values, end to end, and the offsets that part them."""
    _, ends, data = values.buffers()
    offsets = np.frombuffer(ends, np.int32, len(values) + 1, 4 * values.offset)
    own = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return own, offsets - offsets[0] if offsets[0] else offsets


def _from_bytes(data: np.ndarray, offsets: np.ndarray, nulls_of: pa.Array) -> pa.StringArray:
    valid = np.packbits(flags(nulls_of.is_valid()), bitorder="little")
    return pa.StringArray.from_buffers(len(nulls_of), *map(pa.py_buffer, (offsets, data, valid)))


def shapes_of(values: pa.StringArray) -> pa.DictionaryArray:
    """The values with their digits as nines, but for a zero that opens a run. A million numbers have few shapes."""
    data, offsets = bytes_of(values)
    is_digit = data - _ZERO < 10
    follows_digit = np.append(False, is_digit)
    follows_digit[offsets] = False
    nines = np.maximum(data, (is_digit & (follows_digit[:-1] | (data != _ZERO))).view(np.uint8) * _NINE)
    return _from_bytes(nines, offsets, values).dictionary_encode()


def trimmed(values: pa.Array) -> pa.Array:
    """Text without its surrounding spaces, and NULL where nothing is left."""
    if parts := parts_of(values):
        return _joined(list(map(trimmed, parts)))
    if values.type != pa.string():
        return values
    data, offsets = bytes_of(values)
    # As signed numbers, the bytes of every space that Unicode knows are no greater than ASCII's.
    edges = (data.view(np.int8).take(edge, mode="clip") for edge in (offsets[:-1], offsets[1:] - 1))
    if len(data) and any(edge.min(initial=127) <= ord(" ") for edge in edges):
        values = pc.utf8_trim_whitespace(values)
    return _except(values, pc.equal(pc.binary_length(values), 0))


def without(values: pa.Array, unwanted: Any) -> pa.Array:
    """The values, with NULL in place of the `unwanted` ones, which are Python's forms of the array's type."""
    if not unwanted:
        return values
    if values.type == pa.float64():
        unwanted = [*unwanted, *(-number for number in unwanted if not number)]  # Arrow tells -0.0 from 0.0
    return _except(values, pc.is_in(values, pa.array(list(unwanted), values.type)))


def _except(values: pa.Array, mask: pa.BooleanArray) -> pa.Array:
    return pc.if_else(mask, None, values) if mask.true_count else values


# Reading columns


def read_column(values: pa.Array, rule: Rule) -> pa.Array:
    """`read_value` of each cell of a `simplified` array, in the Arrow form of the rule's type. Raises CellError."""
    if rule.type is None:
        return pa.nulls(len(values))
    if values.null_count == len(values):
        return pa.nulls(len(values), ARROW_TYPES[rule.type])
    if parts := parts_of(values):
        return pc.coalesce(*(read_column(part, rule) for part in parts))
    with suppress(*_ARROW_REFUSALS):
        if (read := _in_bulk(values, rule)) is not None:
            return without(read, rule.null_values)
    if pa.types.is_nested(values.type) or values.type == pa.float16():
        return pa.array(read_cells(values.to_pylist(), rule), ARROW_TYPES[rule.type])
    if pa.types.is_floating(values.type):
        values = _except(values, pc.is_nan(values))
    encoded = values.dictionary_encode()
    try:
        distinct = read_cells(encoded.dictionary.to_pylist(), rule)
    except CellError as error:
        error.row = pc.index(encoded.indices, error.row).as_py()
        raise
    return pa.array(distinct, ARROW_TYPES[rule.type]).take(encoded.indices)


def read_cells(cells: Sequence[Any], rule: Rule) -> list[Any]:
    """`read_value` of each of Python's objects. Raises CellError."""
    values = []
    try:
        for cell in cells:
            values.append(read_value(cell, rule))
    except UnreadableError as error:
        raise CellError(len(values), cells[len(values)], error.advice) from None
    return values


def _in_bulk(values: pa.Array, rule: Rule) -> pa.Array | None:
    """The values, if Arrow reads them just as `read_value` does. Otherwise None, or one of Arrow's errors."""
    assert rule.type
    found = type_of(values.type)
    match found, rule.type:
        case None, "list" if rule.accepts == "numbers" and holds_number_lists(values.type):
            return values.cast(pa.list_(pa.float64()), safe=False).cast(ARROW_TYPES["list"])
        case "string", "string":
            return trimmed(values) if rule.trimmed else values
        case "string", "int" | "float" | "date" | "timestamp":
            return _parse_text(without(values, rule.nulls), rule)
        case "int", "string" if rule.accepts != "text" and not rule.nulls and pa.types.is_integer(values.type):
            return values.cast(pa.string())
        case "int", "int":
            return values.cast(pa.int64())
        case "float", "int" if pa.types.is_floating(values.type):
            floats = _floats(values)
            return floats.cast(pa.int64()) if largest(floats) < EXACT_FLOATS else None
        case "int" | "float", "float":
            return _narrowed(_floats(values), rule.bits)
        case "int", "timestamp" if rule.epoch:
            counts = pc.multiply_checked(values.cast(pa.int64()), MICROSECONDS[rule.epoch])
            return counts.cast(ARROW_TYPES["timestamp"]) if _in_calendar(counts) else None
        case "date" | "timestamp", "timestamp":
            return _instants(values, rule.timezone)
    return values.cast(ARROW_TYPES[rule.type]) if found == rule.type else None


def largest(numbers: pa.Array) -> Any:
    """The greatest magnitude among some numbers, exactly."""
    if pa.types.is_float64(numbers.type):  # NumPy is several times faster. `fmax` passes over NaN, as Arrow does.
        return float(np.fmax.reduce(np.abs(numbers.to_numpy(zero_copy_only=False)), initial=0.0))
    return max(abs(end or 0) for end in pc.min_max(numbers).as_py().values())


def _floats(values: pa.Array) -> pa.Array:
    if pa.types.is_decimal(values.type):
        values = values.cast(pa.string())  # Arrow's direct cast does not round correctly
    return conform(pa.chunked_array([values]), "float").chunk(0)


def _narrowed(floats: pa.Array, bits: int | None) -> pa.Array | None:
    if bits is None:
        return floats
    fits = bits == 32 and largest(floats) <= float(np.finfo(np.float32).max)
    return floats.cast(pa.float32(), safe=False).cast(pa.float64()) if fits else None


def _parse_text(values: pa.StringArray, rule: Rule) -> pa.Array | None:
    # Markers and spaces are looked for throughout only if the first values have a marker, or if reading fails.
    head = values[:200]
    if without(head, MARKERS).null_count == head.null_count:
        with suppress(pa.ArrowInvalid):
            if (read := _parse_canonical(values, rule)) is not None:
                return read
    values = without(trimmed(values), (*MARKERS, *rule.nulls))
    with suppress(pa.ArrowInvalid):
        if (read := _parse_canonical(values, rule)) is not None:
            return read
    if rule.epoch or rule.type == "date" or len(values) < _FEWEST_FORMATTED:
        return None
    with suppress(CellError):  # the caller finds its row
        return (_parse_formatted_times if rule.type == "timestamp" else _parse_formatted_numbers)(values, rule)
    return None


def _parse_formatted_numbers(values: pa.StringArray, rule: Rule) -> pa.Array | None:
    """Numbers such as `$1,234.50`, from their digits. `read_value` says what each of their few shapes means."""
    shapes = shapes_of(values)
    spelled, mark = shapes.dictionary.to_pylist(), rule.decimal or "."
    meanings = read_cells(spelled, Rule("float", decimal=rule.decimal, currency=rule.currency))
    powers = ["e-2" if "%" in shape else "" for shape in spelled]
    for shape, power, meaning in zip(spelled, powers, meanings, strict=True):
        digits = re.sub(f"[^0-9{mark}]", "", shape).replace(",", ".")
        if (
            meaning is None
            or len(digits) > _MOST_DIGITS
            or digits.count(".") > 1
            or abs(meaning) != float(digits + power)
        ):
            return None

    data, offsets = bytes_of(values)
    is_digit = data - _ZERO < 10
    kept = is_digit | (data == ord(mark))
    ends = np.concatenate([[0], kept.cumsum(dtype=np.int32)]).astype(np.int32)
    plain = _from_bytes(np.where(is_digit, data, ord("."))[kept], ends[offsets], values)
    signs = pa.array(["-" if math.copysign(1, meaning) < 0 else "" for meaning in meanings])
    plain = pc.binary_join_element_wise(signs.take(shapes.indices), plain, pa.array(powers).take(shapes.indices), "")
    return _parse_canonical(plain, replace(rule, decimal="."))


def _parse_formatted_times(values: pa.StringArray, rule: Rule) -> pa.Array | None:
    """Times such as `25/03/2024 9:30 PM`, by way of ISO 8601. `read_value` says what each distinct day means."""
    parts = pc.extract_regex(values, _DAY_AND_CLOCK)
    if parts.null_count > values.null_count:
        return None
    day, hour, rest, half = parts.flatten()
    days, hours = day.dictionary_encode(), hour.cast(pa.int8())
    on_a_dial = pc.not_equal(half, "")
    if pc.and_(on_a_dial, pc.or_(pc.less(hours, 1), pc.greater(hours, 12))).true_count:
        return None
    afternoon = pc.if_else(pc.equal(pc.ascii_lower(half), "pm"), 12, 0)
    hours = pc.if_else(on_a_dial, pc.add(pc.if_else(pc.equal(hours, 12), 0, hours), afternoon), hours)
    midnights = [f"{text} 00:00" for text in days.dictionary.to_pylist()]
    meanings = read_cells(midnights, Rule("timestamp", date_order=rule.date_order))
    iso_days = pa.array([f"{meaning.date()}T" for meaning in meanings]).take(days.indices)
    iso = pc.binary_join_element_wise(iso_days, pc.ascii_lpad(hours.cast(pa.string()), 2, "0"), rest, "")
    return _parse_canonical(iso, rule)


def _parse_canonical(values: pa.StringArray, rule: Rule) -> pa.Array | None:
    if rule.epoch:
        return None if (counts := _parse_canonical(values, Rule("int"))) is None else _in_bulk(counts, rule)
    if rule.type == "timestamp":
        return None if (times := parse_iso(values)) is None else _instants(times, rule.timezone)
    if rule.type == "date":
        days = _cast(values, pa.date32())
        return days if _in_calendar(days.cast(_WALL_TIME).cast(pa.int64())) else None
    if rule.type == "int":
        return None if _holds(values, b"xX") else _cast(values, pa.int64())  # Arrow reads 0x1F
    if rule.decimal == ",":
        if _holds(values, b"."):
            return None
        values = pc.replace_substring(values, ",", ".")
    floats = _cast(values, pa.float64())
    return _narrowed(floats, rule.bits) if pc.all(pc.is_finite(floats), min_count=0).as_py() else None


def _holds(values: pa.StringArray, characters: bytes) -> bool:
    data, _ = bytes_of(values)
    return bool(data.max(initial=0) >= min(characters)) and any(character in data for character in characters)


def _cast(values: pa.StringArray, type: pa.DataType) -> pa.Array:
    values[:16].cast(type)  # Arrow is slow to fail on many values
    return values.cast(type)


def parse_iso(values: pa.StringArray) -> pa.Array | None:
    """The times, if all are in ISO 8601 and either all or none have a zone."""
    for type in (_WALL_TIME, ARROW_TYPES["timestamp"]):
        with suppress(pa.ArrowInvalid):
            times = _cast(values, type)
            return times if _in_calendar(times.cast(pa.int64())) else None
    return None


def _in_calendar(microseconds: pa.Array) -> bool:
    ends = pc.min_max(microseconds).as_py()
    return ends["min"] is None or bool(ends["min"] >= _FIRST and ends["max"] <= _LAST)


def _instants(times: pa.Array, timezone: str) -> pa.Array:
    """`in_utc` of each date or time. The offsets are Python's, since Arrow's know no summer time after 2037."""
    if timezone == "UTC" or getattr(times.type, "tz", None):
        return times.cast(ARROW_TYPES["timestamp"], safe=False)
    zone, valid = ZoneInfo(timezone), flags(times.is_valid())

    def offset_at(wall: int) -> int:
        moment = datetime(1970, 1, 1) + wall * _MICROSECOND
        return wall - (in_utc(moment, zone) - EPOCH) // _MICROSECOND

    walls = np.where(valid, slots(times.cast(_WALL_TIME, safe=False)), 0).clip(_FIRST, _LAST)
    days = pa.array(walls // _DAY).dictionary_encode()
    ends = [(offset_at(day * _DAY), offset_at((day + 1) * _DAY - 1)) for day in days.dictionary.to_pylist()]
    offsets, at_night = np.array(ends).reshape(-1, 2).T.take(days.indices.to_numpy(), axis=1)
    on_a_change = np.flatnonzero(offsets != at_night)
    distinct, which = np.unique(walls[on_a_change], return_inverse=True)
    offsets[on_a_change] = np.array(list(map(offset_at, distinct.tolist())), np.int64)[which]
    return pa.array(walls - offsets, ARROW_TYPES["timestamp"], mask=~valid)
