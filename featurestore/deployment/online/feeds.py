"""A live source's feed: where pushed rows wait in the online store, and the embedded form of it.

A feed is a log. Each push adds one entry, readers follow the entries that their publication lacks, and `publish` trims
those that every publication has. An entry's number is larger than any before it, and is taken from the clock, so that
a server which loses its last entries never gives their numbers to others.

Beside the log is an index of the states that the source already holds, by event. It has two parts: the states that were
pushed, and a generation for those in the store's files, which is replaced if the files change other than by growing.
"""

import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock
from pydantic_core import from_json, to_json

from featurestore.deployment.online.layout import BucketCodec, DamagedError, StaleError
from featurestore.errors import StoreError
from featurestore.expr.nodes import Type

PUSHED = "pushed"
_ENTRIES_PER_READ = 200
_NAMES_PER_QUERY = 900
_BUSY_SECONDS = 30
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS feed (
        one INTEGER PRIMARY KEY, id TEXT, revision TEXT, trimmed INTEGER, last INTEGER, generation TEXT, layout BLOB
    );
    INSERT OR IGNORE INTO feed VALUES (1, '', '', 0, 0, '', x'');
    CREATE TABLE IF NOT EXISTS entries (number INTEGER PRIMARY KEY, content BLOB);
    CREATE TABLE IF NOT EXISTS held (
        generation TEXT, name BLOB, states BLOB, PRIMARY KEY (generation, name)
    ) WITHOUT ROWID;
"""
_HOLD = "INSERT INTO held VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET states = CAST(states || excluded.states AS BLOB)"


class FeedState(NamedTuple):
    """A feed has the entries after `trimmed`, through `last`. Its `id` is empty until it has been given a layout."""

    id: str = ""
    # It changes with the layout.
    revision: str = ""
    trimmed: int = 0
    last: int = 0


class FeedEntry(NamedTuple):
    """The rows of one push, by column, as records hold values.

    `replaced` says, for each row, when the next of the states that were already held is available, if there is one.
    """

    types: dict[str, Type]
    columns: dict[str, list[Any]]
    replaced: list[int | None]

    def pack(self, feed: str) -> bytes:
        return BucketCodec(feed).sealed(0, to_json(self))

    @classmethod
    def unpack(cls, feed: str, content: bytes) -> Self:
        return cls(*from_json(BucketCodec(feed).verified(0, content)[:-4]))


class LayoutChangedError(Exception):
    """The feed's layout is not the one by which the rows were read."""


class Feed(ABC):
    """The feed of the source `name`. Its `str` says where it is. Threads and processes may share it."""

    name: str

    @abstractmethod
    def state(self) -> FeedState: ...

    @abstractmethod
    def layout(self) -> bytes:
        """What pushers must know of the source. It is empty if there is none yet."""

    @abstractmethod
    def set_layout(self, old_revision: str, id: str, revision: str, generation: str, layout: bytes) -> bool:
        """In one step, replace the layout if it is still at `old_revision`, and free the generation that it named."""

    @abstractmethod
    def hold(self, generation: str, states: Sequence[tuple[bytes, bytes]]) -> None:
        """Add states to a generation of the index, each after any that it holds under the same name."""

    @abstractmethod
    def append(
        self, revision: str, entry: bytes, states: Mapping[bytes, bytes], assumed: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        """In one durable step, add an entry, and add `states` to the index. Raises LayoutChangedError.

        That is done only if, under each name in `states`, the index holds what is `assumed`, which by default is
        nothing. Otherwise, the result has what it does hold under the names where that differs.
        """

    @abstractmethod
    def trim(self, through: int) -> None:
        """Free the entries up to and including that number."""

    @abstractmethod
    def forget(self, names: Sequence[bytes]) -> None:
        """Take out of the index the pushed states that have these names."""

    def is_prepared(self) -> bool:
        """Whether it has been given a layout. Asking creates nothing."""
        return bool(self.state().id)

    def vacuum(self) -> None:  # noqa: B027 (a server frees its own memory)
        """Overwrite what has been freed."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _entries(self, after: int, most: int) -> list[tuple[int, bytes]]: ...

    def since(self, id: str, after: int) -> Iterator[tuple[int, FeedEntry]]:
        """The entries of the feed `id` that come after a number, with their own. It is refused if any are gone."""
        last = self._still_has(id, after).last
        while after < last:
            found = self._entries(after, _ENTRIES_PER_READ)
            self._still_has(id, after)
            try:
                entries = [(number, FeedEntry.unpack(id, content)) for number, content in found]
            except DamagedError:
                entries = []
            if not entries:
                raise StoreError(f"the rows that were pushed to '{self.name}' are damaged in {self}.")
            yield from entries
            after = entries[-1][0]

    def _still_has(self, id: str, after: int) -> FeedState:
        if (state := self.state()).id != id or state.trimmed > after:
            raise StaleError(f"{self} has lost the rows that were pushed to '{self.name}'. Publish the set again.")
        return state


def next_number() -> int:
    """The number for a new entry, unless the last one's is as large."""
    return time.time_ns() // 1_000


class EmbeddedFeed(Feed):
    """A SQLite file with a write-ahead log, so that readers and the one writer never wait for each other."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._path = name, folder / f"{name}.feed"
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def __str__(self) -> str:
        return "the embedded store"

    def state(self) -> FeedState:
        return FeedState(*self._select("SELECT id, revision, trimmed, last FROM feed")[0])

    def layout(self) -> bytes:
        return bytes(self._select("SELECT layout FROM feed")[0][0])

    def set_layout(self, old_revision: str, id: str, revision: str, generation: str, layout: bytes) -> bool:
        with self._writing() as database:
            found, old = database.execute("SELECT revision, generation FROM feed").fetchone()
            if found != old_revision:
                return False
            if old != generation:
                database.execute("DELETE FROM held WHERE generation NOT IN (?, ?)", (PUSHED, generation))
            changes = (id, revision, generation, layout)
            database.execute("UPDATE feed SET id = ?, revision = ?, generation = ?, layout = ?", changes)
            return True

    def hold(self, generation: str, states: Sequence[tuple[bytes, bytes]]) -> None:
        with self._writing() as database:
            database.executemany(_HOLD, ((generation, *each) for each in states))

    def append(
        self, revision: str, entry: bytes, states: Mapping[bytes, bytes], assumed: Mapping[bytes, bytes]
    ) -> dict[bytes, bytes]:
        with self._writing() as database:
            found, generation, last = database.execute("SELECT revision, generation, last FROM feed").fetchone()
            if found != revision:
                raise LayoutChangedError
            held: dict[bytes, bytes] = {}
            for name, some in self._held(database, (generation, PUSHED), list(states)):
                held[name] = held.get(name, b"") + some
            if surprises := {name: some for name, some in held.items() if some != assumed.get(name)}:
                return surprises
            database.execute("UPDATE feed SET last = ?", (number := max(last + 1, next_number()),))
            database.execute("INSERT INTO entries VALUES (?, ?)", (number, entry))
            database.executemany(_HOLD, [(PUSHED, *each) for each in states.items()])
            return {}

    def trim(self, through: int) -> None:
        with self._writing() as database:
            database.execute("UPDATE feed SET trimmed = max(trimmed, ?)", (through,))
            database.execute("DELETE FROM entries WHERE number <= ?", (through,))

    def forget(self, names: Sequence[bytes]) -> None:
        with self._writing() as database:
            database.executemany("DELETE FROM held WHERE generation = ? AND name = ?", [(PUSHED, n) for n in names])

    def is_prepared(self) -> bool:
        return self._path.exists() and super().is_prepared()

    def vacuum(self) -> None:
        self._select("VACUUM")
        self._select("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _entries(self, after: int, most: int) -> list[tuple[int, bytes]]:
        return self._select("SELECT number, content FROM entries WHERE number > ? ORDER BY 1 LIMIT ?", after, most)

    @staticmethod
    def _held(database: sqlite3.Connection, generations: Iterable[str], names: list[bytes]) -> Iterator[Any]:
        for generation in generations:
            for start in range(0, len(names), _NAMES_PER_QUERY):
                some = names[start : start + _NAMES_PER_QUERY]
                query = f"SELECT name, states FROM held WHERE generation = ? AND name IN ({','.join('?' * len(some))})"
                yield from database.execute(query, (generation, *some))

    def _select(self, query: str, *parameters: object) -> list[Any]:
        try:
            with self._lock:
                return self._open().execute(query, parameters).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot read {self._path}: {error}.") from None

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._open() as database:
                database.execute("BEGIN IMMEDIATE")
                yield database
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot write to {self._path}: {error}.") from None

    def _open(self) -> sqlite3.Connection:
        if not self._connection:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            connection = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            # SQLite does not wait for its turn to change a file's journal.
            with FileLock(self._path.with_suffix(".feed.lock")):
                if not connection.execute("PRAGMA user_version").fetchone()[0]:
                    connection.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA} PRAGMA user_version = 1;")
            connection.execute("PRAGMA synchronous = FULL")
            self._connection = connection
        return self._connection
