"""Replacing values from a list that is part of a definition. Unlike `case`, its cost does not grow with the list."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from featurestore.expr.nodes import Call, Expr, Lookup, ParamTable, Type
from featurestore.expr.ops.base import TYPES, Function, Kernel, Op, Options, Overload, PerCall, Signature, one_of
from featurestore.expr.values import as_json, as_type

_SCALARS = TYPES[:-1]


class _RecodeSignature(Signature):
    def overloads(self, count: int, options: Options) -> Iterator[Overload]:
        to = cast(Type, one_of(options.get("to"), _SCALARS, "type"))
        return (([type], to) for type in _SCALARS if count == 1)

    def __str__(self) -> str:
        return "(value)"


def _options(args: Sequence[Expr], pairs: Iterable[Sequence[Any]], to: Type, default: Any = None) -> Options:
    checked = [[as_json(as_type(old, args[0].type)), as_json(as_type(new, to))] for old, new in pairs]
    return {"pairs": checked, "to": to, "default": as_json(as_type(default, to))}


def _replacements(node: Call) -> tuple[dict[Any, Any], Any]:
    pairs = {as_type(old, node.args[0].type): as_type(new, node.type) for old, new in node.options["pairs"]}
    return pairs, as_type(node.options["default"], node.type)


def _recode_batch(node: Call, column: Any) -> Any:
    import pyarrow as pa  # Arrow loads only when a batch is run.

    from featurestore.expr.arrow import ARROW_TYPES
    from featurestore.expr.matching import Answers, Index

    pairs, default = _replacements(node)
    schema = pa.schema({"old": ARROW_TYPES[node.args[0].type], "new": ARROW_TYPES[node.type]})
    table = ParamTable.of(pa.table([[*pairs], [*pairs.values()]], schema=schema))
    lookup = Lookup(node.type, node.args, table, ("old",), ("new",), (default,))
    return Answers(lookup).read(Index(lookup).find([column]))


def _recode(node: Call) -> Function:
    pairs, default = _replacements(node)
    return lambda value: pairs.get(value, default)


OPS = [
    Op(
        "recode",
        "The second of the one of `pairs` whose first is the value, or else `default`. NULL is a value like any other.",
        _RecodeSignature(),
        Kernel(_recode_batch),
        PerCall(_recode),
        _options,
        strict=False,
    )
]
