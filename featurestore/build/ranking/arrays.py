"""Columns as the arrays that estimators take."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.expr.arrays import Floats, known_numbers, sort_and_count

Codes = NDArray[np.int64]
# The most values that a sample holds, however wide its table.
_SAMPLE_VALUES = 20_000_000


def floats(values: pa.ChunkedArray) -> Floats:
    """Numbers, with NaN for NULL."""
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(), np.float64)


def matrix(table: pa.Table) -> Floats:
    result = np.empty((table.num_rows, table.num_columns), order="F")
    for position, values in enumerate(table.columns):
        result[:, position] = floats(values)
    return result


def plain(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Values that can be sorted and counted: text is not dictionary-encoded, and a list is one text."""
    if pa.types.is_list(values.type):
        return pc.binary_join(values, ", ")
    return values.cast(pa.string()) if pa.types.is_dictionary(values.type) else values


def undictionary(table: pa.Table) -> pa.Table:
    """With text as plain text, which pandas would otherwise make categorical."""
    columns = [plain(each) if pa.types.is_dictionary(each.type) else each for each in table.columns]
    return pa.table(columns, names=table.column_names)


def codes(values: pa.ChunkedArray) -> Codes:
    """Each value's place among the distinct values in sorted order, from 0. NULL is the last."""
    distinct = (values := plain(values)).unique()
    return np.asarray(pc.index_in(values, distinct.take(pc.sort_indices(distinct))).to_numpy(), np.int64)


def count_distinct(numbers: pa.ChunkedArray) -> int:
    """NULL is not counted."""
    pieces = [*map(known_numbers, numbers.chunks)]
    return sort_and_count(np.concatenate(pieces)) if pieces else 0


def standardized(values: Floats) -> Floats:
    """Each column with a mean of 0 and a standard deviation of 1. NaN becomes the mean, and a constant 0."""
    gaps = np.isnan(values)
    counts = np.maximum(len(values) - np.count_nonzero(gaps, axis=0), 1) if gaps.any() else len(values)
    # Dividing first keeps squares finite, and makes a constant's mean exact.
    result = np.where(gaps, 0, values)
    result /= np.where((largest := np.abs(result).max(axis=0)) > 0, largest, 1)
    result -= result.sum(axis=0) / counts
    result[gaps] = 0
    spread = np.sqrt(np.square(result).sum(axis=0) / counts)
    result /= np.where(spread > 0, spread, 1)
    return result


def correlations(values: Floats) -> Floats:
    """Pearson's r of each pair of columns, over the rows where both are known. NaN if either is constant there."""
    x, known = standardized(values), ~np.isnan(values)
    products = x.T @ x
    if known.all():
        spreads = np.broadcast_to(np.diag(products)[:, None], products.shape)
    else:
        weights = known.astype(np.float64)
        counts, sums = np.maximum(weights.T @ weights, 1), x.T @ weights
        products -= sums * sums.T / counts
        spreads = np.square(x).T @ weights - np.square(sums) / counts
    spreads = np.where(spreads > 1e-9, spreads, np.nan)
    return np.asarray(np.clip(products / np.sqrt(spreads * spreads.T), -1, 1))


def sample(chosen: NDArray[np.bool_], most: int, width: int, seed: int = 0) -> NDArray[np.bool_]:
    """A seeded sample of the chosen rows: all of them, or `most`, or fewer if rows of this `width` are long."""
    count, most = int(np.count_nonzero(chosen)), min(most, max(_SAMPLE_VALUES // max(width, 1), 1000))
    if count <= most:
        return chosen
    stays, result = np.zeros(count, bool), np.zeros(len(chosen), bool)
    stays[np.random.default_rng(seed).choice(count, most, replace=False)] = True
    result[chosen] = stays
    return result
