"""A snapshot: a source's rows at one moment, as Parquet files in the store."""

from typing import Any

from featurestore.expr.types import Type
from featurestore.storage.files import Record, StoredFile


class SnapshotFile(Record):
    """The Parquet copy of one of the user's files, or of a frame or a query's result."""

    file: StoredFile
    rows: int
    origin: str  # the file's name within the source; never a credential
    origin_sha256: str
    empty_rows: int = 0


class Snapshot(Record):
    """Its `id` is the hash of what was read and of how it was read.

    Each file holds `columns` under those names, in types that `expr.arrow.conform` can cast.
    """

    id: str
    files: tuple[SnapshotFile, ...]
    columns: dict[str, Type]
    # How text became values: markers, date order, decimal mark. New rows are read the same way.
    reading: dict[str, Any]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)
