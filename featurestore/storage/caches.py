"""Keeps this machine's caches within bounds. Any entry may go at any moment, and losing one costs only time.

| Cache | An entry goes |
|---|---|
| `cache/sorted`: a source's events, sorted for joins | once two of its source have been used since |
| With a bucket, the copies of its files | only to stay within the limit |
| `cache/checksums`, and what a killed Spark job left in `cache/new_rows` | only by age |

All but the copies go after two weeks without use. Past the limit, the least recently used go first.
"""

from __future__ import annotations

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from featurestore.storage.files import Files

_HOUR = 3_600
_UNUSED_SECONDS = 14 * 24 * _HOUR
_SORTED_PER_SOURCE = 2


@dataclass(frozen=True)
class CacheEntry:
    """A file or a folder in a cache. `kind` is `cache`, or `copies` for a copy of a bucket's file."""

    kind: str
    path: Path
    used_at: float

    @cached_property
    def size(self) -> int:
        return size_of(self.path)

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path, ignore_errors=True)
        else:
            self.path.unlink(missing_ok=True)


def size_of(path: Path) -> int:
    """The bytes in a file or under a folder, which others may be changing."""
    with suppress(FileNotFoundError):
        return sum(map(size_of, path.iterdir())) if path.is_dir() else path.stat().st_size
    return 0


def trim(files: Files) -> None:
    """Remove the surplus, after a piece of work. All but the quickest rule are applied at most once an hour."""
    is_due = time.time() - files.cache.stat().st_mtime > _HOUR
    if is_due:
        os.utime(files.cache)
    for entry in [*surplus(files), *_unused(_entries(files.cache, "checksums/*"))] if is_due else _superseded(files):
        entry.remove()


def surplus(files: Files, *, all_sorted: bool = False, everything: bool = False) -> list[CacheEntry]:
    """The entries that are past their bounds, or else all the sorted events, or those and all the copies."""
    folders = _entries(files.cache, "sorted/*")
    gone = folders if all_sorted or everything else [*{*_superseded(files), *_unused(folders)}]
    kept = [entry for entry in folders if entry not in gone]
    # A folder holds one arrangement for each way in which its events are joined.
    arrangements = (each for entry in kept for each in _entries(entry.path, "*/"))
    gone += [*_unused(arrangements), *_unused(_entries(files.cache, "new_rows/*"))]
    by_age = sorted([*kept, *_copies(files)], key=lambda entry: entry.used_at)
    excess = sum(entry.size for entry in by_age) - files.cache_limit
    for entry in by_age:
        # What has just been used may still be in use, and would only be made or fetched again.
        is_wanted = not everything and (excess <= 0 or time.time() - entry.used_at < _HOUR)
        if not is_wanted and (entry.kind == "cache" or _is_in_bucket(files, entry)):
            gone.append(entry)
            excess -= entry.size
    return sorted(gone, key=lambda entry: entry.path)


def _superseded(files: Files) -> list[CacheEntry]:
    """A folder's name starts with a mark of its source, and a hyphen."""
    by_source = defaultdict(list)
    for entry in sorted(_entries(files.cache, "sorted/*"), key=lambda entry: entry.used_at):
        by_source[entry.path.name.partition("-")[0]].append(entry)
    return [entry for entries in by_source.values() for entry in entries[:-_SORTED_PER_SOURCE]]


def _unused(entries: Iterable[CacheEntry]) -> list[CacheEntry]:
    return [entry for entry in entries if time.time() - entry.used_at > _UNUSED_SECONDS]


def _entries(folder: Path, pattern: str) -> list[CacheEntry]:
    """Whoever uses one of these sets its time of modification."""
    found = []
    with suppress(FileNotFoundError):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):
                found.append(CacheEntry("cache", path, path.stat().st_mtime))
    return found


def _copies(files: Files) -> Iterator[CacheEntry]:
    for path in files.local_paths() if files.bucket else ():
        with suppress(FileNotFoundError):
            yield CacheEntry("copies", path, files.checksums.used_at(path))


def _is_in_bucket(files: Files, copy: CacheEntry) -> bool:
    """A file from before the store had a bucket is no copy, but the only one."""
    assert files.bucket
    return files.bucket.size(copy.path.relative_to(files.home).as_posix()) == copy.size
