"""A formula's text as the steps that build its expression, by way of a sqlglot tree. Other syntax is refused.

The tokens are edited first. A word that stands where a value should is quoted, so that a column may be called `rows.at`
or `year`. A function's name is disguised, so that sqlglot passes the call through as it was written.
"""

import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokenizer_core import Token
from sqlglot.tokenizer_core import TokenType as T

from featurestore.errors import DefinitionError, counted, suggest
from featurestore.expr import functions
from featurestore.expr.build import call, const
from featurestore.expr.functions import ALIASES, FUNCTIONS, Build, Step, Value
from featurestore.expr.nodes import Constant, Expr, Type
from featurestore.limits import FORMULA_DEPTH

DISGUISE = "function "
_TOO_DEEP = f"it is nested more than {FORMULA_DEPTH} levels deep. Split it into several features."

_BEFORE_A_VALUE = {
    T.L_PAREN, T.COMMA, T.DOT, T.PLUS, T.DASH, T.STAR, T.SLASH, T.MOD, T.CARET, T.DSTAR, T.DPIPE, T.EQ, T.NEQ, T.LT,
    T.LTE, T.GT, T.GTE, T.AND, T.OR, T.NOT, T.CASE, T.WHEN, T.THEN, T.ELSE, T.BETWEEN, T.LIKE, T.ILIKE, T.FROM,
}  # fmt: skip
_RESERVED = {T.NOT, T.CASE, T.WHEN, T.NULL, T.TRUE, T.FALSE, T.IN, T.LIKE, T.ILIKE, T.BETWEEN, T.DISTINCT}
_SYMBOLS = _BEFORE_A_VALUE | {T.R_PAREN, T.DCOLON, T.NUMBER, T.STRING, T.IDENTIFIER}
_UNIT_FIRST = {DISGUISE + name for name in ("date_part", "date_trunc", "date_diff")}

_CLOCK = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}
_CHANGING = {*_CLOCK, "now", "today", "getdate", "random", "rand", "uuid"}
_ACROSS_ROWS = {
    "sum", "avg", "mean", "count", "min", "max", "median", "mode", "std", "stddev", "variance", "quantile", "first",
    "last", "lag", "lead", "rank", "dense_rank", "row_number", "ntile",
}  # fmt: skip

_FRAMES_PER_LEVEL = 40
_stack_lock = threading.Lock()


def parse(text: str) -> Any:
    dialect = DuckDB()
    try:
        # At the very start, a word such as `show` would be read as a command.
        tokens = dialect.tokenize(source := f"({text}")[1:]
    except TokenError:
        raise DefinitionError("a quote or a comment is not closed.") from None
    if not tokens:
        raise DefinitionError("it is empty.")
    _edit(tokens, source)
    _check_depth(tokens)
    try:
        with _deep_stack():
            return dialect.parser().parse(tokens, source)[0]
    except RecursionError:
        raise DefinitionError(_TOO_DEEP) from None
    except ParseError as error:
        near = error.errors[0].get("highlight") if error.errors else None
        raise DefinitionError(f"it is not valid SQL{f' near {near!r}' if near else ''}.") from None


@contextmanager
def _deep_stack() -> Iterator[None]:
    """sqlglot spends so many frames on each level that Python's default limit would stop it well short of ours."""
    with _stack_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + FORMULA_DEPTH * _FRAMES_PER_LEVEL)
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def _check_depth(tokens: list[Token]) -> None:
    depth = signs = 0
    for token in tokens:
        depth += (token.token_type in (T.L_PAREN, T.CASE)) - (token.token_type in (T.R_PAREN, T.END))
        signs = signs + 1 if token.token_type in (T.NOT, T.DASH, T.PLUS) else 0
        if max(depth, signs) > FORMULA_DEPTH:
            raise DefinitionError(_TOO_DEEP)


def _edit(tokens: list[Token], source: str) -> None:
    edge = Token(T.L_PAREN, "")
    for position, token in enumerate(tokens):
        before = tokens[position - 1] if position else edge
        after = tokens[position + 1].token_type if position + 1 < len(tokens) else None
        written = source[token.start : token.end + 1]
        token.comments = []
        if not re.fullmatch(r"[^\W\d][\w\s]*", written):
            _check_symbol(token, written)
        elif T.DOT in (before.token_type, after):
            token.token_type, token.text = T.IDENTIFIER, written
        elif position > 1 and tokens[position - 2].text in _UNIT_FIRST:
            token.token_type, token.text = T.STRING, written
        elif before.token_type in _BEFORE_A_VALUE:
            _edit_value(token, written, after)
        elif token.token_type in (T.FROM, T.FOR) and before.token_type != T.DISTINCT:
            token.token_type = T.COMMA  # As in EXTRACT(year FROM t) and SUBSTRING(s FROM 1 FOR 2).


def _check_symbol(token: Token, written: str) -> None:
    if token.token_type == T.SEMICOLON:
        raise DefinitionError("it must be one expression, with no semicolon.")
    if written == "//":
        raise DefinitionError("there is no // operator. Write floor(x / y).")
    if token.token_type not in _SYMBOLS:
        raise DefinitionError(
            f"{written!r:.40} has no meaning here. Put text in single quotes, and an unusual name in double quotes."
        )


def _edit_value(token: Token, written: str, after: T | None) -> None:
    """Decide what a word is that stands where a value should."""
    word = written.lower()
    if word == "select" or (word, after) in (("exists", T.L_PAREN), ("with", T.VAR)):
        raise DefinitionError("it cannot hold a query. To read other rows, use a lookup or an aggregate.")
    starts_syntax = (
        token.token_type in _RESERVED
        or (word in ("cast", "try_cast") and after == T.L_PAREN)
        or (word in ("date", "timestamp", "timestamptz", "datetime") and after == T.STRING)
        or (word == "interval" and after in (T.STRING, T.NUMBER, T.L_PAREN))
    )
    if not starts_syntax:
        token.token_type = T.IDENTIFIER
        token.text = DISGUISE + _function_name(word) if after == T.L_PAREN or word in _CLOCK else written


def _function_name(word: str) -> str:
    if (name := ALIASES.get(word, word)) in FUNCTIONS:
        return name
    if word in _CHANGING:
        raise DefinitionError(f"{word}() would change from one run to the next. Use a column or a fixed value.")
    if word in _ACROSS_ROWS:
        instead = {"min": "least(x, y), ", "max": "greatest(x, y), "}.get(word, "")
        raise DefinitionError(
            f"{word}() reads other rows, and a formula sees one. Use {instead}the `group` transform or `aggregate`."
        )
    raise DefinitionError(f"there is no function '{word}'.{suggest(word, FUNCTIONS)}")


# How to build a node, and from the values of which other nodes.
_Rule = tuple[Build, Sequence[Any]]

_COMPARISONS: dict[Any, str] = {exp.EQ: "eq", exp.NEQ: "ne", exp.LT: "lt", exp.LTE: "le", exp.GT: "gt", exp.GTE: "ge"}
_BINARY: dict[Any, Build] = {
    **{kind: partial(call, op) for kind, op in _COMPARISONS.items()},
    exp.Add: functions.add,
    exp.Sub: functions.subtract,
    exp.Mul: partial(call, "mul"),
    exp.Div: partial(call, "div"),
    exp.Mod: partial(call, "mod"),
    exp.Pow: partial(call, "pow"),
    exp.And: partial(call, "and"),
    exp.Or: partial(call, "or"),
    exp.DPipe: functions.concat,
    exp.Like: partial(call, "like"),
    exp.ILike: lambda text, pattern: call("like", call("lower", text), call("lower", pattern)),
    exp.NullSafeEQ: partial(call, "same"),
    exp.NullSafeNEQ: lambda left, right: call("not", call("same", left, right)),
}
_TYPE_NAMES: dict[Type, str] = {
    "int": "TINYINT SMALLINT INT BIGINT",
    "float": "FLOAT DOUBLE",
    "string": "TEXT VARCHAR CHAR",
    "bool": "BOOLEAN",
    "date": "DATE",
    "timestamp": "TIMESTAMP TIMESTAMPNTZ TIMESTAMPTZ DATETIME",
}
_TYPES = {name: type for type, names in _TYPE_NAMES.items() for name in names.split()}
_INTERVAL_PART = r"\s*([+-]?[0-9]{1,18}(?:\.[0-9]+)?)\s*([a-zA-Z]+)\s*"


def translate(tree: Any) -> tuple[Step, ...]:
    """The steps in postfix order. A long flat sum is a very deep tree, so this does not recurse."""
    steps: list[Step] = []
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, exp.Column):
            steps.append(_reference(node))
            continue
        build, operands = _rule(node)
        if node.args.get("negate"):
            steps.append((partial(call, "not"), 1, "not"))
        if not isinstance(node, exp.Paren):
            steps.append((build, len(operands), _word(node)))
        pending += operands
    return tuple(reversed(steps))


def _word(node: Any) -> str:
    """What tells a node from others with the same operands. Versions are hashed from it, so it must never change."""
    match node:
        case exp.Literal():
            return f"'{node.this}" if node.is_string else repr(_number(node.this).value)
        case exp.Boolean():
            return str(node.this).lower()
        case exp.Cast():
            return f"cast {_TYPES[node.to.this.name]}"
        case exp.Anonymous():
            return f"{node.name.removeprefix(DISGUISE)}()"
        case exp.Case() if node.this is not None:
            return "case of"
        case exp.Add() | exp.Sub() if interval := next(filter(_is_interval, (node.expression, node.this)), None):
            return " ".join([node.key, *(unit for _, unit in _interval_parts(interval))])
    return str(node.key)


def _is_interval(node: Any) -> bool:
    return isinstance(node, exp.Interval)


def _reference(node: Any) -> str:
    if len(node.parts) > 2 or not all(isinstance(part, exp.Identifier) and part.name for part in node.parts):
        raise DefinitionError('a column is written source.column, or source."any other name".')
    return ".".join(part.name for part in node.parts)


def _rule(node: Any) -> _Rule:
    _refuse_ambiguity(node)
    match node:
        case exp.Paren():
            return lambda value: value, [node.this]
        case exp.Null():
            return _fixed(None)
        case exp.Boolean():
            return _fixed(const(node.this))
        case exp.Literal():
            return _fixed(const(node.this) if node.is_string else _number(node.this))
        case exp.Neg():
            return functions.negate, [node.this]
        case exp.Not():
            return partial(call, "not"), [node.this]
        case exp.Add() | exp.Sub() if isinstance(node.expression, exp.Interval):
            return _shift(node.this, node.expression, backwards=isinstance(node, exp.Sub))
        case exp.Add() if isinstance(node.this, exp.Interval):
            return _shift(node.expression, node.this, backwards=False)
        case exp.Is() if isinstance(node.expression, exp.Null):
            return partial(call, "is_null"), [node.this]
        case exp.Is() if isinstance(node.expression, exp.Boolean):
            return partial(call, "same"), [node.this, node.expression]
        case exp.Between() if not node.args.get("symmetric"):
            return _between, [node.this, node.args["low"], node.args["high"]]
        case exp.In() if node.expressions:
            return functions.is_in, [node.this, *node.expressions]
        case exp.Case():
            return _case(node)
        case exp.Cast() if not (node.args.get("format") or node.args.get("default")):
            return _cast(node)
        case exp.Anonymous():
            return _function(node)
        case _ if type(node) in _BINARY:
            return _BINARY[type(node)], [node.this, node.expression]
    raise DefinitionError(_refusal(node))


def _refusal(node: Any) -> str:
    match node:
        case exp.Alias():
            return f"an operator is missing before '{node.alias}'. A name with a space in it goes in double quotes."
        case exp.Interval():
            return "an interval can only be added to a date or a time, or subtracted from one."
        case exp.AtTimeZone():
            return "give the zone to the function that needs it, as in hour(t, 'Europe/Paris')."
        case exp.Window() | exp.Filter():
            return "it cannot read other rows. Use the `group` transform or `aggregate`."
    return f"it uses SQL that formulas do not have ({getattr(node, 'key', 'an empty value')})."


def _refuse_ambiguity(node: Any) -> None:
    """Refuse what SQL and Python would both accept, with different answers."""
    if isinstance(node, exp.Pow) and isinstance(node.this, exp.Neg):
        raise DefinitionError("-x ^ y could mean two things. Write -(x ^ y) or (-x) ^ y.")
    if isinstance(node, exp.Pow) and isinstance(node.this, exp.Pow):
        raise DefinitionError("x ^ y ^ z could mean two things. Write x ^ (y ^ z) or (x ^ y) ^ z.")
    if type(node) in _COMPARISONS and {type(node.this), type(node.expression)} & _COMPARISONS.keys():
        raise DefinitionError("comparisons cannot be chained. Write x < y AND y < z.")


def _fixed(value: Value) -> _Rule:
    return lambda: value, []


def _number(written: str) -> Constant:
    try:
        return functions.number(int(written) if written.lstrip("+-").isdecimal() else float(written))
    except ValueError:
        raise DefinitionError(f"{written!r:.40} is not a number.") from None


def _between(value: Value, low: Value, high: Value) -> Expr:
    return call("and", call("ge", value, low), call("le", value, high))


def _case(node: Any) -> _Rule:
    branches = [part for branch in node.args["ifs"] for part in (branch.this, branch.args["true"])]
    operands = [*branches, node.args.get("default") or exp.Null()]
    if node.this is None:
        return partial(call, "case"), operands

    def by_value(subject: Value, *args: Value) -> Expr:
        tested = list(args)
        tested[:-1:2] = [call("eq", subject, value) for value in args[:-1:2]]
        return call("case", *tested)

    return by_value, [node.this, *operands]


def _cast(node: Any) -> _Rule:
    name = getattr(node.to.this, "name", "")
    if name not in _TYPES:
        raise DefinitionError(f"a cast must be to one of {', '.join(_TYPE_NAMES)}. For decimals, use round(x, digits).")
    return partial(functions.cast, to=_TYPES[name]), [node.this]


def _function(node: Any) -> _Rule:
    name, count = node.name.removeprefix(DISGUISE), len(node.expressions)
    if name not in FUNCTIONS:
        raise DefinitionError(f"there is no function '{name}'.")
    if name == "log" and count == 1:
        raise DefinitionError("log(x) has base 10 in SQL and base e in Python. Write ln(x), log10(x) or log(base, x).")
    if not (function := FUNCTIONS[name]).accepts(count):
        raise DefinitionError(f"{name}({function.parameters}) was given {counted(count, 'argument')}.")
    return function.build, node.expressions


def _interval_parts(interval: Any) -> list[tuple[Any, str]]:
    """Each amount, and its unit."""
    if isinstance(interval.this, exp.Literal):
        written = f"{interval.this.name} {interval.text('unit')}"
        if re.sub(_INTERVAL_PART, "", written):
            raise DefinitionError(
                f"'{written.strip()}' is not an interval. Write INTERVAL 3 DAY or INTERVAL '1 day 2 hours'."
            )
        parts = [
            (exp.Literal(this=amount, is_string=False), unit) for amount, unit in re.findall(_INTERVAL_PART, written)
        ]
    else:
        parts = [(interval.this, interval.text("unit"))]
    return [(amount, functions.time_unit(unit)) for amount, unit in parts]


def _shift(moment: Any, interval: Any, backwards: bool) -> _Rule:
    parts = _interval_parts(interval)
    units = [unit for _, unit in parts]

    def build(value: Value, *amounts: Value) -> Value:
        for amount, unit in zip(amounts, units, strict=True):
            value = functions.shift(value, functions.negate(amount) if backwards else amount, unit)
        return value

    return build, [moment, *(amount for amount, _ in parts)]
