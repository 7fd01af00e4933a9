"""What a set's rows reach by declared keys, in up to two joins: columns of their own, and events.

Whatever is measured here, such as how far apart events are, is measured on the rows of the search and on the events
that those could have seen. So nothing that happens later, or to other keys, changes what is tried.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.analysis.discovery.definitions import Candidate, Namer
from featurestore.build.job import Job
from featurestore.build.ranking.columns import Codes, sample, undictionary
from featurestore.definitions.binder import Binder
from featurestore.definitions.joins import look_up_other_sources
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.version import Key
from featurestore.durations import microseconds
from featurestore.engine.keys import group_numbers
from featurestore.engine.local import LocalEngine
from featurestore.errors import DataError, DefinitionError, NotFoundError, listed, suggest
from featurestore.expr.arrow import Floats, Mask, conform
from featurestore.expr.nodes import NUMERIC, TEMPORAL, Type
from featurestore.names import fold

WINDOWS = (
    "10s", "1m", "5m", "15m", "1h", "3h", "6h", "12h", "1d", "3d", "7d", "14d", "28d", "56d", "90d", "180d", "365d",
    "730d", "1825d",
)  # fmt: skip
_FIRST_WINDOWS = 4
_MOST_EVENTS = 300_000
# The longest window holds about this many of a key's events.
_LONGEST_IN_GAPS = 3_000
_IDENTIFIER = re.compile(r"(^|[\W_])(id|ID|Id)$|[a-z]I[dD]$")


@dataclass(frozen=True, eq=False)
class Field:
    """A column of a source's rows, or one that they look up."""

    candidate: Candidate
    source: Key
    column: str
    type: Type
    # Whether it names something, so that its size means nothing.
    is_key: bool

    @property
    def is_number(self) -> bool:
        return self.type in NUMERIC and not self.is_key

    @property
    def is_category(self) -> bool:
        return self.type in ("string", "bool") or (self.type == "int" and self.is_key)


@dataclass(frozen=True, eq=False)
class Events:
    """The rows of a source that share some keys with the set's rows, with a sample of them to measure."""

    source: Key
    # The row's field for each of the source's columns.
    by: dict[str, Field]
    fields: list[Field]
    windows: Sequence[str | None]
    # The sample's categories, and for each of its events the first row of the search that sees it.
    categories: dict[Field, pa.ChunkedArray]
    seen_by: Codes

    def telling_values(self, residuals: Floats, count: int) -> list[tuple[Field, bool | int | str]]:
        """The values of categories whose events come most often before the rows that the model gets wrong."""
        scored = []
        for field, (values, rows, codes) in self._sightings.items():
            sizes = np.bincount(codes, minlength=len(values))
            sums = np.array([np.bincount(codes, each[rows], len(values)) for each in residuals.T])
            # A value that most rows have seen tells as much by its absence.
            scores = np.square(sums).sum(axis=0) / (sizes * (1 - sizes / len(residuals)) + 5)
            best = np.argsort(-scores, kind="stable")[: max(count // 3, 1)]
            scored += [(scores[code], field, values[int(code)].as_py()) for code in best]
        return [(field, value) for _, field, value in sorted(scored, key=lambda each: -each[0])[:count]]

    def common_values(self, count: int) -> Iterator[tuple[Field, bool | int | str]]:
        """The commonest values of each category that has few."""
        for field, (values, _, codes) in self._sightings.items():
            best = np.argsort(-np.bincount(codes), kind="stable")[: count if len(values) <= 10 else 0]
            yield from ((field, values[int(code)].as_py()) for code in best)

    @cached_property
    def _sightings(self) -> dict[Field, tuple[pa.Array, Codes, Codes]]:
        """For each category, its values, and each distinct pair of a row and the code of a value that it sees."""
        found = {}
        for field, column in self.categories.items():
            if len(values := column.unique().drop_null()) > 1:
                codes = pc.index_in(column, values).fill_null(-1).to_numpy()
                pairs = pd.unique((self.seen_by * len(values) + codes)[codes >= 0])
                found[field] = values, *np.divmod(pairs, len(values))
        return found


class Reach:
    """`positions` are those of the search's rows in the set's source. The other arguments are as in `discover`."""

    def __init__(
        self,
        job: Job,
        layout: SetLayout,
        namer: Namer,
        sources: Sequence[Key],
        positions: Codes,
        *,
        known: Collection[str],
        exclude: Collection[str],
        untimed: bool,
    ) -> None:
        self.job, self.layout, self.namer, self.own = job, layout, namer, layout.source
        self.notes: list[str] = []
        self.time = job.graph.source(self.own).time
        self._untimed, self._review = untimed, job.review(layout)
        self._engines: dict[Key, tuple[Binder, LocalEngine]] = {}
        self._keys = {fold(name) for each in sources for name in job.graph.source(each).key}
        self._excluded = {self._find(name, sources) for name in exclude}
        behind_label = job.graph.closure(layout.keys([layout.settings.label]))
        self.label_sources = {key for key in behind_label if key.kind == "source"}
        # Merely being in an untimed table that the label is made from can give the label away.
        self._others = [
            each
            for each in sources
            if each.name != self.own.name
            and (each.name, None) not in self._excluded
            and not job.graph.source(each).keys_of
            and (job.graph.source(each).time or each not in self.label_sources)
            and (self.time or not job.graph.source(each).time)
        ]
        self._rows: Mask = np.zeros(job.snapshot_of(self.own).rows, bool)
        self._rows[positions] = True
        self._label_columns = set() if self._review.outcomes else {each.part for each in self._review.label_inputs}
        usable, self._matchable = self._own_fields({self._find(name, [self.own])[1] for name in known})
        looked_up = self._looked_up(self.own, self._matchable)
        self._matchable += looked_up
        self.values = self._read(self.own, self._matchable, self._rows)
        self.fields = [*usable, *looked_up]
        # The categories that several rows share.
        self.groups = [each for each in self._matchable if self._is_shared(each)]

    def second_lookups(self) -> Iterator[Field]:
        """The columns of the tables whose keys the rows have to look up first."""
        for source, by in self._joins():
            if any(each.source != self.own for each in by.values()) and self._can_look_up(source):
                yield from (self._lookup(field, by) for field in self._columns(source) if field.column not in by)

    def events(self) -> Iterator[Events]:
        """The events of each other source that the rows have the keys of."""
        for source, by in self._joins():
            if not self.job.graph.source(source).time:
                if self._is_unique(source, list(by)):
                    continue
                if self.time and not self._untimed:
                    self.notes.append(
                        f"'{source.name}' has no `time`, so it may hold the future, and was not aggregated. "
                        "If it does not, pass --untimed."
                    )
                    continue
            columns = self._columns(source)
            fields = [each for each in (*columns, *self._looked_up(source, columns)) if each.column not in by]
            yield from self._events(source, by, fields or columns[:1])

    def own_events(self, by: Sequence[Field]) -> Iterator[Events]:
        """The earlier rows of the set's own source that agree with a row in some fields."""
        if self.time:
            keys = {each.candidate for each in self._matchable if each.is_key}
            fields = [each for each in self._columns(self.own) if each.is_number and each.candidate not in keys]
            yield from self._events(self.own, {each.candidate.stem: each for each in by}, fields, list(by))

    def _find(self, reference: str, sources: Sequence[Key]) -> tuple[str, str | None]:
        """The source and the column that `source.column`, `source`, or a column of the set's own source stands for."""
        by_name = {each.name: each for each in sources}
        name, dot, column = reference.partition(".")
        if not (dot and name in by_name):
            name, column = self.own.name, reference
        if column in (columns := self.job.snapshot_of(by_name[name]).columns):
            return name, column
        if reference in by_name:
            return reference, None
        raise NotFoundError(f"source '{name}' has no column '{column}'.{suggest(column, [*columns, *by_name])}")

    def _own_fields(self, known: Collection[str | None]) -> tuple[list[Field], list[Field]]:
        """The row's columns that features may be made of, and those that history may be matched by."""
        graph, settings, source = self.job.graph, self.layout.settings, self.job.graph.source(self.own)

        def behind(references: Sequence[str | None]) -> set[str]:
            links = [self.layout.link(each) for each in references if each]
            return {part for link in links for name, part in graph.columns_behind(link) if name == self.own.name}

        def named(references: Sequence[str | None]) -> set[str]:
            links = [self.layout.link(each) for each in references if each]
            return {fold(link.part or "") for link in links if link.key == self.own}

        roles, kept = named([settings.weight, self.layout.split.column]), named(settings.keep)
        fields = [
            each
            for each in self._columns(self.own)
            if each.column not in self._label_columns and fold(each.column) not in roles
        ]
        # What history reads of earlier rows says nothing of when a row's own value is known.
        plain = [
            reference
            for reference in settings.features
            if not any("agg" in graph[key].settings for key in graph.closure(self.layout.keys([reference])))
        ]
        vouched = {*behind(plain), *(fold(name or "") for name in (*known, source.time))}
        if source.available not in (None, source.time):
            doubtful = [each for each in fields if fold(each.column) not in {*vouched, *self._keys, *kept}]
            fields = [each for each in fields if each not in doubtful]
            if doubtful:
                self.notes.append(
                    f"Rows of '{self.own.name}' are `available` after their time, so these were read only of earlier "
                    f"rows: {listed((each.column for each in doubtful), 20)}. Name those known in time with --known."
                )
        fields = [replace(each, is_key=True) if fold(each.column) in kept - vouched else each for each in fields]
        return [each for each in fields if fold(each.column) not in kept - vouched], fields

    def _columns(self, source: Key) -> list[Field]:
        settings, snapshot = self.job.graph.source(source), self.job.snapshot_of(source)
        roles = (*settings.id, settings.available, settings.valid_to, settings.deleted)
        skipped = {fold(name) for name in roles if name} - {fold(name or "") for name in (settings.time, *settings.key)}
        return [
            Field(self.namer.column(source.name, name), source, name, type, self._is_key(name))
            for name, type in snapshot.columns.items()
            if type != "list"
            and fold(name) not in skipped
            and name not in snapshot.reading.get("doubts", {})
            and (source.name, name) not in self._excluded
        ]

    def _is_key(self, name: str) -> bool:
        return fold(name) in self._keys or bool(_IDENTIFIER.search(name))

    def _is_shared(self, field: Field) -> bool:
        values = self.values[field]
        return field.is_category and 1 < len(values.unique()) <= len(values) / 2

    def _joins(self) -> Iterator[tuple[Key, dict[str, Field]]]:
        """Each other source, by its own key if the rows have that, and else by theirs."""
        for source in self._others:
            theirs = {fold(name): name for name in self.job.snapshot_of(source).columns}
            ours = {fold(each.column): each for each in reversed(self._matchable) if each.source != source}
            for key in (self.job.graph.source(source).key, self.job.graph.source(self.own).key):
                if key and all(fold(name) in ours and fold(name) in theirs for name in key):
                    yield source, {theirs[fold(name)]: ours[fold(name)] for name in key}
                    break

    def _looked_up(self, rows: Key, fields: Sequence[Field]) -> list[Field]:
        """The columns of the sources that hold one row, or one at a time, for some of `fields`."""
        found, names = [], {fold(each.column) for each in fields}
        for source in self._others:
            settings = self.job.graph.source(source)
            key = set(map(fold, settings.key))
            # Events that share a key are siblings, and say nothing of each other.
            is_sibling = rows != self.own and key == set(map(fold, self.job.graph.source(rows).key))
            if source == rows or not key or not key <= names or is_sibling or not self._can_look_up(source):
                continue
            columns = [
                self._lookup(each)
                for each in self._columns(source)
                if fold(each.column) not in key and each.type not in TEMPORAL
            ]
            with suppress(DataError, DefinitionError):  # such as keys of another type
                self._read(rows, columns[:1], np.zeros(self.job.snapshot_of(rows).rows, bool))
                found += columns
        return found

    def _can_look_up(self, source: Key) -> bool:
        settings = self.job.graph.source(source)
        if settings.time:  # a lookup of the label's source can find the very event that the label counts
            return source not in self.label_sources
        return bool(settings.key) and self._is_unique(source, settings.key)

    def _lookup(self, field: Field, by: dict[str, Field] | None = None) -> Field:
        source, reads = field.source.name, [each.candidate for each in (by or {}).values()]
        words = f"the {'latest ' * bool(self.job.graph.source(field.source).time)}{field.column} in {source}"
        matching = {name: each.candidate.stem for name, each in by.items()} if by else None
        settings = {"transform": "lookup", "input": field.candidate.name, "by": matching}
        return replace(field, candidate=self.namer.feature(f"{source}_{field.column}", words, reads, **settings))

    def _is_unique(self, source: Key, names: Sequence[str]) -> bool:
        keys = pa.table(self._raw(source, names), names=list(names)).drop_null()
        return len(np.unique(group_numbers(keys.columns))) == len(keys)

    def _events(
        self, source: Key, by: dict[str, Field], fields: list[Field], keys: Sequence[Field] = ()
    ) -> Iterator[Events]:
        """Nothing if no row has an event."""
        settings = self.job.graph.source(source)
        theirs = list(self._read(source, keys).values()) if keys else self._raw(source, list(by))
        try:
            row_keys, event_keys = _key_codes([self.values[each] for each in by.values()], theirs)
        except pa.ArrowException:  # the keys are of types that cannot match
            return
        row_times, times = np.ones(len(row_keys), np.int64), np.zeros(len(event_keys), np.int64)
        eligible = event_keys >= 0
        if settings.time and self.time:
            row_times, times = self._times(self.own, self.time)[self._rows], self._times(source, settings.time)
            eligible &= np.maximum(times, self._times(source, settings.available or settings.time)) < row_times.max()
        if not eligible.any():
            return
        chosen = sample(eligible, min(_MOST_EVENTS, self.job.backend.settings.memory_limit // 2_000), len(fields))
        events = pd.DataFrame({"key": event_keys[chosen], "time": times[chosen]})
        windows = _windows(events, chosen.sum() / eligible.sum()) if settings.time else [None]
        seen_by = np.full(len(events), -1)
        if categories := [each for each in fields if each.is_category]:
            seen_by = _next_rows(events, pd.DataFrame({"key": row_keys, "time": row_times}))
        chosen[chosen] = seen_by >= 0
        yield Events(source, by, fields, windows, self._read(source, categories, chosen), seen_by[seen_by >= 0])

    def _times(self, source: Key, name: str) -> Codes:
        values = conform(self._raw(source, [name])[0], "timestamp").cast(pa.int64())
        return np.asarray(values.fill_null(np.iinfo(np.int64).max).to_numpy())

    def _raw(self, source: Key, names: Sequence[str]) -> list[pa.ChunkedArray]:
        binder, engine = self._open(source)
        return list(undictionary(engine.collect([binder.source_column(source, name) for name in names])).columns)

    def _read(self, rows: Key, fields: Sequence[Field], mask: Mask | None = None) -> dict[Field, pa.ChunkedArray]:
        if not fields:
            return {}
        binder, engine = self._open(rows)
        look_up_other_sources(binder, columns := [binder.source_column(each.source, each.column) for each in fields])
        if mask is not None and mask.any():
            engine, mask = engine.subset(mask, columns), None
        elif mask is not None:  # one row shows whether the join can be made
            engine, mask = engine.subset(np.arange(len(mask)) == 0, columns), np.zeros(1, bool)
        return dict(zip(fields, undictionary(engine.collect(columns, mask)).columns, strict=True))

    def _open(self, source: Key) -> tuple[Binder, LocalEngine]:
        if source not in self._engines:
            job, binder = self.job, Binder(self.job.graph, self.job.snapshot_of, source)
            engine = LocalEngine(job.frame_of(source), binder.definitions, job.events_of, job.resources)
            self._engines[source] = binder, engine
        return self._engines[source]


def _key_codes(ours: Sequence[pa.ChunkedArray], theirs: Sequence[pa.ChunkedArray]) -> tuple[Codes, Codes]:
    """A number for each row's key and each event's. It is -1 for an event whose key no row has."""
    rows, events = np.zeros(len(ours[0]), np.int64), np.zeros(len(theirs[0]), np.int64)
    for own, other in zip(ours, theirs, strict=True):
        values = own.unique().drop_null()
        rows = rows * (len(values) + 2) + pc.index_in(own, values).fill_null(len(values)).to_numpy()
        events = events * (len(values) + 2) + pc.index_in(other, values).fill_null(len(values) + 1).to_numpy()
        rows, distinct = pd.factorize(rows)
        events = pd.Index(distinct).get_indexer(events)
    return rows, events


def _next_rows(events: pd.DataFrame, rows: pd.DataFrame) -> Codes:
    """For each event, the position of its key's first row after it, or -1."""
    sides = (each.reset_index().sort_values("time", kind="stable") for each in (events, rows))
    joined = pd.merge_asof(*sides, on="time", by="key", direction="forward", allow_exact_matches=False)
    return np.asarray(joined.sort_values("index_x")["index_y"].fillna(-1), np.int64)


def _windows(events: pd.DataFrame, share: float) -> list[str | None]:
    """A few windows, from one that holds about two of a key's events to half of their span. `share` were sampled."""
    gaps = events.sort_values("time").groupby("key")["time"].diff()
    span = events["time"].max() - events["time"].min()
    gap = gaps[gaps > 0].median() * share if (gaps > 0).any() else span / 50
    lengths = [microseconds(each) for each in WINDOWS]
    last = max(int(np.searchsorted(lengths, min(span / 2, gap * _LONGEST_IN_GAPS), "right")) - 1, 2)
    first = min(int(np.searchsorted(lengths, 2 * gap)), last - 2)
    return [WINDOWS[each] for each in dict.fromkeys(np.linspace(first, last, _FIRST_WINDOWS).round().astype(int))]
