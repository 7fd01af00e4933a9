"""A job: one piece of work that reads sources, and perhaps adds files to the store."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import duckdb

from featurestore.definitions.graph import Graph
from featurestore.definitions.reading import DatabaseQuery
from featurestore.definitions.validation import dump
from featurestore.definitions.version import Key
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache
from featurestore.engine.local import EventsOf, LocalEngine
from featurestore.engine.protocol import Engine
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, StoreError, about
from featurestore.expr.nodes import Expr, column
from featurestore.sources.origins import in_turn
from featurestore.sources.snapshots import take_snapshot
from featurestore.storage.backend import Backend
from featurestore.storage.files import CollectedError, Staging, StoredFile, leave_mark
from featurestore.storage.locations import find_path, make_importable
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry.ingests import Ingest, Ingests

P = ParamSpec("P")
T = TypeVar("T")
_ATTEMPTS = 3

log = logging.getLogger("featurestore")


class _Memo(dict[str, Any]):
    """What the taking of one snapshot has learned, in front of what the job and then the registry remember."""

    def __init__(self, unsaved: dict[str, Ingest], stored: Ingests) -> None:
        self._unsaved = unsaved
        self._stored = stored

    def get(self, key: str, default: Any = None, /) -> Any:
        if key in self:
            return self[key]
        return self._unsaved[key]["learned"] if key in self._unsaved else self._stored.get(key)


class Job:
    """It sees one snapshot of each source from start to end, and changes nothing in the store until it commits."""

    def __init__(self, backend: Backend, staging: Staging, resources: Resources) -> None:
        self.backend = backend
        self.cluster = backend.cluster
        self.progress = backend.progress
        self.staging = staging
        self.resources = resources
        self.graph = Graph()
        # By source name, locations that are not registered yet.
        self.locations: dict[str, dict[str, Any]] = {}
        # Set an entry to make the job read that snapshot, rather than today's data.
        self.snapshots: dict[Key, Snapshot] = {}
        self._ingests: dict[str, Ingest] = {}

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
    def committing(self, needed: Iterable[StoredFile] = ()) -> Iterator[None]:
        """Run the block in the registry transaction that publishes the new files.

        It commits only if those, the `needed` ones and the snapshots of new frames are all in the store at that moment.
        """
        registry, staging = self.backend.registry, self.staging
        frames = [each for key, each in self.snapshots.items() if "data" in self.locations.get(key.name, ())]
        staging.flush()
        with registry.database.writing(undo=staging.withdraw):
            registry.ingests.save(self._ingests)
            yield
            last = registry.events.last()
            staging.place([*needed, *(part.file for snapshot in frames for part in snapshot.files)])
        self._ingests.clear()
        staging.finish()
        if last:
            with suppress(OSError, StoreError):  # the work is published, and must not be reported as failed
                leave_mark(staging.files, last.chain)

    def keep_ingests(self) -> None:
        """Keep any snapshot that had to be taken, for work that has nothing else to commit.

        That only saves time later, so a store that cannot be written to does without.
        """
        if self._ingests:
            with suppress(OSError, StoreError), self.committing():
                pass

    def _take(self, source: Key) -> Snapshot:
        settings = self.graph.source(source)
        location = self.locations.get(source.name) or self.backend.registry.versions.head(source).location
        if "snapshot" in location:
            kept = Snapshot.model_validate(location["snapshot"])
            if kept.reading["settings"] != dump(settings.read_options()):
                raise DataError(
                    f"{self.graph[source]} reads its frame with other settings than the frame was last registered "
                    "with. Fetch one of its builds by id, or register the frame with those settings again."
                )
            return kept
        origin: object
        if "path" in location:
            origin = find_path(location, self.backend.settings.home)
        elif "url" in location:
            origin = DatabaseQuery(location["url"], settings.query or "")
        else:
            origin = location["data"]
        memo = _Memo(self._ingests, self.backend.registry.ingests)
        each_file = partial(self.cluster.each_file, self) if self.cluster else in_turn
        with about(f"source '{source.name}'"):
            snapshot = take_snapshot(origin, settings.read_options(), self.staging, memo, self.resources, each_file)
        self._ingests |= {key: Ingest(learned=each, file=snapshot.files[-1].file.path) for key, each in memo.items()}
        return snapshot


@contextmanager
def start_job(backend: Backend) -> Iterator[Job]:
    settings, started = backend.settings, time.monotonic()
    backend.files.reach()
    try:
        with (
            backend.files.staging() as staging,
            Resources(staging.folder, settings.threads, settings.memory_limit) as resources,
        ):
            yield Job(backend, staging, resources)
    except Exception as error:
        if meaning := _meaning_of(error, backend, started):
            raise meaning from None
        raise


def surviving_gc(work: Callable[P, T]) -> Callable[P, T]:
    """Make a function that runs a job start again if gc frees a file that the job was reusing."""

    @wraps(work)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_ATTEMPTS - 1):
            with suppress(CollectedError):
                return work(*args, **kwargs)
            log.info("Files that were being reused have been freed. Starting again.")
        return work(*args, **kwargs)

    return run


def _meaning_of(error: Exception, backend: Backend, started: float) -> BaseException | None:
    """What to raise for a failure that came from outside the job, under whichever library's name it arrived."""
    settings, reason = backend.settings, str(error).partition("\n")[0]
    if isinstance(error, RuntimeError) and reason == "Query interrupted":  # all that DuckDB leaves of Ctrl-C
        return KeyboardInterrupt()
    if file := backend.files.vanished(started):
        return CollectedError.of(file)
    if isinstance(error, OSError):
        return StoreError(f"cannot use {error.filename or settings.home}: {error.strerror or error}.")
    if isinstance(error, duckdb.IOException):
        return StoreError(f"cannot use {settings.home}: {reason}.")
    if isinstance(error, duckdb.OutOfMemoryException):
        return StoreError(f"{reason}. Raise the setting 'memory_limit', or make room on the disk of {settings.home}.")
    return None


# Opens the rows of the first of some versions of one source, given the definitions and the sources of their history.
OpenEngine = Callable[[Job, Sequence[Key], Mapping[str, Expr], Sequence[Key]], Engine]


def open_locally(job: Job, own: Sequence[Key], definitions: Mapping[str, Expr], sources: Sequence[Key]) -> LocalEngine:
    return LocalEngine(own_frame(job, own), definitions, events_of(job, sources), job.resources, must_match=True)


def older_frames(job: Job, sources: Sequence[Key]) -> list[Frame]:
    """The same rows as the first of some versions of one source has, as the others read them for pinned features."""
    rows, others = job.snapshot_of(sources[0]).rows, dict.fromkeys(key for key in sources if key != sources[0])
    for other in others:
        if (count := job.snapshot_of(other).rows) != rows:
            raise DataError(
                f"a pinned feature reads {job.graph[other]}, which has {count:,} rows, not the {rows:,} of "
                f"{job.graph[sources[0]]}. Pin a later version."
            )
    return [job.frame_of(other) for other in others]


def own_frame(job: Job, sources: Sequence[Key]) -> Frame:
    """The rows of the first of some versions of one source, with the columns of them all."""
    frame = job.frame_of(sources[0])
    for older in older_frames(job, sources):
        columns = {id: column(id, type) for id, (_, type) in older.stored.items()}
        frame = frame.attach(Rows(older, {}, job.resources).collect(columns))
    return frame


def events_of(job: Job, sources: Sequence[Key]) -> EventsOf:
    by_name = {key.short: key for key in sources}

    def events(source: str) -> tuple[Frame, SortCache]:
        key = by_name[source]
        return job.frame_of(key), SortCache(job.backend.files.cache, job.snapshot_of(key).id)

    return events
