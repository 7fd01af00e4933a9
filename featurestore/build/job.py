"""A job: one piece of work that reads sources, and perhaps adds files to the store."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial, wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from featurestore.build.checks import failures
from featurestore.build.derived import Grid, as_known_at, frame_of
from featurestore.build.drops import leave_out_positions
from featurestore.build.pushed import PushedPart, pushed_parts, with_pushed, without_pushed
from featurestore.definitions.binder import Binder
from featurestore.definitions.graph import Graph
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.reading import DatabaseQuery
from featurestore.definitions.review import Review, review_set
from featurestore.definitions.validation import dump
from featurestore.definitions.version import Key, Version
from featurestore.engine.blanks import blank_rows
from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache
from featurestore.engine.local import LocalEngine
from featurestore.engine.protocol import Engine
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, StoreError, about
from featurestore.expr.nodes import Expr, column
from featurestore.hashing import content_hash
from featurestore.sources.origins import UserFile, in_turn
from featurestore.sources.snapshots import kept_snapshot, take_snapshot
from featurestore.storage.backend import Backend, sign
from featurestore.storage.erasures import Erasures
from featurestore.storage.files import CollectedError, Staging, StoredFile, leave_mark
from featurestore.storage.locations import code_folders, find_source
from featurestore.storage.manifest import REVISION, Manifest, Snapshot
from featurestore.storage.registry.events import Authorship
from featurestore.storage.registry.ingests import Ingest, Ingests
from featurestore.threads import Pending

P = ParamSpec("P")
T = TypeVar("T")
_ATTEMPTS = 3

log = logging.getLogger("featurestore")


class Cluster(Protocol):
    """The other machines, on which a job works when its engine is not the local one."""

    def each_file(self, job: "Job", work: Callable[[UserFile], T], files: Sequence[UserFile]) -> list[T]:
        """Run `work` on each of a source's files."""

    def open(self, job: "Job", frames: Sequence[Frame], definitions: Mapping[str, Expr]) -> Engine:
        """An engine on the rows of the first of `frames`. The others hold more columns of the same rows."""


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
    """A job sees one snapshot of each source from start to end, and changes nothing in the store until it commits.

    With `distribute`, it opens rows on the store's cluster, if there is one.
    """

    def __init__(self, backend: Backend, staging: Staging, resources: Resources, *, distribute: bool = False) -> None:
        self.backend = backend
        self.cluster: Cluster | None = backend.cluster
        self._distribute = distribute
        self.progress = backend.progress
        self.staging = staging
        self.resources = resources
        self.graph = Graph()
        self.graph.trusted = backend.settings.trusted
        # By source name, locations that are not registered yet.
        self.locations: dict[str, dict[str, Any]] = {}
        # Set an entry to make the job read that snapshot, rather than today's data.
        self.snapshots: dict[Key, Snapshot] = {}
        # By source name, the pushed rows that it reads. By default, they are those that the store holds.
        self.pushed: dict[str, list[PushedPart]] = {}
        self._ingests: dict[str, Ingest] = {}
        self._taken: dict[Key, Snapshot] = {}
        self._checked: set[Key] = set()
        self._opened: dict[tuple[Key, str], Frame] = {}
        self._reviews: dict[Key, Review] = {}

    @cached_property
    def erasures(self) -> Erasures:
        """The keys that its new snapshots leave out."""
        return Erasures(self.backend)

    @cached_property
    def signature(self) -> Pending[Authorship]:
        """Who is running the job. Git is asked in the background, from the first time that this is read."""
        return self.staging.waiting.start(sign)

    def load(self, keys: Iterable[Key]) -> None:
        """Add versions to the graph, with all that they read."""
        self.add(self.backend.registry.versions.upstream(keys))

    def add(self, versions: Iterable[Version]) -> None:
        """Add versions that have been read from the registry to the graph."""
        added = [self.graph.add(version) for version in versions]
        self.graph.folders = code_folders(self.backend, added) | self.graph.folders

    def read_as_built(self, manifest: Manifest) -> None:
        """Read the snapshots of a build, which passed their checks then, in place of today's data."""
        self.snapshots |= manifest.snapshots
        self.graph.as_of = manifest.as_of
        self._checked |= manifest.snapshots.keys()

    def review(self, layout: SetLayout) -> Review:
        """Refuse a set that cannot be built on this job's snapshots. Each set is reviewed once."""
        if (key := layout.key) not in self._reviews:
            snapshots, review = self.backend.reviews.get(key, ({}, None))
            if not review or self.graph.as_of or any(self.snapshot_of(each) != was for each, was in snapshots.items()):
                review = review_set(self.graph, SetLayout(self.graph, key), self.snapshot_of)
            self._reviews[key] = review
        return self._reviews[key]

    def hand_on(self, reviews: Mapping[Key, Review]) -> None:
        """Leave the reviews that a registration made for the builds that follow it, if their data is the same."""
        self.backend.reviews = {
            key: ({each: self.snapshots[each] for each in self.graph.closure([key]) if each in self.snapshots}, review)
            for key, review in reviews.items()
        }

    def source(self, short: str) -> Key:
        """The version of a source that a plan calls `name@hash`."""
        return next(key for key in (*self.snapshots, *self.graph) if key.kind == "source" and key.short == short)

    def versions_of(self, training_set: Key, source: Key) -> list[Key]:
        """`source`, then the other versions of it that a set reads through pinned features."""
        return list(
            dict.fromkeys([source, *(key for key in self.graph.closure([training_set]) if key[:2] == source[:2])])
        )

    def snapshot_of(self, source: Key) -> Snapshot:
        if source not in self.snapshots:
            self.backend.progress(f"Reading {source.name}", 0, 0)
            self.snapshots[source] = self._grid(source) if self.graph.inputs(source) else self._with_pushed(source)
            if (as_of := self.graph.as_of) and self.graph.source(source).time:
                whole, binder = self.snapshots[source], Binder(self.graph, self.snapshot_of)
                cut = partial(as_known_at, as_of, source, binder, whole, self.staging)
                self.snapshots[source] = self._remembered([source.hash, whole.id, as_of.isoformat()], cut)
        return self.snapshots[source]

    def files_of(self, source: Key) -> Snapshot:
        """A snapshot of today's files, query or frame, with no pushed rows."""
        if source not in self._taken:
            self._taken[source] = self._take(source)
        return self._taken[source]

    def pushed_to(self, name: str) -> list[PushedPart]:
        if name not in self.pushed:
            self.pushed[name] = pushed_parts(self.backend.registry, name)
        return self.pushed[name]

    def frame_of(self, source: Key) -> Frame:
        """A source's rows, with each column under its id in a plan."""
        snapshot = self.snapshot_of(source)
        if (key := (source, snapshot.id)) not in self._opened:
            self._opened[key] = frame_of(source, snapshot, self.staging)
        return self._opened[key]

    def rows_of(self, versions: Sequence[Key]) -> Frame:
        """The rows of the first of some versions of one source, with the columns of them all."""
        frame, *older = self._frames(versions)
        for each in older:
            columns = {id: column(id, type) for id, (_, type) in each.stored.items()}
            frame = frame.attach(Rows(each, {}, self.resources).collect(columns))
        return frame

    def open(self, versions: Sequence[Key], definitions: Mapping[str, Expr]) -> Engine:
        """An engine on `rows_of(versions)`. It computes other columns by `definitions`, which may also replace some."""
        engine: Engine
        if self.cluster and self._distribute:
            frames = [undefined(frame, definitions) for frame in self._frames(versions)]
            engine = self.cluster.open(self, frames, definitions)
        else:
            rows = undefined(self.rows_of(versions), definitions)
            engine = LocalEngine(rows, definitions, self.events_of, self.resources, must_match=True)
        if self.snapshot_of(versions[0]).erased:
            leave_out_positions(blank_rows(self.frame_of(versions[0])).nonzero()[0], engine)
        return engine

    def events_of(self, short: str) -> tuple[Frame, SortCache]:
        """A source's rows as history, once they have passed its checks."""
        self.check([source := self.source(short)])
        snapshot = self.snapshot_of(source)
        return self.frame_of(source), SortCache(self.backend.files.cache, snapshot.id, snapshot.file_rows, source.name)

    def check(self, sources: Iterable[Key]) -> None:
        """Refuse sources that fail their `checks`. The store remembers a snapshot that has passed."""
        failed = [failure for source in sources if source not in self._checked for failure in self._failures(source)]
        refuse_failed_checks(failed)

    @contextmanager
    def committing(self, needed: Iterable[StoredFile] = ()) -> Iterator[None]:
        """Run the block in the registry transaction that publishes the new files.

        It commits only if those, the `needed` ones and the snapshots of new frames are all in the store at that moment.
        """
        registry, staging = self.backend.registry, self.staging
        frames = [each for key, each in self.snapshots.items() if "data" in self.locations.get(key.name, ())]
        if staging.files.bucket:  # so that an erased key is not so much as uploaded
            self._refuse_if_erased_meanwhile()
        staging.flush()
        with registry.database.writing(undo=staging.withdraw):
            self._refuse_if_erased_meanwhile()
            registry.ingests.save(self._ingests)
            yield
            last = registry.events.last()
            staging.place([*needed, *(part.file for snapshot in frames for part in snapshot.files)])
        self._ingests.clear()
        self._opened.clear()  # their staged files have moved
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

    def _refuse_if_erased_meanwhile(self) -> None:
        if "erasures" in vars(self) and self.erasures.are_outdated():
            raise CollectedError("a key was erased while this command was running. Run it again.")

    def _frames(self, versions: Sequence[Key]) -> list[Frame]:
        rows = self.snapshot_of(versions[0]).rows
        for other in versions[1:]:
            if (count := self.snapshot_of(other).rows) != rows:
                raise DataError(
                    f"a pinned feature reads {self.graph[other]}, which has {count:,} rows, not the {rows:,} of "
                    f"{self.graph[versions[0]]}. Pin a later version."
                )
        return [self.frame_of(version) for version in versions]

    def _failures(self, source: Key) -> list[str]:
        """Pushed rows were checked as they arrived, and a file that repeats one must not fail `unique`."""
        snapshot, checks = without_pushed(self.snapshot_of(source)), self.graph.source(source).checks
        memo_key, failed = content_hash(["checks", source.hash, snapshot.id]), list[str]()
        if checks and not self.backend.registry.ingests.get(memo_key):
            binder, frame = Binder(self.graph, self.snapshot_of), frame_of(source, snapshot, self.staging)
            cluster = self.cluster if self._distribute else None
            rows = (
                cluster.open(self, [frame], {}) if cluster else LocalEngine(frame, {}, self.events_of, self.resources)
            )
            if snapshot.erased:
                leave_out_positions(blank_rows(frame).nonzero()[0], rows)
            for name, each in checks.items():
                values = binder.source_column(source, name)
                failed += failures(f"{source.name}.{name}", values, each, rows, binder.zone(source))
            if not failed:
                self._ingests[memo_key] = Ingest(learned=True, file=snapshot.files[-1].file.path)
        if not failed:
            self._checked.add(source)
        return failed

    def _with_pushed(self, source: Key) -> Snapshot:
        files, settings = self.files_of(source), self.graph.source(source)
        if not settings.time or not (parts := self.pushed_to(source.name)):
            return files
        inputs = [source.hash, files.id, *(part.file.path for part in parts)]
        with about(f"source '{source.name}'"):
            return self._remembered(inputs, partial(with_pushed, files, parts, settings, self.staging, self.resources))

    def _grid(self, source: Key) -> Snapshot:
        (events,) = self.graph.inputs(source)
        grid = Grid(source, self.graph, self.snapshot_of, self.events_of, self.staging, self.resources)
        inputs, memo = [source.hash, self.snapshot_of(events).id], _Memo(self._ingests, self.backend.registry.ingests)
        with about(f"source '{source.name}'"):
            snapshot = self._remembered(inputs, partial(grid.snapshot, {} if self.graph.as_of else memo))
        self._keep(memo, snapshot)
        return snapshot

    def _keep(self, memo: _Memo, snapshot: Snapshot) -> None:
        self._ingests |= {key: Ingest(learned=each, file=snapshot.files[0].file.path) for key, each in memo.items()}

    def _remembered(self, inputs: list[str], derive: Callable[[], Snapshot]) -> Snapshot:
        """A snapshot that `inputs` decide: the one that the store holds, or else a new one."""
        key = content_hash(["derived", REVISION, *inputs])
        known = (kept := self.backend.registry.ingests.get(key)) and Snapshot.model_validate(kept)
        if known and all(map(self.staging.has, known.stored_files())):
            return known
        snapshot = derive()
        self._ingests[key] = Ingest(learned=snapshot.model_dump(mode="json"), file=snapshot.files[-1].file.path)
        return snapshot

    def _take(self, source: Key) -> Snapshot:
        settings = self.graph.source(source)
        erased = self.erasures.of_source(source.name, settings.key)
        location = self.locations.get(source.name) or self.backend.registry.versions.head(source).location
        if "snapshot" in location:
            kept = Snapshot.model_validate(location["snapshot"])
            if kept.reading["settings"] != dump(settings.read_options()):
                raise DataError(
                    f"{self.graph[source]} reads its frame with other settings than the frame was last registered "
                    "with. Fetch one of its builds by id, or register the frame with those settings again."
                )
            return kept_snapshot(kept, self.staging)
        origin: object
        if "path" in location:
            origin = find_source(location, self.backend.settings.home)
        elif "url" in location:
            origin = DatabaseQuery(location["url"], settings.query or "")
        else:
            origin = location["data"]
        memo = _Memo(self._ingests, self.backend.registry.ingests)
        each_file = partial(self.cluster.each_file, self) if self.cluster else in_turn
        with about(f"source '{source.name}'"):
            options = settings.read_options()
            snapshot = take_snapshot(
                origin, options, self.staging, memo, self.resources, each_file, source.name, erased
            )
        self._keep(memo, snapshot)
        return snapshot


@contextmanager
def start_job(backend: Backend, *, distribute: bool = False) -> Iterator[Job]:
    settings, started = backend.settings, time.monotonic()
    backend.files.reach()
    try:
        with (
            backend.files.staging() as staging,
            Resources(staging.folder, settings.threads, settings.memory_limit) as resources,
        ):
            yield Job(backend, staging, resources, distribute=distribute)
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
    import duckdb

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


def undefined(rows: Frame, definitions: Mapping[str, Expr]) -> Frame:
    """`rows` without the stored columns that `definitions` replace, as a set's `settle` replaces its label."""
    return replace(rows, stored={id: each for id, each in rows.stored.items() if id not in definitions})


def refuse_failed_checks(failed: Sequence[str]) -> None:
    if failed:
        raise DataError("\n  ".join(["its checks failed.", *failed]))
