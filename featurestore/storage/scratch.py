"""Folders for work in progress. Each has a lock file beside it, which is held for as long as its owner lives."""

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    """A new folder on the store's file system, so that a file joins the store by being renamed.

    It does not create the store. For one that cannot be written to, it is in the system's temporary folder.
    """
    place = next(place for place in _places(home) if place.is_dir())
    if not os.access(place, os.W_OK):
        place = Path(tempfile.gettempdir())
    folder = place / f"{_prefix(home, place)}{uuid.uuid4().hex}"
    try:
        with FileLock(_lock_of(folder)):
            folder.mkdir()
            yield folder
    finally:
        remove_scratch(folder)


def abandoned(home: Path) -> Iterator[Path]:
    """The folders of processes that died. Each is locked while the caller has it."""
    for place in _places(home):
        found = place.glob(f"{glob.escape(_prefix(home, place))}*")
        for folder in sorted({path.with_name(path.name.removesuffix(".lock")) for path in found}):
            if not _lock_of(folder).exists():
                yield folder
                continue
            with suppress(TimeoutError, PermissionError), FileLock(_lock_of(folder), blocking=False):
                yield folder


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_of(folder).unlink(missing_ok=True)


def _places(home: Path) -> list[Path]:
    return [home / "tmp", home, *home.parents]


def _prefix(home: Path, place: Path) -> str:
    return "staging-" if place == home / "tmp" else f".{home.name.lstrip('.')}-staging-"


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")
