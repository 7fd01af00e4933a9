"""The join itself: sorted events and some rows in, answers out. It does no I/O, so any engine can run it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.engine.history.aggregates import Accumulator, Decayed, Distinct, Mode, Nth, Quantile, Seen
from featurestore.engine.history.keys import key_numbers
from featurestore.engine.history.order import Sort, positions_in, search, stable_order
from featurestore.engine.history.spans import Mixed, Ranges, Runs, Spans
from featurestore.engine.history.timing import Timing, instants
from featurestore.engine.keys import group_numbers
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints, Mask, flags, masked, take, take_rows, whole
from featurestore.expr.keys import comparable

# Working memory grows with windows times events, so more windows than this take turns.
_WINDOWS_AT_ONCE = 8
# If the rows reach no more than this share of a piece, those events are copied out and the rest are never looked at.
_SHARE_WORTH_COPYING = 1 / 4
Windows = tuple[int | None, ...]


class Selection(NamedTuple):
    """Which events count, apart from the window. `value`, `where` and `valid_to` name columns of the pieces."""

    value: str
    where: str | None
    valid_to: str | None
    timing: Timing
    # The outcomes that are worked out for each event, which is unknown until they are.
    awaits: tuple[Timing, ...]

    @property
    def wants_newest(self) -> bool:
        """Whether the answer is simply the newest event that a row can see."""
        return self.timing.is_lookup and self.where is None


class Statistic(NamedTuple):
    agg: str
    q: float | None
    nth: int
    half_life: int | None


class Query(NamedTuple):
    selection: Selection
    window: int | None
    statistic: Statistic


class Answer(NamedTuple):
    values: pa.Array
    empty: Mask


@dataclass(frozen=True)
class Piece:
    """Events in order of key, time, availability and position in the source.

    Times are microseconds, and are neither the lowest nor the highest 64-bit integer.
    """

    starts: Ints  # where the events of each of `Events.keys` start, then where the last stop
    time: Ints
    available: Ints | None
    replaced: Ints | None  # when the next state of the same event is available, or else the highest integer
    columns: pa.Table


@dataclass(frozen=True)
class Events:
    """All the events of some keys. A key's events in one piece come before its events in the next."""

    keys: pa.Table  # each once, and none with a NULL
    types: Mapping[str, pa.DataType]  # of the pieces' columns
    pieces: Callable[[], Iterable[Piece]]


class SortedRows:
    """The rows that ask, sorted as the events are. A row with the lowest 64-bit integer as its time finds nothing.

    If the rows are events themselves, `id` has their ids, under the names of those columns in the pieces.
    """

    def __init__(self, keys: pa.Table, time: Ints, id: pa.Table | None, events: Events) -> None:
        key = key_numbers(events.keys, keys)
        self.matched = bool((key < events.keys.num_rows).any())
        self.order = stable_order(key, time)
        self.key, self.time = key.take(self.order), time.take(self.order)
        self.id = None if id is None else take_rows(id, self.order)


def answer(queries: Iterable[Query], rows: SortedRows, events: Events, sort: Sort) -> dict[Query, Answer]:
    """The answers, in `rows.order`. Only quantiles, distinct counts and modes call `sort`."""
    groups = [[_Aggregation(asked, rows, events) for asked in group] for group in _sharing_spans(queries)]
    with np.errstate(all="ignore"):
        for piece in events.pieces():
            for group in groups:
                view = group[0].view(piece)
                for aggregation in group:
                    aggregation.first_pass.add(view.select(aggregation.selection))
        return {query: found for group in groups for each in group for query, found in each.answers(sort)}


def _sharing_spans(queries: Iterable[Query]) -> Iterable[list[list[Query]]]:
    """Lists of queries with one selection and a few windows, in groups whose rows see the same spans of time."""
    by_selection: dict[Selection, dict[int | None, list[Query]]] = {}
    for query in dict.fromkeys(queries):
        by_selection.setdefault(query.selection, {}).setdefault(query.window, []).append(query)
    groups: dict[object, list[list[Query]]] = {}
    for selection, by_window in by_selection.items():
        for start in range(0, len(by_window), _WINDOWS_AT_ONCE):
            windows = tuple(by_window)[start : start + _WINDOWS_AT_ONCE]
            asked = [query for window in windows for query in by_window[window]]
            groups.setdefault((selection.timing, selection.awaits, selection.wants_newest, windows), []).append(asked)
    return groups.values()


class _View:
    """One piece, as the rows see it through some windows."""

    def __init__(self, rows: SortedRows, piece: Piece, selection: Selection, windows: Windows) -> None:
        hides_none = piece.available is None and not selection.awaits and rows.id is None
        newest_only = selection.wants_newest and hides_none
        ranges = _in_windows(rows, piece, selection.timing, windows, newest_only)
        if not newest_only:
            ranges, piece = _within_reach(ranges, piece)
        self._piece, self._spans = piece, _visible(ranges, rows, piece, selection)
        # The event behind each span, where hiding rows' own events has cut some spans in two.
        self._events: Ints | None = None
        if rows.id is not None:
            ids = [
                [own, comparable(whole(piece.columns[name]))]
                for name, own in zip(rows.id.column_names, rows.id.columns, strict=True)
            ]
            row_id, event_id = np.split(group_numbers(map(pa.chunked_array, ids)), [len(rows.time)])
            runs, events = self._spans.runs().without_own(event_id, row_id)
            if len(events) > len(event_id):
                self._spans, self._events = runs, events

    def select(self, selection: Selection) -> Seen:
        """The events that pass `where`. An aggregate also leaves out those whose value is NULL."""
        values, spans = self._column(selection.value), self._spans
        time = self._piece.time if self._events is None else self._piece.time[self._events]
        valid_to = None
        if selection.valid_to:
            valid_to = instants(pa.chunked_array([self._column(selection.valid_to)]), selection.timing.clock.zone)
            valid_to = np.where(valid_to == LOWEST, HIGHEST, valid_to)
        tests = [self._column(selection.where)] if selection.where else []
        if values.null_count and not selection.timing.is_lookup:
            tests.append(values.is_valid())
        if not tests:
            return Seen(values, time, valid_to, spans)
        kept = np.logical_and.reduce([flags(test) for test in tests])
        valid_to = None if valid_to is None else valid_to.compress(kept)
        return Seen(values.filter(kept), time.compress(kept), valid_to, spans.only(kept))

    def _column(self, name: str) -> pa.Array:
        values = whole(self._piece.columns[name])
        return values if self._events is None else take(values, self._events)


def _in_windows(rows: SortedRows, piece: Piece, timing: Timing, windows: Windows, newest_only: bool) -> Ranges:
    """The events of each row's key whose times are in each window, or only the newest of them."""
    start, last = (piece.starts.take(at, mode="clip") for at in (rows.key, rows.key + 1))
    stop = search(piece.time, timing.end(rows.time), start, last)
    starts: dict[int | None, Ints] = {None: (start := np.maximum(start, stop - 1) if newest_only else start)}
    # A window lies within any longer one, which leaves less to search.
    for window in sorted((each for each in windows if each is not None), reverse=True):
        starts[window] = start = search(piece.time, timing.start(rows.time, window), start, stop)
    return Ranges(np.stack([starts[window] for window in windows]), stop, len(piece.time))


def _within_reach(ranges: Ranges, piece: Piece) -> tuple[Ranges, Piece]:
    """The same ranges in a piece of only the events that are in them, if those are few."""
    start = ranges.new_from()
    stop = np.cumsum(ranges.stop - start)
    if stop[-1] > ranges.events * _SHARE_WORTH_COPYING:
        return ranges, piece
    at = positions_in(start, ranges.stop)
    available, replaced = (None if clock is None else clock.take(at) for clock in (piece.available, piece.replaced))
    columns = pa.table(take_rows(piece.columns, at))
    excerpt = Piece(at.searchsorted(piece.starts), piece.time.take(at), available, replaced, columns)
    return Ranges(stop - ranges.count, stop, len(at)), excerpt


def _visible(ranges: Ranges, rows: SortedRows, piece: Piece, selection: Selection) -> Spans:
    """Of `ranges`, the states that were available at each row's as-of moment, and had not been replaced."""
    available, timing = piece.available, selection.timing
    for outcome in selection.awaits:
        known = outcome.as_of(piece.time)
        available = known if available is None else np.maximum(available, known)
    if available is None:
        return ranges
    is_odd = (available > piece.time) | timing.looks_past_as_of
    if piece.replaced is not None:
        is_odd |= piece.replaced < HIGHEST
    if not is_odd.any():
        return ranges
    # Past this share, keeping the plain events apart costs more than it saves.
    is_odd |= is_odd.mean() > 0.5
    as_of = timing.as_of(rows.time)
    runs = (ranges if is_odd.all() else ranges.only(is_odd)).runs().delayed(available[is_odd], as_of)
    if piece.replaced is not None:
        runs = runs.replaced(piece.replaced[is_odd], as_of)
    return runs if is_odd.all() else Mixed(~is_odd, ranges.only(~is_odd), runs)


class _Aggregation:
    """Queries that share a selection."""

    def __init__(self, queries: Sequence[Query], rows: SortedRows, events: Events) -> None:
        self._queries, self._rows, self._events = queries, rows, events
        self.selection = queries[0].selection
        self._windows = tuple(dict.fromkeys(query.window for query in queries))
        self._type = events.types[self.selection.value]
        self._statistics = list(dict.fromkeys(query.statistic for query in queries))
        # Decay needs the time of each row's newest event from the first pass, and `nth` only the count.
        aggs = {"time_since_last" if each.half_life else each.agg for each in self._statistics if each.nth == 1}
        self.first_pass = Accumulator(aggs, self._type, len(self._windows), rows.time)

    def view(self, piece: Piece) -> _View:
        return _View(self._rows, piece, self.selection, self._windows)

    def answers(self, sort: Sort) -> Iterator[tuple[Query, Answer]]:
        results, empty, size = self._by_time() | self._by_value(sort), self.first_pass.count == 0, len(self._rows.time)
        results |= {each: self.first_pass.result(each.agg) for each in self._statistics if each not in results}
        if self.selection.valid_to:
            empty |= self.selection.timing.has_expired(self._rows.time, self.first_pass.times("valid_to"))
            results = {statistic: masked(values, ~empty) for statistic, values in results.items()}
        if self.selection.timing.outcome:
            is_mature = np.broadcast_to(self.selection.timing.is_mature(self._rows.time), empty.shape)
            results = {statistic: masked(values, is_mature) for statistic, values in results.items()}
        for query in self._queries:
            line = self._windows.index(query.window)
            yield query, Answer(results[query.statistic].slice(line * size, size), empty[line])

    def _by_time(self) -> dict[Statistic, pa.Array]:
        """The results that take a second pass over the events as they are sorted."""
        count, measures = self.first_pass.count, dict[Statistic, Decayed | Nth]()
        for each in self._statistics:
            if each.half_life:
                as_of = self.selection.timing.as_of(self._rows.time)
                measures[each] = Decayed(each.agg, each.half_life, self.first_pass.times("last_time"), as_of)
            elif each.nth > 1:
                ranks = np.full_like(count, each.nth - 1) if each.agg == "first" else count - each.nth
                measures[each] = Nth(ranks, self._type)
        for seen in self._seen() if measures else ():
            for measure in measures.values():
                measure.add(seen)
        return {statistic: measure.result() for statistic, measure in measures.items()}

    def _by_value(self, sort: Sort) -> dict[Statistic, pa.Array]:
        """The results that take a second pass, over each key's events in order of value."""
        count, measures = self.first_pass.count, dict[Statistic, Distinct | Mode | Quantile]()
        for each in self._statistics:
            if each.agg == "count_distinct":
                measures[each] = Distinct(count.shape)
            elif each.agg == "mode":
                measures[each] = Mode(count.shape, self._type)
            elif each.agg in ("median", "quantile"):
                measures[each] = Quantile(count, self._rows.key, 0.5 if each.q is None else each.q)
        for batch in sort(map(self._with_runs, self._seen()), ["key", "value", "enter"]) if measures else ():
            enter, *leave = (column.to_numpy() for column in batch.columns[2:])
            runs = Runs(enter, np.stack(leave), count.shape[1])
            for measure in measures.values():
                measure.add(whole(batch["value"]), runs)
        return {statistic: measure.result() for statistic, measure in measures.items()}

    def _seen(self) -> Iterator[Seen]:
        return (self.view(piece).select(self.selection) for piece in self._events.pieces())

    def _with_runs(self, seen: Seen) -> pa.Table:
        """Each event that some row sees: its key, its value, and the run of rows for each window."""
        runs = seen.spans.runs()
        leave = {f"leave{line}": leave for line, leave in enumerate(runs.leave)}
        table = pa.table({"value": comparable(seen.values), "enter": runs.enter, **leave})
        table = table.filter(runs.leave.max(axis=0) > runs.enter)
        return table.add_column(0, "key", [self._rows.key[table["enter"].to_numpy()]])
