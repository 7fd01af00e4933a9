"""A formula's text as a sqlglot tree.

The tokens are edited first. A word that stands where a value should is quoted, so that a column may be called `rows.at`
or `year`. A function's name is disguised, so that sqlglot passes the call through as it was written.
"""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.tokenizer_core import Token
from sqlglot.tokenizer_core import TokenType as T

from featurestore.errors import DefinitionError, suggest
from featurestore.expr.functions import ALIASES, FUNCTIONS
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
        token.text = DISGUISE + _function(word) if after == T.L_PAREN or word in _CLOCK else written


def _function(word: str) -> str:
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
