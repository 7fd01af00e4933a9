"""Connections to the registry's database, SQLite or PostgreSQL, and its one write lock."""

import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from json import JSONDecodeError
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, NullPool, Row, create_engine, inspect, make_url
from sqlalchemy.exc import DBAPIError, NoSuchModuleError, SQLAlchemyError
from sqlalchemy.sql import Executable

from featurestore.errors import StoreError, about, missing_package
from featurestore.settings import Settings
from featurestore.storage.registry.tables import REVISION, VERSION_TABLE, create_tables, heads, ingests

_LOCK_WAIT_SECONDS = 600
_QUIET_SECONDS = 3
_CONNECT_SECONDS = 5
_ADVISORY_LOCK = 0x66_65_61_74
_LOCK_NOT_AVAILABLE = "55P03"
_LOCK_HOLDER = f"""
    SELECT concat_ws(', ', 'server process ' || pid, 'user ' || usename, nullif(application_name, ''),
        'since ' || date_trunc('second', xact_start))
    FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND objid = {_ADVISORY_LOCK} AND granted AND datname = current_database()
"""
_WAITING = "Waiting up to %d seconds for another writer of the registry: %s."

log = logging.getLogger("featurestore")


class Sqlite:
    def __init__(self, path: Path, name: str) -> None:
        self.name = name
        self.url = URL.create("sqlite", database=str(path))
        self._path = path
        self._lock_file = path.with_suffix(".lock")
        self._engine = create_engine(self.url, poolclass=NullPool, connect_args={"timeout": _LOCK_WAIT_SECONDS})

    def exists(self) -> bool:
        """Connecting would create it."""
        try:
            return self._path.stat().st_size > 0
        except (FileNotFoundError, NotADirectoryError):
            return False

    def connect(self) -> Connection:
        return self._engine.connect()

    def begin(self, connection: Connection, *, upgrading: bool) -> None:
        # SQLite alters a table by dropping it for a copy, which must not cascade to the rows that point at it.
        connection.exec_driver_sql(f"PRAGMA foreign_keys = {'OFF' if upgrading else 'ON'}")
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def can_undo(self, connection: Connection, error: BaseException) -> bool:
        """Whether nothing was committed, and the lock is still held. Ctrl-C may come just after the commit."""
        if isinstance(error, DBAPIError):
            return True
        return not connection.invalidated and bool(connection.connection.in_transaction)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Unlike SQLite's own, this lock outlasts a failed commit, and Ctrl-C can end the wait for it."""
        new_folders = [folder for folder in self._path.parents if not folder.exists()]
        try:
            with self._lock(_LOCK_WAIT_SECONDS):
                yield
        finally:
            if not self.exists():
                self._remove_if_empty(new_folders)

    def vacuum(self) -> None:
        with self.locked(), self._engine.connect() as connection:
            connection.exec_driver_sql("VACUUM")

    def _lock(self, wait: float) -> AbstractContextManager[object]:
        from filelock import FileLock

        lock = FileLock(self._lock_file, poll_interval=0.01)
        try:
            with suppress(TimeoutError):
                return lock.acquire(min(wait, _QUIET_SECONDS))
            if wait:
                log.warning(_WAITING, wait, f"the process that holds {self._lock_file}")
            return lock.acquire(wait)
        except TimeoutError:
            raise StoreError(f"another process is holding {self._lock_file}. Wait for it, or end it.") from None
        except OSError as error:
            raise StoreError(f"cannot write to the store at {self.name}: {error.strerror}.") from None

    def _remove_if_empty(self, folders: list[Path]) -> None:
        """A first write that fails must not leave a store, unless another process is making one there."""
        with suppress(OSError, StoreError), self._lock(0):
            if not self.exists():
                self._path.unlink(missing_ok=True)
                self._lock_file.unlink()
        with suppress(OSError):
            for folder in folders:
                folder.rmdir()


class Postgres:
    def __init__(self, url: URL) -> None:
        self.name = url.set(drivername="postgresql", query={}).render_as_string()
        self.url = url
        self._process = os.getpid()
        client = f"featurestore {self._process} on {socket.gethostname()}"  # whoever waits for the lock is told this
        try:
            self._engine = create_engine(
                url.set(query={"connect_timeout": str(_CONNECT_SECONDS), "application_name": client, **url.query}),
                pool_pre_ping=True,
                # A writer must see what was committed while it waited for the lock, whatever the server's default.
                isolation_level="READ COMMITTED",
            )
        except ImportError:
            raise missing_package("setting 'registry'", "psycopg[binary]") from None
        except NoSuchModuleError:
            raise StoreError("setting 'registry' names an unknown driver. Start the URL with postgresql://.") from None

    def exists(self) -> bool:
        return True

    def connect(self) -> Connection:
        if self._process != os.getpid():  # a forked process must leave its parent's connections alone
            self._engine.dispose(close=False)
            self._process = os.getpid()
        return self._engine.connect()

    def begin(self, connection: Connection, *, upgrading: bool) -> None:
        if self._lock(connection, _QUIET_SECONDS):
            return
        log.warning(_WAITING, _LOCK_WAIT_SECONDS, self._holder(connection))
        if not self._lock(connection, _LOCK_WAIT_SECONDS):
            raise StoreError(
                f"another writer is holding the registry at {self.name}: {self._holder(connection)}. "
                "Wait for it, or end it."
            )

    def _lock(self, connection: Connection, wait: float) -> bool:
        """Whether the write lock was taken within `wait` seconds."""
        try:
            connection.exec_driver_sql(f"SET LOCAL lock_timeout = {int(wait * 1000)}")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
            connection.rollback()
            return False
        connection.exec_driver_sql("SET LOCAL lock_timeout TO DEFAULT")
        return True

    def _holder(self, connection: Connection) -> str:
        return connection.exec_driver_sql(_LOCK_HOLDER).scalar() or "one that has just finished"

    def can_undo(self, connection: Connection, error: BaseException) -> bool:
        """A failure releases the lock, and a server may have committed and then lost its answer."""
        return False

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()

    def vacuum(self) -> None:
        """Only these tables ever hold a value from a source. Each is locked while it is copied, so one at a time."""
        with self.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            for table in (heads, ingests):
                connection.exec_driver_sql(f"VACUUM FULL {table.name}")


def engine_for(settings: Settings) -> Sqlite | Postgres:
    """No message here quotes the setting, which may hold a password."""
    if not settings.registry:
        return Sqlite(settings.home / "registry.db", str(settings.home))
    try:
        url = make_url(settings.registry)
    except (SQLAlchemyError, ValueError):
        raise StoreError("setting 'registry' is not a SQLAlchemy URL, such as postgresql://host/db.") from None
    if url.get_backend_name() == "sqlite" and url.database and url.database != ":memory:":
        return Sqlite(Path(url.database).absolute(), url.database)
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise StoreError("setting 'registry' must be a PostgreSQL database or a SQLite file, as postgresql://host/db.")
    if settings.registry.count("@") > 1:
        raise StoreError("setting 'registry' has more than one @. In a user's name or a password, write it as %40.")
    return Postgres(url if "+" in url.drivername else url.set(drivername="postgresql+psycopg"))


T = TypeVar("T")


class _ThreadState(threading.local):
    """One thread's connections: that of its transaction, and one for reads that `session` closes at its end."""

    writer: Connection | None = None
    reader: Connection | None = None
    session: ExitStack | None = None


class Database:
    """A store that has never been written to reads as empty, and reading does not create it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._local = _ThreadState()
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
        with self._translating(), self._reader() as connection:
            found = _revision(connection)
        if found and found != REVISION:
            self._refuse_if_newer(found)
            with about(f"the store has schema {found}, and must be upgraded"), self._transaction(upgrading=True):
                pass
        self._is_current = found is not None
        return self._is_current

    def vacuum(self) -> None:
        """Write the database afresh, so that its free pages no longer hold what has been deleted."""
        with self._translating():
            self._engine.vacuum()

    def rows(self, query: Executable) -> Sequence[Row[*tuple[Any, ...]]]:
        """The result of a query, inside this thread's transaction if it has one."""
        if connection := self._local.writer:
            with self._noticing_damage():
                return connection.execute(query).all()
        if not self.exists():
            return []
        with self._translating(), self._noticing_damage(), self._reader() as connection:
            return connection.execute(query).all()

    @contextmanager
    def session(self) -> Iterator[None]:
        """Let this thread's reads share a connection, since SQLite parses its schema for each new one.

        The connection holds no lock between reads, and each read sees all that has been committed.
        """
        if self._local.session or isinstance(self._engine, Postgres):  # which has a pool
            yield
            return
        with ExitStack() as self._local.session:
            try:
                yield
            finally:
                self._local.session = self._local.reader = None

    def _reader(self) -> AbstractContextManager[Connection]:
        local = self._local
        if not local.session:
            return self._engine.connect()
        if not local.reader or local.reader.invalidated:
            local.reader = local.session.enter_context(self._engine.connect())
        return nullcontext(local.reader)

    @contextmanager
    def writing(self, undo: Callable[[], None] | None = None) -> Iterator[Connection]:
        """This thread's transaction, begun if need be. It holds the write lock from its start.

        `undo` is called, under the lock, if the transaction is known to have failed.
        """
        if connection := self._local.writer:
            yield connection
            return
        self.exists()
        with self._transaction(undo) as connection:
            self._local.writer = connection
            try:
                yield connection
            finally:
                self._local.writer = None

    @contextmanager
    def _transaction(self, undo: Callable[[], None] | None = None, *, upgrading: bool = False) -> Iterator[Connection]:
        engine = self._engine
        with self._translating(), engine.locked(), engine.connect() as connection:
            engine.begin(connection, upgrading=upgrading)
            # Each write asks, since a newer release may have upgraded the store under a long-running process.
            if (found := _revision(connection)) is None:
                create_tables(connection)
            elif found != REVISION:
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

    def _refuse_if_newer(self, found: str) -> None:
        from featurestore.storage.registry.schema import revisions

        if found not in revisions():
            raise StoreError(
                f"the store at {self._engine.name} has schema {found}, from a newer release than this one, which "
                f"knows up to {REVISION}. Upgrade featurestore."
            )

    @contextmanager
    def _noticing_damage(self) -> Iterator[None]:
        try:
            yield
        except JSONDecodeError as error:
            raise StoreError(
                f"the registry at {self._engine.name} is damaged: a cell that should hold a JSON object has "
                f"{error.doc!r:.60}. Restore it from a backup."
            ) from None

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            reason = " ".join(str(error.orig).split())
            raise StoreError(f"cannot use the registry at {self._engine.name}: {reason}") from None
        except UnicodeEncodeError as error:  # the shell passed on bytes in another encoding
            raise StoreError(f"the registry holds only UTF-8 text, which {error.object!a:.80} is not.") from None


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    found: str | None = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar()
    return found


def chunks(items: Sequence[T], size: int = 5_000) -> Iterator[Sequence[T]]:
    """Pieces small enough for one `IN`."""
    return (items[start : start + size] for start in range(0, len(items), size))
