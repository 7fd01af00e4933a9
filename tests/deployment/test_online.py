import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pytest

from featurestore import FeatureStore
from featurestore.deployment.online.publications import open_store
from featurestore.errors import DataError, NotFoundError, StoreError
from featurestore.settings import Settings

A, B = {"customer": "a", "amount": 1.0}, {"customer": "b", "amount": 1.0}
AT = datetime(2024, 1, 10, tzinfo=UTC)


def test_an_answer_has_the_published_history_and_says_where_it_is_from(shop, each_store):
    build = shop()
    assert each_store.publish("t", "2024-01-10").keys == 3
    online = each_store.online("t")
    assert online.inputs == {"customer": "string", "amount": "float"}
    assert online.get(A, at=AT) == ({"spend": 5.0, "idle": 2 * 86_400.0, "tier": "gold", "size": 0.25}, build, AT)
    nothing = {"spend": 0.0, "idle": None, "tier": None, "size": 0.25}
    assert online.get_many([A | {"customer": "z"}, A | {"customer": None}], at=AT).features == [nothing, nothing]


def test_a_models_inputs_are_the_raw_fields_and_the_history(shop, store):
    shop()
    store.publish("t", AT)
    inputs = store.online("t").model_inputs(A, at=AT)
    assert inputs == {"amount": 1.0, "spend": 5.0, "idle": 2 * 86_400.0, "tier": "gold"}
    assert store.pipeline("t").transform_row(inputs)["size"] == 0.25


def test_max_age_and_time_since_last_follow_the_requests_time(shop, each_store):
    shop()
    each_store.publish("t", AT)
    online = each_store.online("t", "7d")
    on_the_limit = online.get(A, at="2024-01-12").features
    assert (on_the_limit["tier"], on_the_limit["idle"]) == ("gold", 4 * 86_400)
    past_it = online.get(A | {"SEEN": "2024-01-12T00:00:00.5"}, at=AT).features
    assert (past_it["tier"], past_it["idle"]) == (None, 4 * 86_400 + 0.5)


def test_the_time_is_now_unless_it_is_given(shop, store):
    shop(year={"transform": "date_parts", "input": "rows.seen", "parts": ["year"]})
    store.publish("t")
    before, features, after = datetime.now(UTC), store.online("t", "1h").get(A).features, datetime.now(UTC)
    assert before <= datetime(2024, 1, 8, tzinfo=UTC) + timedelta(seconds=features["idle"]) <= after
    assert features["year_year"] in (before.year, after.year)


def test_rows_that_are_timed_by_dates_stand_at_midnight_as_in_training(store, define):
    define(
        {"id": [1], "day": [date(2024, 1, 3)]},
        {"tier": {"transform": "lookup", "input": "tiers.tier", "max_age": "2d"}},
        tables={"tiers": {"id": [1], "day": [date(2024, 1, 2)], "tier": ["gold"]}},
        sources={name: {"key": "id", "time": "day"} for name in ("rows", "tiers")},
    )
    store.build("t")
    assert store.publish("t", "2024-01-03T09:00").at == datetime(2024, 1, 3, tzinfo=UTC)
    assert store.online("t", "2d").get({"id": 1}, at="2024-01-04T23:00").features == {"tier": "gold"}
    answer = store.online("t", "2d").get_many([{"id": 1, "day": "2024-01-04"}, {"id": 1, "day": "2024-01-05"}])
    assert answer.features == [{"tier": "gold"}, {"tier": None}]


def test_daily_rows_with_a_zone_stand_at_its_midnight(store, define):
    events = "k,t,v\na,2024-03-04 12:00,1\na,2024-03-04 23:30,10\na,2024-03-05 00:30,100\n"
    define(
        "k,t\na,2024-03-05\n",
        {"total": {"transform": "aggregate", "input": "e.v", "agg": "sum", "window": "7d"}},
        tables={"e": events},
        sources={name: {"key": "k", "time": "t", "timezone": "Europe/Oslo"} for name in ("rows", "e")},
    )
    store.build("t")
    assert store.publish("t", "2024-03-05T10:00+01:00").at == datetime(2024, 3, 4, 23, tzinfo=UTC)
    online = store.online("t", max_staleness="1h")
    assert online.get({"k": "a"}, at="2024-03-05T23:59+01:00").features == {"total": 11}
    assert online.get({"k": "a", "t": "2024-03-05"}).features == {"total": 11}
    with pytest.raises(StoreError, match="more than 1:00:00 old"):
        online.get({"k": "a"}, at="2024-03-06T00:00+01:00")


def test_ages_equal_a_builds_at_later_times_while_nothing_new_has_happened(shop, each_store):
    shop(recent={"transform": "aggregate", "input": "payments.paid", "agg": "time_since_last", "window": "5d"})
    each_store.publish("t", AT)
    # Events are at midnight, so these times land on every boundary.
    rows = [row | {"seen": AT + timedelta(hours=hours)} for row in (A, B) for hours in range(24 * 5)]
    expected = each_store.transform("t", pa.Table.from_pylist(rows)).to_pylist()
    assert each_store.online("t", "7d").get_many(rows).features == expected


def test_a_request_before_the_publication_or_long_after_it_is_refused(shop, store):
    shop()
    store.publish("t", AT)
    with pytest.raises(StoreError, match=r"'payments' has no `refresh`.*`refresh: live`.*`max_staleness`"):
        store.online("t").get(A, at=AT + timedelta(microseconds=1))
    online = store.online("t", "7d")
    with pytest.raises(DataError, match="holds that row's future"):
        online.get(A, at=AT - timedelta(microseconds=1))
    with pytest.raises(DataError, match="row 1: field 'seen' has no value"):
        online.get_many([A, A | {"seen": None}], at=AT)
    assert online.get(A, at="2024-01-17").published_at == AT
    with pytest.raises(StoreError, match="more than 7 days old"):
        online.get(A, at="2024-01-17T00:00:01")
    with pytest.raises(StoreError, match="more than 1:00:00 old"):
        store.online("t", max_staleness="1h").get(A, at="2024-01-10T01:01")
    store.publish("t")
    assert online.get(A).features["spend"] == 0


@pytest.mark.parametrize("at", ["2999-01-01", "tomorrow", ""])
def test_only_a_past_time_can_be_published(shop, store, at):
    shop()
    with pytest.raises(DataError, match=f"'{at}'"):
        store.publish("t", at)


def test_history_needs_a_publication_and_other_sets_do_not(shop, each_store):
    shop()
    with pytest.raises(NotFoundError, match="Run `featurestore publish t`"):
        each_store.online("t")
    each_store.register({"training_sets": {"t": {"source": "rows", "features": ["size"]}}})
    build = each_store.build("t").build
    assert each_store.online("t").get({"amount": 3}) == ({"size": 0.75}, build, None)


def test_a_name_follows_new_builds_and_a_build_keeps_to_itself(shop, each_store):
    first = shop()
    each_store.publish("t", AT)
    following, pinned = each_store.online("t"), each_store.online(first)
    second = shop(paid=6.0, twice={"transform": "formula", "expr": "spend * 2"})
    each_store.publish(second, AT)
    new, old = following.get(A, AT), pinned.get(A, AT)
    assert (new.build, new.features["twice"]) == (second, 12.0)
    assert (old.build, old.features["spend"], "twice" in old.features) == (first, 6.0, False)
    each_store.publish(shop(window="30d"), AT)
    assert following.get(A, AT).features["spend"] == 15.0
    with pytest.raises(StoreError, match=f"lacks 'spend', which build {first} reads"):
        pinned.get(A, AT)


@pytest.mark.slow
def test_readers_never_see_a_mixture_while_publishers_race(shop, each_store):
    shop()
    spent = {datetime(2024, 1, 7, tzinfo=UTC): [10.0, 0.0], AT: [5.0, 5.0]}
    each_store.publish("t", AT)
    online, done = each_store.online("t", "7d"), threading.Event()

    def read():
        seen = set()
        while not done.wait(0.001):
            answer = online.get_many([A, B] * 20, at=AT)
            assert [row["spend"] for row in answer.features] == spent[answer.published_at] * 20
            seen.add(answer.published_at)
        return seen

    with ThreadPoolExecutor(4) as pool:
        readers = [pool.submit(read) for _ in range(2)]
        try:
            list(pool.map(lambda at: FeatureStore(each_store.path).publish("t", at, force=True), [*spent] * 3))
        finally:
            done.set()
    assert set().union(*(reader.result() for reader in readers)) == spent.keys()


def test_many_keys_are_published_in_several_batches(store, define, monkeypatch):
    monkeypatch.setattr("featurestore.deployment.online.tables._VALUES_PER_BATCH", 7)
    monkeypatch.setattr("featurestore.deployment.online.buckets._MOST_BUCKETS_PER_BATCH", 7)
    monkeypatch.setattr("featurestore.engine.frame.BATCH_ROWS", 30)
    other = {"id": [f"k{number}" for number in range(100)], "value": list(range(100))}
    define({"id": ["k1"]}, features=["other.value"], tables={"other": other}, sources={"other": {"key": "id"}})
    store.build("t")
    assert store.publish("t").keys == 100
    answer = store.online("t").get_many([{"id": id} for id in other["id"]])
    assert [row["value"] for row in answer.features] == other["value"]


def test_publishing_is_reported_and_audited(shop, cli):
    build = shop()
    printed = json.loads(cli("publish", "t", "--at", "2024-01-10T01:00+01:00", "--json").stdout)
    assert (printed["build"], printed["at"], printed["keys"]) == (build, "2024-01-10T00:00:00+00:00", 3)
    event = json.loads(cli("audit", build, "--json").stdout)[-1]
    assert (event["action"], event["author"], event["details"]["as_of"]) == (
        "published",
        "tester",
        "2024-01-10T00:00:00Z",
    )


@pytest.mark.parametrize(
    "url",
    [
        "http://u:secret@localhost",
        "redis://:secret/x@localhost",
        "redis://:12#secret@localhost",
        "redis://localhost?secret=1",
    ],
)
def test_a_wrong_url_is_refused_without_being_shown(url):
    with pytest.raises(StoreError, match="setting 'online'") as refusal:
        open_store(Settings.load(online=url), "t")
    assert "secret" not in str(refusal.value)


@pytest.mark.slow
def test_redis_keeps_one_hash_and_its_password_is_never_shown(shop, store, redis_server):
    import redis

    build, remote = shop(), FeatureStore(store.path, online=redis_server.url)
    shown = [repr(remote.publish("t", AT)) for _ in range(2)] + [str(remote.audit(build))]
    with redis.Redis.from_url(redis_server.url) as direct:
        assert [(key, direct.ttl(key)) for key in direct.scan_iter()] == [(b"featurestore:{t}", -1)]
    with pytest.raises(StoreError, match="cannot use Redis") as refusal:
        FeatureStore(store.path, online=redis_server.url.replace("horse", "horse-2")).online("t")
    assert redis_server.password not in "".join([*shown, str(refusal.value)])


@pytest.mark.slow
def test_a_publication_that_redis_partly_lost_is_not_swapped_in(shop, store, redis_server, monkeypatch):
    monkeypatch.setattr("featurestore.deployment.online.buckets._MOST_BUCKETS_PER_BATCH", 1)
    monkeypatch.setattr("featurestore.deployment.online.buckets._BUCKET_BYTES", 1)

    def restart(doing, done, total):
        if doing == "Publishing" and done < total:
            redis_server.stop()
            redis_server.start()

    shop()
    remote = FeatureStore(store.path, online=redis_server.url, progress=restart)
    with pytest.raises(StoreError, match="lost records"):
        remote.publish("t", AT)
    with pytest.raises(NotFoundError, match="no publication"):
        remote.online("t")
