"""Scoring a model on the folds of a set: the settings that `compare` and `rank` share, and the work itself."""

import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import get_scorer, get_scorer_names

from featurestore.analysis import models
from featurestore.analysis.folds import MOST_FOLDS, is_of_classes
from featurestore.analysis.refits import Part, TrainRows
from featurestore.analysis.result import one_of, within
from featurestore.build.ranking.columns import floats, is_number
from featurestore.errors import DataError, DefinitionError, UnsuitableError, about
from featurestore.expr.plan import Plan
from featurestore.storage.backend import Backend
from featurestore.transforms.fitting import without_autologging

_MOST_REPEATS = 100
_METRIC_OF_QUANTITY = re.compile("r2|variance|error|deviance")
_RESPONSES = ("predict", "predict_proba", "decision_function")


@dataclass(frozen=True)
class Scoring:
    """How each set is to be scored. With no `metrics`, the label decides."""

    model: Any
    k: Sequence[int] = ()
    folds: int = 5
    shuffle: bool = True
    metrics: Sequence[str] = ()
    sample: int = 100_000
    seed: int = 0
    repeats: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.model, str) or not hasattr(self.model, "get_params"):
            one_of("model", self.model, models.NAMES)
        for metric in self.metrics:
            one_of("metric", metric, get_scorer_names())
        if self.k and self.model != "knn":
            raise DefinitionError("`k` applies only to the model knn.")
        within("folds", self.folds, 2, MOST_FOLDS)
        within("repeats", self.repeats, 1, _MOST_REPEATS)
        within("sample", self.sample, self.folds, 10**9)
        within("seed", self.seed, 0, 2**32 - self.repeats)
        for k in self.k:
            within("k", k, 1, self.sample)

    def classifies(self, rows: TrainRows) -> bool:
        """Whole numbers, such as ratings, can be classes or a quantity. The estimator or a metric may say which."""
        if pa.types.is_temporal((label := rows.label).type) or pa.types.is_list(label.type):
            raise UnsuitableError(
                f"the label of {rows.name} holds times or lists. Make a number or a class of it with a formula."
            )
        if hasattr(self.model, "__sklearn_tags__") and (is_classifier(self.model) or is_regressor(self.model)):
            return bool(is_classifier(self.model))
        if self.metrics and is_number(label) and not (floats(label) % 1).any():
            return not any(map(_METRIC_OF_QUANTITY.search, self.metrics))
        return is_of_classes(rows.data.stored, label)

    def metrics_for(self, sets: Sequence[TrainRows], has_classes: bool) -> list[str]:
        """By default, one on which always guessing the commonest class scores no better than chance."""
        if self.metrics:
            return list(dict.fromkeys(self.metrics))
        if not has_classes:
            return ["r2"]
        ranks = isinstance(self.model, str) or any(hasattr(self.model, method) for method in _RESPONSES[1:])
        return ["roc_auc" if ranks and all(rows.y.nunique() == 2 for rows in sets) else "balanced_accuracy"]


class Round(NamedTuple):
    """One fold, with its features refitted."""

    number: int
    plan: Plan
    train: Part
    held_out: Part

    def score(self, name: str, fitted: Any, metric: str) -> float:
        X, y, weights = self.held_out
        with _naming_failures(f"{name} cannot be scored by {metric} on fold {self.number}"):
            if metric == "roc_auc" and len(getattr(fitted, "classes_", ())) > 2:
                raise ValueError("the label has more than two classes. Use roc_auc_ovr.")
            score = float(get_scorer(metric)(fitted, X, y, **({} if weights is None else {"sample_weight": weights})))
        if not math.isfinite(score):
            raise DataError(f"{metric} is undefined on fold {self.number}. Lower `folds`, or set `metric`.")
        return score

    def score_if_defined(self, fitted: Any, metric: str) -> float:
        """As `score`, but NaN where that refuses. It is silent, for a model whose faults are no news to the user."""
        with warnings.catch_warnings(action="ignore"), suppress(DataError):
            return self.score("it", fitted, metric)
        return math.nan


class CrossValidation:
    """A model's cross-validation on one set. `estimators` are its candidates, by what a table calls them."""

    def __init__(self, rows: TrainRows, scoring: Scoring, has_classes: bool) -> None:
        if scoring.repeats > 1 and (rows.folding.is_by_time or not scoring.shuffle):
            raise DefinitionError(
                f"the folds of {rows.name} are not shuffled, so each repeat would be the same. Raise `folds` instead."
            )
        seeds = range(scoring.seed, scoring.seed + scoring.repeats) if scoring.shuffle else [None]
        with about(f"set {rows.name}"):
            self.folds = [fold for seed in seeds for fold in rows.folds(scoring.folds, seed, stratify=has_classes)]
        self.rows, self.scoring, self.has_classes = rows, scoring, has_classes
        self.estimators = models.candidates(scoring.model, scoring.k or [5], has_classes, scoring.seed)

    def run(self, backend: Backend, work: Callable[[Round, str, Any], None]) -> list[str]:
        """Fit each estimator on each fold, and give `work` the fold, its name and the fit.

        The result is notes, such as of what the model warned.
        """
        rows, model = self.rows, self.scoring.model
        catching = warnings.catch_warnings(record=True, action="always", category=UserWarning)
        with rows.recipe.job() as job, without_autologging(), catching as warned:
            for number, fold in enumerate(self.folds, 1):
                backend.progress(f"Scoring {rows.name}", number - 1, len(self.folds))
                with about(f"fold {number}"):
                    plan, *parts = rows.refit(job, fold)
                for part in parts:
                    models.check_input(model, part.X)
                for name, estimator in self.estimators.items():
                    train, held_out = (part._replace(X=models.as_input(estimator, part.X)) for part in parts)
                    with _naming_failures(f"{name} cannot be fitted on fold {number}"):
                        fitted = models.fit(model, estimator, *train, backend.settings.threads)
                    work(Round(number, plan, train, held_out), name, fitted)
        unweighted = models.weight_notes(self.estimators) if rows.weights is not None else []
        return unweighted + ["The model warned: " + str(each.message).strip().split("\n")[0] for each in warned or ()]

    def standard_error(self, values: Sequence[float]) -> float:
        """The error of the mean of something that was measured on each fold.

        Folds share most of their train rows, so the usual error is too small. This has Nadeau and Bengio's correction.
        """
        overlap = sum(len(fold.test) for fold in self.folds) / sum(len(fold.train) for fold in self.folds)
        return math.sqrt((1 / len(values) + overlap) * np.var(values, ddof=1))


@contextmanager
def _naming_failures(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise DataError(f"{what}: {error}") from error


class Answers:
    """Stands for a fitted model that is asked about only one table, and so need predict in each way only once."""

    def __init__(self, fitted: Any) -> None:
        self._fitted = fitted
        for name in _RESPONSES:
            if hasattr(fitted, name):
                setattr(self, name, _once(getattr(fitted, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fitted, name)


def _once(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    answers: list[Any] = []

    @wraps(method)
    def answer(X: Any) -> Any:
        if not answers:
            answers.append(method(X))
        return answers[0]

    return answer
