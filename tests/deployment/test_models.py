import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression

from featurestore.deployment.bundle import bundle_of
from featurestore.deployment.pyfunc import save_model, write_model
from featurestore.errors import DataError, StoreError, UnsuitableError

ROWS = "weight,kind,price\n" + "1.0,cat,10\n2.0,cat,100\n3.0,dog,1000\n4.0,dog,10000\n" * 20
FEATURES = {
    "z": {"transform": "standardize", "input": "rows.weight"},
    "code": {"transform": "ordinal", "input": "rows.kind"},
    "logged": {"transform": "log", "input": "rows.price"},
}


@pytest.fixture
def run(tmp_path):
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/users.db")
    with mlflow.start_run(experiment_id="0") as active:
        yield active
    mlflow.set_tracking_uri(None)


@pytest.fixture
def data_for(store, define):
    def fetch(label, features=("z",)):
        define(ROWS, FEATURES, features=list(features), label=label)
        return store.fetch("t")

    return fetch


def test_the_signature_lets_nulls_integers_and_text_times_through(store, define, tmp_path):
    rows = "x,n,seen,word\n1.5,1,2024-01-01T10:00,a\n"
    define(rows, features=[f"rows.{name}" for name in ("x", "n", "seen", "word")])
    save_model(store.fetch("t").stored, tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    assert model.metadata.get_input_schema().input_names() == ["x", "n", "seen", "word"]
    assert [column.type.name for column in model.metadata.get_output_schema()] == [
        "double",
        "long",
        "datetime",
        "string",
    ]
    given = pd.DataFrame({"x": [7, 8], "n": [None, 2], "seen": ["2024-01-01T12:00+02:00", None], "word": float("nan")})
    found = model.predict(given)
    assert found["x"].tolist() == [7.0, 8.0]
    assert found["n"].tolist() == [pd.NA, 2]
    assert found["seen"].tolist() == [pd.Timestamp("2024-01-01T10:00Z"), pd.NaT]
    assert found["word"].isna().all()
    with pytest.raises(DataError, match="row 0: field 'x'"):
        model.predict(given.assign(x="much"))


def test_codes_that_lose_their_zeros_in_a_csv_body_are_refused(store, define, tmp_path):
    define("zip,n\n01234,1\n20000,2\n", {"zip": {"transform": "one_hot", "input": "rows.zip"}})
    save_model(store.fetch("t").stored, tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))

    def post(body, content_type):
        return json.loads(invocations(body, content_type, model, model.metadata.get_input_schema()).response)

    as_json = post('{"dataframe_records": [{"zip": "01234"}]}', "application/json")
    assert as_json["predictions"] == [{"zip_01234": 1, "zip_20000": 0}]
    with pytest.raises(mlflow.MlflowException) as refusal:
        post("zip\n01234\n", "text/csv")
    assert "field 'zip'" in str(refusal.value.__context__)


def test_a_batch_of_instances_is_refused_if_a_row_lacks_a_field(store, define, tmp_path):
    define("x,word\n1.5,a\n", features=["rows.x", "rows.word"])
    save_model(store.fetch("t").stored, tmp_path / "model")
    model = mlflow.pyfunc.load_model(str(tmp_path / "model"))

    def post(*rows):
        body = json.dumps({"instances": rows})
        return json.loads(invocations(body, "application/json", model, model.metadata.get_input_schema()).response)

    assert post({"x": 2, "word": "a"}, {"x": None, "word": "a"})["predictions"][0] == {"x": 2, "word": "a"}
    with pytest.raises(mlflow.MlflowException, match="length of values"):
        post({"x": 2, "word": "a"}, {"word": "a"})


def test_a_library_that_the_users_model_pins_is_pinned_once(data_for, tmp_path):
    write_model(bundle_of(data_for("code").stored), tmp_path, requirements=["NumPy==2.4.0", "google_re2>=1"])
    pins = (tmp_path / "requirements.txt").read_text().lower().split()
    assert [pin for pin in pins if pin.startswith(("numpy", "google"))] == ["numpy==2.4.0", "google_re2>=1"]


def test_a_model_holds_no_pickle_and_requires_nothing_of_our_name(data_for, tmp_path):
    save_model(data_for("code").stored, folder := tmp_path / "model")
    assert {path.suffix for path in folder.rglob("*.*")} == {".json", ".parquet", ".py", ".txt", ".yaml", ".zip"}
    requirements = (folder / "requirements.txt").read_text()
    assert f"mlflow=={mlflow.__version__}\n" in requirements
    assert "featurestore" not in requirements


@pytest.mark.slow
def test_a_model_runs_where_the_package_is_not_installed(data_for, tmp_path):
    save_model(data_for("logged", ["z", "code"]).stored, tmp_path / "model")
    script = f"""
import json, sys
from importlib.machinery import PathFinder
sys.path.append({sysconfig.get_path("purelib")!r})

class WithoutUs(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        shipped = [entry for entry in sys.path if entry.endswith("featurestore.zip")]
        return PathFinder.find_spec(name, shipped if name == "featurestore" else path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutUs
import mlflow.pyfunc, pandas
model = mlflow.pyfunc.load_model("model")
for count in (1, 500):
    print(json.dumps(model.predict(pandas.DataFrame([dict(weight=2.5, kind="dog")] * count)).iloc[-1].to_dict()))
print(json.dumps(sys.modules["featurestore"].__file__))
"""
    *features, origin = map(json.loads, subprocess.check_output([sys.executable, "-S", "-c", script]).splitlines())
    assert features == [{"z": 0, "code": 1}] * 2
    assert "featurestore.zip" in origin


def test_a_model_that_does_not_fit_the_build_or_has_no_run_is_refused(store, data_for):
    X, y = (data := data_for("code")).xy()
    for given, message in [(X.rename(columns={"z": "w"}), "fitted on w"), (X.assign(w=1).to_numpy(), "on 2 columns")]:
        with pytest.raises(UnsuitableError, match=message):
            store.log_model(LogisticRegression().fit(given, y), data.build)
    with pytest.raises(StoreError, match="no active MLflow run"):
        store.log_model(LogisticRegression().fit(X, y), data.build)


@pytest.mark.slow
def test_a_logged_model_takes_raw_rows_and_gives_labels_in_their_original_form(store, data_for, run, tmp_path):
    data, new = data_for("code"), pd.DataFrame({"weight": [1, 4]})
    for model in (LogisticRegression(), RandomForestClassifier(5, random_state=0), HistGradientBoostingClassifier()):
        logged = store.log_model(model.fit(*data.xy()), data.build, registered_model_name="pets")
        assert mlflow.pyfunc.load_model(logged.model_uri).predict(new).tolist() == ["cat", "dog"]
    assert not list(tmp_path.rglob("*.pkl"))
    assert mlflow.get_run(run.info.run_id).inputs.dataset_inputs
    assert store.pipeline("models:/pets/1").build == data.build

    chances = store.log_model(model, data.build, "chances", pyfunc_predict_fn="predict_proba")
    assert mlflow.pyfunc.load_model(chances.model_uri).predict(new).round().tolist() == [[1, 0], [0, 1]]


@pytest.mark.slow
def test_a_model_gets_the_columns_that_it_was_fitted_on(store, data_for, run):
    X, y = (data := data_for("logged", ["code", "z"])).xy()
    model = mlflow.pyfunc.load_model(store.log_model(LinearRegression().fit(X[["z"]], y), data.build).model_uri)
    assert model.predict(pd.DataFrame({"weight": [5], "kind": "cat"})).tolist() == [pytest.approx(100_000)]


@pytest.mark.slow
def test_another_flavour_can_save_the_model(store, data_for, run, tmp_path):
    (code := tmp_path / "threshold.py").write_text(
        "import mlflow\n"
        "class Threshold(mlflow.pyfunc.PythonModel):\n"
        "    def predict(self, context, model_input, params=None):\n"
        "        return (model_input['z'] > 0).astype(int)\n"
        "mlflow.models.set_model(Threshold())\n"
    )
    requirements = ["featurestore==0.1.0", "click"]
    logged = store.log_model(str(code), data_for("code").build, flavor=mlflow.pyfunc, pip_requirements=requirements)
    assert mlflow.pyfunc.load_model(logged.model_uri).predict({"weight": 9}).tolist() == ["dog"]
    needed = Path(mlflow.pyfunc.get_model_dependencies(logged.model_uri)).read_text()
    assert ("click" in needed, "featurestore" in needed) == (True, False)
