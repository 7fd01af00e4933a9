import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from featurestore import Pipeline
from featurestore.errors import DataError, DefinitionError, StoreError, UnsuitableError
from featurestore.sources.values import MARKERS

ROWS = "x,city\n1,Oslo\n3,Rome\n"
FEATURES = {"z": {"transform": "standardize", "input": "rows.x"}, "in": {"transform": "one_hot", "input": "rows.city"}}


@pytest.fixture
def pipeline_of(store, define):
    def make(*args, **settings):
        define(*args, **settings)
        return store.pipeline(store.build("t").build)

    return make


@pytest.fixture
def raw(pipeline_of):
    """A pipeline that passes a column of each type through."""
    return pipeline_of(
        "count,price,code,ok,day,seen\n1,1.5,a,true,2024-01-01,2024-01-01 10:00\nNA,-999,NA,false,2024-01-02,?\n",
        features=[f"rows.{name}" for name in ("count", "price", "code", "ok", "day", "seen")],
        sources={"rows": {"nulls": ["?", "-999"], "timezone": "Europe/Oslo"}},
    )


def test_values_are_read_as_training_reads_them(raw, store):
    cases = {
        "count": [(7.0, 7), (" 7", 7), (np.int8(7), 7), (2**62 + 1, 2**62 + 1), (-999, None), (float("nan"), None)],
        "price": [(2, 2.0), ("2.5", 2.5), (Decimal("0.1"), 0.1), (float("inf"), None), ("?", None), (pd.NA, None)],
        "code": [(" b ", "b"), ("", None), ("NA", None), ("null", "null"), (7, "7"), (7.0, "7"), (np.nan, None)],
        "ok": [(1, True), ("No", False), (np.True_, True)],
        "day": [("2024-02-29", date(2024, 2, 29)), (pd.Timestamp("2024-02-29"), date(2024, 2, 29)), (pd.NaT, None)],
        "seen": [
            ("2024-07-01 12:00", datetime(2024, 7, 1, 10, tzinfo=UTC)),
            ("2024-07-01T12:00:00-01:00", datetime(2024, 7, 1, 13, tzinfo=UTC)),
            (date(2024, 1, 2), datetime(2024, 1, 1, 23, tzinfo=UTC)),
            (np.datetime64("2024-07-01T12:00", "ns"), datetime(2024, 7, 1, 10, tzinfo=UTC)),
            ("2024-03-31 02:30:15", datetime(2024, 3, 31, 1, tzinfo=UTC)),  # the clocks skipped it
            ("2024-10-27 02:30", datetime(2024, 10, 27, 0, 30, tzinfo=UTC)),  # they showed it twice
        ],
    }
    empty = dict.fromkeys(cases)
    for name, pairs in cases.items():
        for given, expected in pairs:
            found = raw.transform_row(empty | {name: given})[name]
            assert (found, type(found)) == (expected, type(expected)), given
            frame = pd.DataFrame([empty | {name: given}] * 120)
            pd.testing.assert_frame_equal(raw.transform(frame), store.transform("t", frame))
    assert {raw.transform_row(empty | {"price": marker})["price"] for marker in MARKERS} == {None}


def test_a_wrong_value_is_refused_by_name_in_rows_and_frames(raw):
    wrong = {
        "count": [1.5, "seven", 2**63, 10**5000, 2.0**60, [1]],
        "price": ["1_000", "1,5", {"a": 1}, 10**400],
        "code": [["a"], 1.5, True, b"a", "\ud800"],
        "ok": [2, "maybe"],
        "day": ["2024-02-30", "2024-01-01 10:00"],
        "seen": ["noon", 1.5],
    }
    empty = dict.fromkeys(wrong)
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(DataError, match=f"^field '{name}' must be"):
                raw.transform_row(empty | {name: value})
    for before in (1, 500):
        with pytest.raises(DataError, match=f"^row {before}: field 'count' must be a whole number.*but is 1.5"):
            raw.transform(pd.DataFrame([empty | {"count": 1.0}] * before + [empty | {"count": 1.5}]))


def test_fields_are_found_whatever_their_case_and_a_missing_one_is_named(pipeline_of):
    pipeline = pipeline_of(ROWS, FEATURES)
    expected = {"z": 3.0, "in_Oslo": 0, "in_Rome": 0}
    assert pipeline.inputs == {"x": "float", "city": "string"}
    assert pipeline.transform_row({"X": 5, " City ": "Lima", "other": object(), 3: 4}) == expected
    assert pipeline.transform_row(pd.Series({"x": 5, "city": "Lima"})) == expected
    for frame in (pl.DataFrame({"X": [5], "city": ["Lima"]}), pa.table({"X": [5], "city": ["Lima"]})):
        assert type(found := pipeline.transform(frame)) is type(frame)
        assert pa.table(found).to_pylist() == [expected]
    with pytest.raises(DataError, match=r"field 'city' is missing\. Is it 'cty'"):
        pipeline.transform_row({"x": 1, "cty": "Oslo"})
    with pytest.raises(DataError, match="field 'x' is given twice"):
        pipeline.transform(pd.DataFrame([[1, 2, "a"]], columns=["x", "x", "city"]))
    with pytest.raises(DataError, match="must map names to values"):
        pipeline.transform_row([1, "Oslo"])


def test_fields_that_differ_only_by_case_are_never_confused(pipeline_of):
    pipeline = pipeline_of({"Amt": [1], "amt": [2]}, features=["rows.Amt", "rows.amt"])
    assert pipeline.transform_row({"amt": 2, "Amt": 1}) == {"Amt": 1, "amt": 2}
    with pytest.raises(DataError, match="field 'Amt' is missing"):
        pipeline.transform_row({"amt": 2})


def test_history_that_shares_a_columns_name_is_qualified(pipeline_of):
    pipeline = pipeline_of(
        "id,size\n1,10\n",
        {"gap": {"transform": "formula", "expr": "rows.size - other.size"}},
        tables={"other": "id,size\n1,3\n"},
        sources={"other": {"key": "id"}},
    )
    assert pipeline.inputs == {"size": "int", "other.size": "int"}
    assert pipeline.transform_row({"size": 9, "other.size": 2}) == {"gap": 7}


def test_a_fill_is_refused_on_load_by_name(store, define):
    define("x,y\n1,1\n,2\n", {"gaps": {"transform": "fill", "input": "rows.x"}, "z": FEATURES["z"] | {"input": "gaps"}})
    store.build("t")
    for load in (store.pipeline, store.online, store.publish):
        with pytest.raises(UnsuitableError, match="cannot be served: feature 'gaps'"):
            load("t")


def test_a_function_that_has_changed_is_refused_on_load(pipeline_of, store, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (module := tmp_path / "changing.py").write_text("def f(x):\n    return x + 1\n")
    feature = {"transform": "python", "input": "rows.x", "function": "changing:f", "type": "int"}
    assert pipeline_of(ROWS, {"next": feature}).transform_row({"x": 1}) == {"next": 2}
    module.write_text("def f(x):\n    return x + 2\n")
    with pytest.raises(DefinitionError, match="changing:f has changed"):
        store.pipeline("t")


def test_a_saved_pipeline_does_single_rows_with_no_store_and_no_heavy_imports(pipeline_of, store, tmp_path):
    count = {"transform": "count_encode", "input": "rows.city"}
    pipeline_of(ROWS, FEATURES | {"count": count}).save(tmp_path / "saved")
    store.path.rename(tmp_path / "gone")
    script = """
import sys
from featurestore import Pipeline
print(Pipeline.load("saved").transform_row({"x": 4, "city": "Rome"}))
print([name for name in ("duckdb", "sqlalchemy", "mlflow", "sklearn", "pandas", "sqlglot") if name in sys.modules])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "{'z': 2.0, 'in_Oslo': 0, 'in_Rome': 1, 'count': 1}\n[]\n"
    assert {path.suffix for path in (tmp_path / "saved").rglob("*.*")} == {".json", ".parquet"}


def test_a_damaged_or_absent_pipeline_is_refused(pipeline_of, tmp_path):
    (pipeline := pipeline_of(ROWS, FEATURES)).save("saved")
    next((tmp_path / "saved" / "plans").iterdir()).write_text("{}")
    with pytest.raises(StoreError, match="is damaged"):
        Pipeline.load("saved")
    with pytest.raises(StoreError, match=r"holds no readable pipeline\.json"):
        Pipeline.load("elsewhere")
    pipeline.save("saved")
    assert Pipeline.load("saved").build == pipeline.build


def test_features_go_back_to_their_inputs_through_chains(pipeline_of):
    features = FEATURES | {
        "logged": {"transform": "log", "input": "rows.price", "base": 10},
        "scaled": {"transform": "min_max", "input": "logged"},
        "count": {"transform": "count_encode", "input": "rows.city"},
        "pc": {"transform": "pca", "input": ["rows.x", "rows.price"], "components": 1},
    }
    listed = ["pc", "z", "in", "scaled", "count", "rows.note"]
    pipeline = pipeline_of("x,city,price,note\n1,Oslo,10,a\n3,Rome,1000,b\n", features, features=listed)
    row = {"x": 7, "city": "Rome", "price": 100, "note": "c"}
    assert pipeline.inverse_row(pipeline.transform_row(row)) == pytest.approx(row)
    assert pipeline.inverse_row({"scaled": 0.5}) == {"price": pytest.approx(100)}
    frame = pd.DataFrame([row | {"note": "b"}] * 300)
    pd.testing.assert_frame_equal(
        pipeline.inverse(pipeline.transform(frame))[list(row)], frame, check_dtype=False, rtol=1e-9
    )
    with pytest.raises(UnsuitableError, match="nothing among count has an inverse"):
        pipeline.inverse_row({"count": 1})


@pytest.mark.parametrize(
    ("label", "predictions", "expected"),
    [
        ("scaled", [0.0, 0.5], [10.0, 100.0]),
        ("code", [1, 0], ["Rome", "Oslo"]),
        ("code", [0.8, 0.1], ["Rome", "Oslo"]),
        ("code_z", [0.9, -1.2], ["Rome", "Oslo"]),
        ("in", [[0.4, 0.6], [0.45, 0.1]], ["Rome", "Oslo"]),
        ("city", ["Rome"], ["Rome"]),
    ],
)
def test_predictions_go_back_to_the_labels_original_form(pipeline_of, label, predictions, expected):
    features = FEATURES | {
        "logged": {"transform": "log", "input": "rows.price"},
        "scaled": {"transform": "min_max", "input": "logged"},
        "code": {"transform": "ordinal", "input": "rows.city"},
        "code_z": {"transform": "standardize", "input": "code"},
    }
    pipeline = pipeline_of("x,city,price\n1,Oslo,10\n3,Rome,1000\n", features, features=["z"], label=label)
    for times in (1, 200):
        assert list(pipeline.inverse_label(np.array(predictions * times))) == pytest.approx(expected * times)


def test_small_and_large_frames_keep_their_index_and_have_the_dtypes_that_transform_gives(store, define):
    rows = {
        "x": [1.5, None],
        "n": [1, None],
        "flag": [True, None],
        "word": ["a", None],
        "day": [date(2024, 1, 1), None],
    }
    define(rows, features=[f"rows.{name}" for name in rows])
    store.build("t")
    pipeline, small = store.pipeline("t"), pa.table(rows).to_pandas().set_axis(pd.Index([9, 4], name="ticket"))
    for frame in (small[:0], small, pd.concat([small] * 100)):
        pd.testing.assert_frame_equal(pipeline.transform(frame), store.transform("t", frame))
