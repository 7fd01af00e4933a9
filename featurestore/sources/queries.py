"""The result of a query on any database that SQLAlchemy knows."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from featurestore.definitions.reading import DatabaseQuery
from featurestore.errors import DataError
from featurestore.expr.values import ENDLESS
from featurestore.sources.columns import column_of, trimmed
from featurestore.sources.tables import CELLS_IN_BATCH, RawBatch, RawTable, SpilledBatches, in_runs, text_size
from featurestore.storage.files import Staging

_ROWS_PER_FETCH = 2_000
# By dialect, the statement after which the database itself refuses to change anything.
_READ_ONLY = {
    "sqlite": "PRAGMA query_only = ON",
    **dict.fromkeys(("postgresql", "cockroachdb", "redshift", "oracle"), "SET TRANSACTION READ ONLY"),
    **dict.fromkeys(("mysql", "mariadb"), "SET SESSION TRANSACTION READ ONLY"),
}


class QueryResult(RawTable):
    """The query runs once. Its batches wait on disk, as they came, until their types are decided."""

    def __init__(self, query: DatabaseQuery, staging: Staging) -> None:
        self._batches = SpilledBatches(staging.folder)
        with _connected(query.url) as connection:
            result = connection.execution_options(stream_results=True, no_parameters=True).exec_driver_sql(query.sql)
            if not result.returns_rows:
                raise DataError("the query returns no rows or columns. Write a SELECT.")
            super().__init__(list(result.keys()), {"format": "query"})
            # SQLite has no types for dates and flags, and keeps them as text.
            self.is_text = self.has_numbers = connection.dialect.name == "sqlite"
            first = 1
            fetched = chain.from_iterable(result.partitions(_ROWS_PER_FETCH))
            for rows in in_runs(fetched, CELLS_IN_BATCH // len(self.names), text_size):
                columns = map(column_of, zip(*rows, strict=True))
                numbers, first = first + np.arange(len(rows)), first + len(rows)
                self._batches.append(RawBatch(list(map(trimmed, columns) if self.is_text else columns), numbers))

    def batches(self) -> Iterator[RawBatch]:
        return iter(self._batches or [RawBatch([pa.nulls(0)] * len(self.names), np.arange(0))])


@contextmanager
def _connected(template: str) -> Iterator[sa.Connection]:
    """A connection that is read-only where the database allows it. It commits nothing, and shows no secret."""
    url, secrets = _expand(template)
    try:
        with _engine(url).connect() as connection:
            if statement := _READ_ONLY.get(connection.dialect.name):
                connection.exec_driver_sql(statement)
            driver: Any = connection.connection.driver_connection
            if connection.dialect.driver == "psycopg":
                _load_infinite_times(driver)
            elif connection.dialect.driver == "pysqlite":  # ATTACH and VACUUM INTO would still create files
                driver.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            yield connection
        return
    except ImportError as error:
        message = f"the database's driver is missing. Install the package that provides '{error.name}'."
    except sa.exc.NoSuchModuleError:
        message = (
            f"no installed driver reads '{url.drivername}'. Use a name such as postgresql, or install its dialect."
        )
    except (sa.exc.SQLAlchemyError, FileNotFoundError, TypeError, ValueError) as error:
        message = f"the query failed. Check `url` and `query`: {str(getattr(error, 'orig', error)).strip()}"
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, "***")
    raise DataError(message)  # outside the handlers, so that it carries no original


def _engine(url: sa.URL) -> sa.Engine:
    """A database that is a file is opened for reading only, which also keeps a missing one from being created."""
    backend, is_file = url.get_backend_name(), url.database not in (None, "", ":memory:")
    if backend == "sqlite" and url.database and is_file:
        if "uri" not in url.query:
            if not Path(url.database).is_file():
                raise FileNotFoundError(f"there is no file {url.database}")
            url = url.set(database=Path(url.database).absolute().as_uri())
        url = url.update_query_dict({"uri": "true", "mode": "ro"})
    arguments = {"read_only": True} if backend == "duckdb" and is_file else {}
    return sa.create_engine(url, poolclass=sa.NullPool, connect_args=arguments)


def _load_infinite_times(connection: Any) -> None:
    """Have psycopg give PostgreSQL's `infinity` and `-infinity` as the ends of the calendar, where it would raise."""
    from psycopg import adapters, pq
    from psycopg.adapt import Loader

    class EndlessLoader(Loader):
        def __init__(self, oid: int, context: Any = None) -> None:
            super().__init__(oid, context)
            usual = adapters.get_loader(oid, pq.Format.TEXT)
            assert usual
            self._usual = usual(oid, context).load
            self._ends = {word.encode(): forms[oid](end) for word, end in ENDLESS.items()}

        def load(self, data: Any) -> Any:
            return self._ends.get(bytes(data)) or self._usual(data)

    forms = {
        adapters.types["date"].oid: lambda end: end.date(),
        adapters.types["timestamp"].oid: lambda end: end.replace(tzinfo=None),
        adapters.types["timestamptz"].oid: lambda end: end,
    }
    for oid in forms:
        connection.adapters.register_loader(oid, EndlessLoader)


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
