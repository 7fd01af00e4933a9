"""Filling gaps from neighbouring rows: the one transform that needs all the rows at once."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.engine.keys import group_numbers
from featurestore.expr.arrow import conform, flags, whole
from featurestore.expr.nodes import Fill


def fill(node: Fill, arguments: pa.Table, splits: NDArray[np.int8]) -> pa.ChunkedArray:
    """The filled column. `arguments` has a column for each of the node's, and `splits` a code for each row."""
    values, *rest = arguments.columns
    if rest or (splits != splits[:1]).any():
        order, first, last = _arrange([pa.chunked_array([splits]), *rest[: node.by]], rest[node.by :])
    else:
        order, first, last = None, np.zeros(1, np.int64), np.full(1, len(values) - 1)
    if order is not None:
        values = values.take(order)
    here, known = np.arange(len(values)), flags(whole(values.is_valid()))

    def before() -> pa.Array:
        found = np.maximum.accumulate(np.where(known, here, -1))
        return pa.array(found, mask=found < first)

    def after() -> pa.Array:
        found = np.minimum.accumulate(np.where(known, here, len(here))[::-1])[::-1]
        return pa.array(found, mask=found > last)

    if node.method == "interpolate":
        filled = _between(conform(values, "float"), before(), after())
    else:
        filled = values.take(before() if node.method == "forward" else after())
    return conform(filled if order is None else filled.take(pc.inverse_permutation(order)), node.type)


def _arrange(
    groups: list[pa.ChunkedArray], order_by: list[pa.ChunkedArray]
) -> tuple[NDArray[np.int64] | None, NDArray[np.int64], NDArray[np.int64]]:
    """The order that brings each group together (None if the rows have it), and there each group's ends, by row."""
    group = group_numbers(groups)
    order = None
    if order_by:
        order = pc.sort_indices(
            pa.table(order_by, names=(names := [*map(str, range(len(order_by)))])), [(n, "ascending") for n in names]
        )
        order = order.to_numpy().astype(np.int64)
        group = group[order]
    if (group[1:] < group[:-1]).any():
        together = pc.sort_indices(group).to_numpy().astype(np.int64)
        order, group = together if order is None else order[together], group[together]
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    sizes = np.diff(starts, append=len(group))
    return order, np.repeat(starts, sizes), np.repeat(starts + sizes - 1, sizes)


def _between(values: pa.ChunkedArray, before: pa.Array, after: pa.Array) -> pa.ChunkedArray:
    """As pandas: a straight line by position, the last value carried on, and nothing before the first."""
    low, high = values.take(before), values.take(after)
    share = pc.divide(
        pc.subtract(np.arange(len(values)), before).cast("double"), pc.max_element_wise(pc.subtract(after, before), 1)
    )
    return pc.coalesce(pc.add(low, pc.multiply(pc.subtract(high, low), share)), low)
