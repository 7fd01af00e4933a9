import json
import shutil
import subprocess
import sys

import mlflow
import pytest

from featurestore import FeatureStore
from featurestore.audit.tracking.links import models_of
from featurestore.errors import NotFoundError


def register_model(run_id, name="m"):
    client = mlflow.MlflowClient()
    client.create_registered_model(name)
    client.create_model_version(name, f"runs:/{run_id}/model", run_id)
    client.set_registered_model_alias(name, "champion", "1")


@pytest.fixture(params=["the store's own", "another"])
def users_mlflow(request, store, tmp_path, empty_database):
    if request.param == "another":
        shutil.copy(empty_database, tmp_path / "mlflow.db")  # where MLflow goes by default
    else:
        mlflow.set_tracking_uri(store.tracking_uri)


@pytest.fixture
def trained(store, defined):
    """A build, and the run that trained models:/m/1 on it."""
    defined()
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run() as run:
        build = store.fetch("t").build
    register_model(run.info.run_id)
    mlflow.set_tracking_uri(None)
    return build, run.info.run_id


def test_a_fetch_adds_only_an_input_and_tags_to_the_active_run(store, defined, users_mlflow, tmp_path, monkeypatch):
    defined()
    with mlflow.start_run() as started:
        data, id = store.fetch("t"), started.info.run_id
        store.fetch(data.build)
        run = mlflow.get_run(mlflow.active_run().info.run_id)
    assert (run.info.run_id, run.info.status, run.data.params, run.data.metrics) == (id, "RUNNING", {}, {})
    assert run.data.tags == started.data.tags | {"featurestore.build": data.build, "featurestore.set": "t@1"}
    assert [(each.dataset.name, each.dataset.digest) for each in run.inputs.dataset_inputs] == [("t@1", data.build)]
    assert [event["message"] for event in store.audit() if event["action"] == "linked"] == [f"runs:/{id}"]
    register_model(id)
    mlflow.set_tracking_uri(None)
    monkeypatch.chdir(tmp_path.parent)
    assert store.show("models:/m/1")["build"] == data.build
    assert models_of(store._backend, [data.build, "other"]) == {data.build: ["models:/m/1"], "other": []}


def test_a_models_uri_stands_for_its_build_after_definitions_and_data_change(store, defined, trained, cli):
    build, run_id = trained
    defined("x,colour,y\n5,red,0\n7,red,1\n", x_z={"transform": "min_max", "input": "rows.x"})
    for uri in [
        "models:/m/1",
        "models:/m@champion",
        "models:/m/latest",
        "models:/m@latest",
        f"runs:/{run_id}",
        f"runs:/{run_id}/model",
    ]:
        assert store.fetch(uri).build == build
    assert store.transform("models:/m/1", "rows.csv")["seen"].tolist() == [2, 2]
    events = json.loads(cli("audit", "models:/m@champion", "--json").stdout)
    assert [(event["action"], event["version"]) for event in events] == [("created", 1)] * 4 + [
        ("built", 1),
        ("linked", 1),
    ]
    graph = store.lineage("models:/m@champion")
    assert graph["roots"] == ["models:/m/1"]
    assert [node["label"] for node in graph["nodes"] if node["kind"] == "feature"] == ["x_z@1", "seen@1"]
    assert "models:/m/1" in cli("lineage", "rows.x", "--downstream").stdout
    assert "models:/m/1" in cli("lineage", f"runs:/{run_id}", "--downstream").stdout


def test_a_dry_run_names_only_the_models_that_a_change_affects(store, trained):
    def models(**features):
        return store.register({"features": features}, dry_run=True).models

    assert models(x_z={"transform": "min_max", "input": "rows.x"}) == ["models:/m/1"]
    assert models(x_z={"transform": "standardize", "input": "rows.x", "description": "words"}) == []
    assert models(new={"transform": "min_max", "input": "rows.x"}) == []


def test_a_run_that_read_two_builds_is_audited_whole_but_is_no_one_build(store, defined, trained):
    first, run_id = trained
    defined("x,colour,y\n5,red,0\n7,red,1\n")
    second = store.build("t").build
    assert store.link(second, f"runs:/{run_id}").logged
    assert [event["name"] for event in store.audit("models:/m/1") if event["action"] == "built"] == [first, second]
    with pytest.raises(NotFoundError, match=f"read 2 builds: {first}, {second}"):
        store.fetch("models:/m/1")


def test_a_link_made_with_tracking_off_reaches_the_run_on_sync(store, defined, users_mlflow):
    defined()
    with mlflow.start_run() as run:
        build = FeatureStore(store.path, tracking="off").fetch("t").build
    assert "featurestore.build" not in mlflow.get_run(id := run.info.run_id).data.tags
    assert (store.sync().links, store.sync().links) == ([id], [])
    assert mlflow.get_run(id).data.tags["featurestore.build"] == build


def test_an_unknown_run_or_model_is_refused(trained, cli, tmp_path):
    refusals = {
        ("show", "models:/absent/1"): "Check the name",
        ("show", "models:/m/9"): "Its versions are: 1.",
        ("show", "models:/m@nobody"): "has no version 'nobody'",
        ("audit", "models:/m"): "cannot read 'models:/m'",
        ("lineage", "runs:/" + "0" * 32): "is not linked to a build",
        ("link", "t", "0" * 32): "MLflow has no run",
        ("link", "t", "x' OR 1"): "is not the id of an MLflow run",
    }
    for arguments, message in refusals.items():
        assert message in cli(*arguments, code=1).stderr
    assert not (tmp_path / "mlflow.db").exists()


def test_a_model_still_has_a_history_once_its_build_is_deleted(store, trained, cli):
    build, _ = trained
    cli("gc", "--delete", build, "--force")
    assert [event["action"] for event in store.audit("models:/m/1")][-3:] == ["built", "linked", "deleted"]
    assert f"{build}  (deleted build)" in store.lineage("models:/m/1", format="tree")
    assert "which was deleted" in cli("fetch", "models:/m/1", code=1).stderr


def test_linking_needs_a_run(store, defined):
    defined()
    with pytest.raises(NotFoundError, match="no active MLflow run"):
        store.link(FeatureStore(store.path, tracking="off").fetch("t"))


def test_lineage_finds_the_models_in_a_sqlite_file_without_importing_mlflow(store, trained, client):
    for _ in range(2):
        client.create_model_version("m", "runs:/any/model", trained[1])
    client.delete_model_version("m", "2")
    script = (
        "import sys; from featurestore import FeatureStore; nodes = FeatureStore().lineage()['nodes'];"
        "print(*(node['id'] for node in nodes if node['kind'] == 'model'), 'mlflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "models:/m/1 models:/m/3 False\n"
