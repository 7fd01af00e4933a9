"""The expression that reads another source's rows, as they were known at a row's time."""

from dataclasses import dataclass

from featurestore.expr.nodes import Column, Expr


@dataclass(frozen=True, eq=False)
class History(Expr):
    """What another `source` held for the row's key at the row's time. Programs receive it as an input.

    The arguments are columns of the row: one for each of `keys`, then its time if the source has one.
    `keys`, `time`, `available`, `value` and `where` are expressions over the source's own columns.
    """

    source: str
    keys: tuple[Column, ...]
    time: Column | None
    available: Column | None
    value: Expr
    where: Expr | None
    agg: str  # "lookup", or the name of an aggregate
    window: int | None  # microseconds; for a lookup, its max_age
    q: float | None
