"""The threads, memory and DuckDB database that one piece of work may use."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeVar

import duckdb

T = TypeVar("T")
R = TypeVar("R")


class Resources:
    """Use it as a context manager. `scratch` is a folder for spilled data, which the caller removes."""

    def __init__(self, scratch: Path, threads: int, memory_limit: int) -> None:
        self.scratch = scratch
        self.threads = threads
        self.memory_limit = memory_limit
        self._database = duckdb.connect(
            config={
                "TimeZone": "UTC",
                "threads": threads,
                # The other half is for the Arrow batches and NumPy arrays that we hold ourselves.
                "memory_limit": f"{memory_limit // 2}B",
                "temp_directory": str(scratch / "spill"),
                "autoinstall_known_extensions": False,
                "python_enable_replacements": False,
            }
        )
        self._local = threading.local()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def new_cursor(self) -> duckdb.DuckDBPyConnection:
        """A cursor of the caller's own, for a query that stays open while others run."""
        cursor = self._database.cursor()
        cursor.execute("SET enable_progress_bar = false")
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
        with ThreadPoolExecutor(self.threads, initializer=setattr, initargs=(self._local, "is_worker", True)) as pool:
            return list(pool.map(work, items))
