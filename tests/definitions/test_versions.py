import hashlib
import shutil
import subprocess

import pandas as pd
import pyarrow as pa
import pytest

from featurestore import Feature, FeatureStore, FeatureStoreError, Source, TrainingSet

ROWS = "x,y,word\n2,0,a\n6,1,b\n"


def chain(factor=2, **more):
    return {
        "scaled": {"transform": "formula", "expr": f"rows.x * {factor}"},
        "shifted": {"transform": "formula", "expr": "scaled + 1"},
        **more,
    }


def actions(registration):
    return {c.name: (c.action, c.version) for c in registration.changes if c.action != "unchanged"}


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


def test_hashes_are_those_of_our_canonical_json(define):
    features = {"logged": {"transform": "log", "input": "rows.x", "offset": 1}}
    features["sum"] = {"transform": "formula", "expr": "(logged + 2.5)"}
    hashes = {change.name: change.hash for change in define(ROWS, features, label="y").changes}
    source = sha256('{"name":"rows","settings":{}}')
    settings = f'{{"input":["rows","{source}","x"],"offset":1}}'
    logged = sha256(f'{{"revision":1,"settings":{settings},"transform":"log"}}')
    steps = f'[{{"read":["logged","{logged}",null]}},["2.5",0],["add",2]]'
    total = sha256(f'{{"revision":1,"settings":{{"expr":{steps}}},"transform":"formula"}}')
    training_set = sha256(
        f'{{"features":[["logged","{logged}",null],["sum","{total}",null]],"label":["rows","{source}","y"],'
        f'"source":["rows","{source}",null],"split":{{"method":"none"}}}}'
    )
    assert hashes == {"rows": source, "logged": logged, "sum": total, "t": training_set}


def test_an_edit_reaches_every_dependent_and_going_back_restores_the_first_version(define):
    define(ROWS, chain(2))
    assert actions(define(ROWS, chain(3))) == {
        "scaled": ("changed", 2),
        "shifted": ("inherited", 2),
        "t": ("inherited", 2),
    }
    assert actions(define(ROWS, chain(2))) == {
        "scaled": ("restored", 1),
        "shifted": ("inherited", 1),
        "t": ("inherited", 1),
    }
    assert actions(define(ROWS, chain(4)))["scaled"] == ("changed", 3)


def test_dependents_that_are_not_in_the_file_inherit_too(store, define):
    define(ROWS, chain())
    changes = store.register(Feature("scaled", transform="formula", expr="rows.x * 10")).changes
    assert [(c.name, c.inputs_changed) for c in changes] == [
        ("scaled", []),
        ("shifted", ["scaled"]),
        ("t", ["scaled", "shifted"]),
    ]
    assert store.fetch("t").to_arrow()["shifted"].to_pylist() == [21, 61]
    assert store.fetch("t@1").to_arrow()["shifted"].to_pylist() == [5, 13]


def test_a_pin_by_number_or_hash_holds_through_edits(store, define, fetch):
    first = define(ROWS, chain(2)).changes[1]
    pins = {
        "by_number": {"transform": "formula", "expr": '"scaled@1" + 0'},
        "by_hash": {"transform": "power", "input": f"scaled@{first.hash[:8]}", "exponent": 1},
    }
    define(ROWS, chain(2, **pins))
    assert actions(define(ROWS, chain(5, **pins))).keys() == {"scaled", "shifted", "t"}
    table = store.fetch("t").to_arrow().to_pydict()
    assert (table["scaled"], table["by_number"], table["by_hash"]) == ([10, 30], [4, 12], [4, 12])


def test_a_pinned_feature_reads_the_source_as_its_own_version_did(store, fetch):
    code = {"code": {"transform": "formula", "expr": "rows.x + 1"}}
    fetch(ROWS, code)
    as_text = {"code": {"transform": "formula", "expr": "rows.x || '!'"}}
    table = fetch(ROWS, as_text, sources={"rows": {"types": {"x": "string"}}}, features=["code@1", "rows.x"])
    assert (table["code"], table["x"]) == ([3, 7], ["2", "6"])
    assert store.transform("t", pa.table({"x": [9]})).to_pydict() == {"code": [10], "x": ["9"]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"transform": "formula", "expr": "rows.x*2"}, {"transform": "formula", "expr": "( rows.X * 2 ) -- twice"}),
        ({"transform": "impute", "input": "rows.x"}, {"input": "rows.x", "strategy": "mean", "transform": "impute"}),
        ({"transform": "log", "input": "rows.x", "offset": 1}, {"transform": "log", "input": "rows.x", "offset": 1.0}),
        (
            {"transform": "log", "input": "rows.x"},
            {"transform": "log", "input": "rows.x", "owner": "me", "tags": ["a"]},
        ),
    ],
)
def test_formatting_defaults_and_descriptions_make_no_version(store, define, first, second):
    define(ROWS, {"f": first})
    define(ROWS, {"f": second})
    assert [(row["version"], row["owner"]) for row in store.list("features")] == [(1, second.get("owner", ""))]


@pytest.mark.parametrize(
    "other", ["rows.x * 2.0", "2 * rows.x", "cast(rows.x as float) * 2", "rows.x + 2", "rows.y * 2"]
)
def test_a_formula_that_differs_in_any_way_is_another_version(define, other):
    define(ROWS, {"f": {"transform": "formula", "expr": "rows.x * 2"}})
    assert actions(define(ROWS, {"f": {"transform": "formula", "expr": other}}))["f"] == ("changed", 2)


def test_neither_the_data_nor_its_place_makes_a_version(store, define, tmp_path):
    define(ROWS, chain(), where="x > 0")
    assert actions(define("x,y,word\n2.5,0,a\n", chain(), where="x > 0")) == {}
    moved = shutil.move(tmp_path / "rows.csv", tmp_path / "moved.csv")
    assert actions(store.register(Source("rows", path=moved))) == {"rows": ("updated", 1)}
    assert store.fetch("t").to_arrow()["scaled"].to_pylist() == [5.0]


def test_spelling_out_the_default_split_makes_no_version(define):
    define(ROWS, chain(), label="y", split=None)
    assert actions(define(ROWS, chain(), label="y", split={"method": "random", "test": 0.2})) == {"t": ("updated", 1)}


def test_a_dry_run_reports_and_stores_nothing(store, define):
    define(ROWS, chain())
    before = store.audit()
    result = store.register(Feature("scaled", transform="formula", expr="rows.x * 9"), dry_run=True)
    assert actions(result) == {"scaled": ("changed", 2), "shifted": ("inherited", 2), "t": ("inherited", 2)}
    assert store.audit() == before


@pytest.mark.parametrize(
    ("feature", "words"),
    [
        ({"transform": "log", "input": "rows.wrod"}, "no column 'wrod'. Did you mean 'word'?"),
        ({"transform": "log", "input": "row.x"}, "no source 'row'. Did you mean 'rows'?"),
        ({"transform": "log", "input": "scaeld"}, "no feature 'scaeld'. Did you mean 'scaled'?"),
        ({"transform": "log", "input": "scaled_x"}, "no feature 'scaled_x'"),
        ({"transform": "log", "input": "x"}, "A column is written source.column."),
        ({"transform": "log", "input": "scaled@7"}, "no version 7. Its versions run from 1 to 1."),
        ({"transform": "log", "input": "rows.word"}, "log needs numbers, but rows.word is of type string"),
        ({"transform": "log", "input": "bad"}, "reads itself: bad -> bad"),
    ],
)
def test_one_bad_definition_stops_them_all(store, define, feature, words):
    define(ROWS, chain())
    before = store.audit(), sorted(store.path.rglob("*.parquet"))
    with pytest.raises(FeatureStoreError, match="feature 'bad'") as caught:
        define(ROWS + "7,0,c\n", chain(3, bad=feature))
    assert words in str(caught.value)
    assert (store.audit(), sorted(store.path.rglob("*.parquet"))) == before


def test_a_refused_first_registration_creates_no_store(store, define):
    with pytest.raises(FeatureStoreError):
        define(ROWS, {"bad": {"transform": "log", "input": "rows.word"}})
    assert store.list("features") == []
    assert not store.path.exists()


def test_an_edit_that_breaks_a_dependent_or_closes_a_cycle_is_refused(store, define):
    define(ROWS, chain())
    with pytest.raises(FeatureStoreError, match="feature 'shifted', which depends on this change"):
        store.register(Feature("scaled", transform="formula", expr="rows.word"))
    with pytest.raises(FeatureStoreError, match=r"scaled -> shifted -> scaled"):
        store.register(Feature("scaled", transform="log", input="shifted"))


def test_a_chain_builds_up_to_the_limit_and_is_refused_past_it(define, fetch):
    def steps(count):
        return {
            f"f{n}": {"transform": "formula", "expr": f"{f'f{n - 1}' if n else 'rows.x'} + 1"} for n in range(count)
        }

    assert fetch(ROWS, steps(100), features=["f99"])["f99"] == [102, 106]
    with pytest.raises(FeatureStoreError, match="more than 100 features"):
        define(ROWS, steps(2_000))


def test_an_event_has_the_author_time_message_and_commit(store, tmp_path):
    git = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "start"], check=True)
    commit = subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    store.register(Source("rows", data=pd.DataFrame({"x": [1]})), message="first")
    (event,) = store.audit("rows")
    assert (event["author"], event["message"], event["git_commit"], event["version"]) == ("tester", "first", commit, 1)
    assert abs(pd.Timestamp(event["at"]) - pd.Timestamp.now("UTC")) < pd.Timedelta(minutes=5)


def test_a_frame_is_copied_at_registration(store):
    frame = pd.DataFrame({"x": [1.0, 3.0]})
    definitions = (
        Feature("z", transform="min_max", input="rows.x"),
        TrainingSet("t", source="rows", features=["z", "rows.x"]),
    )
    store.register(Source("rows", data=frame), definitions)
    frame.loc[0, "x"] = 5.0
    assert FeatureStore(store.path).fetch("t").to_arrow()["x"].to_pylist() == [1, 3]
    store.register(Source("rows", data=frame))
    assert store.fetch("t").to_arrow()["z"].to_pylist() == [1, 0]


def test_a_name_that_is_both_a_column_and_a_feature_must_be_told_apart(define, fetch):
    features = {"y": {"transform": "formula", "expr": "rows.y + 10"}}
    with pytest.raises(FeatureStoreError, match="both a feature and a column"):
        define(ROWS, features, features=["rows.x"], label="y")
    assert fetch(ROWS, features, features=["rows.x"], label="rows.y")["y"] == [0, 1]


def test_a_name_that_is_both_a_column_and_one_output_of_a_feature_must_be_told_apart(define, fetch):
    rows, features = {"x": [2], "p_x": [7], "p_y": [8]}, {"p": {"transform": "polynomial", "input": ["rows.x"]}}
    with pytest.raises(FeatureStoreError, match="'p_x' is both a feature and a column"):
        define(rows, features, features=["rows.x"], label="p_x")
    assert fetch(rows, features, features=["rows.x"], label="p_y")["p_y"] == [8]


def test_a_password_in_a_url_is_refused_without_being_shown(store):
    with pytest.raises(FeatureStoreError, match="holds a password") as caught:
        store.register(Source("db", url="postgresql://me:hunter2@localhost/db", query="select 1"))
    assert "hunter2" not in str(caught.value)


def test_a_column_that_gains_a_twin_is_not_taken_for_it(fetch):
    assert fetch({"Rate": [1]}, {"f": {"transform": "formula", "expr": "rows.Rate"}})["f"] == [1]
    assert fetch({"Rate": [1], "rate": [2]}, {"f": {"transform": "formula", "expr": "rows.rate"}})["f"] == [2]


def test_a_new_feature_cannot_take_over_a_column_of_another(store, define):
    define(ROWS, {"is": {"transform": "one_hot", "input": "rows.word"}, "f": {"transform": "log", "input": "is_a"}})
    with pytest.raises(FeatureStoreError, match="feature 'f' reads 'is_a', a column of 'is'"):
        store.register(Feature("is_a", transform="log", input="rows.x"))


def test_an_old_version_never_reads_a_frame_with_a_newer_ones_settings(store):
    frame, t = pd.DataFrame({"x": [1, -999]}), TrainingSet("t", source="rows", features=["rows.x"])
    store.register(Source("rows", data=frame), t)
    store.register(Source("rows", data=frame, nulls=["-999"]))
    assert store.fetch("t").to_arrow()["x"].to_pylist() == [1, None]
    with pytest.raises(FeatureStoreError, match="reads its frame with other settings"):
        store.fetch("t@1")


def test_more_ways_to_spell_a_default_make_no_version(store, define):
    def register(lookup, drop):
        features = {"f": {"transform": "lookup", "input": "other.v", **lookup}}
        sources = {"other": {"key": "word"}}
        define(ROWS, features, tables={"other": "word,v\na,1\n"}, sources=sources, drop=drop)

    register({}, {"outliers": ["x"]})
    register(
        {"by": ["word"], "checks": {"unique": False}}, {"missing": [], "outliers": {"columns": "x", "factor": 1.5}}
    )
    assert [row["version"] for row in store.list("features") + store.list("sets")] == [1, 1]


def test_two_objects_with_one_name_are_refused(store):
    with pytest.raises(FeatureStoreError, match="defined twice"):
        store.register(Source("rows", path="a.csv"), Source("rows", path="b.csv"))
