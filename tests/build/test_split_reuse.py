"""What a rebuild can take from the split of an earlier build."""

import pytest

from featurestore.build.splits import Splitter

ROWS = {"x": [1.0, 2.0, 3.0, 10.0], "y": [0, 1, 2, 1], "part": ["train", "train", "train", "test"]}
SET = {"label": "y", "split": {"column": "part"}}
SCALED = {"scaled": {"transform": "min_max", "input": "rows.x"}}


@pytest.fixture
def splittings(monkeypatch):
    runs, run = [], Splitter.run
    monkeypatch.setattr(Splitter, "run", lambda *args: runs.append(1) or run(*args))
    return runs


def test_rows_are_split_again_only_for_a_new_fit(fetch, store, splittings):
    fetch(ROWS, SCALED, **SET)
    table = fetch(ROWS, SCALED | {"twice": {"transform": "formula", "expr": "scaled * 2"}}, **SET)
    assert (table["twice"], table["_split"], len(splittings)) == ([0, 1, 2, 9], ROWS["part"], 1)
    assert store.fetch("t").rows == {"train": 3, "test": 1}
    table = fetch(ROWS, {"small": {"transform": "max_abs", "input": "rows.x"}}, **SET)
    assert (table["small"], len(splittings)) == (pytest.approx([1 / 3, 2 / 3, 1, 10 / 3]), 2)


def test_a_fill_added_later_still_stops_at_the_split(fetch):
    rows = ROWS | {"gaps": [5, None, 7, None]}
    fetch(rows, SCALED, **SET)
    table = fetch(rows, {"filled": {"transform": "fill", "input": "rows.gaps", "method": "forward"}}, **SET)
    assert table["filled"] == [5, 5, 7, None]


def test_another_where_takes_nothing_from_a_build_of_as_many_rows(fetch):
    assert fetch(ROWS, SCALED, where="x != 1", **SET)["scaled"] == [0, 1, 8]
    assert fetch(ROWS, SCALED, where="x != 2", **SET)["scaled"] == [0, 1, 4.5]
