"""The Parquet files of a snapshot: writing one, hashing its values, and finding the rows that two share."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.expr.arrow import ARROW_TYPES, flags, whole
from featurestore.expr.nodes import Type
from featurestore.hashing import content_hash
from featurestore.sources.columns import bytes_of, type_of
from featurestore.sources.origins import CHUNK_BYTES, SYNC_BYTES
from featurestore.sources.parquet import batch_rows
from featurestore.threads import ThreadBudget

_GROUP_BYTES = 2**25
_PAGE_BYTES = 2**20
_WIDENINGS = (("int", "float"), ("date", "timestamp"))


class CopyWriter:
    """Writes tables to one Parquet file, in row groups of a useful size, while the caller makes the next.

    The bytes are hashed and synced as they are written. `sha256` is there once the `with` block has ended.
    """

    sha256: str

    def __init__(self, path: Path, budget: ThreadBudget) -> None:
        self._path, self._budget = path, budget
        self._file: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._digest, self._synced = hashlib.sha256(), 0
        self._cleanup = ExitStack()
        self._written = self._cleanup.enter_context(path.open("w+b", buffering=0))
        self._disk = self._cleanup.enter_context(ThreadBudget(2))  # waiting for a disk takes no core
        self._writing = self._syncing = ThreadBudget(1).start(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._cleanup:
            if self._waiting and not failure:
                self._flush()
            self._writing.result()
            self._syncing.result()
            if self._file:
                self._file.close()
            self._hash_new_bytes()
        self.sha256 = self._digest.hexdigest()

    def write(self, table: pa.Table) -> None:
        self._waiting.append(table)
        rows, size = sum(map(len, self._waiting)), sum(one.get_total_buffer_size() for one in self._waiting)
        if rows >= BATCH_ROWS or size >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        table, self._waiting = pa.concat_tables(self._waiting), []
        self._writing.result()
        if not self._file:
            self._file = pq.ParquetWriter(self._path, table.schema, write_statistics=False, **_encodings(table))
            self._cleanup.callback(self._file.close)
        self._writing = self._budget.start(self._append, self._file, table)

    def _append(self, file: pq.ParquetWriter, table: pa.Table) -> None:
        file.write_table(table)
        self._hash_new_bytes()
        if self._written.tell() - self._synced >= SYNC_BYTES and (not self._synced or self._syncing.done()):
            self._syncing.result()
            self._syncing, self._synced = self._disk.start(os.fsync, self._written.fileno()), self._written.tell()

    def _hash_new_bytes(self) -> None:
        while chunk := self._written.read(CHUNK_BYTES):
            self._digest.update(chunk)


def _encodings(table: pa.Table) -> dict[str, Any]:
    """The Parquet writer's settings that make rows such as these both small and quick to read."""
    text = [field.name for field in table.schema if field.type == pa.string()]
    # Other floats hardly compress, and trying takes longer than writing them.
    samples = {field.name: table[field.name][:4096].drop_null() for field in table.schema if field.type == pa.float64()}
    repeating = [name for name, sample in samples.items() if len(sample.unique()) < 0.9 * len(sample)]
    counts = [field.name for field in table.schema if field.type == pa.int64() or pa.types.is_temporal(field.type)]
    longest = max((table[name].nbytes for name in text), default=0) + 1
    return {
        "use_dictionary": [*text, *repeating],
        "column_encoding": dict.fromkeys(counts, "DELTA_BINARY_PACKED"),
        "compression": dict.fromkeys(set(table.column_names) - {*samples, *counts}, "snappy"),
        "write_batch_size": min(2**16, _PAGE_BYTES * len(table) // longest + 1),
        "max_rows_per_page": 2**16,
    }


def hash_values(path: Path, budget: ThreadBudget) -> str:
    """The SHA-256 of the values in one of our copies, whatever bytes the Parquet writer chose."""

    def update(column: tuple[str, pa.Array]) -> None:
        name, values = column
        for digest, part in zip(digests[name], _streams(values), strict=False):
            digest.update(part)

    with pq.ParquetFile(path, pre_buffer=False, buffer_size=CHUNK_BYTES) as file:
        digests = {name: [hashlib.sha256() for _ in range(5)] for name in file.schema_arrow.names}
        for batch in file.iter_batches(batch_rows(file.reader), use_threads=False):
            budget.map(update, zip(batch.column_names, batch.columns, strict=True))
    return content_hash([[name, *(digest.hexdigest() for digest in own)] for name, own in digests.items()])


def _streams(values: pa.Array) -> Iterator[memoryview]:
    """Runs of bytes that together define the values, and that do not depend on where batches end."""
    yield flags(values.is_valid()).data
    values = values.drop_null()
    if pa.types.is_list(values.type):
        yield np.asarray(values.value_lengths()).data
        yield from _streams(values.flatten())
    elif values.type == pa.string():
        data, offsets = bytes_of(values)
        yield np.diff(offsets).data
        yield data.data
    elif len(values):
        yield np.asarray(values).view(np.uint8).data


def leading_files(copy: Path, earlier: Sequence[Path]) -> int:
    """How many of the `earlier` files, end to end, hold exactly the first rows of `copy`."""
    types = _types(copy)
    batches, waiting = rows_from(copy, 0), pa.table({})
    for count, path in enumerate(earlier):
        if not all(name in types and _widens(type, types[name]) for name, type in _types(path).items()):
            return count
        for old in _batches(path, types):
            while len(old):
                if not len(waiting) and (waiting := next(batches, None)) is None:
                    return count
                rows = min(len(old), len(waiting))
                if not all(map(_same, old.slice(0, rows).columns, waiting.slice(0, rows).columns)):
                    return count
                old, waiting = old.slice(rows), waiting.slice(rows)
    return len(earlier)


def rows_from(copy: Path, first: int) -> Iterator[pa.Table]:
    """The rows of `copy` from position `first` on."""
    return _batches(copy, _types(copy), first)


def _batches(path: Path, types: dict[str, Type | None], first: int = 0) -> Iterator[pa.Table]:
    frame = Frame.of_files([path], {name: (name, type) for name, type in types.items() if type})
    schema = pa.schema({name: ARROW_TYPES[type] if type else pa.null() for name, type in types.items()})
    scans = (frame.scan(list(frame.stored), part) for part in frame.parts if part.stop > first)
    for start, batch in chain.from_iterable(scans):
        if start + len(batch) > first:
            rows = batch.slice(max(first - start, 0), len(batch) - max(first - start, 0))
            yield pa.table([rows[name] if type else pa.nulls(len(rows)) for name, type in types.items()], schema=schema)


def _types(path: Path) -> dict[str, Type | None]:
    """None stands for a column that has no values, and so no type."""
    return {field.name: None if field.type == pa.null() else type_of(field.type) for field in pq.read_schema(path)}


def _widens(old: Type | None, new: Type | None) -> bool:
    return old in (None, new) or (old, new) in _WIDENINGS


def _same(old: pa.ChunkedArray, new: pa.ChunkedArray) -> bool:
    if old.type == pa.float64():  # by their bits, since -0.0 equals 0.0
        return bool(whole(old).view(pa.int64()).equals(whole(new).view(pa.int64())))
    return bool(old.equals(new))
