"""Many processes on one store at once."""

import json

import pytest

from featurestore import FeatureStore
from tests.storage.project import DEFINITIONS, LARGE, table, write_project

pytestmark = pytest.mark.slow


def succeeded(outcomes):
    assert [outcome.code for outcome in outcomes] == [0] * len(outcomes), [outcome.err for outcome in outcomes]
    return [json.loads(outcome.out) for outcome in outcomes]


def test_eight_processes_register_into_one_new_store_and_nothing_is_lost(homes, together, tmp_path):
    write_project(tmp_path)
    for number in range(8):
        (tmp_path / f"{number}.yaml").write_text(DEFINITIONS.replace("* 2", f"* {number + 2}"))
    reports = succeeded(together(*(f"--store {home} register {n}.yaml --json" for n, home in enumerate(homes))))
    store = FeatureStore(homes[0])
    for name in ("doubled", "large"):
        told = sorted((c["version"], c["hash"]) for report in reports for c in report["changes"] if c["name"] == name)
        assert [version for version, _ in told] == list(range(1, 9))
        assert [(event["version"], event["hash"]) for event in store.audit(name)] == told
    assert len(store.audit("common")) == 1
    assert store.verify()["ok"]


def test_processes_that_build_one_set_share_one_build_and_one_run(homes, together, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    store = FeatureStore(homes[0])
    store.register(write_project(tmp_path))
    monkeypatch.setenv("FEATURESTORE_TRACKING", "on")
    if len(set(homes)) > 1:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    results = succeeded(together(*(f"--store {home} build large --json" for home in homes[:4])))
    (build,) = {result["build"] for result in results}
    assert sorted(result["reused"] for result in results) == [False, True, True, True]
    assert [event["action"] for event in store.audit() if event["kind"] == "build"] == ["built"]
    assert table(store, build) == LARGE
    (database,) = tmp_path.rglob("mlflow*.db")
    client = MlflowClient(f"sqlite:///{database}")
    runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert [run.info.run_id for run in runs] == [store.fetch(build).result.mlflow_run]


def test_builds_succeed_while_other_processes_delete_what_they_reuse(homes, together, tmp_path):
    store = FeatureStore(homes[0])
    store.register(write_project(tmp_path))
    for _ in range(3):
        lines = ["build large", "build large", f"gc --delete {store.build('small').build}", "gc"]
        results = succeeded(together(*(f"--store {h} {line} --json" for h, line in zip(homes, lines, strict=False))))
        reader = FeatureStore(homes[-1])
        assert table(reader, results[0]["build"]) == LARGE
        assert reader.verify()["ok"]
        reader.gc(delete=results[0]["build"])
