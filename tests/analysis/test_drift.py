import json
import math

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from featurestore.errors import DataError, NotFoundError


def by_name(found):
    return {each["name"]: each for each in found["columns"]}


def test_numbers_get_the_psi_of_deciles_and_scipys_ks(store, built):
    random = np.random.default_rng(0)
    old, new = random.normal(size=1000), random.normal(0.6, size=400)
    found = store.drift(built({"x": old}, features=["rows.x"]), pa.table({"x": new}))
    ordered = np.sort(old)
    shares = np.bincount(np.searchsorted(ordered[99:-1:100], new)) / 400
    (column,) = found["columns"]
    assert column["psi"] == pytest.approx(np.sum((shares - 0.1) * np.log(shares / 0.1)))
    assert column["statistic"] == pytest.approx(stats.ks_2samp(old, new).statistic)
    assert column["mean"] == pytest.approx({"before": old.mean(), "after": new.mean()})
    assert (found["ok"], found["drifted"]) == (False, ["x"])


def test_categories_get_scipys_chi_square_and_the_threshold_sets_the_exit_code(built, cli, tmp_path):
    build = built({"c": ["a"] * 50 + ["b"] * 50}, features=["rows.c"])
    (tmp_path / "new.csv").write_text("c\n" + "a\n" * 80 + "b\n" * 20)
    (column,) = json.loads(cli("drift", build, "new.csv", "--json", code=1).stdout)["columns"]
    expected = stats.chi2_contingency([[50, 50], [80, 20]], correction=False)
    assert (column["statistic"], column["p_value"]) == pytest.approx((expected.statistic, expected.pvalue))
    assert column["psi"] == pytest.approx(0.3 * math.log(0.8 / 0.5) - 0.3 * math.log(0.2 / 0.5))
    assert "No column drifted" in cli("drift", build, "new.csv", "--threshold", 0.5).stdout


@pytest.mark.parametrize("transform", ["one_hot", "count_encode", "target_encode"])
@pytest.mark.parametrize("values", [["a", "b", "new"], [1, 2, 3]])
def test_unseen_categories_are_found_behind_an_encoder(store, built, transform, values):
    build = built(
        {"c": values[:2] * 20, "y": [0, 0, 1, 1] * 10}, {"e": {"transform": transform, "input": "rows.c"}}, label="y"
    )
    found = store.drift(build, pa.table({"c": values * 20}))
    assert found["columns"][0]["unseen"] == {
        "column": "rows.c",
        "categories": 1,
        "rows": 20,
        "examples": [str(values[2])],
    }
    assert "rows.c" in found["drifted"]


def test_missing_values_are_found_behind_an_imputer(store, built):
    build = built({"x": [1.0, 2.0, 3.0] * 20}, {"f": {"transform": "impute", "input": "rows.x"}})
    column = by_name(store.drift(build, pa.table({"x": [1.0, None, 3.0] * 20})))["rows.x"]
    assert (column["missing"], column["verdict"]) == ({"before": 0, "after": 1 / 3}, "drifted")


def test_a_shift_that_each_build_scales_away_is_found_in_the_input(store, built):
    builds = [
        built({"x": np.arange(100.0) + shift}, {"z": {"transform": "standardize", "input": "rows.x"}})
        for shift in (0, 80)
    ]
    assert store.drift(*builds)["drifted"] == ["rows.x"]


@pytest.mark.parametrize("value", [0.0, 9.0, None])
def test_a_constant_drifts_whichever_way_it_moves(store, built, value):
    build = built({"x": [5.0] * 30}, features=["rows.x"])
    assert not store.drift(build, pa.table({"x": pa.array([value] * 30, pa.float64())}))["ok"]


def test_rows_from_one_population_do_not_drift(store, built):
    def rows(seed, count):
        random = np.random.default_rng(seed)
        ids = [f"{seed}-{n}" for n in range(count)]
        return {"id": ids, "c": random.choice([*"abc"], count), "x": random.random(count), "y": random.random(count)}

    settings = {"features": ["risk", "rows.id", "rows.x"], "label": "y", "split": {"method": "random"}}
    first, second = (
        built(rows(n, 2000), {"risk": {"transform": "target_encode", "input": "rows.c"}}, **settings) for n in (1, 2)
    )
    for other in (None, first, second, pa.table(rows(3, 1000)), pa.table(rows(4, 5))):
        assert store.drift(first, other)["drifted"] == []


@pytest.mark.parametrize("label", ["flag", "word", "amount"])
def test_a_feature_that_gives_the_label_away_is_flagged_and_identifiers_are_not(store, built, cli, label):
    random = np.random.default_rng(0)
    customer = random.integers(0, 150, 900)
    level = random.random(150)[customer]
    labels = {"flag": level > 0.8, "word": np.array([*"cab"])[(level * 3).astype(int)], "amount": np.exp(9 * level)}
    columns = {
        "leak": level,
        "useful": level + random.normal(0, 0.3, 900),
        "id": [f"r{n}" for n in range(900)],
        "customer": customer,
        "customer_code": customer.astype(str),
    }
    build = built(columns | {"y": labels[label]}, features=[f"rows.{name}" for name in columns], label="y")
    assert [each["name"] for each in store.drift(build, build)["predicts_label"]] == ["leak"]
    assert "Possible leak: leak alone" in cli("drift", build, build).stdout


def test_what_cannot_be_compared_is_refused(store, built):
    build = built({"x": [1.0, 2.0], "w": [1, 2]}, features=["rows.x"])
    with pytest.raises(DataError, match="has only train rows"):
        store.drift(build)
    with pytest.raises(DataError, match="no new rows"):
        store.drift(build, pa.table({"x": pa.array([], pa.float64())}))
    with pytest.raises(DataError, match="threshold"):
        store.drift(build, build, threshold=math.nan)
    with pytest.raises(NotFoundError, match="'tt' is not a file, and there is no set 'tt'"):
        store.drift(build, "tt")
    with pytest.raises(DataError, match="no feature in common"):
        store.drift(build, built({"x": [1.0, 2.0], "w": [1, 2]}, features=["rows.w"]))


def test_a_weak_feature_is_cleared_of_leaking_without_a_tree(store, built, monkeypatch):
    monkeypatch.delattr("featurestore.analysis.leakage._error")
    x, noise = np.random.default_rng(0).normal(size=(2, 1000))
    build = built({"x": x, "y": x + noise > 0}, features=["rows.x"], label="y")
    assert store.drift(build, build)["predicts_label"] == []


def test_an_encoding_of_rare_categories_does_not_drift_between_random_splits(store, built):
    random = np.random.default_rng(0)
    rows = {"c": [f"c{n}" for n in random.integers(2000, size=1500)], "y": random.integers(2, size=1500)}
    features = {"risk": {"transform": "target_encode", "input": "rows.c"}}
    build = built(rows, features, label="y", split={"method": "random", "test": 0.3})
    found = store.drift(build)
    assert (found["ok"], by_name(found)["risk"]["verdict"]) == (True, "cross-fitted")


def test_an_encoding_of_common_categories_shows_a_shift_among_those_past_the_twentieth(store, built):
    random = np.random.default_rng(0)
    codes = random.integers(400, size=40_000)
    rows = {"c": codes.astype(str), "y": codes + random.normal(size=len(codes))}
    build = built(rows, {"risk": {"transform": "target_encode", "input": "rows.c"}}, label="y")
    common = np.argsort(-np.bincount(codes))[:40]
    later = codes[(codes >= 100) | np.isin(codes, common)]
    assert store.drift(build, pa.table({"c": later.astype(str)}))["drifted"] == ["risk"]


@pytest.mark.parametrize("distinct", [3, 100])
def test_whole_numbers_behind_a_scaler_are_compared_with_later_fractions(store, built, distinct):
    x = np.arange(600) % distinct
    build = built({"x": x}, {"z": {"transform": "standardize", "input": "rows.x"}})
    assert store.drift(build, pa.table({"x": x})).ok
    assert not store.drift(build, pa.table({"x": x + distinct + 0.5})).ok
