"""The local engine: a frame that gains, when they are first read, the columns that need all of its rows at once."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.engine.answers import answer, reads_of
from featurestore.engine.fill import fill
from featurestore.engine.frame import Frame, blank
from featurestore.engine.history.order import stable_order
from featurestore.engine.history.read import EventsOf, joins_among, no_match, read_history, with_formulas
from featurestore.engine.keys import SortedCodes
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.expr import call
from featurestore.expr.arrow import Mask, flags, masked, take, whole
from featurestore.expr.history import History
from featurestore.expr.keys import comparable
from featurestore.expr.nodes import DRAW, NUMERIC, Column, Element, Expr, Fill, Invoke, Type, column, identity
from featurestore.expr.plan import upstream
from featurestore.transforms.needs import Grouped, Need

T = TypeVar("T")
# For each row of the source, its position in `SPLITS`, or OUT if it is not in the set.
Splits = NDArray[np.int8]
OUT, TRAIN, VALIDATION, TEST = -1, 0, 1, 2
# Work on the rows of one partition. It may be sent to another machine, so it holds little. It evaluates only the
# `reads` that are given with it.
Work = Callable[["LocalEngine"], T]
_SHORT_CHAIN = 2  # a feature and the column that it reads
_ROWS_WORTH_KEEPING = 2**17
_MISSING = "#missing "
# Before the id of a column of history, it names the column that flags the rows which found nothing.
EMPTY = "#empty "


class Recalled(NamedTuple):
    """History that need not be joined again: for the flagged `rows`, in order, each id's values and `EMPTY` flags."""

    rows: Mask
    columns: pa.Table


class LocalEngine:
    """The `Engine` for rows on this machine. It is also what the Spark engine hands to the work in each of its tasks.

    `definitions` may grow while it is in use. With `must_match`, a join that finds no key at all is an error.
    """

    def __init__(
        self,
        frame: Frame,
        definitions: Mapping[str, Expr],
        events_of: EventsOf,
        resources: Resources,
        *,
        must_match: bool = False,
    ) -> None:
        self.frame = frame
        self.definitions = definitions
        self.resources = resources
        self.splits: Splits = np.zeros(len(frame), np.int8)
        # The position of the first row in its source.
        self.start = 0
        # For each column of history that has been computed, the rows that found nothing.
        self.found_nothing: dict[str, Mask] = {}
        # Set it to have each join start from the answers that are already known.
        self.recall: Callable[[LocalEngine, Mapping[str, History]], Recalled | None] | None = None
        # The ids of the columns that `_keep_chain_ends` has attached.
        self._ends: set[str] = set()
        self._gaps: set[str] = set()
        self._events_of = events_of
        self._must_match = must_match
        self._draws: Callable[[], NDArray[np.int32]] | None = None

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def sizes(self) -> list[int]:
        return [int(np.count_nonzero(self.splits == split)) for split in (TRAIN, VALIDATION, TEST)]

    def divide(self, splits: Splits, draws: Callable[[], NDArray[np.int32]] | None) -> None:
        """Set each row's split. Columns that depended on the last division are forgotten."""
        self.frame = self.frame.without(resting_on_splits(self.definitions) | self._ends | self._gaps)
        self.splits, self._draws = splits, draws

    def rows(self, exprs: Iterable[Expr], mask: Mask | None = None) -> Rows:
        """Rows on which `exprs` can be evaluated."""
        self._provide(list(exprs))
        computed = {id: expr for id, expr in self.definitions.items() if id not in self.frame}
        return Rows(self.frame, computed, self.resources, None if mask is None or mask.all() else mask)

    def members(self, exprs: Iterable[Expr]) -> Rows:
        return self.rows(exprs, self.splits != OUT)

    def train(self, exprs: Iterable[Expr]) -> Rows:
        return self.rows(exprs, self.splits == TRAIN)

    def collect(self, exprs: Iterable[Expr], mask: Mask | None = None) -> pa.Table:
        outputs = {str(position): expr for position, expr in enumerate(exprs)}
        return self.rows(outputs.values(), mask).collect(outputs)

    def subset(self, chosen: Mask, exprs: Iterable[Expr]) -> LocalEngine:
        """An engine on a copy of the `chosen` rows, for `exprs` that give each row a value whatever the others are."""
        inputs = {id: each for id, each in upstream(exprs, self.definitions).items() if id in self.frame}
        parts = [part for part in self.frame.parts if chosen[part.start : part.stop].any()]
        rows = Rows(self.frame if parts else self.frame.between(0, 0), {}, self.resources, chosen if parts else None)
        table = rows.collect(inputs, parts) if inputs else blank(len(rows))
        engine = LocalEngine(Frame.of_table(table), self.definitions, self._events_of, self.resources)
        engine.found_nothing = {id: empty[chosen] for id, empty in self.found_nothing.items() if id in inputs}
        return engine

    def holds(self, condition: Expr) -> Mask:
        """The rows of the set where the condition is true."""
        holds: Mask = self.collect([condition])[0].fill_null(False).to_numpy() & (self.splits != OUT)
        return holds

    def is_missing(self, each: Column) -> Expr:
        """Where a column is NULL. If that is remembered, the column need not be computed again."""
        remembered = column(_MISSING + each.id, "bool")
        return remembered if remembered.id in self.frame else call("is_null", each)

    def finds_nothing(self, id: str) -> Column:
        """Where a column of history, which has been computed, found nothing."""
        if EMPTY + id not in self.frame:
            self.frame = self.frame.attach(pa.table({EMPTY + id: _as_arrow(self.found_nothing[id])}))
        return column(EMPTY + id, "bool")

    def fill(self, node: Fill) -> pa.ChunkedArray:
        return fill(node, self.collect(node.args), self.splits)

    def each(self, work: Work[T], reads: Iterable[Expr]) -> list[T]:
        return [work(self)]

    def assign(self, work: Work[Splits], reads: Iterable[Expr]) -> None:
        self.divide(work(self), self._draws)

    def set_draws(self, work: Work[NDArray[np.int32]], reads: Iterable[Expr]) -> None:
        self.divide(self.splits, partial(work, self))

    def by_key(self, keys: Sequence[Column], work: Work[pa.Array], type: Type, reads: Sequence[Column] = ()) -> Column:
        return self._attach(work(self), type)

    def row_numbers(self, work: Work[pa.Table], types: Sequence[Type], reads: Iterable[Expr]) -> Column:
        order = stable_order(*map(_in_order, work(self).columns))
        return self._attach(pc.inverse_permutation(order), "int")

    def nth_smallest(self, work: Work[NDArray[np.int64]], reads: Iterable[Expr], rank: int) -> int:
        return int(np.partition(work(self), rank)[rank])

    def answer(self, needs: Sequence[Need], reads: Iterable[Expr]) -> list[Any]:
        self._keep_chain_ends(list(reads))
        self._keep_inputs(needs)
        return answer(needs, self.train([expr for need in needs for expr in reads_of(need)]))

    def gather(self, step: str, columns: Sequence[Column]) -> Rows:
        return self.train([DRAW, *columns])

    def check_fits_on_driver(self, step: str, values: int) -> None:
        """Every step runs here, within limits of its own."""

    def _keep_chain_ends(self, reads: list[Expr]) -> None:
        """Keep the ends of chains, and where each link is NULL, or every later pass would start from the top again."""
        self._provide(reads)
        computed = {id: expr for id, expr in self.definitions.items() if id not in self.frame}
        ends, links = dict[str, Expr](), dict[str, Column]()
        for read in (read for expr in reads for read in expr.columns() if read.id in computed):
            chain = upstream([read], computed)
            # It would be computed for every row, and a user's function need only accept the set's.
            is_costly = len(chain) > _SHORT_CHAIN or isinstance(computed[read.id], Element)
            if is_costly and not any(isinstance(computed.get(id), Invoke) for id in chain):
                ends[read.id] = read
                links |= chain
        if ends and len(ends) * len(self) * 8 <= self.resources.memory_limit // 8:
            gaps = {_MISSING + id: call("is_null", link) for id, link in links.items()}
            values = self.rows([]).collect(ends | gaps)
            self.frame = self.frame.without(self._ends).attach(values)
            self._ends, self._gaps = set(ends), self._gaps | gaps.keys()

    def _keep_inputs(self, needs: Sequence[Need]) -> None:
        """Keep in memory the stored columns that a fit reads, if they are few, since applying it reads them again.

        Keys come first, and are kept as codes, which also spares hashing them again.
        """
        if len(self) < _ROWS_WORTH_KEEPING:
            return
        frame, computed = self.frame, {id: expr for id, expr in self.definitions.items() if id not in self.frame}
        reads = upstream([expr for need in needs for expr in reads_of(need)], computed)
        stored = [each for id, each in reads.items() if id in frame.stored and id not in frame.attached]
        grouped_by = {identity(key) for need in needs if isinstance(need, Grouped) for key in need.keys.values()}
        keys = [each for each in stored if each.id in grouped_by and each.type in ("string", "int")]
        numbers = [each for each in stored if each not in keys and each.type in NUMERIC]

        def read(each: Column) -> pa.Array | pa.ChunkedArray:
            (values,) = Rows(frame, {}, self.resources).collect({"": each}, encoded=True).columns
            return SortedCodes.of(values, self.resources.budget).as_dictionary() if each in keys else values

        for columns in (keys, numbers):
            held = sum(values.get_total_buffer_size() for values in self.frame.attached.values())
            if held + sum(frame.bytes_of(each.id) for each in columns) <= self.resources.memory_limit // 12:
                self.frame = self.frame.attach(
                    pa.table(self.resources.map(read, columns), [each.id for each in columns])
                )

    def _attach(self, values: pa.Array, type: Type) -> Column:
        new = nameless(type)
        self.frame = self.frame.attach(pa.table({new.id: values}))
        return new

    def _provide(self, exprs: list[Expr]) -> None:
        missing = [id for id in upstream(exprs, self.definitions) if id not in self.frame]
        for nodes in joins_among(missing, self.definitions):
            self._join(nodes)
        if DRAW.id in missing and self._draws:
            self.frame = self.frame.attach(pa.table({DRAW.id: pa.array(self._draws(), mask=self.splits != TRAIN)}))
        for id in missing:
            if isinstance(node := self.definitions.get(id), Fill) and id not in self.frame:
                filled = self.fill(node)
                self.frame = self.frame.attach(pa.table({id: filled}))

    def _join(self, nodes: dict[str, History]) -> None:
        if self.recall and (recalled := self.recall(self, nodes)):
            self._join_the_rest(nodes, recalled)
            return
        node = next(iter(nodes.values()))
        events, cache = self._events_of(node.source)
        rows = with_formulas(self.frame, node.row_columns, self.definitions, self.resources)  # a key may be a feature
        found = read_history(nodes, rows, events, cache, self.resources, self._events_of)
        if self._must_match and not found.matched:
            raise no_match(node, rows, events)
        self.frame = self.frame.attach(found.columns)
        self.found_nothing |= found.empty

    def _join_the_rest(self, nodes: dict[str, History], recalled: Recalled) -> None:
        """Join the set's rows that were not recalled. A row that has left the set never returns, and may get NULL."""
        columns = {id: column(id, node.type) for id, node in nodes.items()}
        rest = self.subset(asked := ~recalled.rows & (self.splits != OUT), columns.values())
        rest.rows(columns.values())
        columns |= {EMPTY + id: rest.finds_nothing(id) for id in nodes}
        joined = rest.rows([]).collect(columns)
        places, is_known = np.zeros(len(self), np.int64), recalled.rows | asked
        places[recalled.rows] = np.arange(len(recalled.columns))
        places[asked] = np.arange(len(joined)) + len(recalled.columns)
        both = pa.concat_tables([recalled.columns.select(joined.column_names).cast(joined.schema), joined])
        found = {id: take(whole(both[id]), places) for id in both.column_names}
        self.frame = self.frame.attach(pa.table({id: masked(found[id], is_known) for id in nodes}))
        self.found_nothing |= {id: flags(found[EMPTY + id]) for id in nodes}


def nameless(type: Type) -> Column:
    """A column that is no part of any plan."""
    return column(f"#{uuid.uuid4().hex}", type)


def resting_on_splits(definitions: Mapping[str, Expr]) -> set[str]:
    """The ids of the columns that change when rows change sides."""
    return {DRAW.id, *(id for id, expr in definitions.items() if isinstance(expr, Fill))}


def _as_arrow(mask: Mask) -> pa.Array:
    """NumPy packs bits many times faster than Arrow does."""
    return pa.Array.from_buffers(pa.bool_(), len(mask), [None, pa.py_buffer(np.packbits(mask, bitorder="little"))])


def _in_order(values: pa.ChunkedArray) -> NDArray[np.int64]:
    """Integers that sort as the values do."""
    if values.null_count or not pa.types.is_integer(values.type):
        values = pc.rank(comparable(values), tiebreaker="dense")
    return np.asarray(values.to_numpy(), np.int64)
