import pytest

from featurestore import Feature, FeatureStoreError, TrainingSet
from featurestore.errors import LeakError

HOMES = """id,sold,Bsmt Area,bsmt_baths,lot,town,pool,built,part,price
1,2026-01-01,10,1,1.5,a,true,2001-01-01,train,100
2,2026-01-02,30,0,2.5,b,false,2002-01-01,train,300
"""
KEYED = {"rows": {"key": "id", "time": "sold"}}
ALL = ["Bsmt Area", "bsmt_baths", "lot", "town", "pool", "built", "part"]


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("rows.*", ALL),
        (["rows.bsmt*"], ALL[:2]),
        (["rows.*o*t*"], ["lot"]),
        ({"source": "rows", "type": "number", "except": ["LOT"]}, ALL[:2]),
        ({"source": "rows", "type": ["bool", "time"]}, ["pool", "built"]),
        ({"source": "rows", "type": "string", "match": "t*"}, ["town"]),
        ({"source": "rows", "except": ["b*", "p*"]}, ["lot", "town"]),
        (["rows.b*", "rows.bsmt*", "rows.built"], ["Bsmt Area", "bsmt_baths", "built"]),
    ],
)
def test_a_sets_selector_picks_columns_in_their_order(store, define, features, expected):
    define(HOMES, features=features, label="price", sources=KEYED)
    assert store.fetch("t").features == expected


def test_a_set_skips_what_its_label_is_made_from_and_the_columns_that_split_or_are_kept(store, define):
    per_lot = {"per_lot": {"transform": "formula", "expr": "rows.price / rows.lot"}}
    define(HOMES, per_lot, features="rows.*", label="per_lot", keep="town", split={"column": "part"}, sources=KEYED)
    assert store.fetch("t").features == ["Bsmt Area", "bsmt_baths", "pool", "built"]


def test_a_selector_gives_the_version_that_its_columns_would(store, define):
    numbers = {"source": "rows", "type": "number", "except": "price"}
    define(HOMES, {"z": {"transform": "standardize", "input": numbers}}, features=["z", "rows.po*"], sources=KEYED)
    assert store.fetch("t").to_arrow().to_pydict()["z_lot"] == [-1, 1]
    spelled = store.register(
        Feature("z", transform="standardize", input=["rows.Bsmt Area", "rows.bsmt_baths", "rows.lot"]),
        TrainingSet("t", source="rows", split="none", features=["z", "rows.pool"]),
    )
    assert [(change.action, change.version) for change in spelled.changes] == [("updated", 1)] * 2
    assert store.verify().ok


def test_a_new_column_changes_nothing_until_the_next_register(store, define, tmp_path):
    scaled = {"z": {"transform": "max_abs", "input": "rows.x*"}}
    define("x1\n1\n", scaled)
    (tmp_path / "rows.csv").write_text(wider := "x1,x2\n1,2\n")
    assert store.fetch("t").features == ["z_x1"]
    assert [change.action for change in define(wider, scaled).changes] == ["unchanged", "changed", "inherited"]
    assert store.fetch("t").features == ["z_x1", "z_x2"] and store.fetch("t@1").features == ["z_x1"]


def test_a_column_with_a_star_in_its_name_is_still_that_column(fetch):
    assert list(fetch("a*b,axb\n1,2\n", features=["rows.a*b"])) == ["_split", "a*b"]


def test_tuning_and_committing_keep_a_selector(store, define):
    define("x1\n1\n", {"f": {"transform": "impute", "input": {"source": "rows"}}})
    draft = store.draft(store.transformer("t").set_params(f__strategy="max"))
    draft.commit("t")
    assert [change.action for change in define("x1,x2\n1,2\n", features=["f"]).changes][1] == "changed"
    assert store.fetch("t").features == ["f_x1", "f_x2"] and store.show("f")["settings"]["strategy"] == "max"


def test_a_features_selector_that_picks_the_label_is_refused(define):
    with pytest.raises(LeakError, match=r"selector in 'z' picked it, give that `except: \[price\]`"):
        define(HOMES, {"z": {"transform": "standardize", "input": {"source": "rows", "type": "number"}}}, label="price")


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("rows.garage*", r"rows.garage\* picks no column. Source 'rows' has id \(int\), sold \(date\), Bsmt Area"),
        ("rows.i*", "It skips id"),
        ("rows." + "*a" * 60, "picks no column"),
        ("row.*", "Did you mean 'rows'"),
        ({"source": "row"}, "Did you mean 'rows'"),
        ({"source": "rows", "except": "prise"}, "`except`: source 'rows' has no column 'prise'. Did you mean 'price'"),
        ({"source": "rows", "type": "numbers"}, "'number', 'string', 'bool' or 'time'"),
        ({"source": "rows", "exept": "id"}, "unknown key '.*exept'"),
        ({"type": "number"}, "source` is required"),
    ],
)
@pytest.mark.parametrize("place", ["input", "features"])
def test_a_selector_that_cannot_be_meant_is_refused(define, place, selector, message):
    flags = {"f": {"transform": "missing_flag", "input": selector}} if place == "input" else None
    with pytest.raises(FeatureStoreError, match=message):
        define(HOMES, flags, features=["f"] if flags else [selector], sources=KEYED)
