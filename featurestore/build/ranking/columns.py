"""A build's columns as estimators take them: which hold categories, which hold quantities, and their arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.engine.keys import SortedCodes
from featurestore.engine.statistics import MomentSums, unit_of
from featurestore.expr.arrow import Floats, known_numbers, sort_and_count
from featurestore.expr.history import History
from featurestore.expr.keys import as_text, comparable
from featurestore.expr.nodes import DRAW, NUMERIC, Column
from featurestore.expr.plan import LABEL_ID, Plan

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
    """Values that can be sorted, counted and shown: text is not dictionary-encoded, and a list is one text."""
    return as_text(values) if pa.types.is_list(values.type) else comparable(values)


def undictionary(table: pa.Table) -> pa.Table:
    """With text as plain text, which pandas would otherwise make categorical."""
    columns = [plain(each) if pa.types.is_dictionary(each.type) else each for each in table.columns]
    return pa.table(columns, names=table.column_names)


def codes(values: pa.ChunkedArray) -> Codes:
    """Each value's place among the distinct values in sorted order, from 0. NULL is the last."""
    places = SortedCodes.of(values).codes
    return (np.cumsum(np.bincount(places) > 0) - 1)[places]


def commonest_codes(values: pa.ChunkedArray, count: int) -> Codes:
    """A code for each of the `count` commonest values, from 0, and one more for all the rest."""
    found = codes(values)
    return np.asarray(np.argsort(np.argsort(-np.bincount(found), kind="stable"))[found].clip(max=count))


def quantile_bins(numbers: pa.ChunkedArray, count: int) -> Codes:
    """A code for each of `count` bins that hold about equally many values, and one more for NULL."""
    x = floats(numbers)
    return np.where(np.isnan(x), count, np.searchsorted(np.nanquantile(x, np.arange(1, count) / count), x))


def mean_ranks(values: Floats | Codes) -> Floats:
    """Ranks from 1, where equal values share their mean. SciPy's takes longer to import than a small file to read."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[places])


def count_distinct(numbers: pa.ChunkedArray) -> int:
    """NULL is not counted."""
    pieces = [*map(known_numbers, numbers.chunks)]
    return sort_and_count(np.concatenate(pieces)) if pieces else 0


def standardized(values: Floats) -> Floats:
    """Each column with a mean of 0 and a standard deviation of 1. NaN becomes the mean.

    A column that is constant, or that differs only by rounding, becomes 0.
    """
    result = np.zeros_like(values, order="F")
    for column, scores in zip(values.T, result.T, strict=True):
        known = ~np.isnan(column)
        x = column[known] / unit_of(column[known])
        moments = MomentSums.partial([x], order=2)
        if (variance := moments.variance(ddof=0)[0]) > 0:
            rough, remainder = moments.mean_in_parts()
            scores[known] = (x - rough - remainder) / np.sqrt(variance)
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


# A label of whole numbers with more distinct values than this is a quantity.
MOST_CLASSES = 20


def reads(plan: Plan, column: Column) -> list[Column]:
    """The columns of the same row that a column's value is computed from."""
    if column.id not in plan.outputs or isinstance(expr := plan.outputs[column.id][1].expr, History):
        return []
    return list(expr.columns())


def is_discrete(plan: Plan, column: Column) -> bool:
    """Whether the values are text, flags or codes, or are made from one column of flags or codes."""
    if column.type in ("string", "bool", "list") or (column.id in plan.outputs and plan.outputs[column.id][0].discrete):
        return True
    inputs = reads(plan, column)
    return len(inputs) == 1 and inputs[0].type in NUMERIC and is_discrete(plan, inputs[0])


def follows_categories(plan: Plan, column: Column) -> bool:
    """Whether categories alone decide the value, as they do a target encoding's."""
    inputs = [each for each in reads(plan, column) if each.id not in (DRAW.id, LABEL_ID)]
    return is_discrete(plan, column) or (bool(inputs) and all(follows_categories(plan, each) for each in inputs))


def holds_classes(values: pa.ChunkedArray) -> bool:
    """Whether its values alone show a label to be one to classify by, rather than a quantity."""
    if not is_number(values) or pa.types.is_boolean(values.type):
        return not pa.types.is_temporal(values.type)
    distinct = comparable(values).unique().drop_null().to_numpy()
    are_few = len(distinct) <= min(MOST_CLASSES, len(values) - 1)
    return len(distinct) <= 2 or (are_few and not (distinct % 1).any())


def label_holds_classes(plan: Plan, values: pa.ChunkedArray) -> bool:
    """As `holds_classes`, for the label of a plan that has one. Codes are classes, however many there are."""
    return holds_classes(values) or all(is_discrete(plan, column) for column in plan.label.values())


def is_number(values: pa.ChunkedArray) -> bool:
    return any(test(values.type) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean))


def is_flag(values: pa.ChunkedArray) -> bool:
    """Whether numbers take at most two values, whatever the plan says of them."""
    return all(pc.count_distinct(comparable(some)).as_py() <= 2 for some in (values[:1000], values))
