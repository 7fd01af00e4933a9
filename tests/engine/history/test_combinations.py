"""Every setting of history in combination, from definitions to a build, against the row-by-row model."""

from dataclasses import replace
from datetime import timedelta

import pytest

from featurestore.engine.history import events, revisions
from tests.engine.history.model import random_world


def as_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


@pytest.fixture
def build(store, define):
    """Builds some features of a world, and gives the rows by their number in the source."""

    def run(world, names, source="rows", role="features"):
        tables = {name: as_columns(rows) for name, rows in world.tables.items()}
        roles = {"keep": ["n", *names], "features": [f"{source}.k"]} if role == "keep" else {"keep": ["n"], role: names}
        define(tables.pop("rows"), world.features, tables=tables, sources=world.sources, source=source, **roles)
        return {row["n"]: row for row in store.fetch("t").to_arrow().to_pylist()}

    return run


def named(world, prefix):
    return [name for name in world.features if name.startswith(prefix)]


def assert_agrees(world, found, names, source="rows"):
    assert found
    for name in names:
        expected = [world.value(world.features[name], source, world.tables[source][n]) for n in found]
        close = [pytest.approx(each, rel=1e-11, abs=1e-60) if isinstance(each, float) else each for each in expected]
        assert [row[name] for row in found.values()] == close, (world.features[name], world.sources)


@pytest.mark.parametrize("seed", range(8))
def test_features_and_outcomes_agree_with_the_model(build, seed):
    world = random_world(seed)
    found = build(world, features := named(world, "f"))
    assert len(found) == len(world.tables["rows"])
    assert_agrees(world, found, features)
    assert_agrees(world, build(world, outcomes := named(world, "y"), role="keep"), outcomes)


@pytest.mark.parametrize("seed", range(12, 16))
def test_rows_that_are_events_themselves_agree_with_the_model(build, seed):
    world = random_world(seed)
    assert_agrees(world, build(world, features := named(world, "f"), "sales"), features, "sales")
    assert_agrees(world, build(world, outcomes := named(world, "y"), "sales", "keep"), outcomes, "sales")


@pytest.mark.parametrize("seed", range(16, 19))
def test_events_that_come_a_few_at_a_time_give_the_same(build, store, monkeypatch, seed):
    # Pieces of eight events, and buckets of about five states.
    monkeypatch.setattr(events, "_BUCKET_EVENTS", 1)
    monkeypatch.setattr(events, "_ENOUGH_BUCKETS", 1)
    monkeypatch.setattr(revisions, "_BUCKET_STATES", 5)
    world = random_world(seed)
    assert_agrees(world, build(world, features := named(world, "f")), features)


@pytest.mark.parametrize("seed", range(20, 24))
def test_nothing_known_after_a_row_changes_a_bit_of_its_features(build, seed):
    world = random_world(seed)
    cut = sorted(world.instant("rows", row["t"]) for row in world.tables["rows"])[8]

    def rewritten(source):
        """What is known after the cut is lost, and other states of the same events come later still."""
        rows = world.tables[source]
        moved = {"loaded"} if "available" in world.sources[source] else {"t"}
        later = [
            row | {name: row[name] + timedelta(12) for name in moved} | {"v": 77.0, "label": "z", "n": 99}
            for row in rows
        ]
        known = [row for row in rows if world.available(source, row) <= cut]
        return [{name: row[name] for name in rows[0]} for row in later + known]

    other = replace(world, tables=world.tables | {source: rewritten(source) for source in ("sales", "products")})
    before, after = (build(each, named(world, "f")) for each in (world, other))
    early = [row["n"] for row in world.tables["rows"] if world.instant("rows", row["t"]) <= cut]
    assert [repr(after[n]) for n in early] == [repr(before[n]) for n in early]


@pytest.mark.parametrize(("seed", "source"), [(26, "rows"), (27, "rows"), (29, "rows"), (30, "sales")])
def test_explain_finds_the_rows_that_the_model_uses(build, store, seed, source):
    world = random_world(seed)
    names = ["f0", "f1", "f2", "f_look0", "f_look1"]
    found = build(world, names, source)
    for row, n in list(enumerate(found))[:12:4]:
        for name in names:
            explained = store.explain("t", name, row)["steps"][-1]["history"]
            used, _ = world.seen(world.features[name], source, world.tables[source][n])
            assert [each["file_row"] for each in explained["rows"]] == [event["n"] for event in used]
            for hop in (hop for each in explained["rows"] for hop in each.get("hops", ())):
                if hop["history"]["agg"] == "lookup":
                    assert [hop["result"]] == ([each["value"] for each in hop["history"]["rows"]] or [None])
                else:
                    assert hop["result"] in (hop["history"]["row_count"], None)
