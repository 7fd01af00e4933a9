"""Which publication of a set is live, by the online store and the audit log together.

The two cannot share a transaction, so the audit event alone decides:

1. The publisher writes the records, which nobody reads yet.
2. Under the registry's write lock, it makes them the head's `pending` publication, and commits the event.
3. It makes them the head's `live` one.

A pending publication is served if, and only if, its event is in the log. So wherever a publisher is stopped, readers
and the log agree, and the next publisher tidies up. Readers ask the registry only while something is pending.
"""

import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from sqlalchemy import select

from featurestore.deployment.online.layout import HEADER, Buckets, Header
from featurestore.deployment.online.stores import EmbeddedStore, Head, OnlineStore
from featurestore.errors import StoreError, about
from featurestore.settings import Settings
from featurestore.storage.backend import Backend
from featurestore.storage.registry.events import Event
from featurestore.storage.registry.tables import events

_BUCKETS_PER_READ = 1_000


def open_store(settings: Settings, set_name: str) -> OnlineStore:
    """The online store that the setting `online` names."""
    if settings.online in (None, "embedded"):
        return EmbeddedStore(settings.home / "online" / set_name)
    if not settings.online or not settings.online.startswith(("redis://", "rediss://", "unix://")):
        raise StoreError("setting 'online' is neither `embedded` nor a URL such as redis://host:6379/0.")
    try:
        from featurestore.deployment.online.redis import RedisStore
    except ModuleNotFoundError:
        raise StoreError(
            "setting 'online' names Redis, whose client is not installed. Run `pip install redis`."
        ) from None
    return RedisStore(settings.online, set_name)


def new_id() -> str:
    """An id for a publication. Ids sort by age."""
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"


def set_named(backend: Backend, reference: str) -> str:
    """The name of the set that a build's id, a version or a name belongs to."""
    entry = backend.registry.builds.get(reference)
    return entry.set.name if entry else backend.registry.versions.find(reference, "set").key.name


class Current(NamedTuple):
    """The publication to serve, if there is one, for as long as the store's head is `head`."""

    head: Head
    header: Header | None

    @property
    def id(self) -> str:
        return self.header.id if self.header else ""

    @property
    def is_provisional(self) -> bool:
        """Whether a pending publication may yet be recorded, which would make it live with no move of the head."""
        return self.head.pending not in ("", self.id)


class Publications:
    """The publications of the set `name`: their records in the online store, and their events in the audit log."""

    def __init__(self, backend: Backend, name: str) -> None:
        self.name, self.store = name, open_store(backend.settings, name)
        self._backend = backend

    def close(self) -> None:
        self.store.close()

    @property
    def place(self) -> str:
        """Tells this online store from the others that share the registry. Each has a live build of its own."""
        settings = self._backend.settings
        is_one_of_many = isinstance(self.store, EmbeddedStore) and settings.registry
        return f"{socket.gethostname()}:{settings.home}" if is_one_of_many else str(self.store)

    def live_id(self, head: Head) -> str:
        """The id of the publication that `head` stands for. It is empty if there is none."""
        return head.pending if head.pending and self.event(publication=head.pending) else head.live

    def live_build(self, head: Head) -> str | None:
        """The id of the live build or, if the online store has lost its publication, of the last that was live."""
        id = self.live_id(head)
        event = (self.event(publication=id) if id else None) or self.event(place=self.place) or self.event()
        return event.name if event else None

    def event(self, **details: str) -> Event | None:
        """The newest event of a publication of this set that has these details."""
        matches = (events.c.details[key].as_string() == value for key, value in {"set": self.name, **details}.items())
        query = select(events).filter_by(action="published").where(*matches).order_by(events.c.sequence.desc())
        rows = self._backend.registry.database.rows(query.limit(1))
        return Event(**rows[0]._asdict()) if rows else None

    def current(self, otherwise: Current | None = None) -> Current:
        """Find the publication to serve. While the registry cannot say, stay with `otherwise` if that is live."""
        while True:
            head = self.store.head()
            try:
                id = self.live_id(head)
            except StoreError:
                if not otherwise or otherwise.id != head.live:
                    raise
                id = head.live
            if not id:
                return Current(head, None)
            if (found := self.store.read(head, id, [HEADER])) is not None or self.store.head() == head:
                with about(f"'{self.name}' in {self.store}"):
                    return Current(head, Header.unpack(id, found[0] if found else None))

    def check(self) -> None:
        """Read every bucket of the live publication, and refuse one that is damaged or has no audit event."""
        head, header = self.current()
        if not header:
            return
        buckets = Buckets(header.id)
        with about(f"'{self.name}' in {self.store}"):
            if not self.event(publication=header.id):
                raise StoreError("the publication is not in this store's audit log.")
            for start in range(0, header.buckets, _BUCKETS_PER_READ):
                numbers = range(start, min(start + _BUCKETS_PER_READ, header.buckets))
                if (found := self.store.read(head, header.id, numbers)) is None:
                    return  # it has just been replaced
                for number, bucket in zip(numbers, found, strict=True):
                    buckets.verified(number, bucket)


def damaged_publications(backend: Backend, set_name: str | None = None) -> Iterator[tuple[str, str]]:
    """The name of each published set, or only of `set_name`, that cannot be served whole, and why."""
    names = {event.details["set"] for event in backend.registry.events.of_action("published")}
    for name in sorted(names & {set_name} if set_name else names):
        try:
            with closing(Publications(backend, name)) as publications:
                publications.check()
        except StoreError as error:
            yield name, str(error)
