"""One join of a frame of rows to a source's sorted events, on all threads and within the memory limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import BATCH_ROWS, Frame, Part
from featurestore.engine.history.appended import Asked, Extended, copy_to_extend
from featurestore.engine.history.events import SortedEvents, Source
from featurestore.engine.history.kernel import Answer, Events, Piece, Query, Selection, SortedRows, Statistic, answer
from featurestore.engine.history.keys import bucket_of, key_numbers, key_table, shown
from featurestore.engine.history.spill import Buckets, Reordering, Slice, gather, sort_within
from featurestore.engine.history.timing import Timing, instants
from featurestore.engine.keys import first_of_each, group_numbers
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, counted, listed
from featurestore.expr.arrow import ARROW_TYPES, HIGHEST, LOWEST, Ints, Mask, take_rows
from featurestore.expr.batch import BatchProgram
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr

# The rows that a thread answers at once, unless its events are many: few enough for the processor's cache.
_SHARE_ROWS = 2**16
# Some answers are put back in order a block of rows at a time. Each bucket leaves a slice in each, so they are few.
_BLOCK_ROWS = 2**16
_ENOUGH_BLOCKS = 16


@dataclass(frozen=True)
class Found:
    """A value for each row, by the name of each expression."""

    columns: pa.Table
    # The rows that saw no event. An aggregate does not see events whose value is NULL; a lookup does.
    empty: dict[str, Mask]
    # Whether any row's key is in the source at all.
    matched: bool


class BucketJoin:
    """Deals the rows to the events' buckets, answers a share of a bucket at a time, and restores the rows' order."""

    def __init__(
        self, nodes: Mapping[str, History], rows: Frame, resources: Resources, on_disk: bool, source: Source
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
        has_idle_threads = len(self._rows) > BATCH_ROWS and len(self._rows.parts) < self._resources.threads
        list(self._resources.budget.map_ahead(deal, batches) if has_idle_threads else map(deal, batches))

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
