import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from featurestore.errors import FeatureStoreError

SCALED = {
    "filled": {"transform": "impute", "input": ["rows.strong", "rows.weak"]},
    "z": {"transform": "standardize", "input": "filled"},
}
ENCODED = {
    "risk": {"transform": "target_encode", "input": "rows.colour"},
    "is": {"transform": "one_hot", "input": "rows.colour"},
}


@pytest.fixture
def scaled(store, define, signal):
    define(signal.assign(strong=signal.strong.mask(signal.index % 5 == 0)), SCALED, features=["z"], label="amount")
    return store.transformer("t")


def test_xy_gives_the_raw_rows_from_which_the_build_is_fitted(store, define, signal):
    features = SCALED | {"big": {"transform": "formula", "expr": "rows.amount > 0"}}
    define(signal, features, features=["z"], label="big", where="count > 1", split={"method": "random"})
    transformer, data = store.transformer("t"), store.fetch("t")
    X, y = transformer.xy()
    assert list(X) == ["weak", "strong"] and X.equals(signal.loc[X.index, list(X)])
    assert y.tolist() == data.xy()[1].tolist()
    np.testing.assert_allclose(transformer.fit(X).transform(transformer.xy("test")[0]), data.xy("test")[0])


@pytest.mark.parametrize("jobs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_cross_validation_matches_scikit_learns_own_steps(scaled, jobs):
    X, y = scaled.xy()
    ours = make_pipeline(scaled, KNeighborsRegressor())
    found = cross_validate(ours, X, y, cv=3, n_jobs=jobs, return_estimator=True, error_score="raise")
    expected = cross_val_score(make_pipeline(SimpleImputer(), StandardScaler(), KNeighborsRegressor()), X, y, cv=3)
    np.testing.assert_allclose(found["test_score"], expected)
    assert found["estimator"][0].score(X[:67], y[:67]) == pytest.approx(expected[0])


def test_a_grid_search_tunes_a_features_setting_and_registers_nothing(store, scaled):
    (X, y), before, grid = scaled.xy(), store.list("features"), ["max", "median"]
    ours = GridSearchCV(make_pipeline(scaled, LinearRegression()), {"settransformer__filled__strategy": grid}, cv=2)
    median = cross_val_score(make_pipeline(SimpleImputer(strategy="median"), LinearRegression()), X, y, cv=2)
    assert ours.fit(X, y).best_params_ == {"settransformer__filled__strategy": "median"}
    assert ours.best_score_ == pytest.approx(median.mean())
    assert store.list("features") == before and scaled.get_params()["filled__strategy"] == "mean"


def test_fit_transform_is_cross_fitted_as_a_build_is_and_a_copy_keeps_its_fit(store, define, signal):
    define(signal, ENCODED, label="y")
    transformer = store.transformer("t")
    X, y = transformer.xy()
    fitted = transformer.set_params(**transformer.get_params()).fit_transform(X, y.to_numpy())
    np.testing.assert_allclose(fitted, store.fetch("t").xy()[0])
    np.testing.assert_allclose(copy.deepcopy(transformer).transform(X), store.transform("t", X))
    assert list(transformer.get_feature_names_out()) == list(fitted) == ["risk", "is_blue", "is_green", "is_red"]
    assert transformer.set_output(transform="polars").transform(X).columns == list(fitted)
    with pytest.raises(NotFittedError):
        clone(transformer).transform(X)


def test_select_is_refitted_on_the_y_that_is_given(store, define, signal, raw):
    define(signal, features=raw("noise", "strong"), label="y", select={"method": "correlation", "k": 1})
    transformer = store.transformer("t")
    assert list(transformer.fit_transform(signal, signal.y)) == ["strong"]
    assert list(transformer.fit_transform(signal, signal.noise > 0)) == ["noise"]
    assert list(transformer.set_params(select__k=2).fit_transform(signal, signal.y)) == ["noise", "strong"]


def test_fit_train_drops_outliers_and_resamples_as_a_build_does(store, define, signal):
    signal.loc[3, "weak"] = 50
    define(signal, SCALED, features=["z"], label="y", drop={"outliers": True}, resample="smote")
    for found, expected in zip(store.transformer("t").fit_train(signal, signal.y), store.fetch("t").xy(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_history_is_read_from_todays_sources_or_from_a_builds(store, define, tmp_path):
    timed = {"key": "id", "time": "at"}
    define(
        "id,at\na,2026-01-05\nb,2026-01-05\n",
        {"spent": {"transform": "aggregate", "input": "paid.amount", "agg": "sum", "window": "7d"}},
        tables={"paid": "id,at,amount\na,2026-01-01,1\na,2026-01-04,2\na,2026-01-06,4\n"},
        sources={"rows": timed, "paid": timed},
    )
    today, then = store.transformer("t"), store.transformer(store.build("t").build)
    X, _ = today.xy()
    assert today.fit_transform(X).spent.tolist() == [3, 0]
    assert clone(today).set_params(spent__window="2d").fit_transform(X).spent.tolist() == [2, 0]
    (tmp_path / "paid.csv").write_text("id,at,amount\nb,2026-01-02,8\n")
    assert today.transform(X).spent.tolist() == [0, 8]
    assert then.fit_transform(X).spent.tolist() == [3, 0]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t, X: t.fit(X), "needs `y`"),
        (lambda t, X: t.fit(X, X.y[:5]), "one value for each of 200 rows"),
        (lambda t, X: t.fit(X, X.y.mask(X.index < 2)), "y is missing in 2 rows"),
        (lambda t, X: t.fit(X[["weak"]], X.y), "colour"),
        (lambda t, X: t.fit(X.to_numpy(), X.y), "Pass a pandas"),
        (lambda t, X: t.fit(X[:0], X.y[:0]), "no rows"),
        (lambda t, X: t.set_params(risk__fold=3), "Did you mean 'risk__folds'"),
        (lambda t, X: t.set_params(risk__folds="many").fit(X, X.y), "feature 'risk': `folds`"),
        (lambda t, X: t.set_params(risk__method="leave_one_out").fit(X, X.y), "allow_leak"),
        (lambda t, X: t.xy("test"), "no test rows"),
    ],
)
def test_misuse_is_refused(store, define, signal, use, message):
    define(signal, ENCODED, label="y")
    with pytest.raises(FeatureStoreError, match=message):
        use(store.transformer("t"), pd.DataFrame(signal))


def test_cv_keeps_a_group_on_one_side_so_noise_scores_as_noise(store, define):
    random, patient = np.random.default_rng(0), np.arange(240) % 60
    rows = {"patient": patient, "x": random.normal(size=60)[patient], "y": random.normal(size=60)[patient]}
    define(rows, features=["rows.x"], label="y", split={"method": "random", "by": "patient"})
    features = store.transformer("t")
    (X, y), model = features.xy(), make_pipeline(features, KNeighborsRegressor(1))
    assert cross_val_score(model, X, y, cv=3).mean() > 0.9 > 0 > cross_val_score(model, X, y, cv=features.cv(3)).mean()
    some = X[::-2]
    for fit, scored in copy.deepcopy(features.cv(3)).split(some):
        assert set(some.index[fit] % 60).isdisjoint(some.index[scored] % 60) and len(fit) + len(scored) == len(some)
    with pytest.raises(FeatureStoreError, match="Keep that index"):
        features.cv(3).split(X.reset_index(drop=True))


def test_cv_fits_on_the_past(store, define):
    days = np.random.default_rng(0).permutation(9)
    rows = {"x": days, "at": days.astype("datetime64[D]"), "y": days / 2}
    define(rows, features=["rows.x"], label="y", sources={"rows": {"time": "at"}})
    X, y = (features := store.transformer("t")).xy()
    found = [[set(X.x.iloc[part]) for part in fold] for fold in features.cv(2).split(X, y)]
    assert found == [[{0, 1, 2}, {3, 4, 5}], [set(range(6)), {6, 7, 8}]]


def test_cv_stratifies_classes_and_weights_go_with_the_rows(store, define, signal):
    define(signal, features=["rows.weak"], label="y", weight="count")
    X, y = (features := store.transformer("t")).xy()
    assert [y.iloc[scored].sum() for _, scored in features.cv(5).split(X, y)] == [10] * 5
    assert features.weights().equals(signal["count"])
