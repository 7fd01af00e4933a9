"""Expressions: typed, immutable trees that can be stored, and run on a batch or on one row.

Every expression is total. A result outside a function's domain, a NaN, an infinity or an integer overflow is NULL.
Nodes compare by identity; compare their serialized forms to compare their meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pyarrow as pa

Type = Literal["string", "int", "float", "bool", "date", "timestamp", "list"]

NUMERIC: tuple[Type, ...] = ("int", "float", "bool")
TEMPORAL: tuple[Type, ...] = ("date", "timestamp")


@dataclass(frozen=True, eq=False)
class Expr:
    """A value for each row, computed from `args`."""

    type: Type
    args: tuple[Expr, ...]

    def walk(self) -> Iterator[Expr]:
        """This node and each node below it, once."""
        seen, pending = {self}, [self]
        while pending:
            yield (node := pending.pop())
            pending += (fresh := [arg for arg in dict.fromkeys(node.args) if arg not in seen])
            seen.update(fresh)

    def columns(self) -> list[Column]:
        """The columns that this reads, once each."""
        return [self] if isinstance(self, Column) else list(self._columns)

    @cached_property
    def _columns(self) -> tuple[Column, ...]:
        return tuple({node.id: node for node in self.walk() if isinstance(node, Column)}.values())

    def substitute(self, swap: Callable[[Column], Expr]) -> Expr:
        """A copy in which `swap` has replaced each column. Shared nodes stay shared."""
        done: dict[Expr, Expr] = {}
        for node in bottom_up([self]):
            args = tuple(done[arg] for arg in node.args)
            done[node] = swap(node) if isinstance(node, Column) else replace(node, args=args)
        return done[self]

    def __add__(self, other: Expr | float) -> Expr:
        return BUILDERS["add"](self, other)

    def __radd__(self, other: float) -> Expr:
        return BUILDERS["add"](other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return BUILDERS["sub"](self, other)

    def __rsub__(self, other: float) -> Expr:
        return BUILDERS["sub"](other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return BUILDERS["mul"](self, other)

    def __rmul__(self, other: float) -> Expr:
        return BUILDERS["mul"](other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return BUILDERS["div"](self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return BUILDERS["div"](other, self)

    def __neg__(self) -> Expr:
        return BUILDERS["neg"](self)


# By name, the function that checks each operation's arguments and builds its node. `expr.build` fills it, since
# operations are made of nodes.
BUILDERS: dict[str, Callable[..., Expr]] = {}


def bottom_up(
    roots: Iterable[Expr], below: Callable[[Expr], Sequence[Expr]] = lambda node: node.args
) -> Iterator[Expr]:
    """Each node once, after those `below` it, from left to right. Depth is no obstacle."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, ready = pending.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            if args := below(node):
                pending.append((node, True))
                pending += [(arg, False) for arg in reversed(args)]
            else:
                yield node


@dataclass(frozen=True, eq=False)
class Column(Expr):
    """A column of the input, or the output of an earlier step. An `id` is opaque text."""

    id: str


@dataclass(frozen=True, eq=False)
class Constant(Expr):
    """The same value in every row. `None` is NULL."""

    value: Any


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """One of the operations, with its constant JSON `options`, such as a bucket's edges."""

    op: str
    options: dict[str, Any]


class ParamTable:
    """A fitted table, loaded when it is first needed."""

    def __init__(self, load: Callable[[], pa.Table]) -> None:
        self._load = load

    @classmethod
    def of(cls, table: pa.Table) -> ParamTable:
        return cls(lambda: table)

    @cached_property
    def rows(self) -> pa.Table:
        return self._load()


@dataclass(frozen=True, eq=False)
class Lookup(Expr):
    """A value from the row of `table` whose `keys` columns equal the first arguments. NULL equals NULL.

    With several `values` columns, one more argument picks among them: a position from 0, where NULL means 0.
    A key that is not in the table gives the entry of `defaults` at that position.
    """

    table: ParamTable
    keys: tuple[str, ...]
    values: tuple[str, ...]
    defaults: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Invoke(Expr):
    """A user's pandas `function` (`module:name`) of the arguments. It runs only if its code has `digest`.

    The module is looked for in `folders` before `sys.path`. They differ from machine to machine, and are not stored.
    """

    function: str
    digest: str
    folders: tuple[Path, ...] = ()


@dataclass(frozen=True, eq=False)
class Vector(Expr):
    """`width` floats for each row, which one of `expr.vectors.METHODS` computes together. Only `Element` reads it.

    `options` is constant JSON, and `table` is what was fitted. The last two fields belong to whoever runs the plan,
    and are not stored: where to look for a model's files, and the classes beyond scikit-learn's that may be imported.
    """

    method: str
    width: int
    options: dict[str, Any]
    table: ParamTable | None = None
    folders: tuple[Path, ...] = ()
    trusted: tuple[str, ...] | None = None

    def elements(self) -> list[Element]:
        return [Element("float", (self,), position) for position in range(self.width)]


@dataclass(frozen=True, eq=False)
class Element(Expr):
    """The float at a `position`, from 0, of its one argument, which is a `Vector`."""

    position: int


@dataclass(frozen=True, eq=False)
class Fill(Expr):
    """The first argument, with NULLs filled from other rows of the same split.

    The next `by` arguments group the rows. The rest, then the rows' positions, order them.
    It needs all the rows at once, so the engine computes it and programs receive it as an input.
    """

    method: Literal["forward", "backward", "interpolate"]
    by: int


def identity(expr: Expr | None) -> Hashable:
    """A key for an expression, which is equal for any two nodes that read the same column."""
    return expr.id if isinstance(expr, Column) else expr


def column(id: str, type: Type) -> Column:
    return Column(type, (), id)


# A seeded hash in [0, 2**31) on train rows, and NULL on every other row, new ones included. Folds are cut from it.
DRAW = column("#draw", "int")


class SharedWork:
    """Outputs and the definitions that they read, as one graph in which equal work is one node.

    `nodes` are in an order in which they can be computed. The only columns left among them are the `inputs`.
    """

    def __init__(self, outputs: Mapping[str, Expr], definitions: Mapping[str, Expr]) -> None:
        def below(node: Expr) -> Sequence[Expr]:
            return [definitions[node.id]] if isinstance(node, Column) and node.id in definitions else node.args

        merged: dict[Expr, Expr] = {}
        distinct: dict[Hashable, Expr] = {}
        for node in bottom_up(outputs.values(), below):
            args = tuple(map(merged.__getitem__, below(node)))
            if isinstance(node, Column) and args:
                merged[node] = args[0]
            else:
                same = node if args == node.args else replace(node, args=args)
                merged[node] = distinct.setdefault((node.type, args, _work(node)), same)
        self.nodes = list(distinct.values())
        self.inputs = [node for node in self.nodes if isinstance(node, Column)]
        self.outputs = {name: merged[node] for name, node in outputs.items()}


def _work(node: Expr) -> Hashable:
    """What a node does with its arguments. It is equal for nodes that would give the same values."""
    match node:
        case Column():
            return Column, node.id
        case Constant():
            return Constant, repr(node.value)
        case Call():
            return Call, node.op, repr(node.options)
        case Lookup():
            return Lookup, node.table, node.keys, node.values, repr(node.defaults)
        case Invoke():
            return Invoke, node.function, node.digest, node.folders
        case Vector():  # A plan that was unpickled wraps the same rows in a new ParamTable for each element.
            return Vector, node.method, node.width, repr(node.options), node.table and id(node.table.rows)
        case Element():
            return Element, node.position
    raise TypeError(f"A program cannot compute a {type(node).__name__}; give its values as an input column.")
