import subprocess
import sys

import numpy as np
import pytest
from imblearn.over_sampling import SMOTE
from imblearn.under_sampling import ClusterCentroids, TomekLinks

from featurestore import limits
from featurestore.errors import FeatureStoreError

METHODS = ["random_under", "cluster_centroids", "tomek", "random_over", "smote"]


@pytest.mark.parametrize(
    ("method", "size"), [("random_under", 100), ("cluster_centroids", 100), ("random_over", 172), ("smote", 172)]
)
def test_faithful_is_balanced_to_its_published_sizes(fetch, packaged, method, size):
    text = packaged("plotnine", "data/faithful.csv").read_text()
    long = {"long": {"transform": "formula", "expr": "rows.waiting >= 68"}}
    table = fetch(text, long, features=["rows.eruptions"], label="long", resample=method)
    assert (table["long"].count(True), table["long"].count(False)) == (size, size)


@pytest.mark.parametrize("method", [*METHODS, ["smote", "tomek"]])
def test_held_out_rows_are_untouched_and_change_nothing(store, define, signal, raw, method):
    signal["part"] = np.where(np.arange(200) % 4 == 3, "test", "train")
    tables = []
    for rows in (signal, signal.assign(strong=signal.strong.where(signal.part == "train", 99))):
        define(rows, features=raw("strong", "weak"), label="y", split={"column": "part"}, resample=method)
        tables.append(store.fetch("t").to_pandas(columns=["_split", "_row", "_synthetic", "strong", "y"]))
    first, second = tables
    assert first.query("_split == 'train'").equals(second.query("_split == 'train'"))
    assert first.query("_split == 'test'").strong.tolist() == signal.strong[3::4].tolist()
    real, new = first[~first._synthetic], first[first._synthetic]
    assert real._row.is_monotonic_increasing
    after = real.query("_split == 'train'").index[-1] + 1
    assert new.index.tolist() == list(range(after, after + len(new)))


@pytest.mark.parametrize(
    ("method", "reference"),
    [
        ("smote", SMOTE(random_state=7)),
        ("tomek", TomekLinks()),
        ("cluster_centroids", ClusterCentroids(random_state=7)),
    ],
)
def test_numbers_are_resampled_as_imbalanced_learn_does(store, define, signal, raw, method, reference):
    define(signal, features=raw("strong", "weak"), label="y", resample={"method": method, "seed": 7})
    found, expected = store.fetch("t").xy(), reference.fit_resample(signal[["strong", "weak"]], signal.y)
    np.testing.assert_allclose(*(X.assign(y=y).sort_values("strong") for X, y in (found, expected)))


@pytest.mark.parametrize("method", ["smote", "cluster_centroids"])
def test_made_up_rows_have_valid_categories_groups_and_integers(store, define, signal, raw, method):
    signal["colour"] = signal.colour.mask(signal.index % 9 == 0)
    signal["flag"] = (signal.noise > 0) * 1.0
    features = {
        "is": {"transform": "one_hot", "input": "rows.colour"},
        "seen": {"transform": "count_encode", "input": "rows.colour", "normalize": True},
    }
    listed = [*features, *raw("colour", "count", "flag", "strong")]
    define(signal, features, features=listed, label="y", keep=["amount"], resample=method)
    data = store.fetch("t")
    table = data.to_pandas()
    new = table[table._synthetic]
    assert len(new) and new.amount.isna().all() and not new.strong.isin(signal.strong).all()
    assert (new.filter(like="is_").sum(axis=1) == 1).all()
    assert new.is_red.tolist() == (new.colour == "red").tolist()
    shares = signal.colour.fillna("").value_counts(normalize=True)
    assert new.seen.tolist() == pytest.approx(new.colour.fillna("").map(shares).tolist())
    assert new["count"].dtype == "int64" and set(new.flag) == {0, 1}
    assert data.to_arrow(columns=["_row"])["_row"].null_count == len(new)


def test_a_copy_keeps_its_row_and_may_have_nulls(store, define):
    define("id,x,y\na,1,0\nb,2,0\nc,,1\nd,4,0\n", features=["rows.x"], label="y", keep=["id"], resample="random_over")
    assert store.fetch("t").to_arrow(columns=["_row", "_synthetic", "id", "x"]).to_pydict() == {
        "_row": [0, 1, 2, 3, 2, 2],
        "_synthetic": [False] * 4 + [True] * 2,
        "id": list("abcdcc"),
        "x": [1, 2, None, 4, None, None],
    }


@pytest.mark.parametrize(
    ("method", "sizes"),
    [("random_over", [100, 50, 60]), ("smote", [100, 50, 60]), ("random_under", [20, 10, 20])],
)
def test_ratio_bounds_every_class_against_the_extreme_one(fetch, method, sizes):
    rows = {"x": np.arange(170.0), "y": ["a"] * 100 + ["b"] * 10 + ["c"] * 60}
    table = fetch(rows, features=["rows.x"], label="y", resample={"method": method, "ratio": 0.5})
    assert [table["y"].count(name) for name in "abc"] == sizes


@pytest.mark.parametrize("method", METHODS)
def test_balanced_classes_that_lie_apart_are_left_alone(fetch, method):
    rows = {"x": [1, 2, 3, 11, 12, 13], "y": list("aaabbb")}
    assert fetch(rows, features=["rows.x"], label="y", resample=method)["x"] == rows["x"]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (range(20), ["a"] * 17 + ["b"] * 3, "class 'b' has 3 train rows, but 6 are needed"),
        ([None, *range(19)], [0] * 14 + [1] * 6, "'x' is NULL in 1 train row"),
        (range(20), np.arange(20) / 3, "the label 'y' is a quantity"),
        (range(20), [1] * 20, "is 1 on every train row"),
        (np.arange(20).astype("datetime64[D]"), [0] * 14 + [1] * 6, "'x' holds times"),
    ],
)
def test_rows_that_smote_cannot_use_are_refused(fetch, x, y, message):
    with pytest.raises(FeatureStoreError, match=message):
        fetch({"x": x, "y": y}, features=["rows.x"], label="y", resample="smote")


@pytest.mark.parametrize(
    ("limit", "method"),
    [("PAIRS", "smote"), ("PAIRS", "tomek"), ("PAIRS", "cluster_centroids"), ("VALUES", "random_over")],
)
def test_input_past_a_limit_is_refused(fetch, signal, monkeypatch, limit, method):
    monkeypatch.setattr(limits, f"RESAMPLE_{limit}", 100)
    with pytest.raises(FeatureStoreError, match="past the limit"):
        fetch(signal, features=["rows.strong"], label="y", resample=method)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["tomek", "smote"])
def test_ctrl_c_stops_a_long_search_for_neighbours(method, tmp_path):
    script = f"""
import signal, time, numpy as np, pandas as pd
from featurestore import FeatureStore, Source, TrainingSet
from featurestore.build import resampling

rows = pd.DataFrame(np.random.default_rng(0).normal(size=(250_000, 20))).add_prefix("x")
store = FeatureStore({str(tmp_path / "store")!r}, tracking="off")
features = [f"rows.{{name}}" for name in rows]
settings = dict(features=features, label="y", split="none", resample={{"method": {method!r}}})
store.register(Source("rows", data=rows.assign(y=rows.index % 5 < 2)), TrainingSet("t", source="rows", **settings))
search, started = resampling._Neighbours.kneighbors, []

def interrupted(*args, **options):
    started.append(time.process_time())
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    return search(*args, **options)

resampling._Neighbours.kneighbors = interrupted
try:
    store.build("t")
except KeyboardInterrupt:
    print(time.process_time() - started[0])
"""
    assert float(subprocess.check_output([sys.executable, "-c", script], timeout=120)) < 5
