"""Garbage collection: deleting builds, and freeing the files that no build and no current definition needs.

Stored files are deleted under the registry's write lock, and a commit checks under that lock that all of its files
exist. So a job either publishes before gc decides, and is spared, or finds out, and starts again.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from featurestore.errors import NotFoundError, StoreError, listed
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.files import AREAS, MARKS, Files, StoredFile, abandoned, remove_scratch
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event


@dataclass(frozen=True)
class Garbage:
    """A file or a folder that nothing needs.

    `kind` is an area of the store, such as `snapshots` or `columns`, or else `staging`, `cache` or, for this machine's
    copy of a file in a bucket, `copies`.
    """

    kind: str
    path: str
    size: int


@dataclass(frozen=True)
class Collected:
    """What was freed or, in a dry run, what would be."""

    dry_run: bool
    deleted_builds: list[str]
    freed: list[Garbage]
    bytes: int
    # Notes on how a source's file was read, whose snapshot is gone.
    ingests: int


# Whatever else is found in the store's folders was not put there by the store.
_OWN_PATH = re.compile(r"\w+/[0-9a-f]{64}(\.\w+)?")


def collect(
    backend: Backend, delete: Iterable[str], models_of: ModelsOf, message: str, *, force: bool, dry_run: bool
) -> Collected:
    entries, files = find_builds(backend, delete), backend.files
    ids = [entry.id for entry in entries]
    try:
        old_marks = _check_marks(backend)
        if entries:
            delete_builds(backend, entries, models_of, message, force=force, dry_run=dry_run)
        freed, ingests = list(_sweep_staging(files.home, dry_run)), 0
        # To a registry with no events, every file looks unused.
        if backend.registry.events.last():
            needs = Needs(backend, ids if dry_run else ())
            stored, ingests = _sweep_stored(backend, needs, dry_run)
            # A build may be deleted for damage that left its stamps alone, so what it shares must be hashed again.
            freed += [*stored, *_sweep_cache(files, () if entries else needs.digests, dry_run)]
            if not dry_run:
                _delete(files, old_marks)
    except OSError as error:
        raise StoreError(f"cannot use {error.filename or files.home}: {error.strerror or error}.") from None
    return Collected(dry_run, ids, freed, sum(each.size for each in freed), ingests)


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
            yield Garbage("staging", os.path.relpath(folder, home), _size(folder))
        if not dry_run:
            remove_scratch(folder)


def _sweep_cache(files: Files, digests: Container[str], dry_run: bool) -> Iterator[Garbage]:
    """Whoever is reading an entry does without it."""
    for folder in sorted(files.cache.glob("sorted/*")):
        yield Garbage("cache", os.path.relpath(folder, files.home), _size(folder))
        if not dry_run:
            shutil.rmtree(folder, ignore_errors=True)
    for note in files.checksums.folder.glob("*"):
        with suppress(FileNotFoundError):
            if not dry_run and note.read_text(errors="replace") not in digests:
                note.unlink()


def _listing(files: Files, areas: Iterable[str]) -> list[Garbage]:
    found = []
    for area in areas:
        if files.bucket:
            found += [Garbage(area, path, size) for path, size in files.bucket.sizes(f"{area}/").items()]
        kind = "copies" if files.bucket else area
        found += [Garbage(kind, f"{area}/{path.name}", _size(path)) for path in sorted(files.home.glob(f"{area}/*"))]
    return [each for each in found if _OWN_PATH.fullmatch(each.path)]


def _delete(files: Files, paths: list[str]) -> None:
    if files.bucket:
        files.bucket.delete(paths)
    for path in paths:
        (files.home / path).unlink(missing_ok=True)


def _size(path: Path) -> int:
    """The bytes in a file or under a folder, which others may be changing."""
    with suppress(FileNotFoundError):
        return sum(map(_size, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


class Needs:
    """`refresh` reads each manifest once, so that a second call, under the lock, is quick."""

    def __init__(self, backend: Backend, ignored_builds: Collection[str]) -> None:
        self._backend = backend
        self._ignored = ignored_builds
        self._read: set[str] = set()
        self.paths: set[str] = set()
        # The SHA-256 of each needed file, and of the user's file that each needed snapshot was made from.
        self.digests: set[str] = set()

    def refresh(self) -> None:
        registry = self._backend.registry
        for entry in registry.builds.all():
            if entry.id not in self._ignored and entry.manifest["path"] not in self._read:
                self._add_build(entry)
        # A frame's snapshot is its only copy, and an archived source can be restored.
        for head in registry.versions.heads("source"):
            if "snapshot" in head.location:
                self._add_snapshot(Snapshot.model_validate(head.location["snapshot"]))

    def _add_build(self, entry: BuildEntry) -> None:
        build = self._backend.open(entry)
        try:
            manifest = build.manifest
        except (StoreError, FileNotFoundError) as error:
            if not self._backend.registry.builds.get(entry.id):  # another gc has just deleted it
                return
            raise StoreError(f"nothing was freed, as the files of build {entry.id} are not known: {error}") from None
        self._add(build.manifest_file, *manifest.files())
        for read in manifest.sources.values():
            self._add_snapshot(read.snapshot)
        self._read.add(entry.manifest["path"])

    def _add_snapshot(self, snapshot: Snapshot) -> None:
        self._add(*(part.file for part in snapshot.files))
        self.digests |= {part.origin_sha256 for part in snapshot.files}

    def _add(self, *files: StoredFile) -> None:
        self.paths |= {file.path for file in files}
        self.digests |= {file.sha256 for file in files}


# Gives the registered models that were trained on each of some builds.
ModelsOf = Callable[[list[str]], Mapping[str, list[str]]]

_USERS = {"aliases": "alias", "models": "model", "runs": "run", "online": "the online values of"}

log = logging.getLogger("featurestore")


def find_builds(backend: Backend, references: Iterable[str]) -> list[BuildEntry]:
    """Only an id will do: the build that a set's name stands for changes with use."""
    found = {}
    for reference in references:
        if not (entry := backend.registry.builds.get(reference)):
            raise NotFoundError(f"there is no build '{reference}'. Give an id from `featurestore list builds`.")
        found[entry.id] = entry
    return list(found.values())


def delete_builds(
    backend: Backend, entries: Sequence[BuildEntry], models_of: ModelsOf, message: str, *, force: bool, dry_run: bool
) -> None:
    """All or none."""
    registry, who, commit = backend.registry, author(), git_commit()
    ids = [entry.id for entry in entries]
    models = models_of(ids)  # MLflow can be slow, so it is asked outside the lock

    def event(entry: BuildEntry) -> Event:
        runs = [link.run_id for link in registry.runs.of_build(entry.id)]
        aliases, online = registry.aliases.by_build().get(entry.id, []), _published_as(backend, entry)
        uses = {"aliases": aliases, "models": models[entry.id], "runs": runs, "online": online}
        users = [f"{_USERS[use]} {name}" for use, names in uses.items() for name in names]
        if users and not force:
            raise StoreError(f"build {entry.id} is used by {listed(users)}. To delete it all the same, add --force.")
        forced = {"forced": True, **{use: names for use, names in uses.items() if names}} if users else {}
        return Event(
            author=who,
            action="deleted",
            kind="build",
            name=entry.id,
            version=entry.version,
            hash=entry.set.hash,
            message=message,
            git_commit=commit,
            details={"set": entry.set.name, **forced},
        )

    if dry_run:
        for entry in entries:
            event(entry)
        return
    with registry.transaction():
        registry.events.append([event(entry) for entry in find_builds(backend, ids)])
        for entry in entries:
            registry.builds.delete(entry.id)
    for entry in entries:
        log.info("Deleted build %s of %s@%d.", entry.id, entry.set.name, entry.version)


def _published_as(backend: Backend, entry: BuildEntry) -> list[str]:
    """The set whose live build this is in some online store. A publication is live only once its event is logged."""
    live: dict[str | None, str] = {}
    for event in backend.registry.events.of_action("published"):
        if event.details["set"] == entry.set.name:
            live.pop(None, None)  # the first release did not say which store, so any later publication replaces it
            live[event.details.get("place")] = event.name
    return [entry.set.name] if entry.id in live.values() else []
