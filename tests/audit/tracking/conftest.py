import shutil
import socket

import mlflow
import pytest

from featurestore import FeatureStore

ROWS = "x,colour,y\n1,red,0\n2,red,1\n3,blue,0\n6,green,1\n"
FEATURES = {
    "x_z": {"transform": "standardize", "input": "rows.x"},
    "seen": {"transform": "count_encode", "input": "rows.colour"},
}


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """MLflow takes seconds to create its tables, so tests start from a copy. That makes each a moved store, too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        store = FeatureStore(tmp_path_factory.mktemp("template"))
        assert store.tracking_uri.endswith(str(store.path / "mlflow.db"))
    return store.path / "mlflow.db"


@pytest.fixture
def store(tmp_path, empty_database, monkeypatch):
    monkeypatch.delenv("FEATURESTORE_TRACKING")
    (home := tmp_path / ".featurestore").mkdir()
    shutil.copy(empty_database, home)
    yield FeatureStore(home)
    while mlflow.active_run():
        mlflow.end_run()
    mlflow.set_tracking_uri(None)


@pytest.fixture
def defined(define):
    return lambda rows=ROWS, **features: define(rows, FEATURES | features, label="y")


@pytest.fixture
def client(store):
    return mlflow.MlflowClient(store.tracking_uri, store.tracking_uri)


@pytest.fixture
def logged_runs(client):
    return lambda: client.search_runs([client.get_experiment_by_name("featurestore").experiment_id])


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.fixture
def port():
    """A loopback port that refuses connections. After `.listen()`, it accepts them and never answers."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held
