import json
import struct
from dataclasses import replace

import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.build import writer
from featurestore.errors import StoreError
from featurestore.storage import manifest
from featurestore.storage.files import stamp
from featurestore.transforms.catalogue import find_transform

ROWS = {"X": [float(n) for n in range(20)], "c": ["a", "b"] * 10, "y": [0, 1, 1, 0] * 5}
FEATURES = {
    "z": {"transform": "standardize", "input": "rows.X", "description": "Scaled"},
    "risk": {"transform": "target_encode", "input": "rows.c"},
    "sum": {"transform": "formula", "expr": "z + rows.X"},
}


@pytest.fixture
def build(built):
    return built(ROWS, FEATURES, label="y", split={"method": "random"})


def problems(store, key="problems"):
    return "\n".join(f"{each['subject']}: {each['message']}" for each in FeatureStore(store.path).verify()[key])


def damage(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_whole_store_verifies_without_its_data_files(build, cli, tmp_path):
    (tmp_path / "rows.parquet").unlink()
    found = json.loads(cli("verify", "--json").stdout)
    assert (found["ok"], found["problems"], found["not_checked"]) == (True, [], [])
    assert (found["builds"][0]["build"], found["versions"], found["events"]) == (build, 5, 6)
    assert "Nothing differs" in cli("verify", build).stdout


def test_a_missing_store_does_not_verify_and_is_not_created(store):
    with pytest.raises(StoreError, match="there is no store"):
        store.verify()
    assert not store.path.exists()


def test_columns_that_differ_only_by_case_keep_their_hashes(store, built):
    built(
        {"Ab": [1], "aB": [2], "Other": [3]}, {"f": {"transform": "formula", "expr": "rows.Ab + rows.aB + rows.OTHER"}}
    )
    assert problems(store) == ""


@pytest.mark.parametrize("area", ["snapshots", "columns", "parameters", "plans", "manifests"])
def test_damage_is_found_even_where_the_checksum_cache_hides_it(store, build, cli, area):
    damage(path := next((store.path / area).iterdir()))
    (store.path / "cache/checksums" / stamp(path.stat())).write_text(path.stem)
    assert f"build {build}: the file {area}/{path.name} is damaged" in cli("verify", code=1).stdout
    path.unlink()
    assert f"{path.name} is missing" in problems(store)


def test_fetch_never_gives_data_from_a_damaged_file(store, build, tmp_path):
    for path in [*(store.path / "columns").iterdir(), *(store.path / "manifests").iterdir()]:
        whole = path.read_bytes()
        damage(path)
        for read in (lambda d: d.to_arrow(), lambda d: list(d.batches()), lambda d: d.write("out.csv")):
            with pytest.raises(StoreError, match="is damaged"):
                read(store.fetch(build))
        assert not (tmp_path / "out.csv").exists()
        path.write_bytes(whole)


def test_values_that_the_plan_does_not_give_are_named(store, built, cli, monkeypatch):
    honest = writer.write_parquet

    def faulty(batches, staging):
        return honest([pa.table({"f": [2.0, 5.0]}) if b.column_names == ["f"] else b for b in batches], staging)

    with monkeypatch.context() as patch:
        patch.setattr(writer, "write_parquet", faulty)
        build = built({"x": [1.0, 2.0]}, {"f": {"transform": "formula", "expr": "rows.x * 2"}})
    assert "'f' differs in 1 row from what its plan gives: row 1 holds 5.0 and should hold 4.0" in problems(store)
    assert "do not give the stored value" in cli("explain", build, "f", "--row", 1, code=1).stderr


@pytest.mark.parametrize(("error", "ok"), [(1e-9, True), (1e-3, False)])
def test_a_new_fit_must_agree_within_a_tolerance(store, build, monkeypatch, error, ok):
    honest = (scaler := find_transform("standardize")).fit
    monkeypatch.setattr(scaler, "fit", lambda *args: (fit := honest(*args)) | {"mean": fit["mean"] * (1 + error)})
    assert ("feature z@1 gets other parameters from a new fit: mean from" not in problems(store)) == ok


def test_changed_code_is_not_checked_and_is_not_damage(store, build, monkeypatch, cli):
    monkeypatch.setattr(find_transform("standardize"), "revision", 99)
    found = store.verify()
    assert (found["ok"], [each["check"] for each in found["not_checked"]]) == (True, ["definition", "fits"])
    assert "the code of standardize has changed" in cli("verify").stdout


def test_a_changed_function_is_not_checked_and_is_not_damage(store, built, doubling):
    feature, module = doubling
    built({"x": [1.0, 2.0]}, {"d": feature})
    assert problems(store) == problems(store, "not_checked") == ""
    module.write_text("def double(x):\n    return x\n")
    found = store.verify()
    assert (found["ok"], [each["check"] for each in found["not_checked"]]) == (True, ["definition", "values", "fits"])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE fs_events SET author = 'other' WHERE sequence = 2", "event 2 (created feature"),
        ("DELETE FROM fs_events WHERE sequence IN (2, 3)", "events 2 to 3 are missing"),
        ("DELETE FROM fs_events WHERE sequence = 6", "no event records that it was built"),
        ("DELETE FROM fs_events WHERE sequence >= 5", "set t@1: no event records this version"),
        ("DELETE FROM fs_builds", "it is gone with no event"),
        ("UPDATE fs_builds SET rows = '{\"train\": 1}'", "the registry and its manifest disagree"),
        ("UPDATE fs_heads SET archived = 1 WHERE name = 't'", "set t: it is archived, unlike in its last event"),
        ("UPDATE fs_heads SET about = '{}' WHERE name = 'z'", "feature z: it has another `description`"),
        ("UPDATE fs_versions SET number = 7 WHERE name = 'z'", "feature z@7: no event records this version"),
        ("UPDATE fs_versions SET body = replace(body, 'z + ', 'z - ')", "feature sum@1: its stored settings"),
        (
            "UPDATE fs_versions SET body = json_set(body, '$.settings.key', 'c') WHERE name = 'rows'",
            "source rows@1: its",
        ),
        (
            "UPDATE fs_versions SET body = json_set(body, '$.settings.keep', 'y') WHERE name = 't'",
            "set t@1: its stored",
        ),
        ("UPDATE fs_versions SET body = '{}' WHERE name = 'z'", "feature z@1: its stored definition cannot be read"),
    ],
)
def test_an_edited_registry_is_found(store, build, sql, statement, message):
    sql(statement)
    assert message in problems(store)


def test_an_edited_event_is_found_even_with_its_own_hash_made_again(store, build, sql):
    first, second = store._backend.registry.events.all()[:2]
    chain = replace(second, author="other").chained_to(first.chain)
    sql("UPDATE fs_events SET author = 'other', chain = ? WHERE sequence = 2", chain)
    assert "event 3 " in problems(store)


def test_a_manifest_must_be_the_one_that_the_log_records(store, build, built, sql):
    other = built(ROWS, FEATURES, label="y")
    sql("UPDATE fs_builds SET manifest = (SELECT manifest FROM fs_builds WHERE id = ?) WHERE id = ?", build, other)
    assert f"build {other}: its manifest or its set is not the one that event" in problems(store)


def test_fetch_finds_a_flipped_value_that_left_the_files_times_alone(store, built):
    build = built({"x": [1.25, 2.25]}, features=["rows.x"])
    value = struct.pack("<d", 2.25)
    (path,) = (path for path in (store.path / "columns").iterdir() if value in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(value, struct.pack("<d", 9.25)))
    (store.path / "cache/checksums" / stamp(path.stat())).write_text(path.stem)
    with pytest.raises(StoreError, match="is damaged"):
        store.fetch(build).to_arrow()


def test_a_deleted_build_is_shown_by_audit_and_is_no_gap(store, build, cli):
    cli("gc", "--delete", build)
    assert cli("audit").stdout.splitlines()[-1].split()[3:6] == ["deleted", "build", "t@1"]
    assert problems(store) == ""


def test_a_build_of_an_earlier_revision_is_checked_against_its_stored_plan(store, build, monkeypatch):
    monkeypatch.setattr(manifest, "REVISION", manifest.REVISION + 1)
    found = store.verify(build)
    assert found.ok
    assert [(each.check, "stored plan" in each.message) for each in found.not_checked] == [("fits", True)]


def test_a_changed_value_in_the_online_file_is_a_finding(store, built):
    spend = {"spend": {"transform": "aggregate", "input": "rows.note", "agg": "last"}}
    built("k,at,note\n7,2026-01-01 10:00,owes-123\n", spend, sources={"rows": {"key": "k", "time": "at"}})
    store.publish("t", at="2026-01-02")
    assert store.verify().ok
    (file,) = (path for path in (store.path / "online").rglob("*") if path.is_file() and b"owes" in path.read_bytes())
    file.write_bytes(file.read_bytes().replace(b"owes-123", b"owes-124"))
    assert [each.check for each in FeatureStore(store.path).verify().problems] == ["online"]


@pytest.mark.parametrize("cell", ["{broken", "[]"])
@pytest.mark.parametrize(("table", "column"), [("events", "details"), ("versions", "body"), ("builds", "manifest")])
def test_a_damaged_json_cell_is_a_finding(store, build, sql, table, column, cell):
    sql(f"UPDATE fs_{table} SET {column} = ?", cell)
    assert "damaged" in problems(store)
