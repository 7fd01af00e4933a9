"""Arithmetic and maths.

Both forms take the same steps in the same order. A last digit that differed could put a served row in another bin.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from featurestore.expr.nodes import Call, Constant, Expr
from featurestore.expr.ops.base import (
    RUN,
    Function,
    Kernel,
    Op,
    Options,
    PerCall,
    Signature,
    arrow_function,
    chained,
    inlined,
    literal,
    require,
    slots,
    variadic,
)

ALL, FIRST = slice(None), slice(1)
UNARY, BINARY = Signature("number -> number"), Signature("number number -> number")
REAL, REAL_PAIR = Signature("float -> float"), Signature("float float -> float")


def _on_floats(name: str | None) -> Callable[[Call], Function | None]:
    """The Arrow form of an operation on floats, if Arrow has a function that gives the same digits as DuckDB's."""
    return lambda node: arrow_function(name) if name and node.type == "float" else None


def _exact(name: str, doc: str, signature: Signature, template: str, arrow: str | None = None) -> Op:
    """An operation that keeps integers as integers, written alike in SQL and Python. DuckDB raises on an overflow."""
    return Op(
        name,
        doc,
        signature,
        lambda node: f"TRY({template})" if node.type == "int" else template,
        template,
        unbounded=True,
        propagates=ALL,
        arrow=_on_floats(arrow),
    )


def _real(
    name: str,
    doc: str,
    python: Function,
    *,
    arrow: bool = False,
    unbounded: bool = True,
    propagates: slice | None = ALL,
) -> Op:
    """A function that DuckDB has under the same name, and with `arrow`, so has Arrow."""
    in_arrow = _on_floats(name if arrow else None)
    return Op(name, doc, REAL, f"{name}({{0}})", python, unbounded=unbounded, propagates=propagates, arrow=in_arrow)


def _add_arrow(node: Call) -> Function | None:
    match node.args:
        case Call(op="mod") as fold, Constant(value=1) if _mod_arrow(fold):
            return arrow_function("add")  # the number of a fold, which cannot overflow
    return _on_floats("add")(node)


def _whole(name: str, doc: str, python: Function) -> Op:
    """A rounding, which leaves integers alone: DuckDB would pass them through a float."""
    return Op(
        name,
        doc,
        UNARY,
        lambda node: "{0}" if node.type == "int" else f"{name}({{0}})",
        PerCall(lambda node: int if node.type == "int" else lambda x: math.copysign(python(x), x)),
    )


def _sum_sql(node: Call) -> str:
    terms = [f"{slot}::HUGEINT" for slot in slots(node)] if node.type == "int" else slots(node)
    total = chained(terms, "+")
    return f"TRY_CAST({total} AS BIGINT)" if node.type == "int" else total


def _sum(*terms: float) -> float:
    if len(terms) <= RUN:
        return reduce(operator.add, terms)
    return _sum(*(_sum(*terms[start : start + RUN]) for start in range(0, len(terms), RUN)))


def _sum_arrow(node: Call) -> Function | None:
    """A sum of flags cannot overflow."""
    import pyarrow as pa

    if node.type == "int" and all(isinstance(arg, Call) and arg.op == "flag" for arg in node.args):
        return lambda *flags: reduce(arrow_function("add"), flags, pa.scalar(0))
    return None


def _mod_arrow(node: Call) -> Function | None:
    match node.type, node.args[1]:
        case "int", Constant(value=int(divisor)) if divisor > 0:
            return arrow_function("remainder")
    return None


def _mod(x: float, y: float) -> float:
    return -(-x % abs(y)) if x < 0 else x % abs(y)


def _round_options(args: Sequence[Expr], digits: int = 0) -> Options:
    require(isinstance(digits, int) and abs(digits) <= 18, "the digits must be a whole number from -18 to 18.")
    return {"digits": int(digits)}


def _round_sql(node: Call) -> str:
    digits = node.options["digits"]
    scale = literal(10 ** abs(digits), node.type)
    if node.type == "int":
        rounded = f"(abs({{0}}::HUGEINT) + {scale} // 2) // {scale} * {scale} * sign({{0}})"
        return "{0}" if digits >= 0 else f"TRY_CAST({rounded} AS BIGINT)"
    if digits < 0:
        return f"round({{0}} / {scale}) * {scale}"
    return f"CASE WHEN abs({{0}}) < {2**52} THEN round({{0}} * {scale}) / {scale} ELSE {{0}} END"


def _round(node: Call) -> Function:
    digits = node.options["digits"]
    scale = 10 ** abs(digits)
    if node.type == "int":
        return int if digits >= 0 else lambda x: (abs(x) + scale // 2) // scale * scale * _sign(x)
    if digits < 0:
        return lambda x: _half_away(x / scale) * scale
    return lambda x: _half_away(x * scale) / scale if abs(x) < 2**52 else x


def _half_away(x: float) -> float:
    fraction, whole = math.modf(x)
    return whole + math.copysign(abs(fraction) >= 0.5, x)


def _sign(x: float) -> int:
    return (x > 0) - (x < 0)


def _log1p_batch(node: Call, column: Any) -> Any:
    return arrow_function("log1p")(column)  # DuckDB has none.


def _expm1(x: float) -> float:
    # DuckDB has no expm1. Near zero, where exp(x) - 1 cancels, this identity does not.
    return math.tanh(x / 2) * (math.exp(x) + 1) if abs(x) < 1 else math.exp(x) - 1


def _extreme(name: str, doc: str, choose: Function, beats: str) -> Op:
    def python(*values: object) -> object:
        return choose((value for value in values if value is not None), default=None)

    of_two = f"{{1}} if {{0}} is None or ({{1}} is not None and {{1}} {beats} {{0}}) else {{0}}"
    signature, one_row = Signature("scalar ... -> scalar"), inlined(2, of_two, python)
    in_arrow = _on_floats(f"{choose.__name__}_element_wise")
    return Op(name, doc, signature, variadic(name), one_row, strict=False, arrow=in_arrow)


OPS = [
    replace(_exact("add", "The sum of two numbers.", BINARY, "{0} + {1}"), arrow=_add_arrow),
    _exact("sub", "The first number less the second.", BINARY, "{0} - {1}", "subtract"),
    _exact("mul", "The product of two numbers.", BINARY, "{0} * {1}", "multiply"),
    _exact("neg", "The number with its sign changed.", UNARY, "-{0}"),
    _exact("abs", "The number without its sign.", UNARY, "abs({0})"),
    Op(
        "div",
        "True division.",
        REAL_PAIR,
        "{0} / {1}",
        "{0} / {1}",
        unbounded=True,
        propagates=FIRST,
        arrow=_on_floats("divide"),
    ),
    Op(
        "mod",
        "The remainder, with the sign of the first number.",
        BINARY,
        "{0} % nullif({1}, 0)",
        _mod,
        arrow=_mod_arrow,
    ),
    Op(
        "sum",
        "The sum of any count of numbers; NULL if any is.",
        Signature("number ... -> number"),
        _sum_sql,
        _sum,
        arrow=_sum_arrow,
        unbounded=True,
        propagates=ALL,
    ),
    Op("sign", "-1, 0 or 1.", Signature("number -> int"), "sign({0})::BIGINT", _sign),
    _whole("floor", "The nearest whole number at or below.", math.floor),
    _whole("ceil", "The nearest whole number at or above.", math.ceil),
    _whole("trunc", "The number without its fraction.", math.trunc),
    Op(
        "round",
        "Rounded to `digits` decimals, with halves away from zero.",
        UNARY,
        _round_sql,
        PerCall(_round),
        _round_options,
        unbounded=True,
    ),
    _real("sqrt", "The square root.", math.sqrt, arrow=True),
    _real("cbrt", "The cube root.", math.cbrt, unbounded=False),
    Op("pow", "The first number to the power of the second.", REAL_PAIR, "pow({0}, {1})", math.pow, unbounded=True),
    _real("exp", "e to the power of the number.", math.exp, arrow=True, propagates=None),
    Op(
        "expm1",
        "exp(x) - 1, accurate near zero.",
        REAL,
        "CASE WHEN abs({0}) < 1 THEN tanh({0} / 2) * (exp({0}) + 1) ELSE exp({0}) - 1 END",
        _expm1,
        unbounded=True,
    ),
    _real("ln", "The natural logarithm.", math.log, arrow=True),
    _real("log10", "The logarithm to base 10.", math.log10),
    _real("log2", "The logarithm to base 2.", math.log2),
    Op(
        "log1p",
        "ln(1 + x), accurate near zero.",
        REAL,
        Kernel(_log1p_batch),
        math.log1p,
        unbounded=True,
        propagates=ALL,
    ),
    _real("sin", "The sine of an angle in radians.", math.sin, arrow=True, unbounded=False),
    _real("cos", "The cosine of an angle in radians.", math.cos, arrow=True, unbounded=False),
    _real("tan", "The tangent of an angle in radians.", math.tan, unbounded=False),
    _real("asin", "The inverse sine, in radians.", math.asin),
    _real("acos", "The inverse cosine, in radians.", math.acos),
    _real("atan", "The inverse tangent, in radians.", math.atan, unbounded=False, propagates=None),
    _real("tanh", "The hyperbolic tangent.", math.tanh, unbounded=False, propagates=None),
    # Adding zero turns -0.0, which nothing else tells from 0.0, into 0.0.
    Op(
        "atan2",
        "The angle of the point (y, x), in radians.",
        REAL_PAIR,
        "atan2({0} + 0e0, {1} + 0e0)",
        lambda y, x: math.atan2(y + 0.0, x + 0.0),
    ),
    _extreme("least", "The smallest value that is not NULL.", min, "<"),
    _extreme("greatest", "The largest value that is not NULL.", max, ">"),
]
