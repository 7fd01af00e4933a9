"""Labels that are known only later: maturity, purging, settling, and the leak rules about them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from featurestore.errors import DataError, DefinitionError, LeakError

TIMED = {"rows": {"time": "t"}, "sales": {"key": "k", "time": "t"}}
SALES = {"sales": "k,t,v\na,2024-03-04,1\na,2024-03-12,2\nb,2024-03-21,4\nz,2024-03-31,8\n"}
ROWS = "k,t,n\na,2024-03-01,1\nb,2024-03-05,2\na,2024-03-08,3\nb,2024-03-15,4\na,2024-03-24,5\na,2024-03-25,6\n"
NEXT_WEEK = {"transform": "outcome", "input": "sales.v", "agg": "sum", "within": "7d"}
WEEKLY = {"tables": SALES, "sources": TIMED, "label": "y", "features": ["rows.n"]}


def test_a_row_whose_label_is_not_known_yet_is_counted_and_never_a_negative(store, fetch):
    table = fetch(ROWS, {"y": NEXT_WEEK}, **WEEKLY)
    assert (table["n"], table["y"]) == ([1, 2, 3, 4, 5], [1, 0, 2, 4, 0])
    assert store.build("t").row_changes == {"immature": -1}


def test_complete_until_says_how_far_a_quiet_source_can_be_trusted(fetch):
    sources = TIMED | {"sales": TIMED["sales"] | {"complete_until": "2024-03-15"}}
    assert fetch(ROWS, {"y": NEXT_WEEK}, **WEEKLY | {"sources": sources})["n"] == [1, 2, 3]


def test_a_kept_outcome_is_null_until_it_is_known(fetch):
    assert fetch(ROWS, {"y": NEXT_WEEK}, **WEEKLY | {"label": None}, keep=["y"])["y"] == [1, 0, 2, 4, 0, None]


def test_each_split_is_purged_of_labels_that_reach_into_the_next(store, fetch):
    split = {"method": "time", "validation": "2024-03-08", "test": "2024-03-20"}
    table = fetch(ROWS, {"y": NEXT_WEEK}, **WEEKLY, split=split)
    assert (table["n"], table["_split"]) == ([1, 3, 5], ["train", "validation", "test"])
    assert store.build("t").row_changes == {"immature": -1, "purged": -2}
    assert store.verify()["ok"]


def test_other_splits_may_not_share_a_keys_events(define, store, fetch):
    rows = "k,t,n,part\na,2024-03-01,1,train\nb,2024-03-02,2,test\na,2024-03-08,3,test\n"
    assert fetch(rows, {"y": NEXT_WEEK}, **WEEKLY, split={"column": "part"})["y"] == [1, 0, 2]
    define(rows.replace("03-08", "03-07"), {"y": NEXT_WEEK}, **WEEKLY, split={"column": "part"})
    with pytest.raises(LeakError, match=r"1 row overlap.*by time, or `by` the key"):
        store.build("t")
    assert (
        len(
            fetch(
                rows.replace("03-08", "03-07"),
                {"y": NEXT_WEEK},
                **WEEKLY,
                split={"method": "random", "by": "k", "test": 0.01},
            )["y"]
        )
        == 3
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"features": ["y"], "label": "n"},
        {"features": ["doubled"], "label": "n"},
        {"where": "y > 0"},
        {"drop": {"outliers": ["doubled"]}},
        {"split": {"method": "random", "by": "y"}},
    ],
)
def test_an_outcome_is_only_a_label_or_kept(define, settings):
    with pytest.raises(LeakError, match="'y' is an outcome"):
        define(ROWS, {"y": NEXT_WEEK, "doubled": {"transform": "formula", "expr": "y * 2"}}, **WEEKLY | settings)


def test_what_an_outcome_is_compared_with_can_be_a_feature(fetch):
    features = {
        "next": NEXT_WEEK,
        "last": {"transform": "aggregate", "input": "sales.v", "agg": "sum", "window": "7d"},
        "y": {"transform": "formula", "expr": "next > last + rows.n - 1"},
    }
    table = fetch(ROWS, features, **WEEKLY | {"features": ["last", "rows.n"]})
    assert (table["last"], table["y"]) == ([0, 0, 1, 0, 0], [True, False, False, True, False])


def test_a_lookup_is_refused_only_if_it_finds_an_event_that_the_label_counts(store, define, fetch):
    features = {"y": NEXT_WEEK, "latest": {"transform": "lookup", "input": "sales.v"}}
    settings = WEEKLY | {"features": ["latest"]}
    assert fetch(ROWS, features, **settings)["latest"] == [None, None, 1, None, 2]
    define(on_the_day := ROWS.replace("03-08", "03-12"), features, **settings)
    with pytest.raises(LeakError, match="in 1 row, 'latest' finds an event"):
        store.build("t")
    assert fetch(on_the_day, features | {"y": NEXT_WEEK | {"where": "v > 2"}}, **settings)["latest"][2] == 2


def test_target_encoding_learns_nothing_from_a_keys_overlapping_windows(store, define):
    random, day = np.random.default_rng(0), np.datetime64("2024-01-01")
    rows = {"k": np.repeat(np.arange(300), 6), "t": np.tile(day + np.arange(6), 300)}
    buyers = np.flatnonzero(random.random(300) < 0.5)
    sales = {"k": [*buyers, 999], "t": np.array([*[day + 10] * len(buyers), day + 99]), "v": [1] * (len(buyers) + 1)}
    features = {"y": NEXT_WEEK | {"within": "30d"}, "risk": {"transform": "target_encode", "input": "rows.k"}}
    define(rows, features, tables={"sales": sales}, sources=TIMED, label="y", features=["risk"])
    X, y = store.fetch("t").xy()
    assert roc_auc_score(y, X["risk"]) < 0.6  # with folds by row, it is 1
    transformer = store.transformer("t")
    np.testing.assert_allclose(transformer.fit_transform(*transformer.xy()), X)
    assert store.verify()["ok"]


def past(column, **settings):
    return {"transform": "aggregate", "input": f"sales.{column}", "agg": "count", **settings}


@pytest.mark.parametrize(
    "feature",
    [
        past("k", window="1d"),
        past("k"),
        past("k", window="9d", offset="6d"),
        {"transform": "lookup", "input": "sales.k"},
    ],
)
def test_history_that_can_overlap_an_aggregated_label_is_refused(define, feature):
    with pytest.raises(LeakError, match="outcome"):
        define(ROWS, {"y": past("v", window="7d"), "f": feature}, **WEEKLY | {"features": ["f"]})


def test_history_that_ends_before_an_aggregated_labels_window_is_allowed(fetch):
    features = {"y": past("v", window="7d"), "f": past("v", offset="7d")}
    assert fetch(ROWS, features, **WEEKLY | {"features": ["f"]})["f"] == [0, 0, 0, 0, 2, 2]


def test_a_join_beside_the_labels_is_refused_only_if_that_misses_rows(store, define, fetch):
    features = {
        "grade": {"transform": "lookup", "input": "marks.grade"},
        "y": {"transform": "formula", "expr": "coalesce(grade, 0) > 1"},
        "room": {"transform": "lookup", "input": "marks.room"},
    }
    settings = {"tables": {"marks": "k,grade,room\na,1,7\nb,2,8\n"}, "sources": {"marks": {"key": "k"}}}
    settings |= {"label": "y", "features": ["room"]}
    assert fetch("k\na\nb\n", features, **settings)["room"] == [7, 8]
    define("k\na\nb\nc\n", features, **settings)
    with pytest.raises(LeakError, match=r"nothing for 1 row.*outcome"):
        store.build("t")


def test_a_label_that_is_constant_on_the_train_rows_is_refused(store, define):
    define("x,y,part\n1,0,train\n2,0,train\n3,1,test\n", features=["rows.x"], label="y", split={"column": "part"})
    with pytest.raises(DataError, match=r"'y' is 0 on every train row.*outcome"):
        store.build("t")


PAYMENTS = """id,k,t,loaded,gone,amount,fraud
1,a,2024-03-01,2024-03-01,false,10,false
2,a,2024-03-02,2024-03-02,false,20,false
1,a,2024-03-01,2024-03-04,false,11,true
3,a,2024-03-06,2024-03-06,false,30,false
2,a,2024-03-02,2024-03-20,false,20,true
4,a,2024-03-16,2024-03-16,false,40,false
5,a,2024-03-07,2024-03-07,true,0,
"""
REVISED = {"rows": {"key": "k", "time": "t", "available": "loaded", "id": "id", "deleted": "gone"}}
FRAUDS = {"frauds": {"transform": "aggregate", "input": "rows.fraud", "agg": "sum"}}


def test_a_set_has_each_event_once_in_its_first_state(store, fetch):
    table = fetch(PAYMENTS, sources=REVISED, features=["rows.id", "rows.amount"])
    assert (table["id"], table["amount"]) == ([1, 2, 3, 4], [10, 20, 30, 40])
    assert store.build("t").row_changes == {"revisions": -3}


def test_exact_repeats_of_an_event_are_one_row(fetch):
    assert fetch("id,x\n1,5\n2,5\n1,5\n", sources={"rows": {"id": "id"}}, features=["rows.id"])["id"] == [1, 2]


def test_a_revised_label_needs_settle(store, define):
    define(PAYMENTS, sources=REVISED, features=["rows.amount"], label="fraud")
    with pytest.raises(DataError, match=r"states of 2 events.*settle"):
        store.build("t")


@pytest.mark.parametrize("label", ["fraud", "is_bad"])
def test_a_settled_label_is_read_from_the_later_state(store, fetch, label):
    features = FRAUDS | {"is_bad": {"transform": "formula", "expr": "rows.fraud and true"}}
    table = fetch(PAYMENTS, features, sources=REVISED, features=["rows.amount", "frauds"], label=label, settle="5d")
    assert (table["amount"], table["frauds"], table[label]) == ([10, 20, 30], [0, 0, 1], [True, False, False])
    assert store.build("t").row_changes == {"revisions": -3, "immature": -1}
    assert store.verify()["ok"]
    new = pd.DataFrame({"k": ["a"], "t": ["2024-03-21"], "amount": [1]})
    assert store.transform("t", new)["frauds"].tolist() == [2]


def test_another_settle_shares_no_label_with_an_earlier_build(fetch):
    settings = {"sources": REVISED, "features": ["rows.amount"], "label": "fraud"}
    rows = PAYMENTS + "6,z,2024-05-01,2024-05-01,false,1,false\n"
    assert fetch(rows, **settings, settle="5d")["fraud"] == [True, False, False, False]
    assert fetch(rows, **settings, settle="20d")["fraud"] == [True, True, False, False]


def test_settle_needs_states_to_read(define):
    with pytest.raises(DefinitionError, match="needs an `id` and an `available`"):
        define(ROWS, sources={"rows": {"time": "t"}}, features=["rows.k"], label="n", settle="1d")


def test_an_outcome_cannot_weigh_the_rows(define):
    with pytest.raises(LeakError, match="'y' is an outcome"):
        define(ROWS, {"y": NEXT_WEEK}, **WEEKLY, weight="y")


def test_an_outcomes_events_cannot_be_aggregated_under_another_name_with_no_time(define):
    features = {"y": NEXT_WEEK, "ever": {"transform": "aggregate", "input": "all_sales.v", "agg": "sum"}}
    tables, sources = SALES | {"all_sales": SALES["sales"]}, TIMED | {"all_sales": {"key": "k"}}
    with pytest.raises(LeakError, match="Aggregate 'sales' instead"):
        define(ROWS, features, tables=tables, sources=sources, label="y", features=["ever"])


def test_a_lookup_through_another_may_not_find_what_the_label_counts(fetch):
    features = {
        "y": NEXT_WEEK,
        "last_sale": {"transform": "lookup", "input": "sales.v"},
        "at_visit": {"transform": "lookup", "input": "last_sale", "over": "visits"},
    }
    settings = {"sources": TIMED | {"visits": TIMED["sales"]}, "label": "y", "features": ["at_visit"]}
    rows = "k,t,n\na,2024-03-12,1\n"
    assert fetch(rows, features, tables=SALES | {"visits": "k,t\na,2024-03-11\n"}, **settings)["at_visit"] == [1]
    with pytest.raises(LeakError, match="in 1 row, 'at_visit' finds an event"):
        fetch(rows, features, tables=SALES | {"visits": "k,t\na,2024-03-12\n"}, **settings)


def test_a_lookup_may_find_another_keys_event_at_the_rows_time(fetch):
    features = {"y": NEXT_WEEK, "friends": {"transform": "lookup", "input": "sales.v", "by": {"k": "friend"}}}
    table = fetch("k,friend,t\nb,a,2024-03-12\n", features, **WEEKLY | {"features": ["friends"]})
    assert (table["friends"], table["y"]) == ([2], [0])


def test_under_settle_a_column_that_an_outcome_is_compared_with_is_no_feature(define):
    rows = "id,k,t,loaded,n\n1,a,2024-03-01,2024-03-01,1\n1,a,2024-03-01,2024-03-03,5\n"
    features = {"next": NEXT_WEEK, "y": {"transform": "formula", "expr": "next > rows.n"}}
    sources = TIMED | {"rows": {"time": "t", "id": "id", "available": "loaded"}}
    with pytest.raises(LeakError, match=r"reads rows\.n"):
        define(rows, features, **WEEKLY | {"sources": sources}, settle="7d")


def test_under_acts_as_a_lookup_may_not_find_the_rows_own_label(fetch):
    features = {"before": {"transform": "lookup", "input": "sales.v"}}
    settings = WEEKLY | {"label": "v", "features": ["before"], "acts_as": "sales"}
    assert fetch("k,t,v\na,2024-03-05,7\na,2024-03-13,8\n", features, **settings)["before"] == [1, 2]
    with pytest.raises(LeakError, match="in 1 row, 'before' finds an event"):
        fetch("k,t,v\na,2024-03-05,7\na,2024-03-12,2\n", features, **settings)
