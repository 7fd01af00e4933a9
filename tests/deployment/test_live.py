"""Live and periodic sources give online what a build gives, at any time that they accept."""

import math
import random
from datetime import UTC, date, datetime, timedelta
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.deployment.online.publications import damaged_publications
from featurestore.engine.history.exact import digits
from featurestore.errors import DataError, DefinitionError, StoreError, UnsuitableError
from featurestore.transforms.history import Agg

START, HOUR, DAY = datetime(2024, 3, 20, tzinfo=UTC), timedelta(hours=1), timedelta(days=1)
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "key": pa.string(),
        "time": pa.timestamp("us", "UTC"),
        "known": pa.timestamp("us", "UTC"),
        "void": pa.bool_(),
        "ends": pa.timestamp("us", "UTC"),
        "x": pa.float64(),
        "n": pa.int64(),
        "item": pa.string(),
        "day": pa.date32(),
        "tags": pa.list_(pa.string()),
    }
)
EVENTS = {"key": "key", "time": "time", "available": "known", "id": "id", "deleted": "void", "valid_to": "ends"}
PATIENT = {"checks": {"time": {"fresher_than": "100000d"}}}


def aggregate(input, agg, **settings):
    return {"transform": "aggregate", "input": input, "agg": agg, **settings}


def lookup(input, **settings):
    return {"transform": "lookup", "input": input, **settings}


AGGS = [agg for agg in get_args(Agg) if agg != "quantile"]
FEATURES = {
    "of_x": aggregate("events.x", AGGS, window=["1d", "4d"]),
    "of_n": aggregate("events.n", AGGS),
    "of_text": aggregate("events.item", ["min", "max", "mode", "count_distinct", "first"], window="3d"),
    "of_days": aggregate("events.day", ["min", "last"], window="3d"),
    "of_lists": aggregate("events.tags", ["count_distinct", "last"], window="3d"),
    "positive": {"transform": "formula", "expr": "events.x > 0"},
    "of_flags": aggregate("positive", ["any", "sum", "mean", "max"], window="2d"),
    "tail": aggregate("events.x", "quantile", q=0.9, window="5d"),
    "earlier": aggregate("events.x", ["sum", "time_since_last"], window="2d", offset="1d"),
    "fading": aggregate("events.x", ["count", "sum", "mean"], half_life="10h"),
    "third": aggregate("events.n", ["first", "last"], nth=3, window="4d"),
    "each": aggregate("events.x", "sum", per={"item": ["p", "q"]}, where="n > 0", window="3d"),
    "newest": lookup(["events.x", "events.time", "events.tags"], max_age="1d"),
    "then": lookup("events.n", offset="6h", where="x > 0"),
    "kind": lookup("items.kind"),
    "loud": {"transform": "formula", "expr": "upper(kind)"},
    "of_kind": aggregate("events.x", ["count", "sum"], by="kind", window="2d"),
    "of_loud": aggregate("events.n", "max", by=["key", "loud"], where="kind <> 'tool'", window="3d"),
}


def draw_event(draw, hours):
    time = START + HOUR * draw.randrange(hours)
    return {
        "id": draw.randrange(hours),
        "key": draw.choice(["a", "a", "a", "b", None]),
        "time": time,
        "known": time + HOUR * draw.choice([0, 0, 1, 5, 30, -2]),
        "void": draw.random() < 0.1,
        "ends": draw.choice([None, None, time + 3 * HOUR]),
        "x": draw.choice([None, 0.1, -0.0, 1e15, 3e-9, draw.gauss(0, 1e7), draw.random(), draw.random()]),
        "n": draw.choice([None, 0, 1, 7, -3, 2**40]),
        "item": draw.choice(["p", "q", "r", "s", None]),
        "day": draw.choice([None, date(1970, 1, 1), time.date()]),
        "tags": draw.choice([None, [], ["u"], ["u", "v"]]),
    }


def assert_equal(found, expected):
    """To the last bit, but for decay, which takes a power."""
    for row, wanted in zip(found, expected, strict=True):
        for name, value in wanted.items():
            is_near = name.startswith("fading") and value and math.isclose(row[name], value, rel_tol=1e-9)
            assert is_near or (row[name], type(row[name])) == (value, type(value)), name


@pytest.fixture
def events(store, define, tmp_path, monkeypatch):
    """Builds `t` on some events, which are in a folder, with small nodes so that timelines are deep."""
    monkeypatch.setattr("featurestore.deployment.online.timeline._FAN_OUT", 2)

    def build(rows, settings, features=FEATURES, row_time=START, row_settings=None, source="rows"):
        (tmp_path / "events").mkdir()
        pq.write_table(pa.Table.from_pylist(rows, SCHEMA), tmp_path / "events" / "0.parquet")
        store.register({"sources": {"events": {"path": "events", **EVENTS, **PATIENT, **settings}}})
        define(
            {"key": ["a"], "item": ["p"], "time": [row_time]},
            features,
            tables={"items": {"item": ["p", "q", "r"], "kind": ["food", "food", "tool"]}},
            sources={"rows": {"key": "key", "time": "time", **(row_settings or {})}, "items": {"key": "item"}},
            source=source,
            features=[name for name in features if name != "positive"],
        )
        return store.build("t").build

    return build


@pytest.mark.parametrize(
    ("settings", "row_time", "source"),
    [
        ({}, START, "rows"),
        ({"delay": "2h"}, START, "events"),
        ({"timezone": "Europe/Oslo"}, START.date(), "rows"),
    ],
    ids=["plain", "own rows", "daily rows"],
)
def test_pushes_files_and_publications_in_any_order_give_a_builds_values(
    events, each_store, settings, row_time, source
):
    draw, asked, answers = random.Random(source + str(settings)), [], []
    first = [draw_event(draw, 200) for _ in range(400)]
    zone = {"timezone": settings["timezone"]} if "timezone" in settings else {}
    events(first, {"refresh": "live", **settings}, row_time=row_time, row_settings=zone, source=source)
    each_store.publish("t", START + 150 * HOUR)
    online, pushed = each_store.online("t"), []
    for step in range(1, 6):
        hours = 200 + 20 * step
        for _ in range(3):
            batch = [draw_event(draw, hours) for _ in range(6)] + draw.sample(first + pushed, 2)
            each_store.push("events", batch)
            pushed += batch
            asked = [
                draw_event(draw, 300) | {"time": START + HOUR * (hours + draw.randint(-40, 30))} for _ in range(25)
            ]
            asked = [{name: row[name] for name in ("id", "key", "item", "time")} for row in asked]
            asked = [row | {"time": row["time"].date()} for row in asked] if zone else asked
            answers = online.get_many(asked).features
        each_store.publish("t", START + HOUR * (hours - 60))
        expected = each_store.transform("t", pa.Table.from_pylist(asked), independent=True).to_pylist()
        for found in (answers, online.get_many(asked).features, each_store.online("t").get_many(asked).features):
            assert_equal(found, expected)
        if step % 2:  # the files catch up with some of what was pushed, and bring more
            more = draw.sample(pushed, 5) + [draw_event(draw, hours) for _ in range(5)]
            pq.write_table(pa.Table.from_pylist(more, SCHEMA), f"events/{step}.parquet")
            each_store.publish("t", START + HOUR * (hours - 60))
    assert not list(damaged_publications(each_store._backend))


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({"refresh": "1d", "delay": "2h"}, "rows"),
        ({"refresh": "6h", "delay": "13h", "timezone": "Europe/Oslo"}, "rows"),
        ({"refresh": "1d", "delay": "2h"}, "events"),
    ],
)
def test_a_periodic_source_gives_a_builds_values_for_every_moment_that_it_holds(events, store, settings, source):
    draw, at = random.Random(1), datetime(2024, 3, 31, 0, 30, tzinfo=UTC)  # Oslo's clocks are about to change
    events([draw_event(draw, 330) for _ in range(400)], settings, source=source)
    store.publish("t", at)
    online, rows, answers = store.online("t"), [], []
    for minutes in range(-48 * 60, 48 * 60, 30):
        row = {"id": draw.randrange(330), "key": "a", "item": "p", "time": at + timedelta(minutes=minutes)}
        try:
            answers.append(online.get(row).features)
            rows.append(row)
        except StoreError as error:
            assert "stale" in str(error)
    assert_equal(answers, store.transform("t", pa.Table.from_pylist(rows), independent=True).to_pylist())
    # The moments are the last two midnights or, in Oslo, those from noon (which is still in use) to midnight.
    first, last = (-22.5, 25) if settings["delay"] == "2h" else (-0.5, 16)
    assert (rows[0]["time"], rows[-1]["time"]) == (at + first * HOUR, at + last * HOUR)


def test_days_that_are_known_at_their_end_slide_by_the_calendar(store, define):
    source = {"key": "k", "time": "day", "timezone": "America/New_York"}
    define(
        "k,day\na,2024-03-09\n",
        {"total": aggregate("totals.v", "sum", window="2d"), "last": lookup("totals.v", max_age="1d")},
        tables={"totals": "id,k,day,v\n1,a,2024-03-08,1\n"},
        sources={"rows": source, "totals": source | {"id": "id", "refresh": "live", "known": "end"}},
    )
    store.build("t")
    store.publish("t", "2024-03-09T12:00")
    store.push("totals", [{"id": n, "k": "a", "day": f"2024-03-{7 + n:02}", "v": 10 ** (n - 1)} for n in (2, 3)])
    answer = store.online("t").get_many([{"k": "a", "day": f"2024-03-{day:02}"} for day in (9, 10, 11, 12)])
    assert [tuple(row.values()) for row in answer.features] == [(1, 1), (11, 10), (110, 100), (100, None)]
    with pytest.raises(DataError, match="row 0: field 'day' has a time of day"):
        store.push("totals", {"id": 9, "k": "a", "day": "2024-03-11 10:00", "v": 1})


def test_a_publication_after_an_append_writes_only_the_new_events(events, store):
    draw = random.Random(2)
    rows = [draw_event(draw, 200) | {"id": id, "key": f"k{id}", "void": False} for id in range(300)]
    rows = [row | {"known": row["time"]} for row in [rows[0] | {"key": "a"}, *rows[1:]]]
    events(rows, {"refresh": "live"}, {"total": aggregate("events.n", "count")})
    sorted_copies = set(store.path.glob("cache/sorted/**/*"))
    assert store.publish("t", START + 9 * DAY).keys == 300
    (first,) = (path for path in store.path.glob("online/t/*.sqlite") if len(path.stem) == 10)
    store.push("events", rows[1] | {"id": 1000})
    pq.write_table(pa.Table.from_pylist([rows[2] | {"id": 1001}], SCHEMA), "events/1.parquet")
    done = store.publish("t", START + 9 * DAY)
    assert (done.keys, done.pushed, first.exists()) == (2, 1, True)
    assert store.publish("t", START + 9 * DAY).keys == 0
    assert set(store.path.glob("cache/sorted/**/*")) == sorted_copies
    pq.write_table(pa.Table.from_pylist(rows[:100], SCHEMA), "events/0.parquet")
    assert (store.publish("t", START + 9 * DAY).keys, first.exists()) == (100, False)
    assert store.online("t").get({"key": "k200"}, START + 9 * DAY).features == {"total": 0}


def test_a_request_touches_few_of_a_busy_keys_events(store, define, monkeypatch):
    count, end = 50_000, START + timedelta(seconds=50_000)
    table = {"id": range(count), "k": ["a"] * count, "v": [float(n) for n in range(count)]}
    table["time"] = table["known"] = [START + timedelta(seconds=n) for n in range(count)]
    define(
        {"k": ["a"], "time": [end]},
        {"v": aggregate("e.v", ["count", "sum", "var", "min"], window="10h")},
        tables={"e": table},
        sources={
            "rows": {"key": "k", "time": "time"},
            "e": {"key": "k", "time": "time", "available": "known", "id": "id", "refresh": "live"},
        },
    )
    store.build("t")
    store.publish("t", end)
    online, touched = store.online("t"), []
    online.get({"k": "a"}, end)
    monkeypatch.setattr(
        "featurestore.deployment.online.windows.digits", lambda values: touched.extend(values) or digits(values)
    )
    online.push("e", {"id": 30_000, "k": "a", "v": -1.0, "time": START + timedelta(seconds=30_000), "known": end})
    store.publish("t", end)
    found = online.get({"k": "a"}, end).features
    assert (found["v_count_10h"], found["v_min_10h"], found["v_sum_10h"]) == (
        36_000,
        -1,
        sum(range(14_000, count)) - 30_001,
    )
    assert 0 < len(touched) < 1_000


def test_damage_to_events_is_refused_and_a_forced_publication_repairs_it(events, store):
    row = draw_event(random.Random(3), 9) | {"key": "a", "x": 12.5, "void": False}
    events([row], {"refresh": "live"}, {"total": aggregate("events.x", "sum")})
    store.publish("t", START + 3 * DAY)
    (segment,) = (path for path in store.path.glob("online/t/*.sqlite") if len(path.stem) == 10)
    segment.write_bytes(segment.read_bytes().replace(b"12.5", b"13.5"))
    with pytest.raises(StoreError, match=r"damaged.*--force"):
        store.online("t").get({"key": "a"})
    assert [name for name, _ in damaged_publications(store._backend)] == ["t"]
    store.publish("t", START + 3 * DAY, force=True)
    assert store.online("t").get({"key": "a"}, START + 3 * DAY).features == {"total": 12.5}


@pytest.mark.parametrize(
    ("settings", "features", "reason"),
    [
        ({"refresh": "1d"}, {"total": aggregate("events.x", "sum")}, "no `delay`"),
        (
            {"refresh": "live"},
            {"recent": aggregate("events.x", "count"), "usual": aggregate("recent", "mean", over="events")},
            "would need history of 'events' at its own time",
        ),
    ],
)
def test_history_that_could_not_be_exact_is_not_published(events, store, settings, features, reason):
    events([draw_event(random.Random(seed), 9) for seed in range(9)], settings, features)
    with pytest.raises(UnsuitableError, match=reason):
        store.publish("t", START)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"refresh": "live"}, "needs an `id`"), ({"checks": {"k": {"fresher_than": "1h"}}}, "'k' is not")],
)
def test_settings_of_live_sources_must_fit_together(define, settings, reason):
    with pytest.raises(DefinitionError, match=reason):
        define("k,time\na,2024-01-01\n", features=["rows.k"], sources={"rows": {"time": "time", **settings}})


def test_an_id_may_be_the_key_and_the_time(store, define):
    source = {"key": "k", "time": "at", "id": ["k", "at"], "refresh": "live"}
    define("k,at,v\na,2024-01-01 10:00,1\n", {"total": aggregate("rows.v", "sum")}, sources={"rows": source})
    store.build("t")
    store.publish("t")
    assert store.push("rows", [{"k": "a", "at": f"2024-01-01 {hour}:00", "v": 1} for hour in (10, 11)]).new == 1
    assert store.online("t").get({"k": "a"}).features == {"total": 2}
