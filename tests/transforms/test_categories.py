"""Encoders, groups and imputation, against scikit-learn and pandas."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import MultiLabelBinarizer, OneHotEncoder, OrdinalEncoder

from featurestore.expr import column
from featurestore.expr.scalar import RowProgram
from featurestore.transforms.base import Input, Inputs


def listed(values):
    return [None if pd.isna(value) else value for value in values]


@pytest.mark.filterwarnings("ignore:Found unknown categories")
@pytest.mark.parametrize("column", ["island", "sex", "sample"])
@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {}), ({"drop_first": True}, {"drop": "first"}), ({"max_categories": 3}, {"max_categories": 3})],
)
def test_one_hot_matches_scikit_learn(column, settings, options, run, matches, penguins, train):
    x = penguins[[column]]
    reference = OneHotEncoder(sparse_output=False, handle_unknown="ignore", **options).fit(x[train])
    matches(run("one_hot", x, column, train=train, **settings).columns, reference.transform(x))


def test_effect_coding_gives_the_first_category_minus_one(run):
    fitted = run("one_hot", {"c": ["b", "a", None, "new"]}, "c", effect=True, train=[True, True, True, False])
    assert fitted.columns.to_pydict() == {"b": [1, -1, 0, 0], "null": [0, -1, 1, 0]}
    assert fitted.inverted[0].to_pylist() == ["b", "a", None, None]


@pytest.mark.parametrize(
    ("values", "suffixes"),
    [
        ([True, False], ["false", "true"]),
        ([2.0, 0.5], ["0.5", "2"]),
        ([date(2024, 2, 29), None], ["2024-02-29", "null"]),
    ],
)
def test_one_hot_names_a_column_by_its_category_and_inverts(values, suffixes, run):
    fitted = run("one_hot", {"c": values}, "c")
    assert fitted.columns.column_names == suffixes
    assert fitted.inverted[0].to_pylist() == values


def test_multi_hot_matches_scikit_learn_on_text_and_on_lists(run, matches, penguins):
    notes = penguins[["comments"]].dropna()
    notes["words"], train = notes.comments.str.split(), np.arange(len(notes)) < 20
    reference = MultiLabelBinarizer().fit(notes.words[train])
    with pytest.warns(UserWarning, match="unknown class"):
        expected = reference.transform(notes.words)
    matches(run("multi_hot", notes, "comments", separator=" ", train=train).columns, expected)
    matches(run("multi_hot", notes, "words", train=train).columns, expected)


def test_multi_hot_keeps_null_apart_from_no_items(run):
    fitted = run("multi_hot", {"c": ["b| a|b", "", None]}, "c", separator="|")
    assert fitted.columns.to_pydict() == {"a": [1, 0, None], "b": [1, 0, None]}
    assert fitted.inverted[0].to_pylist() == ["a|b", "", None]


@pytest.mark.parametrize("column", ["island", "sex", "sample"])
def test_ordinal_matches_scikit_learn_and_inverts(column, run, matches, penguins, train):
    x = penguins[[column]]
    expected = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(x[train]).transform(x)
    fitted = run("ordinal", x, column, train=train)
    matches(fitted.columns, expected)
    assert fitted.inverted[0].to_pylist() == listed(x[column].where(expected[:, 0] >= 0))


def test_ordinal_follows_a_given_order(run):
    fitted = run("ordinal", {"c": ["high", "low", None, "odd"]}, "c", order=["low", "mid", "high"])
    assert fitted.columns[0].to_pylist() == [2, 0, None, -1]
    assert fitted.inverted[0].to_pylist() == ["high", "low", None, None]


@pytest.mark.parametrize("column", ["island", "sex"])
@pytest.mark.parametrize("normalize", [False, True])
def test_count_encode_matches_pandas(column, normalize, run, matches, penguins, train):
    x = penguins[column].fillna("missing")
    expected = x.map(x[train].value_counts(normalize=normalize)).fillna(0)
    matches(run("count_encode", penguins, column, normalize=normalize, train=train).columns, expected)


@pytest.mark.parametrize("settings", [{"min_count": 4}, {"min_share": 0.1}])
def test_rare_and_unseen_categories_become_one(settings, run, penguins, train):
    x = penguins.comments
    sizes = x.map(x[train].value_counts(normalize="min_share" in settings))
    expected = x.where(x.isna() | (sizes >= next(iter(settings.values()))), "other")
    assert run("rare", penguins, "comments", train=train, **settings).columns[0].to_pylist() == listed(expected)


@pytest.mark.parametrize(("other", "expected"), [("other", ["7", "7", "other"]), (-1, [7, 7, -1])])
def test_rare_numbers_become_text_only_if_they_must(other, expected, run):
    assert run("rare", {"c": [7, 7, 8]}, "c", min_count=2, other=other).columns[0].to_pylist() == expected


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        (["HK", "Hong Kong", ".", None], {"mapping": {"Hong Kong": "HK", ".": None}}, ["HK", "HK", None, None]),
        (["yes", "no", "eh", None], {"mapping": {"yes": 1, "no": 0}, "default": None}, [1, 0, None, None]),
        (["yes", "eh", None], {"mapping": {"yes": True}, "default": False}, [True, False, None]),
        ([0, 3, None], {"mapping": {0: None, None: 0.5}}, [None, 3, 0.5]),
        ([-0.0, 3.5], {"mapping": {0: None}}, [None, 3.5]),
        ([date(1900, 1, 1), date.max], {"mapping": {date(1900, 1, 1): None}}, [None, date.max]),
    ],
)
def test_map_replaces_what_is_listed(values, settings, expected, run):
    assert run("map", {"c": values}, "c", **settings).columns[0].to_pylist() == expected


@pytest.mark.parametrize("agg", ["mean", "median", "min", "max", "range", "sum", "count", "std", "count_distinct"])
def test_group_matches_pandas(agg, run, matches, penguins, train):
    table = penguins.assign(key=penguins.island + penguins.sex.fillna("") + (penguins["sample"] % 40).astype(str))
    statistic = {"range": lambda x: x.max() - x.min(), "count_distinct": "nunique"}.get(agg, agg)
    learned = table[train].groupby("key").carbon.agg(statistic)
    unseen = 0 if "count" in agg or agg == "sum" else table[train].groupby("flat").carbon.agg(statistic).item()
    expected = table.key.map(learned).where(table.key.isin(learned.index), unseen)
    table["sample"] %= 40
    matches(run("group", table, "carbon", by=["island", "sex", "sample"], agg=agg, train=train).columns, expected)


@pytest.mark.parametrize(("agg", "expected"), [("sum", [None, 0, 0]), ("range", [0, None, None])])
def test_a_group_of_integers_never_wraps(agg, expected, run):
    data = {"x": [2**62, 2**62, 2**62, -(2**62), None, None], "g": [1, 1, 2, 2, 3, 3]}
    assert run("group", data, "x", by="g", agg=agg).columns[0].to_pylist()[::2] == expected


def test_count_true_takes_null_for_false(run):
    data = {"stop": [True, False, None], "bump": [1, -1, 3]}
    assert run("count_true", data, ["stop", "bump"]).columns[0].to_pylist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("column", "strategy"), [("carbon", "mean"), ("carbon", "median"), ("mass", "mode"), ("sex", "mode")]
)
def test_impute_matches_scikit_learn(column, strategy, run, penguins, train):
    x = penguins[[column]]
    expected = SimpleImputer(strategy=strategy.replace("mode", "most_frequent")).fit(x[train]).transform(x)
    filled = run("impute", x, column, strategy=strategy, train=train).columns[0]
    assert filled.to_pylist() == pytest.approx(expected[:, 0].tolist(), abs=1e-9)


@pytest.mark.parametrize("strategy", ["mean", "median", "min", "max", "mode"])
def test_impute_by_group_falls_back_on_all_of_train(strategy, run, matches, penguins, train):
    table = penguins.assign(
        mass=penguins.mass.where(penguins.index % 3 > 0), key=penguins.island + penguins.sex.fillna("")
    )
    statistic = (lambda x: x.mode().min()) if strategy == "mode" else strategy
    by_group, overall = (table[train].groupby(key).mass.agg(statistic) for key in ("key", "flat"))
    expected = table.mass.fillna(table.key.map(by_group)).fillna(overall.item())
    matches(run("impute", table, "mass", strategy=strategy, by=["island", "sex"], train=train).columns, expected)


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        ([2**53 + 1, None], {"strategy": "constant", "value": 2.0}, [2**53 + 1, 2]),
        ([1, None], {"strategy": "constant", "value": 0.5}, [1, 0.5]),
        ([True, None], {"strategy": "constant", "value": -1}, [1, -1]),
        (["b", "a", None], {"strategy": "mode"}, ["b", "a", "a"]),
        ([np.nan, np.nan], {"value": 4}, [4, 4]),
        ([1.0, np.nan], {"value": 4}, [1, 1]),
    ],
)
def test_impute_widens_the_column_only_if_it_must(values, settings, expected, run):
    assert run("impute", {"x": values}, "x", **settings).columns[0].to_pylist() == expected


def test_missing_flag_matches_pandas(run, matches, penguins):
    matches(run("missing_flag", penguins, "sex").columns, penguins.sex.isna())


@pytest.mark.parametrize(
    ("method", "reference"),
    [("forward", pd.Series.ffill), ("backward", pd.Series.bfill), ("interpolate", pd.Series.interpolate)],
)
def test_fill_matches_pandas_within_each_split(method, reference, run, matches, penguins, train):
    ordered = penguins.assign(train=train).sort_values("laid", kind="stable")
    expected = ordered.groupby(["train", "species"]).carbon.transform(reference).sort_index()
    matches(run("fill", penguins, "carbon", method=method, by="species", order="laid", train=train).columns, expected)


def test_ordinal_follows_a_declared_order_unless_it_is_given_one(make):
    inputs = Inputs({"input": (Input("q", "q", column("q", "string"), ("low", "mid", "high")),)})
    for settings, code in (({}, 2), ({"order": ["high", "low"]}, 0)):
        ordinal = make("ordinal", "q", **settings)
        assert not ordinal.needs(inputs)
        assert RowProgram({"code": ordinal.apply(inputs, {})}).run({"q": "high"}) == {"code": code}


def test_multi_hot_gives_all_but_the_most_common_items_one_column(run):
    lists, train = [["a", "b"], ["b", "c"], ["b", "a"], ["d"], [], None, ["new"]], [True] * 6 + [False]
    assert run("multi_hot", {"x": lists}, "x", train=train, max_categories=3).columns.to_pydict() == {
        "a": [1, 0, 1, 0, 0, None, 0],
        "b": [1, 1, 1, 0, 0, None, 0],
        "other": [0, 1, 0, 1, 0, None, 1],
    }
    assert run("multi_hot", {"x": lists}, "x", train=train, max_categories=5).columns.column_names == [*"abcd"]
