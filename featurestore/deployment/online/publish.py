"""Writing a set's history, as of one moment, to the online store."""

import logging
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from pydantic_core import to_json

from featurestore.build.apply import apply, history
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.layout import (
    HEADER,
    Buckets,
    Header,
    buckets_of,
    needs_event_time,
    record_key,
    shown,
    time_slot,
)
from featurestore.deployment.online.publications import Publications, new_id, set_named
from featurestore.deployment.online.retrieval import AT, RowTime, check_servable
from featurestore.deployment.online.stores import Batch, Head
from featurestore.deployment.pipeline import Inputs
from featurestore.display import Shown
from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.errors import DataError, NotFoundError, StoreError, about
from featurestore.expr import call, const
from featurestore.expr.arrow import ARROW_TYPES, python_values
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, column
from featurestore.expr.plan import Output, Plan
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

_AT = column(AT.id, AT.type)
_VALUES_PER_BATCH = 200_000  # as Python objects
_RECORDS = pa.schema({"bucket": pa.int64(), "record": pa.large_binary()})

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
    # The keys that have any history, over all of the set's joins.
    keys: int
    store: str
    # The set's newest build, if it is newer than the live one.
    newer: str | None = None


@surviving_gc
def publish(backend: Backend, reference: str, at: datetime | str | None, *, force: bool = False) -> Publication:
    """Publish a build or, for a set's bare name, the one that is live. `force` replaces any publication."""
    given, name = _past_time(at), set_named(backend, reference)
    with (
        closing(Publications(backend, name)) as publications,
        start_job(backend) as job,
        FileLock(backend.settings.home / "online" / f"{name}.lock"),
    ):
        moment, head = given or datetime.now(UTC), publications.store.head()
        kept = publications.live_build(head) if reference == name else None
        entry = _still_stored(backend, kept) if kept else backend.find_build(reference)
        if not force:
            _check_replaceable(publications, head, moment)
        job.load([entry.set])
        build = backend.open(entry)
        inputs = Inputs(bundle_of(build))
        with about(f"publishing {build.manifest.set}"):
            check_servable(inputs)
            as_of = RowTime(inputs).as_in_training(moment)
            tables = [_Table(job, build.plan, slots, as_of) for slots in _slots_by_table(inputs.history)]
        keys, defaults = sum(table.size for table in tables), [table.defaults() for table in tables]
        header = Header(id=new_id(), build=entry.id, at=moment, buckets=keys + 1, tables=defaults)
        done = Publication(name, entry.version, entry.id, as_of, keys, str(publications.store), _newer(backend, entry))
        event = _event(job, publications, entry, header, done)
        _go_live(job, publications, header, _batches(job, header, tables), event, kept=kept, force=force)
    if done.newer:
        log.info("Build %s is newer. To make it live, run `featurestore publish %s`.", done.newer, done.newer)
    return done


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


def _check_replaceable(publications: Publications, head: Head, moment: datetime) -> None:
    """Refuse to replace a later publication, or one that another store made."""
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


def _event(job: Job, publications: Publications, entry: BuildEntry, header: Header, done: Publication) -> Event:
    return Event(
        author=author(),
        action="published",
        kind="build",
        name=entry.id,
        version=entry.version,
        hash=entry.set.hash,
        git_commit=git_commit(),
        details={
            "set": done.set,
            "as_of": shown(done.at),
            "keys": done.keys,
            "store": done.store,
            "place": publications.place,
            "publication": header.id,
            "snapshots": {source.short: snapshot.id for source, snapshot in job.snapshots.items()},
        },
    )


def _go_live(
    job: Job,
    publications: Publications,
    header: Header,
    batches: Generator[Batch, None, None],
    event: Event,
    *,
    kept: str | None,
    force: bool,
) -> None:
    """Take the three steps that `publications.py` describes. `kept` is the live build, if no other was named."""
    store = publications.store
    raced = StoreError(f"the publication of '{publications.name}' in {store} changed meanwhile. Publish again.")
    try:
        with closing(batches):
            store.write(header.id, batches)
        with job.committing():
            # gc and other machines' publishers take this lock too, so what holds now holds at the commit.
            head = store.head()
            _still_stored(job.backend, header.build)
            if not force:
                _check_replaceable(publications, head, header.at)
            if kept and kept != publications.live_build(head):
                raise raced
            prepared = Head(publications.live_id(head), header.id)
            # The last publisher takes its third step without the lock, which changes nothing but the head's form.
            if not (store.move_head(head, prepared) or store.move_head(Head(prepared.live), prepared)):
                raise raced
            job.backend.registry.events.append([event])
    except BaseException:
        # Once the head names it, a commit that seemed to fail may have succeeded.
        with suppress(StoreError):
            if header.id not in store.head():
                store.discard(header.id)
        raise
    with suppress(StoreError):  # it is live already
        store.move_head(prepared, Head(header.id))


def _batches(job: Job, header: Header, tables: Sequence["_Table"]) -> Generator[Batch, None, None]:
    """The header, and then every bucket in order."""
    yield [(HEADER, header.pack())]
    path = job.staging.new_path()
    with pq.ParquetWriter(path, _RECORDS, use_dictionary=False, write_statistics=False) as writer:
        for number, table in enumerate(tables):
            for keys, records in table.records(number):
                writer.write_table(pa.table([buckets_of(keys, header.buckets), records], _RECORDS))
    size = min((table.batch_size for table in tables), default=1)
    with closing(_packed(job, header, path, size)) as buckets:
        while batch := list(islice(buckets, size)):
            yield batch
            job.progress("Publishing", batch[-1][0] + 1, header.buckets)


def _packed(job: Job, header: Header, records: Path, batch_size: int) -> Generator[tuple[int, bytes], None, None]:
    """Sort a file of records into their buckets, empty ones included."""
    pack, number, held = Buckets(header.id).pack, 0, list[bytes]()
    with job.resources.new_cursor() as cursor:
        cursor.register(
            "records", pa.RecordBatchReader.from_batches(_RECORDS, pq.ParquetFile(records).iter_batches(batch_size))
        )
        for batch in cursor.sql("SELECT * FROM records ORDER BY bucket").to_arrow_reader(batch_size):
            for bucket, record in zip(batch["bucket"].to_numpy().tolist(), batch["record"].to_pylist(), strict=True):
                while number < bucket:
                    yield number, pack(number, held)
                    number, held = number + 1, []
                held.append(record)
    for last in range(number, header.buckets):
        yield last, pack(last, held if last == number else [])


def _slots_by_table(nodes: Mapping[str, History]) -> list[dict[str, History]]:
    """For each table, what its slots hold, as history of rows that have the source's own keys and one time."""
    tables: dict[object, dict[str, History]] = defaultdict(dict)
    for id, node in nodes.items():
        node = replace(node, args=(*node.keys, _AT) if node.time else node.keys)
        slots = tables[node.source, tuple(key.id for key in node.keys)]
        if node.agg != "time_since_last":
            slots[id] = node
        if needs_event_time(node):
            slots[time_slot(id)] = _time_behind(node)
    return list(tables.values())


def _time_behind(node: History) -> History:
    """The time of the row that a lookup finds, or of the last event that has a value."""
    assert node.time
    time: Expr = call("cast", node.time, to="timestamp")
    if node.agg == "lookup":
        return replace(node, type=time.type, value=time)
    counted = call("case", call("is_null", node.value), const(None, time.type), time)
    return replace(node, type=time.type, value=counted, agg="last")


class _Table:
    """The `slots` of every key in one source at one moment, computed as a build would. Large results wait on disk."""

    def __init__(self, job: Job, plan: Plan, slots: Mapping[str, History], at: datetime) -> None:
        self._slots = slots
        node = next(iter(slots.values()))
        outputs = tuple(Output(id, id, expr) for id, expr in slots.items())
        plan = replace(plan, steps=(replace(plan.steps[0], outputs=outputs),))
        events, _ = history(job, plan)(node.source)
        local = apply(job, plan, _every_key(job, events, node.keys, at))
        self._keys, self._rows = node.keys, local.rows(output.column for output in outputs).frame
        self._has_record = ~np.logical_and.reduce([local.found_nothing[id] for id in slots])
        self.size = int(self._has_record.sum())
        self.batch_size = max(_VALUES_PER_BATCH // len(slots), 1)

    def defaults(self) -> dict[str, Any]:
        """Each slot's value for a key that the source has never seen."""
        _, first = next(self._rows.scan(list(self._slots)))
        return dict(zip(self._slots, next(self._python(first[:1])), strict=True))

    def records(self, number: int) -> Iterator[tuple[list[bytes], list[bytes]]]:
        """Batches of keys and of their records, as the table `number`. A key that found nothing has no record."""
        for start, scanned in self._rows.scan([*dict.fromkeys(key.id for key in self._keys), *self._slots]):
            chosen = scanned.filter(self._has_record[start : start + len(scanned)])
            for at in range(0, len(chosen), self.batch_size):
                batch = chosen.slice(at, self.batch_size)
                parts = zip(*(python_values(batch[key.id], key.type) for key in self._keys), strict=True)
                keys = [record_key(number, key) for key in parts]
                yield keys, [key + to_json(slots) for key, slots in zip(keys, self._python(batch), strict=True)]

    def _python(self, values: pa.Table) -> Iterator[tuple[Any, ...]]:
        columns = [
            values[name].cast(pa.int64()).to_pylist() if node.type == "timestamp" else values[name].to_pylist()
            for name, node in self._slots.items()
        ]
        return zip(*columns, strict=True)


def _every_key(job: Job, events: Frame, keys: tuple[Column, ...], at: datetime) -> Frame:
    """A row whose key is NULL, which matches nothing, then a row for each key."""
    types = {key.id: key.type for key in keys}
    schema = pa.schema({f"k{number}": ARROW_TYPES[type] for number, type in enumerate(types.values())})
    batches = (
        batch
        for _, table in events.scan(list(types))
        for batch in table.rename_columns(schema.names).cast(schema).drop_null().to_batches()
    )
    path, moment = job.staging.new_path(), pa.scalar(at, ARROW_TYPES[_AT.type])
    with (
        job.resources.new_cursor() as cursor,
        pq.ParquetWriter(path, schema.append(pa.field("at", moment.type))) as writer,
    ):

        def write(table: pa.Table) -> None:
            writer.write_table(table.cast(schema).append_column("at", [pa.repeat(moment, len(table))]))

        write(pa.Table.from_pylist([{}], schema))
        cursor.register("events", pa.RecordBatchReader.from_batches(schema, batches))
        for batch in cursor.sql("SELECT DISTINCT * FROM events").to_arrow_reader(BATCH_ROWS):
            write(pa.table(batch))
    stored = {id: (name, type) for name, (id, type) in zip(schema.names, types.items(), strict=True)}
    return Frame.of_files([path], stored | {_AT.id: ("at", _AT.type)})
