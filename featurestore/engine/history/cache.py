"""Disposable files that hold sorted snapshots. Each proves itself whole every time it is read."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from featurestore.hashing import content_hash

_BLOCK_BYTES = 512
_SEAL_BYTES = 32


class MissingError(Exception):
    """A cached file is absent or damaged."""


@dataclass(frozen=True)
class SortCache:
    """Where one snapshot's sorted copies are kept. With no `folder`, they last only as long as the scratch folder."""

    folder: Path | None
    snapshot_id: str

    def shelf(self, arrangement: object, scratch: Path) -> "Shelf":
        """The files for one way of sorting the snapshot, which is described as JSON."""
        name = content_hash([self.snapshot_id, arrangement])[:32]
        return Shelf((self.folder or scratch) / "sorted" / self.snapshot_id / name)


@dataclass(frozen=True)
class Shelf:
    """Tables by name. A name always means the same content, so processes may race to write it."""

    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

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


def _mapped(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()
