"""What a build's run holds. Only the artifacts grow with the number of features."""

from __future__ import annotations

import json
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

from featurestore.audit.lineage.diagrams import mermaid
from featurestore.audit.lineage.graph import upstream
from featurestore.errors import FeatureStoreError
from featurestore.expr.nodes import ParamTable
from featurestore.expr.plan import map_tables
from featurestore.expr.values import as_json
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build, StoredTable
from featurestore.storage.manifest import Manifest

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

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
