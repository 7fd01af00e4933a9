"""`compare`: one model's cross-validated scores on several sets, and how far each set differs from the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from featurestore.analysis import models
from featurestore.analysis.refits import TrainRows
from featurestore.analysis.result import Analysis, FilePath, table_of
from featurestore.analysis.scoring import Answers, CrossValidation, Round, Scoring
from featurestore.build.dataset import TrainingData
from featurestore.engine.tables import output_path, write_file
from featurestore.errors import DefinitionError, UnsuitableError
from featurestore.expr.plan import ROW
from featurestore.storage.backend import Backend

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LINES = 60
Row = dict[str, Any]


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(Analysis):
    """What `compare` gives. Its `table` has a row for each set, model and metric."""

    gather: Callable[[], pd.DataFrame]

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """For each row that was scored, what the model that had not seen it predicted. `_row` is as in the build."""
        return self.gather()


def compare(
    backend: Backend, sets: Sequence[TrainingData], scoring: Scoring, output: FilePath | None = None
) -> Comparison:
    """`output` is a file for the out-of-fold predictions."""
    if not sets:
        raise DefinitionError("name at least one set to compare.")
    target = output_path(output) if output else None
    # All are sampled as the widest is, so that sets with the same rows keep the same folds.
    width = max(len(data.features) for data in sets)
    samples = [TrainRows.of(backend, data, scoring.sample, width, scoring.seed) for data in sets]
    if len(kinds := {scoring.classifies(rows) for rows in samples}) > 1:
        raise UnsuitableError("some of these sets have classes for a label and others a quantity. Compare them apart.")
    metrics = scoring.metrics_for(samples, has_classes := kinds.pop())
    trials = [_Scores(rows, scoring, has_classes, metrics) for rows in samples]
    warned = [note for trial in trials for note in trial.run(backend, trial.add)]
    rows = [row for trial in trials for row in trial.table(trials[0] if len(trials) > 1 else None)]
    builds, times = [data.build for data in sets], f", {scoring.repeats} times" * (scoring.repeats > 1)
    pieces = [piece for trial in trials for piece in trial.predictions]
    comparison = Comparison(
        name="compare",
        title=f"Cross-validated {', '.join(metrics)} in {scoring.folds} folds{times}",
        arrow=table_of(rows),
        settings=vars(scoring) | {"model": models.describe(scoring.model), "metrics": metrics, "builds": builds},
        summary={"metric": metrics[0]},
        builds=builds,
        draw=partial(_draw, [row for row in rows if row["metric"] == metrics[0]]),
        notes=list(dict.fromkeys([*_notes(trials, scoring), *warned])),
        gather=lambda: pd.concat(map(pd.DataFrame, pieces), ignore_index=True),
    )
    if target:
        frame = comparison.predictions  # The labels of two sets can be of two types.
        as_text = dict.fromkeys(frame.columns[frame.dtypes == "object"], "str")
        write_file([pa.Table.from_pandas(frame.astype(as_text))], target)
    return comparison


class _Scores(CrossValidation):
    """One set's scores and predictions on each of its folds."""

    def __init__(self, rows: TrainRows, scoring: Scoring, has_classes: bool, metrics: list[str]) -> None:
        super().__init__(rows, scoring, has_classes)
        self.predictions: list[Row] = []
        # By model and metric, and for a model that ignores the features, by metric and fold.
        self.scores: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._baselines: dict[str, dict[int, float]] = {metric: {} for metric in metrics}

    def add(self, fold: Round, model: str, fitted: Any) -> None:
        answers, guess = Answers(fitted), models.baseline(self.has_classes, fold.train.y, fold.train.weights)
        for metric, baselines in self._baselines.items():
            self.scores[model, metric].append(fold.score(model, answers, metric))
            baselines[fold.number] = fold.score_if_defined(guess, metric)
        self.predictions.append(self._predictions(fold, model, answers))

    def _predictions(self, fold: Round, model: str, answers: Answers) -> Row:
        (repeat, number), (X, y, _) = divmod(fold.number - 1, self.scoring.folds), fold.held_out
        columns = {"set": self.rows.name, "model": model, "repeat": repeat + 1, "fold": number + 1}
        columns |= {ROW: self.rows.positions[self.folds[fold.number - 1].test], "label": y.to_numpy()}
        if hasattr(answers, "predict"):
            columns["prediction"] = np.ravel(answers.predict(X))
        if self.has_classes and hasattr(answers, "predict_proba"):
            names = (f"probability_{each}" for each in answers.classes_)
            columns |= zip(names, answers.predict_proba(X).T, strict=True)
        return columns

    def is_paired_with(self, other: _Scores) -> bool:
        """Whether both are scored on the same labels, with the same weights, in the same folds."""
        return all(map(np.array_equal, self._scored_on(), other._scored_on()))

    def _scored_on(self) -> list[Any]:
        return [self.rows.y, self.rows.weights, *(rows for fold in self.folds for rows in fold)]

    def table(self, first: _Scores | None) -> Iterator[Row]:
        """With a `first` set, each row says how far it is from that set's."""
        is_paired = first is not None and first is not self and self.is_paired_with(first)
        for (model, metric), scores in self.scores.items():
            row = {"set": self.rows.name, "build": self.rows.data.build, "model": model, "rows": len(self.rows.y)}
            row |= {"metric": metric, "score": float(np.mean(scores)), "std": float(np.std(scores))}
            if first and is_paired:
                gains = np.subtract(scores, first.scores[model, metric]).tolist()
                row |= {"difference": float(np.mean(gains)), "error": self.standard_error(gains)}
            elif first:
                row |= {"difference": None, "error": None}
            baseline = float(np.mean([*self._baselines[metric].values()]))
            yield row | {"baseline": baseline if np.isfinite(baseline) else None, "folds": scores}


def _notes(trials: list[_Scores], scoring: Scoring) -> Iterator[str]:
    first = trials[0]
    for trial in trials:
        yield from trial.rows.notes
        yield f"Folds are {trial.rows.folding.describe(stratified=trial.has_classes, shuffled=scoring.shuffle)}."
    if any(trial.is_paired_with(first) for trial in trials[1:]):
        yield f"`difference` is from {first.rows.name}, fold by fold. Within twice its `error`, it may be chance."
    if apart := [trial.rows.name for trial in trials if not trial.is_paired_with(first)]:
        yield (
            f"The train rows, labels or weights of {', '.join(apart)} differ from those of {first.rows.name}, so "
            "they are not scored on the same folds."
        )


def _draw(rows: list[Row], figure: Figure) -> None:
    from featurestore.analysis.drawing import BLUE, GREY, ORANGE, first, named_rows, short

    best, shown = max(row["score"] for row in rows), first(figure, rows, _MOST_LINES, "scores")
    several = len({row["model"] for row in rows}) > 1
    axes = named_rows(figure, [f"{row['set']}, {row['model']}" if several else row["set"] for row in shown])
    for line, row in enumerate(shown):
        axes.plot(row["folds"], [line] * len(row["folds"]), "|", color=GREY, markersize=7)
        colour = ORANGE if row["score"] == best else BLUE
        axes.errorbar(row["score"], line, xerr=row["std"], fmt="o", color=colour)
        gain = "" if row.get("difference") is None else f"  ({row['difference']:+.2g} ± {row['error']:.2g})"
        axes.text(1.01, line, f"{row['score']:.4g}{gain}", transform=axes.get_yaxis_transform(), va="center")
    model = "" if several else f" of {short(rows[0]['model'], 40)}"
    baseline = "" if rows[0]["baseline"] is None else f"\nWith no features: {rows[0]['baseline']:.4g}"
    axes.set_xlabel(f"{rows[0]['metric']}{model}: each fold, and their mean ± one standard deviation{baseline}")
