"""Scores that depend on the other columns. Each function gives its columns best first."""

from collections.abc import Sequence

import numpy as np

from featurestore.build.ranking.arrays import correlations, standardized
from featurestore.build.ranking.evidence import Label, Score
from featurestore.expr.arrays import Floats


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
