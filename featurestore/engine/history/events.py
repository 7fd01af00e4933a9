"""A snapshot's events, hashed by key into buckets and sorted within each, once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.frame import Frame, Part, blank
from featurestore.engine.history.cache import SortCache
from featurestore.engine.history.kernel import Piece
from featurestore.engine.history.keys import bucket_of, key_table, microseconds
from featurestore.engine.history.order import running_total, stable_order
from featurestore.engine.history.spill import Buckets, sort_on_disk
from featurestore.engine.keys import group_numbers
from featurestore.engine.resources import Resources
from featurestore.engine.streams import in_batches
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import ARROW_TYPES, Ints, flags, take, whole
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Type
from featurestore.hashing import content_hash

# Raise it with any change to what the cached files hold.
_FORMAT = 3
# The events in an average bucket: few enough for the processor's cache, and enough to keep Python's share small.
_BUCKET_EVENTS = 2**18
# Each batch leaves a slice in each bucket, and small slices are slow. So past this many, buckets grow if they can.
_ENOUGH_BUCKETS = 64
# The working memory of a thread, for each event of the piece that it holds.
_BYTES_PER_EVENT = 400
# The columns that fit in that memory while they are sorted.
_COLUMNS_AT_ONCE = 24


class SortedEvents:
    """A bucket with a busy key may outgrow a thread's memory, so each is stored in pieces, with a file per column.

    The order depends only on keys and times, so columns that were sorted at different times line up.
    """

    def __init__(
        self, node: History, columns: Sequence[Column], frame: Frame, cache: SortCache, resources: Resources
    ) -> None:
        self._node, self._frame, self._resources = node, frame, resources
        affordable = max(resources.memory_limit // resources.threads // _BYTES_PER_EVENT, 2)
        self.piece_size = min(2 ** (affordable.bit_length() - 1), 8 * _BUCKET_EVENTS)
        self.buckets = 1 + max(len(frame) * 2 // self.piece_size, min(len(frame) // _BUCKET_EVENTS, _ENOUGH_BUCKETS))
        clocks = {"time": node.time, "available": node.time and node.available}
        self._clocks = {name: column for name, column in clocks.items() if column}
        self._columns = {content_hash(self._stored(column))[:32]: column for column in columns}
        self._names = list(dict.fromkeys(["starts", "time", *self._clocks, *self._columns]))
        order = [self._stored(column) for column in (*node.keys, *self._clocks.values())]
        arrangement = [_FORMAT, duckdb.__version__, order, list(self._clocks), self.piece_size, self.buckets]
        self._shelf = cache.shelf(arrangement, resources.scratch)

    def _stored(self, column: Column) -> tuple[str, Type]:
        """The column's name in the snapshot, which unlike its id means the same in every build."""
        return self._frame.stored.get(column.id, (column.id, column.type))

    def keys(self, bucket: int) -> tuple[pa.Table, Ints]:
        """The bucket's distinct keys, and how many events each has."""
        table = self._shelf.get(f"{bucket}.keys")
        return table.drop_columns("events"), table["events"].to_numpy()

    def pieces(self, bucket: int, events: int) -> Iterator[Piece]:
        """The bucket's `events`, with their columns by id."""
        number = start = 0
        while start < events:
            stored = {name: self._shelf.get(f"{bucket}.{number}.{name}")[0] for name in self._names}
            time, available = stored["time"].to_numpy(), stored.get("available")
            columns = {column.id: stored[name] for name, column in self._columns.items()}
            table = pa.table(columns) if columns else blank(len(time))
            yield Piece(stored["starts"].to_numpy(), time, None if available is None else available.to_numpy(), table)
            number, start = number + 1, start + len(time)

    def prepare(self, afresh: bool) -> None:
        """Sort and store whatever the cache lacks, or everything."""
        missing = [name for name in ["keys", *self._names] if afresh or not self._shelf.has(name)]
        for start in range(0, len(missing), _COLUMNS_AT_ONCE):
            self._sort(missing[start : start + _COLUMNS_AT_ONCE])

    def _sort(self, missing: Sequence[str]) -> None:
        with Buckets(self.buckets, self._resources) as buckets:
            nulls = self._resources.map(lambda part: self._deal(part, missing, buckets), self._frame.parts)
            self._refuse_nulls(sum(nulls, Counter()))
            largest_first = sorted(range(self.buckets), key=lambda bucket: -buckets.rows(bucket))
            self._resources.map(lambda bucket: self._store(bucket, missing, buckets), largest_first)
        for name in missing:
            self._shelf.put(name, pa.table({}))  # the mark that all its pieces were written

    def _deal(self, part: Part, missing: Sequence[str], buckets: Buckets) -> Counter[str]:
        """Deal one part's events to their buckets, and count the NULLs in each of its clocks."""
        keys, columns = self._node.keys, {name: self._columns[name] for name in missing if name in self._columns}
        ids = dict.fromkeys(column.id for column in (*keys, *self._clocks.values(), *columns.values()))
        nulls = Counter[str]()
        for start, batch in self._frame.scan(list(ids), part):
            table = key_table(batch, keys, keys)
            keyed = reduce(pc.and_, [key.is_valid() for key in table.columns])
            bucket = bucket_of(table, self.buckets, self._resources)
            if not self._clocks:
                table = table.append_column("time", [np.zeros(len(batch), np.int64)])
            for name, column in self._clocks.items():
                nulls[name] += batch[column.id].null_count
                table = table.append_column(name, [microseconds(batch[column.id])])
            for name, column in columns.items():
                table = table.append_column(name, whole(batch[column.id]))
            if not pc.all(keyed).as_py():
                table, bucket = table.filter(keyed), bucket[flags(whole(keyed))]
            buckets.add(table, bucket, rank=start)
        return nulls

    def _refuse_nulls(self, nulls: Counter[str]) -> None:
        for name, column in self._clocks.items():
            if nulls[name]:
                raise DataError(
                    f"source '{self._node.source}' has {counted(nulls[name], 'row')} with no `{name}`: column "
                    f"'{self._stored(column)[0]}' is NULL there. Fill it in, or remove those rows from the source."
                )

    def _store(self, bucket: int, missing: Sequence[str], buckets: Buckets) -> None:
        keys, totals = self._no_keys(), np.zeros(0, np.int64)
        for number, piece in enumerate(self._split(bucket, buckets)):
            own, known = piece.select(keys.column_names), keys.num_rows
            key = group_numbers(pa.concat_tables([keys, own]).columns)[known:]
            order = stable_order(key, *(piece[name].to_numpy() for name in self._clocks))
            sizes = np.bincount(key, minlength=known)
            starts = running_total(sizes)
            keys = pa.concat_tables([keys, own.take(order[starts[known:-1]])])
            totals = sizes + np.pad(totals, (0, len(sizes) - known))
            for name in set(missing) - {"keys"}:
                values = starts if name == "starts" else take(whole(piece[name]), order)
                self._shelf.put(f"{bucket}.{number}.{name}", pa.table({name: values}))
        if "keys" in missing:
            self._shelf.put(f"{bucket}.keys", keys.append_column("events", [totals]))

    def _split(self, bucket: int, buckets: Buckets) -> Iterator[pa.Table]:
        """The bucket in pieces, each of which holds events that come before those of the next."""
        tables = buckets.read(buckets.slices(bucket))
        if buckets.rows(bucket) > self.piece_size and self._clocks:
            tables = sort_on_disk(_numbered(tables), [*self._clocks, "position"], self._resources)
        return in_batches(tables, self.piece_size)

    def _no_keys(self) -> pa.Table:
        keys = self._node.keys
        return key_table(pa.table({key.id: pa.array([], ARROW_TYPES[key.type]) for key in keys}), keys, keys)


def _numbered(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    start = 0
    for table in tables:
        yield table.append_column("position", [np.arange(start, start := start + table.num_rows)])
