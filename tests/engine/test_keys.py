"""Equal keys meet and distinct keys stay distinct, on every path. Python's `==` is the reference."""

from collections import Counter
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore import Feature, Source, TrainingSet
from featurestore.build.ranking.columns import codes
from featurestore.engine.keys import SortedCodes, group_numbers, ordinals
from featurestore.errors import FeatureStoreError
from featurestore.expr.keys import as_text

LISTS = [[], [""], ["", ""], [None], [None, None], ["a"], ["a", None], [None, "a"], ["b", None], ["a", "b"], ["b", "a"]]
AWKWARD = {
    "list": [*LISTS, *([text] for text in ["a\0b", "a,b", "a, b", "\0\2", "\0", "None", "null", 'a", "b'])],
    "float": [0.0, -0.0, 5e-324, 0.3, 0.1 + 0.2, 1e15, 1e15 + 0.125, -1.5],
    "int": [0, -1, 2**53, 2**53 + 1, 2**63 - 1, 2**63 - 2, -(2**63)],
    "string": ["a", "A", "a\0", "a b", "\u00e9", "e\u0301", "0", "-0"],
    "date": [date(1, 1, 1), date(1970, 1, 1), date(9999, 12, 31)],
}


@pytest.fixture(params=AWKWARD)
def keys(request):
    values = [*AWKWARD[request.param], None]
    return [*values, *(values[at] for at in np.random.default_rng(0).integers(len(values), size=40))]


def firsts(values):
    """For each value, the position of the first that equals it."""
    return [values.index(value) for value in values]


def test_every_numbering_of_keys_agrees_with_python(keys, resources, monkeypatch):
    monkeypatch.setattr("featurestore.engine.keys._ROWS_WORTH_RANGES", 0)
    monkeypatch.setattr("featurestore.engine.keys._SAMPLE_STEP", 15)
    whole = pa.array(keys)
    forms = [pa.chunked_array([whole[:7], whole[7:7], whole[7:]])]
    if whole.type == pa.string():
        forms.append(pa.chunked_array([whole[:3].dictionary_encode(), whole[3:].dictionary_encode()]))
    for column in forms:
        for numbers in (group_numbers([column]), codes(column), SortedCodes.of(column, resources.budget).codes):
            assert firsts(numbers.tolist()) == firsts(keys)
        assert firsts(as_text(column).to_pylist()) == firsts(keys)


@pytest.mark.parametrize(
    "form", [str, "user-{:07}".format, lambda n: f"{'é' * (n % 7)}{n}", lambda n: n * 10**12 - 7, lambda n: -n / 3]
)
def test_many_keys_get_their_sorted_places_range_by_range(form, resources, monkeypatch):
    monkeypatch.setattr("featurestore.engine.keys._ROWS_WORTH_RANGES", 0)
    words = [None if n % 9 == 0 else form(n) for n in np.random.default_rng(0).integers(5000, size=9000).tolist()]
    places, values = SortedCodes.of(pa.chunked_array([words[:100], [], words[100:]]), resources.budget)
    assert values.to_pylist() == [*sorted(set(words) - {None}), None]
    assert values.take(places).to_pylist() == words


def test_the_way_back_from_ordinals_does_not_depend_on_the_values_that_gave_it():
    numbers, _ = ordinals(pa.array([-2.5, 0.0, 7.0]))
    assert numbers.tolist() == sorted(numbers)
    assert ordinals(pa.array([], pa.float64()))[1](numbers).to_pylist() == [-2.5, 0.0, 7.0]


@pytest.mark.parametrize("kept_from", [0, 10**9], ids=["kept as codes", "read again"])
def test_every_verb_agrees_with_python(keys, kept_from, store, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.engine.local._ROWS_WORTH_KEEPING", kept_from)
    first, is_list = firsts(keys), isinstance(keys[0], list)
    distinct = sorted(set(first))
    pq.write_table(pa.table({"k": keys, "n": range(len(keys))}), rows := tmp_path / "rows.parquet")
    known = [at for at in distinct if keys[at] is not None]
    pq.write_table(pa.table({"k": [keys[at] for at in known], "first": known}), others := tmp_path / "others.parquet")
    store.register(Source("rows", path=rows))
    if not is_list:  # joins and fitted tables refuse a list as a key
        joined = Feature("joined", transform="lookup", input="others.first")
        size = Feature("size", transform="group", input="rows.n", by="rows.k", agg="count")
        both = TrainingSet("both", source="rows", features=["joined", "size"], split="none")
        store.register(Source("others", path=others, key="k"), joined, size, both)
        built = store.fetch("both").to_arrow()
        assert built["joined"].to_pylist() == [None if keys[at] is None else at for at in first]
        assert built["size"].to_pylist() == [Counter(first)[at] for at in first]
    store.register(TrainingSet("unique", source="rows", features=["rows.k"], split="none", drop={"duplicates": ["k"]}))
    assert store.fetch("unique").to_arrow(columns=["_row"])["_row"].to_pylist() == distinct
    profile = store.profile("rows", columns=["k"])
    assert profile.table["distinct"][0] == len(known) and profile.summary["duplicates"] == len(keys) - len(distinct)

    pq.write_table(pa.table({"k": [keys[at] for at in known]}), others)
    store.register(Source("once", path=others, checks={"k": {"unique": True}}))
    store.register(TrainingSet("once_each", source="once", features=["once.k"], split="none"))
    assert store.fetch("once_each").rows == {"train": len(known)}
    pq.write_table(pa.table({"k": keys}), others)
    with pytest.raises(FeatureStoreError, match="not unique"):
        store.build("once_each")


@pytest.mark.parametrize("form", ["customer-{}".format, lambda number: number * 10**9, lambda number: number % 128])
def test_a_long_column_of_keys_is_fitted_and_applied_through_its_codes(form, store, tmp_path):
    random = np.random.default_rng(0)
    words = [None if number < 50 else form(number) for number in random.integers(200_000, size=270_000).tolist()]
    rows = pa.table({"word": words, "part": random.choice(["train", "test"], len(words))})
    pq.write_table(rows, tmp_path / "rows.parquet", use_dictionary=False)
    table = {"source": "rows", "features": ["seen"], "keep": ["word"], "split": {"column": "part"}}
    store.register(
        {
            "sources": {"rows": {"path": str(tmp_path / "rows.parquet")}},
            "features": {"seen": {"transform": "count_encode", "input": "rows.word"}},
            "training_sets": {"t": table},
        }
    )
    seen = Counter(word for word, part in zip(words, rows["part"].to_pylist(), strict=True) if part == "train")
    built = store.fetch("t").to_arrow()
    assert built["word"].to_pylist() == words
    assert built["seen"].to_pylist() == [seen[word] for word in words]
