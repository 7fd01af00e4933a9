"""One piece of work that reads sources, and perhaps adds files to the store."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from featurestore.artifacts.files import Staging
from featurestore.artifacts.snapshot import Snapshot
from featurestore.backend import Backend
from featurestore.backend.locations import find_path, make_importable
from featurestore.compute.frame import Frame
from featurestore.compute.resources import Resources
from featurestore.definitions.graph import Graph
from featurestore.definitions.version import Key
from featurestore.errors import StoreError, about
from featurestore.ingest.options import Query
from featurestore.ingest.snapshots import take_snapshot
from featurestore.registry.ingests import Ingests


class _Memo(dict[str, Any]):
    """What this job has ingested, in front of what the registry remembers."""

    def __init__(self, stored: Ingests) -> None:
        self._stored = stored

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else self._stored.get(key)


class Job:
    """It sees one snapshot of each source from start to end, and changes nothing in the store until it commits."""

    def __init__(self, backend: Backend, staging: Staging, resources: Resources) -> None:
        self.backend = backend
        self.staging = staging
        self.resources = resources
        self.graph = Graph()
        # By source name, locations that are not registered yet.
        self.locations: dict[str, dict[str, Any]] = {}
        # Set an entry to make the job read that snapshot, rather than today's data.
        self.snapshots: dict[Key, Snapshot] = {}
        self._memo = _Memo(backend.registry.ingests)

    def load(self, keys: Iterable[Key]) -> None:
        """Add versions to the graph, with all that they read."""
        versions = self.backend.registry.versions
        for version in versions.upstream(keys):
            self.graph.add(version)
            if "function" in version.settings:
                make_importable(versions.head(version.key).location, self.backend.settings.home)

    def snapshot_of(self, source: Key) -> Snapshot:
        if source not in self.snapshots:
            self.backend.progress(f"Reading {source.name}", 0, 0)
            self.snapshots[source] = self._take(source)
        return self.snapshots[source]

    def frame_of(self, source: Key) -> Frame:
        """A source's rows, with each column under its id in a plan."""
        snapshot = self.snapshot_of(source)
        stored = {f"{source.short}.{name}": (name, type) for name, type in snapshot.columns.items()}
        return Frame.of_files([self.staging.path(part.file) for part in snapshot.files], stored)

    @contextmanager
    def committing(self) -> Iterator[None]:
        """Make the new files durable, then run the block in the registry transaction that publishes them."""
        self.staging.commit()
        with self.backend.registry.transaction():
            self.backend.registry.ingests.save(self._memo)
            yield
        self._memo.clear()

    def keep_ingests(self) -> None:
        """Keep any snapshot that had to be taken, for work that has nothing else to commit."""
        if self._memo:
            with self.committing():
                pass

    def _take(self, source: Key) -> Snapshot:
        settings = self.graph.source(source)
        location = self.locations.get(source.name) or self.backend.registry.versions.head(source).location
        if "snapshot" in location:
            return Snapshot.model_validate(location["snapshot"])
        origin: object
        if "path" in location:
            origin = find_path(location, self.backend.settings.home)
        elif "url" in location:
            origin = Query(location["url"], settings.query or "")
        else:
            origin = location["data"]
        with about(f"source '{source.name}'"):
            return take_snapshot(origin, settings.read_options(), self.staging, self._memo, self.resources)


@contextmanager
def start_job(backend: Backend) -> Iterator[Job]:
    settings = backend.settings
    try:
        with (
            backend.files.staging() as staging,
            Resources(staging.folder, settings.threads, settings.memory_limit) as resources,
        ):
            yield Job(backend, staging, resources)
    except OSError as error:
        raise StoreError(f"cannot use {error.filename or settings.home}: {error.strerror or error}.") from error
