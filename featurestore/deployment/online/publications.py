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
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, nullcontext
from types import ModuleType
from typing import NamedTuple

from sqlalchemy import func, select

from featurestore.build.pushed import pushed_parts
from featurestore.deployment.online.feeds import EmbeddedFeed, Feed
from featurestore.deployment.online.layout import HEADER, BucketCodec, Header
from featurestore.deployment.online.stores import EmbeddedStore, Head, OnlineStore
from featurestore.errors import StoreError, about, missing_package
from featurestore.settings import Settings
from featurestore.storage.backend import Backend
from featurestore.storage.registry.aliases import split_alias
from featurestore.storage.registry.events import Event
from featurestore.storage.registry.tables import events

_BUCKETS_PER_READ = 1_000
_ATTEMPTS = 3
_SET = events.c.details["set"].as_string()


class RacedError(Exception):
    """Another publisher, or a promotion, got there first. The work can be done again."""


def open_store(settings: Settings, set_name: str) -> OnlineStore:
    """The online store that the setting `online` names."""
    if settings.online in (None, "embedded"):
        return EmbeddedStore(settings.home / "online" / set_name)
    store: OnlineStore = _redis(settings).RedisStore(settings.online, set_name)
    return store


def open_feed(settings: Settings, source_name: str) -> Feed:
    """A source's feed, in the online store that the setting `online` names."""
    if settings.online in (None, "embedded"):
        return EmbeddedFeed(settings.home / "online", source_name)
    feed: Feed = _redis(settings).RedisFeed(settings.online, source_name)
    return feed


class Feeds(dict[str, Feed]):
    """Feeds by their sources' names. Each is opened when it is first asked for."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __missing__(self, name: str) -> Feed:
        return self.setdefault(name, open_feed(self._settings, name))

    def close(self) -> None:
        for feed in self.values():
            feed.close()


def _redis(settings: Settings) -> ModuleType:
    if not settings.online or not settings.online.startswith(("redis://", "rediss://", "unix://")):
        raise StoreError("setting 'online' is neither `embedded` nor a URL such as redis://host:6379/0.")
    try:
        from featurestore.deployment.online import redis
    except ModuleNotFoundError:
        raise missing_package("Redis, which the setting 'online' names,", "redis") from None
    return redis


def new_id() -> str:
    """An id for a publication. Ids sort by age."""
    return f"{time.time_ns():016x}{secrets.token_hex(4)}"


def set_named(backend: Backend, reference: str) -> str:
    """The name of the set that a build's id, a version, an alias or a name belongs to."""
    if named := split_alias(reference):
        return backend.registry.versions.find(named[0], "set").key.name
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
            if otherwise and (otherwise.head, otherwise.id) == (head, id):
                return otherwise
            if (found := self.store.read(head, id, [HEADER])) is not None or self.store.head() == head:
                with about(f"'{self.name}' in {self.store}"):
                    return Current(head, Header.unpack(id, found[0] if found else None))

    def propose(self, id: str, segments: tuple[str, ...], written: Collection[str]) -> None:
        """Make a publication the pending one, under the registry's write lock. Its segments are shared or `written`."""
        # The last publisher takes its third step without that lock, and a promotion restamps the head without it.
        for _ in range(_ATTEMPTS):
            if not {*segments} <= {*(head := self.store.head()).segments, *written}:
                break
            if self.store.move_head(head, Head(self.live_id(head), id, head.stamp, self._and_live(head, segments))):
                return
        raise RacedError

    def _and_live(self, head: Head, segments: tuple[str, ...]) -> tuple[str, ...]:
        """Some segments, after those that the live publication reads. A publisher that died may have left others."""
        live = (id := self.live_id(head)) and self.event(publication=id)
        kept = live.details.get("segments", ()) if live else head.segments
        return tuple(dict.fromkeys((*(each for each in head.segments if each in kept), *segments)))

    def settle(self, id: str, segments: tuple[str, ...]) -> None:
        """Make the pending publication the head's live one, unless a later publisher has."""
        for _ in range(_ATTEMPTS):
            head = self.store.head()
            if head.pending != id or self.store.move_head(head, Head(id, "", head.stamp, segments)):
                return

    def restamp(self) -> None:
        """Make every reader look again at what it serves. If the head moves meanwhile, that does as well."""
        head = self.store.head()
        self.store.move_head(head, head._replace(stamp=secrets.token_hex(3)))

    def trim(self, feeds: Mapping[str, Feed]) -> None:
        """Free the entries of some sources' feeds that are in the store, and that no set's readers still follow."""
        registry, place = self._backend.registry, events.c.details["place"].as_string()
        last = select(func.max(events.c.sequence)).filter_by(action="published").where(place == self.place)
        query = select(events.c.details).where(events.c.sequence.in_(last.group_by(_SET)))
        with registry.transaction() if feeds else nullcontext():
            for name, feed in feeds.items():
                id, moved = feed.state().id, pushed_parts(registry, name)
                cursors = (row.details.get("feeds", {}).get(name) for row in registry.database.rows(query))
                followed = [through for its_feed, through in filter(None, cursors) if its_feed == id]
                feed.trim(min([max((part.through for part in moved if part.feed == id), default=0), *followed]))

    def check(self) -> None:
        """Read every bucket of the live publication, and refuse one that is damaged or has no audit event."""
        head, header = self.current()
        if not header:
            return
        with about(f"'{self.name}' in {self.store}"):
            if not self.event(publication=header.id):
                raise StoreError("the publication is not in this store's audit log.")
            for id, count in {header.id: header.buckets, **{each.id: each.buckets for each in header.segments}}.items():
                for start in range(0, count, _BUCKETS_PER_READ):
                    numbers = range(start, min(start + _BUCKETS_PER_READ, count))
                    is_segment = id != header.id
                    found = self.store.read_segment(id, numbers) if is_segment else self.store.read(head, id, numbers)
                    if found is None or (is_segment and self.store.head() != head):
                        return  # it has just been replaced
                    for number, bucket in zip(numbers, found, strict=True):
                        BucketCodec(id).verified(number, bucket)


def published_sets(backend: Backend) -> set[str]:
    """The name of each set that has ever been published."""
    return {event.details["set"] for event in backend.registry.events.of_action("published")}


def damaged_publications(backend: Backend, set_name: str | None = None) -> Iterator[tuple[str, str]]:
    """The name of each published set, or only of `set_name`, that cannot be served whole, and why."""
    names = published_sets(backend)
    for name in sorted(names & {set_name} if set_name else names):
        try:
            with closing(Publications(backend, name)) as publications:
                publications.check()
        except StoreError as error:
            yield name, str(error)
