"""Whole-column statistics, against NumPy on the same values."""

import numpy as np
import pyarrow as pa
import pytest

from featurestore.engine.answers import answer
from featurestore.engine.frame import Frame
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr.nodes import column
from featurestore.transforms.needs import Quantiles, Stat

X = column("x", "float")
REFERENCES = {
    "count": len,
    "count_distinct": lambda values: len(set(values)),
    "min": np.min,
    "max": np.max,
    "mean": np.mean,
    "median": np.median,
    "var": lambda values: np.var(values, ddof=1),
    "var_pop": np.var,
}


def answers(needs, values, resources, mask=None):
    return answer(needs, Rows(Frame.of_table(pa.table({"x": values})), {}, resources, mask))


@pytest.mark.parametrize("thread_memory", [0, 10**9])
@pytest.mark.parametrize("shares", [(0.5,), (0, 1), (0.25, 0.5, 0.75), tuple(np.linspace(0, 1, 1000))])
def test_batches_and_parts_add_up_to_the_whole_column(resources, monkeypatch, shares, thread_memory):
    monkeypatch.setattr("featurestore.engine.frame.PART_ROWS", 7_000)
    monkeypatch.setattr("featurestore.engine.frame.BATCH_ROWS", 3_000)
    monkeypatch.setattr(resources, "thread_memory", thread_memory)
    random = np.random.default_rng(0)
    # Far from zero, where a sum of squares would lose the variance, and with ties.
    values = 1e9 + np.linspace(0, 5, 30_000) + random.integers(900, size=30_000) / 100
    is_null, is_train = random.random(30_000) < 0.1, random.random(30_000) < 0.8
    is_train[7_000:14_000] = False
    needs = [Quantiles(X, shares), *(Stat(agg, X) for agg in REFERENCES)]
    quantiles, *stats = answers(needs, pa.array(values, mask=is_null), resources, is_train)
    seen = values[is_train & ~is_null]
    assert quantiles == np.quantile(seen, shares).tolist()
    assert stats == pytest.approx([reference(seen) for reference in REFERENCES.values()], rel=1e-7)


def test_the_extremes_of_integers_are_exact_and_their_mean_does_not_wrap(resources):
    needs = [Stat(agg, column("x", "int")) for agg in ("min", "max", "mean", "count_distinct")]
    assert answers(needs, [2**63 - 1, None, 2**63 - 3], resources) == [2**63 - 3, 2**63 - 1, 2.0**63, 2]


def test_too_few_values_give_no_statistic(resources):
    needs = [Stat(agg, X) for agg in REFERENCES]
    assert answers(needs, pa.array([None], pa.float64()), resources) == [0, 0, *[None] * 6]
    assert answers(needs, [2.0], resources) == [1, 1, 2, 2, 2, 2, None, 0]


def test_a_variance_that_overflows_is_refused(resources):
    with pytest.raises(DataError, match="too large"):
        answers([Stat("var", X)], [1e200, -1e200], resources)
