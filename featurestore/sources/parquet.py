"""The user's Parquet files, most of which can join the store as they are."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import BATCH_ROWS, PART_ROWS
from featurestore.sources.columns import type_of
from featurestore.sources.facts import type_facts
from featurestore.sources.inference import Facts
from featurestore.sources.origins import CHUNK_BYTES
from featurestore.sources.tables import BATCH_BYTES, RawBatch, RawTable, numbered
from featurestore.sources.values import EXACT_FLOATS, Rule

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

    def batches(self, names: list[str] | None = None) -> Iterator[RawBatch]:
        """With `names`, which only a plain file takes, just those columns."""
        return numbered(self._blocks(names))

    def _blocks(self, names: list[str] | None) -> Iterator[list[Any]]:
        # Spark, Hive and Trino write INT96 times in UTC. Impala writes local ones, and Arrow says which it wrote.
        says_zone = "impala" in (self._metadata.created_by or "") or b"ARROW:schema" in (self._metadata.metadata or {})
        in_utc, start = () if says_zone else self._int96, 0
        with self._open() as file:
            blocks = file.iter_batches(batch_rows(file.reader), columns=names, use_threads=False)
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
            batch_rows(reader), range(metadata.num_row_groups), use_threads=False
        )
        return blocks

    def is_plain(self) -> bool:
        """Whether frames can read it in parts as it is, with nothing but casts."""
        groups = (self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups))
        return (
            self.names == self.schema.names
            and not self._int96
            and all(rows <= 4 * PART_ROWS for rows in groups)
            and all(map(_casts_exactly, set(self.schema.types)))
        )

    def has_checksums(self) -> bool:
        with self._path.open("rb") as file:
            return bool(_HAS_CHECKSUMS.match(file.read(32)))

    def facts_in_footer(self) -> dict[str, Facts]:
        """The facts of those columns of a plain file whose types and statistics show them all."""
        groups = [self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)]
        known, facts_of_type = {}, cache(type_facts)
        for leaf, field in enumerate(self.schema):
            statistics = [group.column(leaf).statistics for group in groups]
            nulls = sum(each.null_count or 0 for each in statistics if each)
            facts = facts_of_type(field.type, self.rows - nulls)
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


def batch_rows(reader: pq.ParquetReader) -> int:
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
