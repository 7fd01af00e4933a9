import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import mlflow
import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import Ridge

from featurestore.transforms.fitting import quietly


def test_quietly_silences_its_own_thread_alone_and_leaves_no_filter():
    with warnings.catch_warnings(record=True, action="always") as seen, ThreadPoolExecutor(1) as other:
        before = list(warnings.filters)
        with quietly():
            warnings.warn("ours", stacklevel=1)
            other.submit(warnings.warn, "theirs").result()
        assert warnings.filters == before
    assert [str(each.message) for each in seen] == ["theirs"]


def test_blocks_of_two_threads_may_end_in_either_order():
    before, first, second = list(warnings.filters), quietly(), quietly()
    with ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        with pytest.warns(UserWarning, match="heard"):
            warnings.warn("heard", stacklevel=1)
        other.submit(second.__exit__, None, None, None).result()
    assert warnings.filters == before


def test_quietly_does_not_import_mlflow():
    script = "import sys, featurestore.transforms.fitting as f\nwith f.quietly(): print('mlflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.slow
def test_our_fits_are_not_autologged_while_another_threads_are(tmp_path):
    x, earlier = np.arange(20.0)[:, None], mlflow.get_tracking_uri()
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/own.db")
    experiment = mlflow.set_experiment(experiment_id="0").experiment_id
    mlflow.sklearn.autolog(log_models=False)
    try:
        with quietly(), ThreadPoolExecutor(1) as other:
            GradientBoostingRegressor(n_estimators=2).fit(x, x[:, 0])
            other.submit(Ridge().fit, x, x[:, 0]).result()
        assert mlflow.search_runs([experiment])["tags.estimator_name"].tolist() == ["Ridge"]
    finally:
        mlflow.sklearn.autolog(disable=True)
        mlflow.set_tracking_uri(earlier)
