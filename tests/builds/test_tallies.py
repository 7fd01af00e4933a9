import numpy as np
import pyarrow as pa
import pytest

from featurestore.engine.aggregates import Aggregator, Measure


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
