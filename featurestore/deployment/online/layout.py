"""How a publication is laid out as numbered buckets of bytes, whichever store holds it.

History that is joined by the same columns of one source shares a table, with one record for each key. A record is a
JSON list of slots, in which a time is a count of microseconds.

A record lies in the bucket that its key hashes to. Every bucket exists, even if it is empty, and ends in a checksum. So
one read proves either that a record is whole or that its key has none: damage cannot pass for an unknown key.
"""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from typing import Any, Self
from zlib import crc32

from pydantic_core import from_json

from featurestore.errors import StoreError
from featurestore.expr.history import History
from featurestore.expr.values import EPOCH
from featurestore.storage.files import Record

FORMAT = 2
# The number of the bucket that holds the header.
HEADER = -1
MICROSECOND = timedelta(microseconds=1)
# The CRC-32 of any bytes that end in their own CRC-32.
_INTACT = 0x2144DF1C


class DamagedError(StoreError):
    """A bucket is missing, or fails its checksum."""

    def __init__(self) -> None:
        super().__init__("the publication is damaged. Publish the set again.")


class Header(Record):
    """What a reader must know of a publication before it asks for a record."""

    format: int = FORMAT
    id: str
    # The live build. Any other whose history is among `tables` can be served from the same records.
    build: str
    at: datetime
    buckets: int
    # For each table, the slots of its records in order, each with its value for a key that has no record.
    tables: list[dict[str, Any]]

    @classmethod
    def unpack(cls, id: str, bucket: bytes | None) -> Self:
        """Read the header of the publication `id` from its bucket."""
        content = Buckets(id).verified(HEADER, bucket)[:-4]
        if from_json(content)["format"] > FORMAT:
            raise StoreError("the publication is from a newer release. Upgrade featurestore.")
        return cls.model_validate_json(content)

    def pack(self) -> bytes:
        return Buckets(self.id).sealed(HEADER, self.model_dump_json().encode())


class Buckets:
    """Writes and reads the buckets of one publication. A checksum also covers that id, and the bucket's number."""

    def __init__(self, id: str) -> None:
        self._seed = crc32(id.encode())

    def pack(self, number: int, records: Iterable[bytes]) -> bytes:
        """A bucket of records, each of which is a `record_key` and then its JSON."""
        return self.sealed(number, b"".join(records) + b"\n")

    def find(self, key: bytes, number: int, bucket: bytes | None) -> Any:
        """The slots of a key's record, or None if it has none."""
        _, found, rest = self.verified(number, bucket).partition(key)
        return from_json(rest[: rest.index(b"\n")]) if found else None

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
    return f"\n{table}{[value if type(value) in (str, int) else _comparable(value) for value in values]!a}\t".encode()


def buckets_of(keys: Iterable[bytes], buckets: int) -> list[int]:
    """The number of each key's bucket."""
    return [crc32(key) % buckets for key in keys]


def needs_event_time(node: History) -> bool:
    """Whether a request's time changes the value, so that the time of the event behind it must be kept."""
    return node.agg == "time_since_last" or (node.agg == "lookup" and node.window is not None)


def time_slot(id: str) -> str:
    """The slot that holds the time of the event behind the history value `id`."""
    return f"{id}#time"


def microseconds(moment: date) -> int:
    if isinstance(moment, datetime):
        return (moment - EPOCH) // MICROSECOND
    return (moment - EPOCH.date()) // MICROSECOND


def _comparable(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return microseconds(value) if isinstance(value, date) else value


def shown(moment: datetime) -> str:
    return moment.isoformat().replace("+00:00", "Z")
