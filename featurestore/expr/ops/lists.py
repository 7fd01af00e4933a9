"""Lists of text."""

import operator
from collections.abc import Sequence

from featurestore.expr.nodes import Call, Expr
from featurestore.expr.ops.base import Function, Op, Options, PerCall, Signature, require, slots
from featurestore.expr.ops.text import SPACES, separator_options
from featurestore.expr.sql import text
from featurestore.expr.values import as_type


def _split_sql(node: Call) -> str:
    parts = f"string_split({{0}}, {text(node.options['separator'])})"
    return f"list_filter(list_transform({parts}, lambda item: trim(item, {text(SPACES)})), lambda item: item <> '')"


def _split(node: Call) -> Function:
    separator = node.options["separator"]
    return lambda value: [item for part in value.split(separator) if (item := part.strip(SPACES))]


def _join_options(args: Sequence[Expr], separator: str) -> Options:
    require(isinstance(separator, str), "the separator must be text.")
    return {"separator": as_type(separator, "string")}


def _join_sql(node: Call) -> str:
    joined = f"list_aggregate({{0}}, 'string_agg', {text(node.options['separator'])})"
    return f"CASE WHEN {{0}} IS NOT NULL THEN coalesce({joined}, '') END"


def _join(node: Call) -> Function:
    separator = node.options["separator"]
    return lambda items: separator.join(_present(*items))


def _present(*items: str | None) -> list[str]:
    return [item for item in items if item is not None]


OPS = [
    Op(
        "split",
        "The trimmed, non-empty items between `separator`s.",
        Signature("string -> list"),
        _split_sql,
        PerCall(_split),
        separator_options,
    ),
    Op(
        "list_contains",
        "Whether the list holds the text.",
        Signature("list string -> bool"),
        "CASE WHEN {1} IS NOT NULL THEN list_contains({0}, {1}) END",
        operator.contains,
    ),
    Op(
        "list_of",
        "A list of the texts that are not NULL.",
        Signature("string ... -> list"),
        lambda node: f"list_filter([{', '.join(slots(node))}], lambda item: item IS NOT NULL)",
        _present,
        strict=False,
    ),
    Op(
        "list_join",
        "The items, with `separator` between them.",
        Signature("list -> string"),
        _join_sql,
        PerCall(_join),
        _join_options,
    ),
]
