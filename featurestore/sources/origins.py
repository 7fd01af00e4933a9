"""The user's files: which belong to a source, what they hold, and whether they held still while being read."""

import glob
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from featurestore.errors import DataError, FeatureStoreError, suggest
from featurestore.sources.inference import FileRules
from featurestore.storage.files import Staging, sha256_of
from featurestore.threads import Pending, ThreadBudget

CHUNK_BYTES = 2**20
SYNC_BYTES = 2**25
SMALL_BYTES = 2**22  # a file no larger is read whole, and may be packed with others
# File times are coarse: a file written again within one tick keeps its stamp, so a young file's stamp proves nothing.
_SETTLED_NS = 2 * 10**9
_DOWNLOADS = 8  # threads that wait for a server need no core of their own
_NUMBER = re.compile(r"0*([0-9]+)")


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
    size: int
    stamp: str  # text that changes whenever the file does
    partition: dict[str, str | None] = field(default_factory=dict)
    is_young: bool = False  # so that it could still change, and keep its stamp
    # For a file that is not on this machine: saves it at a path. `path` is of no use until then.
    fetch: Callable[[Path], None] | None = None
    sha256: str = ""
    copy: Path | None = None  # in staging, if one was made while hashing
    was_read: bool = False
    packed: Sequence["UserFile"] = ()  # the next files, if they are read with it as one table
    draft: Draft | None = None


# Does some work on each file, somewhere. What the work notes on a file is there afterwards.
EachFile = Callable[[Callable[[UserFile], Any], Sequence[UserFile]], list[Any]]


def in_turn(work: Callable[[UserFile], Any], files: Sequence[UserFile]) -> list[Any]:
    return [work(file) for file in files]


def local_files(origin: Path) -> tuple[list[UserFile], set[str]]:
    """The files at a path or a glob, and the folders that they are in."""
    if origin.is_file():
        return [_local_file(origin, origin.name)], {str(origin.resolve().parent)}
    if origin.exists() and not origin.is_dir():
        raise DataError(f"{origin} is a pipe or a device, which cannot be read twice. Save its rows to a file.")
    root = next(folder for folder in (origin, *origin.parents) if folder.is_dir())
    pattern = origin.relative_to(root).as_posix()
    if root != origin and not re.search(r"[*?[]", pattern):
        nearby = suggest(origin.name, os.listdir(root)) if root == origin.parent else ""  # noqa: PTH208
        raise DataError(f"there is no file or folder {origin}.{nearby}")
    # Names stay text, as thousands of `Path`s would cost more than reading their files.
    matches = [""] if root == origin else glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207
    with _readable():
        found = {name for match in matches for name in _walk(f"{root}/", match.replace(os.sep, "/").rstrip("/"))}
        files = [_local_file(root / name, name) for name in in_natural_order(found)]
    return files, {str(root), *(f"{root}/{name.rpartition('/')[0]}" for name in found)}


def _walk(root: str, name: str) -> Iterator[str]:
    """The files at or under `name`. A pipe or a socket is no data, but a broken link is there to be reported."""
    if is_hidden(name):
        return
    if os.path.isfile(root + name) or not os.path.exists(root + name):  # noqa: PTH110, PTH113
        yield name
    elif os.path.isdir(root + name):  # noqa: PTH112
        for entry in list(os.scandir(root + name)):
            child = f"{name}/{entry.name}" if name else entry.name
            if not is_hidden(entry.name):
                yield from [child] if entry.is_file() else _walk(root, child)


def _local_file(path: Path, name: str) -> UserFile:
    printable = name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
    status = path.stat()
    return UserFile(path, printable, status.st_size, _stamp(status), partition_of(printable), _is_young(status))


def _stamp(status: os.stat_result) -> str:
    """No program can set a POSIX change time back."""
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _is_young(status: os.stat_result) -> bool:
    return os.name != "posix" or time.time_ns() - status.st_ctime_ns <= _SETTLED_NS


def is_hidden(name: str) -> bool:
    """Whether it is a tool's own file, such as `_SUCCESS`, `.DS_Store` or Excel's lock, or is in a tool's folder."""
    folder, _, last = name.rpartition("/")
    is_own = last in ("Thumbs.db", "desktop.ini") or (last.startswith((".", "_", "~$")) and "=" not in last)
    return is_own or (bool(folder) and is_hidden(folder))


def in_natural_order(names: Iterable[str]) -> list[str]:
    """Names sorted folder by folder, with part-2 before part-10."""

    def with_length(digits: re.Match[str]) -> str:
        return f"\1{len(digits[1]):03}{digits[1]}"

    return sorted(names, key=lambda name: (_NUMBER.sub(with_length, name).replace("/", "\0"), name))


def partition_of(name: str) -> dict[str, str | None]:
    """The values in Hive's folder names, such as `year=2024`."""
    if "=" not in name:
        return {}
    pairs = (map(unquote, part.split("=", 1)) for part in name.split("/")[:-1] if "=" in part[1:])
    return {key: None if value in ("", "__HIVE_DEFAULT_PARTITION__") else value for key, value in pairs}


def is_parquet(path: Path) -> bool:
    with _readable(), path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


def read_bytes(path: Path) -> bytes:
    """`Path.read_bytes`, in half the time for a small file."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()


@contextmanager
def _readable(paths: Iterable[Path] | None = None) -> Iterator[None]:
    """Refuse a file or a folder that cannot be read. With `paths`, a failure on any other is not the user's."""
    try:
        yield
    except OSError as error:
        if not error.filename or (paths is not None and str(error.filename) not in map(str, paths)):
            raise
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from None


@contextmanager
def holding_still(
    files: Sequence[UserFile], staging: Staging, known: Mapping[str, str], each_file: EachFile = in_turn
) -> Iterator[dict[str, str]]:
    """Refuse at the end if a file has changed. Each is given its `sha256` if that is known, or needed to tell.

    `known` has checksums by stamp. What is yielded has, by the end, those that can be trusted next time.
    """
    local, checksums = [file for file in files if not file.fetch], dict[str, str]()
    for file in files:
        file.sha256 = file.sha256 or known.get(file.stamp, "")
    # Only its bytes, before and after, can vouch for a young file.
    hash_all([file for file in local if file.is_young], staging, each_file)

    def check() -> None:
        doubted = []
        for file in local:
            if not (status := _status(file.path)) or _stamp(status) != file.stamp:
                raise _changed(file) from None
            if file.is_young and file.was_read:
                doubted.append(file)
                file.is_young = _is_young(status)
        for file, is_intact in _on_each(_is_as_hashed, doubted, each_file):
            if not is_intact:
                raise _changed(file) from None

    try:
        with _readable(file.path for file in local):
            yield checksums
    except (FeatureStoreError, OSError):
        check()  # half a file gives misleading errors
        raise
    check()
    checksums |= {file.stamp: file.sha256 for file in files if file.stamp and file.sha256 and not file.is_young}


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _changed(file: UserFile) -> DataError:
    return DataError(f"{file.name} changed while it was being read. Try again once it is complete.")


def _on_each(work: Callable[[UserFile], Any], files: Sequence[UserFile], each_file: EachFile) -> list[Any]:
    """Each file with the result of the work. Only large files are worth sending to another machine."""
    large = [file for file in files if file.size > SMALL_BYTES]
    small = [(file, work(file)) for file in files if file.size <= SMALL_BYTES]
    return [*small, *zip(large, each_file(work, large), strict=True)]


def fetch_all(files: Iterable[UserFile], staging: Staging) -> None:
    """Bring those that are not on this machine into `staging`."""

    def bring(file: UserFile) -> None:
        assert file.fetch
        file.fetch(path := staging.new_path("".join(PurePosixPath(file.name).suffixes[-2:]).lstrip(".") or "csv"))
        file.path, file.fetch = path, None

    if elsewhere := [file for file in files if file.fetch]:
        with ThreadBudget(_DOWNLOADS) as waiting:
            waiting.map(bring, elsewhere)


def hash_all(files: Sequence[UserFile], staging: Staging, each_file: EachFile) -> None:
    fetch_all(files, staging)
    with _readable(file.path for file in files):
        _on_each(partial(hash_file, staging), files, each_file)


def hash_file(staging: Staging, file: UserFile) -> None:
    """Give it its `sha256`. A large Parquet file is copied on the way, as that is usually all that a snapshot needs."""
    if file.size <= SMALL_BYTES:
        file.sha256 = hashlib.sha256(read_bytes(file.path)).hexdigest()
    elif is_parquet(file.path):
        file.copy = staging.new_path()
        file.sha256 = copy_and_hash(file.path, file.copy)
    else:
        file.sha256 = sha256_of(file.path)


def _is_as_hashed(file: UserFile) -> bool:
    if file.size <= SMALL_BYTES:
        return hashlib.sha256(read_bytes(file.path)).hexdigest() == file.sha256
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
