"""Every operation gives the same answer on a batch as on one row, to the last digit, and never raises."""

import itertools
import random
import sys
import unicodedata
from datetime import UTC, date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore.errors import UnsuitableError
from featurestore.expr import call, column, const
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import TYPES
from featurestore.expr.ops.times import MICROSECONDS, MONTHS, PARTS

TIMES = ["0001-01-01", "1500-03-01 12:00", "1969-12-31 23:59:59.5", "2020-02-29 01:02:03.12", "2021-01-03 23:30"]
TIMES += ["2021-03-28 01:00", "2024-01-31", "2090-07-01 22:30", "9999-12-31 23:59:59.999999"]
AWKWARD = {
    "bool": [True, False],
    "int": [0, 1, -1, 2, -3, 25, 400, 2**31 - 1, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)],
    "float": [
        0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.675, 1e-16, -1e-16, 5e-324, 710.0, 1e16, 2.0**63, -(2.0**63), 1.7e308,
        -1.7e308, ],
    "string": [
        "", "a", "a,b, c,,", " é\tß\u00a0", "İΣ ᾳ", "a\0b", "it's {0}\\", "%", "_%b", "a\nb", "e\u0301😀", "12",
        " -007 ", "3.0", "1.5e3", "1e999", "nan", "1_0", "9223372036854775808", "Yes", "f", "2020-02-30",
        "2020-02-29", "2020-02-29T10:30", "2020-02-29 23:30:00.1234567-05:30", "9999-12-31 23:30:00-05:00",
        "1200-01-01 00:00:00Z", ],
    "date": [date.fromisoformat(text[:10]) for text in TIMES],
    "timestamp": [datetime.fromisoformat(text).replace(tzinfo=UTC) for text in TIMES],
    "list": [[], ["a"], ["", "a", None], [None], ["a\0b", "é"]],
}  # fmt: skip
ARBITRARY = {
    "bool": st.booleans(),
    "int": st.integers(-20, 20) | st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(-5, 5) | st.floats(allow_nan=False, allow_infinity=False),
    "string": st.text("ab,%_ é1.-", max_size=6) | st.text(max_size=6),
    "date": st.dates(),
    "timestamp": st.datetimes(timezones=st.just(UTC)),
    "list": st.lists(st.text("ab", max_size=2), max_size=3),
}
PATTERNS = [{"pattern": pattern} for pattern in (r"\d+", r"(\w)\s", "(x)?b$", "(?i)É|'", "", r"^.\b", r"\B")]
SEPARATORS = [{"separator": separator} for separator in (",", "\0", ", ", "é")]
UNITS = [{"part": unit} for unit in MONTHS | MICROSECONDS]
OPTIONS = {
    "round": [{"digits": digits} for digits in (0, 2, 18, -1, -18)],
    "cast": [{"to": type} for type in TYPES],
    "in": [{"values": values} for values in ([], [0, 2.5, None], [1, 0], ["a", "a\0b"], ["2024-01-31"])],
    "recode": [
        {"pairs": [[0, "a"], [1, None], [None, "b"]], "to": "string", "default": "c"},
        {"pairs": [["a", 1.5], ["2024-01-31", 2]], "to": "float"},
        {"pairs": [["2024-01-31", "2020-02-29"]], "to": "timestamp", "default": "2021-01-03"},
    ],
    "bucket": [
        {"edges": edges, "closed": closed}
        for edges in ([], [-1e30, -1, 0.5, 1, 1, 2.5, 2**53, 1e30], range(-40, 40), ["2020-02-29", "2024-01-31"])
        for closed in ("left", "right")
    ],
    "interpolate": [{"xs": [1], "ys": [7]}, {"xs": [-2, 0.5, 0.7, 3], "ys": [0.1, -1, 1e308, 0.3]}],
    "dot": [{"weights": [0.1, 0, -3], "bias": 0.7}],
    "distance": [{"center": [0.1, -2]}],
    "nearest": [{"centers": [[1, 0], [-1, 0], [1, 0], [0, 2.5]]}],
    "extract": PATTERNS,
    "matches": PATTERNS,
    "rewrite": [
        *(pattern | {"replacement": r"<\0\\>"} for pattern in [*PATTERNS, {"pattern": "a*"}, {"pattern": "$|b"}]),
        {"pattern": r"(x)?(\w)", "replacement": r"\2é\1\2"},
    ],
    "list_has_other": [{"items": ["a"]}, {"items": ["", "é", "a\0b"]}],
    "split": SEPARATORS,
    "list_join": [*SEPARATORS, {"separator": ""}],
    "split_part": [separator | {"part": part} for separator in SEPARATORS[:2] for part in (1, 2, -1, -3)],
    "date_part": [{"part": part} for part in PARTS],
    "local_time": [{"timezone": zone} for zone in ("Europe/Paris", "America/Edmonton", "Africa/Lome")],
    "date_trunc": UNITS,
    "date_diff": UNITS,
}


def calls_of(op):
    """A call for each overload and each choice of options that suits it."""
    for options, count in itertools.product(OPTIONS.get(op, [{}]), (1, 2, 3)):
        for types, _ in OPS[op].signature.overloads(count, options):
            try:
                yield call(op, *(column(f"{type}{i}", type) for i, type in enumerate(types)), **options)
            except UnsuitableError:
                continue


def by_column(inputs, rows):
    return {input.id: list(values) for input, values in zip(inputs, zip(*rows, strict=True), strict=True)}


def awkward_columns(inputs, most=400):
    rows = list(itertools.product(*([None, *AWKWARD[input.type]] for input in inputs)))
    return by_column(inputs, random.Random(0).sample(rows, min(len(rows), most)))


@pytest.mark.parametrize("op", OPS)
def test_both_forms_agree_on_awkward_values(op, evaluate):
    calls = list(calls_of(op))
    assert calls, f"give '{op}' some OPTIONS"
    for expr in calls:
        evaluate(expr, awkward_columns(expr.columns()))


@pytest.mark.parametrize("op", OPS)
@settings(max_examples=5)
@given(data=st.data())
def test_both_forms_agree_on_arbitrary_values(op, evaluate, data):
    expr = data.draw(st.sampled_from(list(calls_of(op))))
    row = st.tuples(*(ARBITRARY[input.type] for input in expr.columns()))
    evaluate(expr, by_column(expr.columns(), data.draw(st.lists(row, min_size=6, max_size=6))))


@pytest.mark.parametrize("op", OPS)
def test_both_forms_agree_when_arguments_are_constant(op, evaluate):
    """DuckDB rewrites and folds calls with constants, by other code than it runs on columns."""
    chance, calls = random.Random(op), list(calls_of(op))
    for expr in chance.choices(calls, k=6):
        folded = expr.substitute(lambda c: chance.choice([c, const(chance.choice([None, *AWKWARD[c.type]]), c.type)]))
        evaluate(folded, awkward_columns(expr.columns(), most=40))


@pytest.mark.parametrize("op", [op for op in OPS if any(c.type == "float" for e in calls_of(op) for c in e.columns())])
def test_an_overflow_is_null_to_whatever_reads_it(op, evaluate):
    for expr in calls_of(op):
        if any(input.type == "float" for input in expr.columns()):
            nested = expr.substitute(lambda c: call("sqrt", c) * 1e200 if c.type == "float" else c)
            evaluate(nested, awkward_columns(expr.columns(), most=100))


@pytest.mark.parametrize("op", ["lower", "upper"])
def test_both_forms_change_the_case_of_every_old_letter_alike(op, evaluate):
    """Newer letters are left out: Python and DuckDB may know different versions of Unicode."""
    old = unicodedata.ucd_3_2_0.category
    letters = [char for char in map(chr, range(min(sys.maxunicode, 0x11000))) if old(char) in ("Lu", "Ll", "Lt")]
    evaluate(call(op, column("s", "string")), {"s": [char for char in letters if char not in "ƛɤ"]})


def test_both_forms_agree_on_random_integer_arithmetic(evaluate):
    """An optimizer that moved a constant across a comparison would hide an overflow."""
    chance, x = random.Random(1), column("x", "int")
    for _ in range(60):
        expr = x
        for op in chance.choices(["add", "sub", "mul", "mod", "least"], k=2):
            expr = call(op, *chance.sample([expr, chance.choice(AWKWARD["int"])], 2))
        evaluate(call(chance.choice(["eq", "gt", "same"]), expr, chance.choice(AWKWARD["int"])), awkward_columns([x]))
