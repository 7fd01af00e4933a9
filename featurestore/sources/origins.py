"""The user's files: fetching and hashing them, and making sure that they hold still while they are read."""

import filecmp
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from pathlib import Path, PurePosixPath
from typing import Any, Self

from featurestore.errors import DataError, FeatureStoreError
from featurestore.storage.files import Staging, is_settled, sha256_of, stamp
from featurestore.threads import Pending, ThreadBudget

CHUNK_BYTES = 2**20
SYNC_BYTES = 2**25
SMALL_BYTES = 2**22  # a file no larger is read whole, and may be packed with others
_DOWNLOADS = 8  # threads that wait for a server need no core of their own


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

    @classmethod
    def local(cls, path: Path, name: str, partition: dict[str, str | None]) -> Self:
        status = path.stat()
        return cls(path, name, status.st_size, stamp(status), partition, not is_settled(status))


# Does some work on each file, somewhere. What the work notes on a file is there afterwards.
EachFile = Callable[[Callable[[UserFile], Any], Sequence[UserFile]], list[Any]]


def in_turn(work: Callable[[UserFile], Any], files: Sequence[UserFile]) -> list[Any]:
    return [work(file) for file in files]


def is_parquet(path: Path) -> bool:
    with readable(), path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(5) == b"PAR1\x15"


def read_bytes(path: Path) -> bytes:
    """`Path.read_bytes`, in half the time for a small file."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()


@contextmanager
def readable(paths: Iterable[Path] | None = None) -> Iterator[None]:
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
            if not (status := _status(file.path)) or stamp(status) != file.stamp:
                raise _changed(file) from None
            if file.is_young and file.was_read:
                doubted.append(file)
                file.is_young = not is_settled(status)
        for file, is_intact in _on_each(_is_as_hashed, doubted, each_file):
            if not is_intact:
                raise _changed(file) from None

    try:
        with readable(file.path for file in local):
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
    with readable(file.path for file in files):
        _on_each(partial(hash_file, staging), files, each_file)


def hash_file(staging: Staging, file: UserFile) -> None:
    """Give it its `sha256`. A large Parquet file is copied on the way, as that is usually all that a snapshot needs."""
    if file.size <= SMALL_BYTES:
        file.sha256 = hashlib.sha256(read_bytes(file.path)).hexdigest()
    elif is_parquet(file.path):
        file.sha256, file.copy = copy_and_hash(file.path, copy := staging.new_path()), copy
    else:
        file.sha256 = sha256_of(file.path)


def _is_as_hashed(file: UserFile) -> bool:
    if file.size <= SMALL_BYTES:
        return hashlib.sha256(read_bytes(file.path)).hexdigest() == file.sha256
    return filecmp.cmp(file.path, file.copy, shallow=False) if file.copy else sha256_of(file.path) == file.sha256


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
