"""Hashing that goes on while a file is written, so that neither waits for the other."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from threading import Event
from typing import Any

_CHUNK_BYTES = 2**20
_SYNC_BYTES = 2**25
_PAUSE_SECONDS = 0.05


def copy_and_hash(source: Path, target: Path) -> str:
    """Copy a file, and return the SHA-256 of the copy. Reading and hashing, writing, and the disk all work at once."""
    if source.stat().st_size <= _CHUNK_BYTES:
        target.write_bytes(content := source.read_bytes())
        return hashlib.sha256(content).hexdigest()
    digest, buffers = hashlib.sha256(), cycle(memoryview(bytearray(_CHUNK_BYTES)) for _ in range(2))
    with source.open("rb") as reader, target.open("wb") as writer, ThreadPoolExecutor(2) as pool:
        writing: Future[Any] = pool.submit(lambda: None)
        syncing, unsynced = writing, 0
        while size := reader.readinto(buffer := next(buffers)):
            writing.result()
            writing = pool.submit(writer.write, buffer[:size])
            digest.update(buffer[:size])
            if (unsynced := unsynced + size) >= _SYNC_BYTES and syncing.done():
                syncing.result()
                syncing, unsynced = pool.submit(os.fsync, writer.fileno()), 0
        writing.result()
        syncing.result()
    return digest.hexdigest()


@contextmanager
def hashing_as_written(path: Path) -> Iterator["hashlib._Hash"]:
    """Make a file, for the caller to append to. A thread hashes and syncs it meanwhile, and has all of it on exit."""
    digest, finished = hashlib.sha256(), Event()

    def follow() -> None:
        is_last, synced = False, 0
        while not is_last:
            is_last = finished.wait(_PAUSE_SECONDS)
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
            if not is_last and file.tell() - synced >= _SYNC_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()

    with path.open("w+b", buffering=0) as file, ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            yield digest
        finally:
            finished.set()
        following.result()


def same_bytes(first: Path, second: Path) -> bool:
    """Unlike `filecmp`, it remembers nothing by the files' times."""
    with first.open("rb") as one, second.open("rb") as other:
        while chunk := one.read(_CHUNK_BYTES):
            if chunk != other.read(_CHUNK_BYTES):
                return False
        return not other.read(1)
