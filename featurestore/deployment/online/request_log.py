"""The request log: what each answered row was given, what history it found and what features it got, as Parquet.

A request only adds to a list. A thread writes the list out every few seconds, as one file for each build.
"""

import atexit
import logging
import secrets
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from weakref import WeakSet

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.deployment.online.joins import OVERRIDE, ROW_TIME, RowValues
from featurestore.deployment.online.retrieval import Retriever
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.storage.backend import Backend

# A file's columns are the request's fields under their own names, these three, and those with the two prefixes.
BUILD, SERVED_AT, OVERRIDDEN = "served_by", "served_at", "overridden"
HISTORY, FEATURE = "history_", "feature_"
_FLUSH_SECONDS = 5
# Past so many requests that wait to be written, more are not logged.
_MOST_WAITING = 200_000

log = logging.getLogger("featurestore")
_open_logs: WeakSet["RequestLog"] = WeakSet()


def log_folder(backend: Backend, set_name: str) -> Path:
    return backend.settings.home / "requests" / set_name


def log_files(folder: Path) -> dict[str, list[Path]]:
    """The files of a set's log, oldest first, by build. They include all that this process has answered."""
    flush_all()
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*-*-*.parquet")):
        found.setdefault(path.stem.rpartition("-")[2], []).append(path)
    return found


@atexit.register
def flush_all() -> None:
    for each in list(_open_logs):
        each.flush()


class RequestLog:
    """Writes to `folder` until it is closed. A failure to write is logged, and never fails a request."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lost = folder, 0
        self._waiting: deque[tuple[Retriever, int, list[RowValues], list[dict[str, Any]]]] = deque()
        self._writing, self._closed = threading.Lock(), threading.Event()
        _open_logs.add(self)
        threading.Thread(target=self._run, name="featurestore-request-log", daemon=True).start()

    def add(self, served: Retriever, rows: list[RowValues], features: list[dict[str, Any]]) -> None:
        if len(self._waiting) < _MOST_WAITING:  # the caller may change the features that it is given
            self._waiting.append((served, time.time_ns() // 1_000, rows, [each.copy() for each in features]))
        else:
            self._lost += len(rows)

    def close(self) -> None:
        self._closed.set()
        self.flush()

    def flush(self) -> None:
        with self._writing:
            by_build: dict[str, tuple[Retriever, list[tuple[int, RowValues, dict[str, Any]]]]] = {}
            for _ in range(len(self._waiting)):
                served, at, rows, features = self._waiting.popleft()
                answered = by_build.setdefault(served.build, (served, []))[1]
                answered += ((at, *pair) for pair in zip(rows, features, strict=True))
            for served, answered in by_build.values():
                try:
                    self._write(served.build, _table(served, answered))
                except (OSError, pa.ArrowException) as error:
                    log.warning("%d requests could not be logged in %s: %s", len(answered), self._folder, error)
            if lost := self._lost:
                self._lost -= lost
                log.warning("%d requests were not logged, as they came faster than they could be written.", lost)

    def _run(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS):
            self.flush()

    def _write(self, build: str, table: pa.Table) -> None:
        name = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}-{build}.parquet"
        self._folder.mkdir(parents=True, exist_ok=True)
        partial = self._folder / f".{name}.partial"
        try:
            pq.write_table(table, partial)
            partial.rename(self._folder / name)
        finally:
            with suppress(OSError):
                partial.unlink()


def _table(served: Retriever, answered: list[tuple[int, RowValues, dict[str, Any]]]) -> pa.Table:
    request, (times, rows, features) = served.request, zip(*answered, strict=True)
    columns = {
        BUILD: pa.repeat(served.build, len(rows)),
        SERVED_AT: pa.array(times, ARROW_TYPES["timestamp"]),
        OVERRIDDEN: pa.array([bool(values.get(OVERRIDE)) for values in rows], pa.bool_()),
    }
    for name, type in served.pipeline.features.items():
        columns[FEATURE + name] = pa.array([each[name] for each in features], ARROW_TYPES[type])
    named = [(HISTORY + name, field) for name, field in served.history.items()]
    for name, field in (*named, *((field.name, field) for field in (*request.required, *request.ids))):
        columns[name] = pa.array([values[field.id] for values in rows], ARROW_TYPES[field.type])
    for field in request.times:
        moments = [request.row_time.value(values[ROW_TIME], field.type) for values in rows]
        columns[field.name] = pa.array(moments, ARROW_TYPES[field.type])
    return pa.table(columns)
