"""One DuckDB query that computes calls from a batch's columns."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import TYPE_CHECKING

import pyarrow as pa

from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.nodes import Call, Constant, Expr
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import Kernel
from featurestore.expr.sql import finite, literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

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
        self._terms: dict[Expr, _Term] = {}
        self._guarded: dict[Expr, _Term] = {}
        self._layers: defaultdict[int, list[str]] = defaultdict(list)
        uses = Counter([*results, *(arg for call in calls for arg in call.args)])
        for call in calls:
            term = self._apply(call)
            self._terms[call] = self._name(term) if uses[call] > 1 else term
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
