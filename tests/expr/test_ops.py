"""What the operations mean, against NumPy, SciPy, pandas and hand calculations."""

import subprocess
import sys
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from featurestore.errors import UnsuitableError
from featurestore.expr import call, column, const
from featurestore.expr.values import type_of

X, Y, N, S = column("x", "float"), column("y", "float"), column("n", "int"), column("s", "string")
DAY, TIME = column("d", "date"), column("t", "timestamp")
RANDOM = np.random.default_rng(0).normal(size=(2, 200))


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        (name, getattr(np, name))
        for name in [
            "abs",
            "sign",
            "floor",
            "ceil",
            "trunc",
            "sqrt",
            "cbrt",
            "exp",
            "expm1",
            "log1p",
            "log10",
            "log2",
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "tanh",
        ]
    ]
    + [("ln", np.log), ("neg", np.negative), ("normal_cdf", stats.norm.cdf), ("normal_quantile", stats.norm.ppf)],
)
def test_maths_matches_numpy_and_is_null_outside_its_domain(op, reference, evaluate):
    xs = np.array([*RANDOM[0] * 3, 0, 1, -1, 1e-300, 1e-12, -1e-9, 1 - 1e-12, -30, 1000])
    with np.errstate(all="ignore"):
        expected = [pytest.approx(value, rel=1e-14, abs=0) if np.isfinite(value) else None for value in reference(xs)]
    assert evaluate(call(op, X), {"x": xs.tolist()}) == expected


@pytest.mark.parametrize(
    ("op", "args", "options", "expected"),
    [
        ("add", (2**53, 1), {}, 2**53 + 1),
        ("add", (2**63 - 1, 1), {}, None),
        ("add", (True, True), {}, 2),
        ("mul", (1e200, 1e200), {}, None),
        ("div", (7, 2), {}, 3.5),
        ("div", (7, 0), {}, None),
        ("mod", (-7, 3), {}, -1),
        ("pow", (-8, 0.5), {}, None),
        ("floor", (2**53 + 1,), {}, 2**53 + 1),
        ("round", (-2.5,), {}, -3.0),
        ("round", (1.256,), {"digits": 2}, 1.26),
        ("round", (-1250,), {"digits": -2}, -1300),
        ("sum", (1, None, 2), {}, None),
        ("sum", (*range(100),), {}, 4950),
        ("sum", (0.5,) * 1100, {}, 550.0),
        ("least", (3, None, 2.5), {}, 2.5),
        ("same", (1, None), {}, False),
        ("and", (False, None), {}, False),
        ("or", (False, None), {}, None),
        ("in", (2,), {"values": [2.0, 2.5]}, True),
        ("in", (3,), {"values": [2, None]}, None),
        ("case", (None, 1, True, 2, 3.5), {}, 2.0),
        ("nullif", (1, None), {}, 1),
        ("cast", (" 007 ",), {"to": "int"}, 7),
        ("cast", ("1.6",), {"to": "int"}, None),
        ("cast", ("NaN",), {"to": "float"}, None),
        ("cast", ("2024-01-01T00:30:00+01:00",), {"to": "date"}, date(2023, 12, 31)),
        ("bucket", (2**53 + 1,), {"edges": [2**53]}, 1),
        ("substring", ("héllo", -4, 2), {}, "él"),
        ("concat", ("a", None), {}, None),
        ("like", ("a.c", "a_c%"), {}, True),
        ("like", ("abc", "a.c"), {}, False),
        ("split_part", ("a-b-",), {"separator": "-", "part": -2}, "b"),
        ("split_part", ("a-b",), {"separator": "-", "part": 3}, None),
        ("extract", ("Dr. 12 Mr.",), {"pattern": r"(\w+)\."}, "Dr"),
        ("extract", ("٣",), {"pattern": r"\d"}, None),
        ("matches", ("a" * 5000 + "!",), {"pattern": "^(a+)+$"}, False),
        ("split", (" a, ,b ,",), {"separator": ","}, ["a", "b"]),
        ("list_of", ("a", None, ""), {}, ["a", ""]),
        ("list_join", (["a", "b"],), {"separator": "'"}, "a'b"),
        ("epoch", (date(1970, 1, 2),), {}, 86400.0),
        ("add_months", (date(2024, 1, 31), 1), {}, date(2024, 2, 29)),
        ("add_days", (date(9999, 12, 31), 1), {}, None),
        ("date_trunc", (date(2024, 1, 7),), {"part": "week"}, date(2024, 1, 1)),
        ("date_diff", (date(2023, 12, 31), date(2024, 1, 1)), {"part": "year"}, 1),
        ("date_part", (date(2024, 1, 1),), {"part": "day", "timezone": "America/Lima"}, 1),
    ],
)
def test_operations_give_hand_calculated_answers(op, args, options, expected, evaluate):
    columns = {f"c{i}": [arg] for i, arg in enumerate(args)}
    expr = call(op, *(None if arg is None else column(id, type_of(arg)) for id, [arg] in columns.items()), **options)
    [result] = evaluate(expr, columns)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize("count", [5, 500])
@pytest.mark.parametrize("closed", ["left", "right"])
def test_bucket_matches_digitize(closed, count, evaluate):
    edges = np.linspace(-2, 2, count)
    xs = [*RANDOM[0].tolist(), *edges.tolist()]
    expected = np.digitize(xs, edges, right=closed == "right").tolist()
    assert evaluate(call("bucket", X, edges=edges, closed=closed), {"x": xs}) == expected


def test_interpolate_matches_numpy_with_thousands_of_knots(evaluate):
    xs = np.linspace(-2, 2, 3000)
    result = evaluate(call("interpolate", X, xs=xs, ys=xs**3), {"x": RANDOM[0].tolist()})
    assert result == pytest.approx(np.interp(RANDOM[0], xs, xs**3))


def test_vector_operations_match_scipy(evaluate):
    columns, centers = dict(zip("xy", RANDOM.tolist(), strict=True)), np.array([[0, 1], [1, -1], [0, 1], [-2, 0]])
    distances = cdist(RANDOM.T, centers)
    assert evaluate(call("dot", X, Y, weights=[2, -3], bias=1), columns) == pytest.approx([2, -3] @ RANDOM + 1)
    assert evaluate(call("distance", X, Y, center=centers[1]), columns) == pytest.approx(distances[:, 1])
    assert evaluate(call("nearest", X, Y, centers=centers), columns) == distances.argmin(axis=1).tolist()


@pytest.mark.parametrize("zone", ["UTC", "America/New_York", "Asia/Kathmandu"])
def test_date_parts_match_pandas(zone, evaluate):
    times = pd.date_range("2020-12-25", "2022-01-05", periods=150, tz="UTC").floor("s")
    local, columns = times.tz_convert(zone), {"t": list(times.to_pydatetime())}
    for part in ["year", "quarter", "month", "week", "day", "day_of_week", "day_of_year", "hour", "minute", "second"]:
        expected = local.isocalendar().week if part == "week" else getattr(local, part)
        assert evaluate(call("date_part", TIME, part=part, timezone=zone), columns) == expected.tolist()


def test_local_hours_change_at_the_very_moment_that_clocks_do(evaluate):
    times = [datetime(2024, 3, 31, 0, 59, 59, 999999, UTC), datetime(2024, 3, 31, 1, tzinfo=UTC), None]
    assert evaluate(call("date_part", TIME, part="hour", timezone="Europe/Paris"), {"t": times}) == [1, 3, None]


def test_arguments_are_promoted_no_further_than_needed():
    assert [(N + True).type, (1 - N).type, (N * 0.5).type, (2 / N).type, (-N).type] == [
        "int",
        "int",
        "float",
        "float",
        "int",
    ]
    assert call("coalesce", None, DAY, TIME).type == "timestamp"
    assert call("lt", DAY, "2024-01-02").args[1].value == date(2024, 1, 2)
    assert call("lt", DAY, "2024-01-02 09:00").args[1].value == datetime(2024, 1, 2, 9, tzinfo=UTC)


def test_constants_are_plain_python_values():
    values = [const(np.float32(0.5)), const(np.int8(3)), const(np.nan), const(pd.Timestamp("2024-01-01 01:00+01:00"))]
    assert [repr(each.value) for each in values] == ["0.5", "3", "None", repr(datetime(2024, 1, 1, tzinfo=UTC))]


@pytest.mark.parametrize(
    ("op", "args", "options", "message"),
    [
        ("add", (S, 1), {}, r"add: expected \(number, number\), but found \(string, int\)"),
        ("sqrt", (X, X), {}, r"expected \(float\)"),
        ("sqr", (X,), {}, "Did you mean 'sqrt'"),
        ("lt", (DAY, "soon"), {}, "'soon' is not a valid"),
        ("add", (N, 2**63), {}, "not a valid int"),
        ("case", (True, 1, "a"), {}, "values of one type"),
        ("cast", (DAY,), {"to": "int"}, "no conversion from date to int"),
        ("bucket", (X,), {}, "edges"),
        ("bucket", (X,), {"edges": [2, 1]}, "in order"),
        ("interpolate", (X,), {"xs": [1, 1], "ys": [1, 2]}, "strictly increasing"),
        ("dot", (X, Y), {"weights": [1]}, "must be 2 numbers"),
        ("extract", (S,), {"pattern": "(?=a)"}, "RE2"),
        ("date_part", (TIME,), {"part": "yaer"}, "Did you mean 'year'"),
        ("date_part", (TIME,), {"part": "year", "timezone": "Mars/Olympus"}, "not a time zone"),
    ],
)
def test_unsuitable_calls_are_refused(op, args, options, message):
    with pytest.raises(UnsuitableError, match=message):
        call(op, *args, **options)


def test_building_and_serving_load_no_heavy_library():
    script = """
import sys
from featurestore.expr import call, column, formula, scalar, serial
program = scalar.RowProgram({"y": call("bucket", column("x", "float") * 2, edges=[1])})
print(program.run({"x": 3.0}), {"duckdb", "pandas", "sqlglot", "sklearn"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{'y': 1} set()\n"
