"""Which build is live, that the audit log always agrees, and that damage is never served."""

import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path

import pytest

from featurestore import FeatureStore
from featurestore.deployment.online.publications import damaged_publications, open_store
from featurestore.errors import DataError, NotFoundError, StoreError
from featurestore.storage.registry.events import AuditLog
from tests.storage.servers import postgres, postgres_server  # noqa: F401

A, AT = {"customer": "a", "amount": 1.0}, datetime(2024, 1, 10, tzinfo=UTC)


def logged(store):
    return [event.name for event in store._backend.registry.events.of_action("published")]


def test_a_name_publishes_the_live_build_with_fresh_history(shop, each_store):
    first = shop()
    assert each_store.publish("t", AT).newer is None
    second = shop(paid=6.0, twice={"transform": "formula", "expr": "spend * 2"})
    again = each_store.publish("t", AT)
    assert (again.build, again.newer) == (first, second)
    answer = each_store.online("t").get(A, AT)
    assert (answer.build, answer.features["spend"]) == (first, 6.0)
    each_store.publish(second, AT)
    assert each_store.publish("t", AT).build == each_store.online("t").get(A, AT).build == second


def test_the_live_build_outlasts_the_loss_of_its_publication(shop, store):
    first = shop()
    store.publish("t", AT)
    shop(window="30d")
    (store.path / "online").rename(store.path / "lost")
    assert store.publish("t", AT).build == first


def test_a_deleted_live_build_is_not_replaced_by_a_guess(shop, store):
    first = shop()
    store.publish("t", AT)
    shop(window="30d")
    store.gc(delete=first, force=True)
    with pytest.raises(NotFoundError, match=f"{first} has been deleted"):
        store.publish("t", AT)


def test_an_older_publication_needs_force(shop, each_store):
    shop()
    each_store.publish("t", AT)
    with pytest.raises(DataError, match=r"later than 2024-01-07T00:00:00Z.*--force"):
        each_store.publish("t", "2024-01-07")
    assert each_store.online("t").get(A, AT).features["spend"] == 5.0
    each_store.publish("t", "2024-01-07", force=True)
    assert each_store.online("t", "7d").get(A, AT).features["spend"] == 10.0


@pytest.mark.parametrize("failure", [KeyboardInterrupt, StoreError])
@pytest.mark.parametrize("step", ["write", "prepare", "record", "finish"])
def test_readers_the_log_and_gc_agree_wherever_a_publisher_stops(shop, each_store, monkeypatch, step, failure):
    old = shop()
    each_store.publish("t", AT)
    running, new = each_store.online("t"), shop(window="30d")
    kind = type(running.store)
    move = kind.move_head

    def stop(*_):
        raise failure

    stops = {
        "write": (kind, "write", lambda self, id, batches, write=kind.write: stop(write(self, id, batches))),
        "prepare": (kind, "move_head", stop),
        "record": (AuditLog, "append", stop),
        "finish": (kind, "move_head", lambda self, old, new: move(self, old, new) if new.pending else stop()),
    }
    with monkeypatch.context() as patch:
        patch.setattr(*stops[step])
        if (step, failure) == ("finish", StoreError):
            each_store.publish(new, AT)
        else:
            with pytest.raises(failure):
                each_store.publish(new, AT)

    live, spend, other = (new, 15.0, old) if step == "finish" else (old, 5.0, new)
    assert logged(each_store)[-1] == live
    for reader in (running, each_store.online("t")):
        assert (reader.get(A, AT).build, reader.get(A, AT).features["spend"]) == (live, spend)
    with pytest.raises(StoreError, match="used by the online values of t"):
        each_store.gc(delete=live)
    each_store.gc(delete=other)
    assert each_store.publish("t", AT).build == running.get(A, AT).build == live
    assert len(list(each_store.path.glob("online/t/*"))) in (0, 2)


def test_a_reader_that_saw_a_pending_publication_learns_that_it_was_recorded(shop, store, monkeypatch):
    old = shop()
    store.publish("t", AT)
    reader, new, seen = store.online("t"), shop(window="30d"), []
    move = type(reader.store).move_head

    def prepare_only(self, before, after):
        if after.pending:
            move(self, before, after)
            seen.append(reader.get(A, AT).build)
        return True

    monkeypatch.setattr(type(reader.store), "move_head", prepare_only)
    monkeypatch.setattr("featurestore.deployment.online.reader._RECHECK_SECONDS", 0.05)
    store.publish(new, AT)
    time.sleep(0.05)
    assert [*seen, reader.get(A, AT).build] == [old, new]


@pytest.mark.slow
@pytest.mark.parametrize(("call", "is_live"), [("write", False), ("append", False), ("finish", True)])
def test_a_publisher_that_is_killed_leaves_the_log_and_the_store_in_step(shop, each_store, call, is_live):
    old = shop()
    each_store.publish("t", AT)
    new = shop(window="30d")
    script = f"""
import os, signal
from featurestore import FeatureStore
from featurestore.storage.files import Staging
from featurestore.storage.registry.events import AuditLog
def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
if {call!r} != "write":
    setattr(AuditLog if {call!r} == "append" else Staging, {call!r}, die)
progress = lambda doing, *_: die() if (doing, {call!r}) == ("Publishing", "write") else None
FeatureStore(progress=progress).publish({new!r}, "2024-01-10")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    live = new if is_live else old
    assert each_store.online("t").get(A, AT).build == logged(each_store)[-1] == live
    assert each_store.publish("t", AT).build == live
    assert len(list(each_store.path.glob("online/t/*"))) in (0, 2)


def test_a_build_that_is_deleted_during_its_publication_does_not_go_live(shop, store):
    old = shop()
    store.publish("t", AT)
    new = shop(window="30d")
    racing = FeatureStore(
        store.path, progress=lambda doing, *_: doing == "Publishing" and store._backend.registry.builds.delete(new)
    )
    with pytest.raises(NotFoundError, match="has been deleted"):
        racing.publish(new, AT)
    assert store.online("t").get(A, AT).build == old


def test_each_folder_that_shares_a_registry_keeps_its_own_live_build(shop, store, tmp_path):
    old, new = shop(), shop(window="30d")
    here = FeatureStore(store.path, registry=f"sqlite:///{store.path}/registry.db")
    shutil.copytree(store.path, tmp_path / "colleague")
    there = FeatureStore(tmp_path / "colleague", registry=f"sqlite:///{store.path}/registry.db")
    here.publish(old, AT)
    there.publish(new, AT)
    with pytest.raises(StoreError, match="used by the online values of t"):
        here.gc(delete=old)
    assert here.publish("t", AT).build == old


def test_no_file_that_a_reader_holds_is_renamed_over_or_must_be_deleted(shop, store, monkeypatch):
    """Windows allows neither."""
    shop()
    store.publish("t", "2024-01-07")
    reader, (held,) = store.online("t", "7d"), store.path.glob("online/t/*.sqlite")

    def guarded(name, path_of):
        def run(*args, real=getattr(Path, name), **options):  # noqa: B008
            if path_of(args) == held:
                raise PermissionError
            return real(*args, **options)

        patch.setattr(Path, name, run)

    with monkeypatch.context() as patch:
        for name, position in {"unlink": 0, "rename": 1, "replace": 1}.items():
            guarded(name, itemgetter(position))
        store.publish("t", AT)
    assert reader.get(A, AT).features["spend"] == 5.0
    store.publish("t", AT)
    assert not held.exists()


def rewrite(store, change):
    """Change each bucket of records, in either kind of store. A change to None removes it."""
    online = open_store(store._backend.settings, "t")
    head = online.head()
    numbers = range(1)  # so few records share one
    changed = dict(zip(numbers, map(change, online.read(head, head.live, numbers)), strict=True))
    if client := getattr(online, "_node", None):
        for number, content in changed.items():
            client.hset("featurestore:{t}", number, content) if content else client.hdel("featurestore:{t}", number)
    else:
        with closing(sqlite3.connect(next(store.path.glob("online/t/*.sqlite")))) as file, file:
            file.executemany(
                "UPDATE buckets SET content = ? WHERE number = ?", [each[::-1] for each in changed.items()]
            )
    online.close()


@pytest.mark.parametrize(
    "change",
    [lambda bucket: bucket.replace(b"5.0", b"6.0"), lambda bucket: bucket.replace(b"'a'", b"'c'"), lambda _: None],
    ids=["a digit", "a key", "a lost record"],
)
def test_damage_is_refused_when_it_is_read_and_found_by_verify(shop, each_store, change):
    shop()
    each_store.publish("t", AT)
    assert list(damaged_publications(each_store._backend)) == []
    rewrite(each_store, change)
    with pytest.raises(StoreError, match=r"damaged\. Publish the set again"):
        each_store.online("t").get(A, AT)
    assert [name for name, _ in damaged_publications(each_store._backend)] == ["t"]
    each_store.publish("t", AT)
    assert each_store.online("t").get(A, AT).features["spend"] == 5.0


def test_a_file_that_is_no_database_is_refused_and_can_be_published_again(shop, store):
    shop()
    store.publish("t", AT)
    next(store.path.glob("online/t/*.sqlite")).write_text("not a database")
    with pytest.raises(StoreError, match="Publish the set again"):
        store.online("t")
    store.publish("t", AT)
    assert store.online("t").get(A, AT).features["spend"] == 5.0


@pytest.mark.slow
def test_another_stores_publication_is_not_replaced_unforced(shop, store, redis_server, tmp_path):
    shop()
    shutil.copytree(store.path, tmp_path / "other")
    FeatureStore(store.path, online=redis_server.url).publish("t", AT)
    other = FeatureStore(tmp_path / "other", online=redis_server.url)
    with pytest.raises(StoreError, match="another store may be serving it"):
        other.publish("t", AT)
    assert other.publish("t", AT, force=True).keys == 3


@pytest.mark.slow
def test_a_url_that_asks_for_decoded_responses_works(shop, store, redis_server, client):
    shop()
    remote = FeatureStore(store.path, online=f"{redis_server.url}?decode_responses=True&socket_timeout=5")
    remote.publish("t", AT)
    assert remote.online("t").get(A, AT).features["spend"] == 5.0
    with client(remote.online("t")) as api:
        assert api.post("/features", json={"row": A, "at": "2024-01-10"}).json()["features"]["spend"] == 5.0


@pytest.mark.slow
def test_any_node_of_a_redis_cluster_will_do(shop, store, redis_cluster, client):
    old, new = shop(), shop(window="30d")
    stores = [FeatureStore(store.path, online=node.url) for node in redis_cluster]
    for publisher, build, spend in zip(stores, (old, new), (5.0, 15.0), strict=True):
        publisher.publish(build, AT)
        for each in stores:
            assert each.online("t").get(A, AT).features["spend"] == spend
            with client(each.online("t")) as api:
                assert api.post("/features", json={"row": A, "at": "2024-01-10"}).json()["features"]["spend"] == spend


@pytest.mark.slow
def test_a_registry_that_goes_away_before_the_commit_leaves_the_old_build_live(shop, store, postgres, monkeypatch):  # noqa: F811
    shop()  # which writes the sources' files
    shared = FeatureStore(store.path.with_name("shared"), registry=postgres)
    payments = {"path": "payments.parquet", "key": "customer", "time": "time"}
    builds = []
    for window in ("7d", "30d"):
        spend = {"transform": "aggregate", "input": "payments.paid", "agg": "sum", "window": window}
        sets = {"t": {"source": "payments", "features": ["spend"]}}
        shared.register({"sources": {"payments": payments}, "features": {"spend": spend}, "training_sets": sets})
        builds.append(shared.build("t").build)
    old, new = builds
    shared.publish(old, AT)
    running, append = shared.online("t"), AuditLog.append

    def append_and_disconnect(self, events):
        append(self, events)
        with self._database.writing() as connection:
            connection.exec_driver_sql("SELECT pg_terminate_backend(pg_backend_pid())")

    with monkeypatch.context() as patch:
        patch.setattr(AuditLog, "append", append_and_disconnect)
        with pytest.raises(StoreError, match="cannot use the registry"):
            shared.publish(new, AT)
    assert running.get(A, AT).build == shared.online("t").get(A, AT).build == logged(shared)[-1] == old
    shared.publish(new, AT)
    assert running.get(A, AT)[:2] == ({"spend": 15.0}, new)
