"""Aliases side by side, dead feeds, `override`, and the request log with `skew`."""

import json
import shutil
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore
from featurestore.errors import DataError, NotFoundError, StoreError
from tests.deployment.conftest import NOW, payment, spend

A, AT, HOUR = {"customer": "a", "amount": 1.0}, datetime(2024, 1, 10, tzinfo=UTC), timedelta(hours=1)


def served(online):
    answer = online.get(A, AT)
    return answer.build, answer.features["spend"]


def test_an_alias_is_served_beside_the_live_build_and_followed(shop, each_store):
    week, month, day = shop(), shop(window="30d"), shop(window="1d")
    each_store.promote(month, "prod")
    each_store.publish(week, AT)
    live, prod = each_store.online("t"), each_store.online("t@prod")
    assert (served(live), served(prod)) == ((week, 5.0), (month, 15.0))
    each_store.promote(day, "prod")
    assert (served(live), served(prod)) == ((week, 5.0), (day, 0.0))
    each_store.publish("t", AT)  # which no longer has the history of the build before
    each_store.promote("t@prod", back=True)
    assert (served(live), served(prod)) == ((week, 5.0), (month, 15.0))


def test_a_rollback_to_history_that_is_still_published_needs_no_data(shop, store):
    week, month = shop(), shop(window="30d")
    store.publish(week, AT)
    store.promote(week, "prod")
    store.promote(month, "prod")
    prod = store.online("t@prod")
    Path("payments.parquet").unlink()
    store.promote("t@prod", back=True)
    assert served(prod) == (week, 5.0)


def test_a_promotion_whose_history_cannot_be_published_is_refused(shop, store):
    week, month = shop(), shop(window="30d")
    store.publish(week, AT)
    store.promote(week, "prod")
    Path("payments.parquet").unlink()
    with pytest.raises(DataError, match="payments"):
        store.promote(month, "prod")
    assert served(store.online("t@prod")) == (week, 5.0)


def test_a_publication_that_a_promotion_overtakes_serves_the_promoted_build(shop, store):
    week, month, moved = shop(), shop(window="30d"), []

    def promote_once(doing, *_):
        if doing == "Publishing" and not moved:
            moved.append(store.promote(month, "prod"))

    FeatureStore(store.path, progress=promote_once).publish(week, AT)
    assert served(store.online("t@prod")) == (month, 15.0)


def test_an_alias_that_was_moved_elsewhere_waits_here_for_its_history(shop, store, tmp_path, monkeypatch):
    monkeypatch.setattr("featurestore.deployment.online.reader._RECHECK_SECONDS", 0)
    week, month, registry = shop(), shop(window="30d"), f"sqlite:///{store.path}/registry.db"
    shutil.copytree(store.path, tmp_path / "colleague")
    here, there = (FeatureStore(path, registry=registry) for path in (store.path, tmp_path / "colleague"))
    here.promote(week, "prod")
    here.publish(week, AT)
    there.promote(month, "prod")
    assert served(here.online("t@prod")) == (week, 5.0)
    here.publish("t", AT)
    assert served(here.online("t@prod")) == (month, 15.0)


def test_an_alias_of_a_set_with_no_history_needs_no_publication(store, built):
    first, second = (built({"x": [top]}, {"z": {"transform": "max_abs", "input": "rows.x"}}) for top in (2.0, 4.0))
    store.promote(first, "prod")
    online = store.online("t@prod")
    assert online.get({"x": 1}).features == {"z": 0.5}
    store.promote(second, "prod")
    assert online.get({"x": 1}).features == {"z": 0.25}
    store.promote("t@prod", remove=True)
    time.sleep(0.5)
    for _ in range(2):
        with pytest.raises(NotFoundError, match="prod"):
            online.get({"x": 1})


@pytest.mark.parametrize(
    ("window", "checks", "limit"),
    [("10m", None, 60), ("3h", None, 180), ("3h", {"at": {"fresher_than": "45m"}}, 45)],
    ids=["the longest gap", "the shortest window", "fresher_than"],
)
def test_a_silent_source_is_refused_until_a_row_is_pushed(cards, store, window, checks, limit):
    cards(window, checks=checks)
    store.publish("t", NOW)
    online, last = store.online("t"), NOW + timedelta(minutes=limit - 30)
    spend(online, last)
    with pytest.raises(StoreError, match=r"source 'payments' is silent.*`fresher_than`"):
        spend(online, last + timedelta(seconds=1))
    online.push("payments", payment(3, 1.0, known=NOW))
    spend(online, last + timedelta(seconds=1))


def test_a_dead_feed_stops_a_publication_and_fails_the_health_check(cards, store, client):
    cards(checks={"at": {"fresher_than": "25m"}})
    with pytest.raises(StoreError, match="source 'payments' is silent"):
        store.publish("t")
    store.publish("t", NOW - timedelta(minutes=20))
    api = client(store.online("t"))
    assert (api.get("/health").status_code, api.post("/features", json={"row": {"card": "a"}}).status_code) == (
        503,
        503,
    )
    store.push("payments", payment(3, 1.0, at=datetime.now(UTC)))
    assert api.get("/health").status_code == 200


def test_rows_that_always_come_late_are_not_taken_for_silence(store, define):
    times = [AT + hours * HOUR for hours in range(10)]
    define(
        {"k": ["a"], "at": [AT]},
        {"n": {"transform": "aggregate", "input": "e.k", "agg": "count", "window": "2h"}},
        tables={"e": {"k": ["a"] * 10, "at": times, "known": [time + 5 * HOUR for time in times]}},
        sources={"rows": {"key": "k", "time": "at"}, "e": {"key": "k", "time": "at", "available": "known"}},
    )
    store.build("t")
    store.publish("t", AT + 15 * HOUR)
    with pytest.raises(StoreError, match="its longest gap, 6:00:00"):
        store.publish("t", AT + 16 * HOUR)


def test_history_is_given_only_under_override(shop, store, client):
    shop(twice={"transform": "formula", "expr": "spend * 2"})
    store.publish("t", AT)
    online = store.online("t")
    with pytest.raises(DataError, match=r"field 'Spend' is history.*`override`"):
        online.get(A | {"Spend": 1.0}, AT)
    with pytest.raises(DataError, match=r"'spent', which is not history of this set. Did you mean 'spend'"):
        online.get(A, AT, override={"spent": 1.0})
    with pytest.raises(DataError, match="field 'spend' must be a number"):
        online.get(A, AT, override={"spend": "much"})
    rows = [A, A | {"override": {"spend": 3}}]
    assert [row["twice"] for row in online.get_many(rows, AT).features] == [10.0, 6.0]
    answer = client(online).post("/features", json={"rows": rows, "at": "2024-01-10", "override": {"spend": None}})
    assert [row["twice"] for row in answer.json()["features"]] == [None, 6.0]


def test_the_log_keeps_each_answer_and_is_a_source(cards, store):
    build = cards()
    store.publish("t")
    with store.online("t", log=True) as online:
        online.get({"card": "a"}, NOW).features.clear()
        online.get({"card": "b"}, NOW, override={"spend": 2})
    logged = pq.read_table(store.path / "requests" / "t").drop_columns("served_at").to_pylist()
    assert logged == [
        {"served_by": build, "overridden": given, "feature_spend": v, "history_spend": v, "card": card, "seen": NOW}
        for card, v, given in (("a", 15.0, False), ("b", 2.0, True))
    ]
    source = {"path": str(store.path / "requests" / "t"), "key": "card", "time": "seen"}
    again = {"source": "asked", "features": ["spend"], "split": "none"}
    store.register({"sources": {"asked": source}, "training_sets": {"again": again}})
    assert store.fetch("again").to_arrow()["spend"].to_pylist() == [15.0, 0.0]


def test_skew_counts_the_answers_that_a_build_would_not_give(cards, store, cli):
    cards()
    store.publish("t")
    with pytest.raises(NotFoundError, match="Serve it with --log"):
        store.skew("t")
    online = store.online("t", log=True)
    online.push("payments", payment(3, 1.0))  # which no publication has moved
    online.get_many([{"card": card} for card in "abcd"])
    online.get({"card": "a"}, override={"spend": 99})
    events = len(store.audit())
    assert "Every feature of 4 logged rows equals" in cli("skew", "t").stdout
    online.push("payments", payment(4, 2.0, 5, known=NOW - timedelta(minutes=5)))  # it claims to have been known
    assert "25.00%" in cli("skew", "t", code=1).stdout
    (example,) = json.loads(cli("skew", "t", "--threshold", 0.25, "--json").stdout)["features"]["spend"]["examples"]
    assert (example["row"]["card"], example["online"], example["offline"]) == ("a", 16.0, 18.0)
    since = datetime.now(UTC)
    spend(online)
    assert (store.skew("t", since=since).rows, store.skew("t", since=since).ok, len(store.audit())) == (1, True, events)
