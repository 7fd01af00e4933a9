"""The store leaves the user's process as it found it, and the user's credentials go only where they said."""

import base64
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import mlflow
import psutil
import pytest

from featurestore import FeatureStore
from featurestore.audit.tracking import locations
from featurestore.audit.tracking.client import Client, worker
from featurestore.audit.tracking.locations import Location

RUN = "a" * 32


def test_a_logged_build_changes_nothing_in_the_process_and_leaves_no_child(store, defined, monkeypatch):
    defined()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    script = (
        "import gc, os, sys, psutil; from featurestore import FeatureStore;"
        "import numpy, pandas; before = dict(os.environ);"
        "gc.disable = gc.freeze = os.putenv = None;"
        "run = FeatureStore().build('t').mlflow_run;"
        "print(len(run), 'mlflow' in sys.modules, before == os.environ, psutil.Process().children()[0].pid)"
    )
    *facts, child = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert facts == ["32", "False", "True"]
    assert not psutil.pid_exists(int(child))


def test_telemetry_is_off_for_our_calls_whatever_the_user_has_set(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "false")
    assert Client(store._backend).environment["MLFLOW_DISABLE_TELEMETRY"] == "true"


def test_a_worker_that_has_died_is_replaced(store, defined, warnings):
    defined()
    store.build("t")
    worker()._process.kill()
    worker()._process.wait()
    defined("x,colour,y\n5,red,0\n7,red,1\n")
    assert (len(store.build("t").mlflow_run), warnings()) == (32, [])


@pytest.fixture
def server():
    """A loopback server that refuses every request. Its `logins` are the Authorization headers that it got."""

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.logins.append(self.headers["Authorization"])
            self.send_error(403)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Refusing) as listening:
        listening.logins = []
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.parametrize("kept_in", ["variables", ".mlflow/credentials", ".netrc"])
def test_a_login_goes_only_to_the_server_that_the_user_set(store, defined, server, monkeypatch, tmp_path, kept_in):
    defined()
    build = FeatureStore(store.path, tracking="off").build("t").build
    (tmp_path / ".mlflow").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    if kept_in == "variables":
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ann")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "dummy")
    elif kept_in == ".netrc":
        (tmp_path / kept_in).write_text("default login ann password dummy\n")
    else:
        (tmp_path / kept_in).write_text("[mlflow]\nmlflow_tracking_username = ann\nmlflow_tracking_password = dummy\n")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
    store.link(build, RUN)
    assert set(server.logins) == {f"Basic {base64.b64encode(b'ann:dummy').decode()}"}
    server.logins.clear()
    monkeypatch.delenv("MLFLOW_TRACKING_URI")  # now only the registry's link names the server
    store.lineage(build, downstream=True)
    assert set(server.logins) == {None}


def test_a_fetch_in_a_worker_thread_links_the_main_threads_run(store, defined):
    defined()
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run() as run, ThreadPoolExecutor(1) as pool:
        build = pool.submit(store.fetch, "t").result().build
    assert mlflow.get_run(run.info.run_id).data.tags["featurestore.build"] == build


def test_a_link_keeps_its_workspace(store, defined, tmp_path, empty_database, monkeypatch, warnings):
    defined()
    monkeypatch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(empty_database, tmp_path / 'teams.db')}")
    for name in ("red", "blue"):
        mlflow.create_workspace(name)
    monkeypatch.setenv("MLFLOW_WORKSPACE", "red")
    logged = store.build("t")
    assert mlflow.get_run(logged.mlflow_run).info.artifact_uri.startswith(f"{tmp_path.as_uri()}/mlartifacts/")
    with mlflow.start_run(experiment_id=mlflow.create_experiment("mine")) as run:
        FeatureStore(store.path, tracking="off").fetch("t")
    monkeypatch.setenv("MLFLOW_WORKSPACE", "blue")
    assert store.sync().links == [run.info.run_id]
    monkeypatch.setenv("MLFLOW_WORKSPACE", "red")
    assert (mlflow.get_run(run.info.run_id).data.tags["featurestore.build"], warnings()) == (logged.build, [])


@pytest.mark.parametrize("runs", ["databricks", "databricks://team", "http://127.0.0.1:1", "sqlite:///a.db"])
def test_models_are_sought_in_mlflows_own_default_registry(runs):
    from mlflow.tracking._model_registry.utils import _get_default_registry_uri_for_tracking_uri as default

    assert locations.of_models(Location(runs)).uri == default(runs)
