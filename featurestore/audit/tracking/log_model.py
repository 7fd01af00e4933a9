"""Logging a user's model with the pipeline that feeds it, as one MLflow model."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import mlflow
import mlflow.sklearn
import skops.io
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.models.model import ModelInfo

from featurestore.audit.tracking.links import link
from featurestore.deployment.bundle import Bundle, bundle_of, modules_of, write_modules
from featurestore.deployment.pipeline import Inputs
from featurestore.deployment.predictor import FUNCTIONS, MODEL, WIRING
from featurestore.deployment.pyfunc import DATA, write_model
from featurestore.errors import StoreError, UnsuitableError, listed
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry

# Requirements that the pipeline's own cover. MLflow may also find this package, which PyPI does not have.
_NOT_REQUIRED = re.compile(r"(featurestore|mlflow)\s*([=<>~!@[;]|$)")


def log_model(
    backend: Backend,
    entry: BuildEntry,
    model: Any,
    name: str,
    flavor: ModuleType | None,
    registered_model_name: str | None,
    options: Mapping[str, Any],
) -> ModelInfo:
    bundle = bundle_of(backend.open(entry))
    Inputs(bundle)  # Refuse a set that cannot be served before anything is logged.
    features = _features_read(model, bundle)
    modules = modules_of(bundle.plan)
    if not (run := mlflow.active_run()):
        raise StoreError("there is no active MLflow run to log the model in. Use `with mlflow.start_run():`.")
    with tempfile.TemporaryDirectory(prefix="featurestore-") as scratch:
        _save(model, saved := Path(scratch, MODEL), flavor, options)
        has_proba = flavor in (None, mlflow.sklearn) and hasattr(model, "predict_proba")
        writer = SimpleNamespace(
            __name__="featurestore", save_model=partial(_write, bundle, modules, saved, features, has_proba)
        )
        # First, so that no model is ever registered without its lineage.
        link(backend, entry.id, run.info.run_id)
        try:
            logged: ModelInfo = Model.log(None, writer, name=name, registered_model_name=registered_model_name)
        except MlflowException as error:
            raise StoreError(f"MLflow could not log the model: {error.message}") from None
    return logged


def _features_read(model: Any, bundle: Bundle) -> list[str]:
    """The columns that the model was fitted on, as far as it remembers them."""
    features = list(bundle.plan.features)
    names = [str(name) for name in getattr(model, "feature_names_in_", features)]
    subject = f"build {bundle.index.build} of {bundle.index.set}"
    if unknown := [name for name in names if name not in bundle.plan.features]:
        raise UnsuitableError(
            f"the model was fitted on {listed(unknown)}, which {subject} does not give. Fit it on that build's `xy`."
        )
    if (count := getattr(model, "n_features_in_", len(names))) != len(names):
        raise UnsuitableError(
            f"the model was fitted on {count} columns, but {subject} gives {len(names)}. Fit it on that build's `xy`."
        )
    return names


def _save(model: Any, folder: Path, flavor: ModuleType | None, options: Mapping[str, Any]) -> None:
    defaults: dict[str, Any] = {}
    if (flavor := flavor or mlflow.sklearn) is mlflow.sklearn:
        if not hasattr(model, "fit"):
            raise UnsuitableError(
                f"a {type(model).__name__} is not a scikit-learn model. Name its `flavor`, such as mlflow.xgboost."
            )
        if options.get("serialization_format", "skops") == "skops":
            defaults = {"serialization_format": "skops", "skops_trusted_types": _stock_types(model)}
        # A model made of stock parts needs only scikit-learn, which MLflow would spend seconds finding out.
        if options.keys() <= {"pyfunc_predict_fn"}:
            defaults["pip_requirements"] = mlflow.sklearn.get_default_pip_requirements(include_skops=True)
    where = {"path": str(folder), **defaults, **options}
    try:
        if flavor is mlflow.pyfunc:
            flavor.save_model(python_model=model, **where)
        else:
            flavor.save_model(model, **where)
    except MlflowException as error:
        raise UnsuitableError(f"{flavor.__name__} could not save the model: {error.message}") from None
    if mlflow.pyfunc.FLAVOR_NAME not in Model.load(str(folder)).flavors:
        raise UnsuitableError(f"a {type(model).__name__} cannot predict. Log a model that has a `predict` method.")


def _stock_types(model: Any) -> list[str]:
    """The model's parts, such as trees, that skops loads only by name but that come from scikit-learn itself."""
    try:
        found = skops.io.get_untrusted_types(data=skops.io.dumps(model))
    except (TypeError, RecursionError) as error:
        raise UnsuitableError(
            f'skops could not save the model: {error} Pass serialization_format="cloudpickle" to pickle it.'
        ) from None
    return [name for name in found if name.startswith(("sklearn.", "numpy.", "scipy."))]


def _write(
    bundle: Bundle,
    modules: dict[Path, bytes],
    saved: Path,
    features: list[str],
    has_proba: bool,
    path: str,
    mlflow_model: Model,
) -> None:
    method = Model.load(str(saved)).flavors[mlflow.pyfunc.FLAVOR_NAME].get("predict_fn", "predict")
    lines = (saved / "requirements.txt").read_text(encoding="utf-8").splitlines()
    params = [{"name": "method", "type": "string", "default": "predict", "shape": None}] if has_proba else None
    write_model(
        bundle, Path(path), requirements=[line for line in lines if not _NOT_REQUIRED.match(line)], params=params
    )
    written = Model.load(path)
    mlflow_model.flavors, mlflow_model.signature = written.flavors, written.signature
    mlflow_model.metadata = written.metadata
    mlflow_model.save(str(Path(path, "MLmodel")))
    shutil.copytree(saved, Path(path, DATA, MODEL))
    write_modules(modules, Path(path, DATA, FUNCTIONS))
    wiring = {"features": features, "predicts_label": method == "predict"}
    Path(path, DATA, WIRING).write_text(json.dumps(wiring), encoding="utf-8")
