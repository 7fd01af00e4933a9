"""When builds and analyses are logged: in the background if nobody is waiting for them, and otherwise at once.

Loading MLflow takes longer than most builds. So what is meant for the store's own database goes into a backlog, a
folder in the store, and this module is run as a program that logs it and ends. Whoever needs MLflow's copy calls `wait`
first. That also takes over from a program that failed or was killed, so the failure is reported and nothing is lost.
"""

from __future__ import annotations

import os
import pickle
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from featurestore.audit.tracking import MlflowError, locations
from featurestore.audit.tracking.client import (
    LONG_SECONDS,
    Client,
    attempt,
    child_environment,
    loading_meanwhile,
    worker,
)
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.results import BuildResult, Synced
from featurestore.storage.backend import Backend

if TYPE_CHECKING:
    import pyarrow as pa

# The program writes nothing while its parent lives, up to this long, since that may be about to delete the store.
_DELAY_SECONDS = 15
# An entry that has waited so long has lost its program, or has one that is falling behind.
_OVERDUE_SECONDS = 2 * _DELAY_SECONDS
_BUILD_IS_SAFE = "The build is safe; `featurestore sync` will log it."


def build_and_log(backend: Backend, build: Callable[[], BuildResult]) -> BuildResult:
    """Make a build, and log it if it is new."""
    with loading_meanwhile(backend, when=_is_watched(backend)):
        if not (result := build()).reused:
            log_build(backend, result.build)
    return with_run(backend, result)


def with_run(backend: Backend, result: BuildResult) -> BuildResult:
    """The result with the id of its build's run. If that is still to be logged, reading the id waits for it."""

    def find_run() -> str | None:
        wait(backend)
        entry = backend.registry.builds.get(result.build)
        return entry.mlflow_run if entry else None

    if result.mlflow_run or not backend.settings.tracking:
        return result
    return result.with_run_from(find_run) if Backlog(backend).entries() else replace(result, mlflow_run=find_run())


def log_build(backend: Backend, build_id: str) -> None:
    """A failure is only a warning."""
    if backend.settings.tracking:
        _log(backend, build_id, None, _BUILD_IS_SAFE)


def log_analysis(
    backend: Backend, build_id: str, name: str, table: pa.Table, figure: Path | None, settings: dict[str, Any]
) -> None:
    """Add an analysis to the run of its build. A failure is only a warning."""
    if backend.settings.tracking:
        from featurestore.audit.tracking.runs import write_analysis

        def write(folder: Path) -> None:
            write_analysis(folder, name, table, figure, settings)

        _log(backend, build_id, write, f"The result of {name} is not logged.")


def wait(backend: Backend) -> None:
    """Return once the backlog has been logged. A failure is only a warning."""
    if backend.settings.tracking and (backlog := Backlog(backend)).entries():
        attempt(backend, backlog.location, _BUILD_IS_SAFE, backlog.log)


def tracking_uri(backend: Backend) -> str:
    """Where builds are logged. If that is the store's own database, it is made ready to be read."""
    if (location := locations.of_builds(home := backend.settings.home)).file == locations.own(home).file:
        wait(backend)
        Client(backend, location)
    return location.uri


def sync(backend: Backend) -> Synced:
    """Log the builds and links that MLflow lacks. All that can be done is done before a failure is raised."""
    from featurestore.audit.tracking.links import copy_pending_links
    from featurestore.audit.tracking.runs import log_missing_builds

    backend.outages.clear()
    location, problems = locations.of_builds(backend.settings.home), list[str]()
    try:
        Backlog(backend).log()
    except FeatureStoreError as error:
        problems.append(str(error))
    builds, links = log_missing_builds(backend, problems), copy_pending_links(backend, problems)
    if problems:
        advice = "Nothing is lost. Run `featurestore sync` again once that is fixed."
        raise StoreError("\n".join([*dict.fromkeys(problems), advice]))
    ui = f"mlflow ui --backend-store-uri {shlex.quote(location.public)}" if location.is_database else None
    return Synced(location.public, ui, builds, links)


def _is_watched(backend: Backend) -> bool:
    """Whether the user works with MLflow, and so may read a run without asking the store."""
    return backend.settings.tracking and bool(locations.loaded_mlflow() or locations.chosen_uri())


def _log(backend: Backend, build_id: str, write: Callable[[Path], None] | None, consequence: str) -> None:
    """Log a build, unless it has its run, and add to the run the files that `write` puts in a folder."""
    backlog, location = Backlog(backend), locations.of_builds(backend.settings.home)

    def at_once() -> None:
        from featurestore.audit.tracking.runs import log_run

        with TemporaryDirectory(prefix="featurestore-") as folder:
            if write:
                write(Path(folder))
            log_run(backend, location, build_id, Path(folder))

    def through_backlog() -> None:
        entry = backlog.add(build_id, write)
        if _is_watched(backend) or backlog.is_overdue():
            backlog.log()
        elif backlog.entries()[:1] == [entry]:  # otherwise, whoever logs the first goes on to this one
            backlog.log_in_background()

    attempt(backend, location, consequence, through_backlog if location == backlog.location else at_once)


class Backlog:
    """What waits to be logged to the store's own database. An entry is a folder of files to add to one build's run."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._folder = backend.settings.home / "unlogged"
        self._lock_file = self._folder / "lock"
        self.location = locations.own(backend.settings.home)

    def entries(self) -> list[Path]:
        """Oldest first. Each is named by its time and its build."""
        return sorted(self._folder.glob("[0-9]*"))

    def add(self, build_id: str, write: Callable[[Path], None] | None) -> Path:
        name = f"{time.time_ns()}-{build_id}"
        (partial := self._folder / f"partial-{name}").mkdir(parents=True)
        self._lock_file.touch()  # here, so that the program adds no file to a store that is being deleted
        if write:
            write(partial)
        return partial.rename(self._folder / name)

    def is_overdue(self) -> bool:
        with suppress(FileNotFoundError):  # it has just been logged
            return any(time.time() - entry.stat().st_mtime > _OVERDUE_SECONDS for entry in self.entries()[:1])
        return False

    def log(self, *, is_unattended: bool = False) -> None:
        """Log every entry, or wait for the process that is doing so. One that fails stays for the next try.

        The exception is one that cannot be logged whatever MLflow does, once there is a user to be told.
        """
        if not self.entries():
            return
        with self._locked():
            if self.entries():
                worker().start(self.location)
                from featurestore.audit.tracking.runs import log_run

                worker().load(self.location)  # the store may be deleted meanwhile, so nothing is written until then
            while entries := self.entries():
                try:
                    log_run(self._backend, self.location, entries[0].name.partition("-")[2], entries[0])
                except Exception as error:
                    if is_unattended or isinstance(error, MlflowError):
                        with suppress(OSError):
                            os.utime(entries[0], (0, 0))  # it is overdue at once
                    else:
                        shutil.rmtree(entries[0], ignore_errors=True)
                    raise
                shutil.rmtree(entries[0])

    def log_in_background(self) -> None:
        """Start the program, which holds none of this process's streams and can outlive it."""
        program = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,
        )
        stdin = program.stdin
        assert stdin
        pickle.dump(self._backend.settings, stdin)
        stdin.flush()  # it stays open, so that the program can tell when this process has ended

        def reap() -> None:
            program.wait()
            stdin.close()

        threading.Thread(target=reap, daemon=True).start()

    def drop_analyses(self) -> None:
        """Delete the files that have not been logged, for `erase`."""
        if self._folder.is_dir():
            with self._locked():
                for files in list(self._folder.glob("*/*")):
                    shutil.rmtree(files)

    def _locked(self) -> AbstractContextManager[object]:
        from filelock import FileLock

        try:
            # Taking the lock would make its file again, and the folders above it, in a store that is being deleted.
            return FileLock(self._lock_file).acquire(LONG_SECONDS) if self._lock_file.exists() else nullcontext()
        except OSError as error:
            raise MlflowError(f"cannot log to MLflow at {self.location}: {error}") from None


def main() -> None:
    """Log the backlog of the store whose settings are on stdin, once stdin has closed or the delay has passed."""
    backlog = Backlog(Backend(pickle.load(sys.stdin.buffer)))
    first, deadline = backlog.entries()[:1], time.monotonic() + _DELAY_SECONDS
    (parent := threading.Thread(target=os.read, args=[sys.stdin.fileno(), 1], daemon=True)).start()
    while parent.is_alive() and time.monotonic() < deadline:
        if not any(entry.exists() for entry in first):  # someone has waited for it, or the store is gone
            return
        parent.join(0.1)
    backlog.log(is_unattended=True)


if __name__ == "__main__":
    main()
