"""One MLflow run for each build: what it holds, the analyses that are added to it, and `sync`."""

from __future__ import annotations

import json
import logging
import re
import shlex
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from featurestore.audit.lineage import mermaid, upstream
from featurestore.audit.tracking import uris as address
from featurestore.audit.tracking.connection import AbsentError, Connection, MlflowError, connect, copying, is_resting
from featurestore.audit.tracking.database import ARTIFACTS, EXPERIMENT
from featurestore.audit.tracking.links import copy_link, existing
from featurestore.audit.tracking.manners import collector_paused
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.expr.nodes import ParamTable
from featurestore.expr.plan import map_tables
from featurestore.expr.values import as_json
from featurestore.hashing import content_hash
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build, StoredTable
from featurestore.storage.manifest import Manifest
from featurestore.storage.registry.builds import BuildEntry, LinkedRun

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput, Run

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
        measured = [Metric(name, value, at, 0) for name, value in metrics(build.manifest).items()]
        mlflow.call("log_batch", id, measured, [Param(*pair) for pair in params(build).items()], [], True)
        mlflow.call("log_inputs", id, snapshots(build.manifest))
        with tempfile.TemporaryDirectory(prefix="featurestore-") as folder:
            write_artifacts(self._backend, build, Path(folder))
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


log = logging.getLogger("featurestore")

# How many features' versions, and how many fitted numbers, are repeated as MLflow params for people to compare.
_READABLE = 100
_PARAM_NAME = re.compile(r"[\w\-]+(\.[\w\-]+)*")
# Fitted tables are written out in parameters.json up to this many, and this many bytes of Parquet in all.
_INLINE_TABLES = 200
_INLINE_BYTES = 1_000_000
_SCHEMA_COLUMNS = 1_000
_TYPES = {"int": "long", "float": "double", "bool": "boolean", "date": "datetime", "timestamp": "datetime"}


def params(build: Build) -> dict[str, str]:
    manifest, versions = build.manifest, defaultdict(list)
    for pin in manifest.features:
        versions[f"feature.{pin.name}"].append(str(pin))
    fitted = (
        found
        for step in build.plan.steps
        if len(versions.get(f"feature.{step.name}", ())) == 1
        for found in _scalars(f"fit.{step.name}", step.params)
    )
    found = {
        "set": str(manifest.set),
        "engine": manifest.engine,
        **{name: ", ".join(pins) for name, pins in islice(versions.items(), _READABLE)},
        **dict(islice(fitted, _READABLE)),
    }
    return {name: text for name, text in found.items() if _PARAM_NAME.fullmatch(name) and len(name) <= 250}


def metrics(manifest: Manifest) -> dict[str, int]:
    return {
        "features": len(manifest.names("feature")),
        "rows.source": manifest.source_rows,
        **{f"rows.{split}": count for split, count in manifest.rows.items()},
        **{f"row_changes.{step}": count for step, count in manifest.row_changes.items()},
    }


def snapshots(manifest: Manifest) -> list[DatasetInput]:
    """The build's inputs."""
    return [
        _dataset(
            str(read.source),
            read.snapshot.id,
            {"source": read.source.model_dump(), "snapshot": read.snapshot.id},
            read.snapshot.columns,
            read.snapshot.rows,
            "source",
        )
        for read in manifest.sources.values()
    ]


def training_set(manifest: Manifest) -> DatasetInput:
    """The build, as the input of a run that trains on it."""
    columns = {column.name: column.type for column in manifest.columns if column.role != "bookkeeping"}
    origin = {"set": manifest.set.model_dump(), "build": manifest.id}
    return _dataset(str(manifest.set), manifest.id, origin, columns, sum(manifest.rows.values()), "training")


def write_artifacts(backend: Backend, build: Build, folder: Path) -> None:
    shutil.copyfile(build.locate(build.manifest_file), folder / "manifest.json")
    _write_parameters(build, folder)
    graph = upstream(backend, f"build:{build.id}")
    (folder / "lineage.json").write_text(json.dumps(graph.to_json()))
    (folder / "lineage.mmd").write_text(mermaid(graph), encoding="utf-8")
    _write_pipeline(build, folder / "pipeline")


def _write_parameters(build: Build, folder: Path) -> None:
    """Every fitted value. Tables that are too many or too long to spell out share one archive, to be one upload."""
    smallest, inline, size = sorted(build.manifest.parameters, key=lambda file: file.size), set(), 0
    for file in smallest[:_INLINE_TABLES]:
        if (size := size + file.size) <= _INLINE_BYTES:
            inline.add(file)
    if archived := [file for file in smallest if file not in inline]:
        with ZipFile(folder / "parameters.zip", "w", strict_timestamps=False) as archive:
            for file in archived:
                archive.write(build.locate(file), file.path)

    def plain(table: ParamTable) -> Any:
        if isinstance(table, StoredTable) and table.file not in inline:
            return {"archive": "parameters.zip", "file": table.file.path}
        return [{name: as_json(value) for name, value in row.items()} for row in table.rows.to_pylist()]

    features = {
        f"{step.name}@{step.version}": {
            "hash": step.hash,
            "transform": step.transform,
            "columns": [output.name for output in step.outputs],
            "parameters": map_tables(step.params, plain),
        }
        for step in build.plan.steps
        if step.kind == "feature"
    }
    # One feature a line: it reads well enough, and indenting would give up the encoder that is written in C.
    lines = (f"{json.dumps(name)}: {json.dumps(feature)}" for name, feature in features.items())
    (folder / "parameters.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _write_pipeline(build: Build, folder: Path) -> None:
    from featurestore.deployment.pyfunc import save_model

    try:
        save_model(build, folder)
    except FeatureStoreError as error:
        log.debug("Build %s is logged without a pipeline: %s", build.id, error)
        shutil.rmtree(folder, ignore_errors=True)


def _scalars(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _scalars(f"{name}.{key}", item)
    elif isinstance(value, str | int | float) and len(str(value)) <= 250:
        yield name, str(value)


def _dataset(
    name: str, digest: str, origin: dict[str, Any], columns: dict[str, Any], rows: int, context: str
) -> DatasetInput:
    """MLflow's own digest reads only a table's first rows. Ours covers them all, cut to the length that it allows."""
    from mlflow.entities import Dataset, DatasetInput, InputTag

    shown = islice(columns.items(), _SCHEMA_COLUMNS)
    schema = {"mlflow_colspec": [{"name": name, "type": _TYPES.get(type, "string")} for name, type in shown]}
    profile = {"num_rows": rows, "num_elements": rows * len(columns)}
    dataset = Dataset(name, digest[:32], "featurestore", json.dumps(origin), json.dumps(schema), json.dumps(profile))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])


# A table up to this long is also saved as CSV, which MLflow's pages can show.
_PREVIEW_ROWS = 10_000


def log_analysis(
    backend: Backend, build_id: str, name: str, table: pa.Table, figure: Path | None, settings: dict[str, Any]
) -> None:
    """Save an analysis under `analyses/{name}/`, in a folder for its settings. A failure is only a warning."""
    if not backend.settings.tracking or is_resting(backend):
        return
    with (
        copying(backend, f"The result of {name} is not logged."),
        connect(backend) as mlflow,
        tempfile.TemporaryDirectory(prefix="featurestore-") as root,
    ):
        text = json.dumps(settings, default=str, indent=1, sort_keys=True)
        (folder := Path(root, "analyses", name, content_hash(text)[:8])).mkdir(parents=True)
        (folder / "settings.json").write_text(text)
        pq.write_table(table, folder / "table.parquet")
        if table.num_rows <= _PREVIEW_ROWS and not any(map(pa.types.is_nested, table.schema.types)):
            pyarrow.csv.write_csv(table, folder / "table.csv")
        if figure:
            shutil.copyfile(figure, folder / f"figure{Path(figure).suffix}")
        mlflow.upload(Experiment(backend, mlflow).run_of(backend.find_build(build_id)), Path(root))


@dataclass(frozen=True)
class Synced:
    # Without its credentials.
    tracking_uri: str
    # The command that opens MLflow's pages. A server needs none.
    ui: str | None
    # The run of each build that was logged just now.
    builds: dict[str, str]
    # The users' runs that were given their input and tags just now.
    links: list[str]


def sync(backend: Backend) -> Synced:
    """Whatever can be done is done before a failure is raised."""
    backend.outages.clear()
    problems: list[str] = []
    builds = _log_builds(backend, problems) if backend.registry.builds.all() else {}
    links = _copy_links(backend, problems)
    if problems:
        raise StoreError("\n".join([*problems, "Nothing is lost. Run `featurestore sync` again once that is fixed."]))
    shown = address.public(address.tracking_uri(backend.settings.home))
    ui = f"mlflow ui --backend-store-uri {shlex.quote(shown)}" if address.is_database(shown) else None
    return Synced(shown, ui, builds, links)


def _log_builds(backend: Backend, problems: list[str]) -> dict[str, str]:
    entries, logged = backend.registry.builds.all(), {}
    with connect(backend) as mlflow:
        experiment = Experiment(backend, mlflow)
        finished = experiment.finished()
        missing = [entry for entry in entries if entry.mlflow_run not in finished]
        for done, entry in enumerate(missing):
            backend.progress("Logging builds", done, len(missing))
            try:
                logged[entry.id] = experiment.run_of(entry).info.run_id
            except MlflowError:
                raise
            except FeatureStoreError as error:
                problems.append(f"build {entry.id}: {error}")
    return logged


def _copy_links(backend: Backend, problems: list[str]) -> list[str]:
    registry, pending, copied = backend.registry, defaultdict(list), []
    for link in registry.runs.all():
        if not link.logged and registry.builds.get(link.build_id):
            pending[address.recall(link.tracking, backend.settings.home)].append(link)
    for uri, links in pending.items():
        if not existing([uri]):  # perhaps it is on a colleague's machine, and their sync will do it
            log.warning("MLflow's database %s is missing, so its runs are left as they are.", address.sqlite_file(uri))
            continue
        try:
            with connect(backend, uri) as mlflow:
                copied += [link.run_id for link in links if _copy(backend, mlflow, link)]
        except FeatureStoreError as error:
            problems.append(str(error))
    return list(dict.fromkeys(copied))


def _copy(backend: Backend, mlflow: Connection, link: LinkedRun) -> bool:
    try:
        if mlflow.call("get_run", link.run_id).info.lifecycle_stage == "active":
            copy_link(backend, mlflow, link)
            return True
    except AbsentError:
        pass
    log.warning("MLflow no longer has run %s. The registry keeps its link to build %s.", link.run_id, link.build_id)
    backend.registry.runs.mark_logged(link)
    return False
