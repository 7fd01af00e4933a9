"""A set's `select`: choosing feature columns by their scores on the train rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from featurestore.build.ranking.columns import sample
from featurestore.build.ranking.methods import most_rows, rank_columns
from featurestore.build.ranking.scores import Score
from featurestore.definitions.training_set import Select
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, UnsuitableError, about
from featurestore.expr.plan import Plan


def choose_features(select: Select, plan: Plan, train: Rows) -> dict[str, Any]:
    """The chosen `columns` in the set's order, every column's score best first, and how many rows were scored."""
    columns = {**plan.features, **plan.label}
    every = np.ones(len(train.frame), bool) if train.mask is None else train.mask
    rows = replace(train, mask=sample(every, most_rows(select.method), len(columns))).collect(columns)
    with about("`select`"):
        scores = rank_columns(select.method, plan, rows, select.threshold, threads=train.resources.threads)
        if refused := next((score for score in scores if score.unsuited), None):
            raise UnsuitableError(f"{select.method} cannot score '{refused.column}', which {refused.unsuited}.")
        chosen = {score.column for score in scores[: select.k or _count_within(select, scores)]}
    return {
        "method": select.method,
        "columns": [name for name in plan.features if name in chosen],
        "scores": {score.column: score.value for score in scores},
        "rows": rows.num_rows,
    }


def _count_within(select: Select, scores: list[Score]) -> int:
    """Up to the last column that meets the threshold, since a stepwise score rests on the columns above it."""
    assert select.threshold is not None
    sign = -1 if select.method == "redundancy" else 1
    values = {place: score.value for place, score in enumerate(scores, 1) if score.value is not None}
    if not values:
        raise DataError("no column has a score, as none varies in the train rows.")
    if count := max((place for place, value in values.items() if sign * value >= sign * select.threshold), default=0):
        return count
    best = max(values, key=lambda place: sign * values[place])
    raise DataError(
        f"no column meets the `threshold` of {select.threshold:g}: the best is '{scores[best - 1].column}', "
        f"at {values[best]:.4g}. Change it, or set `k`."
    )
