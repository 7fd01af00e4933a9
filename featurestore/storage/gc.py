"""Garbage collection: deleting builds, and freeing the files that no build and no current definition needs.

Stored files are deleted under the registry's write lock, and a commit checks under that lock that all of its files
exist. So a job either publishes before gc decides, and is spared, or finds out, and starts again.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Collection, Container, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from featurestore.display import Shown
from featurestore.errors import StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.caches import size_of, surplus
from featurestore.storage.erasures import REDIRECTED, redirected
from featurestore.storage.files import AREAS, MARKS, Files, StoredFile, abandoned, is_stored_name, remove_scratch
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.retention import Deletion, ModelsOf, Retention, find_builds

# With less room than this, a disk counts as full.
_LEAST_FREE_BYTES = 2**22
_KEEP_ALL = Retention()

log = logging.getLogger("featurestore")


@dataclass(frozen=True)
class Garbage:
    """A file or a folder that nothing needs.

    `kind` is an area of the store, such as `snapshots` or `columns`, or else `staging` or `cache`. With a bucket,
    it may be `copies`, for this machine's copy of a file, or `uploads`, for an upload that was never finished.
    """

    kind: str
    path: str
    size: int


@dataclass(frozen=True, repr=False)
class Collected(Shown):
    """What was freed or, in a dry run, what would be."""

    dry_run: bool
    deleted_builds: list[str]
    freed: list[Garbage]
    bytes: int
    # Notes on how a source's file was read, whose snapshot is gone.
    ingests: int
    # The builds that `keep_last` or `older_than` would have deleted, and what uses each.
    spared: dict[str, list[str]] = field(default_factory=dict)


def collect(
    backend: Backend,
    delete: Iterable[str],
    models_of: ModelsOf,
    message: str,
    retention: Retention = _KEEP_ALL,
    *,
    force: bool,
    dry_run: bool,
) -> Collected:
    """Delete the builds named in `delete` and those that `retention` does not keep, then free what nothing needs."""
    registry, files = backend.registry, backend.files
    named = find_builds(registry, delete)
    entries = list({entry.id: entry for entry in (*named, *retention.expired(registry))}.values())
    deletion = Deletion(backend, named, models_of, message, force=force)
    deleted, ingests = list(deletion.choose(entries)), 0
    try:
        old_marks, is_full = _check_marks(backend), _is_full(files.home)
        with nullcontext() if dry_run else files.reserve_released():
            # These need no write to the registry, and make room for one.
            freed = [*_sweep_staging(files.home, dry_run), *_sweep_caches(files, is_full, bool(named), dry_run)]
            # To a registry with no events, every file looks unused.
            if registry.events.last():
                if entries and not dry_run:
                    groups = [[entry] for entry in entries] if is_full else [entries]
                    deleted = [id for group in groups for id in deletion.delete(group)]
                stored, ingests = _sweep_stored(backend, needs := Needs(backend, deleted if dry_run else ()), dry_run)
                freed += [*stored, *_sweep_uploads(files, dry_run)]
                if not dry_run:
                    # A build may be named for damage that left its stamps alone, so what it shares is hashed again.
                    _forget_checksums(files, keep=() if named else needs.digests)
                    backend.forget_deleted_checkouts()
                    _delete(files, old_marks)
    except OSError as error:
        raise StoreError(f"cannot use {error.filename or files.home}: {error.strerror or error}.") from None
    return Collected(dry_run, deleted, freed, sum(each.size for each in freed), ingests, deletion.spared)


def _is_full(home: Path) -> bool:
    return home.is_dir() and shutil.disk_usage(home).free < _LEAST_FREE_BYTES


def _check_marks(backend: Backend) -> list[str]:
    """Refuse files that another registry has written among. The result is the marks that a later one vouches for."""
    files = backend.files
    marks = {Path(each.path).name: each.path for each in _listing(files, [MARKS])}
    known = backend.registry.events.places(list(marks))
    if marks.keys() - known.keys():
        raise StoreError(
            f"the files at {files.bucket.url if files.bucket else files.home} hold work that this registry does not "
            "know, so nothing was freed. Check the settings 'registry' and 'storage'. If that work is not wanted, "
            f"remove the folder '{MARKS}' from among the files."
        )
    return [marks[chain] for chain in sorted(known, key=known.__getitem__)[:-1]]


def _sweep_stored(backend: Backend, needs: Needs, dry_run: bool) -> tuple[list[Garbage], int]:
    registry, found = backend.registry, _listing(backend.files, AREAS)
    needs.refresh()
    with nullcontext() if dry_run else registry.transaction():
        needs.refresh()
        unused = [each for each in found if each.path not in needs.paths]
        stale = registry.ingests.stale(needs.paths)
        if not dry_run:
            # Files go first: on a full disk, the registry needs the room.
            _delete(backend.files, sorted({each.path for each in unused}))
            registry.ingests.delete(stale)
    return unused, len(stale)


def _sweep_staging(home: Path, dry_run: bool) -> Iterator[Garbage]:
    for folder in abandoned(home):
        if folder.exists():
            yield Garbage("staging", os.path.relpath(folder, home), size_of(folder))
        if not dry_run:
            remove_scratch(folder)


def _sweep_uploads(files: Files, dry_run: bool) -> Iterator[Garbage]:
    """The parts of uploads that killed commands left in the bucket."""
    if bucket := files.bucket:
        try:
            for area in AREAS:
                sizes = bucket.abandoned_uploads(area, abort=not dry_run)
                yield from (Garbage("uploads", path, size) for path, size in sizes.items())
        except StoreError as error:  # it takes permissions that nothing else needs
            log.warning("Unfinished uploads were left alone: %s", error)


def _sweep_caches(files: Files, is_full: bool, is_deleting: bool, dry_run: bool) -> Iterator[Garbage]:
    """The sorted events stay for the next build to extend, unless room is short or a build was named for deletion."""
    for entry in surplus(files, all_sorted=is_deleting, everything=is_full):
        yield Garbage(entry.kind, os.path.relpath(entry.path, files.home), entry.size)
        if not dry_run:
            entry.remove()
    if is_full and not dry_run:
        _forget_checksums(files, keep=())


def _forget_checksums(files: Files, keep: Container[str]) -> None:
    for note in files.checksums.folder.glob("*"):
        with suppress(FileNotFoundError):
            if note.read_text(errors="replace") not in keep:
                note.unlink()


def _listing(files: Files, areas: Iterable[str]) -> list[Garbage]:
    found = []
    for area in areas:
        if files.bucket:
            sizes = files.bucket.sizes(f"{area}/").items()
            found += [Garbage(area, path, size) for path, size in sizes if is_stored_name(path.partition("/")[2])]
        kind = "copies" if files.bucket else area
        found += [Garbage(kind, f"{area}/{path.name}", size_of(path)) for path in files.local_paths([area])]
    return found


def _delete(files: Files, paths: list[str]) -> None:
    if files.bucket:
        files.bucket.delete(paths)
    for path in paths:
        (files.home / path).unlink(missing_ok=True)


class Needs:
    """The files that builds, pushed rows and frames need, by their `paths` and `digests`.

    `refresh` reads each manifest once, so that a second call, under the lock, is quick.
    """

    def __init__(self, backend: Backend, ignored_builds: Collection[str]) -> None:
        self._backend = backend
        self._ignored = ignored_builds
        self._read: set[str] = set()
        self.paths: set[str] = set()
        self.digests: set[str] = set()

    def refresh(self) -> None:
        registry = self._backend.registry
        for entry in registry.builds.all():
            if entry.id not in self._ignored and entry.manifest["path"] not in self._read:
                self._add_build(entry)
        pushed = [StoredFile(**event.details["part"]["file"]) for event in registry.events.of_action("pushed")]
        redirects = registry.events.of_action(REDIRECTED)
        self._add(*(redirected(file, redirects) for file in pushed))
        # A frame's snapshot is its only copy, and an archived source can be restored.
        for head in registry.versions.heads("source"):
            if "snapshot" in head.location:
                self._add(*Snapshot.model_validate(head.location["snapshot"]).stored_files())

    def _add_build(self, entry: BuildEntry) -> None:
        build = self._backend.open(entry)
        try:
            manifest = build.manifest
        except (StoreError, FileNotFoundError) as error:
            if not self._backend.registry.builds.get(entry.id):  # another gc has just deleted it
                return
            raise StoreError(f"nothing was freed, as the files of build {entry.id} are not known: {error}") from None
        self._add(build.manifest_file, *manifest.files())
        self._read.add(entry.manifest["path"])

    def _add(self, *files: StoredFile) -> None:
        self.paths |= {file.path for file in files}
        self.digests |= {file.sha256 for file in files}
