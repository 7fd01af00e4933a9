"""Version control for ML features. Start with `FeatureStore`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from featurestore.build.contract import check_transform
    from featurestore.build.dataset import TrainingData
    from featurestore.definitions.objects import Feature, Source, TrainingSet
    from featurestore.deployment.pipeline import Pipeline
    from featurestore.errors import FeatureStoreError
    from featurestore.store import FeatureStore

__all__ = [
    "Feature",
    "FeatureStore",
    "FeatureStoreError",
    "Pipeline",
    "Source",
    "TrainingData",
    "TrainingSet",
    "check_transform",
]

# Imported on first use, so that a command or a served model pays only for what it needs.
_MODULES = {
    "Feature": "definitions.objects",
    "FeatureStore": "store",
    "FeatureStoreError": "errors",
    "Pipeline": "deployment.pipeline",
    "Source": "definitions.objects",
    "TrainingData": "build.dataset",
    "TrainingSet": "definitions.objects",
    "check_transform": "build.contract",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'featurestore' has no attribute '{name}'")
    return getattr(import_module(f"featurestore.{_MODULES[name]}"), name)
