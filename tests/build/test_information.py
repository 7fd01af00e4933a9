import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.preprocessing import scale

from featurestore.build.ranking.association import Contingency, information

SHAPES = {"smooth": lambda x: x, "skewed": np.exp, "tied": np.round, "far from zero": lambda x: 1e6 + x}


@pytest.fixture
def pair():
    cause, noise = np.random.default_rng(0).normal(size=(2, 600))
    return cause, cause + noise


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_estimates_are_scikit_learns_to_the_last_neighbour(pair, shape):
    x, y = map(shape, pair)
    classes = np.digitize(pair[1], [-1, 0, 2])
    classes[0] = 9  # a class of one row is left out
    column = scale(x)[:, None]
    assert information(x, classes) == pytest.approx(mutual_info_classif(column, classes, random_state=0)[0], abs=1e-9)
    assert information(classes, x) == information(x, classes) > 0.1
    assert information(x, y) == pytest.approx(mutual_info_regression(column, y, random_state=0)[0], abs=1e-9)


def test_small_classes_use_the_neighbours_that_they_have():
    """Only its partner is as near to each row as its partner, so this is ψ(4) - ψ(2)."""
    assert information(np.array([0.0, 1, 10, 11]), np.array([0, 0, 1, 1])) == pytest.approx(1 / 2 + 1 / 3)
    assert information(np.array([0.0, 1, 2]), np.array([0, 1, 2])) == 0


def test_the_size_of_the_numbers_makes_no_difference(pair):
    x, y = pair
    assert information(x * 1e200, y * 1e200) == pytest.approx(information(x, y), abs=1e-6)


def test_a_contingency_table_gives_the_measures_of_its_references(pair):
    x, y = 2 * np.digitize(pair[0], [-1, 0, 1]), np.digitize(pair[1], [0, 1])
    table = Contingency(x, y)
    assert table.shape == (4, 3)
    assert table.information() == pytest.approx(metrics.mutual_info_score(x, y))
    assert table.agreement() == pytest.approx(metrics.adjusted_rand_score(x, y))
    assert table.chi_square() == pytest.approx(stats.chi2_contingency(stats.contingency.crosstab(x, y).count).statistic)
    assert Contingency(x, 6 - x).agreement() == 1
