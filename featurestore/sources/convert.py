"""Turns a column's cells into values of its type, exactly or not at all."""

from ast import literal_eval
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.nodes import TEMPORAL, Type
from featurestore.sources.dates import in_utc, read_moments
from featurestore.sources.facts import MARKERS, TRUE_FALSE, Sighting
from featurestore.sources.numbers import read_numbers
from featurestore.sources.rules import Rule
from featurestore.sources.survey import type_of

_FAILURES = (ValueError, pa.ArrowNotImplementedError, pa.ArrowTypeError)
_NOUNS: dict[Type | None, str] = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "date": "a date",
    "timestamp": "a time",
    "list": "a list",
}


def convert(name: str, values: pa.Array, rule: Rule, place: Callable[[int], str]) -> pa.Array:
    """The values in the Arrow form of the rule's type. The first that does not fit is refused."""
    with suppress(*_FAILURES):
        return _convert(values, rule)
    start, stop = 0, len(values)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            _convert(values[start:middle], rule)
            start = middle
        except _FAILURES:
            stop = middle
    ways = {"decimal mark": rule.decimal, "currency": rule.currency, "date order": rule.date_order}
    how = "".join(f", with {way} '{setting}'" for way, setting in ways.items() if setting)
    found = Sighting(1, str(values[start]), place(start))
    raise DataError(
        f"column '{name}' holds {found}, which is not {_NOUNS[rule.type]}{how}. "
        "Correct the value, or change the source's `types` or `nulls`."
    )


def without(values: pa.Array, markers: tuple[str, ...]) -> pa.Array:
    """The values, with NULL in place of the markers."""
    if markers and values.type == pa.string():
        missing = pc.is_in(values, pa.array(markers))
    elif markers and type_of(values.type) in ("int", "float"):
        numbers = [float(marker) for marker in markers if marker.lstrip("-").replace(".", "", 1).isdecimal()]
        missing = pc.is_in(values.cast(pa.float64(), safe=False), pa.array(numbers, pa.float64()))
    else:
        return values
    return pc.if_else(missing, None, values) if missing.true_count else values


def _convert(values: pa.Array, rule: Rule) -> pa.Array:
    if rule.type is None:
        return pa.nulls(len(values))
    values = without(values, rule.nulls)
    if values.null_count == len(values):
        return pa.nulls(len(values), ARROW_TYPES[rule.type])
    if values.type == pa.string() and rule.type != "string":
        values = _read(values, rule)
    else:
        values = _recast(values, rule.type, rule.timezone)
    return conform(pa.chunked_array([values]), rule.type).chunk(0)


def _read(values: pa.StringArray, rule: Rule) -> pa.Array:
    # Markers are looked for throughout only if the first values have one, or if reading fails.
    head = values[:200]
    if without(head, MARKERS).null_count == head.null_count:
        with suppress(ValueError):
            return _parse(values, rule)
    values = pc.utf8_trim_whitespace(values)
    return _parse(without(values, ("", *MARKERS)), rule)


def _parse(values: pa.StringArray, rule: Rule) -> pa.Array:
    if rule.type in ("int", "float"):
        return read_numbers(values, ARROW_TYPES[rule.type], rule.decimal or ".", rule.currency)
    if rule.type == "timestamp":
        return read_moments(values, rule.date_order, rule.timezone)
    if rule.type == "date":
        return _recast(read_moments(values, rule.date_order, "UTC"), "date", "UTC")
    if rule.type == "bool":
        return _flags(values)
    return _lists(values)


def _flags(values: pa.StringArray) -> pa.Array:
    with suppress(pa.ArrowInvalid):
        values[:16].cast(pa.bool_())  # Arrow is slow to fail on many values
        return values.cast(pa.bool_())
    true, false = [*TRUE_FALSE, "1", "1.0"], [*TRUE_FALSE.values(), "0", "0.0"]
    positions = pc.index_in(pc.utf8_lower(values), pa.array(true + false))
    if positions.null_count > values.null_count:
        raise ValueError("not a flag")
    return pc.less(positions, len(true))


def _lists(values: pa.StringArray) -> pa.Array:
    """Lists written as JSON or Python writes them."""
    texts = values.dictionary_encode()
    try:
        lists = [literal_eval(text) for text in texts.dictionary.to_pylist()]
    except (SyntaxError, TypeError, RecursionError, MemoryError):
        raise ValueError("not a list") from None
    if not all(isinstance(items, list) for items in lists):
        raise ValueError("not a list")
    return pa.array([list(map(str, items)) for items in lists], ARROW_TYPES["list"]).take(texts.indices)


def _recast(values: pa.Array, type: Type, timezone: str) -> pa.Array:
    """Values that already have a type, as another that loses nothing."""
    found = type_of(values.type)
    if found == "float":
        values = conform(pa.chunked_array([values]), "float").chunk(0)
    if type == "string" and found == "float":
        # pandas turns integers into floats when one is missing, and 7.0 should then be the text `7`.
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        digits = values.cast(pa.int64(), safe=False).cast(pa.string())
        return pc.if_else(whole, digits, values.cast(pa.string()))
    if type == "bool" and found in ("int", "float"):
        return _flags(values.cast(pa.string()))
    if type in TEMPORAL and found == "int":
        return _parse(values.cast(pa.string()), Rule(type, timezone=timezone))
    if type == "timestamp" and found in TEMPORAL:
        return in_utc(values, timezone)
    if type == "date" and found == "timestamp":
        if pc.any(pc.not_equal(pc.floor_temporal(values, unit="day"), values)).as_py():
            raise ValueError("a time of day")
    elif found != type and type != "string" and not (type in ("int", "float") and found in ("int", "float", "bool")):
        raise ValueError("another type")
    return values
