"""What `register` and `build` share to save time never changes what they see."""

import pytest

from featurestore import FeatureStore
from featurestore.errors import DefinitionError
from tests.storage.project import write_project


@pytest.fixture
def store(tmp_path):
    return FeatureStore(tmp_path / ".featurestore")


def test_a_session_sees_what_another_writer_commits_and_does_not_hold_it_up(store, tmp_path):
    store.register(write_project(tmp_path))
    with store._backend.registry.database.session():
        assert store.list("builds") == []
        built = FeatureStore(store.path).build("large").build
        assert [each.build for each in store.list("builds")] == [built]


def test_a_set_is_reviewed_again_if_its_data_changes_between_register_and_build(store, define, tmp_path):
    define("x,w\n1,2\n2,3\n", features=["rows.x"], weight="w")
    (tmp_path / "rows.csv").write_text("x,w\n1,heavy\n2,light\n")
    with pytest.raises(DefinitionError, match="`weight`: 'w' is of type string"):
        store.build("t")
