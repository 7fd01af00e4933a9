"""What a set's rows reach by declared keys, in up to two joins: columns of their own, and events.

Whatever is measured here, such as how far apart events are, is measured on the rows of the search and on the events
that those could have seen. So nothing that happens later, or to other keys, changes what is tried.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.analysis.discovery.definitions import Candidate, Namer
from featurestore.build.job import Job
from featurestore.build.ranking.columns import Codes, codes, sample, undictionary
from featurestore.definitions.binder import Binder
from featurestore.definitions.joins import look_up_other_sources
from featurestore.definitions.layout import SetLayout
from featurestore.definitions.source import SourceSettings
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
_MOST_EVENTS, _BYTES_PER_EVENT = 300_000, 2_000
MOST_GROUPS = 8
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
        for field, (values, rows, places) in self._sightings.items():
            sizes = np.bincount(places, minlength=len(values))
            sums = np.array([np.bincount(places, each[rows], len(values)) for each in residuals.T])
            # A value that most rows have seen tells as much by its absence.
            scores = np.square(sums).sum(axis=0) / (sizes * (1 - sizes / len(residuals)) + 5)
            best = np.argsort(-scores, kind="stable")[: max(count // 3, 1)]
            scored += [(scores[code], field, values[int(code)].as_py()) for code in best]
        return [(field, value) for _, field, value in sorted(scored, key=lambda each: -each[0])[:count]]

    def common_values(self, count: int) -> Iterator[tuple[Field, bool | int | str]]:
        """The commonest values of each category that has few."""
        for field, (values, _, places) in self._sightings.items():
            best = np.argsort(-np.bincount(places), kind="stable")[: count if len(values) <= 10 else 0]
            yield from ((field, values[int(code)].as_py()) for code in best)

    @cached_property
    def _sightings(self) -> dict[Field, tuple[pa.Array, Codes, Codes]]:
        """For each category, its values, and each distinct pair of a row and the code of a value that it sees."""
        found = {}
        for field, column in self.categories.items():
            if len(values := column.unique().drop_null()) > 1:
                places = pc.index_in(column, values).fill_null(-1).to_numpy()
                pairs = pd.unique((self.seen_by * len(values) + places)[places >= 0])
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
        usable, self._matchable, late = self._own_fields({self._find(name, [self.own])[1] for name in known})
        looked_up = self._looked_up(self.own, self._matchable)
        self._matchable += looked_up
        self.values = self._read(self.own, [*self._matchable, *filter(lambda each: each.is_category, late)], self._rows)
        # The categories that several rows share, with the row's own first.
        shared = [each for each in self._matchable if self._is_shared(each)]
        stand_ins = self._stand_ins(late, [each for each in shared if each.source == self.own][:MOST_GROUPS])
        self.groups = sorted([*shared, *stand_ins], key=lambda each: each.source != self.own)
        self.fields = [*usable, *stand_ins, *looked_up]
        # Those of the row's columns that together name a thing, as its key does.
        key = tuple(each for each in shared if each.source == self.own and each.column in self.source(self.own).key)
        self.keys = list(dict.fromkeys(filter(None, [key, *stand_ins.values()])))

    def second_lookups(self) -> Iterator[Field]:
        """The columns of the tables whose keys the rows have to look up first."""
        for source, by in self._joins():
            if any(each.source != self.own for each in by.values()) and self._can_look_up(source):
                yield from (self._lookup(field, by) for field in self._columns(source) if field.column not in by)

    def events(self) -> Iterator[Events]:
        """The events of each other source that the rows have the keys of."""
        for source, by in self._joins():
            if not self.source(source).time:
                if self._is_unique(source, list(by)):
                    continue
                if self.time and not self._untimed:
                    self.notes.append(
                        f"'{source.name}' has no `time`, so it may hold the future, and was not aggregated. "
                        "If it does not, pass --untimed."
                    )
                    continue
            columns = self._columns(source)
            looked_up = [each for each in self._looked_up(source, columns) if self.can_serve(source, [each.source])]
            fields = [each for each in (*columns, *looked_up) if each.column not in by]
            yield from self._events(source, by, fields or columns[:1])

    def own_events(self, by: Sequence[Field]) -> Iterator[Events]:
        """The earlier rows of the set's own source that agree with a row in some fields."""
        joined = {each.source for each in by} - {self.own}
        if self.time and not self.source(self.own).keys_of and self.can_serve(self.own, joined):
            keys = {each.candidate for each in self._matchable if each.is_key}
            fields = [each for each in self._columns(self.own) if each.is_number and each.candidate not in keys]
            names = [each.column if each.source == self.own else each.candidate.stem for each in by]
            yield from self._events(self.own, dict(zip(names, by, strict=True)), fields, by)

    def can_serve(self, events: Key, joined: Collection[Key]) -> bool:
        """Whether events can be `joined` to some sources online. Those of a live source can only to untimed ones."""
        return self.source(events).refresh != "live" or not any(self.source(each).time for each in joined)

    def source(self, key: Key) -> SourceSettings:
        return self.job.graph.source(key)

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

    def _own_fields(self, known: Collection[str | None]) -> tuple[list[Field], list[Field], list[Field]]:
        """The row's columns that features may be made of, that history may be matched by, and that may come late."""
        graph, settings, source = self.job.graph, self.layout.settings, self.source(self.own)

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
        is_late = source.available not in (None, source.time)
        if late := [each for each in fields if is_late and fold(each.column) not in {*vouched, *self._keys, *kept}]:
            fields = [each for each in fields if each not in late]
            self.notes.append(
                f"Rows of '{self.own.name}' are `available` after their time, so these were read only of earlier "
                f"rows: {listed((each.column for each in late), 20)}. Name those known in time with --known."
            )
        fields = [replace(each, is_key=True) if fold(each.column) in kept - vouched else each for each in fields]
        return [each for each in fields if fold(each.column) not in kept - vouched], fields, late

    def _stand_ins(self, late: Sequence[Field], known: Sequence[Field]) -> dict[Field, tuple[Field, ...]]:
        """For categories that may come late, their value in the last row that agrees in one or two `known` ones.

        Each is given with the fields that foretell it best, and only if they do so for most rows.
        """
        if not (late := [each for each in late if self._is_shared(each)]) or not known:
            return {}
        order = np.argsort(_instants(self._raw(self.own, [self.time or ""], self._rows)[0]), kind="stable")
        rows = pd.DataFrame({at: codes(self.values[each])[order] for at, each in enumerate(late)})
        groups = {
            by: group_numbers([self.values[each] for each in by])[order]
            for by in (*combinations(known, 1), *combinations(known, 2))
        }
        shares = [(rows.groupby(each).shift() == rows).mean() for each in groups.values()]
        found = {}
        for field, foretold in zip(late, np.transpose(shares), strict=True):
            if foretold.max() > 0.5:
                by = list(groups)[foretold.argmax()]
                settings = {"input": field.candidate.name, "by": [each.column for each in by], "agg": "last"}
                feature = self.namer.feature(f"last_{field.column}", [], transform="aggregate", **settings)
                last = replace(field, candidate=feature)
                self.values[last], found[last] = self.values[field], by
        return found

    def _columns(self, source: Key) -> list[Field]:
        settings, snapshot = self.source(source), self.job.snapshot_of(source)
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
        return field.is_category and 1 < len(self.values[field].unique()) <= len(self.values[field]) / 2

    def _joins(self) -> Iterator[tuple[Key, dict[str, Field]]]:
        """Each other source, by its own key if the rows have that, and else by theirs."""
        for source in self._others:
            theirs = {fold(name): name for name in self.job.snapshot_of(source).columns}
            ours = {fold(each.column): each for each in reversed(self._matchable) if each.source != source}
            for key in (self.source(source).key, self.source(self.own).key):
                if key and all(fold(name) in ours and fold(name) in theirs for name in key):
                    yield source, {theirs[fold(name)]: ours[fold(name)] for name in key}
                    break

    def _looked_up(self, rows: Key, fields: Sequence[Field]) -> list[Field]:
        """The columns of the sources that hold one row, or one at a time, for some of `fields`."""
        found, names = [], {fold(each.column) for each in fields}
        for source in self._others:
            settings = self.source(source)
            key = set(map(fold, settings.key))
            # Events that share a key are siblings, and say nothing of each other.
            is_sibling = rows != self.own and key == set(map(fold, self.source(rows).key))
            if source == rows or not key or not key <= names or is_sibling or not self._can_look_up(source):
                continue
            # The newest value of a column that the rows have too is seldom more than a stale copy of theirs.
            repeated = set(map(fold, self.job.snapshot_of(rows).columns)) if settings.time else key
            columns = [
                self._lookup(each)
                for each in self._columns(source)
                if fold(each.column) not in repeated and each.type not in TEMPORAL
            ]
            with suppress(DataError, DefinitionError):  # such as keys of another type
                self._read(rows, columns[:1], np.zeros(self.job.snapshot_of(rows).rows, bool))
                found += columns
        return found

    def _can_look_up(self, source: Key) -> bool:
        settings = self.source(source)
        if settings.time:  # a lookup of the label's source can find the very event that the label counts
            return source not in self.label_sources
        return bool(settings.key) and self._is_unique(source, settings.key)

    def _lookup(self, field: Field, by: dict[str, Field] | None = None) -> Field:
        stem, reads = f"{field.source.name}_{field.column}", [each.candidate for each in (by or {}).values()]
        matching = {name: each.candidate.stem for name, each in by.items()} if by else None
        settings = {"transform": "lookup", "input": field.candidate.name, "by": matching}
        return replace(field, candidate=self.namer.feature(stem, reads, self.source(field.source), **settings))

    def _is_unique(self, source: Key, names: Sequence[str]) -> bool:
        """By a sample, if the source is large. Should that miss a repeat, the lookup is refused when it is tried."""
        chosen = self._sample(np.ones(self.job.snapshot_of(source).rows, bool), len(names))
        keys = pa.table(self._raw(source, names, chosen), names=list(names)).drop_null()
        return len(np.unique(group_numbers(keys.columns))) == len(keys)

    def _sample(self, rows: Mask, width: int) -> Mask:
        return sample(rows, min(_MOST_EVENTS, self.job.backend.settings.memory_limit // _BYTES_PER_EVENT), width)

    def _events(
        self, source: Key, by: dict[str, Field], fields: list[Field], keys: Sequence[Field] = ()
    ) -> Iterator[Events]:
        """Nothing if no row has an event. `keys` stand for the names in `by`, if those are not all the source's own."""
        settings, (binder, engine) = self.source(source), self._open(source)
        theirs = [(each.source, each.column) for each in keys] or [(source, name) for name in by]
        theirs += [(source, name) for name in (settings.time, settings.available or settings.time) if name]
        columns = {str(at): binder.source_column(*each) for at, each in enumerate(theirs)}
        look_up_other_sources(binder, columns.values())
        ours = [self.values[each] for each in by.values()]
        row_times = _instants(self._raw(self.own, [self.time], self._rows)[0]) if self.time and settings.time else 1

        def read(mask: Mask | None) -> Iterator[pd.DataFrame]:
            """The key and times of events, a part at a time, since the source may not fit in memory."""
            for part in engine.frame.parts:
                table = undictionary(engine.rows(columns.values(), mask).collect(columns, [part]))
                time, available = map(_instants, table.columns[len(by) :]) if settings.time else (0, 0)
                key = _key_codes(ours, table.columns[: len(by)])
                yield pd.DataFrame({"key": key, "time": time, "known": np.maximum(time, available)})

        try:
            eligible = np.concatenate([(each.key >= 0) & (each.known < np.max(row_times)) for each in read(None)])
        except pa.ArrowException:  # the keys are of types that cannot match
            return
        if not eligible.any():
            return
        events = pd.concat(read(chosen := self._sample(eligible, len(fields))), ignore_index=True)
        windows = _windows(events, chosen.sum() / eligible.sum()) if settings.time else [None]
        seen_by = np.full(len(events), -1)
        if categories := [each for each in fields if each.is_category]:
            seen_by = _next_rows(events, pd.DataFrame({"key": _key_codes(ours, ours), "time": row_times}))
        chosen[chosen] = seen_by >= 0
        yield Events(source, by, fields, windows, self._read(source, categories, chosen), seen_by[seen_by >= 0])

    def _raw(self, source: Key, names: Sequence[str], rows: Mask) -> list[pa.ChunkedArray]:
        binder, engine = self._open(source)
        return list(undictionary(engine.collect([binder.source_column(source, name) for name in names], rows)).columns)

    def _read(self, rows: Key, fields: Sequence[Field], mask: Mask) -> dict[Field, pa.ChunkedArray]:
        if not fields:
            return {}
        binder, engine = self._open(rows)
        look_up_other_sources(binder, columns := [binder.source_column(each.source, each.column) for each in fields])
        # With no row chosen, one still shows whether the joins can be made.
        table = engine.subset(mask if mask.any() else np.arange(len(mask)) == 0, columns).collect(columns)
        return dict(zip(fields, undictionary(table[: np.count_nonzero(mask)]).columns, strict=True))

    def _open(self, source: Key) -> tuple[Binder, LocalEngine]:
        if source not in self._engines:
            job, binder = self.job, Binder(self.job.graph, self.job.snapshot_of, source)
            engine = LocalEngine(job.frame_of(source), binder.definitions, job.events_of, job.resources)
            self._engines[source] = binder, engine
        return self._engines[source]


def _instants(times: pa.ChunkedArray) -> Codes:
    """Microseconds since 1970. NULL is later than any time."""
    return np.asarray(conform(times, "timestamp").cast(pa.int64()).fill_null(np.iinfo(np.int64).max).to_numpy())


def _key_codes(ours: Sequence[pa.ChunkedArray], theirs: Sequence[pa.ChunkedArray]) -> Codes:
    """For each of `theirs`, the number of its key among the distinct keys in `ours`, or -1."""
    rows, events = np.zeros(len(ours[0]), np.int64), np.zeros(len(theirs[0]), np.int64)
    for own, other in zip(ours, theirs, strict=True):
        values = own.unique().drop_null()
        rows = rows * (len(values) + 2) + pc.index_in(own, values).fill_null(len(values)).to_numpy()
        events = events * (len(values) + 2) + pc.index_in(other, values).fill_null(len(values) + 1).to_numpy()
        rows, distinct = pd.factorize(rows)
        events = pd.Index(distinct).get_indexer(events)
    return events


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
