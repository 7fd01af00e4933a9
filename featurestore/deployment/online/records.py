"""Every key's history at one moment, computed by the same join that builds use."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from featurestore.build.job import Job
from featurestore.deployment.online.layout import ages, record_key, time_slot
from featurestore.deployment.online.stores import Records
from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.engine.history.read import read_history
from featurestore.engine.local import EventsOf
from featurestore.expr import call, const
from featurestore.expr.arrow import ARROW_TYPES, python_values
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, column

_AT = column("#at", "timestamp")
_VALUES_PER_BATCH = 200_000  # as Python objects


def tables_of(history: Mapping[str, History]) -> list[dict[str, History]]:
    """For each table, what its slots hold, as history of rows that have the source's own keys and one time."""
    tables: dict[object, dict[str, History]] = defaultdict(dict)
    for id, node in history.items():
        node = replace(node, args=(*node.keys, _AT) if node.time else node.keys)
        slots = tables[node.source, tuple(key.id for key in node.keys)]
        if node.agg != "time_since_last":
            slots[id] = node
        if ages(node):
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


class Table:
    """The `slots` of every key in one source. Large results wait on disk."""

    def __init__(self, job: Job, events_of: EventsOf, slots: Mapping[str, History], at: datetime) -> None:
        self._slots = slots
        node = next(iter(slots.values()))
        events, cache = events_of(node.source)
        self._keys = node.keys
        self._rows = _every_key(job, events, node.keys, at)
        found = read_history(slots, self._rows, events, cache, job.resources)
        self._values = found.columns
        self._has_record = ~np.logical_and.reduce(list(found.empty.values()))
        self.size = int(self._has_record.sum())

    def defaults(self) -> dict[str, Any]:
        """Each slot's value for a key that the source has never seen."""
        return dict(zip(self._slots, next(self._python(self._values[:1])), strict=True))

    def records(self, number: int) -> Iterator[Records]:
        """Keys that found nothing have no record."""
        step = max(_VALUES_PER_BATCH // len(self._slots), 1)
        for start, batch in self._rows.scan(list({key.id: None for key in self._keys})):
            values = self._values.slice(start, len(batch))
            for at in range(0, len(batch), step):
                chosen = self._has_record[start + at : start + min(at + step, len(batch))]
                keys = batch.slice(at, step).filter(chosen)
                parts = zip(*(python_values(keys[key.id], key.type) for key in self._keys), strict=True)
                rows = self._python(values.slice(at, step).filter(chosen))
                yield [(record_key(number, key), to_json(row)) for key, row in zip(parts, rows, strict=True)]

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
        # Records that come nearly in order are far quicker to index.
        for batch in cursor.sql("SELECT DISTINCT * FROM events ORDER BY ALL").to_arrow_reader(BATCH_ROWS):
            write(pa.table(batch))
    stored = {id: (name, type) for name, (id, type) in zip(schema.names, types.items(), strict=True)}
    return Frame.of_files([path], stored | {_AT.id: ("at", _AT.type)})
