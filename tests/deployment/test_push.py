"""Pushed rows are checked, are seen at once, count once, and reach the store."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from click.testing import CliRunner

from featurestore import FeatureStore, limits
from featurestore.cli import main
from featurestore.deployment.online.kafka import consume
from featurestore.deployment.online.publications import open_feed
from featurestore.errors import DataError, DefinitionError, NotFoundError, StoreError
from tests.deployment.conftest import NOW, payment, spend


def trained(store):
    """What a build would give card a now."""
    return store.transform("t", pd.DataFrame({"card": ["a"], "seen": [datetime.now(UTC)]}))["spend"][0]


def sources_rows(store):
    store.register({"training_sets": {"all": {"source": "payments", "features": ["payments.paid"], "split": "none"}}})
    return store.fetch("all").stored.manifest.source_rows


def entries(store):
    feed = open_feed(store._backend.settings, "payments")
    return len(list(feed.since(feed.state().id, feed.state().trimmed)))


def test_a_row_is_seen_by_the_next_request_and_by_builds_after_a_publication(cards, each_store):
    cards()
    assert each_store.push("payments", payment(3, 1.0)).new == 1  # before there is any publication
    assert (each_store.publish("t").pushed, entries(each_store)) == (1, 0)
    online = each_store.online("t")
    online.push("payments", pd.DataFrame([payment(4, 2.0), payment(5, 4.0)]))
    assert (spend(online), trained(each_store)) == (22.0, 16.0)
    assert each_store.publish("t").pushed == 2
    each_store.gc()
    assert (spend(online), trained(each_store), each_store.verify()["ok"]) == (22.0, 22.0, True)
    assert [event["action"] for event in each_store.audit("payments")][-2:] == ["pushed", "pushed"]


def test_a_retry_changes_nothing_and_never_undoes_a_correction(cards, each_store):
    cards()
    each_store.publish("t")
    online, in_the_file = each_store.online("t"), payment(2, 5.0, 30)
    corrections = [payment(3, 1.0), payment(3, 2.0), payment(2, 50.0, 30)]
    assert [online.push("payments", row).new for row in corrections] == [1, 1, 1]
    for _ in range(2):
        assert FeatureStore(each_store.path).push("payments", [*corrections, in_the_file]).new == 0
        assert spend(online) == 62.0
        each_store.publish("t")
    # With its own `available`, the same values are a new state.
    assert online.push("payments", in_the_file | {"known": datetime.now(UTC)}).new == 1
    assert spend(online) == 17.0


def test_a_state_that_comes_after_its_deletion_stays_deleted(cards, each_store):
    cards()
    each_store.push("payments", {"id": 3, "void": True, "known": NOW - timedelta(minutes=2)})
    each_store.publish("t")
    online = each_store.online("t")
    online.push("payments", payment(3, 100.0, 10, known=NOW - timedelta(minutes=9)))
    assert (spend(online), spend(online, NOW - timedelta(minutes=5))) == (15.0, 115.0)


@pytest.mark.parametrize(
    ("bad", "field", "reason"),
    [
        (payment(4, "much"), "paid", "must be a number"),
        (payment(None, 1.0), "id", "cannot be null"),
        (payment(4, 1.0, at=None), "at", "cannot be null"),
        (payment(4, 1.0, card=None), "card", "`not_null`"),
        (payment(4, 1.0, -24 * 60), "at", "ahead of the clock"),
        (payment(4, 1.0, known="2999-01-01"), "known", "ahead of the clock"),
        (payment(4, -1.0), "paid", "is below 0"),
        (payment(4, 10.0), "paid", "not unique"),
        (payment(4, 1.0), "paid", "not unique"),
        (payment(4, None), "paid", "more than 10.0%"),
        ({"id": 4, "card": "a", "at": NOW, "paidd": 2.0}, "paid", "missing. Is it 'paidd'"),
        (7, "", "must map names to values"),
    ],
)
def test_a_bad_row_is_refused_with_its_row_and_field_and_changes_nothing(cards, store, bad, field, reason):
    cards(checks={"paid": {"min": 0, "unique": True, "max_missing": 0.1}, "card": {"not_null": True}})
    with pytest.raises(DataError, match=f"'payments': row 1: .*{reason}") as refusal:
        store.push("payments", [payment(3, 1.0), bad])
    assert (refusal.value.row, refusal.value.field, entries(store)) == (1, field, 0)
    assert store.push("payments", payment(3, 1.0)).new == 1


def test_without_an_available_an_event_cannot_change(cards, each_store):
    cards(available=None, deleted=None)
    row = payment(2, 5.0, 30, known=NOW - timedelta(minutes=30), void=False)
    assert each_store.push("payments", row).new == 0
    with pytest.raises(DataError, match=r"row 0: field 'id'.*no `available`"):
        each_store.push("payments", row | {"paid": 6.0})


def test_limits_and_sources_that_are_not_live_are_refused(cards, store, monkeypatch):
    cards()
    store.publish("t")
    with pytest.raises(DefinitionError, match="Give it `refresh: live`"):
        store.push("rows", {"card": "a"})
    with pytest.raises(NotFoundError, match=r"no live source 'payment'. Did you mean 'payments'"):
        store.online("t").push("payment", {})
    with pytest.raises(DataError, match=f"the limit is {limits.PUSH_ROWS:,}"):
        store.push("payments", [{}] * (limits.PUSH_ROWS + 1))
    monkeypatch.setattr(limits, "PUSH_BYTES", 1_000)
    with pytest.raises(DataError, match="limit of 1,000 bytes"):
        store.push("payments", payment(3, 1.0, card="a" * 1_000))


def test_a_pushed_state_is_dropped_only_when_the_files_hold_it_no_later(cards, store):
    cards()
    at = NOW - timedelta(minutes=10)
    store.push("payments", [payment(id, 1.0, 10, known=at) for id in (3, 4, 5)])
    store.push("payments", [payment(2, 6.0, 30, known=at), payment(2, 5.0, 30, known=NOW)])  # and back again
    store.publish("t")
    with Path("payments.csv").open("a") as file:
        file.write(f"3,a,{at:%F %T},{at:%F %T},1.0,false\n")
        file.write(f"4,a,{at:%F %T},{NOW:%F %T},1.0,false\n")
        file.write(f"5,a,{at:%F %T},{NOW:%F %T},2.0,false\n")
    store.publish("t")
    assert sources_rows(store) == 5 + 5 - 1
    assert spend(store.online("t")) == trained(store) == 19.0
    assert spend(store.online("t"), NOW - timedelta(minutes=5)) == 19.0  # 10 + 6 + 1 + 1 + 1


def test_pushed_rows_follow_the_files_into_another_type(cards, store):
    cards()
    store.push("payments", payment(3, 1.0))
    store.publish("t")
    cards(types={"id": "string"})
    assert (trained(store), store.push("payments", payment("3", 1.0)).new) == (16.0, 0)


def test_pushes_that_race_the_publications_of_two_sets_count_once(cards, each_store):
    cards()
    each_store.register({"training_sets": {"u": {"source": "rows", "features": ["spend"], "split": "none"}}})
    each_store.build("u")
    readers = [each_store.online(each_store.publish(name).set) for name in "tu"]
    done, pushed = threading.Event(), []

    def push():
        while not done.wait(0.01):
            each_store.push("payments", payment(100 + len(pushed), 1.0))
            pushed.append(1.0)
            assert [spend(reader) for reader in readers] == [15.0 + sum(pushed)] * 2

    with ThreadPoolExecutor(3) as pool:
        pushing = pool.submit(push)
        try:
            list(pool.map(lambda name: [FeatureStore(each_store.path).publish(name) for _ in range(3)], "tu"))
        finally:
            done.set()
    pushing.result()
    each_store.push("payments", payment(99, 1.0))
    each_store.publish("t")
    assert (sources_rows(each_store), spend(readers[1])) == (3 + len(pushed), 16.0 + sum(pushed))
    assert entries(each_store) > 0  # which the other set's readers still follow
    each_store.publish("u")
    assert entries(each_store) == 0


def test_a_feed_that_is_lost_is_refused_until_the_next_publication(cards, store):
    cards()
    store.push("payments", payment(3, 1.0))
    store.publish("t")
    store._pushers.close()
    for path in store.path.glob("online/payments.feed*"):
        path.unlink()
    with pytest.raises(StoreError, match="has lost the rows that were pushed"):
        spend(store.online("t"))
    store.publish("t")
    assert (store.push("payments", payment(3, 1.0)).new, spend(store.online("t"))) == (0, 16.0)


def test_the_command_pushes_a_file_or_json_lines(cards, store, cli):
    cards()
    store.publish("t")
    Path("more.csv").write_text(f"ID,card,at,paid\n3,a,{NOW - timedelta(minutes=1):%F %T},1\n")
    assert "1 row to payments, 1 of them new" in cli("push", "payments", "more.csv").stdout

    def from_stdin(text):
        return CliRunner().invoke(main, ["--store", str(store.path), "push", "payments", "-", "--json"], input=text)

    line = json.dumps(payment(4, 2.0), default=str)
    assert "row 1: it is not JSON" in from_stdin(f"{line}\n{{oops\n").stdout
    assert json.loads(from_stdin(f"{line}\n\n{line}\n").stdout) == {"source": "payments", "rows": 2, "new": 1}
    assert spend(store.online("t")) == 18.0
    cli("push", "payments", code=2)


def test_http_pushes_behind_the_same_token_and_limits(cards, store, client):
    cards()
    store.publish("t")
    api, row = client(store.online("t"), "s3cret"), payment(3, 1.0, at=(NOW - timedelta(minutes=1)).isoformat())
    assert api.post("/push/payments", json={"row": row}).status_code == 401
    api.headers["authorization"] = "Bearer s3cret"
    assert api.post("/push/payments", json={"row": row}, headers={"origin": "http://other.test"}).status_code == 403
    assert api.post("/push/rows", json={"row": row}).status_code == 404
    assert api.post("/push/payments", json={"rows": [row] * (limits.REQUEST_ROWS + 1)}).status_code == 413
    refused = api.post("/push/payments", json={"rows": [row, row | {"paid": "much"}]})
    assert (refused.status_code, refused.json()["row"], refused.json()["field"]) == (422, 1, "paid")
    assert api.post("/push/payments", json={"rows": [row, row]}).json() == {"source": "payments", "rows": 2, "new": 1}
    assert api.post("/features", json={"row": {"card": "a"}}).json()["features"] == {"spend": 16.0}
    assert 'featurestore_pushed_rows_total{source="payments"} 1.0' in api.get("/metrics").text
    assert "/push/payments" in api.get("/openapi.json").json()["paths"]


@pytest.mark.slow
def test_a_redis_cluster_takes_pushes_at_any_node(cards, store, redis_cluster):
    first = cards()
    stores = [FeatureStore(store.path, online=node.url) for node in redis_cluster]
    stores[0].publish("t")
    online = stores[1].online("t")
    for number, each in enumerate(stores):
        assert each.push("payments", [payment(10 + id, 1.0) for id in range(1_500 * (number + 1))]).new == 1_500
        assert spend(online) == 15.0 + 1_500 * (number + 1)
        each.publish("t")
    stores[0].promote(first, "prod")
    assert (spend(stores[1].online("t@prod")), trained(store)) == (3_015.0, 3_015.0)


@pytest.mark.slow
def test_a_topic_is_pushed_and_its_offsets_wait_for_the_rows(cards, store, cli, monkeypatch):
    from confluent_kafka import Producer

    cards()
    store.publish("t")
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})  # librdkafka's own broker, on loopback
    (broker,) = producer.list_topics(timeout=10).brokers.values()
    good = [json.dumps(payment(10 + id, 1.0), default=str) for id in range(20)]
    for message in [*good[:7], "{oops", *good[7:], json.dumps(payment(9, "much"), default=str), good[0], None]:
        producer.produce("paid", message)
    producer.flush()
    Path("kafka.conf").write_text("# quick to rebalance\nsession.timeout.ms = 6000\nheartbeat.interval.ms=200\n")
    command = ["push", "payments", "--kafka", f"{broker.host}:{broker.port}", "--topic", "paid", "--idle", 2]
    command += ["--kafka-config", "kafka.conf", "--json"]

    def full(*_):
        raise StoreError("the disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr("featurestore.deployment.online.feeds.EmbeddedFeed.append", full)
        assert "the disk is full" in cli(*command, code=1).stdout
    done = json.loads(cli(*command).stdout)
    assert (done["rows"], done["new"], done["rejected"], spend(store.online("t"))) == (21, 20, 3, 35.0)
    assert "field 'paid' must be a number" in Path(done["rejected_in"]).read_text()
    assert json.loads(cli(*command).stdout)["rows"] == 0


def test_a_topic_with_no_partitions_is_idle(cards, store, monkeypatch):
    consumer = Mock(**{"consume.side_effect": lambda _, seconds: time.sleep(seconds) or []})
    consumer.list_topics.return_value.topics = {"paid": Mock(error=None, partitions={})}
    monkeypatch.setattr("confluent_kafka.Consumer", lambda _: consumer)
    cards()
    assert consume(store._backend, "payments", "127.0.0.1:1", "paid", None, {}, idle=0.05).rows == 0
