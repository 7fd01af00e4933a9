"""Slips that are easy to make in a first hour."""

import os
import sys
from pathlib import Path

import pytest

from featurestore import FeatureStoreError
from featurestore.cli import output
from featurestore.errors import DataError, DefinitionError, NotFoundError

ROWS = "x,z,y\n1,5,0\n2,7,1\n3,8,0\n"
STRAY = "x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(10, 22)) + "?,1\n"
SCALED = {"x_z": {"transform": "standardize", "input": "rows.x"}}


@pytest.mark.parametrize("target", ["rows.csv", "link.csv", ".featurestore/a.csv", "parts/b.csv", "day-2.csv"])
def test_no_output_changes_a_source_or_the_store(store, define, cli, target):
    define(ROWS, SCALED)
    Path("parts").mkdir()
    Path("link.csv").symlink_to("rows.csv")
    for name in ("parts/a.csv", "day-1.csv", "new.csv"):
        Path(name).write_text(ROWS)
    store.register({"sources": {"parts": {"path": "parts"}, "days": {"path": "day-*.csv"}}})
    for command in (["fetch", "t"], ["transform", "t", "new.csv"], ["report"], ["embed", "t"]):
        assert "that would change" in cli(*command, "-o", target, code=1).stderr
    assert "the input rows" in cli("transform", "t", "new.csv", "-o", "./new.csv", code=1).stderr
    assert Path("rows.csv").read_text() == Path("new.csv").read_text() == ROWS
    cli("fetch", "t", "-o", "out.csv")


def test_numbers_with_a_stray_word_are_a_label_only_if_typed_as_text(define):
    with pytest.raises(DataError, match=r"'x' holds '\?'.*`nulls`.*x: string"):
        define(STRAY, features=["rows.y"], label="x")
    assert define(STRAY, features=["rows.y"], label="x", sources={"rows": {"types": {"x": "string"}}}).changes


def test_init_refuses_a_label_with_a_stray_word_and_explains_any_other_column(store):
    header, *rows = STRAY.splitlines()
    Path("d.csv").write_text("\n".join([f"{header},z", *(f"{row},{n / 7}" for n, row in enumerate(rows))]))
    with pytest.raises(DataError, match=r"label cannot be read.*`nulls`"):
        store.init("x", data="d.csv", label="x")
    text = store.init("y", data="d.csv", label="y").files[0].read_text()
    assert "'?'" in text
    assert "identifier" not in text


@pytest.mark.parametrize("first", ["adviser,32/60,125,256", "E,E,5,0.28"])
def test_a_first_row_of_data_is_not_taken_for_a_header(define, first):
    rows = f"{first}\nb,c,29,8000\nd,e,26,4000\n"
    with pytest.raises(DataError, match="header_row: 1") as caught:
        define(rows, features=["rows.a"])
    assert str(caught.value).count("source 'rows'") == 1


@pytest.mark.parametrize(("names", "settings"), [("1990,2000", {}), ("1,2", {}), ("125,256", {"header_row": 1})])
def test_years_indices_and_a_declared_header_name_columns(fetch, names, settings):
    assert fetch(f"a,{names}\nb,3,9\n", features=["rows.a"], sources={"rows": settings})["a"] == ["b"]


@pytest.mark.parametrize("command", [["verify"], ["report", "-o", "r.html"], ["fetch", "t"]])
def test_a_missing_store_is_refused_by_its_path(store, cli, command):
    assert str(store.path) in cli(*command, code=1).stderr


def test_register_retires_a_feature_that_blocks_it(store, define):
    define(ROWS, SCALED)
    Path("rows.csv").write_text("z,y\n5,0\n7,1\n")
    source = {"sources": {"rows": {"path": "rows.csv", "key": "z"}}}
    changed = source | {"training_sets": {"t": {"source": "rows", "split": "none", "features": ["rows.z"]}}}
    with pytest.raises(DataError, match="--archive x_z"):
        store.register(changed)
    store.register(changed, archive="x_z", dry_run=True)
    assert not store.list("features", archived=True)
    store.register(changed, archive="x_z")
    assert [each["name"] for each in store.list("features", archived=True)] == ["x_z"]
    assert store.verify()["ok"]


def test_register_does_not_retire_what_is_still_needed(store, define):
    define(ROWS, SCALED)
    with pytest.raises(DefinitionError, match="still needed by set 't'"):
        store.register({"sources": {"other": {"path": "rows.csv", "owner": None}}}, archive=["x_z"])
    assert len(store.list("sources")) == 1


def test_fetched_data_stands_for_its_build(store, define):
    define(ROWS, SCALED)
    data = store.fetch("t")
    assert store.pipeline(data).transform_row({"x": 2}) == {"x_z": 0}
    assert store.audit(data) == store.audit(data.build)
    with pytest.raises(NotFoundError, match="order of the arguments"):
        store.log_model(data.build, object())


def test_init_takes_read_settings_and_writes_them_down(store, cli):
    Path("d.csv").write_bytes("é,y\n1.5,0\n?,1\n4,1\n".encode("cp1252"))
    assert "--set" in cli("init", "--from", "d.csv", code=1).stderr
    assert "'sheet'" in cli("init", "--from", "d.csv", "--set", "shet=1", code=1).stderr
    cli("init", "--from", "d.csv", "--label", "y", "--set", "encoding=cp1252", "--set", "nulls=?")
    store.register("features.yaml")
    assert store.fetch(store.list("sets")[0]["name"]).rows == {"train": 3}


def test_a_lookup_that_finds_the_row_itself_is_refused(define):
    rows, before = "k,at,known,x\n1,2024-01-01,2024-01-02,5\n", {"before": {"transform": "lookup", "input": "rows.x"}}
    with pytest.raises(FeatureStoreError, match="agg: last"):
        define(rows, before, sources={"rows": {"key": "k", "time": "at"}})
    assert define(rows, before, sources={"rows": {"key": "k", "time": "at", "available": "known"}}).changes


@pytest.mark.parametrize("width", [40, 60, 80, 100, 200])
def test_a_table_fits_the_terminal_with_its_numbers_hashes_and_times_whole(monkeypatch, width):
    lines, whole = [], ["2024-01-02 03:04:05", "0123456789abcdef01234567", 123456789]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(output.shutil, "get_terminal_size", lambda: os.terminal_size((width, 24)))
    monkeypatch.setattr(output, "print_line", lambda text: lines.extend(output.click.unstyle(text).split("\n")))
    output.print_table(["time", "hash", "rows", "message"], [[*whole, "word " * 30]])
    assert max(map(len, lines)) <= width
    assert all(str(value) in "\n".join(lines) for value in whole)


def test_diff_spells_out_a_default_split_and_ignores_quoting(store, define):
    define(ROWS, SCALED, label="y", split=None, where="x > 0")
    define(ROWS, SCALED, label="y", split="none", where='"x">0')
    assert store.diff("t@1", "t@2")["settings"] == [{"name": "split.method", "before": "random", "after": "none"}]


@pytest.mark.slow
def test_a_logged_model_gives_probabilities_and_a_wrong_version_lists_the_others(store, define, tmp_path):
    import mlflow
    import pandas as pd
    from sklearn.dummy import DummyClassifier

    define(ROWS, SCALED, label="y")
    data = store.fetch("t")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/runs.db")
    try:
        with mlflow.start_run():
            logged = store.log_model(DummyClassifier().fit(*data.xy()), data, registered_model_name="m")
        model, rows = mlflow.pyfunc.load_model(logged.model_uri), pd.DataFrame({"x": [2]})
        assert model.predict(rows).tolist() == [0]
        assert model.predict(rows, params={"method": "predict_proba"})[0] == pytest.approx([2 / 3, 1 / 3])
        with pytest.raises(NotFoundError, match="versions are: 1"):
            store.audit("models:/m/2")
    finally:
        mlflow.set_tracking_uri(None)
