"""Running expressions on Arrow batches.

A program is a series of stages. Each does all the work that is ready in Arrow, then all that is ready in one query.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from string import Formatter
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES, conform, plain_numbers
from featurestore.expr.matching import Cursor, LookupIndex, LookupValues
from featurestore.expr.modules import invoke, load
from featurestore.expr.nodes import Call, Column, Constant, Element, Expr, Invoke, Lookup, SharedWork, Vector
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import Function, Kernel, finite, literal
from featurestore.expr.vectors import vectorizer

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Calls nested in one query. DuckDB limits depth, and takes more than linear time to plan it.
_QUERY_DEPTH = 16
# The floats that the vectors of one batch should hold at most.
_VECTOR_VALUES = 2**24


@dataclass
class _Batch:
    """What one run has computed so far."""

    rows: int
    values: dict[Expr, pa.ChunkedArray]  # A vector's is a NumPy matrix, with a row for each element.
    cursor: Cursor
    # The inputs as they came. A key is found faster from its codes, if it has any.
    given: Mapping[Expr, pa.ChunkedArray]
    matches: dict[Hashable, pa.ChunkedArray] = field(default_factory=dict)

    def column(self, node: Expr) -> pa.ChunkedArray:
        """A node's values as they were computed: text may be a dictionary, and an integer may be narrow."""
        if isinstance(node, Constant):
            return pa.chunked_array([pa.repeat(_scalar(node), self.rows)])
        return self.values[node]


_Compute = Callable[[_Batch], pa.ChunkedArray]


@dataclass
class _Step:
    """A query, or one node that Arrow computes."""

    reads: Sequence[Expr]
    work: Query | tuple[Expr, _Compute]
    spent: list[Expr] = field(default_factory=list)  # No later step reads these.


class BatchProgram:
    """Computes `outputs`. A column whose id is in `definitions` is computed too, and any other is one of `inputs`.

    Several threads may run one program, each with its own cursor.
    """

    def __init__(self, outputs: Mapping[str, Expr], definitions: Mapping[str, Expr] = MappingProxyType({})) -> None:
        graph = SharedWork(outputs, definitions)
        self.inputs: list[Column] = graph.inputs
        self._outputs = graph.outputs
        self._indexes: dict[Hashable, Callable[[], LookupIndex]] = {}
        self._lookups: defaultdict[Hashable, list[Lookup]] = defaultdict(list)
        # The most rows in a fitted table. Each batch hashes them anew, so batches should be no smaller.
        self.largest_table = 0
        self._steps = list(self._plan(graph))
        # Whether it runs a user's function or a model, which need accept only the rows that are wanted.
        self.invokes = any(isinstance(node, Invoke | Vector) for node in graph.nodes)
        # The most rows that a batch should have, since each row's vectors are held whole.
        self.most_rows = _VECTOR_VALUES // max(sum(node.width for node in graph.nodes if isinstance(node, Vector)), 1)
        # The inputs whose values are needed, and not only their codes.
        operands = (node.args[len(node.keys) :] if isinstance(node, Lookup) else node.args for node in graph.nodes)
        self._computed_on = {arg for args in operands for arg in args if isinstance(arg, Column)}
        last_readers = {node: step for step in self._steps for node in step.reads}
        for node in last_readers.keys() - graph.outputs.values():
            last_readers[node].spent.append(node)

    def run(self, table: pa.Table, cursor: Cursor, *, encoded: bool = False) -> pa.Table:
        """The outputs for each row of `table`, whose columns are named by id. A flag comes out as int8.

        With `encoded`, a column that is passed through keeps its dictionary.
        """
        if not self._outputs:
            return table.select([])
        if not table.num_rows:
            return pa.table({name: pa.array([], output_type(node)) for name, node in self._outputs.items()})
        given: dict[Expr, pa.ChunkedArray] = {node: table[node.id] for node in self.inputs}
        batch = _Batch(table.num_rows, {**given}, cursor, given)
        batch.values |= {node: plain_numbers(given[node]) for node in self._computed_on}
        for step in self._steps:
            if isinstance(step.work, Query):
                batch.values |= step.work.run(batch.values, batch.rows, cursor())
            else:
                node, compute = step.work
                batch.values[node] = compute(batch)
            for node in step.spent:
                batch.values.pop(node, None)
        columns = {name: given[node] if node in given else batch.column(node) for name, node in self._outputs.items()}
        for name, node in self._outputs.items():
            if columns[name].type != (type := output_type(node)):
                stays_encoded = encoded and pa.types.is_dictionary(columns[name].type)
                columns[name] = columns[name] if stays_encoded else columns[name].cast(type)
        return pa.table(columns)

    def _plan(self, graph: SharedWork) -> Iterator[_Step]:
        places = _place(graph.nodes)
        stages: defaultdict[int, list[Expr]] = defaultdict(list)
        for node, place in places.items():
            stages[place.stage].append(node)
        read_later = {
            arg for node, place in places.items() for arg in node.args if places.get(arg, place).stage < place.stage
        }
        read_later.update(graph.outputs.values())
        checked = _to_make_finite(places, graph.outputs.values())
        for _, nodes in sorted(stages.items()):
            for node in (node for node in nodes if not places[node].depth):
                compute = self._in_arrow(node)
                yield _Step(node.args, (node, partial(_finite, compute) if node in checked else compute))
            if calls := [node for node in nodes if isinstance(node, Call) and places[node].depth]:
                query = Query(calls, [call for call in calls if call in read_later])
                yield _Step(query.reads, query)

    def _in_arrow(self, node: Expr) -> _Compute:
        if isinstance(node, Lookup):
            return self._lookup(node)
        if isinstance(node, Invoke):
            function = load(node)
            return lambda batch: invoke(node, function, [*map(batch.column, node.args)])
        if isinstance(node, Vector):
            run = vectorizer(node).batch
            return lambda batch: np.ascontiguousarray(run(*map(batch.column, node.args)).T)
        if isinstance(node, Element):
            return lambda batch: conform(pa.chunked_array([batch.values[node.args[0]][node.position]]), "float")
        assert isinstance(node, Call)
        if quick := _arrow_form(node):
            scalars = {arg: _scalar(arg) for arg in node.args if isinstance(arg, Constant)}
            return lambda batch: quick(*(scalars[arg] if arg in scalars else batch.values[arg] for arg in node.args))
        kernel = OPS[node.op].batch
        assert isinstance(kernel, Kernel)
        return lambda batch: kernel.run(node, *map(batch.column, node.args))

    def _first_with_same_keys(self, node: Lookup) -> Lookup:
        """Several encodings of one column have tables with the same keys, so one search serves them all."""
        rows, others = node.table.rows.select(node.keys), self._lookups[node.args[: len(node.keys)]]
        self.largest_table = max(self.largest_table, rows.num_rows)
        for other in others:
            if other.table.rows.select(other.keys).columns == rows.columns:
                return other
        others.append(node)
        return node

    def _lookup(self, node: Lookup) -> _Compute:
        keys, pick = node.args[: len(node.keys)], node.args[len(node.keys) :]
        match = self._first_with_same_keys(node), keys
        index = self._indexes.setdefault(match, cache(partial(LookupIndex, node)))
        answers = cache(partial(LookupValues, node))

        def compute(batch: _Batch) -> pa.ChunkedArray:
            if match not in batch.matches:
                batch.matches[match] = index().find(
                    [batch.given[key] if key in batch.given else batch.column(key) for key in keys], batch.cursor
                )
            return answers().read(batch.matches[match], *map(batch.column, pick))

        return compute


def _arrow_form(node: Call) -> Function | None:
    """Of constants alone, Arrow would give a scalar and not a column."""
    return None if all(isinstance(arg, Constant) for arg in node.args) else OPS[node.op].arrow(node)


def _scalar(node: Constant) -> pa.Scalar:
    return pa.scalar(node.value, ARROW_TYPES[node.type])


class _Place(NamedTuple):
    stage: int = 0
    depth: int = 0  # How deep in the stage's query; 0 is before it, in Arrow.


def _place(nodes: list[Expr]) -> dict[Expr, _Place]:
    """The earliest place for each node that takes work."""
    places: dict[Expr, _Place] = {}
    for node in nodes:
        if isinstance(node, Column | Constant):
            continue
        stage, depth = max((places.get(arg, _Place()) for arg in node.args), default=_Place())
        if not isinstance(node, Call) or isinstance(OPS[node.op].batch, Kernel):
            places[node] = _Place(stage + 1 if depth else stage)
        elif not depth and _arrow_form(node):  # Once a value is in a query, it is cheaper to leave it there.
            places[node] = _Place(stage)
        else:
            places[node] = _Place(stage, depth + 1) if depth < _QUERY_DEPTH else _Place(stage + 1, 1)
    return places


def _to_make_finite(places: Mapping[Expr, _Place], outputs: Iterable[Expr]) -> set[Expr]:
    """The calls in Arrow whose NaNs and infinities become NULL. The others' can only give more, further on."""
    in_arrow = {
        node: OPS[node.op]
        for node, at in places.items()
        if isinstance(node, Call) and node.type == "float" and not at.depth
    }
    must_be_finite, unchecked, checked = set(outputs), set[Expr](), set[Expr]()
    for node in places:
        tolerant = range(len(node.args))[in_arrow[node].propagates or slice(0)] if node in in_arrow else ()
        must_be_finite.update(arg for position, arg in enumerate(node.args) if position not in tolerant)
    for node, op in in_arrow.items():
        if op.unbounded or not unchecked.isdisjoint(node.args):
            (checked if node in must_be_finite else unchecked).add(node)
    return checked


def _finite(compute: _Compute, batch: _Batch) -> pa.ChunkedArray:
    return conform(compute(batch), "float")


_VIEW = "expression_batch"


@dataclass(frozen=True)
class _Term:
    """SQL that can stand as an operand."""

    sql: str
    layer: int = 0  # The last layer that it reads. The batch itself is layer 0.
    simple: bool = True  # A name or a literal, which costs nothing to repeat.
    unbounded: bool = False  # It may be NaN or infinite.


def output_type(node: Expr) -> pa.DataType:
    return pa.int8() if isinstance(node, Call) and node.op == "flag" else ARROW_TYPES[node.type]


class Query:
    """Computes `calls`, given in order, and returns the `results` among them.

    A term that is needed twice is named in a layer, a subquery of its own, so the SQL grows in step with the graph.
    """

    def __init__(self, calls: Sequence[Call], results: Sequence[Call]) -> None:
        self.reads: list[Expr] = []
        self.results = results
        self._refusals = {refusal for call in calls if (refusal := OPS[call.op].refuses)}
        self._terms: dict[Expr, _Term] = {}
        self._guarded: dict[Expr, _Term] = {}
        self._layers: defaultdict[int, list[str]] = defaultdict(list)
        uses = Counter([*results, *(arg for call in calls for arg in call.args)])
        for call in calls:
            term = self._apply(call)
            # A refusal gets a layer of its own, so that no CASE can skip it and no TRY can swallow it.
            self._terms[call] = self._name(term) if uses[call] > 1 or OPS[call.op].refuses else term
        source = _VIEW
        for layer in sorted(self._layers):
            source = f"(SELECT *, {', '.join(self._layers[layer])} FROM {source})"
        selected = (f"{self._terms[call].sql} AS r{position}" for position, call in enumerate(results))
        self.sql = f"SELECT {', '.join(selected)} FROM {source}"

    def run(
        self, values: Mapping[Expr, pa.ChunkedArray], rows: int, cursor: DuckDBPyConnection
    ) -> dict[Expr, pa.ChunkedArray]:
        columns = {f"c{position}": _without_zone(values[node]) for position, node in enumerate(self.reads)}
        cursor.register(_VIEW, pa.table(columns or {"nothing": pa.nulls(rows, pa.bool_())}))
        try:
            table = cursor.sql(self.sql).to_arrow_table()
        except Exception as error:
            if refusal := next((each for each in self._refusals if each in str(error)), None):
                raise DataError(refusal) from None
            raise
        finally:
            cursor.unregister(_VIEW)
        return {call: self._finish(call, column) for call, column in zip(self.results, table.columns, strict=True)}

    def _finish(self, call: Call, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if self._terms[call].unbounded:  # Arrow finds that all is finite faster than SQL would choose row by row.
            return conform(column, "float")
        return column.cast(output_type(call))

    def _apply(self, call: Call) -> _Term:
        op = OPS[call.op]
        assert not isinstance(op.batch, Kernel)
        template = op.batch if isinstance(op.batch, str) else op.batch(call)
        repeats = Counter(field for _, field, _, _ in Formatter().parse(template))
        tolerant = range(len(call.args))[op.propagates or slice(0)]
        terms = []
        for position, arg in enumerate(call.args):
            term = self._term(arg) if position in tolerant else self._bounded(arg)
            term = self._name(term) if repeats[str(position)] > 1 else term
            # Flags are a byte wide, and so may be any integer that was read.
            terms.append(replace(term, sql=f"{term.sql}::BIGINT") if arg.type == "int" else term)
        unbounded = call.type == "float" and (op.unbounded or any(term.unbounded for term in terms))
        sql = template.format(*(term.sql for term in terms))
        return _Term(f"({sql})", max(term.layer for term in terms), simple=False, unbounded=unbounded)

    def _term(self, node: Expr) -> _Term:
        if isinstance(node, Constant):
            return _Term(f"({literal(node.value, node.type)})")
        if node not in self._terms:
            self._terms[node] = _Term(f"c{len(self.reads)}")
            self.reads.append(node)
        return self._terms[node]

    def _bounded(self, node: Expr) -> _Term:
        if not (term := self._term(node)).unbounded:
            return term
        if node not in self._guarded:
            named = self._name(term)
            self._guarded[node] = self._name(_Term(finite(named.sql), named.layer, simple=False))
        return self._guarded[node]

    def _name(self, term: _Term) -> _Term:
        if term.simple:
            return term
        layer = term.layer + 1
        name = f"t{layer}_{len(self._layers[layer])}"
        self._layers[layer].append(f"{term.sql} AS {name}")
        return replace(term, sql=name, layer=layer, simple=True)


def _without_zone(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.timestamp("us")) if pa.types.is_timestamp(column.type) else column
