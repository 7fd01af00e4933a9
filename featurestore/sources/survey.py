"""Gathers the facts of a column from every one of its values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.nodes import Type
from featurestore.sources.dates import moment_type, order_facts, read_iso
from featurestore.sources.facts import MARKERS, TRUE_FALSE, Facts, Sighting, merge
from featurestore.sources.numbers import bytes_of, number_facts, shapes

_WORDS = {*TRUE_FALSE, *TRUE_FALSE.values()}
_MARKERS_BY_SHAPE = {marker.replace("0", "9"): marker for marker in MARKERS}
# By byte, whether a marker or a code of capital letters can start with it.
_STARTS_MARKER = np.isin(np.arange(256), [*range(ord("A"), ord("Z") + 1), *(marker.encode()[0] for marker in MARKERS)])
_NINES = str.maketrans("12345678", "9" * 8)
_LONGEST_NUMBER = 400
_SURELY_FINITE = 300  # digits
_PLAIN_FLOAT = ("float", "decimal:.")
_Keep = Callable[[pa.Array], None]
_Found = Iterator[tuple[str, int, int]]  # a fact, how often it was seen, and its first row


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
        return "list" if type_of(type.value_type) not in (None, "list") else None
    return None


def typed_facts(type: pa.DataType) -> Facts:
    """The facts that an Arrow type shows by itself."""
    if type == pa.null():
        return {}
    return {type_of(type) or "odd": Sighting(1, f"values of type {type}", "by its schema")}


def survey(values: pa.Array, is_text: bool, place: Callable[[int], str], keep: _Keep) -> Facts:
    """The facts of one batch of a column. With `is_text`, its strings may spell values of any type.

    If they had to be parsed as floats, `keep` is given those.
    """
    if not (is_text and values.type == pa.string()):
        if type_of(values.type) == "int" and not _casts(values, pa.int64()):
            return {"long": Sighting(len(values), str(pc.max(values)), "its largest value")}
        return typed_facts(values.type)
    found = _find_facts(values, keep)
    return merge({fact: Sighting(times, values[row].as_py()[:100], place(row))} for fact, times, row in found)


def _casts(values: pa.Array, type: pa.DataType) -> bool:
    try:
        values.cast(type)
    except pa.ArrowInvalid:
        return False
    return True


def _facts_of(value: str) -> tuple[str, ...]:
    return _facts_of_shape(value.translate(_NINES)) if len(value) <= _LONGEST_NUMBER else ("string",)


@lru_cache(maxsize=2**14)
def _facts_of_shape(shape: str) -> tuple[str, ...]:
    if marker := _MARKERS_BY_SHAPE.get(shape.replace("0", "9")):
        return (f"marker:{marker}",)
    code = ("code",) if len(shape) == 2 and shape.isalpha() and shape.isupper() else ()
    if shape.lower() in _WORDS:
        return ("bool", f"word:{shape.lower()}", *code)
    return number_facts(shape) or (moment_type(shape) or "string", *code)


def _find_facts(values: pa.StringArray, keep: _Keep) -> _Found:
    """The first values choose the cheapest survey that is likely to succeed. Each looks at every value."""
    head = _first_values(values)
    if head and (facts := _plain_facts(values, head[0], keep)):
        first = _first_row(values, head[0])
        yield from ((fact, len(values) - values.null_count, first) for fact in facts)
    elif 2 * len(texts := [value for value in head if "string" in _facts_of(value)]) > len(head):
        yield from _text_facts(values, texts[0])
    else:
        yield from _spelled_facts(values)


def _first_values(values: pa.StringArray) -> list[str]:
    near = [value for value in values[:25].to_pylist() if value is not None]
    return near or values.drop_null()[:25].to_pylist()


def _first_row(values: pa.StringArray, value: str) -> int:
    return 0 if values[0].as_py() == value else int(pc.index(values, value).as_py())


def _text_facts(values: pa.StringArray, proof: str) -> _Found:
    """All that matters in a column that is certainly text: its markers, and codes that look like one."""
    yield "string", len(values) - values.null_count, _first_row(values, proof)
    data, offsets = bytes_of(values)
    firsts = data.take(offsets[:-1], mode="clip") if len(data) else np.zeros(len(values), np.uint8)
    could_be = (np.diff(offsets) <= max(map(len, MARKERS))) & _STARTS_MARKER.take(firsts)
    if not could_be.any():
        return
    short = pc.unique(values.filter(could_be))
    for marker in short.filter(pc.is_in(short, pa.array(MARKERS))).to_pylist():
        yield f"marker:{marker}", 1, _first_row(values, marker)
    codes = short.filter(pc.match_substring_regex(short, "^[A-Z]{2}$")).to_pylist()
    if code := next((code for code in codes if code != "NA"), None):
        yield "code", 1, _first_row(values, code)


def _plain_facts(values: pa.StringArray, sample: str, keep: _Keep) -> tuple[str, ...]:
    """The facts of a column of numbers or times as programs write them, which can be proved cheaply. Else none."""
    first = _facts_of(sample)
    if first == ("timestamp",):
        return first if read_iso(values) is not None else ()
    if first not in (("int",), _PLAIN_FLOAT):
        return ()
    data, offsets = bytes_of(values)
    if not len(data) or data.min() < ord("-") or data.max() > ord("9"):
        return ()
    starts, lengths = offsets[:-1].astype(np.intp), np.diff(offsets)
    has_zero = (data.take(starts, mode="clip") == ord("0")) & (lengths > 1)
    if has_zero.any() and (has_zero & (data[1:].take(starts, mode="clip") != ord("."))).any():
        return ()
    if first == ("int",) and data.min() >= ord("0") and lengths.max() <= 18:
        return first
    if first == _PLAIN_FLOAT and lengths.max() <= _SURELY_FINITE:
        with suppress(pa.ArrowInvalid):
            keep(values.cast(pa.float64()))
            return first
    return ()


def _spelled_facts(values: pa.StringArray) -> _Found:
    encoded = shapes(values).dictionary_encode()
    counts = np.bincount(encoded.indices.drop_null()).tolist()
    times: dict[str, int] = {}
    members: dict[str, list[int]] = {}
    for index, shape in enumerate(encoded.dictionary.to_pylist()):
        for fact in _facts_of(shape):
            times[fact] = times.get(fact, 0) + counts[index]
            members.setdefault(fact, []).append(index)

    def having(*facts: str) -> pa.StringArray:
        """The values, with NULL in place of those that show none of the facts."""
        indices = [index for fact in facts for index in members.get(fact, [])]
        if len(indices) == len(counts):
            return values
        return pc.if_else(pc.is_in(encoded.indices, pa.array(indices, pa.int32())), values, None)

    for fact, indices in members.items():
        name = "int" if fact == "long" and _casts(having("long"), pa.int64()) else fact
        yield name, times[fact], pc.index(encoded.indices, indices[0]).as_py()
    if "date" in members or "timestamp" in members:
        for fact, row in order_facts(having("date", "timestamp")).items():
            yield fact, 1, row
