"""Grouping, sorting and reordering more rows than fit in memory."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.history.order import running_total, sort_in_memory
from featurestore.engine.resources import Resources
from featurestore.engine.streams import in_batches, map_stream, write_stream
from featurestore.expr.arrow import Ints, empty, flags, masked, slots, take, take_rows, whole


@dataclass(frozen=True)
class Slice:
    """The rows that one table gave to one bucket: in memory, or at an offset in a file."""

    rank: int
    rows: int
    held: pa.RecordBatch | tuple[int, int]


class Buckets:
    """Rows dealt into numbered buckets. Threads may add at once. Use it as a context manager."""

    def __init__(self, count: int, resources: Resources) -> None:
        self._slices: list[list[Slice]] = [[] for _ in range(count)]
        self._room = resources.memory_limit // 4
        self._path = resources.new_path()
        self._lock = threading.Lock()

    def __enter__(self) -> "Buckets":
        return self

    def __exit__(self, *_: object) -> None:
        self._slices.clear()
        self._path.unlink(missing_ok=True)

    @property
    def spilled(self) -> bool:
        return self._room < 0

    def add(self, table: pa.Table, buckets: Ints, rank: int = 0) -> None:
        """Deal each row to its bucket. A bucket gives its rows back in order of `rank`, then as they were added."""
        if not table.num_rows:
            return
        # NumPy sorts 8-bit and 16-bit numbers in linear time.
        order = np.argsort(buckets.astype(np.min_scalar_type(len(self._slices))), kind="stable")
        dealt = pa.record_batch([_kept(whole(column), order) for column in table.columns], schema=table.schema)
        bounds = pairwise(running_total(np.bincount(buckets)).tolist())
        shares = {bucket: dealt[start:stop] for bucket, (start, stop) in enumerate(bounds) if stop > start}
        with self._lock, ExitStack() as stack:
            self._schema = table.schema
            self._room -= dealt.nbytes
            file = stack.enter_context(self._path.open("ab")) if self.spilled else None
            for bucket, share in shares.items():
                held = (file.tell(), file.write(share.serialize())) if file else share
                self._slices[bucket].append(Slice(rank, share.num_rows, held))

    def rows(self, bucket: int) -> int:
        return sum(piece.rows for piece in self._slices[bucket])

    def slices(self, bucket: int) -> list[Slice]:
        return sorted(self._slices[bucket], key=lambda piece: piece.rank)

    def read(self, slices: Iterable[Slice]) -> Iterator[pa.Table]:
        with ExitStack() as stack:
            file = stack.enter_context(pa.OSFile(str(self._path))) if self.spilled else None
            for piece in slices:
                batch = piece.held
                if file and isinstance(batch, tuple):
                    file.seek(batch[0])
                    batch = pa.ipc.read_record_batch(file.read_buffer(batch[1]), self._schema)
                yield pa.Table.from_batches([batch])


def _kept(values: pa.Array, order: Ints) -> pa.Array:
    """As `take`, for values that will be held. Where Arrow is as quick, its memory costs fewer page faults."""
    is_plain = not values.null_count and not pa.types.is_boolean(values.type)
    return pc.take(values, order, boundscheck=False) if is_plain else take(values, order)


class Reordering:
    """Columns of `size` rows that arrive in any order. Threads may add at once. Use it as a context manager.

    Values of a fixed width are put straight in their places. Text, lists and all that must stay `on_disk` are dealt
    into blocks of `block_rows` neighbouring rows, each of which is put in order at the end.
    """

    def __init__(
        self, types: Mapping[str, pa.DataType], size: int, block_rows: int, on_disk: bool, resources: Resources
    ) -> None:
        self._block_rows, self._on_disk, self._resources = block_rows, on_disk, resources
        self._placed = {
            name: _Places(type, size) for name, type in types.items() if pa.types.is_primitive(type) and not on_disk
        }
        self._dealt = [name for name in types if name not in self._placed]
        self._count = -(-size // block_rows)
        self._blocks = Buckets(self._count, resources)

    def __enter__(self) -> "Reordering":
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks.__exit__()

    def add(self, columns: Mapping[str, pa.Array], positions: Ints) -> None:
        for name, places in self._placed.items():
            places.put(columns[name], positions)
        if self._dealt:
            table = pa.table([positions, *(columns[name] for name in self._dealt)], ["", *self._dealt])
            self._blocks.add(table, positions // self._block_rows)

    def columns(self) -> dict[str, pa.Array | pa.ChunkedArray]:
        """The columns by name, once every row has been added."""
        columns = {name: places.array() for name, places in self._placed.items()}
        if self._dealt:
            on_disk, blocks = self._on_disk or self._blocks.spilled, range(self._count)
            in_order = map(self._in_order, blocks) if on_disk else self._resources.map(self._in_order, blocks)
            columns |= zip(self._dealt, gather(in_order, on_disk, self._resources).columns, strict=True)
        return columns

    def _in_order(self, block: int) -> pa.Table:
        table = pa.concat_tables(self._blocks.read(self._blocks.slices(block)))
        order = np.empty(table.num_rows, np.int64)
        order[table[0].to_numpy() - block * self._block_rows] = np.arange(table.num_rows)
        return pa.table(take_rows(table.remove_column(0), order))


class _Places:
    """A column of a fixed-width type that is filled in any order."""

    def __init__(self, type: pa.DataType, size: int) -> None:
        self._type, self._valid = type, np.ones(size, bool)
        self._view = flags if pa.types.is_boolean(type) else slots
        self._values = empty(size, self._view(pa.array([], type)).dtype)

    def put(self, values: pa.Array, positions: Ints) -> None:
        self._values[positions] = self._view(values)
        if values.null_count:
            self._valid[positions.compress(flags(values.is_null()))] = False

    def array(self) -> pa.Array:
        return masked(self._values, self._valid).view(self._type)


def gather(tables: Iterable[pa.Table], on_disk: bool, resources: Resources) -> pa.Table:
    """The tables end to end, in memory or memory-mapped."""
    if not on_disk:
        return pa.concat_tables(tables)
    write_stream(path := resources.new_path(), tables)
    return map_stream(path)


def sort_within(tables: Iterable[pa.Table], by: Sequence[str], most: int, resources: Resources) -> Iterator[pa.Table]:
    """A `Sort` that holds about `most` rows at a time."""
    tables, head, rows = iter(tables), [], 0
    for table in tables:
        head.append(table)
        if (rows := rows + table.num_rows) > most:
            return in_batches(sort_on_disk(chain(head, tables), by, resources), most)
    return sort_in_memory(head, by)


def sort_on_disk(tables: Iterable[pa.Table], by: Sequence[str], resources: Resources) -> Iterator[pa.Table]:
    """Sort in DuckDB, which spills. Ties come in any order."""
    path = resources.new_path()
    # Through a file, since the tables may come from queries of their own, and DuckDB would hide their errors.
    schema = write_stream(path, tables)
    try:
        with pa.OSFile(str(path)) as file, resources.new_cursor() as cursor:
            unsorted = cursor.from_arrow(pa.ipc.open_stream(file))
            for batch in unsorted.order(", ".join(f'"{name}"' for name in by)).to_arrow_reader():
                yield pa.Table.from_batches([batch]).cast(schema)
    finally:
        path.unlink()
