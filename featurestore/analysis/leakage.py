"""Finding a feature that alone predicts the label almost perfectly, which is nearly always a leak."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.audit.distributions import as_number, is_categorical
from featurestore.build.ranking.columns import commonest_codes, mean_ranks
from featurestore.build.replay import COLUMNS_AT_ONCE, Replay
from featurestore.storage.registry.database import chunks
from featurestore.transforms.fitting import quietly

_SAMPLE_ROWS, _FEWEST_ROWS = 20_000, 20
# So small a tree can follow a threshold, a curve or a few codes, but cannot memorise an identifier.
_LEAVES = 20
# The share of the label's variance that must be explained, on rows that the tree has not seen.
_ALMOST_ALL = 0.95


def find_leaks(replay: Replay) -> Iterator[dict[str, Any]]:
    """The `name` of each such feature, and its `score`: the share of the label's variance that it explains."""
    plan = replay.plan
    if not plan.label:
        return
    chosen = replay.sample(_SAMPLE_ROWS, ["train"])
    if np.count_nonzero(chosen) < _FEWEST_ROWS:
        return
    labels = pa.concat_tables(replay.read(plan.label, chosen))
    target = np.hstack([_target(labels[name], is_categorical(each)) for name, each in plan.label.items()])
    variance = np.sum((target - target.mean(axis=0)) ** 2)
    halves = np.array_split(np.random.default_rng(0).permutation(len(target)), 2)
    for names in chunks(list(plan.features), COLUMNS_AT_ONCE) if variance else ():
        sample = pa.concat_tables(replay.read({name: plan.features[name] for name in names}, chosen))
        for name in names:
            values = (
                commonest_codes(sample[name], _LEAVES - 1)
                if is_categorical(plan.features[name])
                else _numbers(sample[name])
            )
            # One half alone rules out nearly every feature, at a small part of the cost of a tree.
            if 1 - _least_error(values[halves[0]], target[halves[0]]) / variance < _ALMOST_ALL:
                continue
            # Ranks, so that a few extreme values do not decide the score.
            ordered = values if is_categorical(plan.features[name]) else mean_ranks(values)
            if (score := float(1 - _error(ordered[:, None], target, halves) / variance)) >= _ALMOST_ALL:
                yield {"name": name, "score": score}


def _numbers(values: pa.ChunkedArray) -> NDArray[Any]:
    """NULL comes first."""
    return np.asarray(as_number(values).fill_null(-np.inf).to_numpy())


def _target(label: pa.ChunkedArray, categorical: bool) -> NDArray[Any]:
    if categorical:
        return np.eye(_LEAVES)[codes := commonest_codes(label, _LEAVES - 1), : codes.max() + 1]
    return mean_ranks(_numbers(label))[:, None]


def _least_error(values: NDArray[Any], target: NDArray[Any]) -> float:
    """A squared error that no tree can beat on these rows.

    Pair each row with its neighbour in order of value. A tree parts at most one pair with each split, and gives both
    rows of every other pair one prediction, which at best is their mean.
    """
    ordered = target[np.argsort(values)[: len(values) // 2 * 2]]
    errors = np.sum((ordered[::2] - ordered[1::2]) ** 2, axis=1) / 2
    return float(np.sort(errors)[: -(_LEAVES - 1)].sum())


def _error(values: NDArray[Any], target: NDArray[Any], halves: Sequence[NDArray[Any]]) -> float:
    """The squared error when each half of the rows is predicted from the other."""
    from sklearn.tree import DecisionTreeRegressor

    error = 0.0
    for seen, unseen in (halves, halves[::-1]):
        with quietly():
            tree = DecisionTreeRegressor(max_leaf_nodes=_LEAVES, random_state=0).fit(values[seen], target[seen])
            error += np.sum((tree.predict(values[unseen]).reshape(len(unseen), -1) - target[unseen]) ** 2)
    return error
