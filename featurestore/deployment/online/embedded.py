"""The embedded store. A publication is a SQLite file that never changes, and the next is renamed over it.

So readers take no locks, and the system frees an old file when its last reader lets go.
"""

import os
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from featurestore.deployment.online.stores import OnlineStore, Records
from featurestore.errors import StoreError


class EmbeddedStore(OnlineStore):
    def __init__(self, path: Path) -> None:
        self._path, self._name = path, str(path)
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._opened: tuple[int, ...] = ()

    def __str__(self) -> str:
        return "the embedded store"

    def replace(self, batches: Iterable[Records]) -> None:
        """The caller holds the set's lock, so any partial file is left over from a publisher that died."""
        (partial := self._path.with_suffix(".partial")).unlink(missing_ok=True)
        try:
            with closing(sqlite3.connect(partial)) as connection:
                connection.execute("PRAGMA journal_mode = OFF")
                connection.execute("PRAGMA cache_size = -64000")
                connection.execute("CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")
                for records in batches:
                    connection.executemany("INSERT INTO records VALUES (?, ?)", records)
                connection.commit()  # which syncs the file
            partial.replace(self._path)
        except sqlite3.Error as error:
            raise StoreError(f"cannot write {partial}: {error}.") from None
        finally:
            partial.unlink(missing_ok=True)

    def read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        try:
            with self._lock:
                run = self._current().execute
                found = [run("SELECT value FROM records WHERE key = ?", (key,)).fetchone() for key in keys]
        except FileNotFoundError:
            return [None] * len(keys)
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot read {self._path}: {error}. Publish the set again.") from None
        return [row and row[0] for row in found]

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _current(self) -> sqlite3.Connection:
        status = os.stat(self._name)  # noqa: PTH116 (a Path would add a tenth to each read)
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if not self._connection or stamp != self._opened:
            self.close()
            uri = f"{self._path.as_uri()}?mode=ro&immutable=1"
            self._connection, self._opened = sqlite3.connect(uri, uri=True, check_same_thread=False), stamp
            self._connection.execute("PRAGMA cache_size = -64000")
        return self._connection
