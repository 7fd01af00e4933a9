"""A kill, a full disk or Ctrl-C, at steps all through each command that writes.

Set FAULT_STEPS to try more steps of each command: 1000 tries them all.
"""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

from featurestore import FeatureStore
from tests.storage.project import LARGE, SMALL, stored, table, write_project

pytestmark = pytest.mark.slow

STEPS = int(os.environ.get("FAULT_STEPS", "8"))
CODES = {"kill": -signal.SIGKILL, "full": 1, "interrupt": 1}


def prepare(command, store, folder):
    """The command line, once the store is ready for it."""
    write_project(folder)
    if command == "register":
        return "register features.yaml"
    store.register("features.yaml")
    store.build("small")
    if command == "build":
        return "build large"
    large = store.build("large").build
    store.publish("large" if command == "publish" else "small")
    return "publish large" if command == "publish" else f"gc --delete {large}"


def check_whole(store):
    """A first `register` that is cut short leaves no store to verify."""
    if store._backend.registry.database.exists():
        assert store.verify()["problems"] == []


def check_recovery(command, store):
    assert command == "register" or store.audit()
    check_whole(store)
    if command == "register":
        assert len(store.list("features")) in (0, 3)
        store.register("features.yaml")
        assert [event["version"] for event in store.audit()] == [1] * 7
    elif command == "publish":
        assert store.online("large", "1h").get({"id": 1, "x": 1, "city": "a"}).features["spent"] == 40
        store.publish("large")
    elif command == "build":
        assert table(store, "large") == LARGE
    store.gc(delete=[row["build"] for row in store.list("builds")[1:] if command == "gc"])
    assert table(store, "small") == SMALL
    assert not list(store.path.parent.rglob("*staging*"))


def spread(count, most):
    """One step from each of `most` equal stretches."""
    edges = sorted({count * part // most for part in range(most + 1)})
    chooser = random.Random(0)
    return [chooser.randrange(start, stop) for start, stop in itertools.pairwise(edges)]


@pytest.mark.parametrize("fault", CODES)
@pytest.mark.parametrize("command", ["register", "build", "publish", "gc"])
def test_a_fault_at_any_step_leaves_a_store_that_verifies_and_works(command, fault, store, together, tmp_path):
    line, saved, home = prepare(command, store, tmp_path), tmp_path / "saved", store.path
    if home.exists():
        home.rename(saved)

    def run(**strike):
        shutil.rmtree(home, ignore_errors=True)
        if saved.exists():
            shutil.copytree(saved, home)
        return together(line, **strike)[0]

    whole = run()
    assert whole.code == 0
    steps, failures = spread(int(whole.steps), STEPS * (2 if fault == "kill" else 1)), 0
    for step in steps:
        outcome, after = run(fault=fault, at=step), FeatureStore(home)
        print(step, outcome)
        assert outcome.code in (0, CODES[fault])
        failures += outcome.code != 0
        if outcome.code == 1:
            assert outcome.err.splitlines()[-1].startswith("Aborted!" if fault == "interrupt" else "Error: ")
            assert "damaged" not in outcome.err
            if after.audit() == FeatureStore(saved).audit():
                assert stored(home) == stored(saved)
                assert home.exists() == saved.exists()
        check_recovery(command, after)
    assert failures > len(steps) // 3


def test_a_machine_that_is_killed_leaves_a_shared_store_that_others_can_use(shared, together, tmp_path):
    write_project(tmp_path)
    other = FeatureStore(tmp_path / "other")
    for line in ("register features.yaml", "build large", "gc --delete {}"):
        for step in itertools.count(3, 6):
            if not (builds := [row["build"] for row in other.list("builds")]) and "gc" in line:
                builds = [other.build("large").build]
            (outcome,) = together(line.format(*builds), fault="kill", at=step)
            check_whole(other)
            if outcome.code != -signal.SIGKILL:
                break
        assert (outcome.code, step > 3) == (0, True), outcome.err
    assert table(other, "large") == LARGE


QUERY = """
import os, signal, threading
from featurestore import FeatureStore
from featurestore.build.job import start_job

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with start_job(FeatureStore(threads=1)._backend) as job:
        cursor = job.resources.cursor
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        cursor.execute("SELECT sum(hash(i)) FROM range(1000000000000) t(i)").fetchall()
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_inside_a_query_is_still_ctrl_c(tmp_path):
    done = subprocess.run([sys.executable, "-c", QUERY], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")
    assert not list(tmp_path.iterdir())
