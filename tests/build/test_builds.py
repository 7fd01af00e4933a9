import math
import os
import sys
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore, FeatureStoreError
from featurestore.build.writer import write_parquet
from featurestore.errors import DataError, DefinitionError
from featurestore.storage.files import Files

ROWS = "id,x,colour,y\n1,1,red,0\n2,,blue,1\n3,5,red,1\n"
FEATURES = {
    "filled": {"transform": "impute", "input": "rows.x"},
    "unit": {"transform": "min_max", "input": "filled"},
    "is": {"transform": "one_hot", "input": "rows.colour"},
}
SET = {"features": ["is", "unit", "rows.x"], "keep": "id", "label": "y"}
TABLE = {"_split": ["train"] * 3, "id": [1, 2, 3], "is_blue": [0, 1, 0], "is_red": [1, 0, 1]}
TABLE |= {"unit": [0, 0.5, 1], "x": [1, None, 5], "y": [0, 1, 1]}


def test_a_table_has_the_split_kept_columns_features_then_the_label(fetch):
    assert list(fetch(ROWS, FEATURES, **SET).items()) == list(TABLE.items())


def test_every_way_of_reading_gives_the_same_table(store, define, tmp_path):
    define(ROWS, FEATURES, **SET)
    data = store.fetch("t")
    data.write(tmp_path / "out.parquet")
    data.write(tmp_path / "out.csv")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == TABLE
    assert pl.read_csv(tmp_path / "out.csv").to_dict(as_series=False) == TABLE
    assert [batch.num_rows for batch in data.batches(size=2)] == [2, 1]
    assert pa.Table.from_batches(data.batches(size=2)).to_pydict() == TABLE
    features, label = data.xy("train")
    assert (list(features), label.tolist(), str(features["x"].dtype)) == (
        ["is_blue", "is_red", "unit", "x"],
        [0, 1, 1],
        "Int64",
    )


def test_values_of_every_type_pass_through_exactly(store, fetch):
    rows = {
        "big": [2**53 + 1, None],
        "flag": [True, None],
        "day": [date(1969, 12, 31), None],
        "at": [datetime(2026, 1, 1, 0, 0, 0, 1, UTC), None],
        "items": [["a", "b"], None],
        "text": ["", None],
        "Text": ["upper", "case"],
    }
    assert fetch(rows, features=[f"rows.{name}" for name in rows]) == {"_split": ["train"] * 2, **rows}
    assert store.fetch("t").to_pandas()["big"][0] == 2**53 + 1


def test_the_same_inputs_reuse_the_same_build_in_any_store(store, define, tmp_path):
    define(ROWS, FEATURES, **SET)
    first, second = store.build("t"), store.build("t")
    assert (first.reused, second.reused, second.build) == (False, True, first.build)
    other, (rows, t) = (
        FeatureStore(tmp_path / "other"),
        ({"path": "rows.csv"}, {"source": "rows", "split": "none", **SET}),
    )
    other.register({"sources": {"rows": rows}, "features": FEATURES, "training_sets": {"t": t}})
    assert other.build("t").build == first.build


def test_a_build_outlives_its_file_and_a_name_follows_it(store, define, tmp_path):
    define(ROWS, FEATURES, **SET)
    first, before = store.build("t").build, (path := tmp_path / "rows.csv").stat()
    path.write_text(ROWS.replace("5", "9"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time as before
    assert store.fetch("t").to_arrow()["x"].to_pylist() == [1, None, 9]
    path.unlink()
    assert store.fetch(first[:8]).to_arrow().to_pydict() == TABLE
    with pytest.raises(FeatureStoreError, match=r"rows\.csv"):
        store.fetch("t")


def test_an_edit_fits_and_stores_only_what_changed(store, define, monkeypatch):
    define(ROWS, FEATURES, **SET)
    store.build("t")
    before = set((store.path / "columns").iterdir())
    define(ROWS, FEATURES | {"unit": {"transform": "formula", "expr": "filled * 2"}}, **SET)
    monkeypatch.delattr("featurestore.engine.local.answer")
    data = store.fetch("t")
    (new,) = set((store.path / "columns").iterdir()) - before
    assert pq.read_table(new).to_pydict() == {"unit": [2, 6, 10]}
    assert data.to_arrow().to_pydict() == TABLE | {"unit": [2, 6, 10]}
    assert (data.result.columns_reused, data.result.columns) == (5, 6)


def test_another_split_refits_and_another_label_re_encodes(store, fetch):
    rows = {"x": [0, 1, 4], "c": ["a"] * 3, "p": ["train", "train", "test"], "y": [0, 2, 1], "w": [6, 8, 7]}
    features = {
        "unit": {"transform": "min_max", "input": "rows.x"},
        "twice": {"transform": "formula", "expr": "unit * 2"},
    }
    assert fetch(rows, features)["twice"] == [0, 0.5, 2]
    assert fetch(rows, features, split={"column": "p"})["twice"] == [0, 2, 8]
    assert fetch(rows, features, where="x > 0")["twice"] == [0, 2]
    risk = {"risk": {"transform": "target_encode", "input": "rows.c"}}
    assert [fetch(rows, risk, label=label, split={"column": "p"})["risk"][2] for label in "yw"] == [1, 7]


def test_nulls_are_counted_where_they_arise_also_in_a_reused_column(store, define):
    features = {"logged": {"transform": "log", "input": "rows.x"}, "filled": {"transform": "impute", "input": "logged"}}
    rows = {"x": [0, -1, None, 1], "z": [1, 2, 3, 4]}
    for more in ([], ["rows.z"]):
        define(rows, features, features=["filled", *more])
        assert store.build("t").nulls_introduced == {"logged": 2}


def test_clashing_suffixes_are_numbered_and_clashing_features_refused(fetch):
    rows, one_hot = {"c": ["a", "A", "a_2"]}, {"is": {"transform": "one_hot", "input": "rows.c"}}
    assert fetch(rows, one_hot) == {
        "_split": ["train"] * 3,
        "is_A": [0, 1, 0],
        "is_a_3": [1, 0, 0],
        "is_a_2": [0, 0, 1],
    }
    with pytest.raises(FeatureStoreError, match="both give a column named 'is_a'"):
        fetch(rows, one_hot | {"is_a": {"transform": "formula", "expr": "1"}})


def test_a_feature_of_several_columns_can_be_read_whole_or_by_column(fetch):
    features = {
        "is": {"transform": "one_hot", "input": "rows.colour"},
        "red": {"transform": "formula", "expr": "is_red * 10"},
        "any": {"transform": "count_true", "input": "is"},
        "scaled": {"transform": "min_max", "input": ["rows.id", "red"]},
    }
    table = fetch(ROWS, features, features=["any", "scaled", "is_blue"])
    del table["_split"]
    assert table == {"any": [1, 1, 1], "scaled_id": [0, 0.5, 1], "scaled_red": [1, 0, 1], "is_blue": [0, 1, 0]}
    with pytest.raises(FeatureStoreError, match="gives no column 'is_green'"):
        fetch(ROWS, features, features=["is_green"])


def test_a_large_table_in_little_memory_equals_pandas(store, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.engine.frame.PART_ROWS", 7_000)
    monkeypatch.setattr("featurestore.engine.frame.BATCH_ROWS", 3_000)
    monkeypatch.setattr("featurestore.engine.rows._BYTES_PER_VALUE", 10**9)
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=30_000), "c": random.integers(900, size=30_000).astype(str)})
    frame["n"] = np.arange(len(frame))
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=4_000)
    features = {
        "z": {"transform": "robust_scale", "input": "rows.x"},
        "mean": {"transform": "group", "input": "z", "by": "rows.c"},
    }
    t = {"source": "rows", "features": list(features), "where": "n > 17000 or n < 100"}
    store.register({"sources": {"rows": {"path": "rows.parquet"}}, "features": features, "training_sets": {"t": t}})
    kept = frame.query("n > 17000 or n < 100")
    z = (kept.x - kept.x.median()) / (kept.x.quantile(0.75) - kept.x.quantile(0.25))
    data = store.fetch("t")
    for table in (data.to_arrow(), pa.Table.from_batches(data.batches())):
        np.testing.assert_allclose(table["z"], z)
        np.testing.assert_allclose(table["mean"], z.groupby(kept.c).transform("mean"), atol=1e-12)


def test_new_rows_come_back_as_the_kind_of_frame_that_they_were(store, define):
    define(ROWS, FEATURES, **SET)
    with pytest.raises(FeatureStoreError, match="has not been built"):
        store.transform("t", pd.DataFrame())
    store.build("t")
    rows = pd.DataFrame({"X ": [9, None], "colour": ["green", "red"]}, index=["a", "b"])
    expected = {"is_blue": [0, 0], "is_red": [0, 1], "unit": [2, 0.5], "x": [9, None]}
    assert store.transform("t", rows).index.tolist() == ["a", "b"]
    assert store.transform("t", rows).to_dict("list") == expected
    assert store.transform("t", pl.from_pandas(rows)).to_dict(as_series=False) == expected
    assert store.transform("t", pa.table(rows.assign(id=7, y=1)), label=True).to_pydict() == {
        "id": [7, 7],
        **expected,
        "y": [1, 1],
    }
    assert store.transform("t", rows[:0]).shape == (0, 4)
    with pytest.raises(FeatureStoreError, match="no column 'colour'"):
        store.transform("t", rows.drop(columns="colour"))


def test_a_python_function_beside_the_definitions_is_versioned_by_its_text(store, fetch, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    own = {"f": {"transform": "python", "function": "own_functions:f", "input": "rows.id"}}
    (module := tmp_path / "own_functions.py").write_text("def f(x): return x * 2")
    assert fetch(ROWS, own)["f"] == [2, 4, 6]
    module.write_text("def f(x): return x * 3")
    with pytest.raises(FeatureStoreError, match="has changed"):
        store.transform("t", pd.DataFrame({"id": [1]}))
    assert fetch(ROWS, own)["f"] == [3, 6, 9]
    module.write_text("def f(x): return x - x.mean()")
    with pytest.raises(FeatureStoreError, match="its own row alone"):
        fetch(ROWS, own)


def test_a_folders_files_may_hold_one_column_in_different_types(store, tmp_path):
    (tmp_path / "rows").mkdir()
    for number, words in enumerate([pa.array(["a", "b"]), pa.nulls(1), pa.array(["a"], pa.large_string())]):
        pq.write_table(pa.table({"word": words}), tmp_path / f"rows/{number}.parquet")
    features, t = {"seen": {"transform": "count_encode", "input": "rows.word"}}, {"source": "rows", "features": "seen"}
    store.register({"sources": {"rows": {"path": "rows"}}, "features": features, "training_sets": {"t": t}})
    assert store.fetch("t").to_arrow()["seen"].to_pylist() == [2, 1, 1, 2]


def test_a_functions_own_helper_modules_are_in_its_version(fetch, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    own = {"f": {"transform": "python", "function": "uses_helper:f", "input": "rows.id"}}
    (tmp_path / "uses_helper.py").write_text("from its_helper import FACTOR\ndef f(x): return x * FACTOR")
    for factor in (2, 100):
        (tmp_path / "its_helper.py").write_text(f"FACTOR = {factor}")
        assert fetch(ROWS, own)["f"] == [factor, 2 * factor, 3 * factor]


def test_no_real_name_is_taken_for_one_that_the_data_has_yet_to_decide(fetch):
    rows = {"c": ["*", "a"], "w": ["x", None], "$table": [0, 2]}
    features = {
        "is": {"transform": "one_hot", "input": "rows.c"},
        "filled": {"transform": "impute", "input": ["is", "rows.w"], "strategy": "mode"},
        "loud": {"transform": "formula", "expr": "upper(filled_w)"},
        "unit": {"transform": "min_max", "input": ["rows.$table"]},
    }
    table = fetch(rows, features, features=["loud", "filled_is_a", "unit"])
    assert list(table.values())[1:] == [["X", "X"], [0, 1], [0, 1]]
    with pytest.raises(FeatureStoreError, match="gives no column 'is_b'"):
        fetch(rows, features, features=["is_b"])


@pytest.mark.parametrize(("classes", "column"), [("ab", "risk"), ("abc", "risk_b")])
def test_an_encoding_of_a_text_label_can_be_built_on(store, fetch, classes, column):
    rows = {"c": ["k"] * 30, "y": list(classes * 30)[:30]}
    features = {
        "risk": {"transform": "target_encode", "input": "rows.c"},
        "f": {"transform": "formula", "expr": f"{column} * 6"},
    }
    fetch(rows, features, features=["f"], label="y")
    assert store.transform("t", pd.DataFrame({"c": ["k"]}))["f"][0] == pytest.approx(6 / len(classes))


def test_a_long_chain_of_fits_starts_again_when_rows_are_dropped(fetch):
    features = {f"f{n}": {"transform": "min_max", "input": f"f{n - 1}" if n else "rows.x"} for n in range(12)}
    table = fetch({"x": [1, 2, 3, 4, 5, 90]}, features, features=["f11"], drop={"outliers": True})
    assert table["f11"] == [0, 0.25, 0.5, 0.75, 1]


def test_a_long_chain_is_computed_once_and_still_counts_its_new_nulls(store, define, monkeypatch):
    features, last = {}, "rows.x"
    for depth in range(3):
        features[f"unit{depth}"] = {"transform": "min_max", "input": last}
        features[last := f"log{depth}"] = {"transform": "log", "input": f"unit{depth}"}
    features["end"] = {"transform": "min_max", "input": last}
    define({"x": [0.0, 1, 2, 4, 8, 16, None]}, features, features=["end"])
    logs, ln = [], pc.ln
    monkeypatch.setattr(pc, "ln", lambda values: logs.append(values) or ln(values))
    data = store.fetch("t")
    # Each logarithm loses the least value, which was scaled to zero. 2 to 16 become quarters, then 1/2, log4(3) and 1.
    assert data.to_arrow()["end"].to_pylist() == [
        None,
        None,
        None,
        0,
        pytest.approx(1 - math.log(math.log(3, 4)) / math.log(1 / 2)),
        1,
        None,
    ]
    assert (data.result.nulls_introduced, len(logs)) == ({"log0": 1, "log1": 1, "log2": 1}, 3)


@pytest.mark.parametrize("training", ["word,x\n a ,1\nb,3\n", {"word": [" a ", "b"], "x": [1, 3]}])
@pytest.mark.parametrize("x", ["x", "X"])
def test_new_rows_in_parquet_are_read_as_the_same_rows_in_a_frame(store, define, training, x):
    features = {
        "n": {"transform": "count_encode", "input": "rows.word"},
        "u": {"transform": "min_max", "input": "rows.x"},
    }
    define(training, features)
    store.build("t")
    rows = pa.table({"word": [" a ", "c"], x: pa.array([2, None], pa.int16())})
    pq.write_table(rows, "new.parquet")
    store.transform("t", "new.parquet", "out.parquet")
    assert (
        pq.read_table("out.parquet").to_pydict()
        == store.transform("t", rows).to_pydict()
        == {"n": [1, 0], "u": [0.5, None]}
    )


def test_a_whole_number_column_takes_fractions_later_unless_it_is_a_category(store, built):
    features = {
        "z": {"transform": "standardize", "input": "rows.age"},
        "code": {"transform": "ordinal", "input": "rows.rank"},
        "rank_z": {"transform": "standardize", "input": "rows.rank"},
    }
    built("age,rank\n30,1\n40,2\n", features)
    assert store.transform("t", pd.DataFrame({"age": [37.5], "rank": [2]}))["z"].tolist() == [0.5]
    with pytest.raises(DataError, match=r"rank.*1\.5"):
        store.transform("t", pd.DataFrame({"age": [30], "rank": [1.5]}))


def test_the_parts_of_a_local_time_need_their_zone(define, fetch):
    rows, oslo = "t\n2024-03-05 00:30\n", {"rows": {"timezone": "Europe/Oslo"}}
    day = {"transform": "date_parts", "input": "rows.t", "parts": "day"}
    with pytest.raises(DefinitionError, match="Set `timezone: Europe/Oslo`"):
        define(rows, {"d": day}, sources=oslo)
    found = [fetch(rows, {"d": day | {"timezone": zone}}, sources=oslo)["d_day"] for zone in ("Europe/Oslo", "Etc/UTC")]
    assert found == [[5], [4]]


@pytest.mark.parametrize("encoder", ["one_hot", "ordinal"])
def test_a_target_encoding_is_no_category(define, encoder):
    features = {"risk": {"transform": "target_encode", "input": "rows.colour"}}
    with pytest.raises(DefinitionError, match="has never seen"):
        define(ROWS, features | {"code": {"transform": encoder, "input": "risk"}}, label="y")


def test_a_null_that_first_appears_in_a_late_batch_is_stored(tmp_path):
    batches = [pa.table({"x": pa.array(values, pa.float64()), "n": [1, 2]}) for values in ([1, 2], [3, None], [5, 6])]
    with Files(tmp_path).staging() as staging:
        stored = pq.read_table(staging.path(write_parquet(batches, staging)))
    assert stored.to_pydict() == {"x": [1, 2, 3, None, 5, 6], "n": [1, 2] * 3}
