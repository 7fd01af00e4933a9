import io
import json
import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import mlflow
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore
from featurestore.audit.tracking import runs
from featurestore.audit.tracking.backlog import log_analysis
from featurestore.audit.tracking.client import Client
from featurestore.audit.tracking.runs import Experiment


def artifacts(store, run_id):
    return store.path / "mlartifacts" / "featurestore" / run_id / "artifacts"


def test_a_new_build_gets_one_run_with_its_versions_parameters_inputs_and_counts(store, defined, logged_runs, capfd):
    defined()
    before = dict(os.environ)
    result = store.build("t")
    assert store.build("t").mlflow_run == result.mlflow_run
    assert (dict(os.environ), tuple(capfd.readouterr())) == (before, ("", ""))
    (run,) = logged_runs()
    assert (run.info.run_id, run.info.status) == (result.mlflow_run, "FINISHED")
    assert run.data.tags["featurestore.build"] == result.build
    assert run.data.params.items() >= {"set": "t@1", "feature.x_z": "x_z@1", "fit.x_z.mean": "3.0"}.items()
    assert run.data.metrics.items() >= {"rows.train": 4, "rows.source": 4, "features": 2}.items()
    (given,) = run.inputs.dataset_inputs
    assert (given.dataset.name, given.dataset.digest) == ("rows@1", store.show("rows")["snapshot"]["id"][:32])
    folder = artifacts(store, result.mlflow_run)
    table = next(v for v in json.loads((folder / "parameters.json").read_text())["seen@1"]["parameters"].values() if v)
    assert sorted(tuple(row.values()) for row in table) == [("blue", 1), ("green", 1), ("red", 2)]
    edges = json.loads((folder / "lineage.json").read_text())["edges"]
    assert {"from": "column:rows@1.x", "to": "feature:x_z@1", "role": None} in edges
    assert {path.name for path in Path.cwd().iterdir()} == {".featurestore", "rows.csv"}


def test_the_run_holds_a_pipeline_that_mlflow_loads(store, defined):
    defined()
    run_id = store.build("t").mlflow_run
    mlflow.set_tracking_uri(store.tracking_uri)
    served = mlflow.pyfunc.load_model(f"runs:/{run_id}/pipeline").predict(pd.DataFrame({"x": [6], "colour": ["red"]}))
    assert served.iloc[0].tolist() == pytest.approx([3 / math.sqrt(3.5), 2])


def test_tables_too_long_to_spell_out_are_archived_whole(store, defined, monkeypatch):
    monkeypatch.setattr(runs, "_INLINE_BYTES", 0)
    defined()
    folder = artifacts(store, store.build("t").mlflow_run)
    table = next(v for v in json.loads((folder / "parameters.json").read_text())["seen@1"]["parameters"].values() if v)
    rows = pq.read_table(io.BytesIO(ZipFile(folder / table["archive"]).read(table["file"])))
    assert sorted(rows.column(0).to_pylist()) == ["blue", "green", "red"]


def test_a_copied_store_keeps_its_artifacts_to_itself(store, defined, tmp_path):
    defined()
    result = store.build("t")
    copy = FeatureStore(shutil.copytree(store.path, tmp_path / "a copy, 100% #2?" / "store"))
    log_analysis(copy._backend, result.build, "rank", pa.table({"score": [0.5]}), None, {"method": "anova"})
    assert not (artifacts(store, result.mlflow_run) / "analyses").exists()
    shutil.rmtree(store.path)
    client = mlflow.MlflowClient(copy.tracking_uri)
    (saved,) = artifacts(copy, result.mlflow_run).glob("analyses/rank/*/table.parquet")
    assert pq.read_table(saved).to_pydict() == {"score": [0.5]}
    assert client.get_run(result.mlflow_run).info.artifact_uri == artifacts(copy, result.mlflow_run).as_uri()


def test_with_tracking_off_nothing_is_logged_until_sync(store, defined, client, logged_runs, cli):
    defined()
    quiet = FeatureStore(store.path, tracking="off")
    result = quiet.build("t")
    log_analysis(quiet._backend, result.build, "rank", pa.table({"a": [1]}), None, {})
    assert (result.mlflow_run, client.get_experiment_by_name("featurestore")) == (None, None)
    done = json.loads(cli("sync", "--json").stdout)
    assert done["builds"] == {result.build: logged_runs()[0].info.run_id}
    assert store.sync().builds == {}
    assert len(logged_runs()) == 1
    assert f"mlflow ui --backend-store-uri {store.tracking_uri}" in cli("sync").stdout


def test_sync_finishes_a_half_logged_run(store, defined, logged_runs, warnings, monkeypatch):
    defined()
    with monkeypatch.context() as patch:
        patch.setattr(Client, "upload", lambda *_: 1 / 0)
        result = store.build("t")
    (half,) = logged_runs()
    assert (result.mlflow_run, half.info.status, len(warnings())) == (None, "RUNNING", 1)
    assert store.sync().builds == {result.build: half.info.run_id}
    (run,) = logged_runs()
    assert (run.info.status, len(run.inputs.dataset_inputs)) == ("FINISHED", 1)


def test_of_two_that_log_one_build_at_once_only_one_run_stays(store, defined, logged_runs, monkeypatch):
    defined()
    backend = store._backend
    seen_by_both = backend.find_build(FeatureStore(store.path, tracking="off").build("t").build)
    monkeypatch.setattr(Experiment, "_runs", lambda *_: [])  # each looked before the other had started
    ids = [Experiment(backend, Client(backend)).run_of(seen_by_both).id for _ in range(2)]
    assert ids == [run.info.run_id for run in logged_runs()] * 2


def test_sync_fills_a_newly_chosen_tracking_store(store, defined, tmp_path, empty_database):
    defined()
    first = store.build("t")
    mlflow.set_tracking_uri(f"sqlite:///{shutil.copy(empty_database, tmp_path / 'other.db')}")
    moved = store.sync().builds[first.build]
    assert mlflow.get_run(moved).data.tags["featurestore.build"] == first.build
    assert store.build("t").mlflow_run == moved != first.mlflow_run
    assert not Path("mlruns").exists()


def test_a_reused_build_and_its_lineage_do_not_import_mlflow(store, defined):
    defined()
    store.build("t")
    script = (
        "import sys; from featurestore import FeatureStore; s = FeatureStore();"
        "s.lineage('rows.x', downstream=True); s.lineage('t'); s.audit(); s.audit('t');"
        "print(sorted({'mlflow', 'pydantic', 'pyarrow'} & set(sys.modules)));"
        "s.fetch('t'); print('mlflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["[]", "False"]


@pytest.mark.slow
def test_racing_processes_create_the_database_once_and_log_each_build_once(store, defined):
    defined()
    (store.path / "mlflow.db").unlink()

    def run(command):
        return subprocess.run([sys.executable, "-m", "featurestore", *command], capture_output=True, text=True)

    with ThreadPoolExecutor(8) as pool:
        done = list(pool.map(run, [["build", "t"]] * 4)) + list(pool.map(run, [["sync"]] * 2))
        (store.path / "mlflow.db").unlink()
        done += pool.map(run, [["sync"]] * 8)
    assert [each.stderr for each in done if each.returncode or "Warning" in each.stderr or "INFO" in each.stderr] == []
    (run,) = mlflow.MlflowClient(store.tracking_uri).search_runs(["1"])
    assert (run.info.status, run.info.run_id) == ("FINISHED", store.build("t").mlflow_run)
