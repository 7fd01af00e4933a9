import pytest

from featurestore import FeatureStore
from tests.storage.servers import postgres, postgres_server  # noqa: F401


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def store(request, tmp_path, monkeypatch):
    """An empty store, with its registry in each kind of database."""
    if request.param == "postgresql":
        monkeypatch.setenv("FEATURESTORE_REGISTRY", request.getfixturevalue("postgres"))
    return FeatureStore(tmp_path / ".featurestore")


@pytest.fixture
def registry(store):
    return store._backend.registry
