"""Every transform says in one sentence what it computes, and the sentence shows each of its settings."""

from contextlib import suppress

import pytest
from pydantic import ValidationError

from featurestore.transforms.base import ColumnTransform
from featurestore.transforms.catalogue import all_transforms, find_transform

AB = {"input": ["a", "b"]}
ROW = "the row's time"
CASES = [
    ("formula", {"expr": "a /\n  b"}, "The value of a / b."),
    ("formula", {"expr": "a -- net\n + b"}, "The value of a -- net\n+ b."),
    (
        "python",
        AB | {"function": "m:f", "type": "int"},
        "The int that the Python function m:f returns for a and b.",
    ),
    ("log", AB, "The natural logarithm of each of a and b."),
    ("log", {"base": 10, "offset": 1}, "The base-10 logarithm of x, after adding 1."),
    ("power", {"exponent": 0.333333}, "The cube root of x."),
    ("power", {"exponent": 1.5}, "The value of x to the power of 1.5."),
    (
        "box_cox",
        {"shift": 2},
        "The Box-Cox power of x, after adding 2, with the exponent that makes the train values most nearly normal.",
    ),
    (
        "yeo_johnson",
        {"shift": -1},
        "The Yeo-Johnson power of x, after adding -1, "
        "with the exponent that makes the train values most nearly normal.",
    ),
    (
        "polynomial",
        AB | {"degree": 3, "interaction_only": True, "bias": True},
        "Every product of a and b with up to 3 factors, none of them repeated, and a column of ones.",
    ),
    ("standardize", {}, "How many train standard deviations x is above its train mean."),
    ("min_max", {"range": [-1, 1]}, "The value of x, scaled so that the train values run from -1 to 1."),
    ("max_abs", {}, "The value of x, divided by its greatest absolute train value."),
    ("robust_scale", {}, "How many train interquartile ranges x is above its train median."),
    ("mean_normalize", {}, "How far x is above its train mean, as a share of its train range."),
    (
        "quantile_scale",
        {"output": "normal", "quantiles": 50},
        "The place of x among up to 50 of its train quantiles, as a normal score.",
    ),
    ("normalize", AB, "The values of a and b, each divided by their Euclidean length in the row."),
    (
        "normalize",
        AB | {"norm": "l1", "axis": "columns"},
        "The values of a and b, each divided by its own sum of absolute values over the train rows.",
    ),
    ("impute", {"strategy": "constant", "value": "none"}, "The value of x, or where that is NULL, 'none'."),
    (
        "impute",
        {"strategy": "max", "by": "g", "value": 0},
        "The value of x, or where that is NULL, its maximum in the train rows with the same g, "
        "or 0 if train holds no values.",
    ),
    ("missing_flag", {}, "Whether x is NULL, as 1 or 0."),
    (
        "fill",
        {"method": "backward", "by": "g", "order": "n"},
        "The value of x, or where that is NULL, the next value after it in its split, "
        "among the rows with the same g, in order of n.",
    ),
    (
        "clip",
        {"method": "std", "factor": 2},
        "The value of x, brought back to the bound if it is more than 2 standard deviations from its train mean.",
    ),
    (
        "clip",
        {"method": "fixed", "lower": 0, "upper": 9.5},
        "The value of x, brought back to the bound if it is below 0 or above 9.5.",
    ),
    (
        "outlier_flag",
        {"factor": 3},
        "Whether x is more than 3 interquartile ranges beyond its train quartiles, as 1 or 0.",
    ),
    (
        "outlier_flag",
        {"method": "percentile", "lower": 0.07, "upper": 0.995},
        "Whether x is below its 7% train quantile or above its 99.5% train quantile, as 1 or 0.",
    ),
    (
        "bin",
        {"method": "tree", "bins": 3},
        "The bin that x falls in, among up to 3 that a cross-fitted tree learns from the label, "
        "each holding its upper edge, counted from 0.",
    ),
    (
        "bin",
        {"edges": [0, 18, None], "labels": ["child", "adult"], "closed": "left"},
        "The bin that x falls in, among those with the edges 0, 18 and an open end, each holding its lower edge, "
        "named 'child' and 'adult'.",
    ),
    (
        "one_hot",
        {"drop_first": True, "max_categories": 5},
        "A column of ones and zeros for each train category of x, up to 5 columns with the rarest sharing the last, "
        "leaving out the first.",
    ),
    (
        "one_hot",
        {"effect": True},
        "A column of ones and zeros for each train category of x, leaving out the first, "
        "which is -1 in all the others.",
    ),
    (
        "multi_hot",
        {"separator": ";", "max_categories": 9},
        "A column of ones and zeros for each train item in x, split at ';', "
        "up to 9 columns with the rarest sharing the last.",
    ),
    (
        "ordinal",
        {"order": ["S", "M", "L"]},
        "The position of x among 'S', 'M' and 'L', counted from 0, or -1 for any other.",
    ),
    ("count_encode", {"normalize": True}, "The share of train rows that have the row's value of x."),
    ("rare", {"min_count": 5, "other": 0}, "The value of x, or 0 if fewer than 5 of the train values are the same."),
    ("rare", {"min_share": 0.01}, "The value of x, or 'other' if fewer than 1% of the train values are the same."),
    (
        "map",
        {"mapping": {0: None, 1: True}, "default": False},
        "The value of x, where 0 becomes NULL and 1 becomes true, and any other value becomes false.",
    ),
    (
        "target_encode",
        {"folds": 3, "smoothing": 10},
        "The mean of the label in the train rows that have the row's value of x, "
        "drawn towards that of all train rows by 10 rows' worth, leaving out a train row's own fold (one of 3).",
    ),
    (
        "target_encode",
        {"method": "leave_one_out", "classes": True, "smoothing": 0},
        "The share of each class of the label in the train rows that have the row's value of x, "
        "leaving out a train row's own label.",
    ),
    (
        "group",
        {"by": ["g", "h"], "agg": ["min", "std"]},
        "The minimum and standard deviation of x in the train rows with the same g and h.",
    ),
    ("count_true", AB, "How many of a and b are true or above zero."),
    ("split_text", {"separator": " ", "part": -2}, "The 2nd part from the end of x, split at ' '."),
    ("extract", {"pattern": r"\d+"}, r"The first match of the pattern \d+ in x, or its first group if it has one."),
    ("join_text", AB | {"separator": "-"}, "The text of a and b, joined by '-'."),
    (
        "date_parts",
        {"parts": ["hour", "weekday"], "timezone": "Europe/Paris"},
        "The hour and day of week of x, in the time zone Europe/Paris.",
    ),
    ("cyclical", {"period": 24}, "The sine and cosine of x, on a circle of which one turn is 24."),
    ("unpack", {}, "A column for each position in the lists of x."),
    ("text_stats", {}, "The length, word count and shares of digits, capitals and punctuation of x."),
    ("tfidf", {}, "The TF-IDF weights of the words in x."),
    (
        "tfidf",
        {"analyzer": "char", "ngrams": [2, 3], "max_terms": 5000, "components": 8},
        "The TF-IDF weights of the runs of 2 to 3 characters in x, for the 5,000 most frequent in train, "
        "reduced to 8 components.",
    ),
    (
        "text_embed",
        {"model": "m", "weights": "w.onnx", "pooling": "first", "max_tokens": 64},
        "The embedding of x by the model m (w.onnx), as its first token's vector, reading up to 64 tokens.",
    ),
    ("pca", AB | {"components": 2, "standardize": False}, "The first 2 principal components of a and b."),
    (
        "pca",
        AB | {"components": 0.8},
        "The principal components that explain 80% of the train variance of a and b, each standardized.",
    ),
    (
        "kmeans",
        AB | {"clusters": 3, "output": "distances", "n_init": 4, "max_iter": 50, "seed": 7, "standardize": False},
        "The distance to each of the 3 train clusters that k-means (4 starts of up to 50 rounds, seed 7) "
        "finds in a and b.",
    ),
    (
        "sklearn",
        {"estimator": "a.B", "params": {"k": 2}, "method": "predict", "supervised": True, "folds": 3},
        "The result of predict of a.B(k=2) for x, fitted on the train rows, with the label, across 3 folds.",
    ),
    (
        "lookup",
        {"by": {"airport": "dest"}, "max_age": "3h", "offset": "1d", "where": "ok", "over": "s"},
        f"The latest value of x in s for the row's dest (as airport) as of 1 day before {ROW}, "
        "if it is at most 3 hours old by then, counting only rows where ok.",
    ),
    (
        "aggregate",
        {"input": "orders.amount", "agg": "sum", "by": "customer_id", "window": "30d"},
        f"The sum of orders.amount for the row's customer_id over the 30 days before {ROW}.",
    ),
    (
        "aggregate",
        {"agg": ["count", "mean"], "window": ["6h", "2w"], "offset": "364d", "half_life": "1w"},
        "The count and mean of x for the row's key over each of the 6 hours and the 2 weeks "
        f"up to 364 days before {ROW}, with a weight that halves every 1 week.",
    ),
    (
        "aggregate",
        {"agg": "quantile", "q": 0.9, "over": "s", "where": "x > 0", "per": {"aisle": ["DELI", "MEAT"]}},
        f"The 90% quantile of x in s for the row's key at any time before {ROW}, counting only rows where x > 0, "
        "separately for aisle 'DELI' and 'MEAT'.",
    ),
    ("aggregate", {"agg": "last", "nth": 2}, f"The 2nd last value of x for the row's key at any time before {ROW}."),
    (
        "outcome",
        {"agg": "any", "within": "14d", "settle": "2d", "by": "k", "where": "ok"},
        f"Whether there is a value (or for a flag, a true one) of x for the row's k over the 14 days from {ROW} on, "
        "counting only rows where ok, as known 2 days after that.",
    ),
    (
        "outcome",
        {"agg": "first", "nth": 11, "within": "1h", "over": "s", "per": {"g": [1]}},
        f"The 11th value of x in s for the row's key over the 1 hour from {ROW} on, separately for g 1.",
    ),
    (
        "outcome",
        {"agg": "quantile", "q": 0.5, "within": "90s"},
        f"The 50% quantile of x for the row's key over the 90 seconds from {ROW} on.",
    ),
]


def described(name, settings):
    return find_transform(name)(**({} if name == "formula" else {"input": "x"}) | settings).describe()


@pytest.mark.parametrize(("name", "settings", "expected"), CASES, ids=[name for name, *_ in CASES])
def test_a_sentence_says_what_is_computed_and_changes_with_each_setting(name, settings, expected):
    assert described(name, settings) == expected
    for left_out in settings:
        with suppress(ValidationError):  # the setting is required
            assert described(name, {each: settings[each] for each in settings.keys() - {left_out}}) != expected


def test_every_setting_of_every_transform_has_a_case():
    covered = {(name, setting) for name, settings, _ in CASES for setting in ("input", *settings)}
    assert {(name, setting) for name, kind in all_transforms().items() for setting in kind.model_fields} <= covered


def test_history_names_the_sources_key_and_speaks_of_time_only_if_it_has_one():
    total, price = find_transform("aggregate")(input="x", agg="sum"), find_transform("lookup")(input="x")
    assert total.describe(["shop", "till"], timed=False) == "The sum of x for the row's shop and till."
    assert price.describe(["sku"], timed=False) == "The value of x for the row's sku."
    assert price.describe(["sku"]) == f"The latest value of x for the row's sku as of {ROW}."


def test_a_third_partys_transform_is_described_by_its_name_and_settings():
    class Shrink(ColumnTransform):
        name = "shrink"
        factor: float = 2
        towards: str | None = None

    assert Shrink(input="x").describe() == "The transform shrink of x, with factor 2."
    many = Shrink(input=[*"abcdefghijklmn"]).describe()
    assert many.startswith("The transform shrink of each of a, b, c, d, e, f, g, h, i, j, k, l and 2 more,")
