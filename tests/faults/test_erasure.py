"""`erase` when it is killed, and on a store that several machines share."""

import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import psycopg
import pytest
import redis

from featurestore import FeatureStore
from tests.audit.traces import areas, holds, traces
from tests.faults.test_interruptions import STEPS, spread
from tests.storage.test_released_store import RELEASED

pytestmark = pytest.mark.slow

KEY = "ann.zyxwv"
PAYMENTS = f"customer,at,amount\n{KEY},2024-01-05,10\nbob,2024-01-06,7\n{KEY},2024-01-15,30\nbob,2024-01-16,1\n"
DEFINITIONS = """
sources:
  payments: {path: payments.csv, key: customer, time: at}
features:
  seen: {transform: count_encode, input: payments.customer}
  spent: {transform: aggregate, input: payments.amount, agg: sum}
training_sets:
  fraud: {source: payments, split: none, keep: [payments.customer], features: [seen, spent]}
"""
BOB = {"_split": ["train"] * 2, "customer": ["bob"] * 2, "seen": [2, 2], "spent": [0, 7]}


def prepare(store, folder):
    """Two builds, of which the second is published."""
    (folder / "features.yaml").write_text(DEFINITIONS)
    builds = []
    for rows in (PAYMENTS, PAYMENTS + f"{KEY},2024-01-17,5\n"):
        (folder / "payments.csv").write_text(rows)
        store.register("features.yaml")
        builds.append(store.build("fraud").build)
    store.publish("fraud")
    return builds


def check_erased(store, builds):
    assert [store.fetch(build).to_arrow().to_pydict() for build in builds] == [BOB] * len(builds)
    online = store.online("fraud", max_staleness="1h")
    assert [online.get({"customer": who}).features for who in (KEY, "bob")] == [
        {"seen": 0, "spent": 0},
        {"seen": 2, "spent": 8},
    ]
    assert store.verify()["problems"] == []
    assert traces(store.path, KEY) == []


def prepare_live(store, folder):
    """As `prepare`, but two of the rows are pushed. One has moved into the store, and the other is in the feed."""
    (folder / "features.yaml").write_text(
        DEFINITIONS.replace("time: at", "time: at, id: [customer, amount], refresh: live")
    )
    (folder / "payments.csv").write_text(PAYMENTS)
    store.register("features.yaml")
    build = store.build("fraud").build
    store.push("payments", {"customer": KEY, "at": "2024-01-17", "amount": 5})
    store.publish("fraud")
    store.push("payments", {"customer": KEY, "at": "2024-01-18", "amount": 6})
    return [build]


@pytest.mark.parametrize("preparation", [prepare, prepare_live])
def test_an_erase_that_is_killed_at_any_step_can_be_run_again(preparation, store, together, tmp_path):
    builds, saved, home = preparation(store, tmp_path), tmp_path / "saved", store.path
    assert areas(home, KEY) >= {"snapshots", "columns", "parameters", "cache", "online", "registry.db"}
    shutil.copytree(home, saved)

    def run(**strike):
        shutil.rmtree(home, ignore_errors=True)
        shutil.copytree(saved, home)
        return together(f"erase payments --key {KEY}", **strike)[0]

    killed = 0
    for step in (steps := spread(int(run().steps), 2 * STEPS)):
        killed += run(fault="kill", at=step).code == -signal.SIGKILL
        after = FeatureStore(home)
        assert all("has not finished" in each["message"] for each in after.verify()["problems"]), step
        after.erase("payments", KEY)
        check_erased(after, builds)
    assert killed > len(steps) // 2


def test_every_machine_and_every_server_loses_the_key(shared, postgres, bucket, redis_server, tmp_path):
    one, other = FeatureStore(tmp_path / "one", online=redis_server.url), FeatureStore(tmp_path / "other")
    builds = prepare(one, tmp_path)
    other.publish(builds[1])  # to an embedded store of its own
    assert other.verify()["ok"] and areas(other.path, KEY) >= {"snapshots", "columns", "parameters", "online"}

    def servers_that_hold_it():
        found = {"s3"} if any(holds(each.get()["Body"].read(), KEY) for each in bucket.objects.all()) else set()
        with redis.Redis.from_url(redis_server.url) as client:
            client.config_set("rdbcompression", "no")
            found |= {"redis"} if any(holds(name + client.dump(name), KEY) for name in client.scan_iter()) else set()
        with psycopg.connect(postgres, autocommit=True) as connection:
            connection.execute("CHECKPOINT")
            pages = "SELECT pg_read_binary_file(pg_relation_filepath(oid)) FROM pg_class WHERE oid >= 16384"
            found |= {"postgres"} if any(holds(each or b"", KEY) for (each,) in connection.execute(pages)) else set()
        return found

    assert servers_that_hold_it() == {"s3", "redis", "postgres"}
    one.erase("payments", KEY)
    assert servers_that_hold_it() == set()
    check_erased(one, builds)

    other.list("builds")
    assert traces(other.path, KEY) == []
    check_erased(other, builds)
    other.build("fraud")
    assert servers_that_hold_it() == set()


def test_a_store_that_the_first_release_wrote(store, tmp_path):
    command = ["git", "archive", RELEASED, "featurestore", "migrations"]
    if (archive := subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)).returncode:
        pytest.skip("needs a clone with its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path / "release", filter="data")
    (tmp_path / "features.yaml").write_text(DEFINITIONS)
    (tmp_path / "payments.csv").write_text(PAYMENTS)
    make = "s = featurestore.FeatureStore(); s.register('features.yaml'); s.build('fraud'); s.publish('fraud')"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "release")}
    subprocess.run([sys.executable, "-c", f"import featurestore; {make}"], env=environment, check=True)
    assert "online" in areas(store.path, KEY)
    store.erase("payments", KEY)
    check_erased(store, [row["build"] for row in store.list("builds")])
