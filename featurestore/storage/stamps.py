"""File checksums, remembered for as long as the file system proves that a file has not changed."""

import hashlib
import mmap
import os
import time
from contextlib import suppress
from pathlib import Path

# File times are coarse: a file written again within one tick keeps its stamp, so a young file's stamp proves nothing.
_SETTLED_NS = 2 * 10**9
_MAPPED_BYTES = 2**27


def stamp(path: Path) -> str:
    """Text that changes whenever the file does. No program can set a POSIX change time back."""
    status = path.stat()
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def is_settled(path: Path) -> bool:
    """Whether any later write is certain to change the file's stamp."""
    return os.name == "posix" and time.time_ns() - path.stat().st_ctime_ns > _SETTLED_NS


def sha256_of(path: Path, *, is_ours: bool = False) -> str:
    """Mapping a file saves a copy, but is safe only if nobody else can cut it short."""
    with path.open("rb") as file:
        if is_ours and 0 < path.stat().st_size < _MAPPED_BYTES:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return hashlib.sha256(content).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checksums:
    """This machine's memory of the files that it has hashed. Losing it costs only time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._new: dict[str, str] = {}

    def known(self, path: Path) -> str | None:
        """The file's SHA-256, if it can be told without reading the file."""
        with suppress(OSError):
            key = stamp(path)
            digest = self._new.get(key) or (self.folder / key).read_text()
            return digest if len(digest) == 64 else None
        return None

    def of(self, path: Path) -> str:
        """The file's SHA-256."""
        if digest := self.known(path):
            return digest
        before, settled = stamp(path), is_settled(path)
        digest = sha256_of(path)
        if settled and stamp(path) == before:
            self.note(before, digest)
        return digest

    def note(self, settled_stamp: str, digest: str) -> None:
        """Remember the checksum of a file that was settled, and had this stamp before and after it was read."""
        self._new[settled_stamp] = digest

    def save(self) -> None:
        """Keep what was learned for later processes, if the store is writable."""
        with suppress(OSError):
            for key, digest in self._new.copy().items():
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / key).write_text(digest)
                self._new.pop(key, None)
