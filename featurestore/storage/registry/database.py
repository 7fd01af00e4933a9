"""Connections to the registry's database, its one write lock, and its schema."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, Row, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql import Executable

from featurestore.errors import StoreError, about
from featurestore.settings import Settings
from featurestore.storage.registry.engines import Postgres, Sqlite, engine_for
from featurestore.storage.registry.tables import REVISION, VERSION_TABLE

T = TypeVar("T")


class Database:
    """A store that has never been written to reads as empty, and reading does not create it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._local = threading.local()
        self._is_current = False

    @cached_property
    def _engine(self) -> Sqlite | Postgres:
        return engine_for(self._settings)

    @property
    def url(self) -> URL:
        return self._engine.url

    @property
    def name(self) -> str:
        """Where the store is, for messages."""
        return str(self._engine.name if isinstance(self._engine, Postgres) else self._settings.home)

    def require(self) -> None:
        """For work that would pass, and mean nothing, in the wrong folder."""
        if not self.exists():
            raise StoreError(
                f"there is no store at {self.name}. Work in the project's folder, or name it with --store."
            )

    def exists(self) -> bool:
        """Whether the registry has been created. An older one is upgraded, and a newer one refused."""
        if self._is_current or not self._engine.exists():
            return self._is_current
        with self._translating(), self._engine.connect() as connection:
            found = _revision(connection)
        if found not in (None, REVISION):
            self._refuse_if_newer(found)
            with about(f"the store has schema {found}, and must be upgraded"), self._transaction(upgrading=True):
                pass
        self._is_current = found is not None
        return self._is_current

    def rows(self, query: Executable) -> Sequence[Row[Any]]:
        """The result of a query, inside this thread's transaction if it has one."""
        if connection := getattr(self._local, "connection", None):
            return list(connection.execute(query))
        if not self.exists():
            return []
        with self._translating(), self._engine.connect() as connection:
            return list(connection.execute(query))

    @contextmanager
    def writing(self, undo: Callable[[], None] | None = None) -> Iterator[Connection]:
        """This thread's transaction, begun if need be. It holds the write lock from its start.

        `undo` is called, under the lock, if the transaction is known to have failed.
        """
        if connection := getattr(self._local, "connection", None):
            yield connection
            return
        self.exists()
        with self._transaction(undo) as connection:
            self._local.connection = connection
            try:
                yield connection
            finally:
                self._local.connection = None

    @contextmanager
    def _transaction(self, undo: Callable[[], None] | None = None, *, upgrading: bool = False) -> Iterator[Connection]:
        engine = self._engine
        with self._translating(), engine.locked(), engine.connect() as connection:
            engine.begin(connection, upgrading=upgrading)
            # Each write asks, since a newer release may have upgraded the store under a long-running process.
            if (found := _revision(connection)) != REVISION:
                from featurestore.storage.registry.schema import upgrade

                self._refuse_if_newer(found)
                upgrade(connection)
            try:
                yield connection
                connection.commit()
            except BaseException as error:
                if undo and engine.can_undo(connection, error):
                    undo()
                raise
        self._is_current = True

    def _refuse_if_newer(self, found: str | None) -> None:
        from featurestore.storage.registry.schema import revisions

        if found and found not in revisions():
            raise StoreError(
                f"the store at {self._engine.name} has schema {found}, from a newer release than this one, which "
                f"knows up to {REVISION}. Upgrade featurestore."
            )

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            reason = " ".join(str(error.orig).split())
            raise StoreError(f"cannot use the registry at {self._engine.name}: {reason}") from None


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    return found


def chunks(items: Sequence[T], size: int = 5_000) -> Iterator[Sequence[T]]:
    """Pieces small enough for one `IN`."""
    return (items[start : start + size] for start in range(0, len(items), size))
