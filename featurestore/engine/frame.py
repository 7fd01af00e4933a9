"""Rows that are read a batch at a time, from Parquet files or from memory."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import DataError
from featurestore.expr.arrow import conform, plain_numbers
from featurestore.expr.nodes import Type

PART_ROWS = 1_000_000
BATCH_ROWS = 2**18
_BATCH_VALUES = 2**20
_BATCH_TEXT_BYTES = 2**24
_LONG_ROW_BYTES = 2**8  # a file of longer rows is not mapped, as all that was read of it would stay in memory


@dataclass(frozen=True)
class Part:
    """The rows from `start` to `stop`: one thread's share of a pass."""

    start: int
    stop: int
    path: Path | None = None
    metadata: pq.FileMetaData | None = None
    row_groups: tuple[int, ...] = ()
    leaves: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Frame:
    """Columns by id, with rows in a fixed order. There is always at least one part, and one batch in each."""

    parts: tuple[Part, ...]
    # For each id, the column's name in the files, and its type. It is NULL in a file that lacks it.
    stored: Mapping[str, tuple[str, Type]] = field(default_factory=dict)
    # Whole columns, in memory or memory-mapped, already in their Arrow form.
    attached: Mapping[str, pa.ChunkedArray] = field(default_factory=dict)

    @classmethod
    def of_files(cls, paths: Sequence[Path], stored: Mapping[str, tuple[str, Type]]) -> Self:
        parts: list[Part] = []
        start = stop = 0
        for path in paths:
            (metadata, leaves), groups = _describe(path), []
            for group in range(metadata.num_row_groups):
                groups.append(group)
                stop += metadata.row_group(group).num_rows
                if stop > start and (stop - start >= PART_ROWS or group == metadata.num_row_groups - 1):
                    parts.append(Part(start, stop, path, metadata, tuple(groups), leaves))
                    start, groups = stop, []
        return cls(tuple(parts), stored) if parts else cls.of_table(_empty(stored))

    @classmethod
    def of_table(cls, table: pa.Table) -> Self:
        """Rows in memory, whose column names are ids."""
        starts = range(0, max(table.num_rows, 1), PART_ROWS)
        parts = tuple(Part(start, min(start + PART_ROWS, table.num_rows)) for start in starts)
        return cls(parts).attach(table)

    def __len__(self) -> int:
        return self.parts[-1].stop

    def __contains__(self, id: str) -> bool:
        return id in self.attached or id in self.stored

    def attach(self, table: pa.Table) -> Self:
        """This frame with more columns, which hold a value for every row."""
        return replace(self, attached={**self.attached, **dict(zip(table.column_names, table.columns, strict=True))})

    def without(self, ids: Collection[str]) -> Self:
        return replace(self, attached={id: values for id, values in self.attached.items() if id not in ids})

    def between(self, start: int, stop: int) -> Self:
        """The rows from `start` to `stop`, each of which is where a file starts or ends."""
        inside = (part for part in self.parts if start <= part.start < stop)
        if not (parts := tuple(replace(part, start=part.start - start, stop=part.stop - start) for part in inside)):
            return self.of_table(_empty(self.stored)).attach(pa.table({id: v[:0] for id, v in self.attached.items()}))
        return replace(self, parts=parts, attached={id: values[start:stop] for id, values in self.attached.items()})

    def bytes_of(self, id: str) -> int:
        """About how much memory a stored column would take, with text that repeats as codes."""
        name, type = self.stored[id]
        holding = (part for part in self.parts if name in part.leaves and type in ("string", "list"))
        return 8 * len(self) + sum((part.stop - part.start) * _row_bytes(part, [part.leaves[name]]) for part in holding)

    def scan(
        self, ids: Sequence[str], part: Part | None = None, at_least: int = 0, *, coded: bool = False
    ) -> Iterator[tuple[int, pa.Table]]:
        """Each batch of one part or of all, after the position of its first row. Text may be dictionary-encoded.

        With `coded`, so may numbers. Batches have `at_least` so many rows, where a part and memory allow.
        """
        for piece in [part] if part else self.parts:
            start = piece.start
            for batch in self._read([id for id in ids if id not in self.attached], piece, at_least):
                rows = batch.num_rows
                columns = [
                    _sliced(self.attached[id], start, rows, coded) if id in self.attached else batch[id] for id in ids
                ]
                yield (
                    start,
                    pa.table(columns, names=list(ids)) if ids else batch,
                )
                start += batch.num_rows

    def _read(self, ids: Sequence[str], part: Part, at_least: int) -> Iterator[pa.Table]:
        if lacking := {id: self.stored[id][1] for id in ids if self.stored[id][0] not in part.leaves and part.path}:
            for batch in self._read([id for id in ids if id not in lacking], part, at_least):
                nulls = pa.chunked_array([pa.nulls(batch.num_rows)])
                yield pa.table({id: conform(nulls, lacking[id]) if id in lacking else batch[id] for id in ids})
            return
        if not ids:
            for start in range(part.start, max(part.stop, 1), size := max(BATCH_ROWS, at_least)):
                yield blank(min(size, part.stop - start))
            return
        columns = {id: self.stored[id] for id in ids}
        wanted = sorted({part.leaves[name] for name, _ in columns.values()})
        text = [part.leaves[name] for name, type in columns.values() if type == "string"]
        text = [leaf for leaf in text if _repeats(part.metadata, leaf)]
        # Each column of a batch costs a call, so very wide batches are allowed more values.
        usual = min(BATCH_ROWS, max(_BATCH_VALUES // len(wanted), min(2**14, 8 * _BATCH_VALUES // len(wanted))))
        size = usual if at_least <= BATCH_ROWS else max(usual, min(2 * at_least, 4 * _BATCH_VALUES // len(wanted)))
        row_bytes = _row_bytes(part, [part.leaves[name] for name, type in columns.values() if type == "string"])
        size, is_long = min(size, _BATCH_TEXT_BYTES // row_bytes + 1), row_bytes > _LONG_ROW_BYTES
        # Unlike `ParquetFile`, this does no work in Python for each of the file's columns.
        reader = pq.ParquetReader()
        reader.open(
            str(part.path),
            metadata=part.metadata,
            read_dictionary=text,
            use_memory_map=not is_long,
            buffer_size=2**20 * is_long,
            pre_buffer=False,
        )
        try:
            for batch in reader.iter_batches(size, part.row_groups, wanted, use_threads=False):
                yield pa.table(
                    {id: conform(pa.chunked_array([batch[name]]), type) for id, (name, type) in columns.items()}
                )
        except (pa.ArrowInvalid, OSError) as error:
            raise DataError(f"the Parquet data is damaged, and cannot be read: {error}") from None
        finally:
            reader.close()


def _sliced(values: pa.ChunkedArray, start: int, rows: int, coded: bool) -> pa.ChunkedArray:
    """Some rows of an attached column. Codes are held as narrow as they can be, and are read as 32-bit integers."""
    values = values.slice(start, rows)
    if not pa.types.is_dictionary(values.type):
        return values
    values = values.cast(pa.dictionary(pa.int32(), values.type.value_type))
    return values if coded else plain_numbers(values)


def _describe(path: Path) -> tuple[pq.FileMetaData, dict[str, int]]:
    """A file's metadata, and each column's position among its leaves. A snapshot's columns have one leaf each."""
    with pq.ParquetFile(path) as file:
        return file.metadata, {names[0]: leaf for leaf, names in enumerate(file.reader.column_paths)}


def _row_bytes(part: Part, leaves: Sequence[int]) -> int:
    """About how many bytes some columns take for one row, by the part's first row group."""
    assert part.metadata
    chunks = [part.metadata.row_group(part.row_groups[0]).column(leaf) for leaf in leaves]
    return 1 + sum(chunk.total_uncompressed_size // max(chunk.num_values, 1) for chunk in chunks)


def _repeats(metadata: pq.FileMetaData, leaf: int) -> bool:
    """Whether a file holds a column of text as codes. If not, making codes of it would cost more than they save."""
    chunk = metadata.row_group(0).column(leaf)
    return bool(chunk.has_dictionary_page and chunk.total_uncompressed_size < 4 * chunk.num_values + 2**16)


def gaps_between(ranges: Iterable[tuple[int, int]], size: int) -> tuple[tuple[int, int], ...]:
    """Of `size` rows, the ranges that are in none of some others. Those are in order, each a start and a stop."""
    bounds = [0, *(end for each in ranges for end in each), size]
    return tuple((start, stop) for start, stop in zip(bounds[::2], bounds[1::2], strict=True) if start < stop)


def blank(rows: int) -> pa.Table:
    """A table with rows and no columns."""
    return pa.table({"": pa.nulls(rows)}).select([])


def _empty(stored: Mapping[str, tuple[str, Type]]) -> pa.Table:
    return pa.table({id: conform(pa.chunked_array([], pa.null()), type) for id, (_, type) in stored.items()})
