"""The methods of ranking: what each can judge, and on how many rows."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore import limits
from featurestore.build.ranking.columns import (
    MOST_CLASSES,
    is_discrete,
    is_flag,
    is_number,
    label_holds_classes,
    matrix,
    plain,
)
from featurestore.build.ranking.scores import (
    Label,
    Score,
    anova,
    chi_square,
    correlation,
    cramers_v,
    logistic,
    mutual_info,
    redundancy,
    stepwise,
)
from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.expr.plan import Plan
from featurestore.threads import ThreadBudget

_UNIVARIATE = {
    "mutual_info": mutual_info,
    "anova": anova,
    "chi_square": chi_square,
    "cramers_v": cramers_v,
    "point_biserial": correlation,
    "correlation": correlation,
}
_TAKE_TEXT = ("mutual_info", "chi_square", "cramers_v")
_MOST_COLUMNS = {
    "redundancy": limits.CORRELATED_COLUMNS,
    "forward": limits.STEPWISE_COLUMNS,
    "backward": limits.STEPWISE_COLUMNS,
}


def most_rows(method: str) -> int:
    """Past this many train rows, a method works on a sample."""
    return 50_000 if method in ("mutual_info", "logistic") else 1_000_000


def rank_columns(
    method: str, plan: Plan, rows: pa.Table, threshold: float | None = None, *, threads: int = 1
) -> list[Score]:
    """The plan's features, best first, from `rows` that hold them and its label. Those with no score come last."""
    reasons = {name: _unsuited(method, rows[name]) for name in plan.features}
    names = [name for name, reason in reasons.items() if not reason]
    if len(names) > _MOST_COLUMNS.get(method, len(names)):
        raise DataError(
            f"{method} takes at most {_MOST_COLUMNS[method]:,} columns, but there are {len(names):,}. "
            "Use mutual_info, or list fewer features."
        )
    scores = _score(method, plan, rows, names, threshold, threads) if names else []
    return scores + [Score(name, None, unsuited=reason) for name, reason in reasons.items() if reason]


def _score(
    method: str, plan: Plan, rows: pa.Table, names: list[str], threshold: float | None, threads: int
) -> list[Score]:
    if method == "redundancy":
        return redundancy(names, matrix(rows.select(names)), threshold)
    label = _label(method, plan, rows)
    if method == "logistic":
        return logistic(names, matrix(rows.select(names)), label)
    if method in ("forward", "backward"):
        return stepwise(names, matrix(rows.select(names)), label, forward=method == "forward")

    @np.errstate(all="ignore")  # what is undefined, as for a constant, gets no score
    def score_of(name: str) -> Score:
        values = plain(rows[name])
        discrete = is_discrete(plan, plan.features[name]) or is_flag(values)
        found = _UNIVARIATE[method](values, discrete, label)
        known = {key: float(value) for key, value in found.items() if math.isfinite(value)}
        return Score(name, known.pop("score", None), dict(known))

    with ThreadBudget(threads) as budget:
        scores = budget.map(score_of, names)
    return sorted(scores, key=lambda score: math.inf if score.value is None else -score.value)


def _unsuited(method: str, values: pa.ChunkedArray) -> str | None:
    if pa.types.is_temporal(values.type):
        return "holds times: take numbers from it with date_parts"
    if not is_number(values):
        # Any label can be read off a column that differs in every row, so it would always come first.
        if pc.count_distinct(plain(values)).as_py() > max(len(values) / 2, MOST_CLASSES):
            return "is text that seldom repeats, as an identifier is: move it to `keep`, or use rare on it"
        return None if method in _TAKE_TEXT else "holds text: encode it, or use mutual_info or cramers_v"
    if method == "chi_square" and (pc.min(values).as_py() or 0) < 0:
        return "has negative values, which are not counts: use min_max on it, or anova or cramers_v"
    return None


def _label(method: str, plan: Plan, rows: pa.Table) -> Label:
    if len(plan.label) != 1:
        found = f"its label has {len(plan.label)}" if plan.label else "the set has no `label`"
        raise UnsuitableError(f"{method} needs a label of one column, but {found}. Only redundancy needs none.")
    (name,) = plan.label
    label = Label(name, plain(rows[name]), label_holds_classes(plan, rows[name]))
    if pa.types.is_temporal(label.values.type):
        raise UnsuitableError(f"the label '{name}' holds times. Make a number of it with a formula.")
    if label.distinct < 2:
        raise DataError(f"the label '{name}' has one value in all {counted(rows.num_rows, 'train row')} looked at.")
    if method in ("chi_square", "logistic") and not label.has_classes:
        raise UnsuitableError(f"{method} needs classes, but '{name}' is a quantity. Use correlation or mutual_info.")
    if label.distinct > 2 and (method == "point_biserial" or (method == "correlation" and not is_number(label.values))):
        needs = "two classes" if method == "point_biserial" else "numbers or two classes"
        raise UnsuitableError(f"{method} needs {needs}, but '{name}' has {label.distinct:,} values. Use anova.")
    return label
