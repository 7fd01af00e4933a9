"""Writing a build's pipeline as an MLflow model. Nothing is pickled, and MLflow itself is not imported."""

import json
import platform
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from featurestore.deployment import loader
from featurestore.deployment.bundle import Bundle, bundle_of, pack
from featurestore.deployment.pipeline import PipelineInputs
from featurestore.engine.model_frames import model_names
from featurestore.expr.nodes import Type
from featurestore.expr.vectors import METHODS, vectors_behind
from featurestore.storage.build import Build

# One column or parameter of a signature, as the file `MLmodel` holds it.
Spec = Mapping[str, Any]

DATA = "data"
_CODE, _LOADER = "code", "featurestore_model"
# The serving code travels with the model: as a requirement, its name would fetch another project from PyPI.
_SHIPPED = ("definitions", "deployment", "engine", "expr", "expr/ops", "sources", "storage")
_LIBRARIES = ("mlflow", "duckdb", "google-re2", "numpy", "pandas", "pyarrow", "pydantic", "scipy", "tzdata")
_TYPES: dict[Type, Spec] = {
    "string": {"type": "string"},
    "int": {"type": "long"},
    "float": {"type": "double"},
    "bool": {"type": "boolean"},
    "date": {"type": "datetime"},
    "timestamp": {"type": "datetime"},
    "list": {"type": "array", "items": {"type": "string"}},
}


def save_model(build: Build, folder: Path) -> None:
    """Write a model whose `predict` gives the build's features. A set that cannot be served raises UnsuitableError."""
    features, names = build.plan.features, model_names(build.plan.features)
    outputs = [{**_TYPES[each.type], "name": names[name], "required": True} for name, each in features.items()]
    write_model(bundle_of(build), folder, outputs=outputs)


def write_model(
    bundle: Bundle,
    folder: Path,
    *,
    outputs: Sequence[Spec] | None = None,
    requirements: Iterable[str] = (),
    params: Sequence[Spec] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write the pipeline, the code that loads it, its requirements, and the file `MLmodel` that describes them."""
    types = {field.name: field.type for field in PipelineInputs(bundle).fields}
    pack(bundle, folder / DATA)
    _write_code(folder / _CODE)
    vectors = vectors_behind(bundle.plan.features.values(), bundle.plan.definitions(new_rows=True))
    _write_environment(folder, requirements, {name for each in vectors for name in METHODS[each.method].libraries})
    # MLflow's own types refuse an integer for a float, a time with a zone and some NULLs. The pipeline checks.
    inputs = [{"type": "any", "name": name, "required": True} for name in types]
    signature = {"inputs": inputs, "outputs": outputs, "params": params}
    flavor = {
        "loader_module": _LOADER,
        "data": DATA,
        "code": _CODE,
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": platform.python_version(),
    }
    origin = {"build": bundle.index.build, "set": str(bundle.index.set), "inputs": types}
    model = {
        "flavors": {"python_function": flavor},
        "mlflow_version": version("mlflow"),
        "signature": {part: json.dumps(specs) if specs else None for part, specs in signature.items()},
        "metadata": {**(metadata or {}), "featurestore": origin},
    }
    yaml = YAML(typ="safe", pure=True)
    # MLflow reads YAML 1.1, in which a bare `yes` or `1:30` is not text.
    yaml.version, yaml.default_flow_style, yaml.allow_unicode = (1, 1), False, False
    yaml.width = 2**31  # a line that is folded just after a backslash would be read back with a space there
    yaml.dump(model, folder / "MLmodel")


def _write_code(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    shutil.copyfile(loader.__file__, folder / f"{_LOADER}.py")
    package = Path(loader.__file__).parents[1]
    with zipfile.ZipFile(folder / loader.ARCHIVE, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in sorted(chain(package.glob("*.py"), *((package / name).glob("*.py") for name in _SHIPPED))):
            archive.write(path, path.relative_to(package.parent))


def _write_environment(folder: Path, requirements: Iterable[str], more: Iterable[str]) -> None:
    """Pin the libraries that any pipeline needs and `more`, but not those that the caller's `requirements` name."""
    given = list(dict.fromkeys(requirements))
    named = {re.split(r"[^\w.-]", line)[0].lower().replace("_", "-") for line in given}
    pins = [*(f"{name}=={version(name)}" for name in (*_LIBRARIES, *sorted(more)) if name not in named), *given]
    python = platform.python_version()
    environments = {
        "conda.yaml": {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]},
        "python_env.yaml": {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]},
    }
    (folder / "requirements.txt").write_text("\n".join(pins) + "\n", encoding="utf-8")
    for name, environment in environments.items():
        (folder / name).write_text(json.dumps(environment, indent=1), encoding="utf-8")  # JSON is YAML
