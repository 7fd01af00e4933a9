"""Where sorted copies of snapshots are kept: disposable files, each of which proves itself whole when it is read."""

import hashlib
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from featurestore.hashing import content_hash
from featurestore.storage.manifest import FileRows

_BLOCK_BYTES = 512
_SEAL_BYTES = 32


class MissingError(Exception):
    """A cached file is absent or damaged."""


@dataclass(frozen=True)
class SortCache:
    """Where one snapshot's sorted copies are kept. With no `folder`, they last only as long as the scratch folder.

    Given the snapshot's `files`, copies are named after those, so that a snapshot which adds to them finds them too.
    """

    folder: Path | None
    snapshot_id: str
    files: FileRows = ()
    # The source's name. The store keeps only a few copies for each.
    source: str = ""

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.files)

    def tables(self, arrangement: object, scratch: Path) -> "CachedTables":
        """The files for one way of sorting the snapshot, which is described as JSON."""
        copy = self._copy_names()[-1] if self.files else self.snapshot_id
        return CachedTables((self.folder or scratch) / "sorted" / copy / content_hash([copy, arrangement])[:32])

    def before_appends(self) -> list[Self]:
        """The caches that exist for the first few of the snapshot's files, those with the most files first."""
        names = self._copy_names()[:-1]
        held = _names_in(self.folder / "sorted") if self.folder and names else set()
        counts = [count for count, name in enumerate(names, 1) if name in held]
        return [replace(self, snapshot_id=names[count - 1], files=self.files[:count]) for count in reversed(counts)]

    def _copy_names(self) -> list[str]:
        """For the first file, the first two and so on, the folder that their sorted copies are in."""
        source, digest, names = content_hash(self.source)[:8], hashlib.sha256(), []
        for path, rows in self.files:
            digest.update(f"{path} {rows}\n".encode())
            names.append(f"{source}-{digest.hexdigest()[:32]}")
        return names


@dataclass(frozen=True)
class CachedTables:
    """Tables by name. A name always means the same content, so processes may race to write it."""

    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def names(self) -> set[str]:
        return _names_in(self.folder)

    def note_use(self) -> None:
        """The store bounds its caches by when they were last used."""
        with suppress(OSError):
            os.utime(self.folder)
            os.utime(self.folder.parent)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):  # unless the snapshot is sorted in other ways too
            self.folder.parent.rmdir()

    def put(self, name: str, table: pa.Table) -> None:
        """There is no sync: a file that a power cut leaves incomplete fails its seal."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            with pa.OSFile(str(draft), "w") as file:
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                file.write(bytes(-file.tell() % _BLOCK_BYTES))
            seal = self._seal(name, _mapped(draft))
            with draft.open("ab") as file:
                file.write(seal)
            draft.replace(self.folder / name)
        finally:
            draft.unlink(missing_ok=True)

    def get(self, name: str) -> pa.Table:
        """The table, memory-mapped."""
        try:
            content = _mapped(self.folder / name)
        except OSError as error:
            raise MissingError(name) from error
        if content.size % _BLOCK_BYTES == _SEAL_BYTES:
            body, seal = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
            if self._seal(name, body) == seal.to_pybytes():
                return pa.ipc.open_stream(body).read_all()
        raise MissingError(name)

    def _seal(self, name: str, body: pa.Buffer) -> bytes:
        """Hashing a weighted sum of each block is several times faster than hashing the blocks."""
        words = np.frombuffer(body, np.uint64).reshape(-1, _BLOCK_BYTES // 8)
        sums = np.einsum("ij,j->i", words, np.arange(1, _BLOCK_BYTES // 4, 2, dtype=np.uint64))
        return hashlib.sha256(f"{self.folder.name}/{name}".encode() + sums.tobytes()).digest()


def _names_in(folder: Path) -> set[str]:
    return {path.name for path in folder.glob("*")}


def _mapped(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()
