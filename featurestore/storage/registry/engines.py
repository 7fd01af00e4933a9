"""What differs between SQLite and PostgreSQL: how to connect, and how to keep other writers out."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, create_engine, make_url
from sqlalchemy.exc import DBAPIError, NoSuchModuleError, SQLAlchemyError

from featurestore.errors import StoreError
from featurestore.settings import Settings

_LOCK_WAIT_SECONDS = 600
_CONNECT_SECONDS = 5
_ADVISORY_LOCK = 0x66_65_61_74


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

    def _lock(self, wait: float) -> AbstractContextManager[object]:
        from filelock import FileLock

        try:
            return FileLock(self._lock_file, poll_interval=0.01).acquire(wait)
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
        try:
            self._engine = create_engine(
                url.set(query={"connect_timeout": str(_CONNECT_SECONDS), **url.query}),
                pool_pre_ping=True,
                # A writer must see what was committed while it waited for the lock, whatever the server's default.
                isolation_level="READ COMMITTED",
            )
        except (ImportError, NoSuchModuleError):
            raise StoreError(
                "setting 'registry' needs psycopg. Run `pip install 'featurestore[postgres]'`, and start the URL "
                "with postgresql://."
            ) from None

    def exists(self) -> bool:
        return True

    def connect(self) -> Connection:
        if self._process != os.getpid():  # a forked process must leave its parent's connections alone
            self._engine.dispose(close=False)
            self._process = os.getpid()
        return self._engine.connect()

    def begin(self, connection: Connection, *, upgrading: bool) -> None:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")

    def can_undo(self, connection: Connection, error: BaseException) -> bool:
        """A failure releases the lock, and a server may have committed and then lost its answer."""
        return False

    def locked(self) -> AbstractContextManager[None]:
        return nullcontext()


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
