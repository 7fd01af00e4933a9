"""Logging a user's model with the pipeline that feeds it, as one MLflow model."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import mlflow
import mlflow.sklearn
import skops.io
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.models.model import ModelInfo

from featurestore.audit.tracking import locations
from featurestore.audit.tracking.client import LONG_SECONDS, Client, upload_seconds
from featurestore.audit.tracking.links import active_run, link
from featurestore.deployment.bundle import Bundle, bundle_of, modules_of, write_modules
from featurestore.deployment.pipeline import PipelineInputs
from featurestore.deployment.predictor import FUNCTIONS, MODEL, WIRING
from featurestore.deployment.pyfunc import DATA, write_model
from featurestore.engine.model_frames import model_names
from featurestore.errors import StoreError, UnsuitableError, listed
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry

# Requirements that the pipeline's own cover. MLflow may also find this package, which PyPI does not have.
_NOT_REQUIRED = re.compile(r"(featurestore|mlflow)\s*([=<>~!@[;]|$)")
# Where a fitted model keeps its columns' names: scikit-learn, LightGBM's Booster, XGBoost's, and CatBoost.
_NAMES = ("feature_names_in_", "feature_name", "feature_names", "feature_names_")
# The names that LightGBM and CatBoost make up for the columns of an array.
_NUMBERED = re.compile(r"(Column_)?\d+")


def log_model(
    backend: Backend,
    entry: BuildEntry,
    model: Any,
    name: str,
    flavor: ModuleType | None,
    registered_model_name: str | None,
    options: Mapping[str, Any],
) -> ModelInfo:
    """Save the model with the build's pipeline in front of it, link the active run, and log the two as one."""
    bundle = bundle_of(backend.open(entry))
    PipelineInputs(bundle)  # Refuse a set that cannot be served before anything is logged.
    features = _features_read(model, bundle)
    modules = modules_of(bundle.plan)
    if not (run_id := active_run()):
        raise StoreError("there is no active MLflow run to log the model in. Use `with mlflow.start_run():`.")
    with tempfile.TemporaryDirectory(prefix="featurestore-") as scratch:
        _save(model, saved := Path(scratch, MODEL), flavor, options)
        has_proba = flavor in (None, mlflow.sklearn) and hasattr(model, "predict_proba")
        _wrap(saved, whole := Path(scratch, "whole"), bundle, features, has_proba=has_proba)
        write_modules(modules, whole / DATA / FUNCTIONS)
        link(backend, entry.id, run_id)  # first, so that no model is ever registered without its lineage
        client = Client(backend, locations.of_users_runs())
        client.call("get_run", run_id)  # a silent server shows here, and not at the end of the time for an upload
        registry, seconds = locations.of_models(client.location).uri, LONG_SECONDS + upload_seconds(*whole.rglob("*"))
        logged: ModelInfo = client.call(
            "log_model", run_id, whole, name, registry, registered_model_name, seconds=seconds
        )
    return logged


def _features_read(model: Any, bundle: Bundle) -> dict[str, str]:
    """The build's columns that the model was fitted on, in the model's order, each with the model's name for it."""
    by_own_name = model_names(bundle.plan.features)
    features, subject = list(by_own_name.values()), f"build {bundle.index.build} of {bundle.index.set}"
    names, count = _names_and_count(model)
    is_numbered = all(_NUMBERED.fullmatch(name) and name not in features for name in names)
    if is_numbered:  # it was fitted on an array, so only the number of its columns can be checked
        if count not in (0, len(features)):
            raise UnsuitableError(
                f"the model was fitted on {count} columns, but {subject} gives {len(features)}. "
                "Fit it on that build's `xy`."
            )
        return {name: name for name in features}
    as_in_xy = {name.replace(" ", "_") if _is_lightgbm(model) else name: name for name in features}
    spelled = by_own_name | as_in_xy  # a model may have been fitted on `to_pandas`, which keeps the table's names
    if unknown := [name for name in names if name not in spelled]:
        raise UnsuitableError(
            f"the model was fitted on {listed(unknown)}, which {subject} does not give. Fit it on that build's `xy`."
        )
    return {spelled[name]: name for name in names}


def _names_and_count(model: Any) -> tuple[list[str], int]:
    """What a model remembers of the columns that it was fitted on: their names or none, and their number or 0."""
    for attribute in _NAMES:
        names = getattr(model, attribute, None)
        if (names := names() if callable(names) else names) is not None:
            return [str(name) for name in names], len(names)
    return [], model.num_features() if hasattr(model, "num_features") else getattr(model, "n_features_in_", 0)


def _is_lightgbm(model: Any) -> bool:
    """Whether the columns go straight to LightGBM, which writes `_` for each space in their names."""
    if steps := getattr(model, "steps", None):
        return _is_lightgbm(steps[0][1])
    if hasattr(model, "best_estimator_"):
        return _is_lightgbm(model.best_estimator_)
    return any(each.__module__.startswith("lightgbm.") for each in type(model).__mro__)


def _save(model: Any, folder: Path, flavor: ModuleType | None, options: Mapping[str, Any]) -> None:
    defaults: dict[str, Any] = {}
    # By name, since `mlflow.sklearn` is a stand-in until its first use, and the module itself afterwards.
    if (flavor := flavor or mlflow.sklearn).__name__ == "mlflow.sklearn":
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
        if flavor.__name__ == "mlflow.pyfunc":
            flavor.save_model(python_model=model, **where)
        else:
            flavor.save_model(model, **where)
    except MlflowException as error:
        raise UnsuitableError(f"{flavor.__name__} could not save the model: {error.message}") from None
    if mlflow.pyfunc.FLAVOR_NAME not in Model.load(str(folder)).flavors:
        raise UnsuitableError(f"a {type(model).__name__} cannot predict. Log a model that has a `predict` method.")


def _stock_types(model: Any) -> list[str]:
    """The model's parts, such as trees, that skops loads only by name but that come from scikit-learn itself.

    Its boosting wraps one of its own functions in a `partial` when it is given categories.
    """
    try:
        found = skops.io.get_untrusted_types(data=skops.io.dumps(model))
    except (TypeError, RecursionError) as error:
        raise UnsuitableError(
            f'skops could not save the model: {error} Pass serialization_format="cloudpickle" to pickle it.'
        ) from None
    return [name for name in found if name.startswith(("sklearn.", "numpy.", "scipy.")) or name == "functools.partial"]


def _wrap(saved: Path, folder: Path, bundle: Bundle, features: dict[str, str], *, has_proba: bool) -> None:
    """Write a model that runs the pipeline, and then the `saved` one. It keeps that one's requirements and metadata."""
    inner = Model.load(str(saved))
    lines = (saved / "requirements.txt").read_text(encoding="utf-8").splitlines()
    requirements = [line for line in lines if not _NOT_REQUIRED.match(line)]
    params = [{"name": "method", "type": "string", "default": "predict", "shape": None}] if has_proba else None
    write_model(bundle, folder, requirements=requirements, params=params, metadata=inner.metadata)
    for constraints in saved.glob("constraints.txt"):  # MLflow gathers there whatever `-c` lines name
        shutil.copy(constraints, folder)
    shutil.move(saved, folder / DATA / MODEL)
    method = inner.flavors[mlflow.pyfunc.FLAVOR_NAME].get("predict_fn", "predict")
    wiring = {"features": list(features), "names": list(features.values()), "predicts_label": method == "predict"}
    (folder / DATA / WIRING).write_text(json.dumps(wiring), encoding="utf-8")
