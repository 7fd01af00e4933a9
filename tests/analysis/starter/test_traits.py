import subprocess
import sys

import numpy as np
import pyarrow as pa
from scipy import stats

from featurestore.analysis.starter import measures as traits
from featurestore.analysis.starter.measures import Measures


def measures(values):
    return Measures("x", "float", len(values), len(values), len(set(values)), pa.chunked_array([values]))


def test_a_column_is_suspected_from_a_rank_correlation_of_98_percent():
    label, noise = np.random.default_rng(0).normal(size=(2, 500))
    columns = [np.exp(-label - size * noise).round(1) for size in (0.1, 0.15, 0.2, 0.3)]
    expected = [bool(abs(stats.spearmanr(each, label).statistic) >= 0.98) for each in columns]
    assert [traits.nearly_equals(measures(each), measures(label)) for each in columns] == expected
    assert set(expected) == {True, False}


def test_a_proposal_imports_neither_scipy_nor_scikit_learn():
    script = "import sys, featurestore.analysis.starter.proposal; print({'scipy', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
