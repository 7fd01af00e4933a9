"""The time rules, on arrays: sorted events and some rows in, answers out. It does no I/O, so any engine can run it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.engine.history.order import Sort, comparable, search, stable_order
from featurestore.engine.history.ranked import Distinct, Quantile
from featurestore.engine.history.spans import Ranges, Runs
from featurestore.engine.history.tally import Tally
from featurestore.engine.keys import group_numbers
from featurestore.expr.arrow import LOWEST, Ints, Mask, flags, masked, whole


class Subject(NamedTuple):
    """Questions with one subject read the same events. `value` and `where` name columns of the pieces."""

    value: str
    where: str | None
    is_lookup: bool


class Question(NamedTuple):
    subject: Subject
    agg: str
    window: int | None
    q: float | None = None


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
    columns: pa.Table


@dataclass(frozen=True)
class Events:
    """All the events of some keys. A key's events in one piece come before its events in the next."""

    keys: pa.Table  # each once, and none with a NULL
    types: Mapping[str, pa.DataType]  # of the pieces' columns
    pieces: Callable[[], Iterable[Piece]]


class Askers:
    """The rows that ask, sorted as the events are. A row with the lowest 64-bit integer as its time finds nothing."""

    def __init__(self, keys: pa.Table, time: Ints, events: Events) -> None:
        known = events.keys.num_rows
        key = np.minimum(group_numbers(pa.concat_tables([events.keys, keys]).columns)[known:], known)
        self.matched = bool((key < known).any())
        self.order = stable_order(key, time)
        self.key, self.time = key[self.order], time[self.order]


def answer(questions: Iterable[Question], rows: Askers, events: Events, sort: Sort) -> dict[Question, Answer]:
    """The answers, in `rows.order`. Only quantiles and distinct counts call `sort`."""
    by_subject: dict[Subject, list[Question]] = {}
    for question in dict.fromkeys(questions):
        by_subject.setdefault(question.subject, []).append(question)
    inquiries = [_Inquiry(asked, rows, events) for asked in by_subject.values()]
    with np.errstate(all="ignore"):
        for piece in events.pieces():
            view = _View(rows, piece)
            for inquiry in inquiries:
                inquiry.tally.add(*view.select(inquiry.subject, inquiry.windows))
        return {question: found for inquiry in inquiries for question, found in inquiry.answers(sort)}


class _View:
    """One piece, as the rows see it. Subjects share the searches."""

    def __init__(self, rows: Askers, piece: Piece) -> None:
        self._rows, self._piece = rows, piece
        self._start, self._stop = (piece.starts.take(at, mode="clip") for at in (rows.key, rows.key + 1))
        self._spans: dict[Hashable, Ranges | Runs] = {}

    def select(self, subject: Subject, windows: tuple[int | None, ...]) -> tuple[pa.Array, Ints, Ranges | Runs]:
        """The values and times of the events that count, and which rows see them."""
        if (shared := (subject.is_lookup, windows)) not in self._spans:
            self._spans[shared] = self._find(*shared)
        columns, time, spans = self._piece.columns, self._piece.time, self._spans[shared]
        values = whole(columns[subject.value])
        tests = [whole(columns[subject.where])] if subject.where else []
        if values.null_count and not subject.is_lookup:
            tests.append(values.is_valid())
        if not tests:
            return values, time, spans
        kept = np.logical_and.reduce([flags(test) for test in tests])
        return values.filter(kept), time.compress(kept), spans.only(kept)

    def _find(self, is_lookup: bool, windows: tuple[int | None, ...]) -> Ranges | Runs:
        now, time, available = self._rows.time, self._piece.time, self._piece.available
        stop = search(time, now + 1 if is_lookup else now, self._start, self._stop)
        starts = [
            self._start if window is None else search(time, _earlier(now, window), self._start, stop)
            for window in windows
        ]
        ranges = Ranges(np.stack(starts), stop, len(time))
        return ranges if available is None or (available <= time).all() else ranges.runs().delayed(available, now)


def _earlier(time: Ints, window: int) -> Ints:
    """`time - window`, stopping at the lowest integer."""
    window = min(window, 2**64 - 1)
    return (np.maximum(time, LOWEST + window).view(np.uint64) - window).view(np.int64)


class _Inquiry:
    """The questions about one subject."""

    def __init__(self, questions: Sequence[Question], rows: Askers, events: Events) -> None:
        self._questions, self._rows, self._events = questions, rows, events
        self.subject = questions[0].subject
        self.windows = tuple(dict.fromkeys(question.window for question in questions))
        aggs = {question.agg for question in questions}
        self.tally = Tally(aggs, events.types[self.subject.value], len(self.windows), rows.time)

    def answers(self, sort: Sort) -> Iterator[tuple[Question, Answer]]:
        results, empty, size = self._ranked(sort), self.tally.count == 0, len(self._rows.time)
        for question in self._questions:
            if (measure := (question.agg, question.q)) not in results:
                results[measure] = self.tally.result(question.agg)
            line = self.windows.index(question.window)
            yield question, Answer(results[measure].slice(line * size, size), empty[line])

    def _ranked(self, sort: Sort) -> dict[tuple[str, float | None], pa.Array]:
        """The results that take a second pass, over each key's events in order of value."""
        count = self.tally.count
        measures: dict[tuple[str, float | None], Distinct | Quantile] = {}
        for agg, q in {(question.agg, question.q) for question in self._questions}:
            if agg == "count_distinct":
                measures[agg, q] = Distinct(count.shape)
            elif agg in ("median", "quantile"):
                measures[agg, q] = Quantile(count, self._rows.key, 0.5 if agg == "median" or q is None else q)
        for batch in sort(self._sightings(), ["key", "value", "enter"]) if measures else ():
            enter, *leave = (column.to_numpy() for column in batch.columns[2:])
            runs = Runs(enter, np.stack(leave), count.shape[1])
            for measure in measures.values():
                measure.add(whole(batch["value"]), runs)
        return {
            (agg, q): masked(measure.result(), (count > 0) | (agg == "count_distinct"))
            for (agg, q), measure in measures.items()
        }

    def _sightings(self) -> Iterator[pa.Table]:
        """Each event that some row sees: its key, its value, and the run of rows for each window."""
        for piece in self._events.pieces():
            values, _, spans = _View(self._rows, piece).select(self.subject, self.windows)
            runs = spans.runs()
            leave = {f"leave{line}": leave for line, leave in enumerate(runs.leave)}
            table = pa.table({"value": comparable(values), "enter": runs.enter, **leave})
            seen = table.filter(runs.leave.max(axis=0) > runs.enter)
            yield seen.add_column(0, "key", [self._rows.key[seen["enter"].to_numpy()]])
