"""What came of reading each of the users' files."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

from sqlalchemy import delete, insert, select

from featurestore.storage.registry.database import Database, chunks
from featurestore.storage.registry.events import now
from featurestore.storage.registry.tables import ingests

# Notes that no work will ask for again, such as on yesterday's checks, can pile up behind a file that stays.
_PER_FILE, _SPARE = 10, 1_000


class Ingest(TypedDict):
    learned: Any
    file: str  # it is worth keeping for as long as this stored file is


class Ingests:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> Any:
        """What was learned, or None."""
        rows = self._database.rows(select(ingests.c.value).filter_by(key=key))
        return rows[0].value.get("learned") if rows else None

    def save(self, entries: Mapping[str, Ingest]) -> None:
        with self._database.writing() as connection:
            self.delete(list(entries))
            if entries:
                at = now()
                connection.execute(
                    insert(ingests), [{"key": key, "value": {**entry, "at": at}} for key, entry in entries.items()]
                )

    def stale(self, kept: Collection[str]) -> list[str]:
        """The keys whose file is not among the paths in `kept`, and the oldest of far more than those files need.

        The cells are read here and not in SQL, where PostgreSQL refuses any that holds a NUL.
        """
        notes = sorted(
            (row.value.get("at", ""), row.key, row.value.get("file")) for row in self._database.rows(select(ingests))
        )
        useful = [key for _, key, file in notes if file in kept]
        newest = set(useful[-(_SPARE + _PER_FILE * len(kept)) :])
        return [key for _, key, _ in notes if key not in newest]

    def delete(self, keys: Sequence[str]) -> None:
        with self._database.writing() as connection:
            for some in chunks(keys):
                connection.execute(delete(ingests).where(ingests.c.key.in_(some)))
