"""Finding a feature that alone predicts the label almost perfectly, which is nearly always a leak."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.tree import DecisionTreeRegressor

from featurestore.audit.distributions import as_number, as_text, is_categorical
from featurestore.audit.replay import COLUMNS_AT_ONCE, Replay
from featurestore.registry.database import chunks

_SAMPLE_ROWS, _FEWEST_ROWS = 20_000, 20
# So small a tree can follow a threshold, a curve or a few codes, but cannot memorise an identifier.
_LEAVES = 20
# The share of the label's variance that must be explained, on rows that the tree has not seen.
_ALMOST_ALL = 0.95


def giveaways(replay: Replay) -> Iterator[dict[str, Any]]:
    plan = replay.plan
    if not plan.label:
        return
    labels = replay.sample(plan.label, _SAMPLE_ROWS, ["train"])
    if labels.num_rows < _FEWEST_ROWS:
        return
    target = np.hstack([_target(labels[name], is_categorical(each)) for name, each in plan.label.items()])
    for names in chunks(list(plan.features), COLUMNS_AT_ONCE):
        sample = replay.sample({name: plan.features[name] for name in names}, _SAMPLE_ROWS, ["train"])
        for name in names:
            values = _codes(sample[name]) if is_categorical(plan.features[name]) else _ranks(sample[name])
            if (score := _explained(values[:, None], target)) >= _ALMOST_ALL:
                yield {"name": name, "score": score}


def _codes(values: pa.ChunkedArray) -> NDArray[Any]:
    """A number for each of the commonest categories, and one for all the rest."""
    codes = pc.dictionary_encode(as_text(values).combine_chunks(), null_encoding="encode").indices.to_numpy()
    places = np.argsort(np.argsort(-np.bincount(codes), kind="stable"))
    found: NDArray[Any] = np.minimum(places[codes], _LEAVES - 1)
    return found


def _ranks(values: pa.ChunkedArray) -> NDArray[Any]:
    """Ranks, so that a few extreme values do not decide the score. NULL comes first."""
    return np.asarray(rankdata(as_number(values).fill_null(-np.inf).to_numpy()))


def _target(label: pa.ChunkedArray, categorical: bool) -> NDArray[Any]:
    return np.eye(_LEAVES)[codes := _codes(label), : codes.max() + 1] if categorical else _ranks(label)[:, None]


def _explained(values: NDArray[Any], target: NDArray[Any]) -> float:
    """Each half of the rows is predicted from the other."""
    first, second = np.array_split(np.random.default_rng(0).permutation(len(target)), 2)
    error = 0.0
    for seen, unseen in ((first, second), (second, first)):
        tree = DecisionTreeRegressor(max_leaf_nodes=_LEAVES, random_state=0).fit(values[seen], target[seen])
        error += np.sum((tree.predict(values[unseen]).reshape(len(unseen), -1) - target[unseen]) ** 2)
    variance = np.sum((target - target.mean(axis=0)) ** 2)
    return float(1 - error / variance) if variance else 0.0
