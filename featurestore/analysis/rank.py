"""`rank`: how much each feature column says about the label."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np

from featurestore.analysis.result import Analysis, one_of, sample_note, table_of
from featurestore.analysis.stream import Stream
from featurestore.build.dataset import TrainingData
from featurestore.build.ranking.methods import most_rows, rank_columns
from featurestore.build.ranking.scores import Score
from featurestore.definitions.training_set import RankMethod
from featurestore.errors import DefinitionError, about
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import Plan
from featurestore.storage.backend import Backend
from featurestore.threads import ThreadBudget

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEANINGS = {
    "mutual_info": "mutual information with the label (nats)",
    "anova": "ANOVA F",
    "chi_square": "chi-square",
    "cramers_v": "Cramér's V",
    "point_biserial": "size of the point-biserial correlation",
    "correlation": "size of the correlation with the label",
    "logistic": "size of the standardized logistic-regression weight",
    "redundancy": "greatest correlation with a column ranked higher",
    "forward": "cross-validated R² gained when added",
    "backward": "cross-validated R² lost when removed",
}
_PERMUTATION = "permutation"
_MOST_PERMUTED_ROWS = 25_000
_MOST_BARS = 40


def rank(
    backend: Backend, data: TrainingData, method: str, by: str = "column", model: Any = None, metric: str | None = None
) -> Analysis:
    """`model` and `metric` are for the method `permutation`. With `by="raw"`, scores are added up by raw column."""
    one_of("method", method, [*get_args(RankMethod), _PERMUTATION])
    one_of("value of `by`", by, ["column", "raw"])
    if method != _PERMUTATION and (model is not None or metric):
        raise DefinitionError("`model` and `metric` apply only to the method permutation.")
    if method == "redundancy" and by == "raw":
        raise DefinitionError("the scores of redundancy cannot be added up. Choose another method, or leave `by` out.")
    if method == _PERMUTATION:
        found = _by_permutation(backend, data, by, "boosting" if model is None else model, metric)
    else:
        found = _by_statistic(data, method, by, backend.settings.threads)
    table = table_of(
        {"rank": None if score.value is None else place, "column": score.column, "score": score.value}
        | score.details
        | ({"note": score.unsuited or "too few distinct values"} if score.value is None else {})
        for place, score in enumerate(found.scores, 1)
    )
    subject = "Raw columns" if by == "raw" else "Features"
    return Analysis(
        name=f"rank_{method}",
        title=f"{subject} of {data.stored.manifest.set} by {found.meaning}",
        arrow=table,
        settings={"method": method} | ({"by": by} if by == "raw" else {}) | found.settings,
        summary={"rows": found.rows},
        builds=[data.build],
        draw=partial(_draw, [score for score in found.scores if score.value is not None], found.meaning),
        notes=found.notes,
    )


class _Ranking(NamedTuple):
    scores: list[Score]
    meaning: str
    rows: int
    notes: list[str]
    settings: dict[str, Any]


def _by_statistic(data: TrainingData, method: str, by: str, threads: int) -> _Ranking:
    train, plan = Stream.of_train(data), data.stored.plan
    with ThreadBudget(threads) as budget:
        rows = train.sample([*data.features, *data.labels], most_rows(method), budget=budget)
    with about(f"set {data.stored.manifest.set}"):
        scores = rank_columns(method, plan, rows, threads=threads)
    if by == "raw":
        sums = _summed(plan, {score.column: score.value for score in scores if score.value is not None})
        scores = _best_first(Score(name, value) for name, value in sums.items())
    return _Ranking(scores, _MEANINGS[method], len(rows), sample_note(len(rows), train.count), {})


def _by_permutation(backend: Backend, data: TrainingData, by: str, model: Any, metric: str | None) -> _Ranking:
    """What a model loses on each fold's held-out rows when one column of them is shuffled."""
    from featurestore.analysis.refits import TrainRows
    from featurestore.analysis.scoring import CrossValidation, Round, Scoring

    scoring = Scoring(model, metrics=[metric] if metric else [], sample=_MOST_PERMUTED_ROWS)
    rows = TrainRows.of(backend, data, scoring.sample, len(data.features), scoring.seed)
    (measure,) = scoring.metrics_for([rows], has_classes := scoring.classifies(rows))
    validation, losses = CrossValidation(rows, scoring, has_classes), list[dict[str, float]]()

    def permute(fold: Round, name: str, fitted: Any) -> None:
        whole, random, lost = fold.score(name, fitted, measure), np.random.default_rng(fold.number), {}
        is_array = isinstance(X := fold.held_out.X, np.ndarray)
        for place, feature in enumerate(fold.plan.features):
            column = np.s_[:, place] if is_array else X.columns[place]
            values = X[column].copy() if is_array else X[column].array
            X[column] = values.take(random.permutation(len(X)))
            lost[feature], X[column] = whole - fold.score(name, fitted, measure), values
        losses.append(_summed(fold.plan, lost) if by == "raw" else lost)

    notes, (name,) = [*rows.notes, *dict.fromkeys(validation.run(backend, permute))], validation.estimators
    # A column that a fold lacks, such as a rare category's, is worth nothing there.
    by_column = {column: [each.get(column, 0.0) for each in losses] for column in dict.fromkeys(chain(*losses))}
    scores = (
        Score(column, float(np.mean(each)), {"error": validation.standard_error(each)})
        for column, each in by_column.items()
    )
    meaning = f"{measure} lost when shuffled, on held-out folds"
    return _Ranking(_best_first(scores), meaning, len(rows.y), notes, {"model": name, "metric": measure})


def _best_first(scores: Iterable[Score]) -> list[Score]:
    return sorted(scores, key=lambda score: -(score.value or 0))


def _summed(plan: Plan, scores: Mapping[str, float]) -> dict[str, float]:
    """Scores by raw column. A feature that is made from several shares its score equally among them."""
    sums, definitions = defaultdict[str, float](float), plan.definitions(new_rows=True)
    for name, score in scores.items():
        origins = sorted(_raw_columns(plan, definitions, plan.features[name])) or [name]
        for origin in origins:
            sums[origin] += score / len(origins)
    return sums


def _raw_columns(plan: Plan, definitions: dict[str, Expr], column: Column) -> set[str]:
    """The columns, as `source.column`, whose values a column is made from. The label and the keys of joins are not."""
    found, seen, pending = set[str](), set[str](), [column]
    while pending:
        if (read := pending.pop()).id in seen:
            continue
        seen.add(read.id)
        expr = definitions.get(read.id)
        if read.id in plan.raw:
            found.add(plan.name_of(read.id))
        elif isinstance(expr, History):
            definitions |= expr.derived
            pending += expr.value.columns() or expr.keys  # a count of rows reads only their keys
        elif expr:
            pending += expr.columns()
    return found


def _draw(scores: list[Score], meaning: str, figure: Figure) -> None:
    from featurestore.analysis.drawing import BLUE, first, named_rows

    shown = first(figure, scores, _MOST_BARS)
    axes, values = named_rows(figure, [score.column for score in shown]), [score.value for score in shown]
    bars = axes.barh(range(len(shown)), values, color=BLUE, height=0.7)
    axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3, size=8)
    axes.set_xlabel(meaning)
