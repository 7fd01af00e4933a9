from typing import get_args

import numpy as np
import pytest

from featurestore.definitions.training_set import RankMethod
from featurestore.errors import FeatureStoreError


@pytest.mark.parametrize("method", sorted(set(get_args(RankMethod)) - {"redundancy"}))
def test_each_method_finds_the_signal_in_train_whatever_test_holds(store, define, signal, raw, method):
    signal[["strong", "noise"]] += 10
    signal["part"] = np.where(signal.index < 120, "train", "test")
    choices = []
    for rows in (signal, signal.assign(noise=signal.noise.where(signal.part == "train", signal.y * 1000))):
        select = {"method": method, "k": 1}
        define(rows, features=raw("noise", "strong"), label="y", split={"column": "part"}, select=select)
        choices.append(store.fetch("t").stored.manifest.choices["select"])
    assert choices[0] == choices[1]
    assert store.fetch("t").features == choices[0]["columns"] == ["strong"]


def test_a_threshold_keeps_the_sets_order_and_new_rows_get_the_same_columns(store, define, signal, raw):
    select = {"method": "correlation", "threshold": 0.25}
    define(signal, features=raw("noise", "weak", "strong"), label="amount", select=select)
    assert store.fetch("t").features == ["weak", "strong"]
    assert list(store.transform("t", signal[["weak", "strong"]])) == ["weak", "strong"]


def test_redundancy_keeps_the_first_of_columns_that_are_alike_and_no_constant(fetch, signal, raw):
    rows = signal.assign(twin=-signal.strong + signal.noise / 10, same=0.1)
    select = {"method": "redundancy", "threshold": 0.9}
    table = fetch(rows, features=raw("same", "noise", "twin", "strong", "weak"), select=select)
    assert list(table) == ["_split", "noise", "twin", "weak"]


@pytest.mark.parametrize(
    ("column", "label", "select", "message"),
    [
        ("colour", "y", {"method": "anova", "k": 1}, "cannot score 'colour', which holds text"),
        ("weak", "y", {"method": "chi_square", "k": 1}, "negative values"),
        ("weak", "amount", {"method": "logistic", "k": 1}, "'amount' is a quantity"),
        ("weak", "colour", {"method": "point_biserial", "k": 1}, "'colour' has 3 values"),
        ("weak", "y", {"threshold": 5}, "no column meets the `threshold` of 5: the best is 'weak'"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(fetch, signal, raw, column, label, select, message):
    with pytest.raises(FeatureStoreError, match=message):
        fetch(signal, features=raw(column), label=label, select=select)
