"""How a publication is laid out as numbered buckets of bytes, whichever store holds it.

History that is joined by the same columns of one source shares a table, with one record for each key. There are two
kinds of table, and in both a record is JSON, with times and dates as counts of microseconds:

- A `ValueTable` holds finished values, which a build's own code has worked out. Its record is a list of slots.
- An `EventTable` holds a key's events, so that windows can slide. Its record is a list of columns. These records are in
  segments, which later publications share: after rows are appended, only their events are written, as a new segment.

A record lies in the bucket that its key hashes to. Every bucket exists, even if it is empty, and ends in a checksum. So
one read proves either that a record is whole or that its key has none: damage cannot pass for an unknown key.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from datetime import date, datetime, timedelta
from typing import Any, Literal, Self
from zlib import crc32

import pyarrow as pa
from pydantic_core import from_json, to_json

from featurestore.engine.history.keys import DAY
from featurestore.engine.history.timing import known_from
from featurestore.errors import StoreError
from featurestore.expr import call, const
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.history import History
from featurestore.expr.nodes import TEMPORAL, Expr, Type
from featurestore.expr.values import EPOCH
from featurestore.hashing import content_hash
from featurestore.storage.files import Record

FORMAT = 3
# The number of the bucket that holds the header.
HEADER = -1
MICROSECOND = timedelta(microseconds=1)
# The columns with which each record of events begins. States are in the order of the first three.
TIME, AVAILABLE, POSITION, REPLACED, ID = CLOCKS = range(5)
Refresh = Literal["untimed", "never", "periodic", "live"]
# The CRC-32 of any bytes that end in their own CRC-32.
_INTACT = 0x2144DF1C


class DamagedError(StoreError):
    """A bucket is missing, or fails its checksum."""

    def __init__(self) -> None:
        super().__init__("the publication is damaged. Publish the set again, with --force.")


class StaleError(StoreError):
    """The online store's history is too old for the request."""


class OnlineTable(Record):
    """Some history of one `source`, for requests from the time `periods[0]` until just before `periods[-1]`.

    `refresh` says how it is kept. With `never`, values stand as of the publication. A `periodic` table has a period for
    each as-of moment that it holds.
    """

    source: str  # its name
    refresh: Refresh
    periods: list[int]


class ValueTable(OnlineTable):
    # The number in its records' keys. Each later period has the next.
    number: int
    # The slots of its records in order, each with its value for a key that has no record.
    slots: dict[str, Any]


class EventTable(OnlineTable):
    """The number in its records' keys is its position among the header's `events`."""

    # For each slot, the positions in a record of its `event_inputs`.
    slots: dict[str, list[int]]


class Extent(Record):
    """Which files a list begins with."""

    count: int = 0
    digest: str = content_hash([])

    @classmethod
    def of(cls, paths: Sequence[str]) -> Self:
        return cls(count=len(paths), digest=content_hash(list(paths)))

    def begins(self, paths: Sequence[str]) -> bool:
        return self == self.of(paths[: self.count])


class Segment(Record):
    """Every state of the events that some of the sources' files mention. It overrides earlier segments, by id."""

    id: str
    # It grows with each segment that is written, so that a reader can tell which ones it has yet to see.
    number: int
    buckets: int
    # The rows in the files that it was written for, and the records that it has.
    rows: int
    keys: int
    # By source, its own files and its batches of pushed rows that this segment and the earlier ones account for.
    files: dict[str, tuple[Extent, Extent]]


class Silence(Record):
    """When a source counts as dead, going by its published rows. Times and lengths are in microseconds."""

    # Whether the limit is the user's own. If not, it grows to the longest gap that the source has had.
    is_fixed: bool
    # For each gap that outlasts the limit: the time of the row before it, the limit, and when a newer row is known.
    gaps: list[tuple[int, int, int]]


class Cursor(Record):
    """A live source's `feed`, whose rows are published `through` the entry of that number."""

    feed: str
    through: int


class Header(Record):
    """What a reader must know of a publication before it asks for a record."""

    format: int = FORMAT
    id: str
    # The live build. Any other whose history is among the tables can be served from the same records.
    build: str
    # The build behind each alias, when this was published.
    aliases: dict[str, str]
    at: datetime
    buckets: int
    tables: list[ValueTable]
    events: list[EventTable]
    segments: list[Segment]
    # The hash of what the segments were worked out from, apart from their sources' rows.
    recipe: str
    # By the name of each live source.
    cursors: dict[str, Cursor]
    # By each `Watch.name` of a live source.
    silences: dict[str, Silence]

    @classmethod
    def unpack(cls, id: str, bucket: bytes | None) -> Self:
        """Read the header of the publication `id` from its bucket."""
        content = BucketCodec(id).verified(HEADER, bucket)[:-4]
        if (format := from_json(content)["format"]) > FORMAT:
            raise StoreError("the publication is from a newer release. Upgrade featurestore.")
        if format < FORMAT:
            raise StoreError("the publication is from an earlier release. Publish the set again.")
        return cls.model_validate_json(content)

    def pack(self) -> bytes:
        return BucketCodec(self.id).sealed(HEADER, self.model_dump_json().encode())

    def table_of(self, slot: str) -> ValueTable | EventTable | None:
        tables: list[ValueTable | EventTable] = [*self.events, *self.tables]
        return next((table for table in tables if slot in table.slots), None)


class BucketCodec:
    """Writes and reads the buckets of one publication or segment. A checksum covers its id and their number too."""

    def __init__(self, id: str) -> None:
        self._seed = crc32(id.encode())

    def pack(self, number: int, records: Iterable[bytes]) -> bytes:
        """A bucket of records, each of which is a `record_key` and then its JSON."""
        return self.sealed(number, b"".join(records) + b"\n")

    def find(self, key: bytes, number: int, bucket: bytes | None) -> Any:
        """The slots of a key's record, or None if it has none."""
        content = self.verified(number, bucket)
        if (start := content.find(key)) < 0:
            return None
        return from_json(content[start + len(key) : content.index(b"\n", start + 1)])

    def sealed(self, number: int, content: bytes) -> bytes:
        return content + crc32(content, self._seed ^ number).to_bytes(4, "little")

    def verified(self, number: int, bucket: bytes | None) -> bytes:
        if type(bucket) is not bytes or crc32(bucket, self._seed ^ number) != _INTACT:
            raise DamagedError
        return bucket


def record_key(table: int, values: Iterable[Any]) -> bytes:
    """The bytes that begin a record. Keys that a join takes as equal, such as 7 and 7.0, get the same ones.

    No record has a NULL in its key. The line break and the tab occur nowhere else, since both parts escape them.
    """
    return f"\n{table}{[value if type(value) in (str, int) else comparable(value) for value in values]!a}\t".encode()


def buckets_of(keys: Iterable[bytes], buckets: int) -> list[int]:
    """The number of each key's bucket."""
    return [crc32(key) % buckets for key in keys]


def slot_of(id: str, node: History) -> str:
    """The name of a history value in a publication. Builds share it only if their data gave it the same meaning."""
    types = [each.type for each in (*node.keys, node.value, node, node.row_time) if each]
    return f"{id}#{content_hash([types, astuple(node.clock), len(node.row_id)])[:8]}"


def needs_event_time(node: History) -> bool:
    """Whether a request's time changes a finished value, so that the time of the event behind it must be kept."""
    return node.agg.startswith("time_since") or (node.agg == "lookup" and node.window is not None)


def time_slot(slot: str) -> str:
    """The slot that holds the time of the event behind another."""
    return f"{slot}#time"


def event_inputs(nodes: Iterable[History]) -> list[list[Expr]]:
    """What each of `nodes` reads of an event. Nodes that read the same get the same expression.

    The first is NULL for events that do not count. An aggregate has only that, which is its value. A lookup, for which
    NULL is an answer, then has its value, and its `valid_to` if there is one.
    """
    made: dict[object, Expr] = {}
    always = const(True, "bool")

    def if_counted(node: History, value: Expr) -> Expr:
        if not node.where:
            return value
        return made.setdefault((node.where, value), call("case", node.where, value, const(None, value.type)))

    return [
        [if_counted(node, always), node.value, *([node.valid_to] if node.valid_to else [])]
        if node.agg == "lookup"
        else [if_counted(node, node.value)]
        for node in nodes
    ]


def encoded(values: pa.ChunkedArray) -> list[Any]:
    """A column as records hold it."""
    if pa.types.is_date(values.type):
        return [days and days * DAY for days in values.cast(pa.int32()).to_pylist()]
    return list((values.cast(pa.int64()) if pa.types.is_timestamp(values.type) else values).to_pylist())


def encoded_values(values: list[Any], type: Type) -> list[Any]:
    """`encoded`, for values in the Python form of their type."""
    return [value and microseconds(value) for value in values] if type in TEMPORAL else values


def decoder(type: Type) -> Callable[[Any], Any] | None:
    """What gives the Python form of a value that a record holds, unless that is the value itself."""
    if type == "timestamp":
        return lambda count: None if count is None else EPOCH + count * MICROSECOND
    if type == "date":
        return lambda count: None if count is None else EPOCH.date() + count * MICROSECOND
    return None


def decoded_column(values: list[Any], type: Type) -> pa.Array:
    """The Arrow form of values that a record holds."""
    return pa.array([count and count // DAY for count in values] if type == "date" else values, ARROW_TYPES[type])


def instants_of(counts: list[Any], type: Type, zone: str, *, at_end: bool = False) -> list[Any]:
    """`known_from`, for dates or times as a record holds them."""
    if not at_end and (type == "timestamp" or zone == "UTC"):
        return counts
    return list(known_from(pa.chunked_array([decoded_column(counts, type)]), zone, at_end=at_end).tolist())


def event_ids(columns: Sequence[list[Any]]) -> list[Any]:
    """For each row, one value that stands for all the columns of its `id`."""
    parts = [[value if type(value) in (str, int) else comparable(value) for value in column] for column in columns]
    return parts[0] if len(parts) == 1 else [to_json(id).decode() for id in zip(*parts, strict=True)]


def microseconds(moment: date) -> int:
    if isinstance(moment, datetime):
        return (moment - EPOCH) // MICROSECOND
    return (moment - EPOCH.date()) // MICROSECOND


def comparable(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return microseconds(value) if isinstance(value, date) else value


def shown(moment: datetime | int) -> str:
    """A time, or a count of microseconds, as messages show it."""
    return (EPOCH + moment * MICROSECOND if isinstance(moment, int) else moment).isoformat().replace("+00:00", "Z")


def shown_length(length: int) -> str:
    return str(length * MICROSECOND).removesuffix(", 0:00:00")
