"""The threads, memory and DuckDB database that one piece of work may use."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakSet

from featurestore.threads import ThreadBudget

if TYPE_CHECKING:
    import duckdb

T = TypeVar("T")
R = TypeVar("R")


class Resources:
    """A thread `budget`, a memory limit and a DuckDB database, which are released at the end of a `with` block.

    `scratch` is a folder for spilled data, which the caller removes.
    """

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
        self.budget = ThreadBudget(threads, self._interrupt_queries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.budget.__exit__()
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
        """`work` on each item, within the thread budget, with the results in order."""

        def interruptible(item: T) -> R:
            try:
                return work(item)
            except RuntimeError as error:
                if str(error) == "Query interrupted":  # all that DuckDB leaves of Ctrl-C
                    raise KeyboardInterrupt from None
                raise

        return self.budget.map(interruptible, items)

    def _interrupt_queries(self) -> None:
        for cursor in list(self._cursors):
            with suppress(Exception):  # it may have been closed
                cursor.interrupt()
