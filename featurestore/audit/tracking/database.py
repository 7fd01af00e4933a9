"""MLflow's SQLite files: creating the one inside a store, and the jobs that MLflow's API cannot do.

The API has no call that changes where artifacts are, which a moved store needs. And it takes longer to load than
`lineage` takes in all, so a file's model versions are read directly. Nothing else touches MLflow's tables.
"""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from featurestore.audit.tracking.locations import DATABASE

ARTIFACTS = "mlartifacts"
EXPERIMENT = "featurestore"
_LOCK_WAIT_SECONDS = 120
# MLflow keeps absolute paths in these.
_LOCATIONS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


class ModelVersion(NamedTuple):
    name: str
    version: int
    run_id: str | None

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"


def creation_lock(home: Path) -> AbstractContextManager[object]:
    """The lock under which a database is opened: two processes that create its tables break each other's work."""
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
                Path(shutil.copyfile(draft, home / f"{DATABASE}.new")).replace(home / DATABASE)
    _follow_move(home)


def model_versions(file: Path, run_ids: Collection[str]) -> list[ModelVersion]:
    """The model versions that some runs made. The file is opened read-only."""
    query = "SELECT name, version, run_id FROM model_versions WHERE current_stage IS NOT 'Deleted_Internal'"
    with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=20, uri=True)) as connection:
        return [version for version in map(ModelVersion._make, connection.execute(query)) if version.run_id in run_ids]


def vacuum(file: Path) -> None:
    """Write the file afresh, so that its free pages no longer hold what has been deleted."""
    with closing(sqlite3.connect(file, timeout=_LOCK_WAIT_SECONDS)) as connection:
        connection.execute("VACUUM")


def _follow_move(home: Path) -> None:
    """Correct the paths of a moved store. Those of MLflow's default experiment and of ours tell where it was."""
    new = f"{(home / ARTIFACTS).as_uri()}/"
    with closing(sqlite3.connect(home / DATABASE, timeout=20)) as connection, connection:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0 OR name = ?"
        paths = (location.rpartition(f"/{ARTIFACTS}/") for (location,) in connection.execute(query, [EXPERIMENT]))
        moves = [{"old": old, "new": new} for old in {above + name for above, name, _ in paths if name} - {new}]
        for table, column in _LOCATIONS if moves else ():
            connection.executemany(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column}, :old) = 1",
                moves,
            )
