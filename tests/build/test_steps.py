import pytest

from featurestore import FeatureStoreError

UNIT = {"unit": {"transform": "min_max", "input": "rows.x"}}


def test_duplicates_go_before_the_split_and_the_first_stays(store, fetch):
    rows = {"x": [1, 1, 1, 2, None, None], "g": ["a", "a", "b", "a", None, None]}
    assert fetch(rows, features=["rows.x"], drop={"duplicates": True})["x"] == [1, 1, 2, None]
    assert fetch(rows, features=["rows.x"], drop={"duplicates": "g"}, where="x is not null")["x"] == [1, 1]
    assert store.build("t").row_changes == {"where": -2, "duplicates": -2}


def test_features_are_fitted_on_the_rows_that_remain_after_missing_ones_go(fetch):
    rows = {"x": [0, 2, 4, 100, None], "w": [1, 1, 1, None, 1], "y": [0, 1, None, 1, 1]}
    assert fetch(rows, UNIT, drop={"missing": ["w"]})["unit"] == [0, 0.5, 1, None]
    assert fetch(rows, UNIT, features=["unit", "rows.w"], label="y", drop={"missing": True})["unit"] == [0, 1]


@pytest.mark.parametrize("outliers", [True, "x", {"columns": ["unit"], "method": "iqr", "factor": 2}])
def test_outliers_leave_train_only_and_no_longer_stretch_a_scale(store, fetch, outliers):
    rows = {"x": [1, 2, 3, 4, 5, 90, 81], "part": ["train"] * 6 + ["test"]}
    table = fetch(rows, UNIT, split={"column": "part"}, drop={"outliers": outliers})
    assert table["unit"] == [0, 0.25, 0.5, 0.75, 1, 20]
    assert store.build("t").row_changes == {"outliers": -1}


def test_a_fill_stays_within_its_split_and_group(fetch):
    rows = {"x": [1, None, 7, None, None], "g": list("aabba"), "part": ["train", "train", "train", "test", "train"]}
    features = {
        "f": {"transform": "fill", "input": "rows.x", "by": "rows.g"},
        "unit": {"transform": "min_max", "input": "f"},
    }
    table = fetch(rows, features, split={"column": "part"})
    assert (table["f"], table["unit"]) == ([1, 1, 7, None, 1], [0, 0, 1, None, 0])


def test_a_transformed_label_is_fitted_on_train_and_its_new_nulls_are_refused(fetch):
    label = {"target": {"transform": "min_max", "input": "rows.y"}, "logged": {"transform": "log", "input": "target"}}
    rows = {"x": [1, 2, 3], "y": [10, 20, 40], "part": ["train", "train", "test"]}
    assert fetch(rows, label, features=["rows.x"], label="target", split={"column": "part"})["target"] == [0, 1, 3]
    with pytest.raises(FeatureStoreError, match="label 'logged' is NULL in 1 row"):
        fetch(rows, label, features=["rows.x"], label="logged")


CHECKED = {"x": [5, None, 5, 99], "c": ["a", "b", "z", None], "t": ["2026-01-01", "2020-01-01", None, None]}


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ({"x": {"not_null": True}}, "rows.x is missing in 1 row of 4 (25.0%): row 1."),
        ({"x": {"unique": True}}, "rows.x is not unique in 2 rows of 4 (50.0%): row 0 has 5, row 2 has 5."),
        ({"x": {"min": 6}}, "rows.x is below 6 in 2 rows"),
        ({"x": {"max": 10.5}}, "rows.x is above 10.5 in 1 row of 4 (25.0%): row 3 has 99."),
        ({"c": {"allowed": ["a", "b"]}}, "rows.c is none of a, b in 1 row of 4 (25.0%): row 2 has 'z'."),
        ({"t": {"max_missing": 0.4}}, "rows.t may lack 40.0% of its values, but is missing in 2 rows"),
        ({"t": {"min": "2025-01-01"}}, "row 1 has 2020-01-01"),
    ],
)
def test_a_failed_source_check_stops_the_build_with_counts_and_rows(store, fetch, checks, message):
    with pytest.raises(FeatureStoreError) as caught:
        fetch(CHECKED, UNIT, sources={"rows": {"checks": checks, "types": {"t": "date"}}})
    assert message in str(caught.value)
    assert store.list("builds") == []


def test_feature_checks_see_the_sets_rows_and_pass_at_their_bounds(fetch):
    def features(most):
        return {"unit": UNIT["unit"] | {"checks": {"min": 0, "max": most, "not_null": True, "unique": True}}}

    rows = {"x": [None, 2, 4, 6]}
    assert fetch(rows, features(1), where="x > 0")["unit"] == [0, 0.5, 1]
    with pytest.raises(FeatureStoreError, match=r"unit is above 0.9 in 1 row of 3 \(33.3%\): row 3 has 1"):
        fetch(rows, features(0.9), where="x > 0")


def test_a_rare_flag_is_not_an_outlier(fetch):
    rows = {"x": list(range(10)), "flag": [1] + [0] * 9}
    assert fetch(rows, features=["rows.x", "rows.flag"], drop={"outliers": True})["flag"] == rows["flag"]


def test_dropping_missing_rows_goes_on_until_a_refit_leaves_none(store, fetch):
    rows = {"x": [1, 3, 5, 9], "g": list("aabb"), "w": [1, 1, 1, None]}
    spread = {"spread": {"transform": "group", "input": "rows.x", "by": "rows.g", "agg": "std"}}
    assert fetch(rows, spread, features=["spread", "rows.w"], drop={"missing": True})["spread"] == pytest.approx(
        [2**0.5] * 2
    )
    assert store.build("t").row_changes == {"missing": -2}


def test_only_the_label_itself_must_be_known(fetch):
    rows = {"x": [1, 2, 3], "y": [2, 4, 9], "g": [None, None, "a"], "c": ["p", None, "q"]}
    features = {
        "usual": {"transform": "group", "input": "rows.y", "by": "rows.g"},
        "excess": {"transform": "formula", "expr": "rows.y - usual"},
        "is": {"transform": "one_hot", "input": "rows.c"},
    }
    assert fetch(rows, features, features=["rows.x"], label="excess")["excess"] == [-1, 1, 0]
    assert fetch(rows, features, features=["rows.x"], label="is", drop={"missing": True})["is_q"] == [0, 1]
