"""A draft's storage: a private copy of its parent's registry, and private files in front of its parent's.

Both are in a scratch folder that ends with the draft. The parent is only read, so it can be on any kind of storage.
"""

from __future__ import annotations

import os
import shutil
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sqlalchemy import URL, Connection, Table, delete, func, insert, select

from featurestore.definitions.version import Key, Name
from featurestore.errors import StoreError
from featurestore.expr.plan import Step
from featurestore.settings import Settings
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.erasures import Erasures
from featurestore.storage.files import AREAS, Checksums, Fault, Files, StoredFile, scratch_folder, stamp
from featurestore.storage.registry import Registry, tables
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

Row = dict[str, Any]


class DraftBackend(Backend):
    """The backend of a draft whose folder exists. `DraftBackend.of` makes a new one."""

    def __init__(self, parent: Backend, folder: Path) -> None:
        super().__init__(replace(parent.settings, tracking=False), parent.progress, parent.cluster)
        self.parent = parent
        self.folder = folder
        self.is_shared = False
        url = URL.create("sqlite", database=str(folder / "registry.db"))
        self.registry = Registry(replace(parent.settings, registry=url.render_as_string()))
        # The names that the draft has changed, and that someone has changed in the parent since.
        self.conflicts: set[Name] = set()
        # The parent as it was last seen.
        self._erasures: Erasures | None = None
        self._last_event: Event | None = None
        self._parents_heads: dict[Name, Row] = {}
        self._parents_builds: set[str] = set()
        self._known_steps: dict[str, Step] = {}
        self._following = threading.Lock()
        self.close: Callable[[], object] = lambda: None

    @classmethod
    def of(cls, parent: Backend) -> Self:
        """A new draft. It ends at `close`, once nothing refers to it, or with the process."""
        stack = ExitStack()
        draft = cls(parent, stack.enter_context(scratch_folder(parent.settings.home)))
        draft.close = weakref.finalize(draft, _end, stack, draft.folder, parent.files, os.getpid())
        draft._erasures = Erasures(parent)
        with draft.registry.transaction():  # which creates it
            draft.follow()
        return draft

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, such as a worker of a grid search, reads the same folder."""
        return _reopen, (self.parent if isinstance(self.parent, DraftBackend) else self.parent.settings, self.folder)

    @cached_property
    def files(self) -> Files:
        return DraftFiles(self.folder, self.parent.files)

    @property
    def is_open(self) -> bool:
        return self.folder.is_dir()

    def open(self, entry: BuildEntry) -> Build:
        """One idea's plan is nearly that of the idea before, so what they share is parsed once."""
        build = super().open(entry)
        build.known_steps = self._known_steps
        return build

    def checked_out(self, version: Key) -> str | None:
        return super().checked_out(version) or self.parent.checked_out(version)

    def _checkout_file(self, version: Key) -> Path:
        return self.folder / super()._checkout_file(version).relative_to(self.settings.home)

    def results_of(self, build: str) -> list[str]:
        """The keys of the fits and the columns that a build holds."""
        return [row.key for row in self.registry.database.rows(select(tables.results).filter_by(build_id=build))]

    def follow(self) -> None:
        """Take in whatever the parent has recorded since it was last seen."""
        if not self.is_open:
            raise StoreError("this draft has been closed. Open another with `store.draft()`.")
        if isinstance(self.parent, DraftBackend):
            self.parent.follow()
        with self._following:
            if self.parent.registry.events.last() == self._last_event:
                return
            if self._erasures and self._erasures.are_outdated():
                self.close()
                raise StoreError("a key has been erased since this draft began, and it may hold it. Open a new draft.")
            last_event, theirs = _read_whole(self.parent.registry)
            with self.registry.database.writing() as connection:
                ids = _take_versions(connection, theirs)
                for row in (*theirs[tables.heads], *theirs[tables.builds]):
                    row["version_id"] = ids[row["version_id"]]
                self._take_heads(connection, theirs[tables.heads])
                self._take_builds(connection, theirs)
            self._last_event = last_event

    def _take_heads(self, connection: Connection, theirs: list[Row]) -> None:
        """A name that the draft has changed keeps the draft's meaning."""
        heads, before = tables.heads, self._parents_heads
        ours = {(row.kind, row.name): row._asdict() for row in connection.execute(select(heads))}
        self._parents_heads, taken = {(row["kind"], row["name"]): row for row in theirs}, []
        for name, head in self._parents_heads.items():
            if ours.get(name) in (before.get(name), head):
                taken.append(head)
                self.conflicts.discard(name)
            elif head != before.get(name):
                self.conflicts.add(name)
        _insert(connection, heads, taken)

    def _take_builds(self, connection: Connection, theirs: dict[Table, list[Row]]) -> None:
        """Builds, the rows of other tables, and the events. A build that the draft made stays the draft's."""
        builds = tables.builds
        own = set(connection.scalars(select(builds.c.id))) - self._parents_builds
        shared = [row for row in theirs[builds] if row["id"] not in own]
        for deleted in self._parents_builds - {row["id"] for row in shared}:
            connection.execute(delete(builds).filter_by(id=deleted))
        self._parents_builds = {row["id"] for row in shared}
        _insert(connection, builds, shared)
        for table in theirs.keys() - {tables.versions, tables.inputs, tables.heads, builds, tables.events}:
            _insert(connection, table, theirs[table])
        seen = self._last_event.sequence if self._last_event else 0
        new = [Event(**row) for row in theirs[tables.events] if row["sequence"] > seen and row["name"] not in own]
        new.sort(key=lambda event: event.sequence)
        if (last := self.registry.events.last()) and last != self._last_event:
            new = list(_placed_after(last, new, connection))
        _insert(connection, tables.events, [*map(vars, new)])


def _read_whole(registry: Registry) -> tuple[Event | None, dict[Table, list[Row]]]:
    """A registry's last event, and all its rows as they stood at that event."""
    while True:
        last = registry.events.last()
        rows = {
            table: [row._asdict() for row in registry.database.rows(select(table))]
            for table in tables.metadata.sorted_tables
        }
        if registry.events.last() == last:
            return last, rows


def _take_versions(connection: Connection, theirs: dict[Table, list[Row]]) -> dict[int, int]:
    """Add the versions that the draft lacks, and give the draft's id for each of the parent's.

    A number never changes its meaning in a draft. So where both have added versions of a name, their numbers differ.
    """
    versions = tables.versions
    ours = connection.execute(select(versions.c.id, versions.c.kind, versions.c.name, versions.c.hash)).all()
    known, numbers = {row[1:]: row.id for row in ours}, Counter(row[1:3] for row in ours)
    last_id, ids, new = connection.scalar(select(func.max(versions.c.id))) or 0, {}, list[Row]()
    for row in sorted(theirs[versions], key=lambda row: row["id"]):
        if (key := (row["kind"], row["name"], row["hash"])) not in known:
            numbers[key[:2]] += 1
            known[key] = last_id + len(new) + 1
            new.append(row | {"id": known[key], "number": numbers[key[:2]]})
        ids[row["id"]] = known[key]
    _insert(connection, versions, new)
    _insert(connection, tables.inputs, [{name: ids[id] for name, id in row.items()} for row in theirs[tables.inputs]])
    return ids


def _placed_after(last: Event, events: list[Event], connection: Connection) -> Iterator[Event]:
    """Events of the parent's that come after the draft's own take the draft's numbers, and a place in its chain."""
    for event in events:
        name = event.details.get("set", event.name)
        number = connection.scalar(select(tables.versions.c.number).filter_by(name=name, hash=event.hash))
        placed = replace(event, sequence=last.sequence + 1, version=number or event.version)
        yield (last := replace(placed, chain=placed.chained_to(last.chain)))


def _insert(connection: Connection, table: Table, rows: list[Row]) -> None:
    if rows:
        connection.execute(insert(table).prefix_with("OR REPLACE"), rows)


def _reopen(parent: DraftBackend | Settings, folder: Path) -> DraftBackend:
    return DraftBackend(Backend(parent) if isinstance(parent, Settings) else parent, folder)


def _end(stack: ExitStack, folder: Path, parent: Files, owner: int) -> None:
    if os.getpid() != owner:  # a forked process must leave its parent's draft alone
        return
    with stack:
        for path in (path for area in AREAS for path in folder.glob(f"{area}/*")):
            with suppress(OSError), _keeping_checksum(parent.home / path.relative_to(folder), parent.checksums):
                path.unlink()
        if parent.cache.is_dir():
            parent.checksums.save()


class DraftFiles(Files):
    """New files stay in the draft's folder. One of the parent's is linked there at first use, so gc cannot take it."""

    def __init__(self, folder: Path, parent: Files) -> None:
        super().__init__(folder, cache_limit=parent.cache_limit)
        self._parent = parent
        if parent.home.is_dir():
            self.cache, self.checksums = parent.cache, parent.checksums

    def fault(self, file: StoredFile) -> Fault | None:
        if not (self.home / file.path).exists() and (fault := self._borrow(file)):
            return fault
        return super().fault(file)

    def inspect(self, file: StoredFile) -> Fault | None:
        return super().inspect(file) if (self.home / file.path).exists() else self._parent.inspect(file)

    def _borrow(self, file: StoredFile) -> Fault | None:
        if fault := self._parent.fault(file):
            return fault
        (target := self.home / file.path).parent.mkdir(exist_ok=True)
        try:
            share(self._parent.home / file.path, target, self.checksums)
        except FileNotFoundError:
            return "missing"
        return None


def share(original: Path, target: Path, checksums: Checksums) -> None:
    """Give a stored file a second name. It is copied only across file systems, or if it is another user's."""
    with _keeping_checksum(original, checksums):
        try:
            target.hardlink_to(original)
        except FileExistsError:
            pass
        except OSError:
            partial = target.with_name(f".{target.name}.{os.getpid()}.{threading.get_ident()}")
            shutil.copyfile(original, partial).replace(target)


@contextmanager
def _keeping_checksum(path: Path, checksums: Checksums) -> Iterator[None]:
    """Adding or removing a link changes a file's stamp, and would have it hashed again."""
    digest = checksums.known(path)
    yield
    if digest:
        checksums.note(stamp(path.stat()), digest)
