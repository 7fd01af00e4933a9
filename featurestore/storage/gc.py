"""Freeing what no build and no current definition needs.

Stored files are deleted under the registry's write lock, and a commit checks under that lock that all of its files
exist. So a job either publishes before gc decides, and is spared, or finds out, and starts again.
"""

import os
import re
import shutil
from collections.abc import Container, Iterable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path

from featurestore.errors import StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.deletion import delete_builds, find_builds
from featurestore.storage.files import AREAS, Files
from featurestore.storage.gc_report import Collected, Garbage
from featurestore.storage.marks import MARKS
from featurestore.storage.needs import Needs
from featurestore.storage.scratch import abandoned, remove_scratch

# Whatever else is found in the store's folders was not put there by the store.
_OWN_PATH = re.compile(r"\w+/[0-9a-f]{64}(\.\w+)?")


def collect(backend: Backend, delete: Iterable[str], message: str, *, force: bool, dry_run: bool) -> Collected:
    entries, files = find_builds(backend, delete), backend.files
    ids = [entry.id for entry in entries]
    try:
        old_marks = _check_marks(backend)
        if entries:
            delete_builds(backend, entries, message, force=force, dry_run=dry_run)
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
