import numpy as np
import pyarrow as pa
import pytest

from featurestore.engine.aggregates import Aggregator, Measure
from featurestore.engine.answers import answer
from featurestore.engine.frame import Frame
from featurestore.engine.rows import Rows
from featurestore.expr.nodes import column
from featurestore.transforms.needs import Grouped, Stat


@pytest.mark.parametrize("keys", [["word"], ["word", "number"]])
def test_tallies_equal_duckdbs_aggregates(resources, monkeypatch, keys):
    random = np.random.default_rng(0)

    def with_gaps(values):
        return pa.array(values, mask=random.random(len(values)) < 0.3)

    words = with_gaps(random.choice(list("dbca"), 60)).dictionary_encode()
    table = pa.table({"word": words, "number": with_gaps(random.integers(3, 9, 60)), "x": with_gaps(random.random(60))})
    aggregator = Aggregator(table, {"word": "string", "number": "int", "x": "float"})
    measures = [Measure("count"), Measure("count", "x"), Measure("sum", "x"), Measure("mean", "x")]
    monkeypatch.setattr("featurestore.engine.tallies._BATCH_ROWS", 7)
    tallied = aggregator.aggregate(keys, measures, 20, resources)
    monkeypatch.setattr("featurestore.engine.tallies._MOST_CELLS", 0)
    for ours, theirs in zip(tallied, aggregator.aggregate(keys, measures, 20, resources), strict=True):
        assert ours.type == theirs.type and ours.to_pylist() == pytest.approx(theirs.to_pylist())


@pytest.mark.parametrize("most", [None, 2])
def test_totals_over_stretches_equal_those_of_the_whole(resources, monkeypatch, most):
    monkeypatch.setattr("featurestore.engine.frame.PART_ROWS", 2)
    resources.thread_memory = 50
    words, x = ["b", "a", None, "b", "c", "a", "d", "d", "d"], [1.0, None, 4.0, 2.0, None, 8.0, 1e308, 1e308, 1.0]
    rows = Rows(Frame.of_table(pa.table({"word": words, "x": x})), {}, resources)
    stats = {"rows": Stat("count"), **{agg: Stat(agg, column("x", "float")) for agg in ("count", "sum", "mean")}}
    assert len(rows.stretches(2)) == 5
    (found,) = answer([Grouped({"word": column("word", "string")}, stats, most)], rows)
    # The sum of d overflows in one stretch, and must not come out as that of the next.
    groups = [
        ("a", 2, 1, 8, 8),
        ("b", 2, 2, 3, 1.5),
        ("c", 1, 0, None, None),
        ("d", 3, 3, None, None),
        (None, 1, 1, 4, 4),
    ]
    assert [tuple(row.values()) for row in found.to_pylist()] == groups[: most and most + 1]
