"""Writing a set's history, as of one moment, to the online store."""

import uuid
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

from filelock import FileLock

from featurestore.build.apply import history as history_of
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.online.layout import HEADER, ID, Header, as_in_training, shown
from featurestore.deployment.online.records import Table, tables_of
from featurestore.deployment.online.stores import Records, open_store
from featurestore.deployment.online.view import AT
from featurestore.deployment.pipeline import Inputs
from featurestore.errors import DataError, about
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.build import Build
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event


@dataclass(frozen=True)
class Publication:
    set: str
    version: int
    build: str
    at: datetime
    # The keys that have any history, over all of the set's joins.
    keys: int
    store: str


@surviving_gc
def publish(backend: Backend, entry: BuildEntry, at: datetime | str | None) -> Publication:
    try:
        moment = AT.read(at)
    except DataError:
        raise DataError(f"cannot publish as of '{at}'. Write a time as 2024-07-15 or 2024-07-15T09:30:00Z.") from None
    build = backend.open(entry)
    if at is not None and not (moment and moment <= datetime.now(UTC)):
        raise DataError(f"cannot publish as of '{at}': no request could be answered before then. Give a past time.")
    history = Inputs(bundle_of(build)).history
    # One publisher at a time, so that a slow one does not overwrite what a later one wrote.
    lock = FileLock(backend.settings.home / "online" / f"{entry.set.name}.lock")
    with closing(open_store(backend.settings, entry.set.name)) as store, lock, start_job(backend) as job:
        job.load([entry.set])
        events_of = history_of(job, build.plan)
        times = [node.args[-1].type for node in history.values() if node.time]
        moment = as_in_training(moment or datetime.now(UTC), times)
        with about(f"publishing {build.manifest.set}"):
            tables = [Table(job, events_of, slots, moment) for slots in tables_of(history)]
        header = Header(id=uuid.uuid4().hex, build=build.id, at=moment, tables=[table.defaults() for table in tables])
        keys = sum(table.size for table in tables)
        store.replace(_records(backend, header, tables, keys))
        published = Publication(entry.set.name, entry.version, build.id, moment, keys, str(store))
        _record(job, build, published)
    return published


def _records(backend: Backend, header: Header, tables: list[Table], total: int) -> Iterator[Records]:
    yield [(ID, header.id.encode()), (HEADER, header.model_dump_json().encode())]
    done = 0
    for number, table in enumerate(tables):
        for records in table.records(number):
            yield records
            backend.progress("Publishing", done := done + len(records), total)


def _record(job: Job, build: Build, published: Publication) -> None:
    snapshots = {source.short: snapshot.id for source, snapshot in job.snapshots.items()}
    details = {"set": published.set, "as_of": shown(published.at), "keys": published.keys, "store": published.store}
    event = Event(
        author=author(),
        action="published",
        kind="build",
        name=build.id,
        version=published.version,
        hash=build.manifest.set.hash,
        git_commit=git_commit(),
        details=details | {"snapshots": snapshots},
    )
    with job.committing():
        job.backend.registry.events.append([event])
