"""Flushing a feed: moving its pushed rows into the store, where builds read them."""

from collections.abc import Iterator, Mapping
from itertools import groupby, takewhile
from typing import Any

import pyarrow as pa

from featurestore.build.job import Job
from featurestore.build.pushed import ACTION, KIND, PushedPart, pushed_parts, write_batch
from featurestore.definitions.version import Key
from featurestore.deployment.online.feed_index import Columns
from featurestore.deployment.online.feeds import Feed, FeedEntry
from featurestore.deployment.online.layout import Cursor, StaleError, decoded_column
from featurestore.deployment.online.publications import RacedError
from featurestore.expr.nodes import Type
from featurestore.storage.backend import sign
from featurestore.storage.registry.events import Event

_ROWS_PER_GROUP = 200_000


def stage_pushed(job: Job, name: str, feed: Feed) -> tuple[Cursor, list[PushedPart]]:
    """Make a job read the rows of a feed that the store lacks. Gives how far that is, and those rows' batches."""
    state = feed.state()  # first, since entries are trimmed only after their batch is recorded
    parts = job.pushed[name] = pushed_parts(job.backend.registry, name)
    through = max([state.trimmed, *(part.through for part in parts if part.feed == state.id)])
    first = len(parts)

    def tables(entries: Iterator[tuple[int, FeedEntry]], types: Mapping[str, Type]) -> Iterator[pa.Table]:
        nonlocal through
        rows: Columns = {name: [] for name in types}
        for number, entry in entries:
            through = number
            for column_name, values in entry.columns.items():
                rows[column_name] += values
            if len(rows[column_name]) >= _ROWS_PER_GROUP:
                yield pa.table({each: decoded_column(rows[each], type) for each, type in types.items()})
                rows = {each: [] for each in types}
        yield pa.table({each: decoded_column(rows[each], type) for each, type in types.items()})

    # A busy feed has no end.
    entries = takewhile(lambda each: each[0] <= state.last, feed.since(state.id, through))
    for types, alike in groupby(entries, lambda each: each[1].types):
        file, rows = write_batch(tables(alike, types), types, len(parts), job.staging)
        parts.append(PushedPart(file=file, rows=rows, columns=types, feed=state.id, through=through))
    return Cursor(feed=state.id, through=through), parts[first:]


def move_into_store(job: Job, source: Key, feed: Feed) -> tuple[Cursor, int]:
    """Record in the store the rows of a feed that it lacks. Gives how far it now has them, and how many were new."""
    registry = job.backend.registry
    try:
        cursor, new = stage_pushed(job, source.name, feed)
    except StaleError:
        raise RacedError from None
    if new:
        events = [source_event(job, source, ACTION, {"part": part.model_dump(mode="json")}) for part in new]
        with job.committing():
            if len(pushed_parts(registry, source.name)) + len(new) != len(job.pushed[source.name]):
                raise RacedError  # another publisher has just moved some of them
            registry.events.append(events)
    return cursor, sum(part.rows for part in new)


def source_event(job: Job, source: Key, action: str, details: dict[str, Any]) -> Event:
    """An audit event about the rows that were pushed to a source."""
    number = job.graph[source].number
    return Event(
        **sign(), action=action, kind=KIND, name=source.name, version=number, hash=source.hash, details=details
    )
