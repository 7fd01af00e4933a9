import os

import pytest

from featurestore import FeatureStore
from featurestore.errors import StoreError
from featurestore.storage.registry import database
from tests.storage.project import write_project


def test_a_stalled_writer_is_named_while_others_wait_and_when_they_give_up(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(database, "_QUIET_SECONDS", 0.05)
    monkeypatch.setattr(database, "_LOCK_WAIT_SECONDS", 0.2)
    store.register(write_project(tmp_path))
    other = FeatureStore(store.path)
    holder = f"featurestore {os.getpid()} on" if os.environ.get("FEATURESTORE_REGISTRY") else "registry.lock"
    with store._backend.registry.transaction():
        assert len(other.list("sets")) == 2
        with pytest.raises(StoreError, match=f"is holding.*{holder}.*Wait for it, or end it"):
            other.archive("small")
    assert "for another writer of the registry" in caplog.text
    assert holder in caplog.text
    assert other.archive("small").action == "archived"
