"""What an online store does, and the embedded one. `publications.py` says how a store and the registry keep in step."""

import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from featurestore.errors import StoreError

# Buckets, each with its number.
Batch = Sequence[tuple[int, bytes]]
# The buckets that were asked for, or None if the head has moved.
Found = list[bytes | None] | None
_SELECT = "SELECT content FROM buckets WHERE number = ?"


class Head(NamedTuple):
    """The ids of a set's live publication, and of the one that is about to replace it. Either may be empty."""

    live: str = ""
    pending: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        live, _, pending = text.partition("+")
        return cls(live, pending)

    def __str__(self) -> str:
        return f"{self.live}+{self.pending}"


class OnlineStore(ABC):
    """One set's publications, which never change, and the head that says which to serve.

    Its `str` says where it is, without credentials. Threads may share it.
    """

    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def write(self, id: str, batches: Iterable[Batch]) -> None:
        """Store a publication. Nobody reads it until the head names it."""

    @abstractmethod
    def discard(self, id: str) -> None:
        """Free a publication, whole or partial, that the head has never named."""

    @abstractmethod
    def move_head(self, old: Head, new: Head) -> bool:
        """In one step, replace the head if it is still `old`. The publications that it stops naming are freed."""

    @abstractmethod
    def read(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        """Some buckets of the publication `id`, provided that the head is still `head`."""

    async def read_async(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        """`read`, for an event loop. A store that has to wait for a network overrides it."""
        return self.read(head, id, buckets)

    @abstractmethod
    def close(self) -> None: ...

    async def close_async(self) -> None:
        self.close()


class EmbeddedStore(OnlineStore):
    """A folder with a SQLite file for each publication. Publishers take turns, and readers take no locks.

    The head is the name of an empty file. So checking it costs one system call, and moving it renames a file that
    nobody opens, which Windows allows too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._prefix = folder, f"{folder}{os.sep}"
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._opened = ""

    def __str__(self) -> str:
        return "the embedded store"

    def head(self) -> Head:
        try:
            names = os.listdir(self._prefix)  # noqa: PTH208 (a set with no publication asks at every request)
        except FileNotFoundError:
            return Head()
        except OSError as error:
            raise StoreError(f"cannot read {self._folder}: {error.strerror}.") from None
        # Ids sort by age, so a head that a copy of the folder has left behind loses.
        return max((Head.parse(name.removesuffix(".head")) for name in names if name.endswith(".head")), default=Head())

    def write(self, id: str, batches: Iterable[Batch]) -> None:
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            self._sweep(self.head())
            with closing(sqlite3.connect(self._file(id))) as connection:
                connection.execute("PRAGMA journal_mode = OFF")
                connection.execute("CREATE TABLE buckets (number INTEGER PRIMARY KEY, content BLOB)")
                for batch in batches:
                    connection.executemany("INSERT INTO buckets VALUES (?, ?)", batch)
                connection.commit()  # which syncs the file

    def discard(self, id: str) -> None:
        with self._writing():
            self._file(id).unlink(missing_ok=True)

    def move_head(self, old: Head, new: Head) -> bool:
        if self.head() != old:
            return False
        with self._writing():
            self._marker(old).touch()
            self._marker(old).rename(self._marker(new))
        self._sweep(new)
        return True

    def read(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        if not os.access(f"{self._prefix}{head.live}+{head.pending}.head", os.F_OK) and self.head() != head:
            return None
        try:
            with self._lock:
                rows = [self._open(id).execute(_SELECT, (number,)).fetchone() for number in buckets]
        except sqlite3.Error as error:
            if self.head() != head:
                return None
            raise StoreError(f"cannot read {self._file(id)}: {error}. Publish the set again.") from None
        return [row and row[0] for row in rows]

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _open(self, id: str) -> sqlite3.Connection:
        if not self._connection or id != self._opened:
            self.close()
            uri = f"{self._file(id).as_uri()}?mode=ro&immutable=1"
            self._connection, self._opened = sqlite3.connect(uri, uri=True, check_same_thread=False), id
            self._connection.execute("PRAGMA cache_size = -64000")
        return self._connection

    def _file(self, id: str) -> Path:
        return self._folder / f"{id}.sqlite"

    def _marker(self, head: Head) -> Path:
        return self._folder / f"{head}.head"

    def _sweep(self, head: Head) -> None:
        """Delete what the head does not name. Windows keeps a file that a reader has open, until a later sweep."""
        first_release = self._folder.with_name(f"{self._folder.name}.sqlite")
        found = {*self._folder.glob("*.sqlite"), *self._folder.glob("*.head"), *([first_release] if head.live else [])}
        for path in found - {self._marker(head), *map(self._file, head)}:
            with suppress(OSError):
                path.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot write in {self._folder}: {error}.") from None
