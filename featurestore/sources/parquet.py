"""Parquet files, most of which can join the store as they are."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import BATCH_ROWS, PART_ROWS
from featurestore.sources.rules import Rule
from featurestore.sources.survey import type_of
from featurestore.sources.tables import Batch, RawTable, numbered


class Parquet(RawTable):
    def __init__(self, path: Path) -> None:
        self._path = path
        with pq.ParquetFile(path) as file:
            self.schema, self._metadata = file.schema_arrow, file.metadata
        self.rows: int = self._metadata.num_rows
        super().__init__(self.schema.names, {"format": "parquet"})

    def batches(self) -> Iterator[Batch]:
        with pq.ParquetFile(self._path, pre_buffer=False) as file:
            blocks = file.iter_batches(BATCH_ROWS) if self.rows else [self.schema.empty_table()]
            yield from numbered(block.columns for block in blocks)

    def is_plain(self) -> bool:
        """Whether its schema says all about its values, and frames can read it in parts as it is."""
        groups = (self._metadata.row_group(group).num_rows for group in range(self._metadata.num_row_groups))
        return (
            self.names == self.schema.names
            and all(rows <= 4 * PART_ROWS for rows in groups)
            and all(map(_casts_exactly, self.schema.types))
        )

    def follows(self, rules: dict[str, Rule]) -> bool:
        """Whether casting alone gives what the rules ask of their columns."""
        types = dict(zip(self.schema.names, self.schema.types, strict=True))
        return all(name in types and _follows(types[name], rule) for name, rule in rules.items())


def _casts_exactly(type: pa.DataType) -> bool:
    kinds = pa.types
    if kinds.is_dictionary(type):
        return type.value_type in (pa.string(), pa.large_string())
    needs_work = (
        kinds.is_decimal(type) or kinds.is_duration(type) or kinds.is_time(type) or type in (pa.uint64(), pa.uuid())
    )
    return type_of(type) is not None and not needs_work


def _follows(type: pa.DataType, rule: Rule) -> bool:
    if rule.type is None:
        return bool(type == pa.null())
    needs_zone = rule.type == "timestamp" and rule.timezone != "UTC" and not getattr(type, "tz", None)
    return type_of(type) == rule.type and not rule.nulls and not needs_zone
