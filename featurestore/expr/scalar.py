"""Running expressions on one row of Python values.

The graph becomes one straight-line function, which saves a call or two at every node. Its source is made only of fixed
templates, those here and the operations' own, and of numbered names. Whatever comes from a plan reaches it as a value,
never as text.
"""

import math
from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property, partial
from types import MappingProxyType
from typing import Any

from featurestore.expr.nodes import Call, Column, Constant, Element, Expr, Invoke, Lookup, SharedWork, Type, Vector
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import Function, PerCall
from featurestore.expr.values import INT_MAX, INT_MIN
from featurestore.expr.vectors import vectorizer

Run = Callable[[Mapping[str, Any]], dict[str, Any]]

_CALL = """
    try:
        {result} = ({value}) if {present} else None
    except (ArithmeticError, ValueError):
        {result} = None"""
_BOUND = """
    if {result} is not None and not ({result} >= {low!r} and {result} <= {high!r}):
        {result} = None"""
_FLOAT_MAX = math.nextafter(math.inf, 0)
_RANGES = {"int": (INT_MIN, INT_MAX), "float": (-_FLOAT_MAX, _FLOAT_MAX)}


class RowProgram:
    """Computes `outputs`. A column whose id is in `definitions` is computed too, and any other is one of `inputs`."""

    def __init__(self, outputs: Mapping[str, Expr], definitions: Mapping[str, Expr] = MappingProxyType({})) -> None:
        self.graph = graph = SharedWork(outputs, definitions)
        self.inputs: list[Column] = graph.inputs
        self._scope: dict[str, Any] = {}
        self._lines: list[str] = []
        # The name of each node's value, and of the row that each search of a fitted table finds.
        self._names: dict[object, str] = {}
        for node in graph.nodes:
            self._names[node] = self._write(node)
        # A copy of a dict that has every key is quicker to fill than a new one, which has to grow.
        result = self._assign(f"{self._bind(dict.fromkeys(graph.outputs))}.copy()")
        for name, node in graph.outputs.items():
            self._lines.append(f"\n    {result}[{self._bind(name)}] = {self._names[node]}")
        self._lines.append(f"\n    return {result}")

    @cached_property
    def run(self) -> Run:
        """Gives the outputs for a dict that has each input by id, in the Python form of its type."""
        return self._compile({self._names[each]: f"row[{self._bind(each.id)}]" for each in self.inputs})

    def reading(self, readers: Mapping[str, tuple[str, Function]]) -> Run:
        """`run` for a caller's own dict. By each input's id, `readers` has its key there and what reads its value."""
        names = {each.id: self._names[each] for each in self.inputs}
        reads = {id: f"{self._bind(read)}(row[{self._bind(key)}])" for id, (key, read) in readers.items()}
        return self._compile({names[id]: read for id, read in reads.items() if id in names})

    def _compile(self, inputs: Mapping[str, str]) -> Run:
        first, made = "".join(f"\n    {name} = {value}" for name, value in inputs.items()), dict[str, Run]()
        exec(f"def run(row):{first}{''.join(self._lines)}", self._scope, made)
        return made["run"]

    def _bind(self, value: Any) -> str:
        """A name for a value that is the same in every row. It is the name `None` exactly when the value is NULL."""
        if value is None:
            return "None"
        self._scope[name := f"k{id(value)}"] = value
        return name

    def _assign(self, value: str) -> str:
        self._lines.append(f"\n    {(name := f'v{len(self._lines)}')} = {value}")
        return name

    def _write(self, node: Expr) -> str:
        """Add the statements that compute a node. Gives the name of its value."""
        args = [self._names[arg] for arg in node.args]
        match node:
            case Column():
                return f"c{len(self._names)}"
            case Constant(type="list"):  # The caller may change a list that it is given.
                return self._assign(f"{self._bind(partial(copy, node.value))}()")
            case Constant():
                return self._bind(node.value)
            case Call():
                return self._call(node, args)
            case Lookup():
                return self._lookup(node, args)
            case Element():
                return self._assign(f"{args[0]}[{node.position:d}]")
            case Vector():
                return self._assign(f"{self._bind(vectorizer(node).row)}({', '.join(args)})")
        assert isinstance(node, Invoke)
        return self._assign(f"{self._bind(_invoker(node))}({', '.join(args)})")

    def _call(self, node: Call, args: list[str]) -> str:
        op, result = OPS[node.op], f"v{len(self._lines)}"
        if op.strict and "None" in args:
            return "None"
        form = op.python.make(node) if isinstance(op.python, PerCall) else op.python
        value = form.format(*args) if isinstance(form, str) else f"{self._bind(form)}({', '.join(args)})"
        present = " and ".join(f"{arg} is not None" for arg in args if op.strict and arg not in self._scope)
        self._lines.append(_CALL.format(result=result, value=value, present=present or "True"))
        if op.unbounded:
            low, high = _RANGES[node.type]
            self._lines.append(_BOUND.format(result=result, low=low, high=high))
        return result

    def _lookup(self, node: Lookup, args: list[str]) -> str:
        row, pick = self._search(node, args), args[-1] if len(args) > len(node.keys) else "None"
        # New rows are in no fold, so a plan that serves them reads only a table's first column.
        wanted = 1 if pick == "None" else len(node.values)
        columns = [
            [*_values(node, name, node.type), default]
            for name, default in zip(node.values[:wanted], node.defaults, strict=False)
        ]
        if pick == "None":
            value = f"{self._bind(columns[0])}[{row}]"
        else:
            value = f"{self._bind(columns)}[{pick} or 0][{row}] if 0 <= ({pick} or 0) < {wanted:d} else None"
        return self._assign(f"{self._bind(copy)}({value})" if node.type == "list" else value)

    def _search(self, node: Lookup, args: list[str]) -> str:
        """The name of the first row of the table that has the key, or of the row after its last."""
        keys, size = node.args[: len(node.keys)], node.table.rows.num_rows
        if (search := (node.table, node.keys, keys)) not in self._names:
            columns, parts = [], []
            for name, key, arg in zip(node.keys, keys, args, strict=False):
                values, is_list = _values(node, name, key.type)[::-1], key.type == "list"
                columns.append(list(map(_hashable, values)) if is_list else values)
                parts.append(f"{self._bind(_hashable)}({arg})" if is_list else arg)
            held = columns[0] if len(keys) == 1 else zip(*columns, strict=True)
            positions = dict(zip(held, reversed(range(size)), strict=True))
            self._names[search] = self._assign(f"{self._bind(positions)}.get(({', '.join(parts)}), {size:d})")
        return self._names[search]


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _values(node: Lookup, name: str, type: Type) -> list[Any]:
    from featurestore.expr.arrow import python_values

    return python_values(node.table.rows[name], type)


def _invoker(node: Invoke) -> Function:
    import pyarrow as pa

    from featurestore.expr.arrow import ARROW_TYPES, python_values
    from featurestore.expr.modules import invoke, load

    function, types = load(node), [ARROW_TYPES[arg.type] for arg in node.args]

    def run(*values: Any) -> Any:
        columns = [pa.chunked_array([[value]], type) for value, type in zip(values, types, strict=True)]
        return python_values(invoke(node, function, columns), node.type)[0]

    return run
