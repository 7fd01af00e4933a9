"""The score that each method of ranking gives.

The univariate methods judge one column against the label, and give its `score` with any details. The others depend on
all the columns: coefficients, redundancy, and forward and backward selection.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import special

from featurestore import limits
from featurestore.build.ranking.association import Contingency, information
from featurestore.build.ranking.columns import (
    MOST_CLASSES,
    Codes,
    codes,
    correlations,
    floats,
    is_number,
    quantile_bins,
    standardized,
)
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import Floats
from featurestore.transforms.fitting import quietly


@dataclass(frozen=True)
class Label:
    name: str
    values: pa.ChunkedArray
    has_classes: bool

    @cached_property
    def codes(self) -> Codes:
        return codes(self.values)

    @cached_property
    def numbers(self) -> Floats:
        """The values if they are numbers, and else their places in sorted order."""
        return floats(self.values) if is_number(self.values) else self.codes.astype(float)

    @property
    def distinct(self) -> int:
        return int(self.codes.max()) + 1


@dataclass(frozen=True)
class Score:
    """`value` is None if the data leaves it undefined, as for a constant, or if the column is `unsuited`."""

    column: str
    value: float | None
    details: dict[str, float | str | None] = field(default_factory=dict)
    # Why the method cannot judge the column.
    unsuited: str | None = None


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
    return distinct if (distinct := codes(values)).max() < MOST_CLASSES else quantile_bins(values, _BINS)


def _independence(x: Codes, y: Codes) -> tuple[np.float64, float, int]:
    """Pearson's statistic, its p-value, and the shorter side of the table."""
    table = Contingency(x, y)
    (rows, columns), statistic = table.shape, np.float64(table.chi_square())
    if min(rows, columns) < 2:
        return np.float64("nan"), np.nan, 1
    return statistic, special.chdtrc((rows - 1) * (columns - 1), statistic), min(rows, columns)


def correlation(values: pa.ChunkedArray, discrete: bool, label: Label) -> Found:
    """The size of Pearson's r. With two classes it is the point-biserial, and the later in sorted order is 1."""
    x = floats(values)
    known = ~np.isnan(x)
    a, b = standardized(np.column_stack([x[known], label.numbers[known]])).T
    if not (a.any() and b.any()):
        return {"score": np.nan}
    r = np.clip(np.mean(a * b), -1, 1)
    # The two-sided p-value of Student's t. Any two points lie on a line, so they are no evidence.
    p_value = special.betainc((len(a) - 2) / 2, 0.5, 1 - r * r) if len(a) > 2 else 1.0
    return {"score": abs(r), "r": r, "p_value": p_value}


def logistic(names: Sequence[str], values: Floats, label: Label) -> list[Score]:
    """The size of each standardized column's weight: with several classes, of its greatest."""
    from sklearn.linear_model import LogisticRegression

    with quietly():
        weights = LogisticRegression(max_iter=1000).fit(standardized(values), label.codes).coef_
    greatest = weights[np.abs(weights).argmax(axis=0), np.arange(len(names))].tolist()
    scores = [Score(name, abs(weight), {"weight": weight}) for name, weight in zip(names, greatest, strict=True)]
    return sorted(scores, key=lambda score: -(score.value or 0))


def redundancy(names: Sequence[str], values: Floats, threshold: float | None) -> list[Score]:
    """Each column's greatest correlation with one ranked above it.

    Next is always the least redundant or, given a `threshold`, the first listed that is within it.
    """
    sizes = np.nan_to_num(np.abs(correlations(values))).round(12)
    left, scores = np.diag(sizes) > 0, []
    constants = [Score(name, None) for name, varies in zip(names, left, strict=True) if not varies]
    greatest, partners = np.zeros(len(names)), np.full(len(names), -1)
    while left.any():
        chosen = int(np.argmin(np.where(left, np.maximum(greatest, threshold or 0), np.inf)))
        partner = names[partners[chosen]] if partners[chosen] >= 0 else None
        scores.append(Score(names[chosen], float(greatest[chosen]), {"most_like": partner}))
        left[chosen] = False
        partners[sizes[chosen] > greatest] = chosen
        greatest = np.maximum(greatest, sizes[chosen])
    return scores + constants


_FOLDS = 5
# Enough to solve for columns that repeat each other, as a one-hot group's do.
_RIDGE = 1e-6


class _Fold:
    def __init__(self, x: Floats, y: Floats, train: NDArray[np.intp], held_out: NDArray[np.intp]) -> None:
        x, y = x - x[train].mean(axis=0), y - y[train].mean(axis=0)
        fit_x, held_x = x[train], x[held_out]
        self._xx, self._xy = fit_x.T @ fit_x + _RIDGE * len(train) * np.eye(x.shape[1]), fit_x.T @ y[train]
        self._held_xx, self._held_xy = held_x.T @ held_x, held_x.T @ y[held_out]

    def gains(self, inside: NDArray[np.bool_]) -> Floats:
        """For each column, how far the held-out squared error falls if it joins the columns `inside`, or leaves."""
        inverse = np.zeros_like(self._xx)
        inverse[np.ix_(inside, inside)] = np.linalg.inv(self._xx[np.ix_(inside, inside)])
        weights = inverse @ self._xy
        # Either change moves the weights some distance along one direction.
        directions = np.where(inside, inverse, np.eye(len(inside)) - inverse @ self._xx)
        pulls = np.where(inside[:, None], -weights, directions.T @ self._xy)
        distances = pulls / _lengths(directions, self._xx)[:, None]
        slopes = directions.T @ (self._held_xy - self._held_xx @ weights)
        curves = _lengths(directions, self._held_xx)[:, None]
        return np.asarray(np.sum(distances * (2 * slopes - curves * distances), axis=1))


def _lengths(directions: Floats, products: Floats) -> Floats:
    return np.asarray(np.sum(directions * (products @ directions), axis=0))


def stepwise(names: Sequence[str], values: Floats, label: Label, *, forward: bool) -> list[Score]:
    """A score is the R² that a column adds to those ranked above it, and `r2` is theirs together."""
    from sklearn.model_selection import KFold

    if len(values) < _FOLDS:
        raise DataError(f"train has {counted(len(values), 'row')}, too few for {_FOLDS} folds. Use another method.")
    if label.has_classes and label.distinct > limits.FEATURE_COLUMNS:
        raise DataError(f"'{label.name}' has over {limits.FEATURE_COLUMNS:,} classes, the limit. Use mutual_info.")
    x = standardized(values)
    y = np.eye(label.distinct)[label.codes] if label.has_classes else standardized(label.numbers[:, None])
    folds = [_Fold(x, y, *rows) for rows in KFold(_FOLDS, shuffle=True, random_state=0).split(x)]
    total = np.square(y - y.mean(axis=0)).sum()
    inside, steps = np.full(len(names), not forward), []
    for _ in names:
        gains = np.sum([fold.gains(inside) for fold in folds], axis=0) / total
        candidates = np.flatnonzero(inside != forward)[:: 1 if forward else -1]  # of equals, the first listed wins
        chosen = candidates[np.argmax(gains[candidates].round(9))]
        inside[chosen] = forward
        steps.append((names[chosen], float(gains[chosen] if forward else -gains[chosen])))
    ranked = steps if forward else steps[::-1]
    totals = np.cumsum([gain for _, gain in ranked]).tolist()
    return [Score(name, gain, {"r2": r2}) for (name, gain), r2 in zip(ranked, totals, strict=True)]
