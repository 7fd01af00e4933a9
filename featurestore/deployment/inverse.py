"""Going back from computed columns, through each transform that has an inverse."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from featurestore.expr import call
from featurestore.expr.nodes import Call, Column, Expr, bottom_up, column
from featurestore.expr.plan import Plan
from featurestore.sources.fields import Field

# These lose some of their input, so any other way back is better.
_LOSSY = ("pca", "quantile_scale")


class _Way(NamedTuple):
    expr: Expr
    losses: int = 0


@dataclass(frozen=True)
class Inverse:
    """`outputs`, by id, are the columns furthest back that can be computed from `fields`."""

    fields: list[Field]
    outputs: dict[str, Expr]


def invert(plan: Plan, given: Mapping[str, Column]) -> Inverse:
    """The way back from the `given` columns. One that leads nowhere is left out."""
    # A model's estimate of a code or a flag need not be whole.
    loose = {read.id: column(read.id, "float" if read.type == "int" else read.type) for read in given.values()}
    ways = {id: _Way(read) for id, read in loose.items()}
    passed: set[str] = set()
    for step in reversed(plan.steps):
        for id, expr in step.inverse.items():
            reads = {read.id for read in expr.columns()}
            if reads <= ways.keys() and id not in loose:
                way = _Way(_bind(expr, ways), (step.transform in _LOSSY) + sum(ways[read].losses for read in reads))
                ways[id] = min(ways.get(id, way), way, key=lambda each: each.losses)
                passed |= reads
    outputs = {id: way.expr for id, way in reversed(ways.items()) if id not in passed and id not in loose}
    needed = {read.id for expr in outputs.values() for read in expr.columns()}
    fields = [Field(name, read.id, loose[read.id].type) for name, read in given.items() if read.id in needed]
    return Inverse(fields, outputs)


def _bind(expr: Expr, ways: Mapping[str, _Way]) -> Expr:
    """`expr` on recovered values. A float stands in for an integer, and is rounded only where a code is needed."""
    done: dict[Expr, Expr] = {}
    for node in bottom_up([expr]):
        match node:
            case Column():
                done[node] = call("cast", ways[node.id].expr, to=node.type)
            case Call(op="cast", args=[Column() as read]):
                done[node] = call("cast", ways[read.id].expr, to=node.type)
            case _:
                done[node] = replace(node, args=tuple(done[arg] for arg in node.args))
    return done[expr]
