"""The user's files: which belong to a source, what they hold, and whether they held still while being read."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

from featurestore.artifacts.files import Staging
from featurestore.artifacts.stamps import is_settled, sha256_of, stamp
from featurestore.errors import DataError, FeatureStoreError, suggest

_CHUNK_BYTES = 2**22


@dataclass
class UserFile:
    path: Path
    name: str  # within the source
    partition: dict[str, str | None] = field(default_factory=dict)
    sha256: str = ""
    copy: Path | None = None  # in staging, if one was made while hashing
    was_read: bool = False
    draft: tuple[Any, Path] | None = None  # the plan that its survey guessed, and a copy that follows it


# Does some work on each file, somewhere. What the work notes on a file is there afterwards.
EachFile = Callable[[Callable[[UserFile], Any], Sequence[UserFile]], list[Any]]


def in_turn(work: Callable[[UserFile], Any], files: Sequence[UserFile]) -> list[Any]:
    return [work(file) for file in files]


def find_files(origin: Path) -> list[UserFile]:
    """The files of a source, in natural order: part-2 comes before part-10."""
    if origin.is_file():
        return [UserFile(origin, origin.name)]
    root = next(folder for folder in (origin, *origin.parents) if folder.is_dir())
    pattern = str(origin.relative_to(root))
    if root != origin and not re.search(r"[*?[]", pattern):
        nearby = suggest(origin.name, os.listdir(root)) if root == origin.parent else ""  # noqa: PTH208
        raise DataError(f"there is no file or folder {origin}.{nearby}")
    if (root / "_delta_log").exists():
        raise DataError(f"{root} is a Delta table, whose files include deleted rows. Export it as plain Parquet.")
    matches = [root / match for match in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    found = {path.relative_to(root) for match in matches for path in _walk(match)}
    names = sorted((name for name in found if not is_hidden(name)), key=_natural)
    if not names:
        raise DataError(f"there are no files at {origin}.")
    return [UserFile(root / name, name.as_posix(), _partition(name)) for name in names]


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    with _readable(path):
        children = [child for child in path.iterdir() if not is_hidden(PurePath(child.name))]
    for child in children:
        yield from _walk(child)


def is_hidden(name: PurePath) -> bool:
    """Whether it is a tool's own file, such as `_SUCCESS`, `.DS_Store` or Excel's lock."""
    return name.name in ("Thumbs.db", "desktop.ini") or any(
        part.startswith((".", "_", "~$")) and "=" not in part for part in name.parts
    )


def _natural(name: PurePath) -> tuple[list[list[str | int]], str]:
    parts = [re.split(r"([0-9]+)", part) for part in name.parts]
    return [[int(run) if place % 2 else run for place, run in enumerate(part)] for part in parts], name.as_posix()


def _partition(name: PurePath) -> dict[str, str | None]:
    """The values in Hive's folder names, such as `year=2024`."""
    pairs = (map(unquote, part.split("=", 1)) for part in name.parent.parts if "=" in part[1:])
    return {key: None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value for key, value in pairs}


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.filename != str(path):
            raise
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


@contextmanager
def holding_still(files: Sequence[UserFile], staging: Staging, each_file: EachFile = in_turn) -> Iterator[None]:
    """Give each file its `sha256`, and refuse at the end if one has changed since."""
    checksums, stamps, young = staging.files.checksums, {}, set()
    for file in files:
        with _readable(file.path):
            stamps[file.name], file.sha256 = stamp(file.path), checksums.known(file.path) or ""
            if not is_settled(file.path):
                young.add(file.name)
    each_file(partial(_hash, staging), unknown := [file for file in files if not file.sha256])
    for file in unknown:
        with _readable(file.path):
            if file.name not in young and stamp(file.path) == stamps[file.name]:
                checksums.note(stamps[file.name], file.sha256)

    def check() -> None:
        changed = [file for file in files if not file.path.exists() or stamp(file.path) != stamps[file.name]]
        # A young file can be written again without a new stamp, so only its bytes can vouch for it.
        doubted = [] if changed else [file for file in files if file.was_read and file.name in young]
        digests = each_file(lambda file: sha256_of(file.path), doubted)
        if changed := changed or [file for file, now in zip(doubted, digests, strict=True) if now != file.sha256]:
            raise DataError(
                f"{changed[0].name} changed while it was being read. Try again once it is complete."
            ) from None

    try:
        yield
    except (FeatureStoreError, OSError):
        check()  # half a file gives misleading errors
        raise
    check()


def _hash(staging: Staging, file: UserFile) -> None:
    with _readable(file.path):
        if is_parquet(file.path):
            file.copy = staging.new_path()
        file.sha256 = copy_and_hash(file.path, file.copy) if file.copy else sha256_of(file.path)


def copy_and_hash(source: Path, target: Path) -> str:
    """Copy a file, and return the SHA-256 of the copy. Reading and hashing, writing, and the disk all work at once."""
    digest, buffers = hashlib.sha256(), cycle(memoryview(bytearray(_CHUNK_BYTES)) for _ in range(2))
    with source.open("rb") as reader, target.open("wb") as writer, ThreadPoolExecutor(2) as pool:
        writing: Future[Any] = pool.submit(lambda: None)
        syncing = writing
        while size := reader.readinto(buffer := next(buffers)):
            writing.result()
            writing = pool.submit(writer.write, buffer[:size])
            digest.update(buffer[:size])
            if syncing.done() and size == _CHUNK_BYTES:
                syncing.result()
                syncing = pool.submit(os.fsync, writer.fileno())
        writing.result()
        syncing.result()
    return digest.hexdigest()
