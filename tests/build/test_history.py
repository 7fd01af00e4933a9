import pandas as pd
import pytest

from featurestore import FeatureStore, FeatureStoreError

VISITS = "who,at\nann,2026-05-10\nbob,2026-05-10\nann,2026-05-20\ncat,2026-05-20\n"
ORDERS = (
    "customer,placed,price,quantity,state\n"
    "ann,2026-05-01,10,1,paid\nann,2026-05-09,4,3,void\nbob,2026-05-10,7,2,paid\nann,2026-05-15,5,2,paid\n"
)
SOURCES = {"rows": {"time": "at"}, "orders": {"key": "customer", "time": "placed"}}
BY = {"by": {"customer": "who"}}


@pytest.fixture
def history(fetch):
    return lambda defined, **more: fetch(VISITS, defined, tables={"orders": ORDERS}, sources=SOURCES, **more)


def test_an_aggregate_can_read_a_formula_and_filter_on_another(history):
    features = {
        "total": {"transform": "formula", "expr": "orders.price * orders.quantity"},
        "spent": {"transform": "aggregate", "input": "total", "agg": "sum", "where": "upper(state) = 'PAID'", **BY},
    }
    assert history(features, features=["spent"])["spent"] == [10, 0, 20, 0]


def test_lists_give_a_column_for_each_aggregate_and_window(store, history):
    table = history(
        {
            "p": {
                "transform": "aggregate",
                "input": "orders.price",
                "agg": ["count", "mean"],
                "window": ["7d", "2w"],
                **BY,
            }
        }
    )
    assert table == {
        "_split": ["train"] * 4,
        "p_count_7d": [1, 0, 1, 0],
        "p_count_2w": [2, 0, 2, 0],
        "p_mean_7d": [4, None, 5, None],
        "p_mean_2w": [7, None, 4.5, None],
    }
    assert store.build("t").found_nothing == dict.fromkeys(list(table)[1:], 0.5)


def test_a_fit_on_history_is_applied_to_new_rows_with_todays_events(store, history, tmp_path):
    features = {
        "last": {"transform": "lookup", "input": "orders.price", **BY},
        "unit": {"transform": "min_max", "input": "last"},
    }
    assert history(features, features=["unit"])["unit"] == pytest.approx([0, 1, 1 / 3, None], nan_ok=True)
    assert store.build("t").found_nothing == {"last": 0.25}
    (tmp_path / "orders.csv").write_text(ORDERS + "cat,2026-06-01,13,1,paid\n")
    rows = pd.DataFrame({"who": ["cat", "cat", "nobody"], "at": ["2026-06-01", "2026-05-31", "2026-06-01"]})
    assert store.transform("t", rows)["unit"].fillna(-1).tolist() == [3, -1, -1]


def test_a_column_of_another_source_is_a_lookup(fetch):
    tables, sources = {"people": "who,age\nbob,40\nann,20\n"}, {"people": {"key": "who"}}
    features = {
        "decade": {"transform": "formula", "expr": "people.age / 10"},
        "unit": {"transform": "min_max", "input": "people.age"},
    }
    table = fetch(
        VISITS, features, tables=tables, sources=sources, features=["people.age", *features], where="people.age > 0"
    )
    assert (table["age"], table["decade"], table["unit"]) == ([20, 40, 20], [2, 4, 2], [0, 1, 0])


@pytest.mark.parametrize(
    ("people", "samples"), [("who,age\nANN,1\n", "'ann'.*'ANN'"), ("who,age\n17,1\n", "'ann'.*17")]
)
def test_a_join_that_cannot_match_shows_keys_from_both_sides(fetch, people, samples):
    with pytest.raises(FeatureStoreError, match=samples):
        fetch(VISITS, tables={"people": people}, sources={"people": {"key": "who"}}, features=["people.age"])


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ({"f": {"transform": "lookup", "input": "orders.price"}}, "source 'rows' has no column 'customer'"),
        ({"f": {"transform": "aggregate", "input": "orders.state", "agg": "sum", **BY}}, "needs numbers for sum"),
        ({"f": {"transform": "lookup", "input": "orders.price", "max_age": "1 month", **BY}}, "is not a duration"),
        (
            {
                "z": {"transform": "standardize", "input": "orders.price"},
                "f": {"transform": "lookup", "input": "z", **BY},
            },
            "'z' depends on other rows",
        ),
    ],
)
def test_history_that_cannot_be_read_is_refused_at_registration(define, features, words):
    with pytest.raises(FeatureStoreError, match=words):
        define(VISITS, features, tables={"orders": ORDERS}, sources=SOURCES, features=["f"])


def test_appending_to_a_folder_ingests_one_file_and_equals_a_build_from_nothing(store, tmp_path):
    header, *lines = ORDERS.splitlines(keepends=True)
    (tmp_path / "orders").mkdir()
    (tmp_path / "orders/1.csv").write_text(header + "".join(lines[:3]))
    (tmp_path / "rows.csv").write_text(VISITS)
    definitions = {
        "sources": {"rows": {"path": "rows.csv", **SOURCES["rows"]}, "orders": {"path": "orders", **SOURCES["orders"]}},
        "features": {"n": {"transform": "aggregate", "input": "orders.price", "agg": "count", **BY}},
        "training_sets": {"t": {"source": "rows", "features": ["n"]}},
    }
    store.register(definitions)
    assert store.fetch("t").to_arrow()["n"].to_pylist() == [2, 0, 2, 0]
    before = {path: path.stat().st_ino for path in (store.path / "snapshots").iterdir()}
    (tmp_path / "orders/2.csv").write_text(header + lines[3])
    data, fresh = store.fetch("t"), FeatureStore(tmp_path / "fresh")
    after = {path: path.stat().st_ino for path in (store.path / "snapshots").iterdir()}
    assert before.items() < after.items() and len(after) == len(before) + 1
    fresh.register(definitions)
    assert (data.build, data.to_arrow()["n"].to_pylist()) == (fresh.build("t").build, [2, 0, 3, 0])


def test_a_date_is_midnight_in_its_sources_zone(fetch):
    tables, rows = {"rates": "k,day,rate\na,2026-01-02,5\n"}, "k,at\na,2026-01-01T14:59:00Z\na,2026-01-01T15:00:00Z\n"
    sources = {"rows": {"time": "at"}, "rates": {"key": "k", "time": "day", "known": "start", "timezone": "Asia/Tokyo"}}
    assert fetch(rows, tables=tables, sources=sources, features=["rates.rate"])["rate"] == [None, 5]


def test_a_formula_under_history_is_checked_on_its_own_sources_rows(history):
    def features(most):
        total = {"transform": "formula", "expr": "orders.price * orders.quantity", "checks": {"max": most}}
        return {"total": total, "spent": {"transform": "aggregate", "input": "total", "agg": "max", **BY}}

    assert history(features(14), features=["spent"])["spent"] == [12, None, 12, None]
    with pytest.raises(FeatureStoreError, match=r"total is above 13 in 1 row of 4 .*: row 2 has 14"):
        history(features(13), features=["spent"])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (",10,", ",10.5,", "orders.price is now of type float"),
        ("price", "cost", "no column 'price'"),
        ("price", "PRICE", None),
    ],
)
def test_new_rows_need_todays_history_to_have_the_builds_columns(store, history, tmp_path, old, new, words):
    history({"last": {"transform": "lookup", "input": "orders.price", **BY}})
    (tmp_path / "orders.csv").write_text(ORDERS.replace(old, new))
    rows = pd.DataFrame({"who": ["bob"], "at": ["2026-06-01"]})
    if words:
        with pytest.raises(FeatureStoreError, match=words):
            store.transform("t", rows)
    else:
        assert store.transform("t", rows)["last"].tolist() == [7]
        with pytest.raises(FeatureStoreError, match="'at' is NULL in 1 row"):
            store.transform("t", rows.assign(at=None))


@pytest.mark.parametrize("where", [None, "x > 0"])
def test_a_lookup_that_finds_its_own_row_is_refused_unless_it_fills_gaps(fetch, where):
    def last(where):
        features = {"last": {"transform": "lookup", "input": "rows.x", "where": where}}
        return fetch("k,at,x\n1,2026-01-01,5\n1,2026-01-02,\n", features, sources={"rows": {"key": "k", "time": "at"}})

    with pytest.raises(FeatureStoreError, match=r"would find itself.*agg: last"):
        last(where)
    assert last("x is not null")["last"] == [5, 5]
