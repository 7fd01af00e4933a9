"""The audit log. Each event's `chain` is the hash of its own fields and of the chain before it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, TypedDict

from sqlalchemy import Executable, insert, select

from featurestore.hashing import content_hash
from featurestore.storage.registry.database import Database, chunks
from featurestore.storage.registry.tables import events


def now() -> str:
    """The time, as text that sorts."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Authorship(TypedDict):
    """The fields of an event that say who made a change, and from which code."""

    author: str
    git_commit: str | None


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened to a definition, a build or an alias.

    With kind `build`, `name` is the build's id. With kind `alias`, it is the name of the alias's set.
    """

    sequence: int = 0
    at: str = ""
    author: str
    action: str
    kind: str
    name: str
    version: int
    hash: str
    message: str = ""
    git_commit: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    chain: str = ""

    def chained_to(self, previous: str) -> str:
        return content_hash(vars(self) | {"chain": previous})


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Event]:
        """Oldest first."""
        return self._read(select(events).order_by(events.c.sequence))

    def about(self, names: Collection[str]) -> list[Event]:
        queries = (select(events).where(events.c.name.in_(some)) for some in chunks(list(names)))
        return sorted((event for query in queries for event in self._read(query)), key=lambda event: event.sequence)

    def of_action(self, action: str) -> list[Event]:
        return self._read(select(events).filter_by(action=action).order_by(events.c.sequence))

    def last(self) -> Event | None:
        return next(iter(self._read(select(events).order_by(events.c.sequence.desc()).limit(1))), None)

    def places(self, chains: Sequence[str]) -> dict[str, int]:
        """The sequence number of each of `chains` that is in the log."""
        queries = (select(events.c.chain, events.c.sequence).where(events.c.chain.in_(some)) for some in chunks(chains))
        return {row.chain: row.sequence for query in queries for row in self._database.rows(query)}

    def append(self, new: Sequence[Event]) -> None:
        """Give each its time and its place in the chain."""
        with self._database.writing() as connection:
            last, at, rows = self.last(), now(), []
            sequence, chain = (last.sequence, last.chain) if last else (0, "")
            for number, event in enumerate(new, sequence + 1):
                placed = replace(event, sequence=number, at=at)
                chain = placed.chained_to(chain)
                rows.append(vars(placed) | {"chain": chain})
            connection.execute(insert(events), rows)

    def _read(self, query: Executable) -> list[Event]:
        return [Event(**row._asdict()) for row in self._database.rows(query)]
