"""The steps of `erase`, in an order that lets a run which was cut short be repeated.

1. Record the key's hash, and rewrite frames and pushed rows. From here on no job can commit the key.
2. Rewrite each build, in a commit of its own.
3. Delete the old files, and clean the caches, the online store and MLflow.
4. Record that it is finished, which other machines take as the sign to clean up too.
"""

import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from featurestore.audit.erasure.builds import BuildEraser, SnapshotEraser
from featurestore.audit.erasure.plans import EntityKey, texts_in
from featurestore.audit.tracking import backlog
from featurestore.audit.tracking.erased import erase_from_runs
from featurestore.audit.tracking.links import models_of
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.definitions.version import Head, Key, Version
from featurestore.deployment.online.erased import erase_logs, erase_online, erase_pushed
from featurestore.errors import DataError, DefinitionError, UnsuitableError, counted, listed
from featurestore.expr.nodes import Type
from featurestore.expr.values import as_type, local_times, plain
from featurestore.names import fold
from featurestore.storage.backend import Backend, sign
from featurestore.storage.erasures import (
    BEGUN,
    FINISHED,
    REWRITTEN,
    ErasedKeys,
    Erasures,
    note_heeded,
    spelling,
    unheeded,
)
from featurestore.storage.files import AREAS, CollectedError, abandoned, remove_scratch
from featurestore.storage.gc import Needs, collect
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event


@dataclass(frozen=True)
class ErasedBuild:
    """What was taken out of one build."""

    build: str
    set: str
    rows: int
    # The fitted entries that were the entity's own, such as its line in a table of means.
    entries: int
    # The columns in which other rows had seen the erased ones, and now have other values.
    recomputed: list[str]


@dataclass
class Erasure:
    """What `FeatureStore.erase` removed or, in a dry run, would remove. It does not hold the key."""

    source: str
    dry_run: bool
    # The key's rows in the snapshot of the source that had most.
    rows: int = 0
    builds: list[ErasedBuild] = field(default_factory=list)
    # The path of each file of a snapshot that was rewritten, and of the file that takes its place.
    snapshots: dict[str, str] = field(default_factory=dict)
    # The pushed rows, request logs and publications that were cleaned.
    online: list[str] = field(default_factory=list)
    mlflow_runs: list[str] = field(default_factory=list)
    # What may still hold the entity's data, and is for you to see to.
    not_reached: list[str] = field(default_factory=list)


@surviving_gc
def erase(backend: Backend, source: str, key: object, message: str, *, dry_run: bool) -> Erasure:
    version = backend.registry.versions.head(backend.registry.versions.find(source, "source").key).version
    done = Erasure(version.key.name, dry_run)
    backlog.wait(backend)  # so that no build is being copied to MLflow while it is rewritten
    with start_job(backend) as job:
        work = _Eraser(job, version, key, message, done)
        work.begin()
        done.online = erase_pushed(backend, done.source, [work.hashed], dry_run=dry_run)
        for number, entry in enumerate(entries := work.builds()):
            backend.progress("Erasing from builds", number, len(entries))
            work.rewrite(entry)
    if not dry_run:
        _delete_old_files(backend, work.sources)
    names = {key.name for key in work.sets}
    done.online += erase_logs(backend, done.source, names, [work.hashed], dry_run=dry_run)
    done.online += erase_online(backend, done.source, names, dry_run=dry_run)
    changing = {each.build for each in done.builds} if dry_run else None
    done.mlflow_runs, unreached_runs = erase_from_runs(backend, work.sets, changing=changing)
    done.not_reached = list(dict.fromkeys([*done.not_reached, *unreached_runs, *work.beyond_reach()]))
    if not dry_run:
        work.finish()
    return done


def catch_up(backend: Backend, finished: Event) -> None:
    """Clean this machine's folder after erasures that were run on others. `finished` is the last one's event."""
    files, erasures = backend.files, Erasures(backend)
    if copies := [path for area in AREAS for path in files.home.glob(f"{area}/*")] if files.bucket else []:
        (needs := Needs(backend, ())).refresh()
        for path in copies:
            if path.relative_to(files.home).as_posix() not in needs.paths:
                path.unlink(missing_ok=True)
    _clear_caches(backend)
    for name, last in {event.name: event for event in backend.registry.events.of_action(FINISHED)}.items():
        (sources, sets), keys = _readers_of(backend, name), erasures.of_source(name)
        erase_from_runs(backend, sets, only_here=True)
        erase_logs(backend, name, names := {key.name for key in sets}, keys)
        if backend.settings.online in (None, "embedded"):  # a shared online store has been cleaned already
            if erase_pushed(backend, name, keys):
                _delete_old_files(backend, sources)
            erase_online(backend, name, names, before=last)
    note_heeded(backend, finished)


class _Eraser:
    """One run of `erase`. In a dry run it does all the same work in its staging folder, and commits none of it."""

    def __init__(self, job: Job, version: Version, key: object, message: str, done: Erasure) -> None:
        self._job, self._version, self._message, self._done = job, version, message, done
        self._backend, self._registry, self._erasures = job.backend, job.backend.registry, Erasures(job.backend)
        self._signature = sign()
        job.load([version.key])
        self._settings = job.graph.source(version.key)
        self.sources, self.sets = _readers_of(job.backend, version.key.name)
        self._key = self._parsed(key)
        if self._key.is_in(message):
            raise DataError("the message holds the key, and the audit log would keep it. Give a ticket's number, say.")
        earlier = self._erasures.events
        secret = self._erasures.key_of(earlier[0]).secret if earlier else secrets.token_hex(16)
        hashed = ErasedKeys(columns=self._settings.key, secret=secret)
        self.hashed = hashed.model_copy(update={"digests": frozenset([hashed.digest(self._key.parts)])})
        self._snapshots = SnapshotEraser(job, self.sources, self._key, self.hashed)
        # Erasures are numbered from 1, and a run that repeats one keeps its number.
        same = (n for n, e in enumerate(earlier) if e.name == done.source and self._erasures.key_of(e) == self.hashed)
        self._number = next(same, len(earlier)) + 1

    def _parsed(self, given: object) -> EntityKey:
        """The key, with each part in the type of its column."""
        name, columns = self._version.key.name, self._settings.key
        if self._settings.keys_of:
            raise DefinitionError(f"source '{name}' is a grid. Erase the key from '{self._settings.keys_of}'.")
        if not columns:
            raise DefinitionError(f"source '{name}' has no `key`. Set it to the column that identifies an entity.")
        if isinstance(given, Mapping):
            by_name = {fold(str(column)): part for column, part in given.items()}
            given = [by_name.get(fold(column)) for column in columns] if len(given) == len(columns) else []
        parts = [plain(part) for part in (given if isinstance(given, list | tuple) else [given])]
        if len(parts) != len(columns) or any(part is None or part != part for part in parts):
            raise DataError(f"the key of source '{name}' is {listed(columns)}. Give one value for each, in that order.")
        types = {fold(column): type for column, type in (self._newest.columns if self._newest else {}).items()}
        for at, column in enumerate(columns):
            try:
                with local_times(self._settings.timezone):
                    parts[at] = _as_column_type(parts[at], types.get(fold(column), "string"))
            except (ValueError, UnsuitableError):
                raise DataError(
                    f"{name}.{column} is of type {types[fold(column)]}, and {parts[at]!r:.60} is not. Check the key."
                ) from None
        return EntityKey(tuple(parts))

    @cached_property
    def _newest(self) -> Snapshot | None:
        """The source's last snapshot, or today's if no build has read it. It may be out of this machine's reach."""
        for entry in reversed(self._registry.builds.all()):
            if entry.set in self.sets:
                found = self._backend.open(entry).manifest.snapshots.items()
                return next(snapshot for key, snapshot in found if key.name == self._version.key.name)
        with start_job(self._backend) as job:
            job.load([self._version.key])
            try:
                return job.snapshot_of(self._version.key)
            except DataError:
                return None

    def begin(self) -> None:
        versions, head = self._registry.versions, self._registry.versions.head(self._version.key)
        new, needed = head, []
        if "snapshot" in head.location:
            frame, _ = self._snapshots.run(head.version.key, Snapshot.model_validate(head.location["snapshot"]))
            frame = frame.model_copy(update={"erased": True})  # even if only the rows pushed after it have the key
            new = replace(head, location=head.location | {"snapshot": frame.model_dump(mode="json")})
            needed = frame.stored_files()
        self._note_snapshots()
        if self._done.dry_run or self._number <= len(self._erasures.events):
            return
        record = self._job.staging.add_json("erasures", self.hashed.model_dump_json())
        event = self._event(BEGUN, {"erasure": self._number, "record": record.model_dump()})
        with self._job.committing(needed):
            if versions.head(self._version.key) != head or self._erasures.are_outdated():
                raise CollectedError(f"source '{self._done.source}' changed meanwhile. Run the command again.")
            versions.save([new])
            self._registry.events.append([event])

    def builds(self) -> list[BuildEntry]:
        """Those that read the source, and those that may share a file with one that does."""
        versions = self._registry.versions
        beside = {each.key.name for each in versions.upstream(self.sets) if each.key.kind == "source"}
        keys = [each.key for each in versions.history("source") if each.key.name in beside]
        sets = {each.key for each in versions.downstream(keys)}
        return [entry for entry in self._registry.builds.all() if entry.set in sets]

    def rewrite(self, entry: BuildEntry) -> None:
        job, done, build = self._job, self._done, self._backend.open(entry)
        new = BuildEraser(self._snapshots, build, f"erased{self._number}").run()
        self._note_snapshots()
        done.not_reached += [f"in build {entry.id}, {what}" for what in new.not_reached]
        if (manifest := new.manifest) == build.manifest:
            return
        if new.held:
            done.builds.append(ErasedBuild(entry.id, str(manifest.set), new.rows, new.entries, new.recomputed))
        if done.dry_run:
            return
        file = job.staging.add_json("manifests", manifest.model_dump_json(indent=1))
        details = {"erasure": self._number, "source": done.source, "rows": new.rows}
        details |= {"replaces": build.manifest_file.sha256, "manifest": file.sha256}
        event = entry.event(REWRITTEN, self._signature, details, self._message)
        with job.committing(manifest.files()):
            if not (current := self._registry.builds.get(entry.id)) or current.manifest != entry.manifest:
                raise CollectedError(f"build {entry.id} changed meanwhile. Run the command again.")
            self._registry.builds.redirect(entry.id, file.model_dump(), manifest.rows, reusable=not manifest.erased)
            self._registry.events.append([event])

    def finish(self) -> None:
        self._registry.database.vacuum()
        details = {"erasure": self._number, "rows": self._done.rows, "builds": len(self._done.builds)}
        with self._registry.transaction():
            is_clean = not unheeded(self._backend)  # of other machines' erasures
            self._registry.events.append([self._event(FINISHED, details)])
            finished = self._registry.events.of_action(FINISHED)[-1]
        if is_clean:
            note_heeded(self._backend, finished)

    def beyond_reach(self) -> Iterator[str]:
        """What can hold the entity's data, and is not the store's to change."""
        registry, name = self._registry, self._done.source
        location = registry.versions.head(self._version.key).location
        if place := location.get("path") or ("url" in location and "its database"):
            yield f"the source's own data, in {place}"
        for head in registry.versions.heads("source"):
            if self._has_the_same_key(head):
                yield f"source '{head.version.key.name}', which has the same key: erase it there too"
        links = registry.runs.of_builds(self._builds_that_held())
        models = models_of(self._backend, {link.build_id for link in links}) if links else {}
        yield from (f"model {model}" for each in models.values() for model in each)
        yield from (f"run {link.uri} and its models, which were trained on build {link.build_id}" for link in links)
        for each in registry.versions.downstream(v.key for v in registry.versions.history("source", name)):
            if any(map(self._key.is_in, texts_in(each.settings))):
                yield f"the definition of {each.key.kind} {each}, whose text may hold the key"
        if count := sum(self._key.is_in(event.message) for event in registry.events.all()):
            yield f"{counted(count, 'message')} in the audit log, whose text may hold the key"
        if self._backend.is_shared:
            yield "other machines' folders, until each next runs a command, and the database's own logs"
        if bucket := self._backend.files.bucket:
            yield f"old versions of objects, if {bucket.url} keeps them"
        yield "exported tables, saved pipelines and reports, open drafts, running servers' memory, and backups"

    def _has_the_same_key(self, head: Head) -> bool:
        name, key = head.version.key.name, head.version.settings.get("key", ())
        if name in self.sources or not self.hashed.columns_among([key] if isinstance(key, str) else key):
            return False
        return not any(keys.holds(self._key.parts) for keys in self._erasures.of_source(name))

    def _builds_that_held(self) -> set[str]:
        """The builds that lost something in this run or an earlier one, and those that are gone and so may have."""
        events, stored = self._registry.events, {entry.id for entry in self._registry.builds.all()}
        rewritten = {event.name for event in events.of_action(REWRITTEN) if event.details["erasure"] == self._number}
        built = {e.name for e in events.of_action("built") if ("set", e.details["set"], e.hash) in self.sets}
        return {each.build for each in self._done.builds} | (rewritten & built) | (built - stored)

    def _note_snapshots(self) -> None:
        done, snapshots = self._done, self._snapshots
        done.rows, done.snapshots = snapshots.most_rows, snapshots.redirects
        done.not_reached = list(dict.fromkeys([*done.not_reached, *snapshots.not_reached]))

    def _event(self, action: str, details: dict[str, Any]) -> Event:
        key = self._version.key
        return Event(
            **self._signature,
            action=action,
            kind="erasure",
            name=key.name,
            version=self._version.number,
            hash=key.hash,
            message=self._message,
            details=details,
        )


def _as_column_type(part: Any, type: Type) -> Any:
    """On the command line every key is text."""
    if type == "string":
        return spelling(part)
    if isinstance(part, str) and type in ("int", "float"):
        part = int(part) if part.strip().lstrip("+-").isdecimal() else float(part)
    elif isinstance(part, str) and type == "bool":
        part = {"true": True, "false": False}.get(part.lower(), part)
    if (value := as_type(part, type)) is None:
        raise ValueError
    return value


def _readers_of(backend: Backend, source: str) -> tuple[set[str], set[Key]]:
    """The names of a source and of its grids, and every version of a set that reads any of them."""
    versions = backend.registry.versions
    readers = [each.key for each in versions.downstream(each.key for each in versions.history("source", source))]
    return {source, *(key.name for key in readers if key.kind == "source")}, {k for k in readers if k.kind == "set"}


def _delete_old_files(backend: Backend, sources: set[str]) -> None:
    """Delete every file that no build needs, and each note on reading a file unless it is known to be another's."""
    registry, theirs, ours = backend.registry, set[str](), set[str]()
    for entry in registry.builds.all():
        for key, snapshot in backend.open(entry).manifest.snapshots.items():
            (ours if key.name in sources else theirs).update(file.path for file in snapshot.stored_files())
    registry.ingests.delete(registry.ingests.stale(theirs - ours))
    collect(backend, (), lambda _: {}, "", force=False, dry_run=False)
    _clear_caches(backend)


def _clear_caches(backend: Backend) -> None:
    """Checksums hold no values, and would be slow to make again."""
    files = backend.files
    for folder in set(files.cache.glob("*/")) - {files.checksums.folder}:
        shutil.rmtree(folder, ignore_errors=True)
    for folder in abandoned(files.home):
        remove_scratch(folder)
