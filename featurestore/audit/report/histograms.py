"""A column's histogram for each split, on bins that the splits share."""

import math
import sys
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.audit.distributions import as_number, is_categorical
from featurestore.expr.arrow import Floats, Ints
from featurestore.expr.keys import as_text
from featurestore.expr.nodes import TEMPORAL, Column

_BINS, _CATEGORIES = 30, 8
# The share of values at each end that can be outliers.
_TAIL = 0.005
# The widths, in seconds, that a bin of times can have below a day.
_CLOCK_STEPS = (1, 5, 15, 60, 300, 900, 3_600, 3 * 3_600, 12 * 3_600)
_DAY = 86_400


def histogram(values: pa.ChunkedArray, column: Column, splits: Mapping[str, Ints]) -> dict[str, Any]:
    """For each split, given as its rows' positions, the `counts` of values from one of `edges` up to the next.

    Text, and a few whole numbers, have `labels` in place of edges.
    """
    parts = [values.take(rows) for rows in splits.values()]
    whole, known = values.drop_null(), [part.drop_null() for part in parts]
    if is_categorical(column) or _has_few_values(whole, 1 if column.type == "float" else _CATEGORIES):
        shared, counts = _by_label(whole, known, column)
    else:
        shared, counts = _by_bin([np.sort(as_number(part).to_numpy()) for part in known], column)
    series = zip(splits, parts, counts, strict=True)
    return shared | {
        "splits": [{"name": name, "rows": len(p), "missing": p.null_count, "counts": own} for name, p, own in series]
    }


def _has_few_values(values: pa.ChunkedArray, most: int) -> bool:
    """The first rows nearly always show that there are many."""
    return all(len(some.unique()) <= most for some in (values[:100], values))


def _by_label(
    whole: pa.ChunkedArray, parts: list[pa.ChunkedArray], column: Column
) -> tuple[dict[str, Any], list[list[int]]]:
    """The commonest categories, or a few numbers in order."""
    order = [("values", "ascending")]
    if is_categorical(column):
        whole, parts, order = as_text(whole), [*map(as_text, parts)], [("counts", "descending"), *order]
    labels = pa.table(pc.value_counts(whole)).sort_by(order)["values"][:_CATEGORIES]
    positions = (pc.index_in(part, labels.combine_chunks()).drop_null().to_numpy() for part in parts)
    counts = [np.bincount(each, minlength=len(labels)).tolist() for each in positions]
    return {"labels": as_text(labels).to_pylist()}, counts


def _by_bin(parts: list[Floats], column: Column) -> tuple[dict[str, Any], list[list[int]]]:
    """Each of `parts` is sorted. Far outliers are left out, or they would squeeze all the rest into one bin."""
    numbers = np.sort(np.concatenate(parts))
    least, low, high, most = (numbers.item(round(share * (len(numbers) - 1))) for share in (0, _TAIL, 1 - _TAIL, 1))
    reach = (high - low) / 2 or math.inf
    edges = _round_edges(least if least >= low - reach else low, most if most <= high + reach else high, column)
    counts = [np.diff(part.searchsorted(edges)).tolist() for part in parts]
    return {"edges": edges, "range": [least, most], "is_time": column.type in TEMPORAL}, counts


def _round_edges(low: float, high: float, column: Column) -> list[float]:
    """Edges from at most `low` to above `high`. They are multiples of a round step, so they print exactly."""
    start, stop = Decimal(repr(low)), Decimal(repr(high))
    finest = Decimal(4 * math.ulp(max(abs(low), abs(high))))
    needed = max((stop - start) / _BINS, finest, Decimal(column.type in ("int", "date")))
    if column.type == "date" or (column.type in TEMPORAL and needed > _CLOCK_STEPS[-1]):
        step = _DAY * _round_up(max(needed / _DAY, Decimal(1)))
    elif column.type in TEMPORAL and needed > 1:
        step = next(Decimal(each) for each in _CLOCK_STEPS if each >= needed)
    else:
        step = _round_up(needed)
    edges = [float(step * n) for n in range(math.floor(start / step), math.floor(stop / step) + 2)]
    edges[-1] = max(edges[-1], math.nextafter(high, math.inf))
    return [max(-sys.float_info.max, min(edge, sys.float_info.max)) for edge in edges]


def _round_up(size: Decimal) -> Decimal:
    """The next number that is 1, 2 or 5 times a power of ten."""
    return next(step for digit in (1, 2, 5, 10) if (step := Decimal(digit).scaleb(size.adjusted())) >= size)
