import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import StandardScaler

from featurestore import FeatureStoreError

WEIGHTED = {
    "z": {"transform": "standardize", "input": "rows.x"},
    "filled": {"transform": "impute", "input": "rows.x"},
    "filled_by": {"transform": "impute", "input": "rows.x", "by": "rows.g"},
    "usual": {"transform": "group", "input": "rows.x", "by": "rows.g"},
}


@pytest.fixture
def rows():
    random = np.random.default_rng(0)
    x, g = 1e6 + random.normal(size=40), random.choice(list("abc"), 40)
    x[::7] = np.nan
    return pd.DataFrame({"x": x, "g": g, "w": random.integers(0, 4, 40), "y": random.normal(size=40)})


@pytest.mark.parametrize("classes", [False, True])
def test_a_row_of_weight_n_counts_as_n_rows(store, define, rows, classes):
    features = WEIGHTED | {"risk": {"transform": "target_encode", "input": "rows.g"}}
    rows["y"] = np.where(rows.y > 0, "yes", "no") if classes else rows.y
    define(rows.loc[rows.index.repeat(rows.w)].reset_index(drop=True), features, label="y")
    expected = store.transform(store.build("t").build, rows)
    define(rows, features, label="y", weight="w")
    data = store.fetch("t")
    np.testing.assert_allclose(store.transform("t", rows.drop(columns="w")), expected, rtol=1e-12, atol=1e-8)
    assert data.weights().tolist() == rows.w.tolist() and data.features == list(features)
    transformer = store.transformer("t")
    np.testing.assert_allclose(transformer.fit_transform(*transformer.xy()), data.xy()[0])
    assert store.verify().ok


def test_another_weight_is_another_fit_and_may_be_a_feature(store, define, rows):
    features = {"z": WEIGHTED["z"], "share": {"transform": "formula", "expr": "1 / (rows.w + 1)"}}
    for weight, values in {None: None, "w": rows.w, "share": 1 / (rows.w + 1)}.items():
        define(rows, features, features=["z", "rows.*"], label="y", weight=weight)
        X, _ = store.fetch("t").xy()
        expected = StandardScaler().fit(rows[["x"]], sample_weight=values).transform(rows[["x"]])
        np.testing.assert_allclose(X[["z"]], expected, atol=1e-8)
        assert ("w" in X) == (weight != "w")


def test_weights_that_are_made_from_the_label_reach_no_feature(store, define, rows):
    features = {"z": WEIGHTED["z"], "balance": {"transform": "formula", "expr": "1 + 9 * abs(rows.y)"}}
    define(rows, features, features=["z"], label="y", weight="balance")
    data = store.fetch("t")
    np.testing.assert_allclose(data.xy()[0], StandardScaler().fit_transform(rows[["x"]]), atol=1e-8)
    np.testing.assert_allclose(data.weights(), 1 + 9 * abs(rows.y))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weight": "g"}, "`weight`: 'g' is of type string"),
        ({"weight": "z"}, "cannot also weigh them"),
        ({"weight": "x"}, "the weight 'x' is NULL in 6 rows"),
        ({"weight": "y"}, "the weight 'y' is below zero"),
        ({"weight": "w", "where": "w = 0"}, "is 0 in every row"),
        ({"weight": "w", "label": "g", "resample": "smote"}, "smote makes up rows"),
    ],
)
def test_weights_that_mean_nothing_are_refused(fetch, rows, settings, message):
    with pytest.raises(FeatureStoreError, match=message):
        fetch(rows, {"z": WEIGHTED["z"]}, **settings)
