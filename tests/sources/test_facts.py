import pyarrow as pa
import pytest

from featurestore.sources.facts import find_facts
from featurestore.sources.values import Rule


@pytest.mark.parametrize("few", [0, 100], ids=["by a pattern", "one by one"])
def test_values_among_text_are_counted_however_they_are_found(few, monkeypatch):
    monkeypatch.setattr("featurestore.sources.facts._FEW_TEXTS", few)
    cells = pa.array(["train"] * 20 + [None, "true", "Oslo", "12", "2024-01-31", "12"])
    facts = find_facts(cells, Rule(), True, str)
    counts = {fact: sighting.times for fact, sighting in facts.items()}
    assert counts == {"string": 21, "bool": 1, "word:true": 1, "int": 2, "date": 1}
