"""MLflow's SQLite files. The one inside a store is made once, and kept pointing at the store's own folder."""

import shutil
import sqlite3
import tempfile
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from featurestore.audit.tracking.uris import DATABASE, sqlite_uri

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
    run_id: str


def creation_lock(home: Path) -> FileLock:
    """Processes that create MLflow's tables at the same time break each other's migrations."""
    return FileLock(home / "mlflow.lock", timeout=_LOCK_WAIT_SECONDS)


def prepare(home: Path) -> None:
    if not (home / DATABASE).exists():
        with creation_lock(home):
            if not (home / DATABASE).exists():
                _create(home)
    _follow_move(home)


def model_versions(file: Path, run_ids: Collection[str]) -> list[ModelVersion]:
    """Those that the runs made. Importing MLflow to ask would take longer than all the rest of a lineage."""
    query = "SELECT name, version, run_id FROM model_versions WHERE current_stage IS NOT 'Deleted_Internal'"
    with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=20, uri=True)) as connection:
        return [version for version in map(ModelVersion._make, connection.execute(query)) if version.run_id in run_ids]


def _create(home: Path) -> None:
    """The database appears whole or not at all, since MLflow cannot resume a migration that was cut short."""
    from mlflow import MlflowClient

    with tempfile.TemporaryDirectory(prefix="featurestore-", ignore_cleanup_errors=True) as folder:
        MlflowClient(sqlite_uri(draft := Path(folder, DATABASE)))
        with closing(sqlite3.connect(draft)) as connection, connection:
            connection.execute("UPDATE experiments SET artifact_location = ?", [f"{_artifacts_uri(home)}0"])
        Path(shutil.copyfile(draft, home / f"{DATABASE}.new")).replace(home / DATABASE)


def _follow_move(home: Path) -> None:
    """The locations of MLflow's default experiment and of ours tell where the store last was."""
    new = _artifacts_uri(home)
    with closing(sqlite3.connect(home / DATABASE, timeout=20)) as connection, connection:
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0 OR name = ?"
        folders = {location.rpartition("/")[0] + "/" for (location,) in connection.execute(query, [EXPERIMENT])}
        moves = [{"old": old, "new": new} for old in folders - {new} if old.endswith(f"/{ARTIFACTS}/")]
        for table, column in _LOCATIONS if moves else ():
            connection.executemany(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column}, :old) = 1",
                moves,
            )


def _artifacts_uri(home: Path) -> str:
    return f"{(home / ARTIFACTS).as_uri()}/"
