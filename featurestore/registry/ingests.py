"""What came of reading each of the users' files."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import delete, insert, select

from featurestore.registry.database import Database, chunks
from featurestore.registry.tables import ingests


class Ingests:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> Any:
        rows = self._database.rows(select(ingests.c.value).filter_by(key=key))
        return rows[0].value if rows else None

    def save(self, entries: Mapping[str, Any]) -> None:
        with self._database.writing() as connection:
            for keys in chunks(list(entries)):
                connection.execute(delete(ingests).where(ingests.c.key.in_(keys)))
                connection.execute(insert(ingests), [{"key": key, "value": entries[key]} for key in keys])
