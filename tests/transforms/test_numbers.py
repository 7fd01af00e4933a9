"""Maths, scaling, outliers, components and clusters, against NumPy, SciPy and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import preprocessing
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

SIZES = ["bill", "depth", "flipper", "mass"]


@pytest.mark.parametrize(
    ("name", "settings", "reference"),
    [
        ("log", {}, np.log),
        ("log", {"base": 2, "offset": 0.5}, lambda x: np.log2(x + 0.5)),
        ("log", {"offset": 1}, np.log1p),
        ("power", {"exponent": 0.5}, np.sqrt),
        ("power", {"exponent": 1 / 3}, np.cbrt),
        ("power", {"exponent": -1}, np.reciprocal),
        ("power", {"exponent": 3}, lambda x: x**3),
        ("power", {"exponent": 1.5}, lambda x: x**1.5),
    ],
)
def test_a_function_matches_numpy_and_inverts(name, settings, reference, run, matches, penguins):
    with np.errstate(invalid="ignore"):
        expected = reference(penguins.carbon)
    fitted = run(name, penguins, "carbon", **settings)
    matches(fitted.columns, expected)
    matches(fitted.inverted, penguins.carbon.where(expected.notna()))


def test_zero_has_no_log_and_no_reciprocal(run):
    assert run("log", {"x": [0, 1]}, "x").columns[0].to_pylist() == [None, 0]
    assert run("power", {"x": [0, -8]}, "x", exponent=-1).columns[0].to_pylist() == [None, -0.125]


@pytest.mark.parametrize(
    ("name", "shift", "reference"), [("box_cox", 2, stats.boxcox), ("yeo_johnson", 0, stats.yeojohnson)]
)
def test_a_fitted_power_matches_scipy(name, shift, reference, run, matches, penguins, train):
    shifted = penguins.carbon + shift
    power = reference(shifted[train].dropna())[1]
    fitted = run(name, penguins, "carbon", shift=shift, train=train)
    assert fitted.params["lambda"] == pytest.approx(power, rel=1e-6)
    matches(fitted.columns, reference(shifted, fitted.params["lambda"]))
    matches(fitted.inverted, penguins.carbon)


def test_diamond_prices_give_the_published_figures(run, diamonds):
    prices = diamonds[["price"]]
    assert run("box_cox", prices, "price").params["lambda"] == pytest.approx(-0.066990, abs=1e-6)
    scaled = run("standardize", prices, "price")
    assert scaled.columns[0][0].as_py() == pytest.approx(-0.904095, abs=1e-6)
    assert scaled.inverted[0][0].as_py() == pytest.approx(326)


@pytest.mark.parametrize("settings", [{}, {"degree": 3, "bias": True}, {"degree": 3, "interaction_only": True}])
def test_polynomial_matches_scikit_learn(settings, run, matches, penguins):
    complete = penguins[SIZES].dropna()
    reference = preprocessing.PolynomialFeatures(
        settings.get("degree", 2), interaction_only="interaction_only" in settings, include_bias="bias" in settings
    )
    matches(run("polynomial", complete, SIZES, **settings).columns, reference.fit_transform(complete))


def test_a_product_is_named_by_its_factors_and_null_only_with_one_of_them(run):
    columns = run("polynomial", {"a": [2**40, 3], "b": [2, None]}, ["a", "b"]).columns.to_pydict()
    assert columns == {
        "a": [2**40, 3],
        "b": [2, None],
        "a_pow2": [2**80, 9],
        "a_x_b": [2**41, None],
        "b_pow2": [4, None],
    }


@pytest.mark.parametrize("column", ["mass", "carbon", "year", "flat"])
@pytest.mark.parametrize(
    ("name", "settings", "reference"),
    [
        ("standardize", {}, preprocessing.StandardScaler()),
        ("min_max", {"range": [-1, 3]}, preprocessing.MinMaxScaler((-1, 3))),
        ("max_abs", {}, preprocessing.MaxAbsScaler()),
        ("robust_scale", {}, preprocessing.RobustScaler()),
    ],
)
def test_a_scaler_matches_scikit_learn_and_inverts(name, settings, reference, column, run, matches, penguins, train):
    x = penguins[[column]]
    fitted = run(name, x, column, train=train, **settings)
    matches(fitted.columns, reference.fit(x[train]).transform(x))
    matches(fitted.inverted, x)


def test_mean_normalize_divides_by_the_range(run, matches, penguins, train):
    seen = penguins.mass[train]
    expected = (penguins.mass - seen.mean()) / (seen.max() - seen.min())
    matches(run("mean_normalize", penguins, "mass", train=train).columns, expected)


def test_tiny_spread_is_still_spread(run, matches):
    expected = [-(1.5**0.5), 0, 1.5**0.5]
    matches(run("standardize", {"x": [1e-12, 2e-12, 3e-12]}, "x").columns, expected)
    matches(run("standardize", {"x": [2.0**40, 2.0**40 + 1, 2.0**40 + 2]}, "x").columns, expected)


@pytest.mark.filterwarnings("ignore:n_quantiles")
@pytest.mark.parametrize("column", ["flipper", "year", "flat", "complete"])
@pytest.mark.parametrize(("output", "quantiles"), [("uniform", 1000), ("uniform", 17), ("normal", 33)])
def test_quantile_scale_matches_scikit_learn_on_ties_and_between_them(
    column, output, quantiles, run, matches, penguins, train
):
    x = penguins[[column]].astype(float)
    x[~train] += np.resize([0, 0.25, -0.25], (np.count_nonzero(~train), 1))
    reference = preprocessing.QuantileTransformer(n_quantiles=quantiles, output_distribution=output).fit(x[train])
    fitted = run("quantile_scale", x, column, train=train, output=output, quantiles=quantiles)
    matches(fitted.columns, reference.transform(x))
    matches(fitted.inverted, x.clip(x[column][train].min(), x[column][train].max()))


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
@pytest.mark.parametrize(("axis", "number"), [("rows", 1), ("columns", 0)])
def test_normalize_matches_scikit_learn(norm, axis, number, run, matches, penguins):
    x = penguins[["bill", "carbon"]].dropna().assign(zero=0)
    x.iloc[0] = 0
    matches(run("normalize", x, list(x), norm=norm, axis=axis).columns, preprocessing.normalize(x, norm, axis=number))


@pytest.mark.parametrize("norm", ["l1", "l2", "max"])
def test_a_row_with_a_null_has_no_length(norm, run):
    columns = run("normalize", {"a": [3.0, 0.0], "b": [None, 2.0]}, ["a", "b"], norm=norm).columns
    assert columns.to_pydict() == {"a": [None, 0], "b": [None, 1]}


@pytest.mark.parametrize(
    ("settings", "bounds"),
    [
        ({"factor": 0.2}, lambda x: x.quantile([0.25, 0.75]) + np.array([-0.2, 0.2]) * stats.iqr(x.dropna())),
        ({"method": "std", "factor": 1}, lambda x: (x.mean() - x.std(), x.mean() + x.std())),
        ({"method": "percentile"}, lambda x: x.quantile([0.01, 0.99])),
        ({"method": "percentile", "upper": 0.9}, lambda x: (-np.inf, x.quantile(0.9))),
        ({"method": "fixed", "lower": 3500}, lambda x: (3500, np.inf)),
    ],
)
def test_bounds_come_from_train_and_keep_null(settings, bounds, run, matches, penguins, train):
    x = penguins.mass
    clipped = x.clip(*bounds(x[train]))
    matches(run("clip", penguins, "mass", train=train, **settings).columns, clipped)
    matches(run("outlier_flag", penguins, "mass", train=train, **settings).columns, (clipped != x).where(x.notna()))


def test_default_bounds_are_tukeys_fences_and_three_deviations(run):
    assert run("clip", {"x": [1, 2, 3, 4, 5]}, "x").params == {"lower": -1, "upper": 7}
    assert run("clip", {"x": [1, 2, 3]}, "x", method="std").params == {"lower": -1, "upper": 5}


def test_clipping_to_whole_bounds_keeps_integers_exact(run):
    assert run("clip", {"x": [2**53 + 1, -1]}, "x", method="fixed", lower=0).columns[0].to_pylist() == [2**53 + 1, 0]


@pytest.mark.parametrize("standardize", [True, False])
def test_pca_matches_scikit_learn_with_its_signs(standardize, run, matches, penguins, train):
    x = penguins[[*SIZES, "flat"]]
    scaled = preprocessing.StandardScaler(with_std=standardize).fit(x[train].dropna()).transform(x)
    complete = x.notna().all(axis=1).to_numpy()
    reference = PCA(4, svd_solver="full").fit(scaled[train & complete])
    expected = np.full((len(x), 4), np.nan)
    expected[complete] = reference.transform(scaled[complete])
    fitted = run("pca", x, list(x), train=train, components=4, standardize=standardize)
    matches(fitted.columns, expected)
    matches(fitted.inverted, x.where(pd.Series(complete), axis=0))
    assert fitted.params["explained_variance"] == pytest.approx(reference.explained_variance_, rel=1e-9)


def test_mtcars_gives_the_published_components(run, mtcars):
    fitted = run("pca", mtcars, list(mtcars.loc[:, "cyl":]), components=0.8)
    assert fitted.params["explained_variance_ratio"] == pytest.approx([0.57602174, 0.26496432])
    assert fitted.params["explained_variance"] == pytest.approx([5.9460309, 2.73511555])
    first = {suffix: abs(value) for suffix, value in fitted.columns.to_pylist()[0].items()}
    assert first == pytest.approx({"1": 0.632134, "2": 1.739877}, abs=1e-6)


@pytest.mark.parametrize("standardize", [True, False])
def test_kmeans_matches_scikit_learn(standardize, run, matches, penguins, train):
    x = penguins[[*SIZES, "flat"]].dropna()
    train = train[x.index]
    scaled = preprocessing.StandardScaler(with_std=standardize).fit(x[train]).transform(x)
    reference = KMeans(3, n_init=2, random_state=7).fit(scaled[train])
    settings = {"train": train, "clusters": 3, "n_init": 2, "seed": 7, "standardize": standardize}
    matches(run("kmeans", x, list(x), **settings).columns, reference.predict(scaled))
    matches(run("kmeans", x, list(x), output="distances", **settings).columns, reference.transform(scaled))
