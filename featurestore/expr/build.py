"""Builders that check types, so that every expression they return can be run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from featurestore.errors import UnsuitableError, about, listed, suggest
from featurestore.expr.nodes import BUILDERS, TEMPORAL, Call, Constant, Expr, Lookup, ParamTable, Type
from featurestore.expr.ops import OPS
from featurestore.expr.values import as_type, plain, type_of

_PROMOTIONS = {("bool", "int"), ("bool", "float"), ("int", "float"), ("date", "timestamp")}


def const(value: Any, type: Type | None = None) -> Constant:
    """The same value in every row. A NULL needs its `type`."""
    type = type or type_of(plain(value))
    return Constant(type, (), as_type(value, type))


def call(op: str, *args: Any, **options: Any) -> Expr:
    """The operation `op` on `args`, which are expressions or Python values. A bare None takes its siblings' type."""
    if op not in OPS:
        raise UnsuitableError(f"There is no operation '{op}'.{suggest(op, OPS)}")
    given = [arg if arg is None or isinstance(arg, Expr) else const(arg) for arg in args]
    with about(op):
        promoted, result = _choose_overload(op, given, options)
        checked = OPS[op].check(promoted, options)
    return OPS[op].rewrite(Call(result, promoted, op, checked))


BUILDERS.update({op: partial(call, op) for op in OPS})


def lookup(table: ParamTable, keys: Mapping[str, Expr], value: str, default: Any) -> Expr:
    """The `value` column of the row of `table` that has these `keys`, or else `default`."""
    return _lookup(table, keys, [value], [default])


def pick_lookup(
    table: ParamTable, keys: Mapping[str, Expr], values: Sequence[str], defaults: Sequence[Any], pick: Expr
) -> Expr:
    """A lookup in which `pick` says, for each row, which of `values` and `defaults` to read."""
    return _lookup(table, keys, values, defaults, *([_promote(pick, "int")] if len(values) > 1 else []))


def _lookup(
    table: ParamTable, keys: Mapping[str, Expr], values: Sequence[str], defaults: Sequence[Any], *pick: Expr
) -> Lookup:
    from featurestore.expr.arrow import type_from_arrow

    type = type_from_arrow(table.rows.schema.field(values[0]).type)
    typed = tuple(as_type(default, type) for _, default in zip(values, defaults, strict=True))
    return Lookup(type, (*keys.values(), *pick), table, tuple(keys), tuple(values), typed)


def _choose_overload(op: str, args: list[Expr | None], options: dict[str, Any]) -> tuple[tuple[Expr, ...], Type]:
    """The arguments promoted to the first overload that takes them, and the type of its result."""
    refusal = None
    for wanted, result in OPS[op].signature.overloads(len(args), options):
        if all(map(_fits, args, wanted)):
            try:
                return tuple(map(_promote, args, wanted)), result
            except UnsuitableError as error:  # Text that is no date may still be a time.
                refusal = error
    found = listed(("NULL" if arg is None else arg.type for arg in args), most=8)
    raise refusal or UnsuitableError(f"expected {OPS[op].signature}, but found ({found}).")


def _fits(arg: Expr | None, type: Type) -> bool:
    if arg is None or arg.type == type or (arg.type, type) in _PROMOTIONS:
        return True
    return isinstance(arg, Constant) and arg.type == "string" and type in TEMPORAL


def _promote(arg: Expr | None, type: Type) -> Expr:
    if arg is None:
        return const(None, type)
    if arg.type == type:
        return arg
    return const(arg.value, type) if isinstance(arg, Constant) else Call(type, (arg,), "cast", {"to": type})
