"""Connections to the registry's database, its one write lock, and its schema."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Engine, NullPool, Row, create_engine, inspect, make_url
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.sql import Executable

from featurestore.errors import StoreError
from featurestore.registry.tables import REVISION, VERSION_TABLE
from featurestore.settings import Settings

T = TypeVar("T")
_LOCK_WAIT_SECONDS = 120
_POSTGRES_LOCK = 0x66_65_61_74


class Database:
    """A store that has never been written to reads as empty, and reading does not create it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._local = threading.local()
        self._is_current = False

    @cached_property
    def url(self) -> URL:
        if not self._settings.registry:
            return URL.create("sqlite", database=str(self._settings.home / "registry.db"))
        try:
            return make_url(self._settings.registry)
        except (SQLAlchemyError, ValueError):
            raise StoreError("setting 'registry' is not a SQLAlchemy URL, such as postgresql://host/db.") from None

    @cached_property
    def _engine(self) -> Engine:
        if self._is_sqlite:
            return create_engine(self.url, poolclass=NullPool, connect_args={"timeout": _LOCK_WAIT_SECONDS})
        return create_engine(self.url, pool_pre_ping=True)

    @property
    def _is_sqlite(self) -> bool:
        return self.url.get_backend_name() == "sqlite"

    def rows(self, query: Executable) -> Sequence[Row[Any]]:
        """The result of a query, inside this thread's transaction if it has one."""
        if connection := getattr(self._local, "connection", None):
            return list(connection.execute(query))
        with self._translating():
            if not self._is_current and not self._open():
                return []
            with self._engine.connect() as connection:
                return list(connection.execute(query))

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """This thread's transaction, begun if need be. It holds the write lock from its start."""
        if connection := getattr(self._local, "connection", None):
            yield connection
            return
        self._settings.home.mkdir(parents=True, exist_ok=True)
        with self._translating(), self._engine.connect() as connection:
            self._lock(connection)
            if not self._is_current and (found := _revision(connection)) != REVISION:
                from featurestore.registry.schema import upgrade

                upgrade(connection, found, self._name)
            self._local.connection = connection
            try:
                yield connection
                connection.commit()
                self._is_current = True
            finally:
                self._local.connection = None

    def _open(self) -> bool:
        """Whether the registry exists. An older one is upgraded."""
        if self._is_sqlite and not Path(self.url.database or "").is_file():
            return False
        with self._engine.connect() as connection:
            found = _revision(connection)
        if found not in (None, REVISION):
            with self.writing():
                pass
        self._is_current = found is not None
        return self._is_current

    def _lock(self, connection: Connection) -> None:
        if self._is_sqlite:
            connection.exec_driver_sql("PRAGMA foreign_keys = ON")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_POSTGRES_LOCK})")

    @property
    def _name(self) -> str:
        return self.url.set(query={}).render_as_string() if self._settings.registry else str(self._settings.home)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            raise StoreError(f"cannot use the registry at {self._name}: {str(error.orig).strip()}") from None


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    return found


def chunks(items: Sequence[T], size: int = 5_000) -> Iterator[Sequence[T]]:
    """Pieces small enough for one `IN`."""
    return (items[start : start + size] for start in range(0, len(items), size))
