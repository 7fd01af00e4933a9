"""What `register` and `build` share to save time never changes what they see, or the process."""

import gc

import pytest

from featurestore import FeatureStore
from featurestore.errors import DefinitionError, NotFoundError
from tests.storage.project import write_project


@pytest.fixture
def store(tmp_path):
    return FeatureStore(tmp_path / ".featurestore")


def test_a_session_sees_what_another_writer_commits_and_does_not_hold_it_up(store, tmp_path):
    store.register(write_project(tmp_path))
    with store._backend.session():
        assert store.list("builds") == []
        built = FeatureStore(store.path).build("large").build
        assert [each.build for each in store.list("builds")] == [built]


@pytest.mark.parametrize("thresholds", [(700, 10, 10), (0, 3, 4), (10**6, 5, 6)])
def test_the_cycle_collector_is_left_as_it_was_found(store, tmp_path, thresholds):
    before = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        store.register(write_project(tmp_path))
        with pytest.raises(NotFoundError):
            store.build("absent")
        assert gc.get_threshold() == thresholds
    finally:
        gc.set_threshold(*before)


def test_a_set_is_reviewed_again_if_its_data_changes_between_register_and_build(store, define, tmp_path):
    define("x,w\n1,2\n2,3\n", features=["rows.x"], weight="w")
    (tmp_path / "rows.csv").write_text("x,w\n1,heavy\n2,light\n")
    with pytest.raises(DefinitionError, match="`weight`: 'w' is of type string"):
        store.build("t")
