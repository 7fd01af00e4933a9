"""Which build a set's name stands for."""

import shutil

import pandas as pd
import pytest

from featurestore.errors import DataError, NotFoundError

UNIT = {"unit": {"transform": "max_abs", "input": "rows.x"}}
THREE = pd.DataFrame({"x": [3]})


@pytest.fixture
def two_builds(built):
    """The first scales by 6, and the second by 12."""
    return [built(f"x\n1\n{largest}\n", UNIT) for largest in (6, 12)]


def unit_of_three(store, reference="t"):
    return store.transform(reference, THREE)["unit"][0]


def test_a_name_means_the_build_that_it_last_gave(store, built, two_builds):
    assert unit_of_three(store) == 0.25
    assert built("x\n1\n6\n", UNIT) == two_builds[0]
    assert unit_of_three(store) == 0.5


def test_reading_an_old_build_moves_nothing(store, two_builds):
    old = two_builds[0]
    store.fetch(old), store.show(old), store.explain(old, "unit", 0), store.pipeline(old), store.verify(old)
    assert unit_of_three(store, old) == 0.5
    assert unit_of_three(store) == 0.25


def test_a_folder_that_never_built_it_takes_the_only_build_and_refuses_to_choose(store, two_builds):
    shutil.rmtree(store.path / "checkouts")
    with pytest.raises(NotFoundError, match=f"2 builds.*{two_builds[1]}, {two_builds[0]}"):
        unit_of_three(store)
    store.gc(delete=two_builds[1])
    assert unit_of_three(store) == 0.5


def test_the_command_says_which_build_it_used(cli, two_builds, tmp_path):
    THREE.to_csv(tmp_path / "new.csv", index=False)
    assert two_builds[1] in cli("transform", "t", "new.csv", "-o", "out.csv").stderr


@pytest.mark.parametrize("verb", ["build", "transform", "publish", "drift", "transformer"])
def test_every_reader_of_a_source_runs_its_checks(store, built, tmp_path, verb):
    paid = "id,k,t,v\n1,a,2026-01-01,10\n"
    build = built(
        "k,t\na,2026-01-03\n",
        {"spend": {"transform": "aggregate", "input": "paid.v", "agg": "sum"}},
        tables={"paid": paid},
        sources={"rows": {"time": "t"}, "paid": {"key": "k", "time": "t", "checks": {"id": {"unique": True}}}},
    )
    (tmp_path / "paid.csv").write_text(paid + "1,a,2026-01-01,10\n")
    rows = pd.DataFrame({"k": ["a"], "t": ["2026-01-03"]})
    calls = {
        "build": lambda: store.build("t"),
        "transform": lambda: store.transform(build, rows),
        "publish": lambda: store.publish(build),
        "drift": lambda: store.drift(build, rows),
        "transformer": lambda: store.transformer("t").fit_transform(rows),
    }
    with pytest.raises(DataError, match=r"paid\.id is not unique in 2 rows"):
        calls[verb]()
    assert store.verify(build)["ok"]
