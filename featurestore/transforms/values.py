"""Single values, as they pass between settings, parameters, column names and expressions."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Annotated, Any

from pydantic import BeforeValidator

from featurestore.errors import UnsuitableError
from featurestore.expr import DRAW, Expr, Type, call, const
from featurestore.expr.values import INT_MAX, INT_MIN, as_json, as_type, plain
from featurestore.transforms.base import Input


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and INT_MIN <= value <= INT_MAX else value


def _setting(value: Any) -> Any:
    """One form for settings that hash alike, so that they also give the same type of column."""
    value = _whole(plain(value))
    if not isinstance(value, bool | int | float | str | date):
        raise ValueError("expected one value: text, a number, true, false or a date.")
    return float(value) if isinstance(value, int) and not INT_MIN <= value <= INT_MAX else as_json(value)


# A setting that stands for a value of a column.
Value = Annotated[bool | int | float | str, BeforeValidator(_setting)]


def fits(value: Any, type: Type) -> bool:
    """Whether a column of `type` can hold a JSON value."""
    try:
        as_type(value, type)
    except UnsuitableError:
        return False
    return True


def common_type(values: Iterable[Any]) -> Type | None:
    """The type of a column made of a setting's values. None if there are none but NULL, or no type holds them all."""
    kinds = {type(value) for value in values if value is not None}
    if str in kinds:
        return "string" if len(kinds) == 1 else None
    return "float" if float in kinds else "int" if int in kinds else "bool" if kinds else None


def holding(type: Type, values: Sequence[Any]) -> Type | None:
    """The narrowest type for a column of `type` to which `values` are added, if there is one."""
    wider: dict[Type, list[Type]] = {"bool": ["int", "float"], "int": ["float"]}
    return next((to for to in [type, *wider.get(type, [])] if all(fits(value, to) for value in values)), None)


def misfit(value: Any, given: Input, setting: str) -> UnsuitableError:
    """The refusal of a setting's value that the column cannot hold."""
    way_out = "Put it in quotes." if given.type == "string" else "Give a value of that type."
    return UnsuitableError(f"`{setting}` has {value!r}, but {given.reference} is of type {given.type}. {way_out}")


def of_column(values: Sequence[Any], given: Input, setting: str) -> list[Any]:
    """A setting's values as the column holds them. Refuses one that could never be in it."""
    for value in values:
        if not fits(value, given.type):
            raise misfit(value, given, setting)
    return [as_type(value, given.type) for value in values]


def suffix(value: Any) -> str:
    """A JSON value as the end of a column's name."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(_whole(value))


def numbered(count: int) -> tuple[str, ...]:
    """The suffixes of so many columns that have no names of their own."""
    return tuple(str(position) for position in range(1, count + 1))


def cast(x: Expr, type: Type) -> Expr:
    """`x` as `type`."""
    return call("cast", x, to=type)


def number(x: Expr) -> Expr:
    """`x` as a float, whose arithmetic cannot overflow as an integer's does."""
    return cast(x, "float")


def fold_among(folds: int) -> Expr:
    """A train row's fold, counted from 0. It is NULL for any other row."""
    return call("mod", DRAW, folds)


def unless_null(x: Expr, result: Expr) -> Expr:
    """`result`, but NULL wherever `x` is."""
    return call("case", call("is_null", x), None, result)


def zero_within(x: Expr, noise: float | None) -> Expr:
    """`x`, but exactly 0 wherever it is within `noise` of it, so that no later step can magnify what rounding left."""
    return call("case", call("le", call("abs", x), noise), 0.0, x) if noise else x


def clamp(x: Expr, lower: float | None, upper: float | None) -> Expr:
    """`x` held within the bounds that are given. NULL stays NULL."""
    branches: list[Expr] = []
    for beyond, bound in (("lt", lower), ("gt", upper)):
        if bound is not None:
            branches += [call(beyond, x, limit := const(bound, x.type)), limit]
    return call("case", *branches, x)
