import json
from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore, Source
from featurestore.errors import DataError, DefinitionError, StoreError
from tests.audit.traces import areas, traces

ANN, NUMBER = "ann.zyxwv@example.org", 7_340_981_265
OTHERS = ["bob@example.org", "cy@example.org", "di@example.org"]


def payments(key=ANN, others=OTHERS, rows=40):
    """The key has every fourth row, from the first. Row `n` has the amount `n`, and is on day `n`."""
    return {
        "customer": [[key, *others][n % 4] for n in range(rows)],
        "shop": ["north" if n % 3 else "south" for n in range(rows)],
        "at": list(pd.date_range("2024-01-01", periods=rows, tz="UTC")),
        "amount": [float(n) for n in range(rows)],
        "y": [n % 5 % 2 for n in range(rows)],
    }


TIMED = {"rows": {"key": "customer", "time": "at"}}
FEATURES = {
    "spent": {"transform": "aggregate", "input": "rows.amount", "agg": "sum"},
    "scaled": {"transform": "standardize", "input": "rows.amount"},
    "usual": {"transform": "group", "input": "rows.amount", "by": "rows.customer"},
    "code": {"transform": "ordinal", "input": "rows.customer"},
    "risk": {"transform": "target_encode", "input": "rows.customer"},
}
SET = {"sources": TIMED, "label": "rows.y", "keep": ["rows.customer"], "split": {"method": "random", "test": 0.3}}
PLAIN = {"sources": {"rows": {"key": "customer"}}}


def table(store, build):
    data = store.fetch(build)
    return data.to_arrow(columns=[column.name for column in data.stored.manifest.columns]).to_pandas()


def without(frame, key):
    return frame[frame["customer"] != key].reset_index(drop=True)


def assert_verifies(store):
    assert store.verify()["problems"] == []


@pytest.mark.parametrize(("key", "others"), [(ANN, OTHERS), (NUMBER, [1, 2, 3])])
def test_no_byte_holds_the_key_and_other_rows_are_as_they_were(store, built, key, others):
    first = built(payments(key, others, 32), FEATURES, **SET)
    second = built(payments(key, others), FEATURES, **SET)
    before = {build: table(store, build) for build in (first, second)}
    assert areas(store.path, key) >= {"snapshots", "columns", "parameters", "cache"}

    done = store.erase("rows", key)

    assert traces(store.path, key) == []
    assert (done.rows, [(each.build, each.rows, each.entries) for each in done.builds]) == (
        10,
        [(first, 8, 3), (second, 10, 3)],
    )
    for build, was in before.items():
        pd.testing.assert_frame_equal(table(store, build), without(was, key))
        assert store.fetch(build).rows == without(was, key)["_split"].value_counts().to_dict()
    assert store.fetch(second).result.row_changes == {"erased": -10}
    checked = store.verify()
    assert checked["problems"] == [] and [each["check"] for each in checked["not_checked"]] == ["fits", "fits"]


def test_other_rows_keep_their_labels_when_the_key_had_the_newest_rows(store, built):
    rows = payments(rows=20) | {"customer": ["bob", "cy", ANN, ANN] * 4 + ["bob", ANN, ANN, ANN]}
    next_days = {"transform": "outcome", "input": "rows.amount", "agg": "count", "within": "2d", "settle": "1d"}
    features = {"spent": FEATURES["spent"], "next_days": next_days}
    settings = SET | {"label": "next_days", "features": ["spent"], "split": {"method": "time", "test": "2024-01-11"}}
    build = built(rows, features, **settings)
    before = table(store, build)
    assert before["_row"].max() == 16  # bob's last row, whose label the key's later rows showed to be settled

    store.erase("rows", ANN)
    pd.testing.assert_frame_equal(table(store, build), without(before, ANN))
    store.erase("rows", "cy")
    pd.testing.assert_frame_equal(table(store, build), without(without(before, ANN), "cy"))
    assert_verifies(store)
    assert store.explain(build, "next_days", row=3)["values"] == {"next_days": 0}


def test_fitted_parameters_stay_but_for_the_keys_own(store, built):
    build = built(payments(), FEATURES, **SET)
    rows = pd.DataFrame(
        {"customer": [OTHERS[0], ANN, "new"], "amount": 5.0, "at": pd.Timestamp("2025-01-01", tz="UTC")}
    )
    before = store.transform(build, rows)
    store.erase("rows", ANN)
    after = store.transform(build, rows)
    pd.testing.assert_frame_equal(after.iloc[[0, 2]], before.iloc[[0, 2]])
    assert after.iloc[1, 1:].tolist() == after.iloc[2, 1:].tolist() != before.iloc[1, 1:].tolist()


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_later_snapshots_leave_the_key_out_and_no_split_moves(store, built, suffix):
    def data(rows):
        return pd.DataFrame(payments(rows=rows)).to_csv(index=False) if suffix == "csv" else payments(rows=rows)

    settings = SET | {"sources": {"rows": TIMED["rows"] | {"checks": {"amount": {"not_null": True}}}}}
    before = table(store, old := built(data(40), FEATURES, **settings))
    store.erase("rows", ANN)
    for rows in (40, 48):
        after = table(store, new := built(data(rows), FEATURES, **settings))
        same = ["_row", "_split", "customer", "spent"]
        pd.testing.assert_frame_equal(after[same][:30], without(before, ANN)[same])
        assert new != old and store.fetch(new).result.row_changes == {"erased": -rows // 4}
        assert traces(store.path, ANN) == []
    assert_verifies(store)
    assert store.profile("source:rows").table["missing"].sum() == 0


def test_a_dry_run_lists_the_same_and_changes_nothing(store, built):
    built(payments(), FEATURES, **SET)
    files, events = traces(store.path, ANN), store.audit()
    would = store.erase("rows", ANN, dry_run=True)
    assert (traces(store.path, ANN), store.audit()) == (files, events)
    assert vars(would) | {"dry_run": False} == vars(store.erase("rows", ANN))


def test_a_build_that_never_had_the_key_is_left_alone(store, built):
    build = built(payments("eve"), FEATURES, **SET)
    before = store.fetch(build).stored.manifest_file
    done = store.erase("rows", ANN)
    assert (done.rows, done.builds, done.snapshots, store.fetch(build).stored.manifest_file) == (0, [], {}, before)
    assert store.fetch(built(payments(), FEATURES, **SET)).result.row_changes == {"erased": -10}
    checked = store.verify()
    assert checked["problems"] == checked["not_checked"] == traces(store.path, ANN) == []


def test_the_log_records_the_act_and_erasing_again_changes_nothing(store, built):
    build = built(payments(), FEATURES, **SET)
    store.erase("rows", ANN, message="Request 2041")
    assert [(e["action"], e["name"], e["message"]) for e in store.audit()[-3:]] == [
        ("erasing", "rows", "Request 2041"),
        ("rewritten", build, "Request 2041"),
        ("erased", "rows", "Request 2041"),
    ]
    assert [event["action"] for event in store.audit("rows")][-2:] == ["erasing", "erased"]
    assert store.audit(build)[-1]["action"] == "rewritten"
    new = store.build("t").build
    again = store.erase("rows", ANN)
    assert (again.rows, again.builds, store.build("t").build) == (0, [], new)


def test_one_key_after_another(store, built):
    build = built(payments(), FEATURES, **SET)
    before = table(store, build)
    for key in (ANN, OTHERS[1]):
        store.erase("rows", key)
        store.build("t")
    assert traces(store.path, ANN) == traces(store.path, OTHERS[1]) == []
    pd.testing.assert_frame_equal(table(store, build), without(without(before, ANN), OTHERS[1]))
    assert store.fetch(build).result.row_changes == store.build("t").row_changes == {"erased": -20}
    assert_verifies(store)


def test_values_that_other_rows_took_from_the_erased_ones_are_computed_again(store, built):
    rows = {"customer": [ANN, "bob", "bob"], "friend": ["bob", ANN, "bob"], "amount": [5, None, 1]}
    rows["at"] = [date(2024, 1, day) for day in (1, 2, 3)]
    features = {
        "friends": {"transform": "aggregate", "input": "rows.amount", "agg": "sum", "by": "rows.friend"},
        "filled": {"transform": "fill", "input": "rows.amount", "method": "forward"},
    }
    build = built(rows, features, sources=TIMED)
    assert table(store, build)[["friends", "filled"]].to_numpy().tolist() == [[0, 5], [0, 5], [5, 1]]
    assert store.erase("rows", ANN).builds[0].recomputed == ["friends", "filled"]
    after = store.fetch(build).to_arrow().to_pydict()
    assert (after["friends"], after["filled"]) == ([0, 0], [None, 1])
    assert_verifies(store)


def test_a_set_on_another_source_loses_the_entitys_rows(store, built):
    people = {"customer": [1, 2, 3], "email": [OTHERS[0], ANN, OTHERS[1]]}
    features = {"mails": {"transform": "count_encode", "input": "people.email"}}
    sources = {"rows": {"key": "customer"}, "people": {"key": "customer"}}
    rows = {"customer": [1, 2, 3, 2, 1]}
    build = built(rows, features, tables={"people": people}, sources=sources, keep=["people.email"])
    done = store.erase("people", 2)
    assert traces(store.path, ANN) == []
    assert table(store, build)[["_row", "mails"]].to_numpy().tolist() == [[0, 2], [2, 1], [4, 2]]
    assert "source 'rows', which has the same key: erase it there too" in done.not_reached
    assert not any("same key" in each for each in store.erase("rows", 2).not_reached)
    assert_verifies(store)


def test_rows_that_only_refer_to_the_entity_stay(store, built):
    shops = {"shop": [1, 2], "owner": [ANN, "bob"]}
    sources = {"rows": {"key": "customer"}, "shops": {"key": "shop"}}
    rows = {"customer": [5, 6], "shop": [1, 2]}
    build = built(rows, None, tables={"shops": shops}, sources=sources, features=["shops.owner"])
    store.erase("shops", 1)
    assert store.fetch(build).to_arrow()["owner"].to_pylist() == [None, "bob"]
    assert traces(store.path, ANN) == []
    assert_verifies(store)


def test_a_row_whose_label_came_from_the_erased_entity_goes(store, built):
    shops = {"shop": [1, 2, 3], "closed": [1, 0, 1]}
    sources = {"rows": {"key": "customer"}, "shops": {"key": "shop"}}
    rows = {"customer": [5, 6, 7], "shop": [1, 2, 3], "x": [4, 5, 6]}
    build = built(rows, None, tables={"shops": shops}, sources=sources, features=["rows.x"], label="shops.closed")
    store.erase("shops", 1)
    assert table(store, build)[["x", "closed"]].to_numpy().tolist() == [[5, 0], [6, 1]]
    assert_verifies(store)


def test_a_build_can_lose_all_its_rows(store, built):
    build = built({"customer": [ANN, ANN], "amount": [1.0, 2.0]}, {"usual": FEATURES["usual"]}, **PLAIN)
    store.erase("rows", ANN)
    assert (len(store.fetch(build).to_arrow()), traces(store.path, ANN)) == (0, [])
    assert store.transform(build, pd.DataFrame({"customer": ["bob"]}))["usual"].tolist() == [1.5]
    assert_verifies(store)


def test_an_erased_build_can_be_explained_compared_and_reported(store, built, tmp_path):
    old = built(payments(), FEATURES, **SET)
    store.erase("rows", ANN)
    new = store.build("t").build
    for build in (old, new):
        explained = json.dumps(store.explain(build, "spent", row=1))
        assert "cy@example.org" in explained and ANN not in explained
    assert store.diff(old, new) and store.drift(old, new)
    store.report(tmp_path / "report.html")
    assert ANN not in (tmp_path / "report.html").read_text()


def test_a_file_shared_with_a_build_that_never_read_the_source(store, built):
    tables = {"people": {"customer": [1, 2], "email": [ANN, "bob"]}}
    settings = {"tables": tables, "sources": {"rows": {"key": "customer"}, "people": {"key": "customer"}}}
    rows = {"customer": [1, 2], "x": [3, 4]}
    address = {"address": {"transform": "formula", "expr": "lower(people.email)"}}
    wide = built(rows, address, features=["rows.x", "address"], **settings)
    narrow = built(rows, None, features=["rows.x"], **settings)
    store.gc(delete=wide)
    assert "columns" in areas(store.path, ANN)
    store.erase("people", 1)
    assert traces(store.path, ANN) == []
    assert store.fetch(narrow).to_arrow()["x"].to_pylist() == [3, 4]
    checked = store.verify()
    assert checked["problems"] == checked["not_checked"] == []


@pytest.mark.parametrize(("key", "others"), [(ANN, OTHERS), (NUMBER, [1, 2, 3])])
def test_a_column_that_is_named_after_the_key_is_renamed(store, built, key, others):
    features = {
        "is": {"transform": "one_hot", "input": "rows.customer"},
        "z": {"transform": "standardize", "input": "is"},
    }
    build = built(payments(key, others), features, **PLAIN)
    before = table(store, build)
    store.erase("rows", key)
    after = table(store, build)
    assert traces(store.path, key) == []
    assert [name for name in after if name not in before] == ["is_erased1", "z_is_erased1"]
    assert after.to_numpy().tolist() == before[before["_row"] % 4 > 0].to_numpy().tolist()
    assert store.pipeline(build).transform_row({"customer": key})["is_erased1"] == 0
    assert_verifies(store)


@pytest.mark.parametrize(
    "feature",
    [
        {"transform": "impute", "input": "rows.customer", "strategy": "mode"},
        {"transform": "impute", "input": "rows.customer", "strategy": "mode", "by": "rows.shop"},
        {"transform": "group", "input": "rows.customer", "agg": "min", "by": "rows.shop"},
        {"transform": "multi_hot", "input": "rows.customer", "separator": ","},
        {"transform": "one_hot", "input": "rows.customer", "max_categories": 2},
        {"transform": "one_hot", "input": "rows.customer", "effect": True},
        {"transform": "rare", "input": "rows.customer", "min_count": 1},
        {"transform": "tfidf", "input": "rows.customer"},
        {"transform": "tfidf", "input": "rows.customer", "components": 2, "ngrams": 2},
        {
            "transform": "sklearn",
            "input": "rows.customer",
            "estimator": "sklearn.preprocessing.OneHotEncoder",
            "params": {"handle_unknown": "ignore"},
        },
    ],
    ids=str,
)
def test_no_fit_keeps_the_key(store, built, feature):
    rows = {"customer": ["azyxwv", "azyxwv", "bob", None, "cy"], "shop": ["a", "a", "a", "a", "b"]}
    built(rows, {"f": feature}, **PLAIN)
    assert areas(store.path, "azyxwv") & {"plans", "parameters"}
    store.erase("rows", "azyxwv")
    assert traces(store.path, "azyxwv") == []
    assert_verifies(store)


REVIEWS = {
    "customer": [17, 18, 19, 17, 20],
    "text": ["Qzkwv likes soup", "big_qq likes tea", "soup and tea", "qq 10", None],
    "mail": ["qzkwv@a.org", "bob@a.org", "cy@a.org", "qzkwv@a.org", "di@a.org"],
    "y": [0, 1, 0, 1, 1],
}


def test_a_vocabulary_loses_the_terms_that_only_the_entity_wrote(store, built):
    build = built(REVIEWS, {"w": {"transform": "tfidf", "input": "rows.text"}}, **PLAIN)
    before = store.fetch(build).to_pandas()
    assert store.erase("rows", 17).builds[0].entries == 3
    after = store.fetch(build)
    terms = ["erased1", "and", "big_qq", "likes", "erased1x2", "erased1x3", "soup", "tea"]  # for 10, qq and qzkwv
    assert after.features == [f"w_{term}" for term in terms]
    assert after.to_pandas().to_numpy().tolist() == before.iloc[[1, 2, 4]].to_numpy().tolist()
    served = store.pipeline(build).transform_row({"text": "qzkwv soup"})
    assert {name: weight for name, weight in served.items() if weight} == {"w_soup": 1}


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"transform": "tfidf", "ngrams": 2}, {"transform": "standardize"}),
        ({"transform": "tfidf", "analyzer": "char", "ngrams": 3}, {"transform": "standardize"}),
        ({"transform": "tfidf", "analyzer": "char_wb", "ngrams": [2, 4]}, {"transform": "pca", "components": 2}),
        ({"transform": "tfidf", "components": 2}, {"transform": "standardize"}),
        ({"transform": "tfidf", "input": ["rows.text", "rows.mail"]}, {"transform": "polynomial"}),
        ({"transform": "one_hot", "input": "rows.mail"}, {"transform": "standardize"}),
        ({"transform": "multi_hot", "input": "rows.mail", "separator": "@"}, {"transform": "pca", "components": 2}),
    ],
    ids=str,
)
def test_no_text_of_the_entitys_alone_is_left_in_a_fit_or_a_name(store, built, first, then):
    build = built(REVIEWS, {"w": {"input": "rows.text"} | first, "z": {"input": "w"} | then}, **PLAIN)
    before = store.fetch(build).to_pandas()
    store.erase("rows", 17)
    assert traces(store.path, "qzk") == traces(store.path, "zkw") == []
    assert store.fetch(build).to_pandas().to_numpy().tolist() == before.iloc[[1, 2, 4]].to_numpy().tolist()
    assert_verifies(store)


def test_a_column_of_another_key_that_begins_alike_keeps_its_name(store, built):
    build = built(
        {"customer": ["ann", "ann.b", "mary_ann"]}, {"is": {"transform": "one_hot", "input": "rows.customer"}}, **PLAIN
    )
    store.erase("rows", "ann")
    assert store.fetch(build).features == ["is_erased1", "is_ann.b", "is_mary_ann"]


def test_a_key_of_several_columns(store, built, cli):
    rows = {"region": ["n", "s", "n"], "number": [7, 7, 8], "note": [ANN, "b", "c"]}
    build = built(rows, None, features=["rows.note"], sources={"rows": {"key": ["region", "number"]}})
    assert store.erase("rows", {"Number": 7, "region": "n"}, dry_run=True).rows == 1
    assert "Give one value for each" in cli("erase", "rows", "--key", "n", code=1).output
    assert "Erased 1 row of rows" in cli("erase", "rows", "--key", "n", "--key", "07").output
    assert store.fetch(build).to_arrow()["note"].to_pylist() == ["b", "c"]
    assert traces(store.path, ANN) == []
    assert json.loads(cli("erase", "rows", "--key", "s", "--key", "7", "--json").stdout)["rows"] == 1
    assert "erased" in cli("audit").output and "erased" in cli("show", build).output


def test_every_version_of_a_source_even_if_its_key_was_renamed_or_retyped(store, built):
    old = built({"id": [NUMBER, 2], "x": [1, 2]}, None, features=["rows.x"], sources={"rows": {"key": "id"}})
    new = built({"customer": [str(NUMBER), "b"], "x": [3, 4]}, None, features=["rows.x"], **PLAIN)
    store.erase("rows", NUMBER)
    assert [store.fetch(build).to_arrow()["x"].to_pylist() for build in (old, new)] == [[2], [4]]
    assert traces(store.path, NUMBER) == []


def test_a_frame_and_the_same_frame_registered_again(store):
    frame = pd.DataFrame({"customer": pd.Categorical([ANN, "bob"]), "x": [1, 2]})
    source = Source("rows", data=frame, key="customer")
    store.register(source, {"training_sets": {"t": {"source": "rows", "split": "none", "features": ["rows.x"]}}})
    assert store.erase("rows", ANN).rows == 1
    for _ in range(2):
        assert table(store, "t")[["_row", "x"]].to_numpy().tolist() == [[1, 2]]
        assert traces(store.path, ANN) == []
        store.register(source)


def test_a_dictionary_that_lists_the_key_without_a_row_of_it(store, built):
    customer = pa.DictionaryArray.from_arrays(pa.array([1, 1], pa.int32()), [ANN, "bob"])
    built({"customer": customer, "x": [1, 2]}, None, features=["rows.x"], **PLAIN)
    store.erase("rows", ANN)
    store.build("t")
    assert traces(store.path, ANN) == []


def test_grids_backtests_and_revisions(store, tmp_path):
    rows = payments() | {"id": [n // 8 * 4 + n % 4 for n in range(40)]}
    pq.write_table(pa.table(rows | {"known": rows["at"]}), tmp_path / "rows.parquet")
    events = {"path": "rows.parquet", "key": "customer", "time": "at", "available": "known", "id": "id"}
    common = {"split": "none", "features": ["spent"]}
    store.register(
        {
            "sources": {"rows": events, "weeks": {"keys_of": "rows", "every": "7d", "start": "2024-01-08"}},
            "features": {"spent": FEATURES["spent"]},
            "training_sets": {
                "own": {"source": "rows", "keep": ["rows.customer"], **common},
                "grid": {"source": "weeks", "keep": ["weeks.customer"], **common},
            },
        }
    )
    choices = [(name, as_of) for name in ("own", "grid") for as_of in (None, "2024-01-25")]
    before = {each: table(store, store.build(each[0], as_of=each[1]).build) for each in choices}
    builds = {each: store.build(each[0], as_of=each[1]).build for each in choices}
    with pytest.raises(DefinitionError, match="Erase the key from 'rows'"):
        store.erase("weeks", ANN)
    store.erase("rows", ANN)
    for (name, as_of), was in before.items():
        pd.testing.assert_frame_equal(table(store, builds[name, as_of]), without(was, ANN))
        later, same = table(store, store.build(name, as_of=as_of).build), ["customer", "spent"]
        same += ["_row"] if name == "own" else []
        pd.testing.assert_frame_equal(later[same], without(was, ANN)[same])
    assert traces(store.path, ANN) == []
    assert_verifies(store)


@pytest.mark.parametrize("method", ["smote", "random_over", "random_under"])
def test_a_resampled_build(store, built, method):
    rows = payments(NUMBER, [1, 2, 3])
    settings = {"features": ["rows.amount"], "label": "rows.y", "keep": ["rows.customer"], **PLAIN}
    build = built(rows, None, resample={"method": method}, **settings)
    before = table(store, build)
    store.erase("rows", NUMBER)
    store.erase("rows", 1)
    assert traces(store.path, NUMBER) == []
    pd.testing.assert_frame_equal(table(store, build), without(without(before, NUMBER), 1))
    assert_verifies(store)


def test_examples_in_notes_and_the_names_of_folders(store, tmp_path):
    for key, code in ((ANN, "12E3"), ("bob", "5")):
        (folder := tmp_path / "data" / f"customer={key}").mkdir(parents=True)
        (folder / "part.csv").write_text(f"x,code\n1,{code}\n")
    source = {"path": "data", "key": "customer"}
    sets = {"t": {"source": "rows", "split": "none", "features": ["rows.x"]}}
    store.register({"sources": {"rows": source}, "training_sets": sets})
    store.build("t")
    assert areas(store.path, "'12E3'") >= {"manifests", "registry.db"}
    assert any("folders that are named after the key" in each for each in store.erase("rows", ANN).not_reached)
    assert traces(store.path, ANN) == traces(store.path, "'12E3'") == []


def test_bad_requests_are_refused_before_anything_changes(store, built):
    built({"customer": [1, 2], "x": [1, 2]}, None, tables={"other": {"a": [1]}}, features=["rows.x"], **PLAIN)
    events = store.audit()
    for source, key, message, error, text in [
        ("other", 1, "", DefinitionError, "has no `key`"),
        ("rows", "one", "", DataError, "rows.customer is of type int, and 'one' is not"),
        ("rows", 1.5, "", DataError, "is of type int"),
        ("rows", None, "", DataError, "Give one value for each"),
        ("rows", (1, 2), "", DataError, "Give one value for each"),
        ("rows", 2, "Customer 2 asked", DataError, "the message holds the key"),
    ]:
        with pytest.raises(error, match=text):
            store.erase(source, key, message=message)
    assert store.audit() == events


def test_a_definition_that_spells_out_the_key_is_named(store, built):
    built(payments(), None, features=["rows.amount"], where=f"rows.customer <> '{ANN}'", **PLAIN)
    assert "the definition of set t@1, whose text may hold the key" in store.erase("rows", ANN).not_reached


def test_a_build_that_races_an_erasure_starts_again(store, define):
    define(payments(), FEATURES, **SET)
    erased = []

    def erase_once(step, *_):
        if step == "Writing columns" and not erased:
            erased.append(store.erase("rows", ANN))

    assert FeatureStore(store.path, progress=erase_once, threads=1).build("t").row_changes == {"erased": -10}
    store.gc()
    assert traces(store.path, ANN) == []


def test_a_draft_from_before_an_erasure_cannot_be_committed(store, define):
    define(payments(), FEATURES, **SET)
    with store.draft() as draft:
        draft.build("t")
        store.erase("rows", ANN)
        with pytest.raises(StoreError, match="erased since this draft began"):
            draft.commit("t")


def test_no_snapshot_is_taken_without_the_record_of_an_erasure(store, built):
    built(payments(), FEATURES, **SET)
    store.erase("rows", ANN)
    store.gc()
    (record,) = (store.path / "erasures").iterdir()
    record.unlink()
    with pytest.raises(StoreError, match=r"erasures/\w+\.json is missing"):
        store.build("t")
    assert [each["subject"] for each in store.verify()["problems"]] == ["erasure 1 of source rows"]
