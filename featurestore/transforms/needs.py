"""What a transform can ask to learn from the train rows. An engine answers; a transform runs no query."""

from dataclasses import dataclass
from typing import Literal

from featurestore.expr.nodes import Expr

Aggregate = Literal["count", "count_distinct", "sum", "mean", "min", "max", "var", "var_pop", "median"]


@dataclass(frozen=True)
class Stat:
    """One aggregate of the values that are not NULL, or with no `of` the count of rows.

    Answer: a Python value. With no values it is None, and 0 for the counts. `var` is the sample's.

    Example:
        Stat("mean", inputs.x)
    """

    agg: Aggregate
    of: Expr | None = None


@dataclass(frozen=True)
class Quantiles:
    """Exact, linearly interpolated quantiles of the numbers that are not NULL.

    Answer: a list of floats, or None with no values.

    Example:
        Quantiles(inputs.x, at=(0.25, 0.75))
    """

    of: Expr
    at: tuple[float, ...]


@dataclass(frozen=True)
class Grouped:
    """Aggregates for each distinct combination of `keys`. NULL is a key; a list gives each distinct item as a key.

    Answer: a pyarrow table with the columns named in `keys` and `stats`, sorted by key with NULL last.
    With `most`, it is cut to `most + 1` rows, so that a transform can refuse cheaply.

    Example:
        Grouped({"category": inputs.x}, {"rows": Stat("count")})
    """

    keys: dict[str, Expr]
    stats: dict[str, Stat]
    most: int | None = None


@dataclass(frozen=True)
class Sample:
    """The rows in which no column is NULL: all of them or, past `most`, a seeded sample of that many.

    Answer: a pyarrow table with the columns named in `columns`, in the rows' order.

    Example:
        Sample({"x": inputs.x}, most=10_000)
    """

    columns: dict[str, Expr]
    most: int


@dataclass(frozen=True)
class Moments:
    """The means and covariances of numbers, over the rows in which none is NULL.

    Answer: the count of those rows, the vector of means and the sample covariance matrix, in NumPy.

    Example:
        Moments(tuple(inputs.xs))
    """

    of: tuple[Expr, ...]


Need = Stat | Quantiles | Grouped | Sample | Moments
