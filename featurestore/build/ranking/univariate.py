"""Scores of one column at a time against the label. Each function gives its score first, then any details."""

import numpy as np
import pyarrow as pa
from scipy import special

from featurestore.build.ranking.columns import MOST_CLASSES, Codes, codes, floats, is_number, standardized
from featurestore.build.ranking.contingency import Contingency
from featurestore.build.ranking.evidence import Label
from featurestore.build.ranking.information import information

Found = dict[str, float]
_BINS = 10


def mutual_info(values: pa.ChunkedArray, discrete: bool, label: Label) -> Found:
    """In nats. By the chain rule, a column with gaps tells what its gaps do, and then what its known values do."""
    y = label.codes if label.has_classes else label.numbers
    if discrete:
        return {"score": information(codes(values), y)}
    x = floats(values)
    if (known := ~np.isnan(x)).all():
        return {"score": information(x, y)}
    return {"score": information(known.astype(np.int64), y) + known.mean() * information(x[known], y[known])}


def anova(values: pa.ChunkedArray, discrete: bool, label: Label) -> Found:
    """F of the column between classes. Against a quantity, it is that of a straight line."""
    x = floats(values)
    known = ~np.isnan(x)
    if label.has_classes:
        groups = np.unique(label.codes[known], return_inverse=True)[1]
        z, sizes = standardized(x[:, None])[known, 0], np.bincount(groups)
        explained = np.sum(np.square(np.bincount(groups, z)) / sizes) / np.square(z).sum()
        between, within = len(sizes) - 1, len(z) - len(sizes)
    else:
        explained, between, within = np.square(correlation(values, discrete, label)["score"]), 1, int(known.sum()) - 2
    if between < 1 or within < 1:
        return {"score": np.nan}
    # A perfect fit has an infinite F, which JSON cannot hold.
    f = explained / np.maximum(1 - explained, np.finfo(float).eps) * within / between
    return {"score": f, "p_value": special.fdtrc(between, within, f)}


def chi_square(values: pa.ChunkedArray, discrete: bool, label: Label) -> Found:
    """Numbers are counts, as to scikit-learn's `chi2`. Text gets the sum over its one-hot columns, Pearson's test."""
    if not is_number(values):
        statistic, p_value, _ = _independence(codes(values), label.codes)
        return {"score": statistic, "p_value": p_value}
    x = floats(values)
    known = ~np.isnan(x)
    sizes, sums = np.bincount(label.codes[known]), np.bincount(label.codes[known], x[known])
    if np.count_nonzero(sizes) < 2:
        return {"score": np.nan}
    expected = sums.sum() * sizes[sizes > 0] / sizes.sum()
    statistic = np.sum(np.square(sums[sizes > 0] - expected) / expected)
    return {"score": statistic, "p_value": special.chdtrc(len(expected) - 1, statistic)}


def cramers_v(values: pa.ChunkedArray, discrete: bool, label: Label) -> Found:
    """A quantity with many values is first cut into tenths."""
    y = label.codes if label.has_classes else _binned(label.values)
    statistic, p_value, shorter_side = _independence(codes(values) if discrete else _binned(values), y)
    return {"score": np.sqrt(statistic / (len(y) * (shorter_side - 1))), "chi_square": statistic, "p_value": p_value}


def _binned(values: pa.ChunkedArray) -> Codes:
    if (distinct := codes(values)).max() < MOST_CLASSES:
        return distinct
    x = floats(values)
    return np.where(np.isnan(x), _BINS, np.searchsorted(np.nanquantile(x, np.arange(1, _BINS) / _BINS), x))


def _independence(x: Codes, y: Codes) -> tuple[np.float64, float, int]:
    """Pearson's statistic, its p-value, and the shorter side of the table."""
    table = Contingency(x, y)
    (rows, columns), statistic = table.shape, np.float64(table.chi_square())
    if min(rows, columns) < 2:
        return np.float64("nan"), np.nan, 1
    return statistic, special.chdtrc((rows - 1) * (columns - 1), statistic), min(rows, columns)


def correlation(values: pa.ChunkedArray, discrete: bool, label: Label) -> Found:
    """The size of Pearson's r. With two classes it is the point-biserial, and the later in sorted order is 1."""
    from scipy.stats import pearsonr

    x = floats(values)
    known = ~np.isnan(x)
    if known.sum() < 2:
        return {"score": np.nan}
    r, p_value = pearsonr(x[known], label.numbers[known])
    return {"score": abs(r), "r": r, "p_value": p_value}
