"""Answer `History` expressions for a frame of rows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame, Part
from featurestore.engine.history.cache import MissingError, SortCache
from featurestore.engine.history.events import SortedEvents
from featurestore.engine.history.kernel import Askers, Events, Piece, Question, Subject, answer
from featurestore.engine.history.keys import bucket_of, can_match, first_keys, key_table, microseconds, shown
from featurestore.engine.history.spill import Buckets, Slice, sort_within
from featurestore.engine.resources import Resources
from featurestore.engine.streams import map_stream, write_stream
from featurestore.errors import DataError, counted, listed
from featurestore.expr.arrow import ARROW_TYPES, Mask, take_rows
from featurestore.expr.batch import BatchProgram
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr

__all__ = ["Found", "SortCache", "read_history", "sample_keys"]

# Answers are put back in order a block of rows at a time. Each bucket leaves a slice in each block, so they are few.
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


def read_history(
    nodes: Mapping[str, History], rows: Frame, events: Frame, cache: SortCache, resources: Resources
) -> Found:
    """Compute `nodes`, which share their source, keys, times and arguments. `events` is that source's snapshot."""
    node = next(iter(nodes.values()))
    for own, other in zip(_row_keys(node), node.keys, strict=True):
        if not can_match(own.type, other.type):
            raise DataError(
                f"the rows' key is {own.type} and that of source '{node.source}' is {other.type}, so they cannot be "
                f"compared: {sample_keys(node, rows, events)}. Give them one type with `types`."
            )
    join = partial(_Join, nodes, rows, events, resources)
    # A cache that cannot be written, or that is emptied while it is being read, is done without.
    with suppress(MissingError, OSError):
        with suppress(MissingError):
            return join(cache).run(afresh=False)
        return join(cache).run(afresh=True)
    return join(replace(cache, folder=None)).run(afresh=True)


def sample_keys(node: History, rows: Frame, events: Frame) -> str:
    """A clause that shows a few keys from both sides of the join."""
    own, other = (listed(keys) or "none" for keys in (first_keys(rows, _row_keys(node)), first_keys(events, node.keys)))
    return f"the rows have keys such as {own}, and '{node.source}' has {other}"


def _row_keys(node: History) -> list[Column]:
    return [arg for arg in node.args[: len(node.keys)] if isinstance(arg, Column)]


class _Join:
    """Deals the rows to the events' buckets, answers a share of a bucket at a time, and restores the rows' order."""

    def __init__(
        self, nodes: Mapping[str, History], rows: Frame, events: Frame, resources: Resources, cache: SortCache
    ) -> None:
        self._nodes, self._rows, self._resources = nodes, rows, resources
        self._node = next(iter(nodes.values()))
        self._inputs: dict[str, Expr] = {}
        self._questions = {name: self._question(node) for name, node in nodes.items()}
        # Questions that differ only in their aggregate leave the same rows empty.
        self._masks = {question: f"{question.subject} {question.window}" for question in self._questions.values()}
        formulas = {name: expr for name, expr in self._inputs.items() if not isinstance(expr, Column)}
        self._program = BatchProgram(formulas)
        self._types = {name: ARROW_TYPES[expr.type] for name, expr in self._inputs.items()}
        columns = [column for expr in self._inputs.values() for column in expr.columns()]
        self._events = SortedEvents(self._node, columns, events, cache, resources)
        self._most_rows = max(self._events.piece_size * 8 // (len(nodes) + 16), 1)
        self._block_rows = min(max(_BLOCK_ROWS, len(rows) // _ENOUGH_BLOCKS), self._most_rows)

    def _question(self, node: History) -> Question:
        where = self._name(node.where) if node.where else None
        subject = Subject(self._name(node.value), where, node.agg == "lookup")
        return Question(subject, node.agg, node.window if node.time else None, node.q)

    def _name(self, expr: Expr) -> str:
        name = f"column {expr.id}" if isinstance(expr, Column) else f"formula {id(expr)}"
        self._inputs[name] = expr
        return name

    def run(self, afresh: bool) -> Found:
        resources, blocks = self._resources, range(-(-len(self._rows) // self._block_rows))
        self._events.prepare(afresh)
        if not self._node.time and any(node.agg == "lookup" for node in self._nodes.values()):
            self._refuse_duplicates()
        if not blocks:
            columns = pa.table({name: pa.array([], ARROW_TYPES[node.type]) for name, node in self._nodes.items()})
            return Found(columns, {name: np.zeros(0, bool) for name in self._nodes}, matched=False)
        with Buckets(len(blocks), resources) as answers:
            with Buckets(self._events.buckets, resources) as asking:
                resources.map(partial(self._deal, asking), self._rows.parts)
                shares = sorted(self._shares(asking), key=lambda share: -asking.rows(share[0]))
                matched = any(resources.map(lambda share: self._answer(*share, asking, answers), shares))
            table = self._collect(answers, blocks)
        masks = {name: table[name].to_numpy() for name in set(self._masks.values())}
        columns = table.select(range(len(self._nodes))).rename_columns(list(self._nodes))
        return Found(columns, {name: masks[self._masks[asked]] for name, asked in self._questions.items()}, matched)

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

    def _deal(self, asking: Buckets, part: Part) -> None:
        node = self._node
        ids = [arg.id for arg in node.args if isinstance(arg, Column)]
        for start, batch in self._rows.scan(list(dict.fromkeys(ids)), part):
            keys = key_table(batch, _row_keys(node), node.keys)
            buckets = bucket_of(keys, self._events.buckets, self._resources)
            # The events of an untimed source are all at time 0.
            time = microseconds(batch[ids[-1]]) if node.time else np.ones(len(batch), np.int64)
            table = keys.append_column("time", [time]).append_column("row", [np.arange(start, start + len(batch))])
            for at in range(0, len(batch), self._most_rows):
                asking.add(table.slice(at, self._most_rows), buckets[at : at + self._most_rows])

    def _shares(self, asking: Buckets) -> Iterator[tuple[int, list[Slice]]]:
        """Each bucket's rows, in as few shares as a thread can hold."""
        for bucket in range(self._events.buckets):
            share, rows = list[Slice](), 0
            for piece in asking.slices(bucket):
                if rows + piece.rows > self._most_rows:
                    yield bucket, share
                    share, rows = [], 0
                share.append(piece)
                rows += piece.rows
            if share:
                yield bucket, share

    def _answer(self, bucket: int, share: Sequence[Slice], asking: Buckets, answers: Buckets) -> bool:
        """Answer some rows of one bucket, and tell whether it holds any of their keys."""
        keys, sizes = self._events.keys(bucket)
        events = Events(keys, self._types, lambda: map(self._evaluate, self._events.pieces(bucket, sizes.sum())))
        table = pa.concat_tables(asking.read(share))
        rows = Askers(table.select(keys.column_names), table["time"].to_numpy(), events)
        sort = partial(sort_within, most=self._events.piece_size, resources=self._resources)
        found = answer(self._questions.values(), rows, events, sort)
        positions = table["row"].to_numpy()[rows.order]
        values = {str(number): found[question].values for number, question in enumerate(self._questions.values())}
        masks = {name: found[question].empty for question, name in self._masks.items()}
        answers.add(pa.table({**values, **masks, "row": positions}), positions // self._block_rows)
        return rows.matched

    def _evaluate(self, piece: Piece) -> Piece:
        columns = {name: piece.columns[expr.id] for name, expr in self._inputs.items() if isinstance(expr, Column)}
        computed = self._program.run(piece.columns, self._resources.cursor if self._program.uses_sql else None)
        columns |= {name: computed[name].cast(self._types[name]) for name in computed.column_names}
        return replace(piece, columns=pa.table(columns))

    def _collect(self, answers: Buckets, blocks: range) -> pa.Table:
        """The answers in the rows' order: on disk, if they were too many to keep in memory."""

        def restore(block: int) -> pa.Table:
            table = pa.concat_tables(answers.read(answers.slices(block)))
            order = np.empty(table.num_rows, np.int64)
            order[table["row"].to_numpy() - block * self._block_rows] = np.arange(table.num_rows)
            return pa.table(take_rows(table.drop_columns("row"), order))

        if not answers.spilled:
            return pa.concat_tables(self._resources.map(restore, blocks))
        write_stream(path := self._resources.new_path(), map(restore, blocks))
        return map_stream(path)
