"""The user's files: which belong to a source, what they hold, and whether they held still while being read."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from featurestore.errors import DataError, FeatureStoreError, suggest
from featurestore.sources.inference import FileRules
from featurestore.storage.files import Staging, is_settled, sha256_of, stamp
from featurestore.threads import Pending, ThreadBudget

CHUNK_BYTES = 2**20
SYNC_BYTES = 2**25
_ICEBERG_METADATA = re.compile(r"(v\d+|\d+-[0-9a-f-]{36})(\.gz)?\.metadata\.json(\.gz)?")


class Draft(NamedTuple):
    """A copy that is not in the store yet, and the rules that it follows if every value fitted one set."""

    rules: FileRules | None
    path: Path
    sha256: str


@dataclass
class UserFile:
    """One of a source's files, and what has been found out about it so far."""

    path: Path
    name: str  # within the source
    partition: dict[str, str | None] = field(default_factory=dict)
    sha256: str = ""
    copy: Path | None = None  # in staging, if one was made while hashing
    was_read: bool = False
    draft: Draft | None = None


# Does some work on each file, somewhere. What the work notes on a file is there afterwards.
EachFile = Callable[[Callable[[UserFile], Any], Sequence[UserFile]], list[Any]]


def in_turn(work: Callable[[UserFile], Any], files: Sequence[UserFile]) -> list[Any]:
    return [work(file) for file in files]


def find_files(origin: Path) -> list[UserFile]:
    """The files of a source, in natural order: part-2 comes before part-10."""
    if origin.is_file():
        _refuse_lake_tables([origin.resolve().parent])
        return [UserFile(origin, _printable(origin.name))]
    if origin.exists() and not origin.is_dir():
        raise DataError(f"{origin} is a pipe or a device, which cannot be read twice. Save its rows to a file.")
    root = next(folder for folder in (origin, *origin.parents) if folder.is_dir())
    pattern = str(origin.relative_to(root))
    if root != origin and not re.search(r"[*?[]", pattern):
        nearby = suggest(origin.name, os.listdir(root)) if root == origin.parent else ""  # noqa: PTH208
        raise DataError(f"there is no file or folder {origin}.{nearby}")
    matches = [root / match for match in glob.glob(pattern, root_dir=root, recursive=True)]  # noqa: PTH207
    found = {path.relative_to(root) for match in matches for path in _walk(match)}
    names = sorted((name for name in found if not is_hidden(name)), key=_natural)
    _refuse_lake_tables((root / folder).resolve() for folder in {PurePath(), *(name.parent for name in names)})
    if not names:
        raise DataError(f"there are no files at {origin}.")
    return [UserFile(root / name, _printable(name.as_posix()), _partition(name)) for name in names]


def _printable(name: str) -> str:
    """A file's name, with escapes for any bytes that are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _refuse_lake_tables(folders: Iterable[Path]) -> None:
    """The files of such a table include rows that were deleted or replaced, and only its log says which."""
    for folder in sorted({above for each in folders for above in (each, *each.parents)}):
        if kind := _lake_format(folder):
            raise DataError(
                f"{folder} is a table in {kind} format, whose files include deleted rows. "
                "Export it as plain Parquet to another folder, or pass its rows as a frame."
            )


def _lake_format(folder: Path) -> str | None:
    if (folder / "_delta_log").is_dir():
        return "Delta"
    if (folder / ".hoodie").is_dir():
        return "Hudi"
    versions = (folder / "metadata").glob("*.metadata.json*")
    return "Iceberg" if any(_ICEBERG_METADATA.fullmatch(path.name) for path in versions) else None


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        if path.is_file() or not path.exists():  # a pipe or a socket is no data, but a broken link is reported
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
    pairs = (map(unquote, _printable(part).split("=", 1)) for part in name.parent.parts if "=" in part[1:])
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
    """Refuse at the end if a file has changed. Each is given its `sha256` if that is known, or needed to tell."""
    checksums, stamps, young = staging.files.checksums, {}, set()
    for file in files:
        with _readable(file.path):
            stamps[file.name], file.sha256 = stamp(file.path), checksums.known(file.path) or ""
            if not is_settled(file.path):
                young.add(file.name)
            if not file.sha256:
                file.path.open("rb").close()
    unknown = [file for file in files if not file.sha256]
    # A young file can be written again without a new stamp, so only its bytes, before and after, can vouch for it.
    each_file(partial(hash_file, staging), [file for file in unknown if file.name in young])

    def check() -> None:
        changed = [file for file in files if not file.path.exists() or stamp(file.path) != stamps[file.name]]
        doubted = [] if changed else [file for file in files if file.was_read and file.name in young]
        settled = [file for file in doubted if is_settled(file.path)]
        intact = each_file(_is_as_hashed, doubted)
        if changed := changed or [file for file, same in zip(doubted, intact, strict=True) if not same]:
            raise DataError(
                f"{changed[0].name} changed while it was being read. Try again once it is complete."
            ) from None
        for file in (*settled, *(file for file in unknown if file.sha256 and file.name not in young)):
            checksums.note(stamps[file.name], file.sha256)

    try:
        yield
    except (FeatureStoreError, OSError):
        check()  # half a file gives misleading errors
        raise
    check()


def hash_file(staging: Staging, file: UserFile) -> None:
    """Give it its `sha256`. A Parquet file is copied on the way, as that copy is usually all that a snapshot needs."""
    with _readable(file.path):
        if is_parquet(file.path):
            file.copy = staging.new_path()
        file.sha256 = copy_and_hash(file.path, file.copy) if file.copy else sha256_of(file.path)


def _is_as_hashed(file: UserFile) -> bool:
    if not file.copy:
        return sha256_of(file.path) == file.sha256
    # `filecmp` would remember its answers by the files' times.
    with file.path.open("rb") as original, file.copy.open("rb") as copy:
        while chunk := original.read(CHUNK_BYTES):
            if chunk != copy.read(CHUNK_BYTES):
                return False
        return not copy.read(1)


def copy_and_hash(source: Path, target: Path) -> str:
    """Copy a file, and return the SHA-256 of the copy. Reading and hashing, writing, and the disk all work at once."""
    if source.stat().st_size <= CHUNK_BYTES:
        target.write_bytes(content := source.read_bytes())
        return hashlib.sha256(content).hexdigest()
    digest, buffers = hashlib.sha256(), cycle(memoryview(bytearray(CHUNK_BYTES)) for _ in range(2))
    with source.open("rb") as reader, target.open("wb") as writer, ThreadBudget(3) as disk:
        writing: Pending[Any] = disk.start(lambda: None)
        syncing, unsynced = writing, 0
        while size := reader.readinto(buffer := next(buffers)):
            writing.result()
            writing = disk.start(writer.write, buffer[:size])
            digest.update(buffer[:size])
            if (unsynced := unsynced + size) >= SYNC_BYTES and syncing.done():
                syncing.result()
                syncing, unsynced = disk.start(os.fsync, writer.fileno()), 0
        writing.result()
        syncing.result()
    return digest.hexdigest()
