"""The functions and operators of formulas, in terms of the operations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from featurestore.errors import UnsuitableError
from featurestore.expr.build import call, const
from featurestore.expr.nodes import TEMPORAL, Constant, Expr, Type
from featurestore.expr.ops import OPS
from featurestore.expr.ops.base import one_of, require
from featurestore.expr.ops.times import MICROSECONDS, MONTHS, PARTS
from featurestore.expr.values import type_of

Value = Expr | None  # A bare NULL has no type until it meets an operation.
Build = Callable[..., Value]
# A reference, or how to build a value from so many of the values before it, with our own word for doing so.
Step = str | tuple[Build, int, str]


@dataclass(frozen=True)
class Function:
    """`parameters` reads like `x, digits?`: a `?` marks an optional one, and `...` any number more."""

    parameters: str
    doc: str
    build: Build

    def accepts(self, count: int) -> bool:
        names = self.parameters.replace(",", " ").split()
        required = sum(name[-1] not in "?." for name in names)
        return required <= count and (count <= len(names) or "..." in names)


def _op(op: str, parameters: str) -> Function:
    return Function(parameters, OPS[op].doc, partial(call, op))


def _written(value: Value, type: Type, what: str) -> Any:
    """An argument that must be the same in every row."""
    if not isinstance(value, Constant) or value.type != type or value.value is None:
        raise UnsuitableError(
            f"the {what} must be written out, as {'text in single quotes' if type == 'string' else 'a whole number'}."
        )
    return value.value


def _with_options(op: str, *options: tuple[str, Type]) -> Function:
    """An operation on one value, whose options follow it as arguments."""

    def build(value: Value, *given: Value) -> Expr:
        return call(
            op, value, **{name: _written(arg, type, name) for (name, type), arg in zip(options, given, strict=True)}
        )

    return Function(", ".join(["text", *(name for name, _ in options)]), OPS[op].doc, build)


def cast(value: Value, to: Type) -> Expr:
    if value is None or (isinstance(value, Constant) and value.type == "string" and to in TEMPORAL):
        return const(value and value.value, to)  # A mistyped date is refused, where a cast would give NULL.
    return call("cast", value, to=to)


def concat(*values: Value) -> Expr:
    return call("concat", *(cast(value, "string") for value in values))


def negate(value: Value) -> Expr:
    if isinstance(value, Constant) and value.type in ("int", "float") and value.value is not None:
        return number(-value.value)
    return call("neg", value)


def number(value: float) -> Constant:
    """A number as it was written. A whole one that is too large for an integer is a float."""
    constant = const(value, "float" if abs(value) >= 2**63 else type_of(value))
    require(constant.value is not None, "a number is too large.")
    return constant


def _is_time(value: Value) -> bool:
    return value is not None and value.type in TEMPORAL


def add(left: Value, right: Value) -> Expr:
    if _is_time(left) == _is_time(right):
        return call("add", left, right)
    day, days = (left, right) if _is_time(left) else (right, left)
    require(day and day.type == "date", "a time moves by an interval, such as INTERVAL 3 DAY.")
    return call("add_days", day, days)


def subtract(left: Value, right: Value) -> Expr:
    if not _is_time(left):
        return call("sub", left, right)
    if not _is_time(right):
        return add(left, negate(right))
    dates = left and right and left.type == right.type == "date"
    require(dates, "the difference of two times needs a unit: write date_diff('hour', start, end).")
    return call("date_diff", right, left, part="day")


def time_unit(word: str) -> str:
    return one_of(word.lower().removesuffix("s"), MONTHS | MICROSECONDS, "unit of time")


def shift(moment: Value, amount: Value, unit: str) -> Expr:
    """`moment` plus an interval. Whole days keep a date a date."""
    if unit in MONTHS:
        return call("add_months", moment, call("mul", amount, MONTHS[unit]))
    days, rest = divmod(MICROSECONDS[unit], MICROSECONDS["day"])
    if not rest and amount and amount.type == "int":
        return call("add_days", moment, call("mul", amount, days))
    return call("add_microseconds", moment, cast(call("mul", amount, MICROSECONDS[unit]), "int"))


def is_in(value: Value, *members: Value) -> Expr:
    tests = [call("eq", value, member) for member in members]
    # Constants that are all compared as one type can be found by hashing.
    constants = [member.value for test in tests if isinstance(member := test.args[1], Constant)]
    if len(constants) == len(tests) and len({test.args[0].type for test in tests}) == 1:
        return call("in", tests[0].args[0], values=constants)
    return call("or", *tests)


_WEEKDAYS = ("dow", "dayofweek", "isodow")


def _part(part: str, moment: Value, timezone: Value = None) -> Expr:
    zone = _written(timezone, "string", "time zone") if timezone else "UTC"
    if part == "epoch":
        return call("epoch", moment)
    if part in _WEEKDAYS:
        from_monday = _part("day_of_week", moment, timezone) + 1
        return from_monday if part == "isodow" else call("mod", from_monday, 7)
    return call("date_part", moment, part=ALIASES.get(part, part), timezone=zone)


def _date_part(part: Value, moment: Value, timezone: Value = None) -> Expr:
    return _part(_written(part, "string", "part").lower(), moment, timezone)


def _unit(unit: Value) -> str:
    return time_unit(_written(unit, "string", "unit"))


def _round(x: Value, digits: Value = None) -> Expr:
    return call("round", x, digits=_written(digits, "int", "number of digits") if digits else 0)


def _right(text: Value, count: Value) -> Expr:
    return call("substring", text, negate(count), count)


def _regexp_extract(text: Value, pattern: Value, group: Value = None) -> Expr:
    written, wanted = _written(pattern, "string", "pattern"), _written(group, "int", "group") if group else 1
    require(wanted in (0, 1), "the group must be 0 or 1. Write the groups before it as (?:...).")
    return call("extract", text, pattern=written if wanted else f"({written})")


def _regexp_replace(text: Value, pattern: Value, replacement: Value, flags: Value = None) -> Expr:
    letters = _written(flags, "string", "flags") if flags else ""
    require(set(letters) <= {"g", "i"}, "the flags can be 'i', to ignore case, and 'g', which changes nothing.")
    written = ("(?i)" if "i" in letters else "") + _written(pattern, "string", "pattern")
    return call("rewrite", text, pattern=written, replacement=_written(replacement, "string", "replacement"))


def _clip(x: Value, low: Value, high: Value) -> Expr:
    return call("case", call("lt", x, low), low, call("gt", x, high), high, x)


_OF_A_NUMBER = "abs sign floor ceil trunc sqrt cbrt exp expm1 ln log10 log2 log1p sin cos tan asin acos atan tanh"

FUNCTIONS: dict[str, Function] = {
    **{op: _op(op, "x") for op in [*_OF_A_NUMBER.split(), "normal_cdf", "normal_quantile"]},
    **{op: _op(op, "x, y") for op in ("pow", "mod", "nullif")},
    **{op: _op(op, "x, ...") for op in ("least", "greatest", "coalesce")},
    "atan2": _op("atan2", "y, x"),
    "log": Function("base, x", "The logarithm to a base.", lambda base, x: call("ln", x) / call("ln", base)),
    "round": Function("x, digits?", OPS["round"].doc, _round),
    "clip": Function("x, low, high", "The value, held between two bounds.", _clip),
    "pi": Function("", "3.14159...", lambda: const(math.pi)),
    "radians": Function("x", "Degrees as radians.", lambda x: call("mul", x, math.pi / 180)),
    "degrees": Function("x", "Radians as degrees.", lambda x: call("mul", x, 180 / math.pi)),
    "if": Function(
        "condition, then, otherwise?",
        "One value if the condition is true, else the other.",
        lambda test, then, otherwise=None: call("case", test, then, otherwise),
    ),
    **{op: _op(op, "text") for op in ("lower", "upper", "trim", "length")},
    **{op: _op(op, "text, other") for op in ("contains", "starts_with", "ends_with")},
    "substring": _op("substring", "text, start, length?"),
    "left": Function("text, count", "The first characters.", lambda text, count: call("substring", text, 1, count)),
    "right": Function("text, count", "The last characters.", _right),
    "replace": _op("replace", "text, old, new"),
    "concat": Function("x, ...", "The values joined as text; NULL if any is.", concat),
    "split_part": _with_options("split_part", ("separator", "string"), ("part", "int")),
    "regexp_extract": Function("text, pattern, group?", OPS["extract"].doc, _regexp_extract),
    "regexp_matches": _with_options("matches", ("pattern", "string")),
    "regexp_replace": Function("text, pattern, replacement, flags?", OPS["rewrite"].doc, _regexp_replace),
    "split": _with_options("split", ("separator", "string")),
    "list_contains": _op("list_contains", "list, text"),
    "list_join": replace(_with_options("list_join", ("separator", "string")), parameters="list, separator"),
    **{
        part: Function("time, timezone?", f"The {part.replace('_', ' ')}, as a number.", partial(_part, part))
        for part in PARTS
    },
    "day_of_week": Function("time, timezone?", "Monday is 0.", partial(_part, "day_of_week")),
    "dayofweek": Function("time, timezone?", "Sunday is 0.", partial(_part, "dow")),
    "isodow": Function("time, timezone?", "Monday is 1.", partial(_part, "isodow")),
    "epoch": _op("epoch", "time"),
    "date": Function("x", "The date of a time, in UTC, or of ISO text.", partial(cast, to="date")),
    "date_part": Function(
        "part, time, timezone?", "A part by name, such as 'hour'. Also EXTRACT(part FROM time).", _date_part
    ),
    "date_trunc": Function(
        "part, time", OPS["date_trunc"].doc, lambda unit, moment: call("date_trunc", moment, part=_unit(unit))
    ),
    "date_diff": Function(
        "part, start, end",
        OPS["date_diff"].doc,
        lambda unit, start, end: call("date_diff", start, end, part=_unit(unit)),
    ),
}

# Other names that SQL dialects give the same functions.
ALIASES = {
    "ceiling": "ceil", "power": "pow", "ifnull": "coalesce", "nvl": "coalesce", "iif": "if", "iff": "if",
    "len": "length", "char_length": "length", "substr": "substring", "startswith": "starts_with",
    "endswith": "ends_with", "regexp_like": "regexp_matches", "extract": "date_part", "datepart": "date_part",
    "datetrunc": "date_trunc", "datediff": "date_diff", "dayofyear": "day_of_year", "doy": "day_of_year",
    "weekofyear": "week", "dayofmonth": "day",
}  # fmt: skip
