"""`compare`: one model's cross-validated score on several sets, with the features refitted in each fold."""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from sklearn.base import is_classifier, is_regressor
from sklearn.metrics import get_scorer, get_scorer_names

from featurestore.analysis import models
from featurestore.analysis.examples import as_features, as_frame, fit_on, fitted_levels, train_xy
from featurestore.analysis.folds import cut_folds, is_of_classes, whole_set
from featurestore.analysis.recipe import Recipe
from featurestore.analysis.result import Analysis, one_of, sample_note, table_of, within
from featurestore.build.apply import apply
from featurestore.build.dataset import TrainingData
from featurestore.build.fitting import Fold
from featurestore.build.job import Job
from featurestore.build.ranking.columns import (
    codes,
    floats,
    is_number,
    sample,
    undictionary,
)
from featurestore.definitions.layout import SetLayout
from featurestore.engine.frame import Frame
from featurestore.errors import DataError, DefinitionError, UnsuitableError, about
from featurestore.expr.plan import ROW
from featurestore.storage.backend import Backend
from featurestore.transforms.fitting import without_autologging

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABEL = "#label"
_MOST_FOLDS = 1_000
_MOST_LINES = 60
_METRIC_OF_QUANTITY = re.compile("r2|variance|error|deviance")
_Xy = tuple[Any, Any]


@dataclass(frozen=True)
class Scoring:
    """How each set is to be scored."""

    model: Any
    k: Sequence[int]
    folds: int
    shuffle: bool
    metric: str | None
    sample: int
    seed: int

    def __post_init__(self) -> None:
        if isinstance(self.model, str) or not hasattr(self.model, "get_params"):
            one_of("model", self.model, models.NAMES)
        if self.metric:
            one_of("metric", self.metric, get_scorer_names())
        if self.k and self.model != "knn":
            raise DefinitionError("`k` applies only to the model knn.")
        within("folds", self.folds, 2, _MOST_FOLDS)
        within("sample", self.sample, self.folds, 10**9)
        within("seed", self.seed, 0, 2**32 - 1)
        for k in self.k:
            within("k", k, 1, self.sample)


@dataclass(frozen=True)
class _Task:
    """One set's train rows, cut into folds."""

    data: TrainingData
    recipe: Recipe
    # The raw columns, by id, the label, and each row's position in its source.
    rows: pa.Table
    y: Any
    has_classes: bool
    folding: str
    folds: list[Fold]
    notes: list[str]


def compare(backend: Backend, sets: Sequence[TrainingData], scoring: Scoring) -> Analysis:
    if not sets:
        raise DefinitionError("name at least one set to compare.")
    tasks = [_prepare(backend, data, scoring) for data in sets]
    if len({task.has_classes for task in tasks}) > 1:
        raise UnsuitableError("some of these sets have classes for a label and others a quantity. Compare them apart.")
    scoring = replace(scoring, metric=scoring.metric or ("accuracy" if tasks[0].has_classes else "r2"))
    with without_autologging(), warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
        rows = [row for task in tasks for row in _score(backend, task, scoring)]
    notes = [note for task in tasks for note in task.notes]
    notes += [f"Folds are {folding}." for folding in dict.fromkeys(task.folding for task in tasks)]
    if not all(task.y.equals(tasks[0].y) for task in tasks):
        notes.append("The sets differ in their train rows or labels, so they are not scored on the same folds.")
    notes += dict.fromkeys("The model warned: " + str(each.message).strip().split("\n")[0] for each in warned or ())
    builds = [data.build for data in sets]
    return Analysis(
        name="compare",
        title=f"Cross-validated {scoring.metric} in {scoring.folds} folds",
        arrow=table_of(rows),
        settings=vars(scoring) | {"model": models.describe(scoring.model), "builds": builds},
        summary={"metric": scoring.metric},
        builds=builds,
        draw=partial(_draw, rows, str(scoring.metric)),
        notes=notes,
    )


def _prepare(backend: Backend, data: TrainingData, scoring: Scoring) -> _Task:
    recipe, version = Recipe.of_build(backend, data.stored.manifest), data.stored.manifest.set
    with recipe.job() as job:
        if len(data.labels) != 1:
            raise UnsuitableError(f"a model needs a `label` of one column, but it has {len(data.labels) or 'none'}.")
        whole = whole_set(job, recipe.key)
        rows = sample(train := whole.split("train"), scoring.sample, len(data.features), scoring.seed)
        inputs = {id: raw.column for id, raw in whole.inputs().items()}
        values = undictionary(whole.values({_LABEL: whole.label[data.labels[0]], **inputs}, rows))
        values = values.append_column(ROW, [np.flatnonzero(rows)])
        label = values[_LABEL]
        has_classes = _classifies(scoring, data, label)
        seed = scoring.seed if scoring.shuffle else None
        folding, folds = cut_folds(whole, rows, codes(label) if has_classes else None, scoring.folds, seed)
    notes = sample_note(len(values), int(train.sum()), f"{version} is scored", scoring.seed)
    y = as_frame(pa.table({data.labels[0]: label})).squeeze("columns")
    return _Task(data, recipe, values, y, has_classes, folding, folds, notes)


def _classifies(scoring: Scoring, data: TrainingData, label: pa.ChunkedArray) -> bool:
    """Whole numbers, such as ratings, can be classes or a quantity. The estimator or the metric may say which."""
    if pa.types.is_temporal(label.type) or pa.types.is_list(label.type):
        raise UnsuitableError("its label holds times or lists. Make a number or a class of it with a formula.")
    if hasattr(scoring.model, "__sklearn_tags__") and (is_classifier(scoring.model) or is_regressor(scoring.model)):
        return bool(is_classifier(scoring.model))
    if scoring.metric and is_number(label) and not (floats(label) % 1).any():
        return not _METRIC_OF_QUANTITY.search(scoring.metric)
    return is_of_classes(data.stored, label)


def _score(backend: Backend, task: _Task, scoring: Scoring) -> list[dict[str, Any]]:
    version, metric, scores = str(task.data.stored.manifest.set), str(scoring.metric), defaultdict(list)
    estimators = models.candidates(scoring.model, scoring.k or [5], task.has_classes, scoring.seed)
    with task.recipe.job() as job:
        for number, fold in enumerate(task.folds, 1):
            backend.progress(f"Scoring {version}", number - 1, len(task.folds))
            with about(f"fold {number}"):
                train, held_out = _refit(job, task, fold)
            for X, _ in (train, held_out):
                models.check_input(scoring.model, X)
            for name, estimator in estimators.items():
                with _naming_failures(name, metric, number, train[1]):
                    fitted = models.fit(scoring.model, estimator, *train, job.resources.threads)
                    score = float(get_scorer(metric)(fitted, *held_out))
                if not math.isfinite(score):
                    raise DataError(f"{metric} is undefined on fold {number}. Lower `folds`, or set `metric`.")
                scores[name].append(score)
    return [
        {"set": version, "build": task.data.build, "model": name, "rows": len(task.y)}
        | {"score": float(np.mean(each)), "std": float(np.std(each)), "folds": each}
        for name, each in scores.items()
    ]


def _refit(job: Job, task: _Task, fold: Fold) -> tuple[_Xy, _Xy]:
    """A fold's two parts, with features that are fitted on the first."""
    fit, scored = fold
    y, layout = task.y.iloc[fit], SetLayout(job.graph, task.recipe.key)
    fitted = fit_on(job, layout, Frame.of_table(task.rows.take(fit)), y, change_rows=True)
    features = fitted.plan.features
    held_out = (
        apply(job, fitted.plan, Frame.of_table(task.rows.take(scored)), independent=True)
        .rows(features.values())
        .collect(features)
    )
    return train_xy(fitted, y), (as_features(held_out, fitted_levels(fitted)), task.y.iloc[scored])


@contextmanager
def _naming_failures(model: str, metric: str, fold: int, y: Any) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError) as error:
        is_multiclass = metric == "roc_auc" and len(np.unique(y)) > 2
        why = "the label has more than two classes. Use roc_auc_ovr." if is_multiclass else error
        raise DataError(f"{model} cannot be scored by {metric} on fold {fold}: {why}") from error


def _draw(rows: list[dict[str, Any]], metric: str, figure: Figure) -> None:
    from featurestore.analysis.drawing import BLUE, GREY, ORANGE, first, named_rows, short

    best, shown = max(row["score"] for row in rows), first(figure, rows, _MOST_LINES, "scores")
    several = len({row["model"] for row in rows}) > 1
    axes = named_rows(figure, [f"{row['set']}, {row['model']}" if several else row["set"] for row in shown])
    for line, row in enumerate(shown):
        axes.plot(row["folds"], [line] * len(row["folds"]), "|", color=GREY, markersize=7)
        colour = ORANGE if row["score"] == best else BLUE
        axes.errorbar(row["score"], line, xerr=row["std"], fmt="o", color=colour)
        axes.text(1.01, line, f"{row['score']:.4g}", transform=axes.get_yaxis_transform(), va="center")
    model = "" if several else f" of {short(rows[0]['model'], 40)}"
    axes.set_xlabel(f"{metric}{model}: each fold, and their mean ± one standard deviation")
