"""The result of a query on any database that SQLAlchemy knows."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import sqlalchemy as sa

from featurestore.definitions.reading import DatabaseQuery
from featurestore.errors import DataError
from featurestore.sources.spools import Spool
from featurestore.sources.tables import CELLS_IN_BATCH, Batch, RawTable, column_of, numbered
from featurestore.storage.files import Staging


class QueryResult(RawTable):
    """The query runs once. Its batches wait on disk, as they came, until their types are decided."""

    def __init__(self, query: DatabaseQuery, staging: Staging) -> None:
        self._spool = Spool(staging.folder)
        with _connected(query.url) as connection:
            result = connection.execution_options(stream_results=True, no_parameters=True).exec_driver_sql(query.sql)
            if not result.returns_rows:
                raise DataError("the query returns no rows or columns. Write a SELECT.")
            super().__init__(list(result.keys()), {"format": "query"})
            # SQLite has no types for dates and flags, and keeps them as text.
            self.is_text = connection.dialect.name == "sqlite"
            parts = result.partitions(CELLS_IN_BATCH // len(self.names))
            for batch in numbered([column_of(cells) for cells in zip(*rows, strict=True)] for rows in parts):
                self._spool.append(batch.trimmed() if self.is_text else batch)

    def batches(self) -> Iterator[Batch]:
        return iter(self._spool) if self._spool else numbered([[pa.nulls(0)] * len(self.names)])


@contextmanager
def _connected(template: str) -> Iterator[sa.Connection]:
    """A connection that commits nothing, and whose errors hold no secret."""
    url, secrets = _expand(template)
    try:
        if url.get_backend_name() == "sqlite" and url.database and not url.query and not Path(url.database).is_file():
            raise FileNotFoundError(f"there is no file {url.database}")  # connecting would create it
        with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
            yield connection
        return
    except ImportError as error:
        message = f"the database's driver is missing. Install the package that provides '{error.name}'."
    except (sa.exc.SQLAlchemyError, FileNotFoundError, TypeError, ValueError) as error:
        message = f"the query failed. Check `url` and `query`: {str(getattr(error, 'orig', error)).strip()}"
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "***")
    raise DataError(message)  # outside the handlers, so that it carries no original


def _expand(template: str) -> tuple[sa.URL, set[str]]:
    """The URL with its `${NAME}`s filled in, and the parts of it that no message may show."""
    secrets: set[str | None] = set()

    def value_of(match: re.Match[str]) -> str:
        if (value := os.environ.get(match[1])) is None:
            raise DataError(f"`url` needs the environment variable {match[1]}, which is not set.")
        secrets.add(value)
        is_login = 0 <= template.find("://") < match.start() < template.rfind("@")
        return quote(value, safe="") if is_login else value

    try:
        url = sa.make_url(re.sub(r"\$\{(\w+)\}", value_of, template))
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if not url:
        raise DataError("`url` is not a database URL. Write it as postgresql://user:${PASSWORD}@host/database.")
    secrets.update([url.username, url.password], *url.normalized_query.values())
    return url, {secret for secret in secrets if secret}
