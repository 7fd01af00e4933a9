"""The operations, one family to a file."""

from featurestore.expr.ops import arithmetic, casts, fitted, logic, text, times
from featurestore.expr.ops.base import Op

OPS: dict[str, Op] = {op.name: op for family in (arithmetic, logic, casts, fitted, text, times) for op in family.OPS}
