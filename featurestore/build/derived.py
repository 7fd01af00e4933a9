"""Snapshots that are worked out from other snapshots: a grid's rows, and a source as it was known at some time."""

import json
from collections.abc import Callable, Iterator
from datetime import date, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore import limits
from featurestore.definitions.binder import Binder
from featurestore.definitions.graph import GRID_TIME, Graph
from featurestore.definitions.joins import read_history, time_column
from featurestore.definitions.version import Key, Version
from featurestore.durations import microseconds
from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.engine.history.keys import DAY
from featurestore.engine.history.read import EventsOf
from featurestore.engine.history.timing import instants, known_from
from featurestore.engine.local import LocalEngine
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.engine.streams import in_step
from featurestore.errors import DataError, DefinitionError
from featurestore.expr import call
from featurestore.expr.arrow import ARROW_TYPES, Ints, Mask
from featurestore.expr.nodes import Column, Expr, column
from featurestore.expr.values import as_type, local_times
from featurestore.hashing import content_hash
from featurestore.names import fold
from featurestore.sources.snapshots import Memo, take_snapshot
from featurestore.storage.files import Staging
from featurestore.storage.manifest import Snapshot, SnapshotFile

_TIMESTAMP = ARROW_TYPES["timestamp"]


def frame_of(source: Key, snapshot: Snapshot, staging: Staging) -> Frame:
    """A snapshot's rows, with each column under its id in a plan."""
    stored = {f"{source.short}.{name}": (name, type) for name, type in snapshot.columns.items()}
    return Frame.of_files([staging.path(part.file) for part in snapshot.files], stored)


def as_known_at(moment: datetime, source: Key, binder: Binder, snapshot: Snapshot, staging: Staging) -> Snapshot:
    """The rows of a timed source that were known at `moment`. A file that loses none is shared."""
    settings, last = binder.graph.source(source), int(pa.scalar(moment, _TIMESTAMP).value)
    known_by = time_column(binder, source, "available") or time_column(binder, source)
    assert known_by
    schema = pa.schema({name: ARROW_TYPES[type] for name, type in snapshot.columns.items()})

    def is_known(batch: pa.Table) -> Mask:
        return np.less_equal(known_from(batch[known_by.id], settings.timezone, at_end=settings.known == "end"), last)

    masks = []

    def cut(part: SnapshotFile) -> SnapshotFile:
        frame = frame_of(source, snapshot.model_copy(update={"files": (part,)}), staging)
        masks.append(np.concatenate([is_known(batch) for _, batch in frame.scan([known_by.id])]))
        if (rows := int(masks[-1].sum())) == part.rows:
            return part
        with pq.ParquetWriter(path := staging.new_path(), schema, write_page_checksum=True) as writer:
            for _, batch in frame.scan(list(frame.stored)) if rows else ():
                writer.write_table(batch.filter(is_known(batch)).rename_columns(schema.names).cast(schema))
        return part.model_copy(update={"file": staging.add("snapshots", path), "rows": rows})

    files = list(map(cut, snapshot.files))
    if any(part.listing for part in files):  # a listing counts each of its files' rows, so one new one replaces them
        origins = snapshot.origins(staging.path)
        own = np.split(np.concatenate(masks), np.cumsum([origin.rows for origin in origins]))
        counted = [origin._replace(rows=int(mask.sum())) for origin, mask in zip(origins, own, strict=False)]
        listing = staging.add_json("snapshots", json.dumps(counted))
        shared = {"listing": listing, "origin": f"{origins[0].name} to {origins[-1].name}"}
        files = [part.model_copy(update=shared | {"continues": place > 0}) for place, part in enumerate(files)]
    return snapshot.model_copy(update={"id": content_hash([snapshot.id, moment.isoformat()]), "files": tuple(files)})


class Grid:
    """The rows of a source with `keys_of`: each key at each step, while the key has events.

    Every key is first paired with each step after it became known. Under `active` or revisions, the history kernel
    then says which pairs have an event behind them, so a grid obeys the same rules as the features on it.
    """

    def __init__(
        self,
        key: Key,
        graph: Graph,
        snapshot_of: Callable[[Key], Snapshot],
        events_of: EventsOf,
        staging: Staging,
        resources: Resources,
    ) -> None:
        self._key, self._settings, (self._events,) = key, graph.source(key), graph.inputs(key)
        self._events_of, self._staging, self._resources = events_of, staging, resources
        self._pairs: Snapshot | None = None
        self._binder = Binder(
            Graph([graph[key], graph[self._events]]),
            lambda each: self._pairs if each == key and self._pairs else snapshot_of(each),
            key,
        )

    def snapshot(self, memo: Memo) -> Snapshot:
        """The grid. Its rows are in order of time, so it usually shares the files of the last one in `memo`."""
        keys, first_known = self._keys()
        steps = self._steps(len(keys))
        schema = keys.schema.append(pa.field(GRID_TIME, steps.type))
        pairs = partial(self._known_pairs, keys, first_known, steps)
        if self._settings.active or self._binder.graph.source(self._events).id:
            self._pairs = self._stored(pairs(), schema, {})
            pieces = in_step(pairs(), self._has_events(frame_of(self._key, self._pairs, self._staging)))
            rows = self._stored((each.filter(flags[0]) for each, flags in pieces), schema, memo)
            self._staging.discard({part.file for part in self._pairs.files} - {part.file for part in rows.files})
        else:
            rows = self._stored(pairs(), schema, memo)
        origin = {"origin": f"grid of {self._events.name}"}
        return rows.model_copy(update={"files": tuple(part.model_copy(update=origin) for part in rows.files)})

    def _source_column(self, setting: str) -> Column:
        found = time_column(self._binder, self._events, setting) or time_column(self._binder, self._events)
        if not found or not self._settings.key:
            raise DefinitionError(
                f"a grid needs a source with a `key` and a `time`. Set both on '{self._events.name}'."
            )
        return found

    def _keys(self) -> tuple[pa.Table, Ints]:
        """The distinct keys in order, and when each was first known. One with a NULL part matches nothing."""
        known_by, at_end = self._source_column("available"), self._binder.graph.source(self._events).known == "end"
        if GRID_TIME in map(fold, self._settings.key):
            raise DefinitionError(f"a grid calls its time '{GRID_TIME}', so no column of its key can have that name.")
        columns = {name: self._binder.source_column(self._events, name) for name in self._settings.key}
        rows = Rows(self._events_of(self._events.short)[0], {}, self._resources)
        names, columns = list(columns), columns | {GRID_TIME: known_by}
        schema = pa.schema({name: ARROW_TYPES[each.type] for name, each in columns.items()})

        def earliest(events: pa.Table) -> pa.Table:
            found = events.drop_null().group_by(names).aggregate([(GRID_TIME, "min")])
            return found.rename_columns([*names, GRID_TIME])

        found = [earliest(batch.cast(schema)) for batch in rows.batches(rows.program(columns))]
        keys = earliest(pa.concat_tables(found)).sort_by([(name, "ascending") for name in names])
        return keys.select(names), known_from(keys[GRID_TIME], self._settings.timezone, at_end=at_end)

    def _steps(self, keys: int) -> pa.Array:
        """The times of the steps. They are dates if `start` is one, and the steps are whole days."""
        settings, zone, time = self._settings, self._settings.timezone, self._source_column("time")
        assert settings.start and settings.every
        every = microseconds(settings.every)
        if settings.end:
            end = _instant(settings.end, zone)
        else:
            batches = self._events_of(self._events.short)[0].scan([time.id])
            end = max(int(instants(batch[0], zone).max(initial=-(2**62))) for _, batch in batches)
        start = _instant(settings.start, zone)
        count = max((end - start + DAY) // every + 1, 0)  # a day may be short, so this can be a step too many
        if count * max(keys, 1) > limits.GRID_ROWS:
            raise DataError(
                f"its {keys:,} keys at {count:,} steps are past the limit of {limits.GRID_ROWS:,} rows. "
                "Lengthen `every`, or bring `start` and `end` closer."
            )
        if not every % DAY and (day := _date_only(settings.start)):
            steps = pa.array(np.datetime64(day) + np.arange(count) * (every // DAY))
        else:
            steps = pa.array(start + np.arange(count) * every, _TIMESTAMP)
        return steps.filter(instants(pa.chunked_array([steps]), zone) <= end)

    def _known_pairs(self, keys: pa.Table, first_known: Ints, steps: pa.Array) -> Iterator[pa.Table]:
        times = instants(pa.chunked_array([steps]), self._settings.timezone)
        for start in range(0, total := len(keys) * len(steps), BATCH_ROWS):
            step, key = np.divmod(np.arange(start, min(start + BATCH_ROWS, total)), len(keys))
            is_known = first_known[key] < times[step]
            yield keys.take(key[is_known]).append_column(GRID_TIME, steps.take(step[is_known]))

    def _has_events(self, pairs: Frame) -> Iterator[pa.Table]:
        """For each pair, whether an earlier event stands at its time and, with `active`, is recent."""
        window = {"window": self._settings.active} if self._settings.active else {}
        node = self._aggregate(self._source_column("time"), agg="count", **window)
        count = column("count", node.type)
        rows = LocalEngine(pairs, {count.id: node}, self._events_of, self._resources).rows([count])
        return rows.batches(rows.program({"": call("gt", count, 0)}))

    def _aggregate(self, value: Column, **settings: str) -> Expr:
        """History of the events for the pairs, planned as a user's `aggregate` would be."""
        link = self._binder.link_to(value.id)
        body = {
            "settings": {"transform": "aggregate", "input": "value", **settings},
            "inputs": {"value": link.to_json()},
        }
        feature = self._binder.graph.add(Version(Key("feature", self._key.name, content_hash(body)), body)).key
        node = read_history(self._binder, feature, *self._binder.columns("value", link))
        if error := self._binder.unjoinable.get(feature):
            raise error
        assert isinstance(node, Expr)
        return node

    def _stored(self, tables: Iterator[pa.Table], schema: pa.Schema, memo: Memo) -> Snapshot:
        batches = pa.RecordBatchReader.from_batches(schema, (batch for table in tables for batch in table.to_batches()))
        options = self._settings.read_options()
        return take_snapshot(batches, options, self._staging, memo, self._resources, name=self._key.name)


def _instant(text: str, zone: str) -> int:
    with local_times(zone):
        return int(pa.scalar(as_type(text, "timestamp"), _TIMESTAMP).value)


def _date_only(text: str) -> date | None:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return None
