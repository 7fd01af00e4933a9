"""One MLflow run for each build."""

from __future__ import annotations

import tempfile
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from featurestore.audit.tracking import address, contents
from featurestore.audit.tracking.connection import Connection, MlflowError, connect, copying, is_resting
from featurestore.audit.tracking.database import ARTIFACTS, EXPERIMENT
from featurestore.audit.tracking.manners import collector_paused
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.registry.builds import BuildEntry

if TYPE_CHECKING:
    from mlflow.entities import Run

BUILD_TAG = "featurestore.build"
SET_TAG = "featurestore.set"
# Two stores that share a server can make builds with one id. Their manifests tell them apart.
_MANIFEST_TAG = "featurestore.manifest"


def log_new_build(backend: Backend, build_id: str) -> str | None:
    """The id of the build's run, or None with one warning."""
    if not is_resting(backend):
        with (
            copying(backend, "The build is safe; `featurestore sync` will log it."),
            collector_paused(),
            connect(backend) as mlflow,
        ):
            return str(Experiment(backend, mlflow).run_of(backend.find_build(build_id)).info.run_id)
    return None


class Experiment:
    """The experiment that holds the builds' runs. A run is finished only once it is complete."""

    def __init__(self, backend: Backend, mlflow: Connection) -> None:
        self._backend = backend
        self._mlflow = mlflow
        self._id = self._find() or self._create()

    def finished(self) -> set[str]:
        """The ids of the complete runs."""
        return {run.info.run_id for run in self._runs("attributes.status = 'FINISHED'")}

    def run_of(self, entry: BuildEntry) -> Run:
        """The build's complete run, logged now if need be. One that was left half done is taken up again."""
        build = self._backend.open(entry)
        found = self._runs(f"tags.`{_MANIFEST_TAG}` = '{build.manifest_file.sha256}'")
        found.sort(key=lambda run: (run.info.status != "FINISHED", run.info.run_id != entry.mlflow_run))
        run = found[0] if found else self._start(build)
        if run.info.status != "FINISHED":
            self._fill(run, build)
        return self._claim(entry, run)

    def _start(self, build: Build) -> Run:
        manifest = build.manifest
        tags = {
            BUILD_TAG: build.id,
            SET_TAG: str(manifest.set),
            _MANIFEST_TAG: build.manifest_file.sha256,
            "mlflow.user": manifest.author,
            "mlflow.source.name": "featurestore",
        }
        if manifest.allow_leak:
            tags["featurestore.allow_leak"] = ", ".join(manifest.allow_leak)[:5_000]
        run: Run = self._mlflow.call("create_run", self._id, _built_at(build), tags, f"{manifest.set} {build.id}")
        return run

    def _fill(self, run: Run, build: Build) -> None:
        """Each step can be repeated, even by another process at the same time."""
        from mlflow.entities import Metric, Param

        id, at, mlflow = run.info.run_id, _built_at(build), self._mlflow
        metrics = [Metric(name, value, at, 0) for name, value in contents.metrics(build.manifest).items()]
        mlflow.call("log_batch", id, metrics, [Param(*pair) for pair in contents.params(build).items()], [], True)
        mlflow.call("log_inputs", id, contents.snapshots(build.manifest))
        with tempfile.TemporaryDirectory(prefix="featurestore-") as folder:
            contents.write_artifacts(self._backend, build, Path(folder))
            mlflow.upload(run, Path(folder))
        mlflow.call("set_terminated", id, end_time=at)

    def _claim(self, entry: BuildEntry, run: Run) -> Run:
        """Record the run. Of two processes that logged one build, the second deletes its own and takes the first's."""
        registry, ours = self._backend.registry, run.info.run_id
        if ours == entry.mlflow_run:
            return run
        with registry.transaction():
            current = registry.builds.get(entry.id)
            theirs = current.mlflow_run if current else None
            if theirs in (None, entry.mlflow_run, ours):
                registry.builds.set_run(entry.id, ours)
                return run
        winner: Run = self._mlflow.call("get_run", theirs)
        self._mlflow.call("delete_run", ours)
        return winner

    def _runs(self, condition: str) -> list[Run]:
        return list(self._mlflow.search("search_runs", [self._id], condition, max_results=200))

    def _find(self) -> str | None:
        if not (found := self._mlflow.call("get_experiment_by_name", EXPERIMENT)):
            return None
        if found.lifecycle_stage != "active":
            raise MlflowError(
                f"MLflow's experiment '{EXPERIMENT}' has been deleted. "
                f"Run `mlflow experiments restore -x {found.experiment_id}`."
            )
        return str(found.experiment_id)

    def _create(self) -> str:
        # A server has a place for artifacts. With only a database, MLflow would use whatever folder this is run in.
        file = address.sqlite_file(self._mlflow.uri)
        folder = (file.parent if file else self._backend.settings.home) / ARTIFACTS / EXPERIMENT
        location = folder.as_uri() if address.is_database(self._mlflow.uri) else None
        try:
            return str(self._mlflow.call("create_experiment", EXPERIMENT, location))
        except MlflowError as error:
            if error.code == "RESOURCE_ALREADY_EXISTS" and (made_by_another := self._find()):
                return made_by_another
            raise


def _built_at(build: Build) -> int:
    return int(datetime.fromisoformat(build.manifest.created_at).timestamp() * 1000)
