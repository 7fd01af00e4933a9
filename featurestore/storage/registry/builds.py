"""Which builds exist, and what each holds that another could reuse."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, delete, insert, select, update

from featurestore.definitions.version import Key
from featurestore.errors import NotFoundError, StoreError
from featurestore.storage.registry.database import Database, chunks
from featurestore.storage.registry.events import now
from featurestore.storage.registry.tables import builds, results, versions
from featurestore.storage.registry.versions import HASH_PREFIX

log = logging.getLogger("featurestore")


@dataclass(frozen=True)
class BuildEntry:
    id: str
    set: Key
    version: int
    manifest: dict[str, Any]  # the path and size of its file
    rows: dict[str, int]
    created_at: str
    used_at: str
    mlflow_run: str | None = None


class Builds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[BuildEntry]:
        """Oldest first."""
        return self._where()

    def of_set(self, key: Key) -> list[BuildEntry]:
        return self._where(versions.c.name == key.name, versions.c.kind == key.kind, versions.c.hash == key.hash)

    def last_used(self, key: Key) -> BuildEntry | None:
        return max(self.of_set(key), key=lambda entry: entry.used_at, default=None)

    def get(self, reference: str) -> BuildEntry | None:
        """The build whose id is, or starts with, `reference`."""
        prefix = reference.removeprefix("build:")
        found = self._where(builds.c.id.startswith(prefix)) if HASH_PREFIX.fullmatch(prefix) else []
        if len(found) > 1:
            raise NotFoundError(f"the ids of {len(found)} builds start with {prefix}. Give more characters.")
        return found[0] if found else None

    def holding(self, keys: Sequence[str]) -> list[BuildEntry]:
        """Builds that between them hold every one of `keys` that any does: for each key, the newest."""
        newest: dict[str, str] = {}
        for some in chunks(keys):
            query = select(results.c.key, builds.c.id).join(builds).where(results.c.key.in_(some))
            newest |= {row.key: row.id for row in self._database.rows(query.order_by(builds.c.created_at))}
        return self._where(builds.c.id.in_(set(newest.values()))) if newest else []

    def add(self, entry: BuildEntry, keys: Iterable[str]) -> None:
        version = select(versions.c.id).filter_by(**entry.set._asdict()).scalar_subquery()
        fields = {name: value for name, value in vars(entry).items() if name in builds.c}
        with self._database.writing() as connection:
            connection.execute(insert(builds).values(version_id=version, **fields))
            connection.execute(insert(results), [{"key": key, "build_id": entry.id} for key in set(keys)])

    def delete(self, id: str) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(builds).filter_by(id=id))

    def mark_used(self, entry: BuildEntry) -> None:
        """Make this the build that its set's name stands for. It writes only if another was."""
        if (last := self.last_used(entry.set)) and last.id != entry.id:
            try:
                self._update(entry.id, used_at=now())
            except StoreError as error:  # a store that cannot be written to can still be read
                log.warning("'%s' still stands for build %s, not %s: %s", entry.set.name, last.id, entry.id, error)

    def set_run(self, id: str, mlflow_run: str) -> None:
        self._update(id, mlflow_run=mlflow_run)

    def _update(self, id: str, **values: str) -> None:
        with self._database.writing() as connection:
            connection.execute(update(builds).filter_by(id=id).values(**values))

    def _where(self, *conditions: ColumnElement[bool]) -> list[BuildEntry]:
        query = select(builds, versions.c.name, versions.c.hash, versions.c.number).join(versions).where(*conditions)
        return [
            BuildEntry(
                r.id, Key("set", r.name, r.hash), r.number, r.manifest, r.rows, r.created_at, r.used_at, r.mlflow_run
            )
            for r in self._database.rows(query.order_by(builds.c.created_at))
        ]
