"""How a publication is laid out as keys and values, whichever store holds it.

History that is joined by the same columns of one source shares a table, with one record for each key.
A record is a JSON list of slots, in which a time is a count of microseconds.
"""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from typing import Any

from featurestore.expr.history import History
from featurestore.expr.nodes import Type
from featurestore.expr.values import EPOCH
from featurestore.storage.files import Record

FORMAT = 1
# Every read asks for the ID along with its records, and so knows which publication they belong to.
ID, HEADER = b"id", b"header"
MICROSECOND = timedelta(microseconds=1)


class Header(Record):
    format: int = FORMAT
    id: str
    build: str
    at: datetime
    # For each table, the slots of its records in order, each with its value for a key that has no record.
    tables: list[dict[str, Any]]


def ages(node: History) -> bool:
    """Whether a request's time changes the value, so that the time of the row behind it must be kept."""
    return node.agg == "time_since_last" or (node.agg == "lookup" and node.window is not None)


def as_in_training(moment: datetime, times: Iterable[Type]) -> datetime:
    """Rows that are timed by a date stand at midnight, and see none of that day's events."""
    return moment.replace(hour=0, minute=0, second=0, microsecond=0) if "date" in times else moment


def time_slot(id: str) -> str:
    return f"{id}#time"


def record_key(table: int, values: Iterable[Any]) -> bytes:
    """Keys that a join takes as equal, such as 7 and 7.0, get the same bytes. No record has a NULL in its key."""
    return f"{table}{[value if type(value) in (str, int) else _comparable(value) for value in values]!a}".encode()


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
