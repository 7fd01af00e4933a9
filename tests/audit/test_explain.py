import json
import random
from datetime import date, timedelta

import pytest

from featurestore.errors import NotFoundError

SCALED = {
    "filled": {"transform": "impute", "input": "rows.x", "strategy": "mean"},
    "z": {"transform": "standardize", "input": "filled"},
}


def test_a_value_is_traced_to_its_cell_even_after_the_file_is_gone(store, built, cli, tmp_path):
    build = built("id,x\n1,100\n2,1\n3,5\n", SCALED, features=["z"], keep=["id"], where="id > 1")
    (tmp_path / "rows.csv").unlink()
    found = json.loads(cli("explain", build, "z", "--row", 1, "--json").stdout)
    assert (found["values"], found["keep"], found["reproduced"]) == ({"z": 1}, {"id": 3}, True)
    assert [(c["column"], c["value"], c["file"], c["file_row"]) for c in found["cells"]] == [("x", 5, "rows.csv", 2)]
    assert [(step["name"], step["version"], step["result"]) for step in found["steps"]] == [
        ("filled", 1, 5),
        ("z", 1, 1),
    ]
    assert found["steps"][1]["parameters"] == {"mean": 3, "scale": 2}
    assert "(filled - 3) / 2" in cli("explain", "t", "z", "--row", 1).stdout
    assert store.explain(build, "filled", 0)["values"] == {"filled": 1}


def test_a_cell_names_its_own_file_among_several(store, built, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/a.csv").write_text("x\n1\n2\n")
    (tmp_path / "parts/b.csv").write_text("x\n3\n4\n")
    build = built("x\n0\n", SCALED, sources={"rows": {"path": str(tmp_path / "parts")}})
    (cell,) = store.explain(build, "z", 3)["cells"]
    assert (cell["value"], cell["file"], cell["file_row"]) == (4, "b.csv", 1)


def test_a_cross_fitted_value_is_the_mean_label_of_the_other_folds(store, built, cli):
    labels = [float(n * n) for n in range(10)]
    rows = {"c": ["a"] * 10, "y": labels, "g": [n // 2 for n in range(10)]}
    risk = {"risk": {"transform": "target_encode", "input": "rows.c", "smoothing": 0, "folds": 3}}
    build = built(rows, risk, label="y", split={"method": "random", "test": 0, "by": "g"})
    steps = [store.explain(build, "risk", row)["steps"][0] for row in range(10)]
    for step in steps:
        others = [label for label, other in zip(labels, steps, strict=True) if other["fold"] != step["fold"]]
        assert step["result"] == pytest.approx(sum(others) / len(others))
        assert step["fitted_rows"][0]["column"] == f"without_fold_{step['fold']}"
    assert "learned from the other folds" in cli("explain", build, "risk", "--row", 0).stdout


def test_a_category_that_train_lacks_is_said_to_be_unseen(store, built):
    rows = {"c": ["a", "new"], "part": ["train", "test"]}
    build = built(rows, {"n": {"transform": "count_encode", "input": "rows.c"}}, split={"column": "part"})
    assert [store.explain(build, "n", row)["steps"][0]["fitted_rows"][0]["seen"] for row in (0, 1)] == [True, False]


def test_history_lists_exactly_the_rows_that_give_its_value(store, built, cli):
    chance, day = random.Random(1), lambda n: date(2026, 1, 1) + timedelta(n)
    times = [chance.randrange(8) for _ in range(60)]
    events = {
        "k": [chance.choice([1, 2, None]) for _ in times],
        "at": list(map(day, times)),
        "known": [day(time + chance.randrange(3)) for time in times],
        "v": [chance.choice([None, *range(1, 9)]) for _ in times],
    }
    features = {
        "total": {"transform": "aggregate", "input": "events.v", "agg": "sum", "window": "3d", "where": "v <> 4"},
        "latest": {"transform": "lookup", "input": "events.v", "max_age": "1d"},
    }
    sources = {"rows": {"key": "k", "time": "at"}, "events": {"key": "k", "time": "at", "available": "known"}}
    rows = {"k": [1, 2, 1, 2, None, 1], "at": list(map(day, [0, 3, 5, 7, 5, 30]))}
    build = built(rows, features, tables={"events": events}, sources=sources)
    table = store.fetch(build).to_arrow().to_pydict()
    for row in range(6):
        total, latest = (store.explain(build, name, row)["steps"][0]["history"]["rows"] for name in features)
        assert sum(events["v"][each["file_row"]] for each in total) == table["total"][row]
        assert (latest[0]["value"] if latest else None) == table["latest"][row]
    assert "from 2026-01-03T00:00:00+00:00, before 2026-01-06" in cli("explain", build, "total", "--row", 2).stdout


def test_a_column_of_another_source_names_the_row_that_was_joined(store, built):
    tables, sources = {"people": {"k": [7, 8], "age": [30, 40]}}, {"people": {"key": "k"}}
    build = built({"k": [8]}, features=["people.age"], tables=tables, sources=sources)
    (used,) = store.explain(build, "people.age", 0)["steps"][0]["history"]["rows"]
    assert (used["file"], used["file_row"], used["value"]) == ("people.parquet", 1, 40)


def test_a_filled_gap_names_its_neighbours(store, built, cli):
    build = built(
        {"x": [2.0, None, None, 8.0]},
        {"f": {"transform": "fill", "input": "rows.x", "method": "interpolate", "allow_leak": True}},
    )
    assert store.explain(build, "f", 1)["values"] == {"f": 4}
    assert "2 in row 0 of rows.parquet and 8 in row 3" in cli("explain", build, "f", "--row", 1).stdout


def test_a_changed_function_leaves_the_stored_value_and_its_cells(store, built, doubling, cli):
    feature, module = doubling
    build = built({"x": [3.0]}, {"d": feature})
    module.write_text("def double(x):\n    return x\n")
    found = store.explain(build, "d", 0)
    assert (found["values"], found["reproduced"], found["cells"][0]["value"]) == ({"d": 6}, None, 3)
    assert "function has changed" in cli("explain", build, "d", "--row", 0).stdout


@pytest.mark.parametrize(
    ("name", "row", "message"), [("z", 2, "no row 2"), ("z", -1, "no row -1"), ("filed", 0, "mean 'filled'")]
)
def test_a_wrong_row_or_name_is_refused(store, built, name, row, message):
    with pytest.raises(NotFoundError, match=message):
        store.explain(built({"x": [1.0, 2.0]}, SCALED), name, row)
