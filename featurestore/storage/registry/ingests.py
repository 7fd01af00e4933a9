"""What came of reading each of the users' files."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, TypedDict

from sqlalchemy import delete, insert, select

from featurestore.storage.registry.database import Database, chunks
from featurestore.storage.registry.tables import ingests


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
                connection.execute(insert(ingests), [{"key": key, "value": entry} for key, entry in entries.items()])

    def stale(self, kept: Container[str]) -> list[str]:
        """The keys whose file is not among the paths in `kept`."""
        query = select(ingests.c.key, ingests.c.value["file"].as_string().label("file"))
        return [row.key for row in self._database.rows(query) if row.file not in kept]

    def delete(self, keys: Sequence[str]) -> None:
        with self._database.writing() as connection:
            for some in chunks(keys):
                connection.execute(delete(ingests).where(ingests.c.key.in_(some)))
