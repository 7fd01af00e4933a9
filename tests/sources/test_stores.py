"""What a store shows of sources that are packed, appended to, on S3 or in a lake."""

import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.errors import DefinitionError, FeatureStoreError


def opened(tmp_path, path, **settings):
    store = FeatureStore(tmp_path / "store", tracking="off")
    store.register(
        {
            "sources": {"sales": {"path": str(path), **settings}},
            "features": {"twice": {"transform": "formula", "expr": "sales.v * 2"}},
            "training_sets": {"all": {"source": "sales", "features": ["twice"]}},
        }
    )
    return store


def test_a_packed_or_appended_row_is_traced_to_its_own_file(tmp_path):
    (data := tmp_path / "data").mkdir()
    for n in range(9):
        (data / f"{n}.csv").write_text(f"k,v\na,{n}\n")
    store = opened(tmp_path, data)
    old = store.build("all").build
    (data / "8.csv").write_text("k,v\na,8\nb,9\n")
    (data / "9.csv").write_text("k,v,tip\nc,10,1\n")
    new = store.build("all").build
    (change,) = store.diff(old, new)["data"]
    assert (change["files_added"], change["files_edited"]) == (["9.csv"], ["8.csv"])
    store.gc(delete=old)
    assert store.fetch(new).to_arrow()["twice"].to_pylist() == [2 * n for n in range(11)]
    (cell,) = store.explain(new, "twice", row=9)["cells"]
    assert (cell["file"], cell["file_row"]) == ("8.csv", 1)
    assert store.verify(new)["ok"]
    with pytest.raises(FeatureStoreError, match=r"'tip' is in .*, but not in 0\.csv"):
        store.register({"features": {"tips": {"transform": "formula", "expr": "sales.tip + 1"}}})


def test_a_tables_version_is_in_the_lineage(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    for value in (1, 2):
        deltalake.write_deltalake(tmp_path / "sales", pa.table({"v": [value]}), mode="append")
    store = opened(tmp_path, tmp_path / "sales")
    build = store.build("all").build
    assert store.show(build)["sources"][0]["snapshot"]["table_version"] == "Delta version 1"
    (node,) = (node for node in store.lineage(build)["nodes"] if node["kind"] == "build")
    assert node["tables"] == {"sales": "Delta version 1"}


@pytest.mark.slow
def test_a_source_on_s3_is_built(tmp_path, bucket):
    bucket.put_object(Key="sales/a.csv", Body=b"v\n1\n")
    assert opened(tmp_path, f"s3://{bucket.name}/sales").fetch("all").to_arrow()["twice"].to_pylist() == [2]


@pytest.mark.parametrize(
    "path", ["s3://key:secret@data/a.csv", "gs://data/a.csv", "s3://data/a?X-Amz-Signature=secret"]
)
def test_a_path_with_a_secret_or_another_scheme_is_refused(tmp_path, path):
    with pytest.raises(DefinitionError, match="of the form s3://bucket/key") as refusal:
        opened(tmp_path, path)
    assert "secret" not in str(refusal.value)


def test_a_backtest_traces_a_packed_row_to_its_own_file(tmp_path):
    (data := tmp_path / "data").mkdir()
    for n in range(9):
        (data / f"{n}.csv").write_text(f"at,v\n2024-06-01T00:00,0\n2024-01-01T00:00,{n}\n")
    store = opened(tmp_path, data, time="at")
    (cell,) = store.explain(store.build("all", as_of="2024-03-01").build, "twice", row=5)["cells"]
    assert (cell["file"], cell["value"]) == ("5.csv", 5)
