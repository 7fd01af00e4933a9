import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.neighbors import KNeighborsClassifier

from featurestore.analysis import embed
from featurestore.errors import FeatureStoreError


@pytest.fixture
def clouds(define, raw):
    """Two clouds far apart. Row 0 has a NULL, and the last ten rows are in test."""
    side = np.arange(50) % 2
    a, b = np.random.default_rng(0).normal(size=(2, 50)) + 20 * side
    a[0] = np.nan
    rows = {"id": np.arange(50) + 100, "a": a, "b": b, "word": ["w"] * 50, "side": side}
    rows["part"] = ["train"] * 40 + ["test"] * 10
    define(rows, features=raw("a", "b", "word"), label="side", keep=["id"], split={"column": "part"})


@pytest.mark.parametrize("method", ["tsne", pytest.param("umap", marks=pytest.mark.slow)])
def test_coordinates_keep_clouds_apart_and_are_written_with_their_lineage(store, cli, clouds, method, tmp_path):
    if method == "umap":
        pytest.importorskip("umap")
    messages = cli("embed", "t", "--method", method, "-o", "points.parquet", "--plot", "points.png").stderr
    assert "no numbers are left out: word" in messages and "NULL in a: 1 row" in messages
    table = pq.read_table("points.parquet")
    assert table.column_names == ["_row", "id", f"{method}_1", f"{method}_2", "side"]
    assert table["id"].to_pylist() == [100 + row for row in table["_row"].to_pylist()] == list(range(101, 140))
    points, sides = table.to_pandas().iloc[:, 2:4], table["side"].to_numpy()
    assert KNeighborsClassifier(1).fit(points[:10], sides[:10]).score(points, sides) == 1
    lineage = json.loads(table.schema.metadata[b"featurestore"])
    assert (lineage["build"], lineage["columns"]) == (store.build("t").build, ["a", "b"])
    assert (tmp_path / "points.png").read_bytes().startswith(b"\x89PNG")


def test_a_sample_is_stated_and_repeatable(store, clouds):
    first, second = (store.embed("t", sample=12, seed=3) for _ in range(2))
    assert first.table.equals(second.table) and "12 of the 40 rows (seed 3)" in first.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "umap"}, "pip install umap-learn"),
        ({"perplexity": 39}, "with 39 rows: `perplexity` must be from 1 to 38"),
        ({"neighbors": 5}, "`neighbors` to umap"),
        ({"sample": 10**6}, "`sample` must be from 4 to 100,000"),
        ({"output": "points.csv"}, "with .parquet"),
    ],
)
def test_what_cannot_be_embedded_is_refused(store, clouds, monkeypatch, options, message):
    monkeypatch.setattr(embed, "find_spec", lambda _: None)
    with pytest.raises(FeatureStoreError, match=message):
        store.embed("t", **options)
