"""A snapshot's events, hashed by key into buckets and sorted within each, once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol, Self

import numpy as np
import pyarrow as pa

from featurestore.engine.blanks import are_blank
from featurestore.engine.frame import Frame, Part, blank
from featurestore.engine.history.cache import SortCache
from featurestore.engine.history.kernel import Piece
from featurestore.engine.history.keys import bucket_of, hasher_of, key_table
from featurestore.engine.history.order import running_total, stable_order
from featurestore.engine.history.revisions import REPLACED, replaced_at
from featurestore.engine.history.spill import Buckets, sort_on_disk
from featurestore.engine.history.timing import availability, instants
from featurestore.engine.keys import group_numbers
from featurestore.engine.resources import Resources
from featurestore.engine.streams import in_batches
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import ARROW_TYPES, LOWEST, Ints, Mask, choose_rows, flags, take, whole
from featurestore.expr.history import History
from featurestore.expr.nodes import Column
from featurestore.expr.plan import ROW
from featurestore.hashing import content_hash

# Raise it with any change to what the cached files hold.
_FORMAT = 5
# The events in an average bucket: few enough for the processor's cache, and enough to keep Python's share small.
_BUCKET_EVENTS = 2**18
# Each batch leaves a slice in each bucket, and small slices are slow. So past this many, buckets grow if they can.
_ENOUGH_BUCKETS = 64
# The working memory of a thread, for each event of the piece that it holds.
_BYTES_PER_EVENT = 400
# The columns that fit in that memory while they are sorted.
_COLUMNS_AT_ONCE = 24
_CLOCKS = ("time", "available", "replaced")


class Source(Protocol):
    """The rows of a source, and the columns that are derived for them."""

    frame: Frame

    @property
    def cache(self) -> SortCache: ...

    def identify(self, column: Column) -> object:
        """JSON that stands for the column's values in every build that reads this snapshot."""

    def frame_with(self, columns: Sequence[Column]) -> Frame:
        """The frame, with those of `columns` that it lacks."""

    def between(self, start: int, stop: int, cache: SortCache) -> Self:
        """The rows of some of its files, as a source of their own."""


class SortedEvents:
    """A bucket with a busy key may outgrow a thread's memory, so each is stored in pieces, with a file per column.

    The order depends only on keys and times, so columns that were sorted at different times line up. States that no
    row can ever see, such as deletions, are left out.
    """

    def __init__(
        self, node: History, columns: Sequence[Column], source: Source, resources: Resources, size: int | None = None
    ) -> None:
        self._node, self.source, self._resources = node, source, resources
        size = len(source.frame) if size is None else size
        affordable = max(resources.memory_limit // resources.threads // _BYTES_PER_EVENT, 2)
        self.piece_size = min(2 ** (affordable.bit_length() - 1), 8 * _BUCKET_EVENTS)
        self.buckets = 1 + max(size * 2 // self.piece_size, min(size // _BUCKET_EVENTS, _ENOUGH_BUCKETS))
        is_late = node.time and (node.available or node.clock.known_at_end)
        self._order = ["time", "available"] if is_late else ["time"]
        self._clocks = [*self._order, *(["replaced"] if node.id and node.available else [])]
        self._columns = {content_hash(source.identify(column))[:32]: column for column in columns}
        self._names = ["starts", *self._clocks, *self._columns]
        # A state's position in the source lets it be told later that an appended state has replaced it.
        self._stored = ["keys", *self._names, *([ROW] if node.id else [])]
        roles = [node.keys, [node.time], [node.time and node.available], node.id, [node.deleted]]
        self._deciding = [column for role in roles for column in role if column]
        order = [[source.identify(column) for column in role if column] for role in roles]
        sizes, clock = [self.piece_size, self.buckets], [node.clock.zone, node.clock.known_at_end]
        hasher = hasher_of([key.type for key in node.keys], self.buckets)
        self._files = source.cache.tables([_FORMAT, hasher, order, clock, sizes], resources.scratch)

    def keys(self, bucket: int) -> tuple[pa.Table, Ints]:
        """The bucket's distinct keys, and how many events each has."""
        table = self._files.get(f"{bucket}.keys")
        return table.drop_columns("events"), table["events"].to_numpy()

    def pieces(self, bucket: int, events: int) -> Iterator[Piece]:
        """The bucket's `events`, with their columns by id."""
        number = start = 0
        while start < events:
            stored = {name: self._files.get(f"{bucket}.{number}.{name}")[0] for name in self._names}
            time, available, replaced = (stored[name].to_numpy() if name in stored else None for name in _CLOCKS)
            assert time is not None
            columns = {column.id: stored[name] for name, column in self._columns.items()}
            table = pa.table(columns) if columns else blank(len(time))
            yield Piece(stored["starts"].to_numpy(), time, available, replaced, table)
            number, start = number + 1, start + len(time)

    def positions(self, bucket: int, piece: int) -> Ints:
        """Where each event of one piece is in the source, which must have an `id`."""
        found: Ints = self._files.get(f"{bucket}.{piece}.{ROW}")[0].to_numpy()
        return found

    @property
    def is_stored(self) -> bool:
        return all(map(self._files.has, self._stored))

    def before_appends(self) -> Iterator["SortedEvents"]:
        """The same events as they may have been sorted before more files were appended, the newest first."""
        for cache in self.source.cache.before_appends():
            source = self.source.between(0, cache.rows, cache)
            yield SortedEvents(self._node, [*self._columns.values()], source, self._resources)

    def prepare(self, afresh: bool) -> None:
        """Sort and store whatever the cache lacks, or everything, and delete the copies which that supersedes."""
        missing = [name for name in self._stored if afresh or not self._files.has(name)]
        for start in range(0, len(missing), _COLUMNS_AT_ONCE):
            self._sort(missing[start : start + _COLUMNS_AT_ONCE])
        self._files.note_use()
        for earlier in self.before_appends() if missing else ():
            if all(self._files.has(name) for name in earlier._files.names() if "." not in name):
                earlier._files.delete()

    def _sort(self, missing: Sequence[str]) -> None:
        columns = {name: self._columns[name] for name in missing if name in self._columns}
        with Buckets(self.buckets, self._resources) as buckets:
            self._fill(buckets, columns)
            largest_first = sorted(range(self.buckets), key=lambda bucket: -buckets.rows(bucket))
            self._resources.map(lambda bucket: self._store(bucket, missing, buckets), largest_first)
        for name in missing:
            self._files.put(name, pa.table({}))  # the mark that all its pieces were written

    def _fill(self, buckets: Buckets, columns: dict[str, Column]) -> None:
        """Deal every event to its bucket, with these of its columns."""
        frame = self.source.frame_with([*self._deciding, *columns.values()]).attach(self._replaced)
        nulls = self._resources.map(lambda part: self._deal(frame, part, columns, buckets), frame.parts)
        self._refuse_nulls(sum(nulls, Counter()))

    @cached_property
    def _replaced(self) -> pa.Table:
        """The column `REPLACED`, if the events need it and lack it. Spark works it out before it splits them by key."""
        node, frame = self._node, self.source.frame
        is_needed = node.id and REPLACED not in frame
        return pa.table({REPLACED: replaced_at(node, frame, self._resources)} if is_needed else {})

    def _deal(self, frame: Frame, part: Part, columns: dict[str, Column], buckets: Buckets) -> Counter[str]:
        """Deal one part's events to their buckets, and count the NULLs in each of its clocks."""
        node, nulls = self._node, Counter[str]()
        reads = [*node.keys, node.time, node.time and node.available, node.deleted, *columns.values()]
        ids = [*dict.fromkeys(column.id for column in reads if column), *([REPLACED] if node.id else [])]
        for start, batch in frame.scan(ids, part):
            table, clocks = key_table(batch, node.keys, node.keys), self._clocks_of(batch)
            kept = self._are_ever_seen(batch, clocks)
            is_row: Mask | bool = True
            if node.time and batch[node.time.id].null_count:  # a row that was erased is no event
                is_row = ~are_blank(batch.select([id for id in ids if id not in (REPLACED, *node.derived)]))
                kept &= is_row
            # A deletion need hold no more than its id and when it was made.
            nulls["time"] += int(np.count_nonzero(kept & (clocks["time"] == LOWEST)))
            if node.time and node.available and batch[node.available.id].null_count:
                nulls["available"] += int(np.count_nonzero(is_row & batch[node.available.id].is_null().to_numpy()))
            kept &= self._can_be_asked_for(table)
            clocks |= {ROW: np.arange(start, start + len(batch))} if node.id else {}
            values = {name: whole(batch[column.id]) for name, column in columns.items()}
            self._add(buckets, table, clocks, values, kept, rank=start)
        return nulls

    def _can_be_asked_for(self, keys: pa.Table) -> Mask:
        """A key with a NULL in it matches nothing."""
        found = np.ones(keys.num_rows, bool)
        for key in (key for key in keys.columns if key.null_count):
            found &= flags(whole(key.is_valid()))
        return found

    def _add(
        self,
        buckets: Buckets,
        keys: pa.Table,
        clocks: dict[str, Ints],
        values: dict[str, pa.Array],
        kept: Mask,
        rank: int,
    ) -> None:
        """Deal the events that are `kept`. Beside their clocks, `clocks` has the positions of revised ones."""
        numbers = {name: clocks[name] for name in self._stored if name in clocks}
        table = choose_rows(pa.table(dict(zip(keys.column_names, keys.columns, strict=True)) | numbers | values), kept)
        buckets.add(table, bucket_of(table.select(keys.column_names), self.buckets, self._resources), rank)

    def _clocks_of(self, batch: pa.Table) -> dict[str, Ints]:
        """The events of an untimed source are all at time 0."""
        node = self._node
        clocks = {
            "time": instants(batch[node.time.id], node.clock.zone) if node.time else np.zeros(len(batch), np.int64)
        }
        if "available" in self._clocks:
            clocks["available"] = availability(node, batch)
        return clocks | ({"replaced": batch[REPLACED].to_numpy()} if node.id else {})

    def _are_ever_seen(self, batch: pa.Table, clocks: dict[str, Ints]) -> Mask:
        if not self._node.id:
            return np.ones(len(batch), bool)
        seen: Mask = clocks["replaced"] > clocks.get("available", LOWEST)
        if deleted := self._node.deleted:
            seen &= ~flags(whole(batch[deleted.id]).cast(pa.bool_()))
        return seen

    def _refuse_nulls(self, nulls: Counter[str]) -> None:
        for name, column in (("time", self._node.time), ("available", self._node.available)):
            if column and nulls[name]:
                spelling = self.source.frame.stored.get(column.id, [column.id])[0]
                raise DataError(
                    f"source '{self._node.source}' has {counted(nulls[name], 'row')} with no `{name}`: column "
                    f"'{spelling}' is NULL there. Fill it in, or remove those rows from the source."
                )

    def _store(self, bucket: int, missing: Sequence[str], buckets: Buckets) -> None:
        keys, totals = self._no_keys(), np.zeros(0, np.int64)
        for number, piece in enumerate(self._split(bucket, buckets)):
            own, known = piece.select(keys.column_names), keys.num_rows
            key = group_numbers(pa.concat_tables([keys, own]).columns)[known:]
            order = stable_order(key, *(piece[name].to_numpy() for name in self._order))
            sizes = np.bincount(key, minlength=known)
            starts = running_total(sizes)
            keys = pa.concat_tables([keys, own.take(order[starts[known:-1]])])
            totals = sizes + np.pad(totals, (0, len(sizes) - known))
            for name in set(missing) - {"keys"}:
                values = starts if name == "starts" else take(whole(piece[name]), order)
                self._files.put(f"{bucket}.{number}.{name}", pa.table({name: values}))
        if "keys" in missing:
            self._files.put(f"{bucket}.keys", keys.append_column("events", [totals]))

    def _split(self, bucket: int, buckets: Buckets) -> Iterator[pa.Table]:
        """The bucket in pieces, each of which holds events that come before those of the next."""
        tables = buckets.read(buckets.slices(bucket))
        if buckets.rows(bucket) > self.piece_size and self._node.time:
            tables = sort_on_disk(_numbered(tables), [*self._order, "position"], self._resources)
        return in_batches(tables, self.piece_size)

    def _no_keys(self) -> pa.Table:
        keys = self._node.keys
        return key_table(pa.table({key.id: pa.array([], ARROW_TYPES[key.type]) for key in keys}), keys, keys)


def _numbered(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    start = 0
    for table in tables:
        yield table.append_column("position", [np.arange(start, start := start + table.num_rows)])
