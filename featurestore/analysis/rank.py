"""`rank`: how much each feature column says about the label."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, get_args

from featurestore.analysis.result import Analysis, one_of, sample_note, table_of
from featurestore.analysis.stream import Stream
from featurestore.build.dataset import TrainingData
from featurestore.build.ranking.methods import most_rows, rank_columns
from featurestore.build.ranking.scores import Score
from featurestore.definitions.training_set import RankMethod
from featurestore.errors import about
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
_MOST_BARS = 40


def rank(data: TrainingData, method: str, threads: int) -> Analysis:
    one_of("method", method, get_args(RankMethod))
    train, version = Stream.of_train(data), data.stored.manifest.set
    with ThreadBudget(threads) as budget:
        rows = train.sample([*data.features, *data.labels], most_rows(method), budget=budget)
    with about(f"set {version}"):
        scores = rank_columns(method, data.stored.plan, rows, threads=threads)
    table = table_of(
        {"rank": None if score.value is None else place, "column": score.column, "score": score.value}
        | score.details
        | ({"note": score.unsuited or "too few distinct values"} if score.value is None else {})
        for place, score in enumerate(scores, 1)
    )
    return Analysis(
        name=f"rank_{method}",
        title=f"Features of {version} by {_MEANINGS[method]}",
        arrow=table,
        settings={"method": method},
        summary={"rows": len(rows)},
        builds=[data.build],
        draw=partial(_draw, [score for score in scores if score.value is not None], _MEANINGS[method]),
        notes=sample_note(len(rows), train.count),
    )


def _draw(scores: list[Score], meaning: str, figure: Figure) -> None:
    from featurestore.analysis.drawing import BLUE, first, named_rows

    shown = first(figure, scores, _MOST_BARS)
    axes, values = named_rows(figure, [score.column for score in shown]), [score.value for score in shown]
    bars = axes.barh(range(len(shown)), values, color=BLUE, height=0.7)
    axes.bar_label(bars, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3, size=8)
    axes.set_xlabel(meaning)
