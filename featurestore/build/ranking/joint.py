"""Scores that depend on the other columns: coefficients, redundancy, and forward and backward selection."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featurestore import limits
from featurestore.build.ranking.columns import correlations, standardized
from featurestore.build.ranking.evidence import Label, Score
from featurestore.errors import DataError, counted
from featurestore.expr.arrow import Floats


def logistic(names: Sequence[str], values: Floats, label: Label) -> list[Score]:
    """The size of each standardized column's weight: with several classes, of its greatest."""
    from sklearn.linear_model import LogisticRegression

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
