"""Running expressions on Arrow batches.

A program is a series of stages. Each does all the work that is ready in Arrow, then all that is ready in one query.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from types import MappingProxyType
from typing import TYPE_CHECKING

import pyarrow as pa

from featurestore.expr import invoke
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.graph import Graph
from featurestore.expr.invoke import module_digest
from featurestore.expr.matching import Answers, Index
from featurestore.expr.nodes import Call, Column, Constant, Expr, Invoke, Lookup
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import Kernel
from featurestore.expr.query import Query, is_flag

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

__all__ = ["BatchProgram", "module_digest"]

# Calls nested in one query. DuckDB limits depth, and takes more than linear time to plan it.
_QUERY_DEPTH = 16


@dataclass
class _Batch:
    """What one run has computed so far."""

    rows: int
    values: dict[Expr, pa.ChunkedArray]
    matches: dict[Hashable, pa.ChunkedArray] = field(default_factory=dict)

    def column(self, node: Expr) -> pa.ChunkedArray:
        """A node's values as they were computed: text may be a dictionary, and an integer may be narrow."""
        if isinstance(node, Constant):
            return pa.chunked_array([pa.repeat(pa.scalar(node.value, ARROW_TYPES[node.type]), self.rows)])
        return self.values[node]

    def plain(self, node: Expr) -> pa.ChunkedArray:
        column, type = self.column(node), ARROW_TYPES[node.type]
        return column if column.type == type else column.cast(type)


_Step = Callable[[_Batch], pa.ChunkedArray]


@dataclass
class _Stage:
    steps: dict[Expr, _Step]
    query: Query | None
    spent: list[Expr]  # Nothing later reads these.


class BatchProgram:
    """Computes `outputs`. A column whose id is in `definitions` is computed too, and any other is one of `inputs`.

    Several threads may run one program, each with its own cursor.
    """

    def __init__(self, outputs: Mapping[str, Expr], definitions: Mapping[str, Expr] = MappingProxyType({})) -> None:
        graph = Graph(outputs, definitions)
        self.inputs: list[Column] = graph.inputs
        self._outputs = graph.outputs
        self._indexes: dict[Hashable, Callable[[], Index]] = {}
        self._stages = self._plan(graph)

    def run(self, table: pa.Table, cursor: DuckDBPyConnection) -> pa.Table:
        """The outputs for each row of `table`, whose columns are named by id. A flag comes out as int8."""
        if not self._outputs:
            return table.select([])
        if not table.num_rows:
            return pa.table({name: pa.array([], _output_type(node)) for name, node in self._outputs.items()})
        batch = _Batch(table.num_rows, {node: table[node.id] for node in self.inputs})
        for stage in self._stages:
            for node, step in stage.steps.items():
                batch.values[node] = step(batch)
            if stage.query:
                batch.values |= stage.query.run(batch.values, batch.rows, cursor)
            for node in stage.spent:
                batch.values.pop(node, None)
        return pa.table(
            {name: batch.column(node) if is_flag(node) else batch.plain(node) for name, node in self._outputs.items()}
        )

    def _plan(self, graph: Graph) -> list[_Stage]:
        numbers = _number_stages(graph.nodes)
        last_read = dict(numbers)
        for node, number in numbers.items():
            last_read |= {arg: max(last_read.get(arg, 0), number) for arg in node.args}
        last_read |= dict.fromkeys(graph.outputs.values(), len(numbers) + 1)
        members: defaultdict[int, list[Expr]] = defaultdict(list)
        for node, number in numbers.items():
            members[number].append(node)
        spent: defaultdict[int, list[Expr]] = defaultdict(list)
        for node, number in last_read.items():
            spent[number].append(node)
        stages = []
        for number, nodes in sorted(members.items()):
            calls = [node for node in nodes if isinstance(node, Call) and _is_sql(node)]
            query = Query(calls, [call for call in calls if last_read[call] > number]) if calls else None
            stages.append(_Stage({node: self._step(node) for node in nodes if not _is_sql(node)}, query, spent[number]))
        return stages

    def _step(self, node: Expr) -> _Step:
        if isinstance(node, Lookup):
            return self._lookup(node)
        if isinstance(node, Invoke):
            function = invoke.load(node)
            return lambda batch: invoke.invoke(node, function, [*map(batch.plain, node.args)])
        assert isinstance(node, Call)
        kernel = OPS[node.op].batch
        assert isinstance(kernel, Kernel)
        return lambda batch: kernel.run(node, *map(batch.column, node.args))

    def _lookup(self, node: Lookup) -> _Step:
        keys, pick = node.args[: len(node.keys)], node.args[len(node.keys) :]
        match = node.table, node.keys, keys
        index = self._indexes.setdefault(match, cache(partial(Index, node)))
        answers = cache(partial(Answers, node))

        def step(batch: _Batch) -> pa.ChunkedArray:
            if match not in batch.matches:
                batch.matches[match] = index().find([*map(batch.column, keys)])
            return answers().read(batch.matches[match], *map(batch.column, pick))

        return step


def _is_sql(node: Expr) -> bool:
    return isinstance(node, Call) and not isinstance(OPS[node.op].batch, Kernel)


def _output_type(node: Expr) -> pa.DataType:
    return pa.int8() if is_flag(node) else ARROW_TYPES[node.type]


def _number_stages(nodes: list[Expr]) -> dict[Expr, int]:
    """The first stage at which each node that takes work can be computed."""
    places: dict[Expr, tuple[int, int]] = {}  # A stage, and a depth in its query; 0 is before the query.
    for node in nodes:
        if not isinstance(node, Column | Constant):
            stage, depth = max((places.get(arg, (0, 0)) for arg in node.args), default=(0, 0))
            if _is_sql(node):
                places[node] = (stage, depth + 1) if depth < _QUERY_DEPTH else (stage + 1, 1)
            else:
                places[node] = (stage + 1 if depth else stage, 0)
    return {node: stage for node, (stage, _) in places.items()}
