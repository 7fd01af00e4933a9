"""Training and serving give the same numbers, whichever way a row comes in."""

import json
import random
from datetime import UTC, date, datetime, timedelta
from typing import get_args

import mlflow.pyfunc
import pandas as pd
import pyarrow as pa
import pytest
from pydantic_core import to_json

from featurestore.deployment.pyfunc import save_model
from featurestore.engine.tables import to_pandas
from featurestore.transforms.catalogue import all_transforms
from featurestore.transforms.history import Agg

START = datetime(2024, 1, 1, tzinfo=UTC)
AT = START + timedelta(days=30)
BOTH = ["rows.x", "rows.n"]
EACH_TRANSFORM = {
    "formula": {"expr": "case when rows.flag then rows.x / rows.n else length(rows.city) end"},
    "log": {"input": "rows.x"},
    "power": {"input": "rows.x", "exponent": 0.5},
    "box_cox": {"input": "rows.x", "shift": 10},
    "yeo_johnson": {"input": "rows.x"},
    "polynomial": {"input": BOTH},
    "standardize": {"input": BOTH},
    "min_max": {"input": "rows.x"},
    "max_abs": {"input": "rows.n"},
    "robust_scale": {"input": "rows.x"},
    "mean_normalize": {"input": "rows.x"},
    "quantile_scale": {"input": "rows.x", "output": "normal"},
    "normalize": {"input": BOTH},
    "impute": {"input": "rows.x", "by": "rows.city"},
    "missing_flag": {"input": "rows.city"},
    "clip": {"input": "rows.x"},
    "outlier_flag": {"input": "rows.x"},
    "bin": {"input": "rows.x", "method": "quantile"},
    "one_hot": {"input": "rows.city"},
    "multi_hot": {"input": "rows.tags"},
    "ordinal": {"input": "rows.city"},
    "count_encode": {"input": "rows.city"},
    "target_encode": {"input": "rows.city"},
    "rare": {"input": "rows.city", "min_count": 20},
    "map": {"input": "rows.city", "mapping": {"Oslo": "north"}},
    "group": {"input": "rows.x", "by": "rows.city"},
    "count_true": {"input": ["rows.flag", "rows.n"]},
    "split_text": {"input": "rows.city", "separator": " ", "part": -1},
    "extract": {"input": "rows.city", "pattern": "([a-z]+)"},
    "join_text": {"input": ["rows.city", "rows.n"], "separator": "-"},
    "date_parts": {"input": ["rows.seen", "rows.born"], "parts": ["month", "weekday"]},
    "cyclical": {"input": "rows.n", "period": 7},
    "pca": {"input": BOTH, "components": 2},
    "kmeans": {"input": BOTH, "clusters": 2},
    "lookup": {"input": "events.value", "max_age": "3d"},
    "aggregate": {"input": "events.value", "agg": list(get_args(Agg)), "window": ["4d", "20d"], "q": 0.3},
    "python": {"input": "rows.x", "function": "served_functions:halve", "type": "float"},
}
FEATURES = {f"f_{name}": {"transform": name, **settings} for name, settings in EACH_TRANSFORM.items()}
HISTORY = {
    "last_kind": {"transform": "lookup", "input": "events.kind", "where": "value > 0", "max_age": "6d"},
    "last_time": {"transform": "lookup", "input": "events.time"},
    "last_day": {"transform": "lookup", "input": "events.day"},
    "last_tags": {"transform": "lookup", "input": "events.tags"},
    "since_buy": {"transform": "aggregate", "input": "events.value", "agg": "time_since_last", "where": "kind = 'buy'"},
    "by_pair": {"transform": "aggregate", "input": "events.id", "agg": "sum", "by": {"id": "id", "city": "city"}},
    "by_number": {"transform": "aggregate", "input": "events.value", "agg": "count", "by": {"value": "n"}},
    "by_day": {"transform": "aggregate", "input": "events.value", "agg": "max", "by": {"day": "born"}},
    "own_past": {"transform": "aggregate", "input": "rows.x", "agg": "mean", "window": "10d"},
    "people": {"transform": "formula", "expr": "cities.people / 1000"},
}
SOURCES = {
    "rows": {"key": "id", "time": "seen"},
    "events": {"key": "id", "time": "time", "available": "known"},
    "cities": {"key": "city"},
}


def table(count, seed, **makers):
    draw = random.Random(seed)
    return {name: [make(draw) for _ in range(count)] for name, make in makers.items()}


def sometimes(*values):
    return lambda draw: draw.choice([*values, None])


def moment(draw):
    return START + timedelta(hours=draw.randrange(24 * 35))


def rows(count, seed, unseen=()):
    return table(
        count,
        seed,
        id=sometimes(*range(12 + 9 * len(unseen))),
        seen=moment,
        born=sometimes(date(2024, 1, 5), date(1999, 12, 31)),
        x=lambda draw: draw.choice([None, *[draw.lognormvariate(1, 1) - 1] * 9]),
        n=sometimes(0, 1, 2, 5, -3),
        flag=sometimes(True, False),
        city=sometimes("Oslo", "São Paulo", "Rome", "Rome", *unseen),
        tags=sometimes([], ["a"], ["b", "a"], ["b", *unseen]),
        y=lambda draw: draw.random(),
    )


def events(until=None):
    made = table(
        150,
        3,
        id=sometimes(*range(14)),
        time=moment,
        city=sometimes("Oslo", "Rome"),
        kind=sometimes("buy", "look"),
        value=sometimes(-3.0, 0.0, 1.0, 2.5, 0.1),
        tags=sometimes([], ["q", "r"]),
    )
    made["day"] = [time.date() for time in made["time"]]
    made["known"] = [time + timedelta(days=row % 3) for row, time in enumerate(made["time"])]
    kept = [row for row, known in enumerate(made["known"]) if until is None or known < until]
    return {name: [values[row] for row in kept] for name, values in made.items()}


def assert_same(found, expected):
    assert len(found) == len(expected)
    for row, wanted in zip(found, expected, strict=True):
        assert list(row) == list(wanted)
        assert [*map(type, row.values())] == [*map(type, wanted.values())]
        assert row == {name: pytest.approx(v, rel=1e-12) if type(v) is float else v for name, v in wanted.items()}


def as_json(value):
    return json.loads(to_json(value))


def test_every_servable_transform_is_covered():
    assert EACH_TRANSFORM.keys() == all_transforms().keys() - {"fill"}


def test_batch_row_frame_pyfunc_and_http_agree_on_held_out_rows(store, define, client, tmp_path, monkeypatch):
    (tmp_path / "served_functions.py").write_text("def halve(x):\n    return x / 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    define(rows(80, 1), FEATURES, tables={"events": events()}, sources=SOURCES, label="y")
    data = store.fetch("t")
    new = pa.table(rows(120, 2, unseen=["Lima"]) | {"seen": [AT] * 120}).drop_columns("y")
    expected = store.transform("t", new)
    pipeline = store.pipeline("t")
    history = {name: expected[name] for name in pipeline.inputs if name not in new.column_names}
    given = pa.table({**dict(zip(new.column_names, new.columns, strict=True)), **history})

    assert_same([pipeline.transform_row(row) for row in given.to_pylist()], expected.to_pylist())
    assert pipeline.transform(given).schema == expected.schema
    assert_same(pipeline.transform(given).to_pylist(), expected.to_pylist())

    save_model(data.stored, tmp_path / "model")
    predicted = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(given.to_pandas())
    pd.testing.assert_frame_equal(predicted, to_pandas(expected), rtol=1e-12)

    store.publish("t", AT)
    answer = client(store.online("t")).post("/features", content=to_json({"rows": new.to_pylist()})).json()
    assert_same(answer["features"], as_json(expected.to_pylist()))


def test_small_and_large_frames_give_the_same_values_and_dtypes(store, define):
    features = {name: each for name, each in FEATURES.items() if name not in ("f_python", "f_lookup", "f_aggregate")}
    define(rows(80, 1), features, label="y")
    store.build("t")
    pipeline, small = store.pipeline("t"), pa.table(rows(40, 2, unseen=["Lima"])).to_pandas()
    small.index = pd.Index(range(140, 100, -1), name="ticket")
    expected = store.transform("t", small)
    pd.testing.assert_frame_equal(pipeline.transform(small), expected, rtol=1e-12)
    pd.testing.assert_frame_equal(pipeline.transform(pd.concat([small] * 30)), pd.concat([expected] * 30), rtol=1e-12)
    pd.testing.assert_frame_equal(pipeline.transform(small[:0]), store.transform("t", small[:0]))


def define_history(define, happened, features):
    cities = {"city": ["Oslo", "Rome"], "people": [700_000, None]}
    define(rows(80, 1), features, tables={"events": happened, "cities": cities}, sources=SOURCES)


def test_online_history_equals_offline_at_the_publications_time(each_store, define):
    define_history(define, events(), HISTORY | {name: FEATURES[name] for name in ("f_lookup", "f_aggregate")})
    each_store.build("t")
    each_store.publish("t", AT)
    new = pa.table(rows(100, 2, unseen=["Lima"]) | {"seen": [AT] * 100})
    assert_same(each_store.online("t").get_many(new.to_pylist()).features, each_store.transform("t", new).to_pylist())


def test_ages_equal_offline_at_later_times_while_nothing_new_has_happened(each_store, define):
    since = {"transform": "aggregate", "input": "events.value", "agg": "time_since_last", "window": "5d"}
    features = {"since": since, "value": FEATURES["f_lookup"]} | {n: HISTORY[n] for n in ("last_kind", "since_buy")}
    define_history(define, events(until=AT), features)
    each_store.build("t")
    each_store.publish("t", AT)
    # Events are on the hour, so these times land on every boundary.
    new = [{"id": id, "seen": AT + timedelta(hours=hours)} for id in range(15) for hours in range(24 * 7)]
    expected = each_store.transform("t", pa.Table.from_pylist(new)).to_pylist()
    assert each_store.online("t", max_staleness="7d").get_many(new).features == expected
