"""The program that makes the store's calls to MLflow, as a child of the user's process.

MLflow takes its settings from the environment alone, sets up loggers as it is imported, and has no one timeout. In a
process of its own it changes nothing of the user's, loads while a build runs, and can be ended if a server is silent.

It reads requests from stdin and answers on stdout, until stdin closes. Answers are plain data, so that the parent need
not import MLflow.
"""

import gc
import os
import pickle
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from featurestore.threads import ThreadBudget

# MLflow imports these if they are installed, for work that it is never given here. It starts sooner without them.
_UNUSED = ("pandas", "polars", "pyspark", "scipy")
_PAGE = 200

# Some results, and the token that asks for the next ones.
Page = tuple[list[Any], Any]


class Calls:
    """What the parent can ask of one tracking store or model registry. Most are one request to a server."""

    def __init__(self, uri: str, artifact_root: str) -> None:
        from mlflow import MlflowClient

        # With only a database, MLflow would keep artifacts under whichever folder it is run in.
        os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = artifact_root
        # Unity Catalog holds models alone. Their runs are in the Databricks workspace.
        self._client = MlflowClient(re.sub(r"^databricks-uc", "databricks", uri), uri)
        del os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"]

    def open(self) -> None:
        """Do no more than make the client, which creates the tables of a new database."""

    def find_experiment(self, name: str) -> SimpleNamespace | None:
        found = self._client.get_experiment_by_name(name)
        return SimpleNamespace(id=found.experiment_id, is_active=found.lifecycle_stage == "active") if found else None

    def create_experiment(self, name: str, artifacts: str | None) -> str:
        return str(self._client.create_experiment(name, artifacts))

    def search_runs(self, experiment_id: str, condition: str, with_deleted: bool, token: Any) -> Page:
        from mlflow.entities import ViewType

        view = ViewType.ALL if with_deleted else ViewType.ACTIVE_ONLY
        page = self._client.search_runs([experiment_id], condition, view, _PAGE, page_token=token)
        return [_run(run) for run in page], page.token

    def get_run(self, run_id: str) -> SimpleNamespace:
        return _run(self._client.get_run(run_id))

    def create_run(self, experiment_id: str, at: int, tags: dict[str, str], name: str) -> SimpleNamespace:
        return _run(self._client.create_run(experiment_id, at, tags, name))

    def finish_run(self, run_id: str, at: int) -> None:
        self._client.set_terminated(run_id, end_time=at)

    def delete_run(self, run_id: str) -> None:
        self._client.delete_run(run_id)

    def purge_run(self, run_id: str) -> bool:
        """Delete a run for good, as `mlflow gc` does. False for a server, which can only be asked to hide it."""
        if self.get_run(run_id).is_active:
            self._client.delete_run(run_id)
        if purge := getattr(self._client._tracking_client.store, "_hard_delete_run", None):
            purge(run_id)
        return bool(purge)

    def delete_artifacts(self, artifact_uri: str, folder: str | None) -> None:
        """Delete all of a run's artifacts, or those in one folder."""
        repository = self._repository(artifact_uri)
        for each in repository.list_artifacts(folder):
            repository.delete_artifacts(each.path)

    def log_values(self, run_id: str, at: int, metrics: dict[str, int], params: dict[str, str]) -> None:
        from mlflow.entities import Metric, Param

        measured = [Metric(name, value, at, 0) for name, value in metrics.items()]
        self._client.log_batch(run_id, measured, [Param(*pair) for pair in params.items()], synchronous=True)

    def set_tags(self, run_id: str, tags: dict[str, str]) -> None:
        from mlflow.entities import RunTag

        self._client.log_batch(run_id, tags=[RunTag(*pair) for pair in tags.items()], synchronous=True)

    def log_inputs(self, run_id: str, datasets: list[dict[str, str]], context: str) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag

        tags = [InputTag("mlflow.data.context", context)]
        self._client.log_inputs(run_id, [DatasetInput(Dataset(**fields), tags) for fields in datasets])

    def upload(self, artifact_uri: str, folder: Path, files: list[Path]) -> None:
        """Send some of a folder's files, side by side."""
        repository = self._repository(artifact_uri)

        def send(file: Path) -> None:
            repository.log_artifact(str(file), "/".join(file.relative_to(folder).parent.parts) or None)

        # These threads only wait for a server.
        with ThreadBudget(1 if artifact_uri.startswith("file:") else len(files)) as uploads:
            uploads.map(send, files)

    def log_model(self, run_id: str, folder: Path, name: str, registry: str, registered_name: str | None) -> Any:
        """Log a model that is already saved in `folder`. The answer is MLflow's own `ModelInfo`."""
        from mlflow.models import Model

        def save_model(path: str, mlflow_model: Model) -> None:
            saved = Model.load(shutil.copytree(folder, path))
            mlflow_model.flavors, mlflow_model.metadata = saved.flavors, saved.metadata
            mlflow_model.signature = saved.signature
            mlflow_model.save(str(Path(path, "MLmodel")))

        os.environ.update(MLFLOW_TRACKING_URI=self._client.tracking_uri, MLFLOW_REGISTRY_URI=registry)
        # The run is not active here, so MLflow would put the model in another experiment.
        os.environ.pop("MLFLOW_EXPERIMENT_NAME", None)
        os.environ["MLFLOW_EXPERIMENT_ID"] = self._client.get_run(run_id).info.experiment_id
        flavor = SimpleNamespace(__name__="featurestore", save_model=save_model)
        return Model.log(None, flavor, name=name, run_id=run_id, registered_model_name=registered_name)

    def run_of_logged_model(self, model_id: str) -> str | None:
        return self._client.get_logged_model(model_id).source_run_id or None

    def get_version(self, name: str, number: str) -> SimpleNamespace:
        return _version(self._client.get_model_version(name, number))

    def search_versions(self, condition: str, token: Any) -> Page:
        page = self._client.search_model_versions(condition, page_token=token)
        return [_version(version) for version in page], page.token

    def aliases(self, name: str) -> dict[str, int]:
        return {alias: int(number) for alias, number in self._client.get_registered_model(name).aliases.items()}

    def stages(self, name: str) -> dict[str, int]:
        """The newest version in each of a model's stages."""
        newest = self._client.get_registered_model(name).latest_versions or ()
        return {version.current_stage.lower(): int(version.version) for version in newest}

    def _repository(self, artifact_uri: str) -> Any:
        # The client would remember a run's folder for the life of the process, even if the store is then copied.
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(artifact_uri, self._client.tracking_uri)


def _run(run: Any) -> SimpleNamespace:
    return SimpleNamespace(
        id=run.info.run_id,
        artifact_uri=run.info.artifact_uri,
        is_finished=run.info.status == "FINISHED",
        is_active=run.info.lifecycle_stage == "active",
        tags=dict(run.data.tags),
        params=dict(run.data.params),
    )


def _version(version: Any) -> SimpleNamespace:
    name, number = version.name, int(version.version)
    return SimpleNamespace(name=name, number=number, uri=f"models:/{name}/{number}", run_id=version.run_id or None)


def _answer(environment: dict[str, str], folder: Path, uri: str, artifact_root: str, call: str, args: Any) -> Any:
    """A call's result and None, or else None and the failure: its first cause, and MLflow's code for it."""
    try:
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(folder)
        if call == "ping":  # opening a database may rightly take long, so the parent first sees that it answers
            from sqlalchemy import NullPool, create_engine

            create_engine(uri, poolclass=NullPool).connect().close()
            return None, None
        return getattr(Calls(uri, artifact_root), call)(*args), None
    except Exception as error:
        first: BaseException = error
        while cause := first.__cause__ or (None if first.__suppress_context__ else first.__context__):
            first = cause
        return None, (str(first).strip() or type(first).__name__, getattr(error, "error_code", None))


def _load(modules: list[str]) -> None:
    gc.disable()  # importing makes a million objects and no garbage
    sys.modules.update(dict.fromkeys(_UNUSED))  # type: ignore[arg-type]  # None makes an import fail
    for module in modules:
        import_module(module)
    for module in _UNUSED:
        del sys.modules[module]
    gc.freeze()
    gc.enable()


def main() -> None:
    """The arguments are the parent's program, which MLflow records as a model's source, and the modules to load."""
    _, program, *modules = sys.argv
    sys.argv = [program]
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what MLflow prints must not be read as an answer
    _load(modules)
    answer = None  # the first says that MLflow has loaded
    while True:
        answers.write(pickle.dumps(answer))
        answers.flush()
        answer = _answer(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
