import datetime as dt
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore.engine.resources import Resources
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.nodes import NUMERIC
from tests.engine.history.reference import ANY_TYPE, NUMBERS_ONLY, Case, result_type

TEXTS = st.sampled_from(["", "a", "A", "ab", "é", "a\0"])
DAYS = st.integers(-2, 2).map(lambda days: dt.date(1970, 1, 1) + dt.timedelta(days))
VALUES = {
    "float": st.sampled_from([0.0, -0.0, 0.1, -2.5, 1e18, -1e18, 1e-30, 1e9 + 1e-3, 1e9]) | st.floats(-8, 8, width=32),
    "int": st.integers(-3, 3) | st.sampled_from([2**63 - 1, -(2**63), 2**53 + 1, 2**28, -(2**28) - 1]),
    "bool": st.booleans(),
    "string": TEXTS,
    "date": DAYS,
    "timestamp": DAYS.map(lambda day: dt.datetime.combine(day, dt.time(), dt.UTC)),
    "list": st.lists(TEXTS, max_size=2),
}
TIMES = st.integers(-6, 6)
WINDOWS = [None, 0, 1, 4]


@contextmanager
def limited(memory_limit):
    """Resources in which our own code has only this many bytes. DuckDB, which could not start in so few, has plenty."""
    with tempfile.TemporaryDirectory() as scratch, Resources(Path(scratch), 2, 10**9) as resources:
        resources.memory_limit = memory_limit
        yield resources


@st.composite
def cases(draw, type, late):
    keys = dict(zip("kl", draw(st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=2)), strict=False))
    pools = {name: draw(st.lists(VALUES[kind], min_size=1, max_size=3)) for name, kind in keys.items()}
    key = {name: st.sampled_from([*pool, *pool, *pool, None]) for name, pool in pools.items()}
    value = st.one_of(VALUES[type], VALUES[type], VALUES[type], st.none())
    event = key | {"t": TIMES, "known": TIMES, "v": value, "ok": st.sampled_from([True, True, False, None])}
    row = key | {"t": st.sampled_from([*range(7, -7, -1), None])}
    rows = draw(st.lists(st.fixed_dictionaries(row), min_size=4, max_size=10))
    events = draw(st.lists(st.fixed_dictionaries(event), min_size=12, max_size=30))
    return Case(rows, events, type, keys, late=late, filtered=draw(st.booleans()))


def assert_agrees(case, found, aggs, windows):
    for agg in aggs:
        for window in windows:
            name, type = f"{agg} {window}", result_type(agg, case.type)
            expected = [case.expected(row, agg, window) for row in case.rows]
            assert found.columns[name].type == ARROW_TYPES[type]
            wanted = (
                [value and pytest.approx(value, rel=1e-14, abs=0) for value in expected]
                if type == "float"
                else expected
            )
            assert found.columns[name].to_pylist() == wanted, name
            assert list(found.empty[name]) == [not case.visible(row, agg, window) for row in case.rows], name


def aggs_for(type):
    return ANY_TYPE + (NUMBERS_ONLY if type in NUMERIC else []) + ([] if type == "list" else ["mode"])


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("type", VALUES)
@settings(max_examples=10)
@given(data=st.data())
def test_every_aggregate_agrees_with_the_reference(type, late, data):
    case = data.draw(cases(type, late))
    with limited(10**9) as resources:
        assert_agrees(case, case.read(resources, aggs_for(type), WINDOWS), aggs_for(type), WINDOWS)


@pytest.mark.parametrize("type", VALUES)
@settings(max_examples=5)
@given(data=st.data(), late=st.booleans())
def test_tiny_memory_changes_no_value(type, late, data):
    case = data.draw(cases(type, late))
    with limited(10**9) as roomy, limited(4000) as tiny:
        expected, found = (case.read(resources, aggs_for(type), [None, 4]) for resources in (roomy, tiny))
        assert found.columns.equals(expected.columns)
        assert found.matched == expected.matched


@settings(max_examples=10)
@given(case=cases("float", late=False), memory=st.sampled_from([4000, 10**9]))
def test_an_untimed_aggregate_covers_all_the_rows_of_its_key_in_order(case, memory):
    of_time = {"lookup", "slope", "time_since_first", "time_since_last"}
    case, aggs = replace(case, clock=None), sorted({*aggs_for("float")} - of_time)
    with limited(memory) as resources:
        assert_agrees(case, case.read(resources, aggs), aggs, [None])


@settings(max_examples=15)
@given(case=cases("float", late=True), values=st.lists(st.floats(-1e100, 1e100), min_size=30, max_size=30))
def test_adding_future_events_changes_no_bit(case, values):
    # Some happen after every row; the others happened earlier, but are not known until then.
    future = [
        event | {"v": value, "known": 99, "t": 99 if number % 2 else event["t"]}
        for number, (event, value) in enumerate(zip(case.events, values, strict=False))
    ]
    with limited(10**9) as before, limited(10**9) as after:
        expected = case.read(before, aggs_for("float"), WINDOWS).columns
        found = replace(case, events=future + case.events).read(after, aggs_for("float"), WINDOWS).columns
        assert repr(found.to_pydict()) == repr(expected.to_pydict())
