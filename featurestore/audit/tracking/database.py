"""The SQLite file of MLflow's that is inside a store: creating it, and following the store when that moves.

MLflow's API has no call that changes where artifacts are, so that one job is done on its tables. No other is.
"""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

from featurestore.audit.tracking import MlflowError
from featurestore.audit.tracking.locations import DATABASE

ARTIFACTS = "mlartifacts"
EXPERIMENT = "featurestore"
_LOCK_WAIT_SECONDS = 120
# MLflow takes no lock while it creates its tables. It has finished once the file has been unchanged for so long.
_QUIET_SECONDS = 3
# MLflow keeps absolute paths in these.
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def creation_lock(home: Path) -> AbstractContextManager[object]:
    """The lock under which a database is opened: two processes that create its tables break each other's work."""
    from filelock import FileLock

    return FileLock(home / "mlflow.lock", timeout=_LOCK_WAIT_SECONDS) if os.access(home, os.W_OK) else nullcontext()


def prepare(home: Path, create: Callable[[Path], None]) -> None:
    """Make sure that the store has its database, and that it points at the store's present folder.

    `create` has MLflow make one at a path. It is made aside, since MLflow cannot resume a migration that was cut short.
    """
    if not (home / DATABASE).exists():
        home.mkdir(parents=True, exist_ok=True)
        with creation_lock(home), tempfile.TemporaryDirectory(prefix="featurestore-") as folder:
            if not (home / DATABASE).exists():
                create(draft := Path(folder, DATABASE))
                _put_in_place(draft, home / DATABASE)
    try:
        _follow_move(home)
    except sqlite3.Error as error:
        raise MlflowError(f"MLflow's database {home / DATABASE} cannot be used: {error}.") from None


def vacuum(file: Path) -> None:
    """Write the file afresh, so that its free pages no longer hold what has been deleted."""
    with closing(sqlite3.connect(file, timeout=_LOCK_WAIT_SECONDS)) as connection:
        connection.execute("VACUUM")


def _put_in_place(draft: Path, file: Path) -> None:
    """If MLflow has begun to create the file meanwhile, as `mlflow ui` does straight after a build, let it finish."""
    if not file.exists():
        Path(shutil.copyfile(draft, f"{file}.new")).replace(file)
        return
    while 0 <= time.time() - file.stat().st_mtime < _QUIET_SECONDS:
        time.sleep(0.1)


def _follow_move(home: Path) -> None:
    """Correct the paths of a moved store. Those of MLflow's default experiment and of ours tell where it was."""
    new, uri = f"{(home / ARTIFACTS).as_uri()}/", f"{(home / DATABASE).as_uri()}?mode=rw"
    with closing(sqlite3.connect(uri, timeout=20, uri=True)) as connection, connection:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0 OR name = ?"
        paths = (location.rpartition(f"/{ARTIFACTS}/") for (location,) in connection.execute(query, [EXPERIMENT]))
        moves = [{"old": old, "new": new} for old in {above + name for above, name, _ in paths if name} - {new}]
        for table, column in _LOCATIONS if moves else ():
            connection.executemany(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column}, :old) = 1",
                moves,
            )
