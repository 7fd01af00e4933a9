"""Comparisons, three-valued logic and choices."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from featurestore.expr.nodes import Call, Expr, Type
from featurestore.expr.ops.base import (
    TYPES,
    Function,
    Kernel,
    Op,
    Options,
    Overload,
    PerCall,
    Signature,
    slots,
    variadic,
)
from featurestore.expr.values import as_json, as_type, plain

COMPARISON, CONNECTIVE = Signature("scalar scalar -> bool"), Signature("bool ... -> bool")


class _CaseSignature(Signature):
    def overloads(self, count: int, options: Options) -> Iterator[Overload]:
        for type in TYPES if count >= 3 and count % 2 else ():
            branch: list[Type] = ["bool", type]
            yield [*branch * (count // 2), type], type

    def __str__(self) -> str:
        return "(bool, value, ..., value) with values of one type"


def _case_sql(node: Call) -> str:
    *branches, otherwise = slots(node)
    whens = (f"WHEN {test} THEN {value}" for test, value in zip(branches[::2], branches[1::2], strict=True))
    return f"CASE {' '.join(whens)} ELSE {otherwise} END"


def _case(*args: Any) -> Any:
    for position in range(0, len(args) - 1, 2):
        if args[position]:
            return args[position + 1]
    return args[-1]


def _coalesce(*values: Any) -> Any:
    for value in values:
        if value is not None:
            return value
    return None


def _connective(name: str, doc: str, decisive: bool) -> Op:
    def python(*values: bool | None) -> bool | None:
        return decisive if decisive in values else None if None in values else not decisive

    return Op(name, doc, CONNECTIVE, lambda node: f" {name.upper()} ".join(slots(node)), python, strict=False)


def _in_options(args: Sequence[Expr], values: Sequence[Any]) -> Options:
    type, values = args[0].type, [plain(value) for value in values]
    if type == "int":  # No integer equals 1.5.
        values = [value for value in values if not isinstance(value, float) or value.is_integer()]
    return {"values": [as_json(as_type(value, type)) for value in values]}


def _members(node: Call) -> list[Any]:
    return [as_type(value, node.args[0].type) for value in node.options["values"]]


def _in_batch(node: Call, column: Any) -> Any:
    from featurestore.expr.matching import is_in  # Arrow loads only when a batch is run.

    return is_in(column, _members(node), node.args[0].type)


def _in(node: Call) -> Function:
    members = frozenset(_members(node))
    return (lambda value: value in members or None) if None in members else members.__contains__


OPS = [
    Op("eq", "Whether two values are equal.", COMPARISON, "{0} = {1}", operator.eq),
    Op("ne", "Whether two values differ.", COMPARISON, "{0} <> {1}", operator.ne),
    Op("lt", "Whether the first value is below the second.", COMPARISON, "{0} < {1}", operator.lt),
    Op("le", "Whether the first value is at most the second.", COMPARISON, "{0} <= {1}", operator.le),
    Op("gt", "Whether the first value is above the second.", COMPARISON, "{0} > {1}", operator.gt),
    Op("ge", "Whether the first value is at least the second.", COMPARISON, "{0} >= {1}", operator.ge),
    Op(
        "same",
        "Whether two values are equal or both NULL.",
        COMPARISON,
        "{0} IS NOT DISTINCT FROM {1}",
        operator.eq,
        strict=False,
    ),
    Op(
        "is_null",
        "Whether the value is NULL.",
        Signature("any -> bool"),
        "{0} IS NULL",
        lambda value: value is None,
        strict=False,
    ),
    Op("not", "The opposite.", Signature("bool -> bool"), "NOT {0}", operator.not_),
    _connective("and", "False if any is false, else NULL if any is NULL, else true.", decisive=False),
    _connective("or", "True if any is true, else NULL if any is NULL, else false.", decisive=True),
    # DuckDB turns a long IN into a join, which does not promise to keep the rows in order.
    Op(
        "in",
        "Whether the value is among `values`.",
        Signature("scalar -> bool"),
        Kernel(_in_batch),
        PerCall(_in),
        _in_options,
    ),
    Op(
        "case",
        "The value after the first true condition, or else the last.",
        _CaseSignature(),
        _case_sql,
        _case,
        strict=False,
    ),
    Op(
        "coalesce",
        "The first value that is not NULL.",
        Signature("any ... -> any"),
        variadic("coalesce"),
        _coalesce,
        strict=False,
    ),
    Op(
        "nullif",
        "The first value, or NULL if it equals the second.",
        Signature("scalar scalar -> scalar"),
        "CASE WHEN {0} = {1} THEN NULL ELSE {0} END",
        lambda value, other: None if value == other else value,
        strict=False,
    ),
    Op(
        "flag",
        "1 if true; 0 if false or NULL.",
        Signature("bool -> int"),
        "coalesce({0}, false)::TINYINT",
        lambda value: 1 if value else 0,
        strict=False,
    ),
]
