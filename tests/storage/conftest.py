import pytest

from featurestore import FeatureStore
from tests.storage.project import stored, write_project
from tests.storage.servers import aws, bucket, postgres, postgres_server, s3_server, shared  # noqa: F401


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def originals(request, tmp_path, monkeypatch):
    """Chooses the storage. Calling it gives the size of each stored file there."""
    if request.param == "folder":
        return lambda: stored(tmp_path / ".featurestore")
    objects = (chosen := request.getfixturevalue("bucket")).objects
    monkeypatch.setenv("FEATURESTORE_STORAGE", f"s3://{chosen.name}/team")
    return lambda: {each.key.removeprefix("team/"): each.size for each in objects.all() if "/marks/" not in each.key}


@pytest.fixture
def store(originals, tmp_path):
    """On each kind of storage, with the project registered."""
    opened = FeatureStore(tmp_path / ".featurestore")
    opened.register(write_project(tmp_path))
    return opened
