"""Writing a build's pipeline as an MLflow model. Nothing is pickled, and nothing is run to find out what it needs."""

import json
import platform
import shutil
import zipfile
from collections.abc import Iterable
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import mlflow.pyfunc
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, DataType, ParamSchema, Schema
from mlflow.types.schema import AnyType, Array

from featurestore.deployment import loader
from featurestore.deployment.bundle import Bundle, pack
from featurestore.deployment.bundling import bundle_of
from featurestore.deployment.inputs import Inputs
from featurestore.expr.nodes import Type
from featurestore.storage.build import Build

DATA = "data"
_CODE, _LOADER = "code", "featurestore_model"
# The serving code travels with the model: as a requirement, its name would fetch another project from PyPI.
_SHIPPED = ("artifacts", "compute", "deployment", "expr", "ingest", "serving")
_LIBRARIES = ("mlflow", "duckdb", "google-re2", "numpy", "pandas", "pyarrow", "pydantic", "scipy", "tzdata")
_TYPES: dict[Type, DataType | Array] = {
    "string": DataType.string,
    "int": DataType.long,
    "float": DataType.double,
    "bool": DataType.boolean,
    "date": DataType.datetime,
    "timestamp": DataType.datetime,
    "list": Array(DataType.string),
}


def save_model(build: Build, folder: Path) -> None:
    """Write a model whose `predict` gives the build's features. A set that cannot be served raises UnsuitableError."""
    outputs = Schema([ColSpec(_TYPES[column.type], name) for name, column in build.plan.features.items()])
    write_model(bundle_of(build), folder, Model(), outputs)


def write_model(
    bundle: Bundle,
    folder: Path,
    model: Model,
    outputs: Schema | None = None,
    requirements: Iterable[str] = (),
    params: ParamSchema | None = None,
) -> None:
    """Write the pipeline and what loads it, and describe them in `model`."""
    types = {field.name: field.type for field in Inputs(bundle).fields}
    pack(bundle, folder / DATA)
    _write_code(folder / _CODE)
    _write_environment(folder, requirements)
    # MLflow's own types refuse an integer for a float, a time with a zone and some NULLs. The pipeline checks.
    inputs = Schema([ColSpec(AnyType(), name) for name in types]) if types else None
    model.signature = ModelSignature(inputs, outputs, params)  # type: ignore[arg-type]  # None is its default
    described = {"build": bundle.index.build, "set": str(bundle.index.set), "inputs": types}
    model.metadata = (model.metadata or {}) | {"featurestore": described}
    mlflow.pyfunc.add_to_model(model, _LOADER, DATA, _CODE, conda_env="conda.yaml", python_env="python_env.yaml")
    # `model.save` would write this several times more slowly, which shows with thousands of columns.
    text = yaml.dump(model.to_dict(), Dumper=yaml.CSafeDumper)
    (folder / "MLmodel").write_text(text, encoding="ascii")


def _write_code(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    shutil.copyfile(loader.__file__, folder / f"{_LOADER}.py")
    package = Path(loader.__file__).parents[1]
    with zipfile.ZipFile(folder / loader.ARCHIVE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(chain(package.glob("*.py"), *((package / name).rglob("*.py") for name in _SHIPPED))):
            archive.write(path, path.relative_to(package.parent))


def _write_environment(folder: Path, more: Iterable[str]) -> None:
    pins = list(dict.fromkeys([*(f"{name}=={version(name)}" for name in _LIBRARIES), *more]))
    python = platform.python_version()
    environments = {
        "conda.yaml": {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]},
        "python_env.yaml": {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]},
    }
    (folder / "requirements.txt").write_text("\n".join(pins) + "\n", encoding="utf-8")
    for name, environment in environments.items():
        (folder / name).write_text(json.dumps(environment, indent=1), encoding="utf-8")  # JSON is YAML
