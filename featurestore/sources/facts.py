"""Gathers the facts of a column from every one of its values. `inference` lists the facts, and decides by them."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import flags
from featurestore.expr.nodes import Type
from featurestore.expr.values import ENDLESS, FLAG_PAIRS, INT_MAX, TIME_PATTERN, days_by_order, match_time
from featurestore.sources.columns import (
    bytes_of,
    holds_number_lists,
    largest,
    parse_iso,
    parts_of,
    read_column,
    shapes_of,
    texts_in,
    type_of,
    without,
)
from featurestore.sources.inference import Facts, Sighting, merge
from featurestore.sources.values import EXACT_FLOATS, MARKERS, Rule, number_readings

Place = Callable[[int], str]  # words a row of a batch, as in `line 12`
_Keep = Callable[[pa.Array], None]
_Found = Iterator[tuple[str, int, int]]  # a fact, how often it was seen, and its first row

_ZERO, _NINE = b"09"
_WORDS = {*FLAG_PAIRS, *FLAG_PAIRS.values()}
_MARKERS_BY_SHAPE = {marker.replace("0", "9"): marker for marker in MARKERS}
_OPENINGS_OF_DATES = "ja fe ma ap ju au se oc no de mo tu we th fr sa su".split()  # noqa: SIM905
# It matches every number, time, flag, marker and code, and little else.
_MAY_BE_A_VALUE = "|".join(
    [
        r"^\PL*(?:[A-Z]{1,2}\p{Sc}\PL*)?(?:[eE]\PL*)?$|^\pL\pL$",
        f"(?i:^(?:{'|'.join(map(re.escape, (*sorted(_WORDS), *MARKERS, *ENDLESS)))})$)",
        TIME_PATTERN,
    ]
)
_NINES, _ONES = str.maketrans("12345678", "9" * 8), str.maketrans("023456789", "1" * 9)
_LONGEST_NUMBER = 400
_SURELY_EXACT, _SURELY_INT = 15, 18  # digits that fit a float, and a 64-bit integer
_PLAIN_FLOAT = ("float", "decimal:.")
_SAMPLE, _FEW_TEXTS = 25, 100


def find_facts(values: pa.Array, given: Rule, is_text: bool, place: Place, keep: _Keep = lambda _: None) -> Facts:
    """The facts of one batch of a column. With `is_text`, its strings may spell values of any type.

    If they had to be parsed as floats, `keep` is given those.
    """
    if parts := parts_of(values):
        return merge(find_facts(part, given, True, place) for part in parts if part.null_count < len(part))
    values = _without_nulls(values, given)
    if values.type == pa.null():
        return {}
    if values.type != pa.string():
        facts, found = type_facts(values.type, len(values) - values.null_count), _typed_facts(values)
    elif is_text:
        facts, found = {}, _spelled_facts(values, keep)
    else:
        facts, found = type_facts(values.type, len(values) - values.null_count), _respelled(values)
    in_order = sorted(found, key=itemgetter(2))
    return facts | merge({fact: Sighting.of(_cell(values, row), place(row), times)} for fact, times, row in in_order)


def type_facts(type: pa.DataType, times: int) -> Facts:
    """The facts that an Arrow type shows by itself."""
    if type == pa.null():
        return {}
    found = type_of(type)
    facts = [
        found or ("numbers" if holds_number_lists(type) else "odd"),
        *([f"typed:{found}"] if found != "string" else []),
    ]
    if found == "list" and type.value_type != pa.null():  # lists that are all empty suit items of any type
        facts.append("items:text")
    if type in (pa.float16(), pa.float32()):
        facts.append(f"bits:{type.bit_width}")
    return dict.fromkeys(
        facts, Sighting(times, f"values of type {type}".replace("struct<>", "object"), "by its schema")
    )


def _cell(values: pa.Array, row: int) -> str:
    return str(values[row : row + 1].cast(pa.string())[0])


def _without_nulls(values: pa.Array, given: Rule) -> pa.Array:
    if values.type == pa.string():
        return without(values, given.nulls)
    if given.nulls and pa.types.is_integer(values.type):
        limits = np.iinfo(str(values.type))
        return without(values, [int(n) for n in given.null_numbers if limits.min <= n <= limits.max and n == int(n)])
    return values


def _first(mask: pa.BooleanArray) -> int:
    return int(pc.index(mask, True).as_py())


def _typed_facts(values: pa.Array) -> _Found:
    """What only the values of a typed column show: that they are too long or too fine for the usual type."""
    type = values.type
    if type in (pa.int64(), pa.uint64()) or pa.types.is_decimal(type):
        size = largest(values)
        if size > EXACT_FLOATS:
            row = _first(pc.equal(values, pc.max(values) if pc.max(values).as_py() == size else pc.min(values)))
            yield "wide", 1, row
            if type != pa.int64() and size > INT_MAX and type_of(type) == "int":
                yield "long", 1, row
    elif pa.types.is_timestamp(type) and type.unit == "ns":
        counts = values.cast(pa.int64())
        if (finer := pc.not_equal(pc.multiply(pc.divide(counts, 1000), 1000), counts)).true_count:
            yield "nanoseconds", 1, _first(finer)


def _respelled(values: pa.StringArray) -> _Found:
    """Whether some text is digits that would be spelled otherwise once read as a number, as `007` would."""
    data, offsets = bytes_of(values)
    firsts = data.take(offsets[:-1], mode="clip") if len(data) else data
    could_be = (firsts == _ZERO) | (firsts == ord("+"))
    if could_be.any() and (found := pc.match_substring_regex(values.filter(could_be), r"^[0+][0-9]+$")).true_count:
        yield "respelled", 1, int(np.flatnonzero(could_be)[_first(found)])


def facts_of(text: str) -> tuple[str, ...]:
    """The facts that one value shows by its shape."""
    return _facts_of_shape(text.translate(_NINES)) if len(text) <= _LONGEST_NUMBER else ("string",)


@lru_cache(maxsize=2**14)
def _facts_of_shape(shape: str) -> tuple[str, ...]:
    if marker := _MARKERS_BY_SHAPE.get(shape.replace("0", "9")):
        return (f"marker:{marker}",)
    code = ("code",) if len(shape) == 2 and shape.isalpha() and shape.isupper() else ()
    if shape.lower() in _WORDS:
        return ("bool", f"word:{shape.lower()}", *code)
    if number := _number_facts(shape):
        return number
    if time := match_time(shape.translate(_ONES)):
        return ("timestamp" if time["clock"] else "date",)
    return ("date",) if shape in ENDLESS else ("string", *code)


def _number_facts(shape: str) -> tuple[str, ...]:
    readings, sign = number_readings(shape)
    if not readings:
        return ()
    fractions = [mark for mark, plain in readings.items() if not plain.lstrip("+-").isdigit()]
    facts = [f"currency:{sign}"] if sign else []
    if len(readings) == 1:
        facts.append(f"decimal:{next(iter(readings))}")
    elif len(fractions) == 1:
        facts.append(f"either:{fractions[0]}")
    if re.match(r"\D*0\d", shape) and re.match(r"0\d", next(iter(readings.values()))):
        return ("padded", *facts)
    whole = max(len(re.split("[.eE]", plain.lstrip("+-"))[0]) for plain in readings.values())
    facts += ["wide"] * (whole > _SURELY_EXACT) + ["pair"] * (shape in ("9,9", "9,0"))
    facts += ["power"] * bool(re.fullmatch(r"\d+[eE]\d+", shape))
    if len(fractions) == len(readings) or sign == "%":
        return ("float", *facts)
    return ("long" if whole > _SURELY_INT else "int", *facts)


def _spelled_facts(values: pa.StringArray, keep: _Keep) -> _Found:
    """A sample chooses the cheapest search that is likely to succeed.

    Each looks at every value and leads to the same rules, which must not depend on where batches and packs end.
    """
    sample = _sample(values)
    if sample and (facts := _plain_facts(values, sample[0], keep)):
        first = 0 if values[0].is_valid else _first(values.is_valid())
        yield from ((fact, len(values) - values.null_count, first) for fact in facts)
    elif 2 * sum("string" in facts_of(value) for value in sample) > len(sample):
        yield from _text_facts(values)
    else:
        yield from _facts_by_shape(values)


def _sample(values: pa.StringArray) -> list[str]:
    spread = values.take(np.arange(0, len(values), len(values) // _SAMPLE + 1))
    return list(spread.drop_null().to_pylist() or values.drop_null()[:_SAMPLE].to_pylist())


def _text_facts(values: pa.StringArray) -> _Found:
    """Text has too many shapes to look at each, so the values that can be nothing but text are only counted."""
    data, offsets = bytes_of(values)
    is_text = flags(values.is_valid()).copy()
    openings = data.take(offsets[:-1], mode="clip").astype(np.uint16) << 8 | data.take(offsets[:-1] + 1, mode="clip")
    rows = np.flatnonzero(is_text & (_may_open_a_value().take(openings) | (np.diff(offsets) < 2)))
    if len(rows):
        texts = (values if len(rows) == len(values) else values.take(rows)).dictionary_encode()
        rows = rows[_may_be_values(texts.dictionary).take(texts.indices)]
    is_text[rows] = False
    if is_text.any():
        yield "string", int(np.count_nonzero(is_text)), int(is_text.argmax())
    if len(rows):
        yield from ((fact, times, int(rows[row])) for fact, times, row in _facts_by_shape(values.take(rows)))


def _may_be_values(texts: pa.StringArray) -> np.ndarray:
    """Which may be anything but text. For a few, looking at each is quicker than compiling the pattern."""
    if len(texts) <= _FEW_TEXTS:
        return np.array([facts_of(text) != ("string",) for text in texts.to_pylist()])
    return flags(pc.match_substring_regex(texts, _MAY_BE_A_VALUE))


@cache
def _may_open_a_value() -> np.ndarray:
    """By the first two bytes of a text, whether it can be anything but text. After a small letter, few can follow."""
    table = np.ones((256, 256), bool)
    table[ord("a") : ord("z") + 1] = False
    for word in (*_WORDS, *MARKERS, *ENDLESS, *_OPENINGS_OF_DATES):
        table[word.encode()[0], [*word[1:2].lower().encode(), *word[1:2].upper().encode(), *word[1:2].encode()]] = True
    return table.ravel()


def _plain_facts(values: pa.StringArray, sample: str, keep: _Keep) -> tuple[str, ...]:
    """The facts of a column of numbers or times as programs write them, which can be proved cheaply. Else none."""
    first = facts_of(sample)
    if first == ("timestamp",):
        return first if parse_iso(values) is not None else ()
    if first not in (("int",), _PLAIN_FLOAT):
        return ()
    data, offsets = bytes_of(values)
    if not len(data) or data.min() < ord("-") or data.max() > _NINE:
        return ()
    starts, lengths = offsets[:-1].astype(np.intp), np.diff(offsets)
    if data.min() == ord("-"):
        is_negative = data.take(starts, mode="clip") == ord("-")
        starts, lengths = starts + is_negative, lengths - is_negative
    has_zero = (data.take(starts, mode="clip") == _ZERO) & (lengths > 1)
    if has_zero.any() and (has_zero & (data[1:].take(starts, mode="clip") != ord("."))).any():
        return ()
    if first == ("int",) and data.min() >= _ZERO and lengths.max() <= _SURELY_EXACT:
        return first
    if first == _PLAIN_FLOAT:
        with suppress(pa.ArrowInvalid):
            floats = values.cast(pa.float64())
            if lengths.max() <= _SURELY_EXACT or largest(floats) < EXACT_FLOATS:
                keep(floats)
                return first
    return ()


def _facts_by_shape(values: pa.StringArray) -> _Found:
    encoded = shapes_of(values)
    counts = np.bincount(encoded.indices.drop_null()).tolist()
    times: dict[str, int] = {}
    members: dict[str, list[int]] = {}
    for index, shape in enumerate(encoded.dictionary.to_pylist()):
        for fact in facts_of(shape):
            times[fact] = times.get(fact, 0) + counts[index]
            members.setdefault(fact, []).append(index)

    def having(*facts: str) -> pa.StringArray:
        """The values, with NULL in place of those that show none of the facts."""
        indices = [index for fact in facts for index in members.get(fact, [])]
        if len(indices) == len(counts):
            return values
        return pc.if_else(pc.is_in(encoded.indices, pa.array(indices, pa.int32())), values, None)

    def fits(fact: str, type: Type, limit: float) -> bool:
        """Whether the numbers whose length alone showed this fact are small enough after all."""
        with suppress(ValueError):
            return bool(largest(read_column(having(fact), Rule(type))) < limit)
        return False

    for fact, indices in members.items():
        if fact != "wide" or not fits(fact, "float", EXACT_FLOATS):
            name = "int" if fact == "long" and fits(fact, "int", math.inf) else fact
            yield name, times[fact], pc.index(encoded.indices, indices[0]).as_py()
    if "int" in members or "padded" in members:
        yield from _respelled(values)
    if "date" in members or "timestamp" in members:
        yield from _time_facts(without(having("date", "timestamp"), ENDLESS))


def _time_facts(values: pa.StringArray) -> _Found:
    """What dates and times show of their order and precision. One that cannot exist is a `string`."""
    if parse_iso(values) is not None:
        return
    parts = pc.extract_regex(values, TIME_PATTERN)
    days = pc.struct_field(parts, "day")
    firsts: dict[str, str] = {}
    for text in pc.unique(days).drop_null().to_pylist():
        meanings = days_by_order(text)
        if not meanings:
            firsts.setdefault("string", text)
        elif len(set(meanings.values())) > 1 or not {"dmy", "mdy"} <= meanings.keys():
            firsts.setdefault(f"order:{' '.join(meanings)}", text)
    yield from ((fact, 1, pc.index(days, text).as_py()) for fact, text in firsts.items())
    for fact, mask in (
        ("string", pc.and_(values.is_valid(), parts.is_null())),
        ("nanoseconds", pc.match_substring_regex(pc.struct_field(parts, "clock"), r"[.,]\d{6}0*[1-9]")),
    ):
        if mask.true_count:
            yield fact, 1, _first(mask)


def quoted_facts(values: pa.Array, place: Place) -> Facts:
    """Where a format has numbers of its own, text such as `3.10` may be a version, which 3.1 would not keep apart."""
    texts = texts_in(values)
    if not any("float" in facts_of(text) or "int" in facts_of(text) for text in _sample(texts)):
        return {}
    decimals = pc.struct_field(pc.extract_regex(texts, r"^\d+\.(?P<decimals>\d+)$"), "decimals")
    lengths, facts = pc.binary_length(decimals), {}
    for topic, own in (("decimals", lengths), ("zeros", pc.if_else(pc.ends_with(decimals, "0"), lengths, None))):
        for length in pc.unique(own).drop_null().to_pylist():
            row = pc.index(own, length).as_py()
            facts[f"{topic}:{length}"] = Sighting.of(_cell(texts, row), place(row))
    return facts
