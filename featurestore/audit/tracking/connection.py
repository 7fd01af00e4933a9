"""Calling MLflow so that it cannot keep anyone waiting, and its failures are ours."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import NullPool, create_engine

from featurestore.audit.tracking import database
from featurestore.audit.tracking import uris as address
from featurestore.audit.tracking.manners import quiet_mlflow
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.database import chunks

if TYPE_CHECKING:
    from mlflow.entities import Run

log = logging.getLogger("featurestore")
T = TypeVar("T")

# How long a server may take over one call, unless MLFLOW_HTTP_REQUEST_TIMEOUT says otherwise.
ANSWER_SECONDS = 5
# Work on this machine cannot be down, but a busy machine is slow to create MLflow's tables.
_LOCAL_SECONDS = 300
_UPLOADS_AT_ONCE = 8
_SLOWEST_UPLOAD = 10**6  # bytes a second
# After a failure, so that a command that has several things to log waits and warns once.
_REST_SECONDS = 60


class MlflowError(StoreError):
    """MLflow is out of reach, or has refused. `code` is MLflow's name for a refusal."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class AbsentError(MlflowError):
    """MLflow has answered that there is no such run or model."""


class Connection:
    """An `MlflowClient` whose calls end in time, and fail only with `MlflowError`."""

    def __init__(self, uri: str, home: Path) -> None:
        self.uri = uri
        self._home = home
        is_local = address.sqlite_file(uri)
        timeout = os.environ.get("MLFLOW_HTTP_REQUEST_TIMEOUT", "")
        self._patience = _LOCAL_SECONDS if is_local else int(timeout) if timeout.isdecimal() else ANSWER_SECONDS
        if address.is_database(uri) and not is_local:  # opening it may take long, so first see that it answers
            self._run(lambda: create_engine(uri, poolclass=NullPool).connect().close(), self._patience)
        self._client = self._run(self._open, _LOCAL_SECONDS)

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        return self._run(partial(getattr(self._client, method), *args, **options), self._patience)

    def search(self, method: str, *args: Any, **options: Any) -> Iterator[Any]:
        """The results of one of the `search_` methods, from every page."""
        token = None
        while True:
            yield from (page := self.call(method, *args, **options, page_token=token))
            if not (token := page.token):
                return

    def upload(self, run: Run, folder: Path) -> None:
        """Add a folder's files to a run's artifacts."""
        # The client would remember a run's folder for the life of the process, even if the store is then copied.
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        repository = self._run(partial(get_artifact_repository, run.info.artifact_uri, self.uri), self._patience)
        if run.info.artifact_uri.startswith("file:"):
            self._run(partial(repository.log_artifacts, str(folder)), _LOCAL_SECONDS)
            return
        for paths in chunks(sorted(path for path in folder.rglob("*") if path.is_file()), _UPLOADS_AT_ONCE):
            seconds = self._patience + sum(path.stat().st_size for path in paths) // _SLOWEST_UPLOAD
            places = ("/".join(path.relative_to(folder).parent.parts) or None for path in paths)
            uploads = [partial(repository.log_artifact, str(p), place) for p, place in zip(paths, places, strict=True)]
            self._run_all(uploads, seconds)

    def _open(self) -> Any:
        from mlflow import MlflowClient

        if address.record(self.uri, self._home) == address.OWN:
            database.prepare(self._home)
        elif address.is_database(self.uri) and os.access(self._home, os.W_OK):
            with database.creation_lock(self._home):
                return MlflowClient(self.uri, self.uri)
        return MlflowClient(self.uri, self.uri)

    def _run(self, work: Callable[[], T], seconds: int) -> T:
        return self._run_all([work], seconds)[0]

    def _run_all(self, works: Sequence[Callable[[], T]], seconds: int) -> list[T]:
        outcomes, place = [_start(work) for work in works], f"MLflow at {address.public(self.uri)}"
        if wait(outcomes, seconds).not_done:
            raise MlflowError(f"{place} gave no answer in {seconds} s.")
        for error in filter(None, (outcome.exception() for outcome in outcomes)):
            code = getattr(error, "error_code", None)
            kind = AbsentError if code == "RESOURCE_DOES_NOT_EXIST" else MlflowError
            raise kind(f"{place} failed: {self._reason(error)}.", code)
        return [outcome.result() for outcome in outcomes]

    def _reason(self, error: BaseException) -> str:
        while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
            error = cause
        text = address.without_secrets(str(error).strip() or type(error).__name__, self.uri)
        return text.splitlines()[0][:200].rstrip(".")


@contextmanager
def connect(backend: Backend, uri: str | None = None) -> Iterator[Connection]:
    """A connection to the tracking store at `uri`, by default the one that builds are logged to."""
    home = backend.settings.home
    uri = uri or address.tracking_uri(home)
    with quiet_mlflow(uri):
        yield Connection(uri, home)


def ready_uri(backend: Backend) -> str:
    """The tracking URI. If it is the store's own database, that exists and points at the store's present folder."""
    home = backend.settings.home
    if address.record(uri := address.tracking_uri(home), home) == address.OWN:
        with connect(backend, uri):
            pass
    return uri


@contextmanager
def copying(backend: Backend, what: str, uri: str | None = None) -> Iterator[None]:
    """Turns any failure to update MLflow into a warning. Check `is_resting` first."""
    try:
        yield
    except Exception as error:
        uri = uri or address.tracking_uri(backend.settings.home)
        reason = error if isinstance(error, FeatureStoreError) else address.without_secrets(f"{error!r}.", uri)
        log.warning("%s %s", reason, what)
        if isinstance(error, MlflowError):
            backend.outages[uri] = time.monotonic()


def is_resting(backend: Backend, uri: str | None = None) -> bool:
    """Whether a tracking store has failed so recently that it is not worth another wait and another warning."""
    failed_at = backend.outages.get(uri or address.tracking_uri(backend.settings.home))
    return failed_at is not None and time.monotonic() - failed_at < _REST_SECONDS


def _start(work: Callable[[], T]) -> Future[T]:
    """In a thread that can be left behind: no one timeout covers HTTP, database drivers and object storage."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    return outcome
