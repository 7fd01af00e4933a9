"""Revisions, joins of joins, outcomes and freshness give on Spark what they give on one machine."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.engine.history.model import random_world

pytestmark = pytest.mark.slow


def in_files(world, folder):
    """The world's sources, each in two files, so that one event's states are read by different tasks."""
    sources = {}
    for name, rows in world.tables.items():
        (path := folder / name).mkdir()
        table = pa.Table.from_pylist(rows)
        for number, part in enumerate([table[: len(rows) // 2], table[len(rows) // 2 :]]):
            pq.write_table(part, path / f"{number}.parquet")
        sources[name] = {"path": str(path), **world.sources[name]}
    return sources


def test_three_hops_over_revised_events_agree_with_the_model(engines, spark, tmp_path):
    world, reads = random_world(4), {"transform": "aggregate", "input": "sales.v"}
    world.sources["sales"] |= {"available": "loaded", "id": "id", "deleted": "gone"}
    del world.sources["sales"]["complete_until"]
    asked = {
        "deep": reads | {"input": "busy", "over": "sales", "agg": "sum", "by": "town", "half_life": "1d"},
        "labels": reads | {"input": "later", "over": "sales", "agg": "mode", "by": "town", "window": "5d"},
        "second": reads | {"agg": "last", "nth": 2, "by": "town", "where": "kind = 'a'"},
    }
    world.features = {name: world.features[name] for name in ("kind", "town", "busy", "later")} | asked
    engines.sources = in_files(world, tmp_path)
    engines.define(world.features, features=list(asked), keep="n", split="none")
    built = engines.agree().to_arrow()
    new = spark.createDataFrame(pa.Table.from_pylist(world.tables["rows"]).select(["n", "k", "t"]))
    transformed = engines.spark.transform("t", new).toArrow()
    for name, feature in asked.items():
        expected = [world.value(feature, "rows", row) for row in world.tables["rows"]]
        assert any(expected)
        close = [pytest.approx(each) if isinstance(each, float) else each for each in expected]
        assert built[name].to_pylist() == close
        assert transformed[name].to_pylist() == close


def test_differing_repeats_of_an_id_are_refused_whichever_keys_they_have(engines, tmp_path):
    world = random_world(4)
    world.sources["sales"] = {"key": "k", "time": "t", "id": "n"}
    world.tables["sales"].append(world.tables["sales"][0] | {"k": 77})
    engines.sources = in_files(world, tmp_path)
    engines.define({"f": {"transform": "aggregate", "input": "sales.v", "agg": "sum"}})
    assert "differing rows with the same `id`, such as 0" in engines.refusal()


def test_new_rows_see_each_other_unless_they_are_independent(engines, spark, tmp_path):
    (tmp_path / "own.csv").write_text("k,t,v\na,2024-01-01,1\na,2024-01-05,2\n")
    engines.sources = {"rows": {"path": str(tmp_path / "own.csv"), "key": "k", "time": "t"}}
    engines.define({"f": {"transform": "aggregate", "input": "rows.v", "agg": "sum"}})
    engines.spark.build("t")
    new = spark.createDataFrame(
        pa.table({"k": ["a"] * 3, "t": [f"2024-01-0{day}" for day in "763"], "v": [40, 20, 10]})
    )
    assert engines.spark.transform("t", new).toArrow()["f"].to_pylist() == [23, 3, 1]
    assert engines.spark.transform("t", new, independent=True).toArrow()["f"].to_pylist() == [3, 3, 1]


def test_labels_grids_and_backtests_choose_the_same_rows(engines, tmp_path):
    world = random_world(4)
    world.sources["sales"] = {"key": "k", "time": "t", "available": "loaded", "id": "id", "deleted": "gone"}
    for row in world.tables["sales"]:
        row["v"] = row["v"] or 0.0
        row["gone"] = False
    grid = {"keys_of": "sales", "every": "1d", "start": "2024-10-23", "active": "3d"}
    engines.sources = {"sales": in_files(world, tmp_path)["sales"], "days": grid}
    features = {
        "y": {"transform": "outcome", "input": "sales.v", "agg": "count", "within": "2d", "settle": "1d"},
        "f": {"transform": "aggregate", "input": "sales.v", "agg": "sum", "window": "3d"},
    }
    engines.define(features, source="days", label="y", features=["f"], split={"method": "time", "test": "2024-10-27"})
    changes = engines.agree().stored.manifest.row_changes
    assert changes["immature"] < 0
    assert changes["purged"] < 0
    then = [store.fetch("t", as_of="2024-10-31").to_arrow() for store in (engines.spark, engines.local)]
    engines.assert_same(*then)

    settled = {"label": "v", "settle": "1d", "features": ["sales.k"], "split": "none", "drop": {"missing": ["v"]}}
    engines.define(source="sales", keep="id", **settled)
    ids = engines.agree().to_arrow()["id"].to_pylist()
    assert 0 < len(ids) == len(set(ids))
