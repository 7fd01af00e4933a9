"""The stored records of a snapshot and of a build: what each was made from, and which files hold it."""

import json
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from featurestore.definitions.version import Key
from featurestore.expr.nodes import Type
from featurestore.storage.files import Record, StoredFile

# The path and the number of rows of each of a snapshot's files, by which two snapshots' shared rows are recognised.
FileRows = tuple[tuple[str, int], ...]


class Origin(NamedTuple):
    """One of the user's files, or a frame or a query's result."""

    name: str  # within the source; never a credential
    sha256: str
    rows: int


class SnapshotFile(Record):
    """A Parquet file that holds consecutive rows of a snapshot.

    They are those of one origin, or of many small ones that `listing` names. Rows that were appended to an origin
    later are in files of their own, which `continues` marks.
    """

    file: StoredFile
    rows: int
    origin: str
    origin_sha256: str
    empty_rows: int = 0
    listing: StoredFile | None = None  # JSON, with an `Origin` for each
    continues: bool = False


class Snapshot(Record):
    """Its `id` is the hash of what was read and of how it was read, however the rows are divided among `files`.

    The files hold `columns` under those names, in types that `expr.arrow.conform` can cast. A column that a file
    lacks is NULL there.
    """

    id: str
    files: tuple[SnapshotFile, ...]
    columns: dict[str, Type]
    # How text became values: markers, date order, decimal mark. New rows are read the same way.
    reading: dict[str, Any]
    origins_sha256: str | None = None
    table_version: str | None = None  # such as `Delta version 3`
    # Whether keys have been erased from it. Each of their rows is still in its place, with NULL in every column.
    erased: bool = False

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def contents(self) -> str:
        """Equal for snapshots of the same files, however those were read."""
        return self.origins_sha256 or "".join(file.origin_sha256 for file in self.files)

    @property
    def file_rows(self) -> FileRows:
        return tuple((part.file.path, part.rows) for part in self.files)

    def stored_files(self) -> list[StoredFile]:
        return [file for part in self.files for file in (part.file, part.listing) if file]

    def origins(self, locate: Callable[[StoredFile], Path]) -> list[Origin]:
        """Where the rows came from, in their order. `locate` gives the path of a stored file."""
        found: list[Origin] = []
        for part in self.files:
            if part.listing and not part.continues:
                found += (Origin(*each) for each in json.loads(locate(part.listing).read_bytes()))
            elif not part.listing:
                earlier = found.pop().rows if part.continues else 0
                found.append(Origin(part.origin, part.origin_sha256, earlier + part.rows))
        return found


FORMAT = 2
# Raise it when a fix changes values. It is part of each build's id and of the keys by which builds share fits and
# columns, so a set's name never again gives what the faulty code made.
REVISION = 2
Role = Literal["bookkeeping", "keep", "feature", "label"]


class Pin(Record):
    """One version of a definition."""

    name: str
    version: int
    hash: str

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"


class SourceRead(Record):
    """The snapshot that a build read for one version of a source."""

    source: Pin
    snapshot: Snapshot


class BuildColumn(Record):
    """Its values are the column `stored_as` of the files of one of the manifest's `groups`, end to end."""

    name: str
    type: Type
    role: Role
    id: str  # in the plan
    key: str  # the hash of all that decides the values
    group: int
    stored_as: str
    nulls: int
    # For history, the number of the flag that its files hold for each row that found nothing.
    flag: int | None = None


class Piece(Record):
    """What one file of a group holds: the set's rows among those of the source from `start` to `stop`.

    A later build that shares the file takes its counts from here. Counts of zero are left out.
    """

    start: int
    stop: int
    rows: int
    digest: str  # of which rows those are or, in the group that holds the splits, of each row's split
    nulls: dict[str, int] = Field(default_factory=dict)  # by stored name
    introduced: dict[str, int] = Field(default_factory=dict)  # by id, as in `Gaps`
    found_nothing: dict[str, int] = Field(default_factory=dict)


class Gaps(Record):
    """Where one computed column has no value, whether or not it is in the fetched table."""

    name: str
    introduced: int = 0  # NULLs from inputs that were not NULL
    found_nothing: int | None = None  # for history, the rows that matched no source row


class Manifest(Record):
    format: int = FORMAT
    revision: int = 1
    id: str
    set: Pin
    engine: str
    # For a backtest, the time at which its timed sources were cut.
    as_of: datetime | None = None
    untimed_sources: tuple[str, ...] = ()  # which a backtest could not cut
    created_at: str
    author: str
    sources: dict[str, SourceRead]  # by `name@hash`, as the plan names them
    features: tuple[Pin, ...]
    allow_leak: tuple[str, ...]
    source_rows: int
    # The rows that each step removed (negative) or added, in order.
    row_changes: dict[str, int]
    rows: dict[str, int]
    # What the set's own steps decided: the split's boundaries, outlier bounds, the selected columns.
    choices: dict[str, Any]
    plan: StoredFile
    parameters: tuple[StoredFile, ...]
    groups: tuple[tuple[StoredFile, ...], ...]
    # By the number of a group, a piece for each of its files. Resampled rows and format 1 have none.
    pieces: dict[int, tuple[Piece, ...]] = Field(default_factory=dict)
    columns: tuple[BuildColumn, ...]
    gaps: dict[str, Gaps]  # by id
    libraries: dict[str, str]
    # Whether `erase` has rewritten it. Its fits then rest on rows that are gone.
    erased: bool = False
    # If so, for each source of an outcome, the time up to which it was complete. Its newest rows may be gone too.
    complete_until: dict[str, int] = Field(default_factory=dict)

    @property
    def is_current(self) -> bool:
        """Whether no fix has changed values since it was built."""
        return self.revision >= REVISION

    @property
    def set_key(self) -> Key:
        return Key("set", self.set.name, self.set.hash)

    @property
    def snapshots(self) -> dict[Key, Snapshot]:
        """What it read of each version of a source."""
        return {Key("source", read.source.name, read.source.hash): read.snapshot for read in self.sources.values()}

    def names(self, role: Role) -> list[str]:
        return [column.name for column in self.columns if column.role == role]

    def files(self) -> list[StoredFile]:
        """Every file that the build needs, but for the manifest itself."""
        snapshots = [file for read in self.sources.values() for file in read.snapshot.stored_files()]
        return list(dict.fromkeys([*snapshots, self.plan, *self.parameters, *(f for g in self.groups for f in g)]))
