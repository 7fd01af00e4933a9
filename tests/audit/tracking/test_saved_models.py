import subprocess
import sys

import mlflow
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
