import json
from dataclasses import fields
from datetime import date, datetime

import pyarrow as pa
import pytest

from featurestore.errors import StoreError
from featurestore.expr import DRAW, Expr, Fill, History, Invoke, ParamTable, call, column, const, pick_lookup
from featurestore.expr.history import Clock, Outcome
from featurestore.expr.serial import describe, from_json, to_json

X, S, T = column("x", "float"), column("s", "string"), column("t", "timestamp")
TABLE = ParamTable.of(pa.table({"k": ["a"], "v": [date(2024, 1, 1)], "w": [date(2024, 1, 2)]}))
DESCRIBED = {
    "x": X,
    "NULL": const(None, "int"),
    "['a']": const(["a"]),
    "t > '2024-01-01T09:00:00+00:00'": call("gt", T, datetime(2024, 1, 1, 9)),
    "(x - 0.333333) / (2 * -x)": (X - 1 / 3) / (2 * -X),
    "x - (x - 1) - #draw": X - (X - 1) - DRAW,
    "case when x > 0 then 'a' else s end": call("case", call("gt", X, 0), "a", S),
    "bucket(x, edges=[0, 1, 2, 3 and 5 more], closed='right')": call("bucket", X, edges=range(9)),
    "fitted_v[s]": pick_lookup(TABLE, {"k": S}, ["v", "w"], [None, date(2020, 1, 1)], DRAW),
    "own:f(x, s)": Invoke("float", (X, S), "own:f", "ab12"),
    "fill(x, method='forward')": Fill("float", (X, S, T), "forward", 1),
    "quantile(pay.x * 2 for s, t)": History(
        "float", (S, T), "pay", (S,), T, T, X * 2, call("gt", X, 0), "quantile", 5, 0.5
    ),
    "lookup(pay.x for s)": History("float", (S,), "pay", (S,), None, None, X, None, "lookup", None, None),
    "last(pay.inner for s, x, t)": History(
        *("float", (S, X, T), "pay", (S,), T, T, column("inner", "float"), None, "last", 5, None),
        offset=1,
        half_life=2,
        nth=3,
        id=(X,),
        deleted=column("gone", "bool"),
        valid_to=T,
        clock=Clock("Asia/Tokyo", "Europe/Oslo", True, 4, 6, True),
        outcome=Outcome(0, True, 7),
        derived={"inner": History("float", (S,), "shop", (S,), None, None, X, None, "lookup", None, None)},
    ),
}


def stored(expr):
    return json.loads(json.dumps(to_json(expr, lambda table: {"file": "t.parquet"}), allow_nan=False))


def structure(value):
    if isinstance(value, Expr):
        return type(value), [structure(getattr(value, field.name)) for field in fields(value)]
    if isinstance(value, dict):
        return {name: structure(each) for name, each in value.items()}
    return tuple(map(structure, value)) if isinstance(value, tuple) else value


def test_the_stored_form_is_pinned():
    assert stored(call("round", (X - 1.5) / (X - 1.5), digits=2)) == [
        {"op": "sub", "type": "float", "args": [{"column": "x", "type": "float"}, {"value": 1.5, "type": "float"}]},
        {"op": "div", "type": "float", "args": [0, 0]},
        {"op": "round", "options": {"digits": 2}, "type": "float", "args": [1]},
    ]


def test_history_stores_only_the_settings_that_it_uses():
    (step,) = stored(DESCRIBED["lookup(pay.x for s)"])
    assert set(step) == {"history", "keys", "time", "available", "of", "where", "agg", "window", "q", "type", "args"}


@pytest.mark.parametrize("text", DESCRIBED)
def test_every_kind_of_node_comes_back_whole(text):
    assert structure(from_json(stored(DESCRIBED[text]), lambda _: TABLE)) == structure(DESCRIBED[text])


@pytest.mark.parametrize("text", DESCRIBED)
def test_every_kind_of_node_is_described(text):
    assert describe(DESCRIBED[text], lambda each: each.id) == text


def test_loading_reads_no_table():
    unreadable = ParamTable(lambda: pytest.fail("the table was read"))
    assert from_json(stored(DESCRIBED["fitted_v[s]"]), lambda _: unreadable).table is unreadable


def test_deep_shared_expressions_stay_small():
    expr = X
    for _ in range(2000):
        expr = expr + expr
    assert len(stored(from_json(stored(expr), None).substitute(lambda each: each))) == 2000
    assert len(describe(expr, lambda each: each.id)) <= 300


@pytest.mark.parametrize(
    "change", [{"op": "unknown"}, {"options": {"part": "year); --"}}, {"args": [3]}, {"type": "x"}]
)
def test_a_damaged_plan_is_refused(change):
    [step] = stored(call("date_trunc", T, part="year"))
    with pytest.raises(StoreError, match="damaged"):
        from_json([step | change], None)
