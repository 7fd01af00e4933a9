"""A program that does not use MLflow does not wait for it, and loses nothing by that."""

import json
import pickle
import shutil
import subprocess
import sys
import time
from dataclasses import asdict

import psutil
import pytest

from featurestore import FeatureStore
from featurestore.audit.tracking import backlog
from featurestore.audit.tracking.backlog import Backlog
from featurestore.audit.tracking.client import Client
from featurestore.errors import StoreError
from tests.audit.traces import traces

BUILD = (
    "import psutil; from featurestore import FeatureStore; build = FeatureStore().build('t').build;"
    "print(build, psutil.Process().children()[0].pid)"
)


@pytest.fixture
def started(monkeypatch):
    """The store acts as in a program without MLflow. The background programs are listed, and never run."""
    programs = []
    monkeypatch.setattr(backlog, "_is_watched", lambda _: False)
    monkeypatch.setattr(Backlog, "log_in_background", lambda self: programs.append(self))
    return programs


def build_elsewhere():
    """The build's id, and the program that goes on logging it."""
    done = subprocess.run([sys.executable, "-c", BUILD], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    build, program = done.stdout.split()
    return build, psutil.Process(int(program))


def wait_until_ended(program):
    deadline = time.monotonic() + 120
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if program.status() == psutil.STATUS_ZOMBIE:  # a container may have nobody to reap it
                raise psutil.NoSuchProcess(program.pid)
            time.sleep(0.05)


def test_a_build_is_logged_after_its_program_has_ended(store, defined, logged_runs):
    defined()
    build, program = build_elsewhere()
    assert len(Backlog(store._backend).entries()) == 1
    wait_until_ended(program)
    (run,) = logged_runs()
    assert (run.info.status, run.data.tags["featurestore.build"]) == ("FINISHED", build)
    assert Backlog(store._backend).entries() == []


def test_a_store_that_is_deleted_straight_after_a_build_stays_deleted(store, defined):
    defined()
    _, program = build_elsewhere()
    shutil.rmtree(store.path)
    wait_until_ended(program)
    assert not store.path.exists()


def test_nothing_is_written_under_a_program_that_is_still_running(store, defined, monkeypatch):
    monkeypatch.setattr(backlog, "_is_watched", lambda _: False)
    defined()
    others = set(psutil.Process().children())
    store.build("t")
    (program,) = set(psutil.Process().children()) - others
    time.sleep(2)
    assert program.children() == []  # it has not begun to load MLflow
    shutil.rmtree(store.path)
    wait_until_ended(program)
    assert not store.path.exists()


@pytest.mark.parametrize(
    "ask",
    [
        lambda store, result: result.mlflow_run,
        lambda store, result: asdict(result)["mlflow_run"],
        lambda store, result: pickle.loads(pickle.dumps(result)).mlflow_run,
        lambda store, result: store.build("t").mlflow_run,
        lambda store, result: store.fetch(result.build).result.mlflow_run,
        lambda store, result: store.show(result.build).mlflow_run,
        lambda store, result: store.list("builds")[0].mlflow_run,
        lambda store, result: store.lineage(result.build, downstream=True).nodes[-1]["name"],
        lambda store, result: store.tracking_uri and store._backend.find_build("t").mlflow_run,
        lambda store, result: store.sync() and store._backend.find_build("t").mlflow_run,
    ],
)
def test_whatever_shows_a_run_waits_for_it(store, defined, logged_runs, started, ask):
    defined()
    result = store.build("t")
    assert result.build in repr(result) and store._backend.find_build("t").mlflow_run is None
    assert ask(store, result) == logged_runs()[0].info.run_id


def test_json_has_the_run(store, defined, logged_runs, started, cli):
    defined()
    assert json.loads(cli("build", "t", "--json").stdout)["mlflow_run"] == logged_runs()[0].info.run_id
    defined("x,colour,y\n5,red,0\n7,red,1\n")
    assert json.loads(cli("fetch", "t", "--json").stdout)["mlflow_run"] == logged_runs()[0].info.run_id


def test_one_program_logs_all_that_is_added_before_it_ends(store, defined, client, logged_runs, started):
    defined()
    store.build("t")
    store.rank("t", "correlation")
    (program,) = started
    program.log(is_unattended=True)
    (run,) = logged_runs()
    assert [each.path for each in client.list_artifacts(run.info.run_id, "analyses")] == ["analyses/rank_correlation"]


def test_a_failure_in_the_background_is_reported_by_the_next_build(store, defined, started, warnings, monkeypatch):
    defined()
    store.build("t")
    with monkeypatch.context() as patch:
        patch.setattr(Client, "upload", lambda client, *_: client.call("get_run", "absent"))
        with pytest.raises(StoreError):
            started[0].log(is_unattended=True)
        defined("x,colour,y\n5,red,0\n7,red,1\n")
        store.build("t")
    assert ["featurestore sync" in warning for warning in warnings()] == [True]
    FeatureStore(store.path, tracking="off").sync()
    assert [len(each.mlflow_run) for each in store.list("builds")] == [32, 32]


def test_the_next_build_takes_over_from_a_program_that_was_killed(store, defined, logged_runs, started, monkeypatch):
    defined()
    store.build("t")
    monkeypatch.setattr(backlog, "_OVERDUE_SECONDS", 0.001)
    defined("x,colour,y\n5,red,0\n7,red,1\n")
    store.build("t")
    assert len(logged_runs()) == 2


@pytest.mark.parametrize("tracking", ["on", "off"])
def test_erase_reaches_an_analysis_that_is_not_yet_logged(store, built, started, tracking):
    rows = "customer,y\nann.zyxwv,0\nann.zyxwv,1\nbob,0\ncy,1\n"
    built(rows, {"is": {"transform": "one_hot", "input": "rows.customer"}}, sources={"rows": {"key": "customer"}})
    store.profile("t")
    assert any(name.startswith("unlogged") for name in traces(store.path, "zyxwv"))
    FeatureStore(store.path, tracking=tracking).erase("rows", "ann.zyxwv")
    store.sync()
    assert traces(store.path, "zyxwv") == []
