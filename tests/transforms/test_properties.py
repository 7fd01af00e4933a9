"""What must hold of the whole catalogue, whatever SciPy and scikit-learn say."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

from featurestore.errors import DataError, DefinitionError, LeakError

random = np.random.default_rng(0)
skewed = random.gamma(2, size=300)
COLUMNS = {
    "latitudes": 51.4 + (skewed / 20).round(4),
    "years": 2024 - (skewed * 3).round(),
    "years and a zero": np.append(2024 - (skewed * 3).round(), 0),
    "years and two markers": np.append(2024 - (skewed * 3).round(), [-998, -999]),
    "longitudes": -73.9 - (skewed / 20).round(4),
    "depths": -4000 + (skewed * 3).round(),
    "epoch seconds": 1.7e9 + (skewed * 1e4).round(),
    "epoch microseconds": 1.7e15 + np.append((skewed * 1e12).round(), [1, 2, 3]),
    "a large offset": 1e15 + (skewed * 3).round(),
    "a tight core and far outliers": np.append(100 + skewed.round(2), [1e4, 1e4 + 1, 1e6]),
    "tiny": (skewed.round(2) + 1) * 1e-20,
    "huge": (20 - skewed.round(2)) * 1e40,
    "mostly zero": np.append(np.zeros(300), [1, 2, 500, 501]),
    "ordinary": skewed.round(3),
}
MONOTONE = ["box_cox", "yeo_johnson", "standardize", "min_max", "max_abs", "robust_scale", "mean_normalize"]
NET = random.uniform(1, 1000, 200).round(2)
RATIO = (NET * 1.1).round(3) / NET


def values(fitted, position=0):
    return fitted.columns[position].to_numpy()


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("name", [*MONOTONE, "quantile_scale"])
def test_a_monotone_transform_keeps_distinct_values_distinct_and_finite(name, column, run):
    x = COLUMNS[column]
    if name == "box_cox" and x.min() <= 0:
        with pytest.raises(DataError, match="needs positive values"):
            run(name, {"x": x}, "x")
        return
    fitted = run(name, {"x": x}, "x")
    assert np.abs(values(fitted)).max() < 1e38
    assert (stats.rankdata(values(fitted)) == stats.rankdata(x)).all()
    assert np.abs(fitted.inverted[0].to_numpy() - x).max() <= 1e-6 * np.ptp(x) + np.spacing(np.abs(x).max())


@pytest.mark.parametrize("column", ["carat", "depth", "table", "price"])
@pytest.mark.parametrize(("name", "reference"), [("box_cox", stats.boxcox), ("yeo_johnson", stats.yeojohnson)])
def test_an_ordinary_column_keeps_scipys_values(name, reference, column, run, matches, diamonds):
    x = diamonds[column][:5000].astype(float)
    matches(run(name, {"x": x}, "x").columns, reference(x)[0])


@pytest.mark.parametrize("column", ["latitudes", "years", "epoch seconds"])
@pytest.mark.parametrize("name", ["box_cox", "yeo_johnson"])
def test_a_centred_power_removes_skew_and_orders_far_new_rows(name, column, run):
    x, far = COLUMNS[column], [1e-3, 1, 2, 10, 1e11, 1e12]
    fitted = run(name, {"x": [*x, *far]}, "x", train=[True] * len(x) + [False] * len(far))
    assert abs(stats.skew(values(fitted)[: len(x)])) < abs(stats.skew(x)) / 3
    assert (np.diff(values(fitted)[len(x) :]) > 0).all()
    assert fitted.inverted[0].to_numpy()[len(x) :] == pytest.approx(far, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        *((name, {}, 0) for name in ["standardize", "min_max", "robust_scale", "mean_normalize", "quantile_scale"]),
        ("pca", {}, 0),
        *(("outlier_flag", {"method": method}, 0) for method in ["iqr", "percentile"]),
        ("outlier_flag", {"method": "std", "factor": 0.5}, 0),
        ("outlier_flag", {"method": "fixed", "lower": 1.1, "upper": 1.1}, 0),
        *(("bin", {"method": method}, 0) for method in ["width", "quantile", "kmeans"]),
        ("bin", {"method": "tree", "label": "net"}, 0),
        ("bin", {"edges": [1, 1.1, 2], "closed": "left"}, 1),
        *(("group", {"by": "g", "agg": agg}, 0) for agg in ["std", "range"]),
    ],
)
def test_a_ratio_that_is_constant_but_for_rounding_gives_a_constant(name, settings, expected, run):
    assert len(set(RATIO)) > 1
    assert set(values(run(name, {"x": RATIO, "net": NET, "g": NET > 500}, "x", **settings))) == {expected}


def test_rounding_makes_no_clusters_no_power_and_no_component(run):
    with pytest.raises(DataError, match="only 1 distinct cluster"):
        run("kmeans", {"x": RATIO}, "x", clusters=2)
    assert run("box_cox", {"x": RATIO}, "x").params == {"lambda": 1}
    parts = {"a": NET, "b": NET[::-1], "total": NET + NET[::-1], "ratio": RATIO}
    fitted = run("pca", parts, list(parts))
    assert [values(fitted, position).any() for position in range(4)] == [True, True, False, False]


@pytest.mark.parametrize("offset", [1e9, 1e15])
@pytest.mark.parametrize(
    ("name", "input", "settings", "moves"),
    [
        ("group", "x", {"by": "g"}, True),
        ("group", "x", {"by": "g", "agg": "median"}, True),
        ("impute", "x", {"by": "g"}, True),
        ("clip", "x", {"method": "std", "factor": 1}, True),
        ("target_encode", "g", {"label": "y"}, True),
        ("target_encode", "g", {"label": "y", "smoothing": 20}, True),
        ("target_encode", "g", {"label": "y", "method": "leave_one_out"}, True),
        ("group", "x", {"by": "g", "agg": "std"}, False),
        ("standardize", "x", {}, False),
        ("pca", "x", {}, False),
    ],
)
def test_shifting_a_column_shifts_its_means_and_keeps_its_spreads(name, input, settings, moves, offset, run):
    random = np.random.default_rng(1)
    g = random.integers(0, 40, 20_000)
    y = random.integers(0, 10, len(g)) + 10.0 * (g % 4)
    x = np.where(random.random(len(g)) < 0.1, np.nan, y)
    near, far = (values(run(name, {"g": g, "x": x + by, "y": y + by}, input, **settings)) for by in (0, offset))
    np.testing.assert_allclose(far - offset * moves, near, atol=2 * np.spacing(offset))


@pytest.fixture
def noise():
    random = np.random.default_rng(0)
    columns = {f"x{n}": random.integers(0, 300, 1500) for n in range(12)}
    return {**columns, "y": random.integers(0, 2, 1500)}


LEARNERS = [{"transform": "bin", "method": "tree", "bins": 32}, {"transform": "target_encode"}]


@pytest.mark.parametrize("learner", LEARNERS, ids=["tree", "target_encode"])
@pytest.mark.parametrize(
    "on_top",
    [
        {"transform": "one_hot", "max_categories": 6},
        {"transform": "ordinal"},
        {"transform": "quantile_scale"},
        {"transform": "bin", "method": "quantile"},
    ],
    ids=lambda settings: settings["transform"],
)
def test_nothing_predicts_a_random_label(learner, on_top, noise, fetch):
    learned = {"input": [f"rows.{name}" for name in noise if name != "y"], **learner}
    build = partial(fetch, noise, {"l": learned, "f": {"input": "l", **on_top}}, features=["f"], label="y")
    if learner["transform"] == "target_encode" and on_top["transform"] in ("one_hot", "ordinal"):
        with pytest.raises(DefinitionError, match="never seen"):
            build()
        return
    table = pd.DataFrame(build())
    features = table.filter(regex="^f_").astype(float)
    scaled = (features - features.mean()) / features.std().replace(0, 1)
    assert cross_val_score(LogisticRegression(), scaled, table["y"], scoring="roc_auc").mean() < 0.56


@pytest.mark.parametrize("learner", LEARNERS, ids=["tree", "target_encode"])
@pytest.mark.parametrize(
    "on_top",
    [
        {"transform": "target_encode", "input": "same"},
        {"transform": "bin", "method": "tree", "input": "same"},
        {"transform": "count_encode", "input": "same"},
        {"transform": "rare", "min_count": 2, "input": "same"},
        {"transform": "group", "input": "rows.x1", "by": "same"},
        {"transform": "impute", "input": "same", "by": "rows.x1"},
        {"transform": "fill", "input": "same"},
    ],
    ids=lambda settings: settings["transform"],
)
def test_a_fit_that_pools_what_was_learned_from_the_label_is_refused(learner, on_top, noise, define):
    features = {"l": {"input": "rows.x0", **learner}, "same": {"transform": "formula", "expr": "l + 0"}, "f": on_top}
    with pytest.raises(LeakError, match="'f' reads other rows' values of 'l'"):
        define(noise, features, features=["f"], label="y")
    define(noise, features | {"f": on_top | {"allow_leak": True}}, features=["f"], label="y")
