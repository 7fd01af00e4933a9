"""Working out a publication's tables from the sources: which there are, and the records of each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import groupby
from operator import iadd, itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.build.apply import history
from featurestore.build.job import Job
from featurestore.build.pushed import ORDER, conformed, rows_in, sharing_an_id, without_pushed
from featurestore.deployment.online.joins import bounds_of
from featurestore.deployment.online.layout import (
    CLOCKS,
    ID,
    EventTable,
    Extent,
    Refresh,
    ValueTable,
    encoded,
    event_ids,
    event_inputs,
    needs_event_time,
    record_key,
    slot_of,
    time_slot,
)
from featurestore.deployment.online.retrieval import AT, RowTime
from featurestore.deployment.pipeline import PipelineInputs
from featurestore.engine.blanks import are_blank
from featurestore.engine.frame import BATCH_ROWS, Frame
from featurestore.engine.history.keys import DAY
from featurestore.engine.history.read import derived_in
from featurestore.engine.history.revisions import replaced_at
from featurestore.engine.history.timing import availability, instants
from featurestore.engine.local import LocalEngine
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.expr import call, const
from featurestore.expr.arrow import ARROW_TYPES, HIGHEST, LOWEST, Ints, flags, whole
from featurestore.expr.history import History
from featurestore.expr.nodes import Expr, column, identity
from featurestore.expr.plan import Plan

# Each key, as `record_key` writes it, with the content of its record.
Records = Iterator[tuple[bytes, Sequence[Any]]]
# A live source also answers for rows this long before the publication, such as those that were on their way.
LOOK_BACK = 3_600 * 10**6
# The as-of moments of a periodic source that one publication holds, if its delay is many times its refresh.
_MOST_PERIODS = 24
_VALUES_PER_BATCH = 200_000  # as Python objects
_AT = column(AT.id, AT.type)


@dataclass(frozen=True)
class OnlineJoin:
    """The history, by slot, that one build's `plan` reads of one source by the same keys, and when it is served."""

    plan: Plan
    nodes: dict[str, History]
    refresh: Refresh
    periods: list[int]

    @property
    def node(self) -> History:
        return next(iter(self.nodes.values()))

    @property
    def source(self) -> str:
        return self.node.source.partition("@")[0]

    @property
    def needs_events(self) -> bool:
        """Whether no finished value would do: windows slide, or a row must not see its own event."""
        return self.refresh == "live" or bool(self.node.row_id)


def plan_joins(job: Job, plan: Plan, inputs: PipelineInputs, at: int) -> list[OnlineJoin]:
    """The joins that serve a build from the moment `at` on. It refuses history that they would not give exactly."""
    row_time, nodes = RowTime(inputs), dict(inputs.history)
    for id, node in inputs.history.items():
        if reason := _obstacle(job, node):
            raise UnsuitableError(f"'{inputs.name_of(id)}' cannot be served online, since {reason}")
        if _refresh(job, node) == "live":  # a reader works out these joins for each pushed row
            nodes |= {id: hop for id, hop in node.derived.items() if isinstance(hop, History)}
    groups: dict[object, dict[str, History]] = {}
    for id, node in nodes.items():
        shape = node.source, node.clock, bool(node.row_id), *(key.id for key in node.keys)
        groups.setdefault(shape, {})[slot_of(id, node)] = node
    joins = []
    for slots in groups.values():
        refresh, now = _refresh(job, node := next(iter(slots.values()))), row_time.as_in_training(at)
        first = {"untimed": LOWEST, "never": now, "live": now - LOOK_BACK}
        periods = _periods(node, row_time, at) if refresh == "periodic" else [first[refresh], HIGHEST]
        joins.append(OnlineJoin(plan, slots, refresh, periods))
    return joins


def _refresh(job: Job, node: History) -> Refresh:
    if not node.time:
        return "untimed"
    if node.clock.refresh:
        return "periodic"
    return "live" if job.graph.source(job.source(node.source)).refresh == "live" else "never"


def _obstacle(job: Job, node: History) -> str | None:
    source = job.source(node.source)
    if node.clock.refresh and job.graph.source(source).delay is None:
        return (
            f"source '{source.name}' has a `refresh` and no `delay`, so training saw each refresh before any "
            "publication could. Set `delay` to the time that loading and publishing take, such as `2h`."
        )
    inner = next((hop for hop in [*node.hops()][1:] if hop.time), None)
    if (inner and _refresh(job, node) == "live") or (node.row_id and node.outcomes_read):
        assert inner
        return (
            f"each row of '{source.name}' would need history of '{inner.source.partition('@')[0]}' at its own time. "
            f"Make that value a column of '{source.name}', or use `transform`."
        )
    return None


def _periods(node: History, row_time: RowTime, at: int) -> list[int]:
    """The row times at which each as-of moment that a publication holds comes into use, and then the next one does.

    It holds the last two that are no later than `at`, and any earlier one that a row at `at` still reads.
    """
    bounds = bounds_of(node)
    times = range(at - 8 * DAY, at + node.clock.delay + 8 * DAY)

    def moment(time: int) -> int:
        return bounds(row_time.as_in_training(time))[2]

    def first_to_read(as_of: int) -> int:
        return times[bisect_left(times, as_of, key=moment)]

    stop, starts = first_to_read(at + 1), [first_to_read(moment(at))]
    while starts[-1] < stop and len(starts) <= _MOST_PERIODS:
        starts.append(first_to_read(moment(starts[-1]) + 1))
    return starts if len(starts) > 2 else [first_to_read(moment(starts[0] - 1)), *starts]


class ValueRecords:
    """A table of finished values: each key's, at each of a join's periods, computed as a build would."""

    def __init__(self, job: Job, join: OnlineJoin, number: int) -> None:
        self._job, self._join, self.number = job, join, number
        self._slots: dict[str, History] = {}
        for slot, node in join.nodes.items():
            node = replace(node, args=(*node.keys, _AT) if node.time else node.keys)
            if not node.agg.startswith("time_since"):
                self._slots[slot] = node
            if needs_event_time(node):
                self._slots[time_slot(slot)] = _time_behind(node)
        self._batch_size = max(_VALUES_PER_BATCH // len(self._slots), 1)
        self._defaults: dict[str, Any] = {}
        # How many keys have a record in the last period. It is known once `records` has been read, as `table` is.
        self.keys = 0

    @property
    def table(self) -> ValueTable:
        join = self._join
        return ValueTable(
            source=join.source, refresh=join.refresh, periods=join.periods, number=self.number, slots=self._defaults
        )

    def records(self) -> Records:
        """A key that found nothing has no record."""
        keys, slots, job = self._join.node.keys, self._slots, self._job
        every_key = self._every_key()
        for number, at in enumerate(self._join.periods[:-1], self.number):
            times = pa.table({_AT.id: pa.repeat(pa.scalar(at, ARROW_TYPES[_AT.type]), len(every_key))})
            local = LocalEngine(every_key.attach(times), slots, history(job, self._join.plan), job.resources)
            rows = local.rows(column(slot, node.type) for slot, node in slots.items()).frame
            has_record = ~np.logical_and.reduce([local.found_nothing[slot] for slot in slots])
            self.keys = int(has_record.sum())
            for start, scanned in rows.scan([*dict.fromkeys(key.id for key in keys), *slots]):
                if not start:
                    self._defaults = dict(zip(slots, next(self._encoded(scanned[:1])), strict=True))
                chosen = scanned.filter(has_record[start : start + len(scanned)])
                for first in range(0, len(chosen), self._batch_size):
                    batch = chosen.slice(first, self._batch_size)
                    found = zip(*(encoded(batch[key.id]) for key in keys), strict=True)
                    yield from zip([record_key(number, key) for key in found], self._encoded(batch), strict=True)

    def _encoded(self, values: pa.Table) -> Iterator[tuple[Any, ...]]:
        def slot(name: str, node: History) -> list[Any]:
            if name in self._join.nodes:
                return encoded(values[name])
            return [None if time == LOWEST else time for time in instants(values[name], node.clock.zone).tolist()]

        return zip(*(slot(name, node) for name, node in self._slots.items()), strict=True)

    def _every_key(self) -> Frame:
        """A row whose key is NULL, which matches nothing, then a row for each key."""
        job, join, keys = self._job, self._join, {key.id: key for key in self._join.node.keys}
        events_of, named = history(job, join.plan), {f"k{number}": key for number, key in enumerate(keys.values())}
        schema = pa.schema({name: ARROW_TYPES[key.type] for name, key in named.items()})
        derived = derived_in(join.nodes.values())
        rows = LocalEngine(events_of(join.node.source)[0], derived, events_of, job.resources).rows(keys.values())
        tables = (table for part in rows.frame.parts for table in rows.batches(rows.program(named), part))
        batches = (batch for table in tables for batch in table.cast(schema).drop_null().to_batches())
        with job.resources.new_cursor() as cursor, pq.ParquetWriter(path := job.staging.new_path(), schema) as writer:
            writer.write_table(pa.Table.from_pylist([{}], schema))
            cursor.register("events", pa.RecordBatchReader.from_batches(schema, batches))
            for batch in cursor.sql("SELECT DISTINCT * FROM events").to_arrow_reader(BATCH_ROWS):
                writer.write_table(pa.table(batch).cast(schema))
        return Frame.of_files([path], {key.id: (name, key.type) for name, key in named.items()})


def _time_behind(node: History) -> History:
    """The time of the row that a lookup finds, or of the first or the last event that has a value."""
    assert node.time
    if node.agg == "lookup":
        return replace(node, type=node.time.type, value=node.time)
    counted = call("case", call("is_null", node.value), const(None, node.time.type), node.time)
    return replace(node, type=node.time.type, value=counted, agg=node.agg.removeprefix("time_since_"))


class EventRecords:
    """A table of events: the states of each key, in order, with what a join reads of them."""

    def __init__(self, job: Job, join: OnlineJoin, number: int) -> None:
        self._job, self.join, self._number = job, join, number
        self._source = job.source(join.node.source)
        self._inputs: dict[object, Expr] = {}
        slots = {}
        for slot, inputs in zip(join.nodes, event_inputs(join.nodes.values()), strict=True):
            self._inputs |= {identity(expr): expr for expr in inputs}
            slots[slot] = [len(CLOCKS) + list(self._inputs).index(identity(expr)) for expr in inputs]
        self.table = EventTable(source=join.source, refresh=join.refresh, periods=join.periods, slots=slots)

    @cached_property
    def files(self) -> tuple[list[str], list[str]]:
        """The paths of the source's own files, and of its batches of pushed rows. Appending lengthens them."""
        own = without_pushed(self._job.snapshot_of(self._source)).files
        return [part.file.path for part in own], [part.file.path for part in self._job.pushed_to(self._source.name)]

    def added_since(self, extents: tuple[Extent, Extent]) -> Frame:
        """The rows of the files that come after those."""
        job, snapshot = self._job, self._job.snapshot_of(self._source)
        own = [part.file for part in without_pushed(snapshot).files[extents[0].count :]]
        pushed = [
            conformed(part, snapshot, job.staging) for part in job.pushed_to(self._source.name)[extents[1].count :]
        ]
        return rows_in([*own, *pushed], snapshot.columns, job.staging)

    def records(self, since: tuple[Extent, Extent] | None) -> Records:
        """Every state of the events that files added `since` mention or, with none, every state that a row can see."""
        job, node = self._job, self.join.node
        events_of = history(job, self.join.plan)
        events, positions = self._chosen(events_of(node.source)[0], since)
        if not len(events):
            return
        replaced = replaced_at(node, events, job.resources)
        columns = (*node.keys, *node.id, *self._inputs.values())
        clocks = {each.id: each for each in (node.time, node.available, node.deleted) if each}
        outputs = clocks | {f"c{number}": expr for number, expr in enumerate(columns)}
        local = LocalEngine(events, derived_in(self.join.nodes.values()), events_of, job.resources)
        rows, start = local.rows(outputs.values()), 0
        schema = pa.schema(
            {name: pa.int64() for name in ("time", "available", "position", "replaced")}
            | {name: ARROW_TYPES[expr.type] for name, expr in outputs.items() if name not in clocks}
        )
        with pq.ParquetWriter(path := job.staging.new_path(), schema, write_statistics=False) as writer:
            for batch in rows.batches(rows.program(outputs)):
                here = slice(start, start := start + len(batch))
                writer.write_table(self._states(batch, positions[here], replaced[here], schema, is_first=not since))
        order = ", ".join([*(f"c{number}" for number in range(len(node.keys))), '"time"', "available", '"position"'])
        with job.resources.new_cursor() as cursor:
            cursor.register("states", pa.RecordBatchReader.from_batches(schema, pq.ParquetFile(path).iter_batches()))
            sorted_states = cursor.sql(f"SELECT * FROM states ORDER BY {order}")
            yield from self._by_key(sorted_states.to_arrow_reader(_VALUES_PER_BATCH // len(schema) + 1))

    def _chosen(self, events: Frame, since: tuple[Extent, Extent] | None) -> tuple[Frame, Ints]:
        """The states to write, and a position for each that no later change to the other rows would alter."""
        resources, mask, parts = self._job.resources, np.ones(len(events), bool), events.parts
        if since:
            added, id = self.added_since(since), self.join.node.id
            names = [events.stored[each.id][0] for each in id]
            mask = sharing_an_id(events, id, added, [column(name, added.stored[name][1]) for name in names], resources)
            if not (parts := tuple(part for part in parts if mask[part.start : part.stop].any())):
                return Frame.of_table(pa.table({})), np.zeros(0, np.int64)
        ordered = Rows(replace(events, stored={ORDER: (ORDER, "int")}), {}, resources, mask)
        order = ordered.collect({ORDER: column(ORDER, "int")}, parts)[0].fill_null(0).to_numpy()
        if since:
            columns = {id: column(id, type) for id, (_, type) in events.stored.items()}
            events = Frame.of_table(Rows(events, {}, resources, mask).collect(columns, parts))
        return events, np.maximum(order, np.flatnonzero(mask))

    def _states(
        self, batch: pa.Table, position: Ints, replaced: Ints, schema: pa.Schema, *, is_first: bool
    ) -> pa.Table:
        """The first segment leaves out what no row can see. A later one cannot, since it must end the states before."""
        node = self.join.node
        assert node.time
        time, available = instants(batch[node.time.id], node.clock.zone), availability(node, batch)
        kept = ~flags(whole(batch[node.deleted.id]).cast(pa.bool_())) if node.deleted else np.ones(len(batch), bool)
        is_erased = are_blank(batch.select(list({each.id for each in (node.time, node.available) if each})))
        for name in schema.names[ID + len(node.keys) :][: len(node.id)] if is_erased.any() else ():
            is_erased &= batch[name].is_null().to_numpy()
        kept &= ~is_erased
        if nulls := int(np.count_nonzero((kept & (time == LOWEST)) | ((available == LOWEST) & ~is_erased))):
            raise DataError(
                f"source '{node.source}' has at least {counted(nulls, 'row')} with no `time` or no `available`. "
                "Fill them in, or remove those rows from the source."
            )
        for number in range(len(node.keys)):
            kept &= flags(whole(batch[f"c{number}"].is_valid()))
        if is_first:
            start, _, as_of = np.min([bounds_of(each)(self.join.periods[0]) for each in self.join.nodes.values()], 0)
            kept &= (time >= start) & (replaced > np.maximum(available, as_of))
        values = (batch[name] for name in schema.names[ID:])
        return pa.table([time, available, position, replaced, *values], schema.names).cast(schema).filter(kept)

    def _by_key(self, batches: Iterator[pa.RecordBatch]) -> Records:
        """Turn states that are in order into records. A key's states may run on from one batch into the next."""
        node = self.join.node
        ids, values = ID + len(node.keys), ID + len(node.keys) + len(node.id)

        def runs() -> Iterator[tuple[Any, list[list[Any]]]]:
            for batch in batches:
                read = [encoded(pa.chunked_array([each])) for each in batch.columns]
                columns, stop = [*read[:ID], event_ids(read[ids:values]), *read[values:]], 0
                for key, alike in groupby(zip(*read[ID:ids], strict=True)):
                    here = slice(stop, stop := stop + len(list(alike)))
                    yield key, [each[here] for each in columns]

        for key, own in groupby(runs(), itemgetter(0)):
            record = reduce(lambda first, more: list(map(iadd, first, more)), (columns for _, columns in own))
            yield record_key(self._number, key), record


def distinct_joins(joins: Sequence[OnlineJoin]) -> list[OnlineJoin]:
    """The joins of several builds, each less the slots that an earlier one has."""
    seen: set[str] = set()
    found = []
    for join in joins:
        if nodes := {slot: node for slot, node in join.nodes.items() if slot not in seen}:
            found.append(replace(join, nodes=nodes))
            seen |= nodes.keys()
    return found
