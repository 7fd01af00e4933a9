"""Finding the pipeline, and the publication, that a reference stands for."""

from functools import lru_cache

from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.reader import OnlineFeatures
from featurestore.deployment.online.stores import open_store
from featurestore.deployment.pipeline import Pipeline
from featurestore.errors import NotFoundError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry


def open_pipeline(backend: Backend, entry: BuildEntry) -> Pipeline:
    return Pipeline(bundle_of(backend.open(entry)))


def open_online(backend: Backend, reference: str, max_staleness: str | None) -> OnlineFeatures:
    """A set's bare name follows whichever build is published. Any other reference pins its build."""
    entry = backend.registry.builds.get(reference)
    name = entry.set.name if entry else backend.registry.versions.find(reference, "set").key.name
    pinned = None if reference == name else backend.find_build(reference).id

    @lru_cache(maxsize=1)
    def pipeline(build: str) -> Pipeline:
        if not (found := backend.registry.builds.get(build)):
            raise NotFoundError(
                f"'{name}' was published from build {build}, which this store lacks. "
                "Publish it from this store, and give each store a Redis database of its own."
            )
        return open_pipeline(backend, found)

    return OnlineFeatures(
        open_store(backend.settings, name),
        lambda published: pipeline(pinned or published or backend.find_build(name).id),
        max_staleness,
    )
