"""The source rows behind a value of history, found by a plain scan rather than by the join that computed it."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.build.replay import Replay
from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.history.keys import key_table, microseconds
from featurestore.engine.rows import Rows
from featurestore.engine.streams import in_batches
from featurestore.expr.arrow import Mask, python_values, type_from_arrow
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, identity
from featurestore.expr.values import EPOCH, as_json
from featurestore.storage.manifest import Snapshot

# Of a longer history, only so many rows are listed. All are counted.
MOST_ROWS = 1_000


def plain_value(values: pa.ChunkedArray) -> Any:
    """The JSON form of a column's first value."""
    return as_json(python_values(values[:1], type_from_arrow(values.type))[0])


def place_of(snapshot: Snapshot, position: int) -> dict[str, Any]:
    """The user's file that held a row, and its place among that file's rows, from 0."""
    for part in snapshot.files:
        if position < part.rows:
            break
        position -= part.rows
    return {"file": part.origin, "file_sha256": part.origin_sha256, "file_row": position}


class Witnesses:
    """For one row of a build. Its columns of history share the scans for its keys."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._matching: dict[Hashable, Mask] = {}
        self._read: dict[Hashable, pa.Table] = {}

    def rows_behind(self, node: History, arguments: Sequence[pa.ChunkedArray]) -> dict[str, Any]:
        """`arguments` hold the row's key and time."""
        replay = self._replay
        read = replay.manifest.sources[node.source]
        time = int(microseconds(arguments[-1])[0]) if node.time else 0
        used, count, unknown = _used(self._of_key(node, arguments), node, time)
        shown = [name for name in ("time", "available", "value") if name in used.column_names]
        return {
            "source": str(read.source),
            "key": {
                replay.plan.raw[key.id].name: plain_value(own) for key, own in zip(node.keys, arguments, strict=False)
            },
            "agg": node.agg,
            "as_of": plain_value(arguments[-1]) if node.time else None,
            "since": _moment(time - node.window) if node.time and node.window is not None else None,
            "row_count": min(count, 1) if node.agg == "lookup" else count,
            "not_yet_known": unknown,
            "rows": [
                place_of(read.snapshot, position) | {name: plain_value(used[name][at:]) for name in shown}
                for at, position in enumerate(used["position"].to_pylist())
            ],
        }

    def _of_key(self, node: History, arguments: Sequence[pa.ChunkedArray]) -> pa.Table:
        """The source's rows that have the row's key."""
        join = node.source, *map(identity, (*node.keys, *node.args))
        events = Rows(self._replay.events_of(node.source)[0], {}, self._replay.job.resources)
        if join not in self._matching:
            self._matching[join] = _matching(events, node, arguments)
        parts = {"time": node.time, "available": node.available, "value": node.value, "where": node.where}
        if (subject := (join, *map(identity, parts.values()))) not in self._read:
            table = replace(events, mask=self._matching[join]).collect({name: e for name, e in parts.items() if e})
            self._read[subject] = table.append_column("position", [np.flatnonzero(self._matching[join])])
        return self._read[subject]


def _matching(events: Rows, node: History, arguments: Sequence[pa.ChunkedArray]) -> Mask:
    """A NULL key matches nothing."""
    own = [arg for arg in node.args[: len(node.keys)] if isinstance(arg, Column)]
    wanted = key_table(pa.table({arg.id: values for arg, values in zip(own, arguments, strict=False)}), own, node.keys)

    def matches(batch: pa.Table) -> Mask:
        pairs = zip(key_table(batch, node.keys, node.keys).columns, wanted.columns, strict=True)
        tests = [pc.equal(theirs, ours[0]).fill_null(False).to_numpy() for theirs, ours in pairs]
        return np.asarray(np.logical_and.reduce(tests))

    return np.concatenate([*map(matches, events.batches(events.program({key.id: key for key in node.keys})))])


def _used(of_key: pa.Table, node: History, time: int) -> tuple[pa.Table, int, int]:
    """The rows that were used, their number, and the number of the key's rows that were still unknown."""
    order = [(name, "ascending") for name in ("time", "available", "position") if name in of_key.column_names]
    kept, count, unknown = of_key.slice(0, 0), 0, 0
    for batch in in_batches([of_key], BATCH_ROWS):
        batch = batch.filter(batch["where"].cast(pa.bool_())) if node.where else batch
        known, recent = _timely(batch, node, time)
        used = batch.filter(known & recent)
        used = used if node.agg == "lookup" else used.filter(used["value"].is_valid())
        count, unknown = count + used.num_rows, unknown + int(np.count_nonzero(~known))
        kept = _cut(pa.concat_tables([kept, used]).sort_by(order), node.agg)
    return kept, count, unknown


def _timely(batch: pa.Table, node: History, time: int) -> tuple[Mask, Mask]:
    """Which rows were known at `time`, and which are not too old."""
    every = np.ones(batch.num_rows, bool)
    if not node.time:
        return every, every
    times = microseconds(batch["time"])
    known = batch["time"].is_valid().to_numpy() & (times <= time if node.agg == "lookup" else times < time)
    if node.available:
        known &= batch["available"].is_valid().to_numpy() & (microseconds(batch["available"]) <= time)
    return known, every if node.window is None else times >= time - node.window


def _cut(rows: pa.Table, agg: str) -> pa.Table:
    if agg == "first":
        return rows.slice(0, MOST_ROWS)
    return rows.slice(max(rows.num_rows - (1 if agg == "lookup" else MOST_ROWS), 0))


def _moment(time: int) -> str | None:
    """None for a time before the calendar begins."""
    try:
        return (EPOCH + timedelta(microseconds=time)).isoformat()
    except OverflowError:
        return None
