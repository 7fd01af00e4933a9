"""One MLflow run for each build: what it holds, and the analyses that are added to it."""

import json
import logging
import re
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path
from types import SimpleNamespace as Run
from typing import Any
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from featurestore.audit.lineage.graph import mermaid
from featurestore.audit.lineage.trace import walk
from featurestore.audit.tracking import MlflowError
from featurestore.audit.tracking.client import BUILD_TAG, SET_TAG, Client, dataset
from featurestore.audit.tracking.database import EXPERIMENT
from featurestore.audit.tracking.locations import Location
from featurestore.errors import FeatureStoreError
from featurestore.expr.nodes import ParamTable
from featurestore.expr.plan import map_tables
from featurestore.expr.values import as_json
from featurestore.hashing import content_hash
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build, StoredTable
from featurestore.storage.manifest import Manifest
from featurestore.storage.registry.builds import BuildEntry

log = logging.getLogger("featurestore")

# Two stores that share a server can make builds with one id. Their manifests tell them apart.
MANIFEST_TAG = "featurestore.manifest"
# How many features' versions, and how many fitted numbers, are repeated as MLflow params for people to compare.
_READABLE = 100
_PARAM_NAME = re.compile(r"[\w\-]+(\.[\w\-]+)*")
# Fitted tables are written out in parameters.json up to this many, and this many bytes of Parquet in all.
_INLINE_TABLES = 200
_INLINE_BYTES = 1_000_000
# An analysis up to this long is also saved as CSV, which MLflow's pages can show.
_PREVIEW_ROWS = 10_000


def log_run(backend: Backend, location: Location, build_id: str, files: Path) -> None:
    """Give a build its run, unless it has one or has been deleted, and add to that a folder of `files`."""
    if entry := backend.registry.builds.get(build_id):
        client = Client(backend, location)
        client.upload(Experiment(backend, client).run_of(entry).artifact_uri, files)


def write_analysis(root: Path, name: str, table: pa.Table, figure: Path | None, settings: dict[str, Any]) -> None:
    """Write an analysis as a run holds it: under `analyses/{name}/`, in a folder for its settings."""
    text = json.dumps(settings, default=str, indent=1, sort_keys=True)
    (folder := root / "analyses" / name / content_hash(text)[:8]).mkdir(parents=True)
    (folder / "settings.json").write_text(text)
    pq.write_table(table, folder / "table.parquet")
    if table.num_rows <= _PREVIEW_ROWS and not any(map(pa.types.is_nested, table.schema.types)):
        pyarrow.csv.write_csv(table, folder / "table.csv")
    if figure:
        shutil.copyfile(figure, folder / f"figure{Path(figure).suffix}")


def log_missing_builds(backend: Backend, problems: list[str]) -> dict[str, str]:
    """Log each build that lacks a complete run, and give the runs by build. A build that fails adds to `problems`."""
    if not backend.registry.builds.all():
        return {}
    experiment, logged = Experiment(backend, Client(backend)), {}
    finished = experiment.finished()
    missing = [entry for entry in backend.registry.builds.all() if entry.mlflow_run not in finished]
    for done, entry in enumerate(missing):
        backend.progress("Logging builds", done, len(missing))
        try:
            logged[entry.id] = experiment.run_of(entry).id
        except MlflowError:
            raise
        except FeatureStoreError as error:
            problems.append(f"build {entry.id}: {error}")
    return logged


class Experiment:
    """The experiment that holds the builds' runs. A run is finished only once it is complete."""

    def __init__(self, backend: Backend, client: Client) -> None:
        self._backend = backend
        self._client = client
        self._id = self._find() or self._create()

    def finished(self) -> set[str]:
        """The ids of the complete runs."""
        return {run.id for run in self._runs("attributes.status = 'FINISHED'")}

    def every_run(self) -> list[Run]:
        """Deleted runs too, since MLflow only hides them."""
        return self._runs("", with_deleted=True)

    def refill(self, run: Run, entry: BuildEntry) -> None:
        """Make a run that of its build as `erase` has rewritten it. The tag goes last, and says that this is done."""
        build, client = self._backend.open(entry), self._client
        self._upload_artifacts(run, build)
        client.call("log_values", run.id, time.time_ns() // 10**6, _metrics(build.manifest), {})
        client.call("set_tags", run.id, {MANIFEST_TAG: build.manifest_file.sha256})

    def run_of(self, entry: BuildEntry) -> Run:
        """The build's complete run, logged now if need be. One that was left half done is taken up again."""
        build = self._backend.open(entry)
        found = self._runs(f"tags.`{MANIFEST_TAG}` = '{build.manifest_file.sha256}'")
        found.sort(key=lambda run: (not run.is_finished, run.id != entry.mlflow_run))
        run = found[0] if found else self._start(build)
        if not run.is_finished:
            self._fill(run, build)
        return self._claim(entry, run)

    def _start(self, build: Build) -> Run:
        manifest = build.manifest
        tags = {
            BUILD_TAG: build.id,
            SET_TAG: str(manifest.set),
            MANIFEST_TAG: build.manifest_file.sha256,
            "mlflow.user": manifest.author,
            "mlflow.source.name": "featurestore",
        }
        if manifest.allow_leak:
            tags["featurestore.allow_leak"] = ", ".join(manifest.allow_leak)[:5_000]
        run: Run = self._client.call("create_run", self._id, _built_at(build), tags, f"{manifest.set} {build.id}")
        return run

    def _fill(self, run: Run, build: Build) -> None:
        """Give a run its contents. Each step can be repeated, even by another process at the same time."""
        at, client = _built_at(build), self._client
        client.call("log_values", run.id, at, _metrics(build.manifest), params_of(build))
        client.call("log_inputs", run.id, _snapshots(build.manifest), "source")
        self._upload_artifacts(run, build)
        client.call("finish_run", run.id, at)

    def _upload_artifacts(self, run: Run, build: Build) -> None:
        with tempfile.TemporaryDirectory(prefix="featurestore-") as name:
            shutil.copyfile(build.locate(build.manifest_file), (folder := Path(name)) / "manifest.json")
            _write_parameters(build, folder)
            graph = walk(self._backend, f"build:{build.id}", "upstream")
            (folder / "lineage.json").write_text(json.dumps(graph.to_json()))
            (folder / "lineage.mmd").write_text(mermaid(graph), encoding="utf-8")
            _write_pipeline(build, folder / "pipeline")
            self._client.upload(run.artifact_uri, folder)

    def _claim(self, entry: BuildEntry, run: Run) -> Run:
        """Record the run. Of two processes that logged one build, the second deletes its own and takes the first's."""
        registry, ours = self._backend.registry, run.id
        if ours == entry.mlflow_run or not registry.builds.get(entry.id):  # a write would remake a deleted store
            return run
        with registry.transaction():
            current = registry.builds.get(entry.id)
            theirs = current.mlflow_run if current else None
            if theirs in (None, entry.mlflow_run, ours):
                registry.builds.set_run(entry.id, ours)
                return run
        winner: Run = self._client.call("get_run", theirs)
        self._client.call("delete_run", ours)
        return winner

    def _runs(self, condition: str, *, with_deleted: bool = False) -> list[Run]:
        return list(self._client.search("search_runs", self._id, condition, with_deleted))

    def _find(self) -> str | None:
        if not (found := self._client.call("find_experiment", EXPERIMENT)):
            return None
        if not found.is_active:
            raise MlflowError(
                f"MLflow's experiment '{EXPERIMENT}' has been deleted. Run `mlflow experiments restore -x {found.id}`."
            )
        return str(found.id)

    def _create(self) -> str:
        # A server has a place for artifacts, and so has each workspace.
        may_choose = self._client.location.is_database and "MLFLOW_WORKSPACE" not in self._client.environment
        location = (self._client.artifact_root / EXPERIMENT).as_uri() if may_choose else None
        try:
            return str(self._client.call("create_experiment", EXPERIMENT, location))
        except MlflowError as error:
            if error.code == "RESOURCE_ALREADY_EXISTS" and (made_by_another := self._find()):
                return made_by_another
            raise


def _built_at(build: Build) -> int:
    return int(datetime.fromisoformat(build.manifest.created_at).timestamp() * 1000)


# What a run holds. Only the artifacts grow with the number of features.


def params_of(build: Build) -> dict[str, str]:
    """The versions and fitted values that a build's run shows as params."""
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


def _metrics(manifest: Manifest) -> dict[str, int]:
    return {
        "features": len(manifest.names("feature")),
        "rows.source": manifest.source_rows,
        **{f"rows.{split}": count for split, count in manifest.rows.items()},
        **{f"row_changes.{step}": count for step, count in manifest.row_changes.items()},
    }


def _snapshots(manifest: Manifest) -> list[dict[str, str]]:
    return [
        dataset(
            str(read.source),
            read.snapshot.id,
            {"source": read.source.model_dump(), "snapshot": read.snapshot.id},
            read.snapshot.columns,
            read.snapshot.rows,
        )
        for read in manifest.sources.values()
    ]


def _write_parameters(build: Build, folder: Path) -> None:
    """Write every fitted value. Tables that are too many or too long share one archive, to be one upload."""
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
