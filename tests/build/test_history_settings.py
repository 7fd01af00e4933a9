"""Each setting of history on a few rows, with values worked out by hand."""

import pandas as pd
import pytest

from featurestore import FeatureStoreError

TIMED = {"key": "k", "time": "t"}
REVISED = TIMED | {"id": "id", "available": "loaded", "deleted": "gone"}


def total(**settings):
    return {"transform": "aggregate", "input": "sales.v", "agg": "sum"} | settings


def lookup(input="sales.v", **settings):
    return {"transform": "lookup", "input": input} | settings


def outcome(**settings):
    return {"transform": "outcome", "input": "sales.v", "agg": "sum", "within": "10d"} | settings


@pytest.fixture
def ask(fetch):
    """The feature `f`, or all of several columns, for rows of key `a` at some times."""

    def run(times, sales, feature, source=TIMED, rows=None, **settings):
        sources = {"rows": {"time": "t", **(rows or {})}, "sales": source}
        asking = "k,t\n" + "".join(f"a,{time}\n" for time in times)
        table = fetch(asking, {"f": feature}, tables={"sales": sales}, sources=sources, **settings)
        return table.get("f", table)

    return run


ORDERS = (
    "id,k,t,loaded,gone,v\n1,a,2024-01-01,2024-01-01,false,100\n2,a,2024-01-02,2024-01-02,false,50\n"
    "1,a,2024-01-01,2024-01-05,false,10\n2,,,2024-01-08,true,\n"
)
DAYS = ["2024-01-03", "2024-01-05", "2024-01-08"]


def test_a_correction_replaces_its_event_and_a_bare_deletion_removes_one(ask):
    assert ask(DAYS, ORDERS, total(), REVISED) == [150, 60, 10]
    assert ask(DAYS, ORDERS, lookup(), REVISED) == [50, 50, 10]


def test_a_state_that_fails_where_still_hides_the_state_before_it(ask):
    assert ask(DAYS, ORDERS, total(where="v > 20"), REVISED) == [150, 50, 0]


def test_of_states_available_at_once_the_later_row_wins(ask):
    sales = "id,k,t,loaded,gone,v\n1,a,2024-01-01,2024-01-02,0,7\n1,a,2024-01-01,2024-01-02,0,3\n"
    assert ask(DAYS[:1], sales, total(), REVISED) == [3]


def test_explain_says_which_state_was_used(store, ask):
    ask(DAYS, ORDERS, total(), REVISED)
    history = store.explain("t", "f", 1)["steps"][0]["history"]
    assert [(row["id"], row["state"], row["states"], row["value"]) for row in history["rows"]] == [
        ({"id": 1}, 2, 2, 10),
        ({"id": 2}, 1, 2, 50),
    ]
    assert history["replaced"] == 1


def test_with_no_available_repeats_count_once_and_must_be_exact_in_every_column(ask):
    sales = "id,k,t,v,note\n1,a,2024-01-01,7,x\n2,a,2024-01-01,7,x\n1,a,2024-01-01,7,{}\n"
    assert ask(DAYS[:1], sales.format("x"), total(), TIMED | {"id": "id"}) == [14]
    with pytest.raises(FeatureStoreError, match=r"differing rows with the same `id`, such as 1.*Set `available`"):
        ask(DAYS[:1], sales.format("y"), total(), TIMED | {"id": "id"})


def test_an_event_with_no_id_is_refused(ask):
    with pytest.raises(FeatureStoreError, match="`id` is NULL"):
        ask(DAYS, "id,k,t,v\n1,a,2024-01-01,7\n,a,2024-01-01,7\n", total(), TIMED | {"id": "id"})


def test_a_row_never_sees_its_own_id(fetch):
    # Both were announced beforehand, so each would be the newest row for its own lookup.
    rows = "id,k,t,loaded,v\n1,a,2024-01-05,2024-01-01,1\n2,a,2024-01-06,2024-01-01,2\n"
    sources = {"rows": TIMED | {"id": "id", "available": "loaded"}}
    assert fetch(rows, {"f": lookup("rows.v")}, sources=sources)["f"] == [None, 1]


TIERS = "k,t,until,v\na,2024-01-01,,tin\na,2024-01-02,2024-01-05,gold\n"
EXPIRING = TIMED | {"valid_to": "until"}


def test_a_lookup_finds_nothing_once_the_newest_row_has_expired(store, ask):
    assert ask(DAYS, TIERS, lookup(), EXPIRING) == ["gold", None, None]
    assert store.explain("t", "f", 1)["steps"][0]["history"]["expired"] == 1
    assert ask(DAYS, TIERS, lookup(offset="1d"), EXPIRING) == ["gold", "gold", None]


@pytest.mark.parametrize(
    "feature",
    [
        lookup("sales.until"),
        lookup(where="UNTIL is null"),
        total(agg="count", per={"until": ["2024-01-05"]}),
        {"transform": "formula", "expr": "sales.until is null"},
    ],
)
def test_no_feature_reads_valid_to(ask, feature):
    with pytest.raises(FeatureStoreError, match="is the source's `valid_to`"):
        ask(DAYS, TIERS, feature, EXPIRING)


SALES = "k,t,v,aisle\na,2024-01-01,8,deli\na,2024-01-06,4,meat\na,2024-01-09,2,deli\na,2024-01-10,,deli\n"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"window": "3d", "offset": "2d"}, 4),
        ({"half_life": "1d"}, 8 / 1024 + 4 / 32 + 2 / 4),
        ({"half_life": "1d", "agg": "count", "window": "7d"}, 1 / 32 + 1 / 4),
        ({"half_life": "1d", "agg": "mean", "window": "7d"}, (4 + 2 * 8) / 9),
        # 864,000 half-lives: the weights vanish, but not their ratios.
        ({"half_life": "1s"}, 0),
        ({"half_life": "1s", "agg": "mean"}, 2),
        ({"agg": "last", "nth": 2}, 4),
        ({"agg": "first", "nth": 3}, 2),
        ({"agg": "first", "nth": 4}, None),
        ({"agg": "any"}, True),
        ({"agg": "any", "window": "1d"}, False),
        ({"agg": "mode"}, 2),
        ({"agg": "mode", "input": "sales.aisle"}, "deli"),
        ({"agg": "slope", "window": "7d"}, -2 / 3),
        ({"agg": "slope", "window": "3d"}, None),
        ({"agg": "time_since_first", "offset": "7d"}, 10 * 86_400),
    ],
)
def test_an_aggregate_on_the_eleventh(ask, settings, expected):
    close = pytest.approx(expected, rel=1e-15) if isinstance(expected, float) else expected
    assert ask(["2024-01-11"], SALES, total(**settings)) == [close]


def test_any_of_flags_asks_for_a_true_one(ask):
    assert ask(DAYS, "k,t,v\na,2024-01-01,false\na,2024-01-06,true\n", total(agg="any")) == [False, False, True]


def test_per_gives_a_column_for_each_value(ask):
    per = {"aisle": ["deli", "meat", "fish"]}
    assert ask(["2024-01-11"], SALES, total(per=per)) == {
        "_split": ["train"],
        "f_deli": [10],
        "f_meat": [4],
        "f_fish": [0],
    }
    assert ask(["2024-01-11"], SALES, total(per=per, window=["7d"], where="v < 4"))["f_sum_7d_deli"] == [2]


def test_a_daily_refresh_follows_the_clocks_of_the_source(ask):
    sales = "k,t,v\na,2024-06-01 12:00,1\na,2024-06-01 23:30,10\na,2024-06-02 00:30,100\n"
    oslo = {"timezone": "Europe/Oslo"}
    times, daily = ["2024-06-02 01:59", "2024-06-02 02:00"], TIMED | oslo | {"refresh": "1d", "delay": "2h"}
    assert ask(times, sales, total(), daily, oslo) == [0, 11]
    assert ask(times, sales, total(agg="time_since_last"), daily, oslo) == [None, 9_000]
    assert ask(times, sales, lookup(max_age="2h"), daily, oslo) == [None, None]


def test_a_day_that_has_no_midnight_is_refreshed_as_it_begins(ask):
    # Havana's clocks went from 00:00 to 01:00, at 05:00 UTC.
    sales = "k,t,v\na,2024-03-10T04:30Z,1\na,2024-03-10T05:00Z,10\n"
    daily = TIMED | {"refresh": "1d", "timezone": "America/Havana"}
    assert ask(["2024-03-10T04:59Z", "2024-03-10T05:00Z", "2024-03-10T20:00Z"], sales, total(), daily) == [0, 1, 1]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_rows_with_times_of_day_must_be_told_when_a_date_is_known(ask, zone):
    daily, times, zoned = "k,t,v\na,2024-01-01,10\na,2024-01-02,99\n", ["2024-01-02 08:00"], {"timezone": zone}
    with pytest.raises(FeatureStoreError, match=r"`known: start`.*`known: end`"):
        ask(times, daily, lookup(), TIMED | zoned, zoned)
    assert ask(times, daily, lookup(), TIMED | zoned | {"known": "end"}, zoned) == [10]
    assert ask(times, daily, lookup(), TIMED | zoned | {"known": "start"}, zoned) == [99]


@pytest.mark.parametrize("row_zone", ["Europe/Oslo", "UTC", "America/Lima"])
def test_between_dates_a_window_counts_calendar_days(ask, row_zone):
    sales, days = "k,t,v\na,2024-10-26,1\na,2024-10-27,2\na,2024-10-28,3\n", ["2024-10-27", "2024-10-28", "2024-10-29"]
    assert ask(days, sales, total(window="1d"), TIMED | {"timezone": "Europe/Oslo"}, {"timezone": row_zone}) == [
        1,
        2,
        3,
    ]


LATE = "k,t,loaded,v\na,2024-01-01,2024-01-01,1\na,2024-01-10,2024-01-12,2\n"
LATE += "a,2024-01-11,2024-01-11,4\nz,2024-02-01,2024-02-01,0\n"


def test_an_outcome_waits_to_settle_and_ignores_refresh_and_delay(ask):
    source, as_label = (
        TIMED | {"available": "loaded", "delay": "5d", "refresh": "1d"},
        {"label": "f", "features": ["rows.k"]},
    )
    assert ask(["2024-01-01", "2024-01-02"], LATE, outcome(settle="0d"), source, **as_label) == [1, 6]
    assert ask(["2024-01-01", "2024-01-02"], LATE, outcome(settle="1d"), source, **as_label) == [3, 6]
    with pytest.raises(FeatureStoreError, match="Set `settle`"):
        ask(["2024-01-01"], LATE, outcome(), source, **as_label)


def test_an_outcome_is_history_once_it_is_known(fetch):
    rows = "k,t\na,2024-01-01\na,2024-01-10\na,2024-01-11\na,2024-01-20\n"
    features = {"y": outcome(), "f": total(input="y", over="rows")}
    sources = {"rows": TIMED, "sales": TIMED}
    assert fetch(rows, features, tables={"sales": LATE}, sources=sources, features=["f"])["f"] == [0, 0, 3, 9]


@pytest.fixture
def hops(fetch):
    """A sale of `p` before and after it became frozen, and one of `q`."""

    def run(features, products="product,t,kind\np,2024-01-01,dairy\np,2024-01-10,frozen\nq,2024-01-01,dairy\n"):
        sales = "k,t,product,v\na,2024-01-05,p,1\na,2024-01-20,p,10\na,2024-01-21,q,100\n"
        sources = {"rows": {"time": "t"}, "sales": TIMED, "products": {"key": "product", "time": "t"}}
        tables, features = {"sales": sales, "products": products}, {**features, "category": lookup("products.kind")}
        return fetch("k,t,liked\na,2024-02-01,dairy\n", features, tables=tables, sources=sources, features=["f"])["f"]

    return run


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"where": "category = 'dairy'"}, 101),
        ({"where": "products.kind = 'frozen'"}, 10),
        ({"by": {"k": "k", "category": "liked"}}, 101),
        ({"input": "category", "over": "sales", "agg": "count_distinct"}, 2),
    ],
)
def test_an_event_has_the_features_that_it_had_at_its_own_time(hops, settings, expected):
    assert hops({"f": total(**settings)}) == [expected]


def test_a_change_to_an_inner_source_or_feature_is_not_hidden_by_reuse(hops):
    feature = {"f": total(where="milky"), "milky": {"transform": "formula", "expr": "category = 'dairy'"}}
    assert hops(feature) == [101]
    assert hops(feature, "product,t,kind\np,2024-01-01,dairy\nq,2024-01-01,frozen\n") == [11]
    assert hops(feature | {"milky": {"transform": "formula", "expr": "category <> 'dairy'"}}) == [10]


def test_explain_follows_each_hop(store, hops):
    hops({"f": total(where="category = 'dairy'")})
    rows = store.explain("t", "f", 0)["steps"][-1]["history"]["rows"]
    found = [
        (row["value"], hop["column"], hop["history"]["rows"][0]["file_row"]) for row in rows for hop in row["hops"]
    ]
    assert found == [(1, "category", 0), (100, "category", 2)]


def test_new_rows_get_joins_of_joins_from_todays_data(store, hops, tmp_path):
    hops({"f": total(where="category = 'dairy'")})
    (tmp_path / "products.csv").write_text("product,t,kind\np,2024-01-01,dairy\nq,2024-01-01,frozen\n")
    assert store.transform("t", pd.DataFrame({"k": ["a"], "t": ["2024-03-01"]}))["f"].tolist() == [11]


def test_a_column_wins_over_a_feature_of_its_name(hops):
    assert hops({"f": total(where="v > 5"), "v": total()}) == [110]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"f": total(input="category", agg="count")}, "Name the source in `over`"),
        ({"f": total(over="sails")}, "Did you mean 'sales'"),
        (
            {"f": total(where="z > 0"), "z": {"transform": "standardize", "input": "sales.v"}},
            "'z' depends on other rows",
        ),
        ({"f": total(where="g > 0"), "g": total(where="f > 0")}, "reads itself: f -> g -> f"),
        ({"f": total(by="category")}, "source 'rows' has no column 'product'"),
        ({"f": total(agg="max", half_life="1d")}, "`half_life` does not apply to `agg: max`"),
        ({"f": total(nth=2)}, "`nth` does not apply to `agg: sum`"),
        ({"f": total(per={"product": ["p", "p"]})}, "listed twice"),
    ],
)
def test_contradictory_features_are_refused(hops, features, message):
    with pytest.raises(FeatureStoreError, match=message):
        hops(features)


def test_history_by_a_key_that_is_looked_up_and_by_one_that_is_computed(fetch):
    rows = "shop,t,v\ns1,2024-01-01,1\ns2,2024-01-02,10\ns3,2024-01-03,100\ns1,2024-01-04,1000\n"
    features = {
        "sector": lookup("shops.trade"),
        "large": {"transform": "formula", "expr": "rows.v >= 10"},
        "f": total(input="rows.v", by="sector"),
        "g": total(input="rows.v", by="large"),
    }
    tables = {"shops": "shop,trade\ns1,food\ns2,food\ns3,fuel\n"}
    table = fetch(rows, features, tables=tables, sources={"rows": {"time": "t"}, "shops": {"key": "shop"}})
    assert (table["f"], table["g"]) == ([0, 1, 0, 11], [0, 0, 10, 110])


def test_a_bare_column_that_the_rows_also_have_needs_acts_as(fetch):
    features = {"usual": total(agg="mean"), "ratio": {"transform": "formula", "expr": "sales.v / usual"}}
    tables, sources = (
        {"sales": "k,t,v\na,2024-01-01,10.5\na,2024-01-02,29.5\n"},
        {"rows": {"time": "t"}, "sales": TIMED},
    )
    with pytest.raises(FeatureStoreError, match="acts_as: sales"):
        fetch("k,t,v\na,2024-01-03,5000\n", features, tables=tables, sources=sources)
    table = fetch("k,t,v\na,2024-01-03,5000\n", features, tables=tables, sources=sources, acts_as="sales")
    assert (table["usual"], table["ratio"]) == ([20], [250])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"key": "k", "delay": "2h"}, "`delay` needs a `time`"),
        (TIMED | {"deleted": "gone"}, "`deleted` needs an `id`"),
        (TIMED | {"id": "id", "deleted": "gone"}, "`deleted` needs an `available`"),
        (REVISED | {"deleted": "k", "key": "id"}, "`deleted` must be true or false"),
        (TIMED | {"valid_to": "t"}, "`valid_to` and `time` name the same column"),
        (TIMED | {"valid_to": "v"}, "`valid_to` of source 'sales' must hold dates or times"),
        (TIMED | {"refresh": "7h"}, "does not divide a day"),
        (TIMED | {"complete_until": "soon"}, "`complete_until`"),
        (TIMED | {"every": "7d"}, "`every` is a setting of a grid"),
    ],
)
def test_contradictory_sources_are_refused(ask, source, message):
    with pytest.raises(FeatureStoreError, match=message):
        ask(DAYS, ORDERS, total(), source)


def test_times_finer_than_a_microsecond_are_refused(ask):
    with pytest.raises(FeatureStoreError, match="finer than a microsecond"):
        ask(["2024-01-01T00:00:00"], "k,t,v\na,2024-01-01T00:00:00.000000400,2\n", lookup())
