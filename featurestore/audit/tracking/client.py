"""Calling MLflow so that it keeps no one waiting, leaves this process as it is, and fails with our errors.

The calls themselves are made by `worker.py`, in a child process.
"""

import atexit
import json
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from featurestore.audit.tracking import AbsentError, MlflowError, database, locations
from featurestore.audit.tracking.locations import Location
from featurestore.errors import FeatureStoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.database import chunks

log = logging.getLogger("featurestore")

BUILD_TAG = "featurestore.build"
SET_TAG = "featurestore.set"
# How long a server may take over one call, unless MLFLOW_HTTP_REQUEST_TIMEOUT says otherwise.
ANSWER_SECONDS = 5
# Work on this machine cannot be down, but a busy machine is slow to load MLflow and to create its tables.
LONG_SECONDS = 300
_UPLOADS_AT_ONCE = 8
_SLOWEST_UPLOAD = 10**6  # bytes a second
# After a failure, so that a command that has several things to log waits and warns once.
_REST_SECONDS = 60
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # so that a refused connection fails at once
    # A pool would hold on to the old file if the store were deleted and made again.
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
}
_SCHEMA_COLUMNS = 1_000
_TYPES = {"int": "long", "float": "double", "bool": "boolean", "date": "datetime", "timestamp": "datetime"}


class Worker:
    """The child process. It starts when it is first needed, answers one request at a time, and ends with its parent."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._has_loaded = False

    def start(self, location: Location) -> None:
        """Begin to load what `location` needs, unless the process is running. It does not wait."""
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            self.stop()
            modules = ["mlflow", *(["mlflow.store.tracking.sqlalchemy_store"] if location.is_database else [])]
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), sys.argv[0], *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=child_environment(),
            )

    def load(self, location: Location) -> None:
        """Wait until the process has loaded MLflow."""
        with self._lock:
            self.start(location)
            if not self._has_loaded:
                self._exchange(b"", LONG_SECONDS, "MLflow could not be loaded. See why with `python -m mlflow --help`.")
                self._has_loaded = True

    def ask(self, location: Location, request: tuple[Any, ...], seconds: int) -> Any:
        """The answer to a request. If none comes in time, the process is ended, and the call with it."""
        with self._lock:
            self.load(location)
            return self._exchange(
                pickle.dumps(request), seconds, f"MLflow at {location} gave no answer in {seconds} s."
            )

    def stop_if_unused(self) -> None:
        with self._lock:
            if not self._has_loaded:
                self.stop()

    def stop(self) -> None:
        if process := self._process:
            self._process, self._has_loaded = None, False
            with suppress(BrokenPipeError), process:  # this closes its pipes, and waits for it
                process.kill()

    def _exchange(self, request: bytes, seconds: int, silence: str) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        deadline = threading.Timer(seconds, process.kill)
        try:
            deadline.start()
            process.stdin.write(request)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            raise MlflowError(silence) from None
        except BaseException:  # after Ctrl-C, this request's answer would be taken for the next one's
            self.stop()
            raise
        finally:
            deadline.cancel()


def child_environment() -> dict[str, str]:
    """The variables under which a child process imports what this one would."""
    return os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}


@cache
def _worker_of(process_id: int) -> Worker:
    """A forked process gets a worker of its own."""
    worker = Worker()
    atexit.register(lambda: worker.stop() if os.getpid() == process_id else None)
    return worker


def worker() -> Worker:
    return _worker_of(os.getpid())


class Client:
    """Makes the calls of `worker.Calls` on one store, by default the one that builds are logged to.

    Each call ends in time, and fails only with `MlflowError`.
    """

    def __init__(self, backend: Backend, location: Location | None = None) -> None:
        home = backend.settings.home
        self.location = location = location or locations.of_builds(home)
        self.environment = location.environment() | _SETTINGS
        # Where a database's artifacts go. A server has a place of its own.
        self.artifact_root = (location.file.parent if location.file else home) / database.ARTIFACTS
        timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", "")
        self._patience = LONG_SECONDS if location.file else int(timeout) if timeout.isdecimal() else ANSWER_SECONDS
        if location.file == locations.own(home).file:
            database.prepare(home, lambda draft: self._ask(Location.of_file(draft), "open", (), LONG_SECONDS))
        elif location.is_database:
            if not location.file:
                self.call("ping")
            with database.creation_lock(home):
                self.call("open", seconds=LONG_SECONDS)

    def call(self, name: str, *args: Any, seconds: int = 0) -> Any:
        """`seconds` is the time that this call may take beyond the usual."""
        return self._ask(self.location, name, args, self._patience + seconds)

    def search(self, name: str, *args: Any) -> Iterator[Any]:
        """The results of one of the `search_` calls, from every page."""
        token = None
        while True:
            page, token = self.call(name, *args, token)
            yield from page
            if not token:
                return

    def upload(self, artifact_uri: str, folder: Path) -> None:
        """Add a folder's files to a run's artifacts."""
        for files in chunks(sorted(path for path in folder.rglob("*") if path.is_file()), _UPLOADS_AT_ONCE):
            self.call("upload", artifact_uri, folder, files, seconds=upload_seconds(*files))

    def _ask(self, location: Location, name: str, args: tuple[Any, ...], seconds: int) -> Any:
        if location.is_missing and name != "open":  # MLflow would make it again, with the folders above it
            raise MlflowError(f"MLflow's database {location.file} is missing.")
        request = self.environment, Path.cwd(), location.uri, self.artifact_root.as_uri(), name, args
        result, failure = worker().ask(location, request, seconds)
        if not failure:
            return result
        text, code = failure
        reason = location.without_secrets(text).splitlines()[0][:200].rstrip(".")
        kind = AbsentError if code == "RESOURCE_DOES_NOT_EXIST" else MlflowError
        raise kind(f"MLflow at {self.location} failed: {reason}.", code)


def upload_seconds(*files: Path) -> int:
    """How long a slow connection may take to send some files."""
    return sum(file.stat().st_size for file in files) // _SLOWEST_UPLOAD


def dataset(name: str, id: str, origin: dict[str, Any], columns: Mapping[str, str], rows: int) -> dict[str, str]:
    """A table as a run's input. MLflow's own digest reads only its first rows, so the start of our id stands in."""
    shown = islice(columns.items(), _SCHEMA_COLUMNS)
    schema = [{"name": column, "type": _TYPES.get(type, "string")} for column, type in shown]
    return {
        "name": name,
        "digest": id[:32],
        "source_type": "featurestore",
        "source": json.dumps(origin),
        "schema": json.dumps({"mlflow_colspec": schema}),
        "profile": json.dumps({"num_rows": rows, "num_elements": rows * len(columns)}),
    }


@contextmanager
def loading_meanwhile(backend: Backend, *, when: bool) -> Iterator[None]:
    """Let MLflow load on another core while the block runs. If the block makes no call, it is ended again."""
    if not when or backend.settings.threads == 1:
        yield
        return
    with suppress(OSError):  # a call would meet the same failure, and report it
        worker().start(locations.of_builds(backend.settings.home))
    try:
        yield
    finally:
        worker().stop_if_unused()


def attempt(backend: Backend, location: Location, consequence: str, work: Callable[[], object]) -> None:
    """Do some work on MLflow, which is only a copy, so that any failure is a warning that ends in `consequence`.

    A tracking store that has just failed is not worth another wait and another warning, so it is left alone.
    """
    if time.monotonic() < backend.outages.get(location.uri, -_REST_SECONDS) + _REST_SECONDS:
        return
    try:
        work()
    except Exception as error:
        warn(backend, location, error, consequence)


def warn(backend: Backend, location: Location, error: Exception, consequence: str) -> None:
    """Report a failure to update a tracking store, and note the time if the fault is that store's."""
    reason = error if isinstance(error, FeatureStoreError) else location.without_secrets(f"{error!r}.")
    log.warning("%s %s", reason, consequence)
    if isinstance(error, MlflowError):
        backend.outages[location.uri] = time.monotonic()
