"""Answer `History` expressions for a frame of rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import BATCH_ROWS, Frame, Part
from featurestore.engine.history.appended import Asked, Extended, copy_to_extend
from featurestore.engine.history.cache import MissingError, SortCache
from featurestore.engine.history.events import SortedEvents
from featurestore.engine.history.kernel import Answer, Events, Piece, Query, Selection, SortedRows, Statistic, answer
from featurestore.engine.history.keys import bucket_of, can_match, first_keys, key_numbers, key_table, shown
from featurestore.engine.history.spill import Buckets, Reordering, Slice, gather, sort_within
from featurestore.engine.history.timing import Timing, complete_until, instants, with_completeness
from featurestore.engine.keys import first_of_each, group_numbers
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, counted, listed
from featurestore.expr.arrow import ARROW_TYPES, HIGHEST, LOWEST, Ints, Mask, take_rows
from featurestore.expr.batch import BatchProgram
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, identity
from featurestore.expr.plan import upstream
from featurestore.expr.serial import to_json

__all__ = [
    "EventsOf", "Found", "SortCache", "derived_in", "joins_among", "no_match", "read_history",
    "refuse_other_key_types", "sample_keys", "with_formulas",
]  # fmt: skip

# The snapshot of a source, by its `name@hash`.
EventsOf = Callable[[str], tuple[Frame, SortCache]]
# The rows that a thread answers at once, unless its events are many: few enough for the processor's cache.
_SHARE_ROWS = 2**16
# Some answers are put back in order a block of rows at a time. Each bucket leaves a slice in each, so they are few.
_BLOCK_ROWS = 2**16
_ENOUGH_BLOCKS = 16
# The more columns are answered at once, the fewer rows can be, and each share of the rows is a pass over the events.
_NODES_AT_ONCE = 64


@dataclass(frozen=True)
class Found:
    """A value for each row, by the name of each expression."""

    columns: pa.Table
    # The rows that saw no event. An aggregate does not see events whose value is NULL; a lookup does.
    empty: dict[str, Mask]
    # Whether any row's key is in the source at all.
    matched: bool


def read_history(
    nodes: Mapping[str, History],
    rows: Frame,
    events: Frame,
    cache: SortCache,
    resources: Resources,
    events_of: EventsOf | None = None,
) -> Found:
    """Compute `nodes`, which share their source, keys and arguments. `events` is that source's snapshot.

    A join of joins reads its other sources from `events_of`, unless `events` already has the derived columns.
    """
    source = _Source(derived_in(nodes.values()), events, cache, events_of, resources)
    if not _can_join(node := next(iter(nodes.values()))):
        refuse_other_key_types(node, rows, source.frame_with(node.keys))
    _keep_freed_memory(resources)
    on_disk = 8 * len(nodes) * len(rows) > resources.memory_limit // 4
    turns = _in_turns(with_completeness(nodes, partial(complete_until, events=events)))
    found = [_run(partial(_Join, turn, rows, resources, on_disk), source) for turn in turns]
    columns = {name: each.columns[name] for each in found for name in each.columns.column_names}
    empty = {name: mask for each in found for name, mask in each.empty.items()}
    return Found(pa.table({name: columns[name] for name in nodes}), empty, found[0].matched)


def _keep_freed_memory(resources: Resources) -> None:
    """Have the C allocator reuse one bucket's arrays for the next, instead of faulting in new pages for each.

    glibc gives freed memory back to the system once it exceeds twice the largest block that was ever freed. The block
    that is freed here is never touched, so it costs nothing.
    """
    np.empty(min(resources.thread_memory // 8, 2**24), np.uint8)


def _in_turns(nodes: Mapping[str, History]) -> Iterator[dict[str, History]]:
    """A few nodes at a time. The aggregates of one value and window stay together, since they share their work."""
    alike: dict[object, dict[str, History]] = defaultdict(dict)
    for name, node in nodes.items():
        alike[identity(node.value), identity(node.where), Timing.of(node), node.window][name] = node
    turn: dict[str, History] = {}
    for group in alike.values():
        if len(turn) >= _NODES_AT_ONCE:
            yield turn
            turn = {}
        turn |= group
    yield turn


def _run(join: Callable[["_Source"], "_Join"], source: "_Source") -> Found:
    """A cache that cannot be written, or that is emptied while it is being read, is done without."""
    with suppress(MissingError, OSError):
        with suppress(MissingError):
            return join(source).run(afresh=False)
        return join(source).run(afresh=True)
    return join(replace(source, stored_cache=replace(source.stored_cache, folder=None))).run(afresh=True)


def joins_among(ids: Iterable[str], definitions: Mapping[str, Expr]) -> list[dict[str, History]]:
    """The columns of history among `ids`, in groups that one join answers, each after those that give it a key."""
    joins: dict[object, dict[str, History]] = defaultdict(dict)
    for id in ids:
        if isinstance(node := definitions.get(id), History):
            joins[node.source, tuple(read.id for read in (*node.keys, *node.row_columns))][id] = node

    def joins_behind(nodes: dict[str, History]) -> int:
        reads = upstream(next(iter(nodes.values())).args, definitions)
        return sum(isinstance(definitions.get(id), History) for id in reads)

    return sorted(joins.values(), key=joins_behind)


def derived_in(nodes: Iterable[History]) -> dict[str, Expr]:
    """The definitions of all the columns that some nodes of one source derive for its events."""
    return {id: expr for node in nodes for id, expr in node.derived.items()}


def with_formulas(
    frame: Frame, columns: Iterable[Column], definitions: Mapping[str, Expr], resources: Resources
) -> Frame:
    """The frame with those of `columns` that it lacks. It must have whatever history they read."""
    if not (missing := {column.id: column for column in columns if column.id not in frame}):
        return frame
    formulas = {id: expr for id, expr in definitions.items() if id not in frame}
    return frame.attach(Rows(frame, formulas, resources).collect(missing))


def refuse_other_key_types(node: History, rows: Frame, events: Frame) -> None:
    for own, other in zip(node.row_keys, node.keys, strict=True):
        if not can_match(own.type, other.type):
            raise DataError(
                f"the rows' key is {own.type} and that of source '{node.source}' is {other.type}, so they cannot be "
                f"compared: {sample_keys(node, rows, events)}. Give them one type with `types`."
            )


def no_match(node: History, rows: Frame, events: Frame) -> DataError:
    return DataError(f"no row's key is in the source that it is joined to: {sample_keys(node, rows, events)}.")


def sample_keys(node: History, rows: Frame, events: Frame) -> str:
    """A clause that shows a few keys from each side of the join that has its keys at hand."""

    def sample(frame: Frame, keys: Sequence[Column]) -> str:
        return listed(first_keys(frame, keys)) or "none" if all(key.id in frame for key in keys) else "computed ones"

    own, other = sample(rows, node.row_keys), sample(events, node.keys)
    return f"the rows have keys such as {own}, and '{node.source}' has {other}"


def _can_join(node: History) -> bool:
    return all(can_match(own.type, other.type) for own, other in zip(node.row_keys, node.keys, strict=True))


@dataclass
class _Source:
    """A source's rows. Derived columns are computed only when the cache lacks them, and then once."""

    derived: Mapping[str, Expr]
    frame: Frame
    stored_cache: SortCache
    events_of: EventsOf | None
    resources: Resources
    # Whether it is an error for a hop to match no key. Some of a source's files may well have none that matches.
    must_match: bool = True

    def __post_init__(self) -> None:
        self._extended = self.frame

    @property
    def cache(self) -> SortCache:
        """What is derived from rows that are not worth caching is not worth it either."""
        lasts = all(cache.folder for cache in self._caches_behind(self.derived))
        return self.stored_cache if lasts else replace(self.stored_cache, folder=None)

    def identify(self, column: Column) -> object:
        if column.id in self.frame or column.id not in self.derived:
            return self.frame.stored.get(column.id, (column.id, column.type))
        ids = sorted(upstream([column], self.derived).keys() & self.derived.keys())
        definitions = [to_json(self.derived[id], lambda table: repr(table.rows.to_pydict())) for id in ids]
        return [column.id, definitions, [cache.snapshot_id for cache in self._caches_behind(ids)]]

    def frame_with(self, columns: Sequence[Column]) -> Frame:
        frame = self._extended
        for nodes in joins_among(
            [id for id in upstream(columns, self._missing(frame)) if id not in frame], self.derived
        ):
            assert self.events_of
            node = next(iter(nodes.values()))
            rows = with_formulas(frame, node.row_columns, self.derived, self.resources)
            events, cache = self.events_of(node.source)
            found = read_history(nodes, rows, events, cache, self.resources, self.events_of)
            if self.must_match and len(rows) and not found.matched:
                raise no_match(node, rows, events)
            frame = rows.attach(found.columns)
        self._extended = with_formulas(frame, columns, self.derived, self.resources)
        return self._extended

    def between(self, start: int, stop: int, cache: SortCache) -> Self:
        return replace(self, frame=self.frame.between(start, stop), stored_cache=cache, must_match=False)

    def _missing(self, frame: Frame) -> dict[str, Expr]:
        return {id: expr for id, expr in self.derived.items() if id not in frame}

    def _caches_behind(self, ids: Iterable[str]) -> list[SortCache]:
        joins = [node for id in ids if id not in self.frame and isinstance(node := self.derived[id], History)]
        sources = sorted({hop.source for node in joins for hop in node.hops()})
        return [self.events_of(source)[1] for source in sources] if self.events_of else []


class _Join:
    """Deals the rows to the events' buckets, answers a share of a bucket at a time, and restores the rows' order."""

    def __init__(
        self, nodes: Mapping[str, History], rows: Frame, resources: Resources, on_disk: bool, source: _Source
    ) -> None:
        self._nodes, self._rows, self._resources, self._on_disk = nodes, rows, resources, on_disk
        self._node = node = next(iter(nodes.values()))
        self._inputs: dict[str, Expr] = {}
        self._queries = {name: self._query(each) for name, each in nodes.items()}
        self._id = [self._name(column) for column in node.id] if node.row_id else []
        # Queries that differ only in their statistic leave the same rows empty, so one stands for them all.
        alike = {(query.selection, query.window): query for query in self._queries.values()}
        empty = self._empty = {query: np.zeros(len(rows), bool) for query in alike.values()}
        self._empty_of = {name: empty[alike[query.selection, query.window]] for name, query in self._queries.items()}
        formulas = {name: expr for name, expr in self._inputs.items() if not isinstance(expr, Column)}
        self._program = BatchProgram(formulas)
        self._types = {name: ARROW_TYPES[expr.type] for name, expr in self._inputs.items()}
        self._columns = [column for expr in self._inputs.values() for column in expr.columns()]
        self._events = SortedEvents(node, self._columns, source, resources)
        self._most_rows = max(self._events.piece_size * 8 // (len(nodes) + 16), 1)

    def _query(self, node: History) -> Query:
        where, valid_to = (self._name(expr) if expr else None for expr in (node.where, node.valid_to))
        awaits = tuple(dict.fromkeys(map(Timing.of, node.outcomes_read)))
        selection = Selection(self._name(node.value), where, valid_to, Timing.of(node), awaits)
        return Query(
            selection, node.window if node.time else None, Statistic(node.agg, node.q, node.nth, node.half_life)
        )

    def _name(self, expr: Expr) -> str:
        name = f"column {expr.id}" if isinstance(expr, Column) else f"formula {id(expr)}"
        self._inputs[name] = expr
        return name

    def run(self, afresh: bool) -> Found:
        if self._node.time and not afresh and (copy := copy_to_extend(self._events, len(self._rows))):
            source = self._events.source
            self._events = Extended(self._node, self._columns, source, copy, self._asked(), self._resources)
        self._events.prepare(afresh)
        if not self._node.time and any(node.agg == "lookup" for node in self._nodes.values()):
            self._refuse_duplicates()
        if not len(self._rows):
            columns = pa.table({name: pa.array([], ARROW_TYPES[node.type]) for name, node in self._nodes.items()})
            return Found(columns, self._empty_of, matched=False)
        columns, matched = self._broadcast() if self._is_small_table() else self._merge()
        return Found(columns, self._empty_of, matched)

    def _asked(self) -> Asked:
        node = self._node
        rows = Rows(self._rows, {}, self._resources).collect({each.id: each for each in node.row_columns})
        keys, times = key_table(rows, node.row_keys, node.keys), self._times(rows)
        # No rule gives a later row an earlier bound.
        earliest, latest = times.min(initial=HIGHEST, keepdims=True), times.max(initial=LOWEST, keepdims=True)
        reaches = {(query.selection.timing, query.window) for query in self._queries.values()}
        start = min(LOWEST if window is None else timing.start(earliest, window)[0] for timing, window in reaches)
        end = max(timing.end(latest)[0] for timing, _ in reaches)
        return Asked(keys.filter(first_of_each(group_numbers(keys.columns))), int(start), int(end))

    def _is_small_table(self) -> bool:
        """Whether the source has no time, and so few keys that answering each once is quicker than sorting the rows."""
        if self._node.time or self._events.buckets > 1:
            return False
        return bool(self._events.keys(0)[0].num_rows < min(len(self._rows), self._most_rows))

    def _broadcast(self) -> tuple[pa.Table, bool]:
        """Answer each key of the source, and one that it lacks. Then give each row the answer for its key."""
        node, (keys, _) = self._node, self._events.keys(0)
        asking = pa.concat_tables([keys, pa.Table.from_pylist([{}], keys.schema)])
        found, _ = self._ask(0, asking.append_column("time", [self._times(asking)]))
        by_key, matches = pa.table({name: found[query].values for name, query in self._queries.items()}), []

        def spread(scanned: tuple[int, pa.Table]) -> pa.Table:
            start, batch = scanned
            numbers = key_numbers(keys, key_table(batch, node.row_keys, node.keys))
            matches.append(bool((numbers < len(keys)).any()))
            for query, empty in self._empty.items():
                empty[start : start + len(numbers)] = found[query].empty.take(numbers)
            return pa.table(take_rows(by_key, numbers))

        batches = self._rows.scan(list(dict.fromkeys(key.id for key in node.row_keys)))
        is_large = by_key.nbytes / len(by_key) * len(self._rows) > self._resources.memory_limit // 4
        columns = gather(self._resources.budget.map_ahead(spread, batches), is_large or self._on_disk, self._resources)
        return columns, any(matches)

    def _merge(self) -> tuple[pa.Table, bool]:
        resources, size = self._resources, len(self._rows)
        types = {name: ARROW_TYPES[node.type] for name, node in self._nodes.items()}
        block_rows = min(max(_BLOCK_ROWS, size // _ENOUGH_BLOCKS), self._most_rows)
        with Reordering(types, size, block_rows, self._on_disk, resources) as answers:
            with Buckets(self._events.buckets, resources) as asking:
                resources.map(partial(self._deal, asking), self._rows.parts)
                shares = sorted(self._shares(asking), key=lambda share: -asking.rows(share[0]))
                matched = any(resources.map(lambda share: self._answer(*share, asking, answers), shares))
            return pa.table(answers.columns()), matched

    def _refuse_duplicates(self) -> None:
        repeated, samples = 0, list[str]()
        for bucket in range(self._events.buckets):
            keys, sizes = self._events.keys(bucket)
            repeats = keys.filter(sizes > 1)
            repeated, samples = repeated + repeats.num_rows, samples + shown(repeats.slice(0, 3))
        if repeated:
            raise DataError(
                f"source '{self._node.source}' has no `time`, so a lookup needs one row for each key, but it repeats "
                f"{counted(repeated, 'key')}, such as {listed(samples[:3])}. Declare its `time`, or use `aggregate`."
            )

    def _times(self, rows: pa.Table) -> Ints:
        """The rows' times. The events of an untimed source are all at time 0, so rows ask at time 1."""
        node = self._node
        return instants(rows[node.row_time.id], node.clock.row_zone) if node.row_time else np.ones(len(rows), np.int64)

    def _deal(self, asking: Buckets, part: Part) -> None:
        node, step = self._node, min(self._most_rows, _SHARE_ROWS * self._events.buckets)

        def deal(scanned: tuple[int, pa.Table]) -> None:
            start, batch = scanned
            table = key_table(batch, node.row_keys, node.keys)
            buckets = bucket_of(table, self._events.buckets, self._resources)
            table = table.append_column("time", [self._times(batch)])
            table = table.append_column("row", [np.arange(start, start + len(batch))])
            if self._id:
                for name, id in zip(self._id, key_table(batch, node.row_id, node.id).columns, strict=True):
                    table = table.append_column(name, id)
            for at in range(0, len(batch), step):
                asking.add(table.slice(at, step), buckets[at : at + step], rank=start)

        batches = self._rows.scan(list(dict.fromkeys(column.id for column in node.row_columns)), part)
        list(self._resources.budget.map_ahead(deal, batches) if len(self._rows) > BATCH_ROWS else map(deal, batches))

    def _shares(self, asking: Buckets) -> Iterator[tuple[int, list[Slice]]]:
        """Each bucket's rows, in shares that a thread can hold. Each share costs a pass over the bucket's events."""
        for bucket in range(self._events.buckets):
            events = self._events.keys(bucket)[1].sum() if asking.rows(bucket) > _SHARE_ROWS else 0
            most, share, rows = min(max(_SHARE_ROWS, events // 2), self._most_rows), list[Slice](), 0
            for piece in asking.slices(bucket):
                if share and rows + piece.rows > most:
                    yield bucket, share
                    share, rows = [], 0
                share.append(piece)
                rows += piece.rows
            if share:
                yield bucket, share

    def _answer(self, bucket: int, share: Sequence[Slice], asking: Buckets, answers: Reordering) -> bool:
        """Answer some rows of one bucket, and tell whether it holds any of their keys."""
        table = pa.concat_tables(asking.read(share))
        found, rows = self._ask(bucket, table)
        positions = table["row"].to_numpy().take(rows.order)
        answers.add({name: found[query].values for name, query in self._queries.items()}, positions)
        for query, empty in self._empty.items():
            empty[positions.compress(found[query].empty)] = True
        return rows.matched

    def _ask(self, bucket: int, asking: pa.Table) -> tuple[dict[Query, Answer], SortedRows]:
        """The answers for some rows of one bucket, and the order that they are in."""
        keys, sizes = self._events.keys(bucket)
        events = Events(keys, self._types, lambda: map(self._evaluate, self._events.pieces(bucket, sizes.sum())))
        id = asking.select(self._id) if self._id else None
        rows = SortedRows(asking.select(keys.column_names), asking["time"].to_numpy(), id, events)
        sort = partial(sort_within, most=self._events.piece_size, resources=self._resources)
        return answer(self._queries.values(), rows, events, sort), rows

    def _evaluate(self, piece: Piece) -> Piece:
        columns = {name: piece.columns[expr.id] for name, expr in self._inputs.items() if isinstance(expr, Column)}
        computed = self._program.run(piece.columns, lambda: self._resources.cursor)
        columns |= {name: computed[name].cast(self._types[name]) for name in computed.column_names}
        return replace(piece, columns=pa.table(columns))
