"""Parquet: reading the user's files, most of which can join the store as they are, and writing our own copies."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import BATCH_ROWS, PART_ROWS
from featurestore.expr.arrow import flags
from featurestore.hashing import content_hash
from featurestore.sources.columns import bytes_of, type_of
from featurestore.sources.facts import type_facts
from featurestore.sources.inference import Facts
from featurestore.sources.origins import CHUNK_BYTES, SYNC_BYTES
from featurestore.sources.tables import BATCH_BYTES, Batch, RawTable, numbered
from featurestore.sources.values import EXACT_FLOATS, Rule
from featurestore.threads import ThreadBudget

_GROUP_BYTES = 2**25
_PAGE_BYTES = 2**20
_SAMPLE_ROWS = 256
# In Thrift's compact form, a page's header opens with three integers, and a fourth is its checksum.
_HAS_CHECKSUMS = re.compile(rb"PAR1(\x15[\x80-\xff]*[\x00-\x7f]){3}\x15")


class Parquet(RawTable):
    """A user's file. Each page that has a checksum is verified as it is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open() as file:
            self.schema, self._metadata = file.schema_arrow, file.metadata
            leaves = [file.schema.column(leaf) for leaf in range(len(file.schema))]
            self._int96 = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
        self.rows: int = self._metadata.num_rows
        self._ranges = _named_ranges(self.schema, self.rows)
        super().__init__([*self.schema.names, *self._ranges], {"format": "parquet"})

    def _open(self) -> pq.ParquetFile:
        # As nanoseconds, INT96 times would wrap outside the years 1677 to 2262.
        return pq.ParquetFile(
            self._path,
            pre_buffer=False,
            buffer_size=CHUNK_BYTES,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )

    def batches(self, names: list[str] | None = None) -> Iterator[Batch]:
        """With `names`, which only a plain file takes, just those columns."""
        return numbered(self._blocks(names))

    def _blocks(self, names: list[str] | None) -> Iterator[list[Any]]:
        # Spark, Hive and Trino write INT96 times in UTC. Impala writes local ones, and Arrow says which it wrote.
        says_zone = "impala" in (self._metadata.created_by or "") or b"ARROW:schema" in (self._metadata.metadata or {})
        in_utc, start = () if says_zone else self._int96, 0
        with self._open() as file:
            blocks = file.iter_batches(_batch_rows(file.reader), columns=names, use_threads=False)
            for block in blocks if self.rows else [self.schema.empty_table()]:
                if names:
                    yield [block[name] for name in names]
                    continue
                self.note_orders(block.columns)
                own = zip(block.column_names, block.columns, strict=True)
                columns = [each.cast(pa.timestamp("us", "UTC")) if name in in_utc else each for name, each in own]
                indices = [steps[start : start + len(block)] for steps in self._ranges.values()]
                yield [*columns, *(pa.array(np.arange(each.start, each.stop, each.step)) for each in indices)]
                start += len(block)

    def blocks_of_twin(self, content: bytes) -> Iterator[pa.RecordBatch] | None:
        """The rows of another file, if it has the schema of this plain one. It costs far less than opening that."""
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(content), pre_buffer=False, page_checksum_verification=True)
        schema, metadata = reader.schema_arrow, reader.metadata
        is_twin = schema.equals(self.schema) and metadata.schema.equals(self._metadata.schema)
        if not is_twin or _named_ranges(schema, metadata.num_rows):
            return None
        blocks: Iterator[pa.RecordBatch] = reader.iter_batches(
            _batch_rows(reader), range(metadata.num_row_groups), use_threads=False
        )
        return blocks

    def is_plain(self) -> bool:
        """Whether frames can read it in parts as it is, with nothing but casts."""
        groups = (self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups))
        return (
            self.names == self.schema.names
            and not self._int96
            and all(rows <= 4 * PART_ROWS for rows in groups)
            and all(map(_casts_exactly, self.schema.types))
        )

    def has_checksums(self) -> bool:
        with self._path.open("rb") as file:
            return bool(_HAS_CHECKSUMS.match(file.read(32)))

    def facts_in_footer(self) -> dict[str, Facts]:
        """The facts of those columns of a plain file whose types and statistics show them all."""
        groups = [self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)]
        known = {}
        for leaf, field in enumerate(self.schema):
            statistics = [group.column(leaf).statistics for group in groups]
            nulls = sum(each.null_count or 0 for each in statistics if each)
            facts = type_facts(field.type, self.rows - nulls)
            if field.type == pa.int64() or "string" in facts:
                if not all(each and each.has_min_max for each in statistics):
                    continue
                if "string" in facts and any(each.min < "1" for each in statistics):
                    continue  # it may hold the like of 007
                if "int" in facts and any(max(-each.min, each.max) > EXACT_FLOATS for each in statistics):
                    continue
            if getattr(field.type, "unit", None) != "ns":
                known[field.name] = facts
        return known

    def follows(self, rules: dict[str, Rule]) -> bool:
        """Whether casting alone gives what the rules ask of their columns."""
        types = dict(zip(self.schema.names, self.schema.types, strict=True))
        return all(name in types and _follows(types[name], rule) for name, rule in rules.items())


def _batch_rows(reader: pq.ParquetReader) -> int:
    """How many rows to read at once: fewer if they are long, by the footer or by the first of them."""
    metadata = reader.metadata
    if metadata.num_rows <= _SAMPLE_ROWS:
        return BATCH_ROWS
    groups = range(metadata.num_row_groups)
    text = [leaf for leaf, column in enumerate(metadata.schema) if column.physical_type == "BYTE_ARRAY"]
    # Text that repeats takes little room in the file.
    first = next(reader.iter_batches(_SAMPLE_ROWS, groups, text, use_threads=False))
    stored = sum(metadata.row_group(group).total_byte_size for group in groups)
    return int(min(BATCH_ROWS, BATCH_BYTES // max(stored // metadata.num_rows, first.nbytes // len(first), 1) + 1))


def _named_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas saves a `RangeIndex` as three numbers in the footer. One that has a name is a column."""
    indices = [each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)]
    ranges = {str(each["name"]): range(each["start"], each["stop"], each["step"]) for each in indices if each["name"]}
    return {name: steps for name, steps in ranges.items() if len(steps) == rows and name not in schema.names}


def _casts_exactly(type: pa.DataType) -> bool:
    kinds = pa.types
    if kinds.is_dictionary(type):
        return type.value_type in (pa.string(), pa.large_string()) and not type.ordered
    needs_work = (
        kinds.is_decimal(type) or kinds.is_duration(type) or kinds.is_time(type) or type in (pa.uint64(), pa.uuid())
    )
    return type_of(type) is not None and not needs_work


def _follows(type: pa.DataType, rule: Rule) -> bool:
    if rule.type is None:
        return bool(type == pa.null())
    needs_zone = rule.type == "timestamp" and rule.timezone != "UTC" and not getattr(type, "tz", None)
    needs_work = rule.nulls or needs_zone or (rule.type == "string" and rule.trimmed)
    return type_of(type) == rule.type and not needs_work and rule.bits in (None, rule.bits and type.bit_width)


class Writer:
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
        for batch in file.iter_batches(_batch_rows(file.reader), use_threads=False):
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
        yield data[offsets[0] : offsets[-1]].data
    elif len(values):
        yield np.asarray(values).view(np.uint8).data
