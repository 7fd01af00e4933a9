"""The operations, one family to a file."""

from dataclasses import replace

from featurestore.expr.ops import arithmetic, casts, fitted, logic, text, times
from featurestore.expr.ops.base import Op

OPS: dict[str, Op] = {op.name: op for family in (arithmetic, logic, casts, fitted, text, times) for op in family.OPS}
OPS["cast"] = replace(
    OPS["cast"],
    arrow=lambda node: (
        (lambda column: column.cast({"int": "int64", "float": "double"}[node.type], safe=False))
        if (node.args[0].type, node.type) in (("bool", "int"), ("int", "float"))
        else None
    ),
)
