"""Running expressions on one row of Python values.

The graph becomes one straight-line function, which saves a call or two at every node. Its source is made only of the
fixed templates here and numbered names: whatever comes from a plan reaches it as a value, never as text.
"""

import math
from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, partial
from types import MappingProxyType
from typing import Any

from featurestore.expr.nodes import (
    Call,
    Column,
    Constant,
    Element,
    Expr,
    Invoke,
    Lookup,
    ParamTable,
    SharedWork,
    Type,
    Vector,
)
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import Function, PerCall
from featurestore.expr.values import INT_MAX, INT_MIN
from featurestore.expr.vectors import vectorizer

_CALL = """
    try:
        {result} = {function}({args}) if {present} else None
    except (ArithmeticError, ValueError):
        {result} = None"""
_BOUND = """
    if {result} is not None and not {low!r} <= {result} <= {high!r}:
        {result} = None"""
_FLOAT_MAX = math.nextafter(math.inf, 0)
_RANGES = {"int": (INT_MIN, INT_MAX), "float": (-_FLOAT_MAX, _FLOAT_MAX)}


class RowProgram:
    """Computes `outputs`. A column whose id is in `definitions` is computed too, and any other is one of `inputs`."""

    def __init__(self, outputs: Mapping[str, Expr], definitions: Mapping[str, Expr] = MappingProxyType({})) -> None:
        graph = SharedWork(outputs, definitions)
        self.inputs: list[Column] = graph.inputs
        self._run = _Writer().compile(graph)

    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs for `values`, which has each input by id, in the Python form of its type."""
        return self._run(values)


class _Writer:
    def __init__(self) -> None:
        self._scope: dict[str, Any] = {}
        self._names: dict[Expr, str] = {}
        self._positions = cache(_positions)

    def compile(self, graph: SharedWork) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        body = "".join(map(self._statement, graph.nodes))
        entries = (f"{self._bind(name)}: {self._names[node]}" for name, node in graph.outputs.items())
        exec(f"def run(values):{body}\n    return {{{', '.join(entries)}}}", self._scope)
        run: Callable[[Mapping[str, Any]], dict[str, Any]] = self._scope["run"]
        return run

    def _bind(self, value: Any) -> str:
        self._scope[name := f"k{len(self._scope)}"] = value
        return name

    def _statement(self, node: Expr) -> str:
        if isinstance(node, Constant) and node.type != "list":
            self._names[node] = self._bind(node.value)
            return ""
        result = self._names[node] = f"v{len(self._names)}"
        args = ", ".join(self._names[arg] for arg in node.args)
        match node:
            case Call():
                return self._call(node, result, args)
            case Column():
                return f"\n    {result} = values[{self._bind(node.id)}]"
            case Constant():  # The caller may change a list that it is given.
                return f"\n    {result} = {self._bind(partial(copy, node.value))}()"
            case Lookup():
                return f"\n    {result} = {self._bind(self._lookup(node))}({args})"
            case Vector():
                return f"\n    {result} = {self._bind(vectorizer(node).row)}({args})"
            case Element():
                return f"\n    {result} = {args}[{node.position:d}]"
        assert isinstance(node, Invoke)
        return f"\n    {result} = {self._bind(_invoker(node))}({args})"

    def _call(self, node: Call, result: str, args: str) -> str:
        op = OPS[node.op]
        function = op.python.make(node) if isinstance(op.python, PerCall) else op.python
        nullable = [arg for arg in node.args if op.strict and (not isinstance(arg, Constant) or arg.value is None)]
        present = " and ".join(f"{self._names[arg]} is not None" for arg in nullable) or "True"
        statement = _CALL.format(result=result, function=self._bind(function), args=args, present=present)
        if op.unbounded:
            low, high = _RANGES[node.type]
            statement += _BOUND.format(result=result, low=low, high=high)
        return statement

    def _lookup(self, node: Lookup) -> Function:
        types = tuple(arg.type for arg in node.args[: len(node.keys)])
        find, absent = self._positions(node.table, node.keys, types).get, node.table.rows.num_rows
        columns = [
            [*_values(node.table, name, node.type), default]
            for name, default in zip(node.values, node.defaults, strict=True)
        ]
        if len(node.args) == 1 and "list" not in (*types, node.type):
            answers = columns[0]
            return lambda *key: answers[find(key, absent)]

        def read(*args: Any) -> Any:
            pick = args[-1] or 0 if len(args) > len(types) else 0
            key = args[: len(types)]
            row = find(tuple(map(_hashable, key)) if "list" in types else key, absent)
            answer = columns[pick][row] if 0 <= pick < len(columns) else None
            return copy(answer) if node.type == "list" else answer

        return read


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _values(table: ParamTable, name: str, type: Type) -> list[Any]:
    from featurestore.expr.arrow import python_values

    return python_values(table.rows[name], type)


def _positions(table: ParamTable, keys: tuple[str, ...], types: tuple[Type, ...]) -> dict[tuple[Any, ...], int]:
    """The first row that has each key."""
    columns = [map(_hashable, reversed(_values(table, name, type))) for name, type in zip(keys, types, strict=True)]
    return dict(zip(zip(*columns, strict=True), reversed(range(table.rows.num_rows)), strict=True))


def _invoker(node: Invoke) -> Function:
    import pyarrow as pa

    from featurestore.expr.arrow import ARROW_TYPES, python_values
    from featurestore.expr.modules import invoke, load

    function, types = load(node), [ARROW_TYPES[arg.type] for arg in node.args]

    def run(*values: Any) -> Any:
        columns = [pa.chunked_array([[value]], type) for value, type in zip(values, types, strict=True)]
        return python_values(invoke(node, function, columns), node.type)[0]

    return run
