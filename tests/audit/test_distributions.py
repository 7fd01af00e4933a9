import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from featurestore.audit.distributions import Population, compare_distributions
from featurestore.engine.resources import Resources


@pytest.fixture(params=[10**9, 8 * 10**7], ids=["in memory", "on disk"])
def compare(request, tmp_path):
    """Compares two arrays. Claiming far more rows than there are leaves a column no room in memory."""

    def population(values, most):
        return Population(lambda _: map(pa.table, pa.table({"x": values}).to_batches(700)), most)

    def run(a, b, *, categorical=False):
        with Resources(tmp_path, 2, request.param) as resources:
            if categorical and request.param < 10**9:
                sides = population(a, 10**6), population(b, 1)
            else:
                sides = population(a, 10**6), population(b, 10**6)
            return compare_distributions(*sides, {"x": categorical}, resources)["x"]

    return run


@pytest.mark.parametrize("seed", range(12))
def test_the_ks_distance_is_scipys_with_and_without_ties(compare, seed):
    random = np.random.default_rng(seed)
    a, b = (random.normal(seed % 2 / 9, size=random.integers(2_000, 30_000)).round(seed % 6) for _ in "ab")
    found = compare(a, b)
    assert found["statistic"] == pytest.approx(stats.ks_2samp(a, b, method="asymp").statistic, abs=1e-12)
    assert found["mean"] == pytest.approx({"before": a.mean(), "after": b.mean()})


def test_a_very_common_value_has_a_bin_to_itself(compare):
    found = compare([-1.0] * 10 + [0.0] * 80 + [1.0] * 10, [-0.5] * 30 + [0.0] * 40 + [0.5] * 30)
    a, b = np.array([0.1, 1e-4, 0.8, 0.1]), np.array([1e-4, 0.3, 0.4, 0.3])
    assert found["psi"] == pytest.approx(np.sum((b - a) * np.log(b / a)))


def test_the_mean_of_huge_numbers_is_finite(compare):
    assert compare([1e308] * 4, [-1e308] * 2)["mean"] == pytest.approx({"before": 1e308, "after": -1e308})


def test_categories_are_counted_across_batches(compare):
    a, b = ["a", "b", None, "a"] * 500, ["a", "z", "b", "y", "z", None, "x", "b"] * 250
    found = compare(a, b, categorical=True)
    expected = stats.chi2_contingency([[1000, 500, 0, 500], [250, 500, 1000, 250]])
    assert found["statistic"] == pytest.approx(expected.statistic)
    assert found["unseen"] == {"categories": 3, "rows": 1000, "examples": ["z", "x", "y"]}
    assert found["missing"] == {"before": 0.25, "after": 0.125}
