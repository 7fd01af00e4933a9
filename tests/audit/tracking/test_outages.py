import subprocess
import sys
import time
import urllib.request

import mlflow
import psutil
import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.audit.tracking import client
from featurestore.audit.tracking.backlog import log_analysis
from featurestore.audit.tracking.links import models_of
from featurestore.audit.tracking.locations import Location

RUN = "a" * 32


@pytest.mark.parametrize("accepts", [False, True], ids=["down", "silent"])
def test_a_server_that_fails_costs_one_warning_and_loses_nothing(store, defined, port, accepts, warnings, monkeypatch):
    monkeypatch.setattr(client, "ANSWER_SECONDS", 1)
    if accepts:
        port.listen()
    defined()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{port.getsockname()[1]}")
    data = store.fetch("t")
    log_analysis(store._backend, data.build, "rank", pa.table({"a": [1]}), None, {})
    (warning,) = warnings()
    assert "featurestore sync" in warning
    assert "hunter2" not in warning
    assert (data.result.mlflow_run, data.to_arrow().num_rows) == (None, 4)
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert list(store.sync().builds) == [data.build]


def test_a_link_during_an_outage_is_recorded_without_credentials(store, defined, port, warnings, monkeypatch, cli):
    defined()
    build = FeatureStore(store.path, tracking="off").build("t").build
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:hunter2@127.0.0.1:{port.getsockname()[1]}")
    assert not store.link(build, RUN).logged
    assert len(warnings()) == 1
    assert store.show(f"runs:/{RUN}")["build"] == build
    assert models_of(store._backend, [build]) == {build: []}
    assert "models are left out" in warnings()[1]
    said = cli("sync", code=1).output + cli("audit", "models:/m/1", code=1).output + "".join(warnings())
    assert "hunter2" not in said
    assert b"hunter2" not in (store.path / "registry.db").read_bytes()


@pytest.mark.parametrize("uri", ["nonsense://ann:hunter2@place", "postgresql+absent://ann:hunter2@/db", None])
def test_a_bad_uri_or_a_damaged_database_does_not_stop_a_build(store, defined, warnings, monkeypatch, uri):
    defined()
    if uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    else:
        (store.path / "mlflow.db").write_text("not a database " * 100)
    assert store.build("t").rows == {"train": 4}
    (warning,) = warnings()
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://ann:p%40ss@host:5000/path", "https://host:5000/path"),
        ("https://s3cret@host", "https://host"),
        ("postgresql://ann:a@b/c?d@host/db", "postgresql://host/db"),
        ("postgresql://host/db?user=ann&password=a@b", "postgresql://host/db"),
        ("sqlite:////home/ann@work/mlflow.db", "sqlite:////home/ann@work/mlflow.db"),
    ],
)
def test_a_uri_is_shown_without_its_credentials(uri, shown):
    assert Location(uri).public == shown


@pytest.mark.slow
def test_a_silent_server_holds_a_command_up_for_under_ten_seconds(store, defined, port, monkeypatch):
    port.listen()
    defined()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port.getsockname()[1]}")
    command = subprocess.Popen([sys.executable, "-m", "featurestore", "build", "t"], stderr=subprocess.PIPE, text=True)
    with port.accept()[0]:
        asked = time.monotonic()
        assert command.communicate(timeout=60)[1].count("Warning") == 1
    assert (command.returncode, time.monotonic() - asked < 8) == (0, True)


@pytest.mark.slow
def test_sync_catches_a_real_server_up(store, defined, port, warnings, monkeypatch, tmp_path, empty_database, capfd):
    number = port.getsockname()[1]
    defined()
    mlflow.set_tracking_uri(uri := f"http://127.0.0.1:{number}")
    build = store.build("t").build
    port.close()
    (tmp_path / "server.db").write_bytes(empty_database.read_bytes())
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
    options = ["--backend-store-uri", "sqlite:///server.db", "--port", str(number), "--workers", "1"]
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "mlflow", "server", *options], **silent) as server:
        try:
            wait_for(f"{uri}/health", server)
            run_id = store.sync().builds[build]
            assert (len(warnings()), capfd.readouterr().out) == (1, "")
            assert "pipeline/MLmodel" in [
                each.path for each in mlflow.MlflowClient().list_artifacts(run_id, "pipeline")
            ]
            with mlflow.start_run() as run:
                store.fetch("t")
            mlflow.MlflowClient().create_registered_model("m")
            mlflow.MlflowClient().create_model_version("m", f"runs:/{run.info.run_id}/model", run.info.run_id)
            assert store.show("models:/m/latest")["build"] == build
            assert models_of(store._backend, [build]) == {build: ["models:/m/1"]}
        finally:
            stop(server)


def wait_for(url, server):
    for _ in range(240):
        assert server.poll() is None
        try:
            return urllib.request.urlopen(url, timeout=30).close()
        except OSError:
            time.sleep(0.5)
    pytest.fail("the server did not start")


def stop(server):
    for process in [*psutil.Process(server.pid).children(recursive=True), server]:
        process.kill()
