"""Expressions: a closed, typed set of operations that can be stored, and run on a batch or on one row."""

from featurestore.expr.build import call, const, lookup, pick_lookup
from featurestore.expr.history import History
from featurestore.expr.nodes import (
    DRAW,
    NUMERIC,
    TEMPORAL,
    Call,
    Column,
    Constant,
    Expr,
    Fill,
    Invoke,
    Lookup,
    ParamTable,
    Type,
    Vector,
    column,
)

__all__ = [
    "DRAW",
    "NUMERIC",
    "TEMPORAL",
    "Call",
    "Column",
    "Constant",
    "Expr",
    "Fill",
    "History",
    "Invoke",
    "Lookup",
    "ParamTable",
    "Type",
    "Vector",
    "call",
    "column",
    "const",
    "lookup",
    "pick_lookup",
]
