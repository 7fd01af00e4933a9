import json

import pytest

from featurestore.errors import NotFoundError

ROWS = {"id": [1, 2, 3, 4], "x": [1.0, 2.0, 9.0, None]}
COPY = {"copy": {"transform": "formula", "expr": "rows.x"}}


def filled(strategy):
    return {
        "filled": {"transform": "impute", "input": "rows.x", "strategy": strategy},
        "twice": {"transform": "formula", "expr": "filled * 2"},
    }


def column(found, name):
    return next(each for each in found["values"]["columns"] if each["name"] == name)


def test_settings_and_inherited_changes_need_no_build(store, define, cli):
    define(ROWS, filled("median"))
    define(ROWS, filled("mean"))
    change = {"name": "strategy", "before": "median", "after": "mean"}
    assert store.diff("filled@1", "filled@2")["settings"] == [change]
    found = store.diff("twice@1", "twice")
    assert (found["settings"], found["builds"]) == ([], None)
    assert found["inherited"] == [{"kind": "feature", "name": "filled", "before": 1, "after": 2, "settings": [change]}]
    assert "strategy: median → mean" in cli("diff", "t@1", "t@2").stdout


def test_built_features_show_parameters_and_values_even_outside_the_table(store, built, cli):
    built(ROWS, filled("median"), features=["twice"])
    built(ROWS, filled("mean"), features=["twice"])
    found = json.loads(cli("diff", "filled@1", "filled@2", "--json").stdout)
    assert found["causes"] == ["definition"]
    assert found["parameters"][0]["parameters"] == [{"name": "value", "before": 2, "after": 4, "changed": True}]
    assert (column(found, "filled")["changed"], column(found, "filled")["largest_change"]) == (1, 2)
    assert column(store.diff("t@1", "t@2"), "twice")["example"] == {"before": 4, "after": 8}


def test_two_features_of_one_build_are_compared_with_each_other(store, built):
    built(ROWS, filled("median"))
    found = store.diff("filled", "twice")
    assert (found["causes"], column(found, "twice")["mean_change"]) == (["definition"], (1 + 2 + 9 + 2) / 4)


def test_appended_rows_are_matched_by_position(store, built):
    before = built(ROWS, filled("mean"))
    found = store.diff(before, built({"id": [1, 2, 3, 4, 5], "x": [*ROWS["x"], 8.0]}, filled("mean")))
    assert (found["causes"], found["data"][0]["files_edited"]) == (["data"], ["rows.parquet"])
    assert found["values"]["matched_by"] == "position"
    assert found["values"]["rows"] == {"matched": 4, "added": 1, "removed": 0, "moved": 0}
    assert column(found, "filled")["example"] == {"before": 4, "after": 5}


def test_reordered_rows_are_matched_by_what_is_kept(store, built, cli):
    before = built(ROWS, COPY, keep=["id"])
    after = built({"id": [4, 3, 2], "x": [7.0, None, 2.0]}, COPY, keep=["id"])
    found = store.diff(before, after)
    assert (found["values"]["matched_by"], found["values"]["rows"]["removed"]) == ("keep", 1)
    assert [column(found, "copy")[name] for name in ("changed", "became_missing", "became_known")] == [2, 1, 1]
    assert "3 rows matched by id; 1 removed." in cli("diff", before, after).stdout


@pytest.mark.parametrize("keep", [[], ["id"]])
def test_rows_that_nothing_identifies_are_compared_as_distributions(store, built, cli, keep):
    before = built({"id": [1, 1, 2], "x": [1.0, 2.0, 3.0]}, COPY, keep=keep)
    after = built({"id": [2, 1, 1], "x": [3.0, 2.0, 1.0]}, COPY, keep=keep)
    found = store.diff(before, after)
    assert (found["values"]["matched_by"], column(found, "copy")["psi"]) == (None, 0)
    assert "distributions are compared" in cli("diff", before, after).stdout


def test_another_split_alone_is_the_only_cause(store, built):
    rows = {"x": [1.0, 2.0, 3.0], "p": ["train", "train", "test"], "q": ["train", "test", "test"]}
    found = store.diff(*(built(rows, filled("mean"), split={"column": name}) for name in "pq"))
    assert (found["causes"], found["values"]["rows"]["moved"]) == (["split"], 1)


def test_reading_the_same_file_another_way_is_no_change_of_data(store, built):
    before = built("id,x\n1,5\n2,-1\n", COPY)
    found = store.diff(before, built("id,x\n1,5\n2,-1\n", COPY, sources={"rows": {"nulls": ["-1"]}}))
    assert (found["causes"], column(found, "copy")["became_missing"]) == (["definition"], 1)
    assert store.diff("rows@1", "rows@2")["settings"][0]["name"] == "nulls"


def test_fitted_tables_are_compared_by_category_and_columns_by_name(store, built):
    features = {
        "n": {"transform": "count_encode", "input": "rows.c"},
        "is": {"transform": "one_hot", "input": "rows.c"},
    }
    found = store.diff(built({"c": ["b", "c"]}, features), built({"c": ["b", "c", "a", "c"]}, features))
    cells = {each["name"].split("'")[1]: each for each in found["parameters"][0]["parameters"] if "[" in each["name"]}
    assert {name: (each["before"], each["after"]) for name, each in cells.items()} == {"a": (None, 1), "c": (1, 2)}
    assert found["columns_added"] == ["is_a"]


def test_a_build_does_not_differ_from_itself(built, cli):
    build = built(ROWS, COPY)
    assert "They are the same build." in cli("diff", build, "t").stdout


def test_different_kinds_are_refused(store, define):
    define(ROWS, COPY)
    with pytest.raises(NotFoundError, match="copy@1 is a feature and t@1 a set"):
        store.diff("copy", "t")


def test_a_corrected_cell_is_found_by_position_but_a_renumbered_shift_is_not(store, built):
    before = built({"n": [0, 1, 2], "c": ["a", "b", "c"], "x": [1.0, 2.0, 3.0]}, COPY)
    corrected = store.diff(before, built({"n": [0, 1, 2], "c": ["a", "b", "c"], "x": [1.0, 7.0, 3.0]}, COPY))
    assert (corrected["values"]["matched_by"], column(corrected, "copy")["largest_change"]) == ("position", 5)
    assert (
        store.diff(before, built({"n": [0, 1], "c": ["a", "c"], "x": [1.0, 3.0]}, COPY))["values"]["matched_by"] is None
    )
