import subprocess
import sys

import mlflow
import pandas as pd
import pytest

from featurestore.errors import StoreError
from tests.audit.traces import areas, traces
from tests.audit.tracking.test_outages import stop, wait_for

KEY = "ann.zyxwv"
ROWS = f"customer,x,y\n{KEY},1,0\n{KEY},2,1\nbob,3,0\ncy,6,1\n"
SEEN = {"seen": {"transform": "count_encode", "input": "rows.customer"}}
SETTINGS = {"sources": {"rows": {"key": "customer"}}, "label": "y"}


def test_a_run_keeps_its_id_and_gets_the_rewritten_build(store, built, client, logged_runs):
    deleted, build = built(ROWS + "di,7,0\n", SEEN, **SETTINGS), built(ROWS, SEEN, **SETTINGS)
    store.gc(delete=deleted)
    runs, run = {each.info.run_id for each in logged_runs()}, store.fetch(build).result.mlflow_run
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run() as trained:
        store.link(build)
    held = traces(store.path, KEY)
    assert "mlartifacts" in areas(store.path, KEY)

    assert set(store.erase("rows", KEY, dry_run=True).mlflow_runs) == runs and traces(store.path, KEY) == held
    done = store.erase("rows", KEY)

    assert traces(store.path, KEY) == []
    assert set(done.mlflow_runs) == runs == {each.info.run_id for each in logged_runs()}
    assert f"run runs:/{trained.info.run_id} and its models, which were trained on build {build}" in done.not_reached
    assert client.get_run(run).data.metrics["rows.train"] == 2
    pipeline = mlflow.pyfunc.load_model(f"runs:/{run}/pipeline")
    assert pipeline.predict(pd.DataFrame({"customer": [KEY, "bob"]}))["seen"].tolist() == [0, 1]
    assert (store.sync().builds, store.erase("rows", KEY).mlflow_runs) == ({}, [])


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(
    "features",
    [
        {"f": {"transform": "impute", "input": "rows.mail", "strategy": "mode"}},
        {"f": {"transform": "one_hot", "input": "rows.mail"}, "z": {"transform": "standardize", "input": "f"}},
    ],
    ids=["value", "name"],
)
def test_no_param_keeps_what_only_the_entity_had(store, built, features, is_deleted):
    build = built("customer,mail,y\n1,zyxwv,0\n1,zyxwv,1\n2,bob,0\n", features, **SETTINGS)
    assert "mlflow.db" in areas(store.path, "zyxwv")
    store.gc(delete=[build] if is_deleted else [])
    store.erase("rows", 1)
    assert traces(store.path, "zyxwv") == []


def test_a_run_that_has_the_key_as_a_param_is_replaced(store, built, logged_runs):
    build = built(ROWS, {"who": {"transform": "impute", "input": "rows.customer", "strategy": "mode"}}, **SETTINGS)
    (old,) = logged_runs()
    assert "mlflow.db" in areas(store.path, KEY)
    store.erase("rows", KEY)
    (new,) = logged_runs()
    assert traces(store.path, KEY) == []
    assert store.fetch(build).result.mlflow_run == new.info.run_id != old.info.run_id


def test_an_erasure_is_not_finished_while_mlflow_is_down(store, built, port, monkeypatch):
    built(ROWS, SEEN, **SETTINGS)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port.getsockname()[1]}")
        with pytest.raises(StoreError, match="The erasure is not finished"):
            store.erase("rows", KEY)
    assert ["has not finished" in each["message"] for each in store.verify()["problems"]] == [True]
    store.erase("rows", KEY)
    assert store.verify()["problems"] == traces(store.path, KEY) == []


@pytest.mark.slow
def test_a_server_loses_the_artifacts_that_held_the_key(store, built, port, monkeypatch, tmp_path, empty_database):
    number = port.getsockname()[1]
    port.close()
    (folder := tmp_path / "server").mkdir()
    (folder / "server.db").write_bytes(empty_database.read_bytes())
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
    options = ["--backend-store-uri", "sqlite:///server.db", "--port", str(number), "--workers", "1"]
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "mlflow", "server", *options], cwd=folder, **silent) as server:
        try:
            wait_for(f"http://127.0.0.1:{number}/health", server)
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{number}")
            run = store.fetch(built(ROWS, SEEN, **SETTINGS)).result.mlflow_run
            assert traces(folder, KEY)
            assert store.erase("rows", KEY).mlflow_runs == [run]
            assert traces(folder, KEY) == [] and list(folder.rglob("MLmodel"))
        finally:
            stop(server)
