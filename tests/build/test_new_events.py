"""New rows are history for each other."""

import pandas as pd
import pytest

ROWS = "id,k,t,known,v,w,y\n1,a,2024-01-01,2024-01-01,1,1,0\n2,a,2024-01-05,2024-01-05,2,2,1\n"
OWN = {"key": "k", "time": "t"}
SUMS = {name: {"transform": "aggregate", "input": f"rows.{name[0]}", "agg": "sum"} for name in ("v_sum", "w_sum")}


def new(**columns):
    return pd.DataFrame({"k": "a", "t": ["2024-01-03", "2024-01-06", "2024-01-07"], "v": [10, 20, 40], **columns})


def test_rows_later_than_the_source_add_to_the_features_whose_columns_they_hold(store, built):
    built(ROWS, SUMS, sources={"rows": OWN})
    assert store.transform("t", new()).to_dict("list") == {"v_sum": [1, 3, 23], "w_sum": [1, 3, 3]}
    assert store.transform("t", new(), independent=True)["v_sum"].tolist() == [1, 3, 3]


@pytest.mark.parametrize(
    ("ids", "expected"), [({"id": [7, 8, 9]}, [1, 13, 33]), ({"id": [7, 2, 9]}, [1, 11, 13]), ({}, [1, 3, 3])]
)
def test_with_an_id_the_rows_that_the_source_lacks_are_added(store, built, ids, expected):
    built(ROWS, SUMS, sources={"rows": OWN | {"id": "id"}})
    assert store.transform("t", new(**ids))["v_sum"].tolist() == expected


def test_a_row_is_history_from_when_it_is_available_and_of_the_label_only_if_it_has_one(store, built):
    features = {"late": {"transform": "formula", "expr": "coalesce(rows.y, 0) > 0"}, "v_sum": SUMS["v_sum"]}
    features["labelled"] = {"transform": "aggregate", "input": "late", "agg": "count"}
    built(ROWS, features, sources={"rows": OWN | {"available": "known"}}, label="late", features=["v_sum", "labelled"])
    rows = pd.DataFrame({"k": "a", "t": [f"2024-01-{day}" for day in (10, 11, 12, 13)], "v": [10, 20, 40, 80]})
    assert store.transform("t", rows)["v_sum"].tolist() == [3, 3, 3, 3]
    rows = rows.assign(known=["2024-01-12", None, "2024-01-12", "2024-01-13"], y=[1, 1, None, 0])
    assert store.transform("t", rows).to_dict("list") == {"v_sum": [3, 3, 13, 53], "labelled": [2, 2, 3, 3]}


def test_new_rows_get_what_a_build_of_them_gives(store, built, fetch):
    features = {
        "kind": {"transform": "lookup", "input": "kinds.kind"},
        "of_kind": {"transform": "aggregate", "input": "rows.v", "by": "kind", "agg": ["sum", "last"], "window": "3d"},
    }
    settings = {"tables": {"kinds": "k,kind\na,x\nb,x\n"}, "sources": {"rows": OWN, "kinds": {"key": "k"}}}
    old, later = "k,t,v\na,2024-01-01,1\n", "b,2024-01-02,2\na,2024-01-03,4\nb,2024-01-05,8\n"
    build = built(old, features, **settings)
    rows = pd.DataFrame([line.split(",") for line in later.split()], columns=["k", "t", "v"])
    found = store.transform(build, rows).to_dict("list")
    assert found["of_kind_sum_3d"] == [1, 3, 6]
    assert found == {
        name: values[1:] for name, values in fetch(old + later, features, **settings).items() if name in found
    }


def test_a_column_that_history_does_not_read_may_be_wider_in_new_rows(store, built):
    features = {"v_sum": SUMS["v_sum"], "half": {"transform": "formula", "expr": "rows.w / 2"}}
    built(ROWS, features, sources={"rows": OWN})
    assert store.transform("t", new(w=2.5)).to_dict("list") == {"v_sum": [1, 3, 23], "half": [1.25] * 3}


def test_new_rows_make_up_the_outcomes_that_later_ones_have_as_history(store, built):
    features = {
        "next": {"transform": "outcome", "input": "rows.v", "agg": "sum", "within": "3d"},
        "past": {"transform": "aggregate", "input": "next", "over": "rows", "agg": "sum"},
    }
    built(ROWS, features, sources={"rows": OWN}, label="next", features=["past"])
    rows = pd.DataFrame({"k": "a", "t": ["2024-01-06", "2024-01-07", "2024-01-20"], "v": [10, 20, 40]})
    # The outcome of the 5th is 10 + 20, and that of the 6th is 20.
    assert store.transform("t", rows)["past"].tolist() == [0, 0, 50]
