"""A snapshot's events, hashed by key into buckets and sorted within each, once.

They are kept in disposable files, each of which proves itself whole every time it is read.
"""

import hashlib
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import duckdb
import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame, Part, blank
from featurestore.engine.history.kernel import Piece
from featurestore.engine.history.keys import bucket_of, key_table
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
from featurestore.hashing import content_hash

# Raise it with any change to what the cached files hold.
_FORMAT = 4
# The events in an average bucket: few enough for the processor's cache, and enough to keep Python's share small.
_BUCKET_EVENTS = 2**18
# Each batch leaves a slice in each bucket, and small slices are slow. So past this many, buckets grow if they can.
_ENOUGH_BUCKETS = 64
# The working memory of a thread, for each event of the piece that it holds.
_BYTES_PER_EVENT = 400
# The columns that fit in that memory while they are sorted.
_COLUMNS_AT_ONCE = 24
_CLOCKS = ("time", "available", "replaced")
_BLOCK_BYTES = 512
_SEAL_BYTES = 32


class MissingError(Exception):
    """A cached file is absent or damaged."""


@dataclass(frozen=True)
class SortCache:
    """Where one snapshot's sorted copies are kept. With no `folder`, they last only as long as the scratch folder."""

    folder: Path | None
    snapshot_id: str

    def tables(self, arrangement: object, scratch: Path) -> "CachedTables":
        """The files for one way of sorting the snapshot, which is described as JSON."""
        name = content_hash([self.snapshot_id, arrangement])[:32]
        return CachedTables((self.folder or scratch) / "sorted" / self.snapshot_id / name)


@dataclass(frozen=True)
class CachedTables:
    """Tables by name. A name always means the same content, so processes may race to write it."""

    folder: Path

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def put(self, name: str, table: pa.Table) -> None:
        """There is no sync: a file that a power cut leaves incomplete fails its seal."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{uuid.uuid4().hex}.tmp"
        try:
            with pa.OSFile(str(draft), "w") as file:
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                file.write(bytes(-file.tell() % _BLOCK_BYTES))
            seal = self._seal(name, _mapped(draft))
            with draft.open("ab") as file:
                file.write(seal)
            draft.replace(self.folder / name)
        finally:
            draft.unlink(missing_ok=True)

    def get(self, name: str) -> pa.Table:
        """The table, memory-mapped."""
        try:
            content = _mapped(self.folder / name)
        except OSError as error:
            raise MissingError(name) from error
        if content.size % _BLOCK_BYTES == _SEAL_BYTES:
            body, seal = content[:-_SEAL_BYTES], content[-_SEAL_BYTES:]
            if self._seal(name, body) == seal.to_pybytes():
                return pa.ipc.open_stream(body).read_all()
        raise MissingError(name)

    def _seal(self, name: str, body: pa.Buffer) -> bytes:
        """Hashing a weighted sum of each block is several times faster than hashing the blocks."""
        words = np.frombuffer(body, np.uint64).reshape(-1, _BLOCK_BYTES // 8)
        sums = np.einsum("ij,j->i", words, np.arange(1, _BLOCK_BYTES // 4, 2, dtype=np.uint64))
        return hashlib.sha256(f"{self.folder.name}/{name}".encode() + sums.tobytes()).digest()


def _mapped(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


class Source(Protocol):
    """The rows of a source, and the columns that are derived for them."""

    frame: Frame

    @property
    def cache(self) -> SortCache: ...

    def identify(self, column: Column) -> object:
        """JSON that stands for the column's values in every build that reads this snapshot."""

    def frame_with(self, columns: Sequence[Column]) -> Frame:
        """The frame, with those of `columns` that it lacks."""


class SortedEvents:
    """A bucket with a busy key may outgrow a thread's memory, so each is stored in pieces, with a file per column.

    The order depends only on keys and times, so columns that were sorted at different times line up. States that no
    row can ever see, such as deletions, are left out.
    """

    def __init__(self, node: History, columns: Sequence[Column], source: Source, resources: Resources) -> None:
        self._node, self._source, self._resources = node, source, resources
        size, affordable = len(source.frame), max(resources.memory_limit // resources.threads // _BYTES_PER_EVENT, 2)
        self.piece_size = min(2 ** (affordable.bit_length() - 1), 8 * _BUCKET_EVENTS)
        self.buckets = 1 + max(size * 2 // self.piece_size, min(size // _BUCKET_EVENTS, _ENOUGH_BUCKETS))
        is_late = node.time and (node.available or node.clock.known_at_end)
        self._order = ["time", "available"] if is_late else ["time"]
        self._clocks = [*self._order, *(["replaced"] if node.id and node.available else [])]
        self._columns = {content_hash(source.identify(column))[:32]: column for column in columns}
        self._names = ["starts", *self._clocks, *self._columns]
        roles = [node.keys, [node.time], [node.time and node.available], node.id, [node.deleted]]
        self._deciding = [column for role in roles for column in role if column]
        order = [[source.identify(column) for column in role if column] for role in roles]
        sizes, clock = [self.piece_size, self.buckets], [node.clock.zone, node.clock.known_at_end]
        self._files = source.cache.tables([_FORMAT, duckdb.__version__, order, clock, sizes], resources.scratch)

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

    def prepare(self, afresh: bool) -> None:
        """Sort and store whatever the cache lacks, or everything."""
        missing = [name for name in ["keys", *self._names] if afresh or not self._files.has(name)]
        for start in range(0, len(missing), _COLUMNS_AT_ONCE):
            self._sort(missing[start : start + _COLUMNS_AT_ONCE])

    def _sort(self, missing: Sequence[str]) -> None:
        columns = {name: self._columns[name] for name in missing if name in self._columns}
        frame = self._source.frame_with([*self._deciding, *columns.values()]).attach(self._replaced)
        with Buckets(self.buckets, self._resources) as buckets:
            nulls = self._resources.map(lambda part: self._deal(frame, part, columns, buckets), frame.parts)
            self._refuse_nulls(sum(nulls, Counter()))
            largest_first = sorted(range(self.buckets), key=lambda bucket: -buckets.rows(bucket))
            self._resources.map(lambda bucket: self._store(bucket, missing, buckets), largest_first)
        for name in missing:
            self._files.put(name, pa.table({}))  # the mark that all its pieces were written

    @cached_property
    def _replaced(self) -> pa.Table:
        """The column `REPLACED`, if the events need it and lack it. Spark works it out before it splits them by key."""
        node, frame = self._node, self._source.frame
        is_needed = node.id and REPLACED not in frame
        return pa.table({REPLACED: replaced_at(node, frame, self._resources)} if is_needed else {})

    def _deal(self, frame: Frame, part: Part, columns: dict[str, Column], buckets: Buckets) -> Counter[str]:
        """Deal one part's events to their buckets, and count the NULLs in each of its clocks."""
        node, nulls = self._node, Counter[str]()
        reads = [*node.keys, node.time, node.time and node.available, node.deleted, *columns.values()]
        ids = [*dict.fromkeys(column.id for column in reads if column), *([REPLACED] if node.id else [])]
        for start, batch in frame.scan(ids, part):
            table, clocks = key_table(batch, node.keys, node.keys), self._clocks_of(batch)
            bucket, kept = bucket_of(table, self.buckets, self._resources), self._are_ever_seen(batch, clocks)
            # A deletion need hold no more than its id and when it was made.
            nulls["time"] += int(np.count_nonzero(kept & (clocks["time"] == LOWEST)))
            nulls["available"] += batch[node.available.id].null_count if node.time and node.available else 0
            for key in (key for key in table.columns if key.null_count):
                kept &= flags(whole(key.is_valid()))
            for name in self._clocks:
                table = table.append_column(name, [clocks[name]])
            for name, column in columns.items():
                table = table.append_column(name, whole(batch[column.id]))
            if not kept.all():
                table, bucket = choose_rows(table, kept), bucket[kept]
            buckets.add(table, bucket, rank=start)
        return nulls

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
                spelling = self._source.frame.stored.get(column.id, [column.id])[0]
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
