"""The threads, memory and DuckDB database that one piece of work may use."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakSet

if TYPE_CHECKING:
    import duckdb

T = TypeVar("T")
R = TypeVar("R")


class Resources:
    """Use it as a context manager. `scratch` is a folder for spilled data, which the caller removes."""

    def __init__(self, scratch: Path, threads: int, memory_limit: int) -> None:
        self.scratch = scratch
        self.threads = threads
        self.memory_limit = memory_limit
        # What one thread may hold in arrays of its own.
        self.thread_memory = memory_limit // (2 * threads)
        self._config: dict[str, Any] = {
            "TimeZone": "UTC",
            "threads": threads,
            # The other half is for the Arrow batches and NumPy arrays that we hold ourselves.
            "memory_limit": f"{memory_limit // 2}B",
            "temp_directory": str(scratch / "spill"),
            "autoinstall_known_extensions": False,
            "python_enable_replacements": False,
        }
        self._database: duckdb.DuckDBPyConnection | None = None
        self._cursors: WeakSet[duckdb.DuckDBPyConnection] = WeakSet()
        self._opening = threading.Lock()
        self._local = threading.local()
        # Allocators keep freed memory by thread, so threads that last reuse it.
        self._pool = ThreadPoolExecutor(threads, initializer=setattr, initargs=(self._local, "is_worker", True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()
        if self._database:
            self._database.close()

    def new_path(self) -> Path:
        """An unused path in the scratch folder."""
        return self.scratch / uuid.uuid4().hex

    def _open(self) -> duckdb.DuckDBPyConnection:
        """Much work needs no SQL at all, and a database takes as long to open as a small build takes to run."""
        import duckdb

        with self._opening:
            self._database = self._database or duckdb.connect(config=self._config)
            return self._database

    def new_cursor(self) -> duckdb.DuckDBPyConnection:
        """A cursor of the caller's own, for a query that stays open while others run."""
        cursor = self._open().cursor()
        cursor.execute("SET enable_progress_bar = false")
        self._cursors.add(cursor)
        return cursor

    @property
    def cursor(self) -> duckdb.DuckDBPyConnection:
        """This thread's cursor, for a query that is read to its end at once."""
        if not hasattr(self._local, "cursor"):
            self._local.cursor = self.new_cursor()
        cursor: duckdb.DuckDBPyConnection = self._local.cursor
        return cursor

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`work` on each item, in threads, with the results in order. A failure cancels what has not started.

        Inside another `map` it starts no more threads.
        """
        items = list(items)
        if len(items) < 2 or self.threads == 1 or hasattr(self._local, "is_worker"):
            return [work(item) for item in items]
        futures = [self._pool.submit(work, item) for item in items]
        try:
            return [future.result() for future in futures]
        except KeyboardInterrupt:  # only this thread hears Ctrl-C, and it would wait for the others' queries
            for cursor in list(self._cursors):
                with suppress(Exception):  # it may have been closed
                    cursor.interrupt()
            raise
        finally:
            wait([future for future in futures if not future.cancel()])
