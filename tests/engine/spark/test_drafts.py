import pytest

from featurestore import FeatureStore

pytestmark = pytest.mark.slow


def test_a_draft_builds_on_spark_and_commits_that_build(tmp_path, spark):
    (tmp_path / "rows.csv").write_text("x\n1\n3\n")
    store = FeatureStore(tmp_path / "store", spark=spark)
    draft = store.draft(
        {
            "sources": {"rows": {"path": "rows.csv"}},
            "features": {"z": {"transform": "standardize", "input": "rows.*"}},
            "training_sets": {"t": {"source": "rows", "features": ["z"]}},
        }
    )
    assert draft.fetch("t").to_pandas().z_x.tolist() == [-1, 1]
    draft.commit("t")
    assert store.build("t").reused
