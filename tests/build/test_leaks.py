import pytest

from featurestore.errors import FeatureStoreError, LeakError

ROWS = (
    "shop,cost,price,t,known\na,1,2,2026-01-01,2026-01-02\na,2,5,2026-01-03,2026-01-04\nb,3,4,2026-01-05,2026-01-06\n"
)
HISTORY = {"rows": {"key": "shop", "time": "t", "available": "known"}}
PAST = {"past": {"transform": "aggregate", "input": "rows.price", "agg": "sum"}}


def formula(expr, **more):
    return {"transform": "formula", "expr": expr, **more}


@pytest.mark.parametrize(
    "feature",
    [
        formula("rows.PRICE + 1"),
        {"transform": "log", "input": "middle"},
        {"transform": "group", "input": "rows.cost", "by": "rows.price"},
        {"transform": "target_encode", "input": "rows.price"},
        {"transform": "standardize", "input": ["rows.cost", "rows.price"]},
        {"transform": "fill", "input": "rows.price"},
    ],
)
def test_a_feature_that_reads_the_label_by_any_route_is_refused(define, feature):
    with pytest.raises(LeakError, match=r"reads rows\.price, which the label 'price' is made from"):
        define(ROWS, {"middle": formula("rows.price * 2"), "f": feature}, features=["f"], label="price")


def test_every_column_under_a_computed_label_is_refused_but_may_be_kept(define, fetch):
    margin = {"margin": formula("rows.price - rows.cost")}
    with pytest.raises(LeakError, match=r"rows\.cost"):
        define(ROWS, margin, features=["rows.cost"], label="margin")
    assert fetch(ROWS, margin, features=["rows.shop"], label="margin", keep="cost")["margin"] == [1, 3, 1]


def test_allow_leak_lets_it_through_and_every_audit_shows_it(store, fetch):
    features = {"cheat": formula("rows.price", allow_leak=True), "scaled": {"transform": "min_max", "input": "cheat"}}
    assert fetch(ROWS, features, features=["scaled"], label="price")["scaled"] == pytest.approx([0, 1, 2 / 3])
    assert [event["name"] for event in store.audit() if event["allow_leak"]] == [
        "cheat",
        build := store.build("t").build,
    ]
    assert store.show(build)["allow_leak"] == ["cheat"]


@pytest.mark.parametrize("split", ["none", {"method": "time"}, {"method": "random", "by": "shop", "test": 0.01}])
def test_earlier_labels_are_history_under_a_safe_split(fetch, split):
    assert fetch(ROWS, PAST, sources=HISTORY, label="price", split=split)["past"] == [0, 2, 0]


@pytest.mark.parametrize(
    ("sources", "split", "words"),
    [
        ({"rows": {"key": "shop", "time": "t"}}, "none", "`available`"),
        (HISTORY, {"method": "random"}, "Split by time"),
        (HISTORY, {"method": "random", "by": "cost"}, "Split by time"),
        (HISTORY, {"method": "random", "by": ["shop", "cost"]}, "Split by time"),
        ({"rows": {"key": "shop"}}, "none", "Use `group`"),
    ],
)
def test_history_of_the_label_is_refused_where_it_could_leak(define, sources, split, words):
    with pytest.raises(LeakError, match=words):
        define(ROWS, PAST, sources=sources, label="price", split=split)


def test_a_filter_on_the_label_is_history_of_it(define):
    dear = {"dear": {"transform": "aggregate", "input": "rows.cost", "agg": "count", "where": "price > 3"}}
    with pytest.raises(LeakError, match=r"rows\.price"):
        define(ROWS, dear, sources={"rows": {"key": "shop", "time": "t"}}, label="price")


def test_a_lookup_of_the_label_is_allowed_only_if_no_row_can_find_itself(fetch):
    last = {"last": {"transform": "lookup", "input": "rows.price"}}
    assert fetch(ROWS, last, sources=HISTORY, label="price")["last"] == [None, 2, None]
    with pytest.raises(LeakError, match="label of 1 row is `available` by the row's own time"):
        fetch(ROWS.replace("2026-01-06", "2026-01-05"), last, sources=HISTORY, label="price")


def test_a_label_from_another_source_cannot_also_be_a_feature(define):
    tables, sources = {"outcomes": "shop,won\na,1\nb,0\n"}, {"outcomes": {"key": "shop"}}
    with pytest.raises(LeakError, match=r"outcomes\.won"):
        define(ROWS, {"f": formula("outcomes.won * 2")}, tables=tables, sources=sources, label="outcomes.won")


def test_an_encoder_needs_a_label_that_is_not_made_from_it(define):
    risk = {"risk": {"transform": "target_encode", "input": "rows.shop"}}
    with pytest.raises(FeatureStoreError, match="needs the set to have a `label`"):
        define(ROWS, risk)
    with pytest.raises(FeatureStoreError, match="the label cannot be made from feature 'risk'"):
        define(ROWS, risk, features=["rows.cost"], label="risk")


def test_changing_held_out_rows_changes_no_parameter_and_no_train_value(store, define):
    features = {
        "filled": {"transform": "impute", "input": "rows.x", "strategy": "median"},
        "z": {"transform": "standardize", "input": "filled"},
        "risk": {"transform": "target_encode", "input": "rows.c"},
        "risk_bin": {"transform": "bin", "input": "risk", "method": "quantile", "bins": 2},
        "is": {"transform": "one_hot", "input": "rows.c"},
    }

    def fitted(x, c, y):
        train = {"x": [None, *range(1, 30)], "c": ["a", "b", "c"] * 10, "y": [0, 1] * 15, "part": ["train"] * 30}
        held_out = {"x": x, "c": c, "y": y, "part": "test"}
        define(
            {name: [held_out[name], *values] for name, values in train.items()},
            features,
            label="y",
            split={"column": "part"},
        )
        data = store.fetch("t")
        return [feature["parameters"] for feature in store.show(data.build)["features"]], data.to_arrow(
            "train"
        ).to_pydict()

    assert fitted(5, "a", 0) == fitted(10**6, "unseen", 1)


def test_a_fill_never_carries_a_later_value_back_in_an_unsorted_file(fetch):
    rows = "x,t\n9,2026-01-03\n,2026-01-02\n1,2026-01-01\n"
    assert fetch(rows, {"f": {"transform": "fill", "input": "rows.x"}}, sources={"rows": {"time": "t"}})["f"] == [
        9,
        1,
        1,
    ]


@pytest.mark.parametrize(
    "feature",
    [{"transform": "group", "by": "rows.shop"}, {"transform": "impute", "by": "rows.shop"}, {"transform": "fill"}],
)
def test_other_rows_encodings_hold_this_rows_label(define, feature):
    features = {"risk": {"transform": "target_encode", "input": "rows.shop"}, "f": {"input": "risk", **feature}}
    with pytest.raises(LeakError, match="reads other rows' values of 'risk'"):
        define(ROWS, features, label="price")


def test_a_label_that_is_history_cannot_be_found_again_by_other_history(define):
    tables = {"outcomes": "shop,won,t\na,1,2025-01-01\n"}
    sources = HISTORY | {"outcomes": {"key": "shop", "time": "t", "available": "t"}}
    last = {"f": {"transform": "aggregate", "input": "outcomes.won", "agg": "last"}}
    with pytest.raises(LeakError, match=r"can find the same rows.*outcome"):
        define(ROWS, last, tables=tables, sources=sources, label="outcomes.won")
    with pytest.raises(LeakError, match=r"that the label .past. aggregates.*outcome"):
        define(ROWS, PAST | {"f": formula("past * 2")}, sources=HISTORY, features=["f"], label="past")


def test_a_pin_cannot_bring_back_other_times_for_the_same_rows(define):
    define(ROWS, PAST, sources=HISTORY)
    with pytest.raises(LeakError, match="could be its own history"):
        define(ROWS, PAST, sources={"rows": HISTORY["rows"] | {"timezone": "America/Lima"}}, features=["past@1"])


@pytest.mark.parametrize("transform", [{"transform": "lookup"}, {"transform": "aggregate", "agg": "mean"}])
def test_the_same_data_under_another_name_is_no_way_round(define, transform):
    with pytest.raises(LeakError):
        define(
            ROWS,
            {"f": {"input": "copy.price", **transform}},
            tables={"copy": ROWS},
            sources={"copy": {"key": "cost"}},
            label="price",
        )


@pytest.mark.parametrize(
    ("source", "more", "words"),
    [
        (HISTORY["rows"], {}, "before that row is `available`"),
        ({"time": "t"}, {"order": "rows.price"}, "later in `time`"),
    ],
)
def test_a_fill_cannot_reach_a_row_that_was_not_yet_known(define, source, more, words):
    with pytest.raises(LeakError, match=words):
        define(ROWS, {"f": {"transform": "fill", "input": "rows.cost", **more}}, sources={"rows": source})
