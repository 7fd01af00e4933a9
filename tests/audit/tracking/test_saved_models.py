import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from featurestore.deployment.pyfunc import save_model
from featurestore.errors import DefinitionError


def test_many_fitted_tables_are_one_file_to_upload(store, define, tmp_path):
    columns = {f"c{n}": [f"a{n}"] * (n + 1) + ["b"] * (9 - n) for n in range(8)}
    define(columns, {f"{name}_n": {"transform": "count_encode", "input": f"rows.{name}"} for name in columns})
    save_model(store.fetch("t").stored, folder := tmp_path / "model")
    assert [path.name for path in (folder / "data").iterdir()] == ["pipeline.zip"]
    model = mlflow.pyfunc.load_model(str(folder))
    for rows in (1, 500):
        found = model.predict(pd.DataFrame({name: values[:1] * rows for name, values in columns.items()}))
        assert found.iloc[-1].tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.fixture
def log(store, define, tmp_path, monkeypatch):
    """Logs a model of y = 3x + 1, on a feature that triples x with two modules of the user's."""
    (project := tmp_path / "project").mkdir()
    (project / "shipped_factor.py").write_bytes("# coding: latin-1\nFACTOR = len('été')\n".encode("latin-1"))
    (project / "shipped.py").write_text("from shipped_factor import FACTOR\ndef f(x):\n    return x * FACTOR\n")
    (project / "unrelated.py").write_text("")
    monkeypatch.syspath_prepend(project)
    feature = {"transform": "python", "input": "rows.x", "function": "shipped:f", "type": "float"}
    define({"x": [1.0, 2.0, 3.0], "y": [4.0, 7.0, 10.0]}, {"f": feature}, label="y")
    data = store.fetch("t")
    mlflow.set_tracking_uri(store.tracking_uri)

    def run():
        with mlflow.start_run():
            logged = store.log_model(LinearRegression().fit(*data.xy(None)), data.build)
        return mlflow.artifacts.download_artifacts(logged.model_uri, dst_path=str(tmp_path / "model"))

    return run


def test_a_logged_model_carries_the_modules_of_its_python_features(log, tmp_path):
    folder = log()
    (tmp_path / "project").rename(tmp_path / "gone")
    shipped = sorted(path.name for path in (tmp_path / "model").rglob("functions/*"))
    assert shipped == ["shipped.py", "shipped_factor.py"]
    script = f"import mlflow.pyfunc as m; print(m.load_model({folder!r}).predict({{'x': [10.0]}}).round(6))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[31.]\n"


def test_a_builds_own_run_holds_none_of_the_users_code(store, log):
    artifacts = store.path / "mlartifacts"
    assert list(artifacts.rglob("MLmodel"))
    assert not list(artifacts.rglob("shipped*"))


def test_a_model_whose_function_has_changed_is_not_logged(log, tmp_path):
    (tmp_path / "project" / "shipped_factor.py").write_text("FACTOR = 4\n")
    with pytest.raises(DefinitionError, match="shipped:f has changed"):
        log()


@pytest.fixture
def xy(store, define):
    """The label follows `a b` alone, so a model that is given its columns in another order predicts otherwise."""
    random = np.random.default_rng(0)
    rows = {"a b": random.normal(size=200), "c": random.normal(size=200)}
    define(rows | {"y": 10 * rows["a b"]}, features=["rows.a b", "rows.c"], label="y")
    mlflow.set_tracking_uri(store.tracking_uri)
    return store.fetch("t").xy(None)


def served(store, model, rows, **options):
    with mlflow.start_run():
        logged = store.log_model(model, "t", pip_requirements=["numpy"], **options)
    return mlflow.pyfunc.load_model(logged.model_uri).predict(rows)


@pytest.mark.parametrize("kind", ["Booster", "LGBMRegressor"])
def test_lightgbm_gets_its_columns_in_its_own_order(store, xy, kind):
    lightgbm, (x, y) = pytest.importorskip("lightgbm"), xy
    swapped, settings = x[["c", "a b"]], {"verbose": -1, "n_jobs": 1, "n_estimators": 5}
    model = lightgbm.LGBMRegressor(**settings).fit(swapped, y)
    model = model.booster_ if kind == "Booster" else model
    options = {"serialization_format": "cloudpickle"} if kind == "LGBMRegressor" else {}
    assert served(store, model, x, flavor=mlflow.lightgbm, **options) == pytest.approx(model.predict(swapped))


def test_xgboost_gets_only_the_columns_that_it_was_fitted_on(store, xy):
    xgboost, (x, y) = pytest.importorskip("xgboost"), xy
    model = xgboost.train({"nthread": 1}, matrix := xgboost.DMatrix(x[["a b"]], y), 3)
    assert served(store, model, x, flavor=mlflow.xgboost) == pytest.approx(model.predict(matrix))


def test_a_booster_of_other_columns_is_refused(store, xy):
    lightgbm, (x, y) = pytest.importorskip("lightgbm"), xy
    for rows, message in [(x.rename(columns={"c": "d"}), "fitted on d,"), (x.to_numpy()[:, :1], "on 1 columns")]:
        model = lightgbm.train({"verbose": -1, "n_jobs": 1}, lightgbm.Dataset(rows, y), 1)
        with pytest.raises(DefinitionError, match=message):
            served(store, model, x, flavor=mlflow.lightgbm)


def test_a_logged_model_keeps_its_metadata_and_constraints_and_pins_each_library_once(store, xy, tmp_path):
    (tmp_path / "limits.txt").write_text("urllib3<9\n")
    options = {"pip_requirements": ["numpy>=2", f"-c {tmp_path / 'limits.txt'}"], "metadata": {"team": "risk"}}
    with mlflow.start_run(experiment_id=mlflow.create_experiment("mine", str(tmp_path / "mine"))) as run:
        logged = store.log_model(LinearRegression().fit(*xy), "t", registered_model_name="m", **options)
    folder = Path(mlflow.artifacts.download_artifacts("models:/m/1", dst_path=str(tmp_path / "model")))
    lines = (folder / "requirements.txt").read_text().splitlines()
    assert [line for line in lines if line.startswith(("numpy", "-c"))] == ["numpy>=2", "-c constraints.txt"]
    assert (folder / "constraints.txt").read_text().strip() == "urllib3<9"
    assert (logged.metadata["team"], int(logged.registered_model_version)) == ("risk", 1)
    assert mlflow.get_logged_model(logged.model_id).experiment_id == run.info.experiment_id
