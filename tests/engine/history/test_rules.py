import datetime as dt
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.engine.frame import Frame
from featurestore.engine.history.read import read_history, sample_keys
from featurestore.engine.history.timing import last_refresh
from featurestore.errors import DataError
from featurestore.expr import call, column, const
from tests.engine.history.reference import NO_CACHE, Case

DAY = 86_400 * 10**6


def one_key(values, at, **settings):
    """Events at times 0, 1, 2 and so on, and a row at each of the times `at`."""
    events = [{"k": 1, "t": time, "known": time + 1, "v": value} for time, value in enumerate(values)]
    return Case([{"k": 1, "t": time} for time in at], events, **settings)


def join(row_keys, row_type, keys, type):
    """An untimed source whose values are its rows' positions."""
    events = [{"k": key, "v": position} for position, key in enumerate(keys)]
    return Case([{"k": key} for key in row_keys], events, "int", {"k": type}, {"k": row_type}, clock=None)


def test_a_window_holds_its_start_and_not_its_end_while_a_lookup_holds_both(resources):
    case = one_key([1.0, 2.0, 4.0, 8.0], at=[3, 5, 6])
    assert case.values(resources, "sum", 2) == [6, 8, 0]
    assert case.values(resources, "lookup", 2) == [8, 8, None]


def test_a_lookup_that_finds_a_null_has_found_something(resources):
    found = one_key([3.0, None], at=[-1, 0, 1]).read(resources, ["lookup"])
    assert found.columns[0].to_pylist() == [None, 3, None]
    assert list(found.empty["lookup None"]) == [True, False, False]


@pytest.mark.parametrize("late", [False, True])
class TestPrecision:
    def test_a_huge_value_leaves_no_trace_once_it_has_passed(self, resources, late):
        assert one_key([1e300, 0.25, 5e-324, 0.5], at=[4], late=late).values(resources, "sum", 3) == [0.75]

    def test_huge_values_cancel_exactly(self, resources, late):
        case = one_key([1.7e308, 1.7e308, 0.1, -1.7e308, -1.7e308], at=[1, 2, 5], late=late)
        assert case.values(resources, "sum") == [1.7e308, None, 0.1]

    def test_an_integer_sum_is_exact_or_null(self, resources, late):
        case = one_key([2**63 - 2, 1, 1, -2], at=[2, 3, 4], type="int", late=late)
        assert case.values(resources, "sum") == [2**63 - 1, None, 2**63 - 2]

    def test_variance_survives_a_large_mean(self, resources, late):
        assert one_key([1e15 + 0.125, 1e15 + 0.25, 1e15 + 0.375], [3], late=late).values(resources, "var") == [1 / 64]

    @pytest.mark.parametrize("value", [0.1, 1e300, 1e-300])
    def test_a_constant_has_no_variance(self, resources, late, value):
        assert one_key([7.0] + [value] * 9, at=[10], late=late).values(resources, "std", 9) == [0]


@pytest.mark.parametrize(("window", "count"), [(10, 0), (2**63, 1), (2**64 - 5, 2), (10**30, 2)])
def test_extreme_times_and_windows_do_not_overflow(resources, window, count):
    events = [{"k": 1, "t": time, "v": 1.0} for time in (-(2**63) + 2, 0)]
    case = Case([{"k": 1, "t": 2**63 - 3}, {"k": 1, "t": -(2**63) + 3}], events)
    assert case.values(resources, "count", window) == [count, 1]


def test_the_wait_since_the_last_event_does_not_overflow(resources):
    case = Case([{"k": 1, "t": 9 * 10**18}], [{"k": 1, "t": -9 * 10**18, "v": 1.0}])
    assert case.values(resources, "time_since_last") == [1.8e13]


def test_a_date_is_its_midnight(resources):
    case = one_key([1.0, 2.0, 4.0], at=[2, 2**31 - 1, -(2**31)], clock="date")
    assert case.values(resources, "sum", DAY) == [2, 0, 0]
    assert case.values(resources, "sum") == [3, 7, 0]


def test_value_and_where_may_be_formulas(resources):
    case, value = one_key([1.0, 2.0, 4.0, None], at=[2, 4]), column("v", "float")
    big = call("gt", value, 1.5)
    nodes = {
        "doubled": replace(case.node("sum"), value=call("mul", value, 2.0), where=big),
        "big": replace(case.node("max"), type="bool", value=big),
        "newest_big": replace(case.node("lookup"), where=big),
    }
    found = read_history(nodes, *case.frames(), NO_CACHE, resources)
    assert found.columns.to_pydict() == {"doubled": [4, 12], "big": [True, True], "newest_big": [4, 4]}


def test_a_constant_counts_events_without_reading_a_column(resources):
    case = join([1, 2], "int", [1, 1, 3], "int")
    nodes = {"n": replace(case.node("count"), value=const(1))}
    assert read_history(nodes, *case.frames(), NO_CACHE, resources).columns["n"].to_pylist() == [2, 0]


@pytest.mark.parametrize(
    ("row_keys", "row_type", "keys", "type", "expected"),
    [
        ([1.0, 1.5, -0.0, 2.0**63, 2.0**53], "float", [0, 1, 2**63 - 1, 2**53 + 1], "int", [1, None, 0, None, None]),
        ([0, 2**53 + 1, 2**53, 2**63 - 1], "int", [-0.0, 2.0**53, 2.0**63], "float", [0, None, 1, None]),
        ([-1, 0, 1], "date", [-DAY, 1], "timestamp", [0, None, None]),
        ([-DAY, -1, 1, 0], "timestamp", [-1, 0], "date", [0, None, None, 1]),
        ([None, "a"], "string", [None, None, "a"], "string", [None, 2]),
    ],
)
def test_keys_match_by_value(resources, row_keys, row_type, keys, type, expected):
    assert join(row_keys, row_type, keys, type).values(resources, "lookup") == expected


def test_keys_that_cannot_be_compared_are_refused_with_samples(resources):
    with pytest.raises(DataError, match=r"int.*'log' is string.* such as 7, 8, and 'log' has '007'"):
        join([None, 7, 7, 8], "int", ["007"], "string").values(resources, "lookup")


def test_samples_show_every_column_of_a_key():
    day = dt.date(2024, 1, 2)
    case = Case([{"k": " a", "d": day}], [], keys={"k": "string", "d": "date"}, clock=None)
    expected = "the rows have keys such as (' a', 2024-01-02), and 'log' has none"
    assert sample_keys(case.node("lookup"), *case.frames()) == expected


def test_a_key_matches_even_if_its_events_are_all_in_the_future(resources):
    assert one_key([1.0], at=[-5]).read(resources, ["lookup"]).matched
    assert not join([1, None], "int", [2, None], "int").read(resources, ["lookup"]).matched


@pytest.mark.parametrize("memory_limit", [2000, 10**9])
def test_duplicate_keys_are_refused_even_if_no_row_asks_for_them(resources, memory_limit):
    resources.memory_limit = memory_limit
    case = join(["a"], "string", [*"abcdefg", "c"], "string")
    with pytest.raises(DataError, match=r"'log' has no `time`.* repeats 1 key, such as 'c'"):
        case.values(resources, "lookup")
    assert case.values(resources, "count") == [1]


@pytest.mark.parametrize(("name", "setting"), [("t", "time"), ("known", "available")])
def test_events_with_a_null_time_are_refused(resources, name, setting):
    case = one_key([1.0, 2.0, 3.0], at=[5], late=True)
    case.events[0][name] = case.events[2][name] = None
    with pytest.raises(DataError, match=f"'log' has 2 rows with no `{setting}`: column '{name}'"):
        case.values(resources, "sum")


def test_no_events_give_nulls_and_zeros(resources):
    found = one_key([], at=[1]).read(resources, ["lookup", "sum", "count_distinct", "median", "range", "std"])
    assert [values[0].as_py() for values in found.columns.columns] == [None, 0, 0, None, None, None]


def test_no_rows_give_typed_columns(resources):
    found = one_key(["a"], at=[], type="string").read(resources, ["lookup", "count"])
    assert (found.columns.num_rows, found.columns.schema.types) == (0, [pa.string(), pa.int64()])


@pytest.mark.parametrize("memory_limit", [400_000, 10**9])
def test_parquet_files_with_a_busy_text_key_agree_with_the_reference(resources, tmp_path, memory_limit):
    resources.memory_limit, random = memory_limit, np.random.default_rng(0)

    def records(count):
        keys, times = random.zipf(1.5, count) % 50, random.integers(-500, 500, count)
        delays, values = random.zipf(1.5, count) % 900, random.integers(0, 200, count) / 8
        table = pa.table({"k": pa.array(keys).cast(pa.string()), "t": times, "known": times + delays, "v": values})
        return table.to_pylist()

    case = Case(records(3000), records(4000), keys={"k": "string"}, late=True)
    rows, events = case.frames()
    paths = [tmp_path / f"{number}.parquet" for number in range(2)]
    for number, path in enumerate(paths):
        pq.write_table(pa.table(dict(events.attached)).slice(number * 2000, 2000), path, row_group_size=700)
    types = {"k": "string", "t": "timestamp", "known": "timestamp", "v": "float"}
    events = Frame.of_files(paths, {name: (name, type) for name, type in types.items()})
    nodes = {agg: case.node(agg, 400) for agg in ("lookup", "sum", "min", "first", "median", "count_distinct")}
    found = read_history(nodes, rows, events, NO_CACHE, resources).columns.to_pylist()
    for row, values in list(zip(case.rows, found, strict=True))[::150]:
        assert values == {agg: case.expected(row, agg, 400) for agg in nodes}


def test_many_columns_line_up_though_they_are_sorted_in_several_passes(resources):
    case = join([3, 1], "int", [2, 3, 1], "int")
    rows, events = case.frames()
    events = events.attach(pa.table({f"c{n}": [0, n, -n] for n in range(60)}))
    nodes = {f"c{n}": replace(case.node("lookup"), value=column(f"c{n}", "int")) for n in range(60)}
    found = read_history(nodes, rows, events, NO_CACHE, resources)
    assert found.columns.to_pydict() == {f"c{n}": [n, -n] for n in range(60)}


def test_working_memory_does_not_grow_in_step_with_the_windows(resources):
    events = [{"k": 1, "t": time, "known": time + time % 7, "v": 1.0} for time in range(4_000)]
    case = Case([{"k": 1, "t": time} for time in range(4_000, 4_020)], events, late=True)

    def peak(windows):
        tracemalloc.start()
        try:
            found = case.read(resources, ["max", "sum"], range(1, windows + 1))
            assert found.columns[f"sum {windows}"][-1].as_py() == max(windows - 19, 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(200) < 4 * peak(8)


@pytest.mark.parametrize(
    ("zone", "day"),
    [("America/St_Johns", "2010-11-06"), ("Antarctica/Casey", "2010-03-03"), ("Pacific/Apia", "2011-12-29")],
    ids=["back across midnight", "back three hours", "a day skipped"],
)
@pytest.mark.parametrize("minutes", [7, 60, 90, 1440])
def test_a_later_row_never_has_an_earlier_refresh_when_the_clocks_change(zone, day, minutes):
    times = np.datetime64(day, "us").astype(np.int64) + np.arange(3 * 1440) * 60 * 10**6
    refreshes = last_refresh(times, minutes * 60 * 10**6, zone)
    assert (np.diff(refreshes) >= 0).all()
    assert (refreshes <= times).all()
