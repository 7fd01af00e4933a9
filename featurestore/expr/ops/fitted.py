"""Operations that apply fitted numbers. They run a batch in NumPy, where their parameters need no parsing."""

import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from featurestore.expr.nodes import Call, Expr
from featurestore.expr.ops.base import Function, Kernel, Op, Options, PerCall, Signature, one_of, require
from featurestore.expr.values import INT_MAX, INT_MIN, as_json, as_type, plain

REAL, VECTOR = Signature("float -> float"), Signature("float ... -> float")

# Up to so many, comparing with every edge beats a binary search, whose branches cannot be predicted.
_FEW_EDGES = 64


def _numpy(make: Function) -> Kernel:
    """A kernel from a function of float arrays, in which NaN stands for NULL."""

    def run(node: Call, *columns: Any) -> Any:
        import numpy as np
        import pyarrow as pa

        with np.errstate(all="ignore"):
            result = make(node)(*(column.to_numpy() for column in columns))
            missing = ~np.isfinite(result)
            result = result.astype(np.int64) if node.type == "int" else result
        return pa.chunked_array([pa.array(result, mask=missing if missing.any() else None)])

    return Kernel(run)


def _floats(values: Iterable[Any], what: str, count: int | None = None) -> list[float]:
    numbers = [as_type(value, "float") for value in values]
    require(None not in numbers, f"{what} must be finite numbers.")
    require(count in (None, len(numbers)), f"{what} must be {count} numbers, not {len(numbers)}.")
    return numbers


def _bucket_options(args: Sequence[Expr], edges: Iterable[Any], closed: str = "right") -> Options:
    type = args[0].type
    # Whole edges of an integer stay exact.
    typed = [
        as_type(edge, "float" if type == "int" and not isinstance(edge, int) else type) for edge in map(plain, edges)
    ]
    require(None not in typed and typed == sorted(typed), "the edges must be finite and in order.")
    return {"edges": [as_json(edge) for edge in typed], "closed": one_of(closed, ("right", "left"), "side")}


def _edges(node: Call) -> list[Any]:
    type, edges = node.args[0].type, node.options["edges"]
    if type == "int":  # An integer is above 2.5 when it is above 2, and at least 2.5 when it is at least 3.
        return [*map(math.floor if node.options["closed"] == "right" else math.ceil, edges)]
    return [as_type(edge, type) for edge in edges]


def _bucket_batch(node: Call, column: Any) -> Any:
    import numpy as np
    import pyarrow as pa

    from featurestore.expr.arrow import ARROW_TYPES

    edges, right, passed = _edges(node), node.options["closed"] == "right", 0
    if node.args[0].type == "int":
        passed = bisect_left(edges, INT_MIN)
        edges = edges[passed : bisect_right(edges, INT_MAX)]
    missing = column.is_null().to_numpy() if column.null_count else None
    values = (column.fill_null(0) if node.args[0].type == "int" else column).to_numpy()
    bounds = pa.array(edges, ARROW_TYPES[node.args[0].type]).to_numpy(zero_copy_only=False)
    if len(bounds) > _FEW_EDGES:
        codes = np.searchsorted(bounds, values, side="left" if right else "right")
    else:
        codes = np.zeros(len(values), np.int8)
        for bound in bounds:
            codes += (values > bound if right else values >= bound).view(np.int8)
    return pa.chunked_array([pa.array(np.add(codes, passed, dtype=np.int64), mask=missing)])


def _bucket(node: Call) -> Function:
    edges, search = _edges(node), bisect_left if node.options["closed"] == "right" else bisect_right
    return partial(search, edges)


def _interpolate_options(args: Sequence[Expr], xs: Iterable[float], ys: Iterable[float]) -> Options:
    knots = _floats(xs, "xs")
    require(knots and all(a < b for a, b in pairwise(knots)), "xs must be strictly increasing.")
    return {"xs": knots, "ys": _floats(ys, "ys", len(knots))}


def _interpolate_arrays(node: Call) -> Function:
    import numpy as np

    # With one knot, np.interp would give its value for NaN too.
    return lambda x: np.where(np.isnan(x), x, np.interp(x, node.options["xs"], node.options["ys"]))


def _interpolate(node: Call) -> Function:
    xs, ys = node.options["xs"], node.options["ys"]
    slopes = [(ys[at + 1] - ys[at]) / (xs[at + 1] - xs[at]) for at in range(len(xs) - 1)]

    def interpolate(x: float) -> Any:
        if (left := bisect_right(xs, x) - 1) < 0:
            return ys[0]
        return ys[left] if x == xs[left] or left == len(slopes) else slopes[left] * (x - xs[left]) + ys[left]

    return interpolate


def _dot_options(args: Sequence[Expr], weights: Iterable[float], bias: float = 0.0) -> Options:
    return {"weights": _floats(weights, "the weights", len(args)), "bias": _floats([bias], "the bias")[0]}


def _dot(node: Call) -> Function:
    """Serves floats and arrays alike. A matrix product would give last digits that depend on the batch's size."""
    weights, bias = node.options["weights"], node.options["bias"]
    return lambda *values: reduce(operator.iadd, map(operator.mul, weights, values), bias)


def _squared_distance(values: Sequence[Any], center: Sequence[float]) -> Any:
    total = 0.0
    for value, coordinate in zip(values, center, strict=True):
        gap = value - coordinate
        total += gap * gap
    return total


def _distance_options(args: Sequence[Expr], center: Iterable[float]) -> Options:
    return {"center": _floats(center, "the center", len(args))}


def _distance_arrays(node: Call) -> Function:
    import numpy as np

    return lambda *values: np.sqrt(_squared_distance(values, node.options["center"]))


def _distance(node: Call) -> Function:
    return lambda *values: math.sqrt(_squared_distance(values, node.options["center"]))


def _nearest_options(args: Sequence[Expr], centers: Iterable[Iterable[float]]) -> Options:
    checked = [_floats(center, "each center", len(args)) for center in centers]
    require(checked, "there must be at least one center.")
    return {"centers": checked}


def _nearest_arrays(node: Call) -> Function:
    import numpy as np

    def nearest(*values: Any) -> Any:
        least, found = np.full(len(values[0]), np.inf), np.full(len(values[0]), np.nan)
        for position, center in enumerate(node.options["centers"]):
            distance = _squared_distance(values, center)
            np.putmask(found, distance < least, position)
            np.minimum(least, distance, out=least)
        return found

    return nearest


def _nearest(node: Call) -> Function:
    def nearest(*values: float) -> int | None:
        distances = [_squared_distance(values, center) for center in node.options["centers"]]
        return distances.index(least) if (least := min(distances)) < math.inf else None

    return nearest


def _special(name: str, doc: str, function: str) -> Op:
    """A function that DuckDB lacks. Both forms call SciPy, so they agree to the last digit."""

    def arrays(node: Call) -> Any:
        import scipy.special

        return getattr(scipy.special, function)

    def scalar(node: Call) -> Function:
        compute = arrays(node)
        return lambda x: float(compute(x))

    return Op(name, doc, REAL, _numpy(arrays), PerCall(scalar), unbounded=True)


OPS = [
    Op(
        "bucket",
        "The number, from 0, of the interval between `edges` that holds the value.",
        Signature("number -> int", "time -> int"),
        Kernel(_bucket_batch),
        PerCall(_bucket),
        _bucket_options,
    ),
    Op(
        "interpolate",
        "The line through the points (`xs`, `ys`), level beyond its ends.",
        REAL,
        _numpy(_interpolate_arrays),
        PerCall(_interpolate),
        _interpolate_options,
        unbounded=True,
    ),
    Op(
        "dot",
        "`bias` plus each number times its entry of `weights`.",
        VECTOR,
        _numpy(_dot),
        PerCall(_dot),
        _dot_options,
        unbounded=True,
    ),
    Op(
        "distance",
        "The Euclidean distance to `center`.",
        VECTOR,
        _numpy(_distance_arrays),
        PerCall(_distance),
        _distance_options,
        unbounded=True,
    ),
    Op(
        "nearest",
        "The position of the nearest of `centers`; the first on a tie.",
        Signature("float ... -> int"),
        _numpy(_nearest_arrays),
        PerCall(_nearest),
        _nearest_options,
    ),
    _special("normal_cdf", "The share of a standard normal distribution below the number.", "ndtr"),
    _special("normal_quantile", "The number below which this share of a standard normal distribution lies.", "ndtri"),
]
