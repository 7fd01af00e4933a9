"""Exact history from events: a publication's segments, and then whatever has been pushed since.

A reader follows each live source's feed, and keeps its rows in memory until a later publication has them. It also keeps
the timelines of the keys that it was last asked about. A timeline catches up with the feed when it is next used.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from featurestore.deployment.online.feeds import Feed, FeedEntry
from featurestore.deployment.online.joins import ROW_TIME, Bounds, Read, RowValues, bounds_of, plan_stages, run_stages
from featurestore.deployment.online.layout import (
    AVAILABLE,
    CLOCKS,
    ID,
    POSITION,
    REPLACED,
    BucketCodec,
    EventTable,
    Header,
    StaleError,
    buckets_of,
    decoder,
    encoded_values,
    event_ids,
    event_inputs,
    instants_of,
    record_key,
    slot_of,
)
from featurestore.deployment.online.silence import Pulse, watches
from featurestore.deployment.online.stores import OnlineStore
from featurestore.deployment.online.timeline import State, States, Timeline
from featurestore.deployment.online.windows import Statistic, Window, statistic_of
from featurestore.deployment.pipeline import Pipeline
from featurestore.engine.history.read import derived_in
from featurestore.expr.arrow import HIGHEST, LOWEST
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.scalar import RowProgram
from featurestore.names import ColumnNames
from featurestore.sources.fields import Field, FieldError

# The states that a reader keeps. A busy key counts for only so many, or it would always be the one to be read again.
_KEPT_STATES, _MOST_PER_KEY, _LEAST_PER_KEY = 300_000, 1_000, 10
# A pushed state's position is its entry's number and then its row, which puts it after every published one.
_ROW_BITS = 32


class MovedError(Exception):
    """The publication that was being read is no longer the one to serve."""


class _Kept:
    """A key's timeline, the number of the last segment that it has, and how far it has followed which `_Tail`."""

    __slots__ = ("added", "seen", "segment", "tail", "timeline", "weight")

    def __init__(self, states: States, segment: int) -> None:
        self.timeline, self.segment = Timeline(states), segment
        self.tail, self.seen, self.added = object(), 0, 0
        self.weight = min(len(states), _MOST_PER_KEY) + _LEAST_PER_KEY


class Timelines:
    """The timelines that were last used for one build. They serve every publication that has the same first segment."""

    def __init__(self, origin: tuple[str, str]) -> None:
        self.origin = origin  # the ids of that build and that segment
        self.lock = threading.Lock()
        self.kept: OrderedDict[tuple[int, bytes], _Kept] = OrderedDict()
        self._weight = 0

    def add(self, key: tuple[int, bytes], kept: _Kept) -> None:
        self.kept[key], self._weight = kept, self._weight + kept.weight
        while self._weight > _KEPT_STATES:
            self._weight -= self.kept.popitem(last=False)[1].weight


class _Tail:
    """The states that have been pushed since the publication, as one join reads them."""

    def __init__(self) -> None:
        self.token = object()
        self.by_key: dict[bytes, list[State]] = {}
        # The id of each pushed state, in order. Even a deletion, or one of another key, ends those before it.
        self.ids: list[Any] = []
        self.arrivals: dict[Any, list[tuple[int, int]]] = {}

    def bring_up_to_date(self, key: bytes, kept: _Kept) -> None:
        if kept.tail is not self.token:
            kept.tail, kept.seen, kept.added = self.token, 0, 0
        if kept.seen == len(self.ids):
            return
        timeline, own = kept.timeline, self.by_key.get(key, [])
        events, changed = timeline.events, dict[Any, tuple[State, ...]]()
        for id in self.ids[kept.seen :] if len(self.ids) - kept.seen < len(events) else events:
            if id in events and id in self.arrivals:
                changed[id] = timeline.states_of(id)
        for state in own[kept.added :]:
            others = (each for each in changed.get(state[ID], ()) if each[POSITION] != state[POSITION])
            changed[state[ID]] = (*others, state)
        timeline.put({id: tuple(map(self._ended, states)) for id, states in changed.items()})
        kept.seen, kept.added = len(self.ids), len(own)

    def _ended(self, state: State) -> State:
        place = state[AVAILABLE], state[POSITION]
        later = [arrival[0] for arrival in self.arrivals[state[ID]] if arrival > place]
        return (*state[:REPLACED], min(state[REPLACED], *later), *state[ID:]) if later else state


class EventReader:
    """Serves one build's joins from the events of one publication, and of the feeds after it. Threads may share it.

    `timelines` are those of the publication before, if there was one. `read` gives this one's buckets.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        header: Header,
        store: OnlineStore,
        feeds: Mapping[str, Feed],
        read: Read,
        timelines: Timelines | None,
    ) -> None:
        self.plan, self.header, self.store, self.read = pipeline.bundle.plan, header, store, read
        origin = pipeline.build, header.segments[0].id
        self.timelines = timelines if timelines and timelines.origin == origin else Timelines(origin)
        self._feeds = feeds
        self._joins: list[_EventJoin] = []
        # By the name of each live source that is read, the last entry that has been taken from its feed.
        self._through: dict[str, int] = {}
        self._pulses = {
            watch.node.source: (bounds_of(watch.node), Pulse(watch.node.source.partition("@")[0], silence))
            for watch in watches(pipeline.needs.history.values())
            if (silence := header.silences.get(watch.name))
        }

    def join(self, table: EventTable, nodes: Mapping[str, History]) -> Callable[[list[RowValues]], None]:
        """What gives rows the values of `nodes`, which share their arguments, from a table of events."""
        self._joins.append(join := _EventJoin(self, len(self._joins), table, nodes))
        if table.refresh == "live":
            self._through[table.source] = self.header.cursors[table.source].through
        return join.fill

    def catch_up(self, times: Sequence[int]) -> None:
        """Take in every row whose push has been acknowledged, and refuse `times` at which a source is silent."""
        for name, through in self._through.items():
            feed, id = self._feeds[name], self.header.cursors[name].feed
            if (state := feed.state()).last > through or state.id != id:
                joins = [join for join in self._joins if join.followed == name]
                with self.timelines.lock:
                    for number, entry in feed.since(id, self._through[name]):
                        # Whatever can fail comes first, so that an entry is taken by every join or by none.
                        for join, rows in [(join, join.read(entry)) for join in joins]:
                            join.take(number, entry, rows, self._pulses.get(join.source, (None, None))[1])
                        self._through[name] = number
        for bounds, pulse in self._pulses.values():
            for time in times:
                pulse.check(bounds(time)[2])


class _EventJoin:
    """The history `nodes` that read one table of events by the same columns of the row."""

    def __init__(self, events: EventReader, number: int, table: EventTable, nodes: Mapping[str, History]) -> None:
        self._events, self._number, self._tail = events, number, _Tail()
        self._table = next(place for place, each in enumerate(events.header.events) if each is table)
        self._node = node = next(iter(nodes.values()))
        # The source's version, and its name if its feed is followed.
        self.source, self.followed = node.source, table.source if table.refresh == "live" else None
        self._row_key, self._row_id = [read.id for read in node.row_keys], [read.id for read in node.row_id]
        # By their positions in a record, the values that a state has here.
        self._inputs: dict[int, Expr] = {}
        # By what decides its bounds, each window, with the statistics that are taken of each of its columns.
        windows: dict[object, tuple[Bounds, dict[int, list[tuple[str, Statistic]]]]] = {}
        for (id, each), inputs in zip(nodes.items(), event_inputs(nodes.values()), strict=True):
            places = table.slots[slot_of(id, each)]
            self._inputs |= zip(places, inputs, strict=True)
            columns = [len(CLOCKS) + list(self._inputs).index(place) for place in places]
            _, by_column = windows.setdefault((each.window, each.offset, each.agg == "lookup"), (bounds_of(each), {}))
            by_column.setdefault(columns[0], []).append((id, statistic_of(each, columns)))
        self._places = [*CLOCKS, *self._inputs]
        self._windows = [(bounds, list(by_column.items())) for bounds, by_column in windows.values()]
        if self.followed:
            derived = derived_in(nodes.values())
            formulas = {id: expr for id, expr in derived.items() if not isinstance(expr, History)}
            outputs = (*node.keys, *self._inputs.values())
            self._compute = RowProgram({str(place): expr for place, expr in enumerate(outputs)}, formulas).run
            self._hops = plan_stages(derived, events.header, None) if len(formulas) < len(derived) else []
            self._stored = {read.id: read for each in nodes.values() for read in each.stored_columns()}

    def fill(self, rows: list[RowValues]) -> None:
        keys = [record_key(self._table, [values[id] for id in self._row_key]) for values in rows]
        own_ids = event_ids([[values[id] for values in rows] for id in self._row_id]) if self._row_id else None
        with self._events.timelines.lock:
            timelines = self._timelines(keys)
            for number, values in enumerate(rows):
                timeline, time, own = timelines[keys[number]], values[ROW_TIME], own_ids and own_ids[number]
                for bounds, by_column in self._windows:
                    spans = timeline.spans(*(limits := bounds(time)), own)
                    for column, statistics in by_column:
                        window = Window(spans, column)
                        for id, statistic in statistics:
                            values[id] = statistic(window, time, limits)

    def _timelines(self, keys: list[bytes]) -> dict[bytes, Timeline]:
        cache, newest = self._events.timelines, self._events.header.segments[-1].number
        found: dict[bytes, _Kept] = {}
        behind: dict[bytes, _Kept | None] = {}
        for key in keys:
            if kept := cache.kept.get((self._number, key)):
                cache.kept.move_to_end((self._number, key))
                if kept.segment > newest:
                    raise MovedError
            if kept and kept.segment == newest:
                found[key] = kept
            else:
                behind[key] = kept
        for key, segments in self._read_segments(behind).items() if behind else ():
            states = reduce(States.updated, segments) if segments else States(() for _ in self._places)
            if kept := behind[key]:
                kept.timeline.put(states.by_id())
                kept.segment, kept.tail = newest, object()
            else:
                cache.add((self._number, key), kept := _Kept(states, newest))
            found[key] = kept
        for key, kept in found.items():
            self._tail.bring_up_to_date(key, kept)
        return {key: kept.timeline for key, kept in found.items()}

    def _read_segments(self, behind: Mapping[bytes, _Kept | None]) -> dict[bytes, list[States]]:
        """For each key, its states in each of the segments that its timeline lacks."""
        found: dict[bytes, list[States]] = {key: [] for key in behind}
        for segment in self._events.header.segments:
            if keys := [key for key, kept in behind.items() if not kept or kept.segment < segment.number]:
                numbers, find = buckets_of(keys, segment.buckets), BucketCodec(segment.id).find
                records = map(find, keys, numbers, self._events.store.read_segment(segment.id, numbers))
                for key, record in zip(keys, records, strict=True):
                    if record:
                        found[key].append(States(record[at] for at in self._places))
        return found

    def read(self, entry: FeedEntry) -> list[RowValues]:
        """An entry's rows, each with its stored and derived columns by id."""
        columns = {id: self._column(entry, read) for id, read in self._stored.items()}
        rows = [dict(zip(columns, row, strict=True)) | {ROW_TIME: 0} for row in zip(*columns.values(), strict=True)]
        run_stages(self._hops, rows, self._events.read)
        return [values | self._compute(values) for values in rows]

    def take(self, number: int, entry: FeedEntry, rows: list[RowValues], pulse: Pulse | None) -> None:
        """Add to the tail the `rows` that `read` gave for the entry of that number."""
        node, tail = self._node, self._tail
        assert node.time

        def column(id: str, expr: Expr) -> list[Any]:
            return encoded_values([values[id] for values in rows], expr.type)

        def instants(of: Column, *, at_end: bool = False) -> list[Any]:
            return instants_of(column(of.id, of), of.type, node.clock.zone, at_end=at_end)

        times, available = instants(node.time), instants(node.available or node.time, at_end=node.clock.known_at_end)
        first = number << _ROW_BITS
        states = zip(
            times,
            available,
            range(first, first + len(rows)),
            [HIGHEST if until is None else until for until in entry.replaced],
            event_ids([column(each.id, each) for each in node.id]),
            *(column(str(place), expr) for place, expr in enumerate(self._inputs.values(), len(node.keys))),
            strict=True,
        )
        key_ids = [str(place) for place in range(len(node.keys))]
        for values, state in zip(rows, states, strict=True):
            tail.ids.append(state[ID])
            tail.arrivals.setdefault(state[ID], []).append((state[AVAILABLE], state[POSITION]))
            if None not in (key := [values[id] for id in key_ids]) and not (node.deleted and values[node.deleted.id]):
                tail.by_key.setdefault(record_key(self._table, key), []).append(state)
        if pulse:
            pulse.hear([LOWEST if time is None else time for time in times], available)

    def _column(self, entry: FeedEntry, read: Column) -> list[Any]:
        """One of an entry's columns, in the Python form of the type that the build was fitted on."""
        name = self._events.plan.raw[read.id].name
        if name not in entry.types:
            if name not in (names := ColumnNames(entry.types, "the pushed rows")):
                return [None] * len(entry.replaced)
            name = names.find(name)
        decode, values = decoder(entry.types[name]), entry.columns[name]
        values = list(map(decode, values)) if decode else values
        try:
            return values if entry.types[name] == read.type else list(map(Field(name, "", read.type).read, values))
        except FieldError as error:
            raise StaleError(f"a row that was pushed to {self.source} does not suit this build: {error}") from None
