import os
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from sqlalchemy import update

from featurestore import FeatureStore, Source
from featurestore.errors import DefinitionError
from featurestore.storage.registry import ingests, tables
from featurestore.storage.registry.builds import LinkedRun
from featurestore.storage.retention import Deletion
from tests.storage.project import LARGE, ROWS, contents, stored, table

DAY = 86_400


@pytest.fixture
def make(store, tmp_path):
    """Makes a new build of `large`, on rows in which one value is `x`."""

    def build(x, **options):
        (tmp_path / "rows.csv").write_text(ROWS.replace(",5,", f",{x},"))
        return store.build("large", **options).build

    return build


def remaining(store):
    return [each.build for each in store.list("builds")]


def test_keep_last_spares_what_is_aliased_live_or_linked_even_by_force(store, make, cli, tmp_path):
    small = store.build("small").build
    aliased, live, linked, unused, newest = builds = [make(x) for x in range(5, 10)]
    store.promote(aliased, "prod")
    store.publish(live)
    store._backend.registry.runs.add(LinkedRun(linked, "r1", *[f"sqlite:///{tmp_path}/gone.db"] * 2, "2024"))
    before = contents(store.path)
    assert f"Kept build {aliased}, which is used by alias large@prod" in cli("gc", "--keep-last", 1, "--dry-run").stderr
    assert contents(store.path) == before
    done = store.gc(keep_last=1, force=True)
    assert (done.deleted_builds, list(done.spared)) == ([unused], builds[:3])
    assert remaining(store) == [small, aliased, live, linked, newest]
    assert table(store, "large@prod") == LARGE
    assert store.verify().ok


def test_with_both_rules_a_build_must_be_old_and_not_among_the_last(store, make):
    builds = [make(x) for x in range(5, 9)]
    with store._backend.registry.database.writing() as connection:
        for id, days in zip(builds, (100, 95, 89, 0), strict=True):
            at = (datetime.now(UTC) - timedelta(days)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            connection.execute(update(tables.builds).filter_by(id=id).values(created_at=at))
    assert store.gc(older_than="90d", dry_run=True).deleted_builds == builds[:2]
    assert store.gc(older_than="90d", keep_last=1, dry_run=True).deleted_builds == builds[:2]
    assert store.gc(older_than="90d", keep_last=3).deleted_builds == builds[:1]


def test_backtests_do_not_push_out_the_build_that_the_name_means(store, make):
    today, _, last = make(5), make(5, as_of="2024-01-15"), make(5, as_of="2024-01-16")
    store.gc(keep_last=1)
    assert remaining(store) == [today, last]


def test_a_build_that_is_promoted_while_gc_runs_is_spared(store, make, monkeypatch):
    old, _, delete = make(5), make(6), Deletion.delete
    monkeypatch.setattr(Deletion, "delete", lambda *given: (store.promote(old, "prod"), delete(*given))[1])
    assert store.gc(keep_last=1).deleted_builds == []
    assert table(store, old) == LARGE


@pytest.mark.parametrize("rule", [{"keep_last": -1}, {"keep_last": "7"}, {"older_than": "90"}, {"older_than": ""}])
def test_a_rule_that_makes_no_sense_is_refused(store, rule):
    with pytest.raises(DefinitionError, match=next(iter(rule))):
        store.gc(**rule)


def test_gc_keeps_the_sorted_events_and_the_checksums_that_tomorrow_needs(store, make):
    make(5), make(6)
    sorted_events = contents(store.path / "cache" / "sorted")
    store.gc(keep_last=1)
    assert contents(store.path / "cache" / "sorted") == sorted_events != {}
    assert all(store._backend.files.checksums.known(store.path / path) for path in stored(store.path))
    store.gc(keep_last=0)
    assert not list(store.path.glob("checkouts/*"))


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def plant(store, name, days, size=1):
    (path := store.path / "cache" / name).mkdir(parents=True)
    (path / "file").write_bytes(bytes(size))
    age(path, days)
    return path


def work(store):
    """Any job, an hour or more after the last."""
    age(store.path / "cache", 1)
    with store._backend.files.staging():
        pass


def test_caches_bound_themselves_by_source_and_by_age(store):
    store.build("small")
    days = {"sorted/a-1": 3, "sorted/a-2": 2, "sorted/a-3": 1, "sorted/b-1": 13, "sorted/c-1": 15, "new_rows/x": 15}
    planted = {name: plant(store, name, each) for name, each in days.items()}
    notes = list(store.path.glob("cache/checksums/*"))
    for note in notes:
        age(note, 15)
    FeatureStore(store.path).show(remaining(store)[0])  # which reads two files
    work(store)
    assert [name for name, path in planted.items() if path.exists()] == ["sorted/a-2", "sorted/a-3", "sorted/b-1"]
    assert 2 <= sum(note.exists() for note in notes) < len(notes)


def test_past_the_limit_the_least_recently_used_go_but_never_an_only_file(store, originals):
    build = store.build("small").build
    planted = [plant(store, f"sorted/{name}-1", days, 10**6) for name, days in (("a", 3), ("b", 2), ("c", 0))]
    for note in store.path.glob("cache/checksums/*"):
        age(note, 1)
    files, before = store._backend.files, originals()
    files.cache_limit = 25 * 10**5
    work(store)
    assert [path.exists() for path in planted] == [False, True, True]
    files.cache_limit = 1
    if files.bucket:
        (only := store.path / "plans" / f"{'0' * 64}.json").write_text("{}")
        age(only, 5)
    work(store)
    assert [path.exists() for path in planted] == [False, False, True]
    assert list(stored(store.path)) == ([f"plans/{only.name}"] if files.bucket else list(before))
    assert table(store, build)["doubled"] == [2, 4, 10]


def test_the_notes_on_files_stay_in_proportion_to_the_files(store, monkeypatch):
    monkeypatch.setattr(ingests, "_SPARE", 0)
    memo = store._backend.registry.ingests
    for number in range(12):
        memo.save({f"note {number}": {"learned": True, "file": "kept"}})
    assert [key for key in memo.stale({"kept"}) if key.startswith("note")] == ["note 0", "note 1"]


@pytest.mark.slow
def test_a_nul_in_a_category_or_a_description_does_not_break_postgresql(postgres, tmp_path):
    store = FeatureStore(tmp_path / "other", registry=postgres)
    (tmp_path / "nul.csv").write_text("v,n\na\0b,1\nc,x\0\n")
    store.register(
        Source("frame", data=pa.table({"v": pa.array(["a\0b", "c"]).dictionary_encode()})),
        {"sources": {"file": {"path": "nul.csv"}}},
        {"features": {"hot": {"transform": "one_hot", "input": "file.v"}}},
        {"training_sets": {"t": {"source": "file", "split": "none", "features": ["hot"], "description": "a\0"}}},
    )
    store.promote(store.build("t").build, "prod")
    store.gc(keep_last=0)
    assert store.fetch("t@prod").to_arrow().num_rows == 2
