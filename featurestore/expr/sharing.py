"""Outputs and definitions as one graph, in which equal work is one node."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from featurestore.expr.nodes import Call, Column, Constant, Expr, Invoke, Lookup, bottom_up


class SharedWork:
    """`nodes` are in an order in which they can be computed. The only columns left among them are the `inputs`."""

    def __init__(self, outputs: Mapping[str, Expr], definitions: Mapping[str, Expr]) -> None:
        def below(node: Expr) -> Sequence[Expr]:
            return [definitions[node.id]] if isinstance(node, Column) and node.id in definitions else node.args

        merged: dict[Expr, Expr] = {}
        distinct: dict[Hashable, Expr] = {}
        for node in bottom_up(outputs.values(), below):
            args = tuple(merged[arg] for arg in below(node))
            if isinstance(node, Column) and args:
                merged[node] = args[0]
            else:
                merged[node] = distinct.setdefault(
                    (node.type, args, _identity(node)), replace(node, args=args) if args else node
                )
        self.nodes = list(distinct.values())
        self.inputs = [node for node in self.nodes if isinstance(node, Column)]
        self.outputs = {name: merged[node] for name, node in outputs.items()}


def _identity(node: Expr) -> Hashable:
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
    raise TypeError(f"A program cannot compute a {type(node).__name__}; give its values as an input column.")
