"""Where `store.py` still finds these."""

from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.reader import open_online
from featurestore.deployment.pipeline import Pipeline
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry

__all__ = ["open_online", "open_pipeline"]


def open_pipeline(backend: Backend, entry: BuildEntry) -> Pipeline:
    return Pipeline(bundle_of(backend.open(entry)))
