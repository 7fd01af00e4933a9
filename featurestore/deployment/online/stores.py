"""What an online store does, and the embedded one. `publications.py` says how a store and the registry keep in step."""

import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    # It changes when an alias moves, which makes readers look again.
    stamp: str = ""
    # The segments that the two publications read.
    segments: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        live, pending, stamp, segments, *_ = *text.split("+"), "", "", ""
        return cls(live, pending, stamp, tuple(filter(None, segments.split(","))))

    def __str__(self) -> str:
        return f"{self.live}+{self.pending}+{self.stamp}+{','.join(self.segments)}"

    @property
    def ids(self) -> set[str]:
        """The publications and segments that it names."""
        return {self.live, self.pending, *self.segments} - {""}


class OnlineStore(ABC):
    """One set's publications and segments, which never change, and the head that says which to serve.

    Its `str` says where it is, without credentials. Threads may share it.
    """

    @abstractmethod
    def head(self) -> Head: ...

    @abstractmethod
    def write(self, id: str, batches: Iterable[Batch]) -> None:
        """Store a publication or a segment. Nobody reads it until the head names it."""

    @abstractmethod
    def discard(self, id: str) -> None:
        """Free a publication or a segment, whole or partial, that the head has never named."""

    @abstractmethod
    def move_head(self, old: Head, new: Head) -> bool:
        """In one step, replace the head if it is still `old`. Whatever it stops naming is freed."""

    @abstractmethod
    def read(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        """Some buckets of the publication `id`, provided that the head is still `head`."""

    async def read_async(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        """`read`, for an event loop. A store that has to wait for a network overrides it."""
        return self.read(head, id, buckets)

    @abstractmethod
    def read_segment(self, id: str, buckets: Sequence[int]) -> list[bytes | None]:
        """Some buckets of a segment. They may be None once it has been freed."""

    @abstractmethod
    def close(self) -> None: ...

    async def close_async(self) -> None:
        self.close()


class EmbeddedStore(OnlineStore):
    """A folder with a SQLite file for each publication and segment. Publishers take turns, and readers take no locks.

    The head is the name of an empty file. So checking it costs one system call, and moving it renames a file that
    nobody opens, which Windows allows too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._prefix = folder, f"{folder}{os.sep}"
        self._lock = threading.Lock()
        self._connections: dict[str, sqlite3.Connection] = {}
        self._written: set[str] = set()
        # The head of the last read, and the path of its file.
        self._seen = Head(), str(self._marker(Head()))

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
            self._sweep(self.head().ids | self._written)
            self._written.add(id)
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
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            if not (markers := {Head.parse(path.stem): path for path in self._folder.glob("*.head")}):
                (markers := {Head(): self._marker(Head())})[Head()].touch()
            if max(markers) != old:
                return False
            try:
                markers.pop(old).rename(self._marker(new))
            except FileNotFoundError:
                return False
            for path in {*markers.values()} - {self._marker(new)}:
                path.unlink(missing_ok=True)
        if new.ids != old.ids:  # so this is a publisher, and no other is writing
            self._sweep(new.ids)
            with suppress(OSError):  # where the first release kept the set
                self._folder.with_name(f"{self._folder.name}.sqlite").unlink()
        return True

    def read(self, head: Head, id: str, buckets: Sequence[int]) -> Found:
        seen, marker = self._seen
        if head is not seen:
            self._close_all_but(head.ids)
            _, marker = self._seen = head, str(self._marker(head))
        if not os.access(marker, os.F_OK) and self.head() != head:
            return None
        try:
            return self._select(id, buckets)
        except sqlite3.Error as error:
            if self.head() != head:
                return None
            raise StoreError(f"cannot read {self._file(id)}: {error}. Publish the set again.") from None

    def read_segment(self, id: str, buckets: Sequence[int]) -> list[bytes | None]:
        try:
            return self._select(id, buckets)
        except sqlite3.Error:
            return [None] * len(buckets)

    def close(self) -> None:
        self._close_all_but(())

    def _select(self, id: str, buckets: Sequence[int]) -> list[bytes | None]:
        with self._lock:
            rows = [self._open(id).execute(_SELECT, (number,)).fetchone() for number in buckets]
        return [row and row[0] for row in rows]

    def _open(self, id: str) -> sqlite3.Connection:
        if not (connection := self._connections.get(id)):
            uri = f"{self._file(id).as_uri()}?mode=ro&immutable=1"
            connection = self._connections[id] = sqlite3.connect(uri, uri=True, check_same_thread=False)
            connection.execute("PRAGMA cache_size = -64000")
        return connection

    def _close_all_but(self, ids: Collection[str]) -> None:
        with self._lock:
            for id in self._connections.keys() - ids:
                self._connections.pop(id).close()

    def _file(self, id: str) -> Path:
        return self._folder / f"{id}.sqlite"

    def _marker(self, head: Head) -> Path:
        return self._folder / f"{head}.head"

    def _sweep(self, kept: Collection[str]) -> None:
        """Delete the files of all other ids. Windows keeps a file that a reader has open, until a later sweep."""
        for path in self._folder.glob("*.sqlite"):
            if path.stem not in kept:
                with suppress(OSError):
                    path.unlink()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot write in {self._folder}: {error}.") from None
