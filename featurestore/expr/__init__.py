"""Expressions: a closed, typed set of operations that can be stored, and run on a batch or on one row."""

from featurestore.expr.build import call, const, lookup, pick_lookup
from featurestore.expr.nodes import (
    DRAW,
    Call,
    Column,
    Constant,
    Expr,
    Fill,
    History,
    Invoke,
    Lookup,
    ParamTable,
    column,
)
from featurestore.expr.types import NUMERIC, TEMPORAL, Type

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
    "call",
    "column",
    "const",
    "lookup",
    "pick_lookup",
]
