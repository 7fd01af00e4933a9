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
