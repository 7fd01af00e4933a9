import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import KBinsDiscretizer
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({}, lambda x: pd.cut(x, 5, labels=False)),
        ({"bins": 4, "closed": "left"}, lambda x: pd.cut(x, 4, labels=False, right=False)),
        ({"method": "quantile", "bins": 8}, lambda x: pd.qcut(x, 8, labels=False)),
        ({"edges": [3000, 4000, 5000]}, lambda x: pd.cut(x, [3000, 4000, 5000], labels=False)),
        ({"edges": [3000, 5000], "closed": "left"}, lambda x: pd.cut(x, [3000, 5000], labels=False, right=False)),
        ({"edges": [-np.inf, 4000, None]}, lambda x: pd.cut(x, [-np.inf, 4000, np.inf], labels=False)),
    ],
)
def test_bins_match_pandas(settings, reference, run, matches, penguins):
    matches(run("bin", penguins, "mass", **settings).columns, reference(penguins.mass))


@pytest.mark.parametrize(
    ("settings", "edges", "counts"),
    [
        ({}, [4025.4, 7724.8, 11424.2, 15123.6], None),
        ({"method": "quantile", "bins": 4}, [950, 2401, 5324.25], [13490, 13495, 13470, 13485]),
        ({"edges": [0, 2500, 100000]}, [], [27542, 26398]),
    ],
)
def test_diamond_prices_give_the_published_bins(settings, edges, counts, run, diamonds):
    fitted = run("bin", diamonds[["price"]], "price", **settings)
    assert fitted.params.get("edges", []) == pytest.approx(edges)
    assert counts in (None, np.bincount(fitted.columns[0]).tolist())


def test_cluster_bins_match_scikit_learn(run, matches, penguins):
    x = penguins[["bill"]].dropna()
    reference = KBinsDiscretizer(4, encode="ordinal", strategy="kmeans")
    matches(run("bin", x, "bill", method="kmeans", bins=4).columns, reference.fit_transform(x))


@pytest.mark.parametrize(("label", "tree"), [("species", DecisionTreeClassifier), ("mass", DecisionTreeRegressor)])
def test_tree_bins_are_a_trees_splits(label, tree, run, penguins, train):
    seen = penguins[train].dropna(subset="flipper")
    splits = tree(max_leaf_nodes=3).fit(seen[["flipper"]], seen[label]).tree_
    fitted = run("bin", penguins, "flipper", method="tree", bins=3, label=label, train=train)
    assert fitted.params["edges"] == sorted(splits.threshold[splits.feature == 0])


def test_a_tree_splits_values_that_float32_cannot_tell_apart(run):
    data = {"x": [10**9 + step for step in range(4)], "y": [0, 0, 1e-12, 1e-12]}
    assert run("bin", data, "x", method="tree", label="y").params["edges"] == [10**9 + 1.5]


@pytest.mark.parametrize("method", ["quantile", "kmeans"])
def test_two_distinct_values_are_not_forced_into_one_bin(method, run):
    assert run("bin", {"x": [5, 5, 5, 9, 9, 9]}, "x", method=method, bins=3).columns[0].to_pylist() == [
        0,
        0,
        0,
        1,
        1,
        1,
    ]


def test_learned_outer_bins_are_open_and_take_their_labels(run):
    data, train = {"x": [0, 10, -99, 99, None]}, [True, True, False, False, False]
    labelled = run("bin", data, "x", bins=2, labels=["low", "high"], train=train).columns[0]
    assert labelled.to_pylist() == ["low", "high", "low", "high", None]


@pytest.mark.parametrize(
    ("x", "closed", "codes"),
    [
        ([0, *[1] * 8, 0], "right", [0, *[1] * 8, 0]),
        ([1, *[0] * 8, 1], "left", [1, *[0] * 8, 1]),
        ([-1, *[0] * 8, -2], "right", [0, *[1] * 8, 0]),
    ],
)
def test_a_value_that_holds_every_quantile_gets_a_bin_of_its_own(x, closed, codes, run):
    assert run("bin", {"x": x}, "x", method="quantile", bins=4, closed=closed).columns[0].to_pylist() == codes


@pytest.mark.parametrize("first", [0, -3, 17])
@pytest.mark.parametrize("method", ["width", "quantile", "edges"])
@pytest.mark.parametrize(("closed", "codes"), [("left", [*range(10), 9]), ("right", [0, *range(10)])])
def test_a_value_on_an_edge_is_on_it(first, method, closed, codes, run):
    x = [step / 10 for step in range(first, first + 11)]
    settings = {"edges": [None, *(np.arange(first + 1, first + 10) * 0.1), None]} if method == "edges" else {"bins": 10}
    assert run("bin", {"x": x}, "x", method=method, closed=closed, **settings).columns[0].to_pylist() == codes


@pytest.mark.parametrize("as_text", [False, True])
def test_the_folds_of_a_tree_agree_on_what_a_code_means(as_text, run):
    random = np.random.default_rng(0)
    x = random.random(5000)
    y = random.random(5000) < np.where((x > 0.3) & (x < 0.6), 0.8, 0.2)
    fitted = run("bin", {"x": x, "y": y.astype(str) if as_text else y}, "x", method="tree", bins=10, label="y")
    assert fitted.params["edges"] == pytest.approx([0.3, 0.6], abs=0.01)
    assert np.mean(fitted.columns[0].to_numpy() == np.searchsorted([0.3, 0.6], x)) > 0.99
