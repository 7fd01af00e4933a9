"""Writing the history of a set's live and aliased builds, as of one moment, to the online store."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

from filelock import FileLock

from featurestore.build.apply import history
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.buckets import SpooledRecords
from featurestore.deployment.online.feed_index import live_version, prepare_feed
from featurestore.deployment.online.flush import move_into_store
from featurestore.deployment.online.joins import bounds_of
from featurestore.deployment.online.layout import (
    HEADER,
    MICROSECOND,
    Cursor,
    Extent,
    Header,
    Segment,
    Silence,
    microseconds,
    shown,
)
from featurestore.deployment.online.publications import Feeds, Publications, RacedError, new_id, set_named
from featurestore.deployment.online.retrieval import AT, RowTime, missing_history
from featurestore.deployment.online.silence import Pulse, measure, watches
from featurestore.deployment.online.stores import Batch, Head
from featurestore.deployment.online.tables import EventRecords, OnlineJoin, ValueRecords, distinct_joins, plan_joins
from featurestore.deployment.pipeline import PipelineInputs
from featurestore.display import Shown
from featurestore.durations import microseconds as length_of
from featurestore.errors import DataError, NotFoundError, StoreError, UnsuitableError, about
from featurestore.expr.plan import Plan
from featurestore.expr.values import EPOCH
from featurestore.hashing import content_hash
from featurestore.storage.backend import Backend, sign
from featurestore.storage.promotion import Prepare
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

_ATTEMPTS = 4
# A new segment takes in the one before unless that is this many times as large. So there are few, and a state is seldom
# written again.
_GROWTH, _MOST_SEGMENTS = 4, 8

log = logging.getLogger("featurestore")


@dataclass(frozen=True, repr=False)
class Publication(Shown):
    """What `FeatureStore.publish` did: the `build` of a `set` is live in `store`, with history as of `at`.

    published = store.publish("fraud")
    if published.newer:
        print(f"{published.build} is live, and {published.newer} is not")
    """

    set: str
    version: int
    build: str
    at: datetime
    # The keys whose history was written, over all of the set's joins. Of a live source, only those with new rows are.
    keys: int
    store: str
    # The set's newest build, if it is newer than the live one.
    newer: str | None = None
    # The pushed rows that were moved into the store.
    pushed: int = 0


class _Served(NamedTuple):
    """A build that a publication serves."""

    entry: BuildEntry
    plan: Plan
    inputs: PipelineInputs
    joins: list[OnlineJoin]


def publish(backend: Backend, reference: str, at: datetime | str | None, *, force: bool = False) -> Publication:
    """Publish a build or, for a set's bare name, the one that is live. `force` replaces any publication, whole."""
    moment, name = _past_time(at), set_named(backend, reference)
    done = _until_unraced(backend, name, lambda publisher: publisher.publish(reference, moment), force=force)
    if done.newer:
        log.info("Build %s is newer. To make it live, run `featurestore publish %s`.", done.newer, done.newer)
    return done


def publish_again(backend: Backend, name: str, at: str) -> None:
    """Replace a set's publication whole, after an erasure. That must go through even if it leaves a source silent."""

    def work(publisher: _Publisher) -> Publication:
        publisher.refuses_silence = False
        return publisher.publish(name, _past_time(at))

    _until_unraced(backend, name, work, force=True)


@contextmanager
def moving_alias(backend: Backend) -> Iterator[Prepare]:
    """Gives a promotion the step that puts its build's history online. Afterwards, readers are told to look again."""
    with ExitStack() as stack:
        opened: dict[str, Publications] = {}

        def prepare(entry: BuildEntry) -> Callable[[], bool]:
            if (name := entry.set.name) not in opened:
                opened[name] = stack.enter_context(closing(Publications(backend, name)))
            publications = opened[name]

            def is_ready() -> bool:
                if not publications.event(place=publications.place) or not (header := publications.current().header):
                    return True
                return not missing_history(PipelineInputs(bundle_of(backend.open(entry))), header)

            if not is_ready():
                _until_unraced(backend, name, lambda publisher: publisher.add(entry))
            return is_ready

        yield prepare
        for publications in opened.values():
            with suppress(StoreError):  # readers also ask the registry, a little later
                publications.restamp()


@surviving_gc
def _until_unraced(
    backend: Backend, name: str, work: Callable[["_Publisher"], Publication], *, force: bool = False
) -> Publication:
    for _ in range(_ATTEMPTS):
        with ExitStack() as stack, suppress(RacedError):
            publications = stack.enter_context(closing(Publications(backend, name)))
            job = stack.enter_context(start_job(backend))
            stack.enter_context(FileLock(backend.settings.home / "online" / f"{name}.lock"))
            return work(stack.enter_context(closing(_Publisher(job, publications, force=force))))
    raise StoreError(f"the publication of '{name}' in {publications.store} kept changing meanwhile. Publish again.")


class _Publisher:
    """One attempt at a publication. It raises RacedError if what it was based on has changed by the time it commits."""

    def __init__(self, job: Job, publications: Publications, *, force: bool) -> None:
        self._job, self._backend, self._force = job, job.backend, force
        self._publications, self._store = publications, publications.store
        self._head = publications.store.head()
        self._aliases = self._backend.registry.aliases.of_set(publications.name)
        self._feeds = Feeds(job.backend.settings)
        self.refuses_silence = True
        # The ids of the publication and the segment that it has begun to write.
        self._written: list[str] = []
        self._old: Header | None = None
        with suppress(StoreError):  # one that is damaged is replaced
            self._old = publications.current().header

    def close(self) -> None:
        self._feeds.close()

    def publish(self, reference: str, at: datetime | None) -> Publication:
        kept = self._publications.live_build(self._head) if reference == self._publications.name else None
        entry = _still_stored(self._backend, kept) if kept else self._backend.find_build(reference)
        return self._publish([entry], at or datetime.now(UTC), kept)

    def add(self, entry: BuildEntry) -> Publication:
        """Publish again, as of the same time, with the history of one more build."""
        if not self._old:
            raise RacedError
        return self._publish([_still_stored(self._backend, self._old.build), entry], self._old.at, self._old.build)

    def _publish(self, entries: Sequence[BuildEntry], at: datetime, kept: str | None) -> Publication:
        if not self._force:
            self._check_replaceable(self._head, at)
        builds = self._builds(entries, microseconds(at))
        joins = distinct_joins([join for build in builds for join in build.joins])
        entry, row_time = builds[0].entry, RowTime(builds[0].inputs)
        try:
            with about(f"publishing {entry.set.name}@{entry.version}"):
                cursors, pushed = self._move_pushed_rows(joins)
                silences = self._refuse_dead_feeds(builds, microseconds(at))
                header, keys = self._write(entry, at, joins, cursors, silences)
            as_of = EPOCH + row_time.as_in_training(microseconds(at)) * MICROSECOND
            newer = _newer(self._backend, entry)
            done = Publication(entry.set.name, entry.version, entry.id, as_of, keys, str(self._store), newer, pushed)
            self._go_live(header, self._event(entry, header, done), kept)
        except BaseException:
            # Once the head names it, a commit that seemed to fail may have succeeded.
            with suppress(StoreError):
                for id in set(self._written) - self._store.head().ids:
                    self._store.discard(id)
            raise
        with suppress(StoreError):  # the next publication trims them
            self._publications.trim(self._feeds)
        return done

    def _builds(self, entries: Sequence[BuildEntry], at: int) -> list[_Served]:
        """The builds that were asked for, and then the aliased ones, but for any that can never be served."""
        asked = {entry.id: entry for entry in entries}
        aliased = filter(None, map(self._backend.registry.builds.get, sorted({*self._aliases.values()} - {*asked})))
        builds = []
        for entry in (*asked.values(), *aliased):
            self._job.load([entry.set])
            build = self._backend.open(entry)
            try:
                inputs = PipelineInputs(bundle_of(build))
                with about(f"publishing {build.manifest.set}"):
                    builds.append(_Served(entry, build.plan, inputs, plan_joins(self._job, build.plan, inputs, at)))
            except UnsuitableError as error:
                if entry.id in asked:
                    raise
                log.warning("Build %s has an alias, and is not served: %s", entry.id, error)
        return builds

    def _move_pushed_rows(self, joins: Sequence[OnlineJoin]) -> tuple[dict[str, Cursor], int]:
        """Move into the store the rows that were pushed to any source of the builds. The job then reads them."""
        job, cursors, moved = self._job, dict[str, Cursor](), 0
        followed = {join.source: job.source(join.node.source) for join in joins if join.refresh == "live"}
        for name in sorted({key.name for key in job.graph if key.kind == "source"}):
            if source := live_version(job, name) or followed.get(name):
                if name in followed:
                    prepare_feed(job, source, self._feeds[name])
                cursor, rows = move_into_store(job, source, self._feeds[name])
                cursors |= {name: cursor} if name in followed else {}
                moved += rows
        return cursors, moved

    def _refuse_dead_feeds(self, builds: Sequence[_Served], at: int) -> dict[str, Silence]:
        """Refuse a source that is silent at the newest moment that is published. Gives what readers need to go on."""
        found: dict[str, Silence] = {}
        for build in builds:
            for watch in watches(build.inputs.history.values()):
                source, now = self._job.source(watch.node.source), RowTime(build.inputs).as_in_training(at)
                periodic = (j for j in build.joins if j.node.source == source.short and j.refresh == "periodic")
                as_of = bounds_of(watch.node)(next((join.periods[-2] for join in periodic), now))[2]
                settings, (events, _) = self._job.graph.source(source), history(self._job, build.plan)(source.short)
                limit = length_of(settings.fresher_than) if settings.fresher_than else None
                if silence := measure(watch, events, as_of, limit):
                    if self.refuses_silence:
                        Pulse(source.name, silence).check(as_of)
                    found |= {watch.name: silence} if settings.refresh == "live" else {}
        return found

    def _write(
        self,
        live: BuildEntry,
        at: datetime,
        joins: Sequence[OnlineJoin],
        cursors: dict[str, Cursor],
        silences: dict[str, Silence],
    ) -> tuple[Header, int]:
        """Write the records, which nobody reads yet. Gives their header, and how many keys they have."""
        job, values, number = self._job, [], 0
        for join in joins:
            if not join.needs_events:
                values.append(ValueRecords(job, join, number))
                number += len(join.periods) - 1
        states = [
            EventRecords(job, join, place) for place, join in enumerate(join for join in joins if join.needs_events)
        ]
        hops = (hop for each in states for node in each.join.nodes.values() for hop in [*node.hops()][1:])
        inner = sorted({job.snapshot_of(job.source(hop.source)).id for hop in hops})
        recipe = content_hash([inner, [[[*each.table.slots.items()], each.table.refresh] for each in states]])
        segments = self._segments(states, self._reusable(states, recipe, at)) if states else []
        records = SpooledRecords(job, chain.from_iterable(each.records() for each in values))
        header = Header(
            id=new_id(),
            build=live.id,
            aliases=self._aliases,
            at=at,
            buckets=records.buckets,
            tables=[each.table for each in values],
            events=[each.table for each in states],
            segments=segments,
            recipe=recipe,
            cursors=cursors,
            silences=silences,
        )
        keys = sum(each.keys for each in values) + sum(each.keys for each in segments if each.id in self._written)
        self._store_records(header.id, records, [(HEADER, header.pack())])
        return header, keys

    def _reusable(self, tables: Sequence[EventRecords], recipe: str, at: datetime) -> list[Segment]:
        """The segments of the last publication, if the sources have only grown since."""
        if self._force or not (old := self._old) or old.recipe != recipe or at < old.at:
            return []
        extents = old.segments[-1].files
        has_grown = all(all(map(Extent.begins, extents[each.join.node.source], each.files)) for each in tables)
        is_whole = all(self._store.read_segment(each.id, [0])[0] for each in old.segments)
        return list(old.segments) if has_grown and is_whole else []

    def _segments(self, tables: Sequence[EventRecords], kept: list[Segment]) -> list[Segment]:
        """Write a segment with whatever those that are `kept` lack, unless that is nothing."""
        sources = {each.join.node.source: each for each in tables}
        files = {source: (Extent.of(each.files[0]), Extent.of(each.files[1])) for source, each in sources.items()}
        if kept and kept[-1].files == files:
            return kept

        def rows_after(segments: Sequence[Segment]) -> int:
            if not segments:
                return sum(self._job.snapshot_of(self._job.source(source)).rows for source in sources)
            return sum(len(each.added_since(segments[-1].files[source])) for source, each in sources.items())

        number, rows = kept[-1].number + 1 if kept else 0, rows_after(kept)
        while kept and (kept[-1].rows < _GROWTH * rows or len(kept) >= _MOST_SEGMENTS):
            rows += kept.pop().rows
        since = kept[-1].files if kept else {}
        records = SpooledRecords(
            self._job, chain.from_iterable(t.records(since.get(t.join.node.source)) for t in tables)
        )
        id = secrets.token_hex(5)
        self._store_records(id, records)
        return [
            *kept,
            Segment(id=id, number=number, buckets=records.buckets, rows=rows, keys=records.count, files=files),
        ]

    def _store_records(self, id: str, records: SpooledRecords, *first: Batch) -> None:
        self._written.append(id)
        with closing(records.batches(id)) as batches:
            self._store.write(id, chain(first, batches))

    def _go_live(self, header: Header, event: Event, kept: str | None) -> None:
        """Take the last two steps that `publications.py` describes. `kept` is the live build, if no other was named."""
        publications, registry = self._publications, self._backend.registry
        segments = tuple(each.id for each in header.segments)
        with self._job.committing():
            # gc, promotions and other publishers take this lock too, so what holds now holds at the commit.
            head = self._store.head()
            _still_stored(self._backend, header.build)
            if not self._force:
                self._check_replaceable(head, header.at)
            feeds = ((self._feeds[name].state(), cursor) for name, cursor in header.cursors.items())
            if (
                (kept and kept != publications.live_build(head))
                or registry.aliases.of_set(publications.name) != self._aliases
                or any(state.id != cursor.feed or state.trimmed > cursor.through for state, cursor in feeds)
            ):
                raise RacedError
            publications.propose(header.id, segments, written=self._written)
            registry.events.append([event])
        with suppress(StoreError):  # it is live already
            publications.settle(header.id, segments)

    def _check_replaceable(self, head: Head, moment: datetime) -> None:
        """Refuse to replace a later publication, or one that another store made."""
        publications = self._publications
        if not (id := publications.live_id(head)):
            return
        subject = f"the publication of '{publications.name}' in {publications.store}"
        if not (live := publications.event(publication=id)):
            raise StoreError(
                f"{subject} is not in this store's audit log, so another store may be serving it. "
                "Give each store a Redis database of its own or, to replace it, add --force."
            )
        if moment < datetime.fromisoformat(live.details["as_of"]):
            raise DataError(
                f"{subject} is as of {live.details['as_of']}, which is later than {shown(moment)}. "
                "To replace it with older values, add --force."
            )

    def _event(self, entry: BuildEntry, header: Header, done: Publication) -> Event:
        cursors: Mapping[str, object] = {name: [each.feed, each.through] for name, each in header.cursors.items()}
        details = {
            "as_of": shown(done.at),
            "keys": done.keys,
            "store": done.store,
            "place": self._publications.place,
            "publication": header.id,
            "snapshots": {source.short: snapshot.id for source, snapshot in self._job.snapshots.items()},
            **({"feeds": cursors, "segments": [each.id for each in header.segments]} if header.segments else {}),
        }
        return entry.event("published", sign(), details)


def _past_time(at: datetime | str | None) -> datetime | None:
    try:
        moment: datetime | None = AT.read(at)
    except DataError:
        raise DataError(f"cannot publish as of '{at}'. Write a time as 2024-07-15 or 2024-07-15T09:30:00Z.") from None
    if at is not None and not (moment and moment <= datetime.now(UTC)):
        raise DataError(f"cannot publish as of '{at}': no request could be answered before then. Give a past time.")
    return moment


def _still_stored(backend: Backend, build: str) -> BuildEntry:
    if not (entry := backend.registry.builds.get(build)):
        raise NotFoundError(f"build {build} has been deleted. Give `publish` the id of the build to serve.")
    return entry


def _newer(backend: Backend, live: BuildEntry) -> str | None:
    newest = [entry for entry in backend.registry.builds.all() if entry.set.name == live.set.name][-1]
    return None if newest.id == live.id else newest.id
