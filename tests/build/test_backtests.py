"""Grids, builds as of an earlier time, and folds, against a reference that goes row by row."""

from datetime import date, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from featurestore import FeatureStore
from featurestore.errors import DataError, DefinitionError, NotFoundError

START = date(2024, 1, 1)
SALES = """k,t,loaded,v
b,2024-01-03,2024-01-03,1
a,2024-01-05,2024-01-09,2
a,2024-01-16,2024-01-16,4
b,2024-01-29,2024-01-29,8
"""


def day(number):
    return START + timedelta(days=number)


def project(path, grid, source=None, **training_set):
    return {
        "sources": {
            "sales": {"path": str(path), "key": "k", "time": "t", "available": "loaded", **(source or {})},
            "steps": {"keys_of": "sales", "every": "7d", "start": "2024-01-01", **grid},
        },
        "features": {
            "spend": {"transform": "aggregate", "input": "sales.v", "agg": "sum"},
            "z": {"transform": "max_abs", "input": "spend"},
            "y": {"transform": "outcome", "input": "sales.v", "agg": "sum", "within": "7d", "settle": "2d"},
        },
        "training_sets": {"t": {"source": "steps", "keep": ["k", "at"], "features": ["spend"], **training_set}},
    }


@pytest.fixture
def sales(tmp_path):
    (path := tmp_path / "sales.csv").write_text(SALES)
    return path


def rows_of(data, *columns):
    return list(zip(*data.to_arrow().select(columns).to_pydict().values(), strict=True))


def test_a_key_has_rows_once_it_is_known_and_while_it_is_active(store, sales):
    store.register(project(sales, {"active": "14d"}))
    expected = [(day(7), "b"), (day(14), "a"), (day(14), "b"), (day(21), "a"), (day(28), "a")]
    assert rows_of(store.fetch("t"), "at", "k") == expected
    assert store.verify()["ok"]


def test_a_grid_follows_its_sources_data_and_settings(store, sales):
    store.register(project(sales, {"end": "2024-01-10"}))
    assert rows_of(store.fetch("t"), "k") == [("b",)]
    sales.write_text(SALES + "c,2024-01-01,2024-01-01,1\n")
    assert rows_of(store.fetch("t"), "k") == [("b",), ("c",)]
    store.register({"sources": {"sales": {"path": str(sales), "key": "k", "time": "t"}}})
    assert rows_of(store.fetch("t"), "k") == [("a",), ("b",), ("c",)]


def test_a_grid_of_dates_keeps_to_midnight_when_the_clocks_change(store, tmp_path):
    (path := tmp_path / "s.csv").write_text("k,t,loaded,v\na,2024-03-29,2024-03-29,1\na,2024-04-01,2024-04-01,2\n")
    store.register(project(path, {"every": "1d", "start": "2024-03-30"}, {"timezone": "Europe/Oslo"}))
    assert [f"{at:%d %H}" for (at,) in rows_of(store.fetch("t"), "at")] == ["29 23", "30 23", "31 22"]


@pytest.mark.parametrize(
    ("grid", "source", "error", "words"),
    [
        ({"path": "x.csv"}, {}, DefinitionError, "Remove `path`"),
        ({}, {"time": None, "available": None}, DefinitionError, "needs a source with a `key` and a `time`"),
        ({"every": "1s", "start": "1900-01-01"}, {}, DataError, "past the limit"),
    ],
)
def test_a_grid_that_cannot_be_made_is_refused(store, sales, grid, source, error, words):
    with pytest.raises(error, match=words):
        store.register(project(sales, grid, source))


def test_a_backtest_is_another_build_and_never_what_the_name_means(store, sales):
    store.register(project(sales, {}))
    then = store.build("t", as_of="2024-01-20")
    with pytest.raises(NotFoundError, match="has not been built"):
        store.pipeline("t")
    today = store.build("t")
    assert store.fetch("t", as_of="2024-01-20").build == then.build != today.build == store.pipeline("t").build
    assert store.verify()["ok"]


def test_a_backtest_names_the_sources_that_it_cannot_cut(store, define):
    features = {"size": {"transform": "lookup", "input": "shops.size"}}
    sources = {"rows": {"time": "t"}, "shops": {"key": "k"}}
    define("k,t\na,2024-01-01\na,2024-02-01\n", features, tables={"shops": "k,size\na,3\n"}, sources=sources)
    result = store.build("t", as_of="2024-01-15")
    assert (result.rows, result.untimed_sources) == ({"train": 1}, ["shops"])


states = st.lists(
    st.tuples(
        st.integers(0, 9),
        st.sampled_from("abc"),
        st.integers(0, 50),
        st.integers(0, 9),
        st.integers(1, 99),
        st.booleans(),
    ),
    min_size=8,
    max_size=30,
)


@settings(max_examples=20)
@given(states, st.sampled_from([None, 10]), st.sampled_from([None, 40]), st.sampled_from([None, 45]))
def test_a_whole_problem_agrees_with_a_reference(tmp_path_factory, drawn, active, as_of, complete):
    """A grid on revised events, with an outcome, a split by time, and perhaps a backtest."""
    folder = tmp_path_factory.mktemp("problem")
    every = [(id, k, t, t + late, v, gone and late > 6) for id, k, t, late, v, gone in drawn]
    every += [(98, "a", 0, 0, 1, False), (99, "b", 39, 39, 1, False)]
    lines = [f"{id},{k},{day(t)},{day(loaded)},{v},{gone}" for id, k, t, loaded, v, gone in every]
    (folder / "sales.csv").write_text("\n".join(["id,k,t,loaded,v,gone", *lines]))
    source = {"id": "id", "deleted": "gone", "complete_until": complete and str(day(complete))}
    split = {"method": "time", "test": str(day(21))}
    store = FeatureStore(folder / "store")
    store.register(project(folder / "sales.csv", {"active": active and f"{active}d"}, source, label="y", split=split))

    known = [each for each in every if as_of is None or each[3] <= as_of]

    def events(key, moment, start, end):
        latest = {each[0]: each for each in sorted(known, key=lambda each: each[3]) if each[3] <= moment}
        return [each for each in latest.values() if each[1] == key and start <= each[2] < end and not each[5]]

    newest = max(each[2] for each in known)
    until = min(complete, as_of or complete) if complete else newest
    expected = [
        (day(at), key, "test" if at >= 21 else "train", *(sum(e[4] for e in found) for found in (past, future)))
        for at in range(0, newest + 1, 7)
        for key in "abc"
        for past, future in [(events(key, at, 0, at), events(key, at + 9, at, at + 7))]
        if any(each[1] == key and each[3] < at for each in known) and events(key, at, at - active if active else 0, at)
        if at + 9 <= until and not at < 21 < at + 9
    ]
    if not any(row[2] == "train" for row in expected):
        with pytest.raises(DataError, match=r"train split is empty|no rows"):
            store.build("t", as_of=as_of and str(day(as_of)))
        return
    data = store.fetch("t", as_of=as_of and str(day(as_of)))
    assert rows_of(data, "at", "k", "_split", "spend", "y") == expected


def test_folds_walk_forward_and_are_purged_and_fitted_on_their_own(store, tmp_path):
    lines = [f"a,{day(week * 7 - 1)},{day(week * 7 - 1)},1" for week in range(12)]
    (path := tmp_path / "s.csv").write_text("\n".join(["k,t,loaded,v", *lines]))
    store.register(project(path, {}, label="y", features=["z"], split="none"))
    store.build("t")
    before = store.audit(), store.list("builds")
    first, second = store.folds("t", n=2)
    store.gc()
    # Ten rows, with a spend of 1 to 10. A label takes nine days, so the last row before each fold is purged.
    assert (first.xy("train")[0].z.tolist(), first.xy("test")[0].z.tolist()) == ([0.5, 1], [2, 2.5, 3])
    assert second.rows == {"train": 5, "test": 4}
    assert second.xy("test")[0].z.tolist() == pytest.approx([1.4, 1.6, 1.8, 2])
    assert (store.audit(), store.list("builds")) == before


def test_folds_of_an_untimed_set_score_each_train_row_once_as_compare_does(store, define, signal):
    from sklearn.linear_model import LinearRegression

    define(
        signal,
        {"risk": {"transform": "target_encode", "input": "rows.count"}},
        label="amount",
        split={"method": "random"},
    )
    folds, train = store.folds("t", n=3), store.fetch("t").to_arrow("train", ["_row"])[0].to_pylist()
    assert sorted(row for fold in folds for row in fold.to_arrow("test", ["_row"])[0].to_pylist()) == train
    scores = [LinearRegression().fit(*fold.xy("train")).score(*fold.xy("test")) for fold in folds]
    assert store.compare("t", model=LinearRegression(), folds=3).arrow["folds"][0].as_py() == pytest.approx(scores)


@pytest.mark.parametrize(
    ("events", "source", "days"),
    [
        pytest.param("1,a,2023-12-20,2023-12-20,9\n1,a,2023-12-20,2024-01-08,5", {"id": "id"}, [0, 7], id="revised"),
        pytest.param("1,a,2024-02-01,2024-01-03,9", {}, [7], id="known before it happens"),
        pytest.param("1,a,2023-12-31,2023-12-31,9", {"known": "end"}, [7], id="known as the step begins"),
    ],
)
def test_a_key_enters_a_grid_after_it_is_first_known(store, sales, events, source, days):
    sales.write_text(f"id,k,t,loaded,v\n{events}\n")
    store.register(project(sales, {"end": "2024-01-08"}, source, split="none"))
    assert rows_of(store.fetch("t"), "at") == [(day(number),) for number in days]


@pytest.mark.parametrize("grid", [{}, {"active": "7d"}])
def test_a_backtest_from_before_the_grid_has_rows_says_so(store, sales, grid):
    store.register(project(sales, grid))
    for moment in ("2023-01-01", "2024-01-04"):
        with pytest.raises(DataError, match="'steps' has no rows"):
            store.build("t", as_of=moment)
