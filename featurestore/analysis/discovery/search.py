"""Choosing among candidates, and the one test that decides whether the choice is proposed.

Every candidate is screened against what the model still gets wrong, which takes one pass over its values. The model is
fitted only with the best of them, and keeps it if the folds' loss falls by more than its standard error.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from featurestore.analysis.discovery.definitions import Candidate
from featurestore.analysis.discovery.trials import MISSING, Ranks
from featurestore.analysis.refits import Part
from featurestore.build.fitting import Fold
from featurestore.build.ranking.columns import Codes
from featurestore.expr.arrow import Floats

LEVEL = 0.01
_RANKS_PER_BIN = 16
# One more is for missing values.
_BINS = 256 // _RANKS_PER_BIN + 1
_LEAST_PROBABILITY = 1e-4
_MOST_LEVELS = 255


@dataclass(frozen=True)
class Task:
    """What is predicted. A label, and a prediction, is a column for each of `classes`, or one for a quantity."""

    classes: pd.Index | None

    @property
    def metric(self) -> str:
        return "r2" if self.classes is None else "roc_auc" if len(self.classes) == 2 else "roc_auc_ovr"

    def targets(self, y: pd.Series) -> Floats:
        if self.classes is None:
            return np.asarray(y, np.float64)[:, None]
        return np.asarray(self.classes.get_indexer(y)[:, None] == np.arange(len(self.classes)), np.float64)

    def predict(self, train: Part, X: pd.DataFrame | Floats, trees: int) -> Floats:
        """What boosted trees predict for X. More `trees` take smaller steps. With no features, it is the mean."""
        targets = self.targets(train.y)
        mean = np.tile(np.average(targets, axis=0, weights=train.weights), (len(X), 1))
        if not X.shape[1] or (targets == targets[0]).all():
            return mean
        model = (HistGradientBoostingRegressor if self.classes is None else HistGradientBoostingClassifier)(
            max_iter=trees,
            learning_rate=min(7 / trees, 0.25),
            max_leaf_nodes=int(np.clip(len(targets) // 250, 4, 10 + trees // 10)),
            min_samples_leaf=int(np.clip(len(targets) // 200, 10, 100)),
            l2_regularization=5,
            early_stopping=False,
            random_state=0,
        )
        if self.classes is None:
            return np.asarray(model.fit(train.X, targets[:, 0], sample_weight=train.weights).predict(X))[:, None]
        model.fit(train.X, targets.argmax(axis=1), sample_weight=train.weights)
        mean[:, model.classes_] = model.predict_proba(X)
        return mean

    def losses(self, targets: Floats, predicted: Floats) -> Floats:
        """Each row's squared error or log loss."""
        if self.classes is None:
            return np.asarray(np.square(targets - predicted)[:, 0])
        return np.asarray(-np.log(np.maximum((targets * predicted).sum(axis=1), _LEAST_PROBABILITY)))

    def score(self, targets: Floats, predicted: Floats, weights: Floats) -> float:
        if self.classes is None:
            return float(metrics.r2_score(targets, predicted, sample_weight=weights))
        pairs = [pair for pair in zip(targets.T, predicted.T, strict=True) if np.ptp(pair[0])]
        pairs = pairs[:1] if len(self.classes) == 2 else pairs
        return float(np.mean([metrics.roc_auc_score(*pair, sample_weight=weights) for pair in pairs] or [0.5]))


class Step(NamedTuple):
    """A candidate that was kept, with the folds' score once it had been added."""

    candidate: Candidate
    columns: int
    score: float
    gain: float


class Search:
    """Forward selection. `base` holds the set's own features, for the two parts of each of `folds`."""

    _TREES = 25

    def __init__(
        self, task: Task, y: pd.Series, weights: Floats | None, folds: Sequence[Fold], base: Sequence[Sequence[Floats]]
    ) -> None:
        self._task, self._y, self._weights, self._folds, self._X = task, y, weights, folds, base
        self._scored = np.concatenate([fold.test for fold in folds])
        ends = np.cumsum([len(fold.test) for fold in folds])
        self._slices = [slice(end - len(fold.test), end) for fold, end in zip(folds, ends, strict=True)]
        # Each fold has bins of its own.
        self._first_bins = np.repeat(np.arange(len(folds), dtype=np.uint8) * _BINS, np.diff(ends, prepend=0))
        self._targets = task.targets(y)[self._scored]
        self._scored_weights = np.ones(len(self._scored)) if weights is None else weights[self._scored]
        self._predicted = self._predict(base)
        self._unexplained = self._residuals()
        self._waiting: dict[Candidate, tuple[Ranks, Ranks]] = {}
        self._relevance: dict[Candidate, float] = {}
        self._seen: set[int] = set()
        self.start = self._score()
        self.steps: list[Step] = []
        # For each candidate, its first screening score, and the change in loss if the model was fitted with it.
        self.screened: dict[Candidate, float] = {}
        self.tried: dict[Candidate, float] = {}

    @property
    def columns(self) -> int:
        return sum(step.columns for step in self.steps)

    def residuals(self) -> Floats:
        """What the model gets wrong of each of the search's rows, which is 0 for those that no fold scores."""
        result = np.zeros((len(self._y), self._unexplained.shape[1]))
        result[self._scored] = self._residuals()
        return result

    def offer(self, candidates: Mapping[Candidate, Ranks], own: Collection[str]) -> None:
        """Screen candidates. Constants, copies of earlier ones and the set's `own` features go no further."""
        self._unexplained, label = self._residuals(), self._centred(self._targets)
        for candidate, ranks in candidates.items():
            scored = np.hstack([each[:, fold.test] for each, fold in zip(ranks, self._folds, strict=True)])
            bins = np.where(scored == MISSING, _BINS - 1, scored // _RANKS_PER_BIN) + self._first_bins
            self.screened[candidate] = _screen(bins, self._unexplained)
            self._relevance[candidate] = _screen(bins, label)
            if np.ptp(scored) and (content := hash(scored.tobytes())) not in self._seen:
                self._seen.add(content)
                self._waiting |= {} if candidate.name in own else {candidate: (ranks, bins)}

    def best(self, count: int) -> list[Candidate]:
        """The candidates that were kept, and then the `count` others that say most about the label on their own."""
        others = sorted(self._relevance, key=lambda each: -self._relevance[each])[:count]
        return list(dict.fromkeys([*(step.candidate for step in self.steps), *others]))

    def try_next(self, room: int) -> bool | None:
        """Whether the most promising candidate of at most `room` columns was kept. None if there is none."""
        fitting = {each: bins for each, (_, bins) in self._waiting.items() if len(bins) <= room}
        scores = {each: _screen(bins, self._unexplained) for each, bins in fitting.items()}
        if not scores:
            return None
        ranks, bins = self._waiting.pop(candidate := max(scores, key=lambda each: scores[each]))
        values = np.where(ranks == MISSING, np.nan, ranks)
        X = [
            [np.hstack([part, each.T[rows]]) for part, rows in zip(parts, fold, strict=True)]
            for parts, each, fold in zip(self._X, values, self._folds, strict=True)
        ]
        predicted, losses = self._predict(X), self._task.losses
        gains = (losses(self._targets, self._predicted) - losses(self._targets, predicted)) * self._scored_weights
        self.tried[candidate] = -float(gains.sum() / self._scored_weights.sum())
        before = self.steps[-1].score if self.steps else self.start
        if gains.mean() <= gains.std() / math.sqrt(len(gains)) or (score := self._score(predicted)) <= before:
            # Its near copies would fail too, so the next screening looks for something else.
            for each in bins % _BINS:
                self._unexplained -= _bin_sums(each, self._unexplained, _BINS)[each] / np.bincount(each)[each, None]
            return False
        self._X, self._predicted = X, predicted
        self._unexplained = self._residuals()
        self.steps.append(Step(candidate, len(bins), score, score - before))
        return True

    def _predict(self, X: Sequence[Sequence[Floats]]) -> Floats:
        found = []
        for (train, held_out), (rows, _) in zip(X, self._folds, strict=True):
            weights, varies = None if self._weights is None else self._weights[rows], ~np.isnan(train).all(axis=0)
            part = Part(train[:, varies], self._y.iloc[rows], weights)
            found.append(self._task.predict(part, held_out[:, varies], self._TREES))
        return np.vstack(found)

    def _score(self, predicted: Floats | None = None) -> float:
        arrays = self._targets, self._predicted if predicted is None else predicted, self._scored_weights
        return float(np.mean([self._task.score(*(each[rows] for each in arrays)) for rows in self._slices]))

    def _residuals(self) -> Floats:
        return self._centred(self._targets - self._predicted)

    def _centred(self, values: Floats) -> Floats:
        """Weighted, and centred in each fold, or whatever merely tells the folds apart would look useful."""
        values = (values[:, :1] if values.shape[1] == 2 else values) * self._scored_weights[:, None]
        return np.vstack([values[rows] - values[rows].mean(axis=0) for rows in self._slices])


def _screen(columns: Ranks, residuals: Floats) -> float:
    """How much of the residuals' variance the best of some columns explains, by what its bins show in other folds.

    Only products of different folds count. So it is about 0 for noise, and for what holds only for a while, as when a
    column merely tells the date.
    """
    variance, scores = float(np.vdot(residuals, residuals)) / len(residuals) or 1, []
    for bins in columns.astype(np.intp):
        count = (bins[-1] // _BINS + 1) * _BINS
        sums = _bin_sums(bins, residuals, count).reshape(-1, _BINS, residuals.shape[1])
        sizes = np.bincount(bins, minlength=count).reshape(-1, _BINS).sum(axis=0)
        agreement = np.square(sums.sum(axis=0)) - np.square(sums).sum(axis=0)
        scores.append((agreement.sum(axis=1) / np.maximum(sizes, 1)).sum() / variance)
    return float(max(scores))


def _bin_sums(bins: NDArray[np.integer], values: Floats, count: int) -> Floats:
    return np.column_stack([np.bincount(bins, each, count) for each in values.T])


class Verdict(NamedTuple):
    """The held-out score without and with the proposals, and the chance of such a gain if they were of no use."""

    before: float
    after: float
    p_value: float

    @property
    def passes(self) -> bool:
        return self.p_value < LEVEL and self.after > self.before


def judge(task: Task, before: Sequence[Part], after: Sequence[Part], clusterings: Iterable[Codes]) -> Verdict:
    """Test whether the held-out loss is lower `after`. Each is a part to fit on and a part to score.

    It must also be lower than that of always guessing the mean: on a random label, more features can "help" merely by
    blunting the model. Rows of one cluster may err together, and the most cautious of `clusterings` decides.
    """
    train, (X, y, weights) = before
    targets, weights = task.targets(y), np.ones(len(y)) if weights is None else weights
    old, new = (task.predict(each[0]._replace(X=a), b, 100) for each in (before, after) for a, b in [inputs(*each)])
    guess = task.predict(train, X.iloc[:, :0], 1)
    gains = [_gains(task, targets, each, new) * weights for each in (old, guess)]
    p_value = max(_p_value(each, clusters) for clusters in (np.arange(len(y)), *clusterings) for each in gains)
    return Verdict(task.score(targets, old, weights), task.score(targets, new, weights), p_value)


def _gains(task: Task, targets: Floats, old: Floats, new: Floats) -> Floats:
    """How much lower each row's loss is with the `new` predictions.

    Squared errors of a few giants, such as the largest shops, would swamp the rest and hide even a great gain. So the
    quarter of the rows whose predictions moved most count for less. Their labels have no say in that.
    """
    gains = task.losses(targets, old) - task.losses(targets, new)
    if task.classes is None and (usual := np.quantile(moved := task.losses(old, new), 0.75)):
        return np.asarray(gains * usual / np.maximum(moved, usual))
    return gains


def inputs(train: Part, held_out: Part) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The columns of two parts that trees can take: numbers, and categories of few enough levels."""

    def suits(values: pd.Series) -> bool:
        is_category = values.dtype == "category" and len(values.cat.categories) <= _MOST_LEVELS
        return bool(values.notna().any()) and (is_category or pd.api.types.is_numeric_dtype(values))

    names = [name for name in train.X if suits(train.X[name])]
    return train.X[names], held_out.X[names]


def _p_value(gains: Floats, clusters: Codes) -> float:
    """Of a one-sided t-test that the mean gain is above 0, with the cluster-robust standard error."""
    sums = np.bincount(np.unique(clusters, return_inverse=True)[1], gains - gains.mean())
    if len(sums) < 2 or not (error := math.sqrt(np.square(sums).sum() * len(sums) / (len(sums) - 1))):
        return 1.0
    return float(stats.t.sf(gains.sum() / error, len(sums) - 1))
