"""Calls that Arrow answers exactly as their SQL does, in less time than a trip through DuckDB takes.

They cover filling, scaling, clipping, logarithms and flags, which are most of the columns of most builds.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import ARROW_TYPES, conform, flags
from featurestore.expr.nodes import Call, Constant

_ARITHMETIC = {"add": pc.add, "sub": pc.subtract, "mul": pc.multiply, "div": pc.divide}
_COMPARISONS = {"lt": pc.less, "le": pc.less_equal, "gt": pc.greater, "ge": pc.greater_equal}
_FUNCTIONS = {"ln": pc.ln, "exp": pc.exp, "sqrt": pc.sqrt, "sin": pc.sin, "cos": pc.cos}


def shortcut(node: Call) -> Any:
    """A function of the arguments' columns, in which constants are Arrow scalars, if this call has one."""
    if all(isinstance(arg, Constant) for arg in node.args):
        return None
    match node.op, node.type, node.args:
        case op, "float", _ if op in _ARITHMETIC:
            return partial(_arithmetic, _ARITHMETIC[op])
        case op, "float", [_] if op in _FUNCTIONS:
            return lambda column: conform(_FUNCTIONS[op](column), "float")
        case "mod", "int", [_, Constant(value=int(divisor))] if divisor > 0:
            return pc.remainder
        case "add", "int", [Call(op="mod", args=[_, Constant(value=int(divisor))]), Constant(value=1)] if divisor > 0:
            return pc.add  # the number of a fold, which cannot overflow
        case "coalesce", "int" | "float", _:
            return lambda *values: pc.coalesce(*(value.cast(ARROW_TYPES[node.type]) for value in values))
        case op, "bool", [left, right] if (
            op in _COMPARISONS and left.type == right.type and left.type in ("int", "float")
        ):
            return _COMPARISONS[op]
        case "and" | "or", _, [_, _]:
            return pc.and_kleene if node.op == "and" else pc.or_kleene
        case "case", "float", _:
            return _case
        case "sum", "int", args if all(isinstance(arg, Call) and arg.op == "flag" for arg in args):
            return lambda *ones: reduce(pc.add, ones, pa.scalar(0))
        case "cast", "int", [arg] if arg.type == "bool":
            return lambda column: column.cast(pa.int64())
        case "cast", "float", [arg] if arg.type == "int":
            return lambda column: column.cast(pa.float64(), safe=False)
        case "is_null", _, _:
            return lambda column: column.is_null()
        case "flag", _, _:
            return _flag
        case "eq", _, [_, Constant(value=str())]:
            return _equals_text
        case "same", _, [_, Constant(value=str())]:
            return lambda column, word: pc.and_kleene(_equals_text(column, word), column.is_valid())
    return None


def _arithmetic(function: Callable[..., Any], left: Any, right: Any) -> pa.ChunkedArray:
    return conform(function(left, right), "float")


def _flag(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return pa.chunked_array([flags(chunk).view("int8") for chunk in column.chunks], pa.int8())


def _case(*args: Any) -> pa.ChunkedArray:
    result = args[-1]
    for condition, value in zip(args[-3::-2], args[-2::-2], strict=True):
        result = pc.if_else(pc.fill_null(condition, False), value, result)
    return result


def _equals_text(column: pa.ChunkedArray, word: pa.Scalar) -> pa.ChunkedArray:
    if not pa.types.is_dictionary(column.type):
        return pc.equal(column, word)
    return pa.chunked_array([_has_code_of(chunk, word) for chunk in column.chunks], pa.bool_())


def _has_code_of(chunk: pa.DictionaryArray, word: pa.Scalar) -> pa.Array:
    hits = pc.equal(chunk.dictionary, word)
    if hits.true_count == 1 and not hits.null_count:
        return pc.equal(chunk.indices, pc.index(chunk.dictionary, word).cast(chunk.indices.type))
    return hits.take(chunk.indices)
