"""The `cast` operation of formulas.

Stored plans fix its results, and SQL must give them too. So it takes only the canonical spellings of text, for which
DuckDB, Python and the reader of sources all agree, and gives NULL for the rest.
"""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, time

from featurestore.errors import UnsuitableError
from featurestore.expr.nodes import Call, Expr, Type
from featurestore.expr.ops.base import (
    TYPES,
    Conversion,
    Function,
    Op,
    Options,
    PerCall,
    finite,
    text,
)
from featurestore.expr.ops.times import in_calendar
from featurestore.expr.values import FLAGS, INT_MAX, INT_MIN, as_type, parse_time

_INT = r"[+-]?[0-9]{1,40}(\.0*)?"
_FLOAT = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,4})?"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"[1-9][0-9]{{3}}-[0-9]{{2}}-[0-9]{{2}}([T ]{_CLOCK}(:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})?)?)?"


def _parser(pattern: str, sql: str, python: Function) -> tuple[str, Function]:
    matches = re.compile(f" *({pattern}) *").fullmatch
    return (
        f"CASE WHEN regexp_full_match({{0}}, {text(f' *({pattern}) *')}) THEN {sql.format('trim({0})')} END",
        lambda value: python(found[1]) if (found := matches(value)) else None,
    )


def _in_range(value: int) -> int | None:
    return value if INT_MIN <= value <= INT_MAX else None


def _parse_time(value: str) -> datetime:
    moment = parse_time(value)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _print_time(value: datetime) -> str:
    printed = value.replace(tzinfo=None).isoformat(" ")
    return printed.rstrip("0") if value.microsecond else printed


_TRUTH_SQL = " ".join(f"WHEN '{word}' THEN {truth}" for word, truth in FLAGS.items())
_TIME_SQL = in_calendar("TRY_CAST({0} AS TIMESTAMPTZ)::TIMESTAMP")

_CASTS: dict[tuple[Type, Type], tuple[str, Function]] = {
    ("bool", "int"): ("{0}::BIGINT", int),
    ("bool", "float"): ("{0}::DOUBLE", float),
    ("bool", "string"): ("{0}::VARCHAR", lambda value: "true" if value else "false"),
    ("int", "bool"): ("{0} <> 0", bool),
    ("int", "float"): ("{0}::DOUBLE", float),
    ("int", "string"): ("{0}::VARCHAR", str),
    ("float", "bool"): ("{0} <> 0", bool),
    ("float", "int"): ("TRY_CAST({0} AS BIGINT)", lambda value: _in_range(round(value))),
    ("float", "string"): ("({0} + 0e0)::VARCHAR", lambda value: repr(value + 0.0)),
    ("date", "timestamp"): ("{0}::TIMESTAMP", lambda value: datetime.combine(value, time(), UTC)),
    ("date", "string"): ("{0}::VARCHAR", date.isoformat),
    ("timestamp", "date"): ("{0}::DATE", datetime.date),
    ("timestamp", "string"): ("{0}::VARCHAR", _print_time),
    ("string", "bool"): _parser(
        "[a-zA-Z01]+", f"CASE lower({{0}}) {_TRUTH_SQL} END", lambda word: FLAGS.get(word.lower())
    ),
    ("string", "int"): _parser(
        _INT, "TRY_CAST(split_part({0}, '.', 1) AS BIGINT)", lambda digits: _in_range(int(digits.partition(".")[0]))
    ),
    ("string", "float"): _parser(
        _FLOAT, finite("TRY_CAST({0} AS DOUBLE)"), lambda digits: as_type(float(digits), "float")
    ),
    ("string", "timestamp"): _parser(_TIME, _TIME_SQL, _parse_time),
    ("string", "date"): _parser(_TIME, f"({_TIME_SQL})::DATE", lambda value: _parse_time(value).date()),
}


def _options(args: Sequence[Expr], to: Type) -> Options:
    if args[0].type != to and (args[0].type, to) not in _CASTS:
        raise UnsuitableError(f"there is no conversion from {args[0].type} to {to}.")
    return {"to": to}


def _forms(node: Call) -> tuple[str, Function]:
    return _CASTS[node.args[0].type, node.type]


def _arrow(node: Call) -> Function | None:
    """Arrow widens a flag or an integer exactly as DuckDB does."""
    to = {("bool", "int"): "int64", ("int", "float"): "float64"}.get((node.args[0].type, node.type))
    return (lambda column: column.cast(to, safe=False)) if to else None


OPS = [
    Op(
        "cast",
        "The value as the type `to`, or NULL. A float goes to the nearest integer, and a half to the even one.",
        Conversion(TYPES),
        lambda node: _forms(node)[0],
        PerCall(lambda node: _forms(node)[1]),
        _options,
        arrow=_arrow,
        rewrite=lambda node: node.args[0] if node.args[0].type == node.type else node,
    )
]
