"""`erase` reaches pushed rows wherever they are, publications of live sources, and request logs."""

import json
from datetime import UTC, datetime

import pandas as pd
import pyarrow.parquet as pq
import pytest

from featurestore import FeatureStore
from featurestore.errors import DataError
from tests.audit.traces import areas, holds, traces
from tests.deployment.conftest import payment, spend

KEY = "card.zyxwv"


def in_redis(store):
    if not (url := store._backend.settings.online):
        return False
    import redis

    with redis.Redis.from_url(url) as client:
        client.config_set("rdbcompression", "no")
        return any(holds(name + client.dump(name), KEY) for name in client.scan_iter())


def test_pushed_rows_go_from_the_store_and_the_feed_and_later_ones_are_dropped(cards, each_store):
    cards(id=["card", "id"], checks={"paid": {"not_null": True}})
    each_store.push("payments", [payment(3, 1.0, card=KEY), payment(4, 2.0)])
    each_store.publish("t")
    each_store.register({"training_sets": {"all": {"source": "payments", "features": ["payments.paid"]}}})
    build, online = each_store.build("all").build, each_store.online("t")
    online.push("payments", [payment(5, 4.0, card=KEY), payment(6, 8.0)])
    assert online.get({"card": KEY}).features["spend"] == 5.0
    assert in_redis(each_store) or "online" in areas(each_store.path, KEY)

    would = each_store.erase("payments", KEY, dry_run=True)
    assert each_store.erase("payments", KEY).online == would.online and would.online[0] == "2 rows pushed to 'payments'"

    assert (traces(each_store.path, KEY), in_redis(each_store)) == ([], False)
    assert (online.get({"card": KEY}).features["spend"], spend(online)) == (0.0, 25.0)
    pushed = online.push("payments", [payment(7, 16.0, card=KEY), payment(8, 32.0), payment(6, 8.0)])
    assert (pushed.rows, pushed.new) == (3, 1)
    with pytest.raises(DataError, match="row 1: field 'paid'"):
        online.push("payments", [payment(9, None, card=KEY), payment(10, None)])
    each_store.publish("t")
    each_store.gc()
    assert (traces(each_store.path, KEY), in_redis(each_store), spend(online)) == ([], False, 57.0)
    tables = (each_store.fetch(each).to_arrow(columns=["_row", "paid"]).to_pydict() for each in (build, "all"))
    assert next(tables) == {"_row": [0, 1, 3], "paid": [10.0, 5.0, 2.0]}
    assert next(tables) == {"_row": [0, 1, 3, 5, 6], "paid": [10.0, 5.0, 2.0, 8.0, 32.0]}
    assert each_store.verify()["problems"] == []


def test_rows_that_were_pushed_to_a_source_that_no_publication_reads(cards, store):
    cards()
    store.push("payments", [payment(3, 1.0, card=KEY), payment(4, 2.0)])
    store.erase("payments", KEY)
    assert traces(store.path, KEY) == []
    assert store.transform("t", pd.DataFrame({"card": ["a"], "seen": [datetime.now(UTC)]}))["spend"][0] == 17.0


def test_a_live_sources_own_rows(cards, each_store):
    cards()
    each_store.push("payments", payment(3, 1.0, card="b"))
    each_store.publish("t")
    each_store.erase("payments", "a")
    online = FeatureStore(each_store.path).online("t")
    assert (spend(online), online.get({"card": "b"}).features["spend"]) == (0.0, 1.0)


def test_request_logs_and_rejected_messages(cards, store):
    cards()
    store.publish("t")
    online = store.online("t", log=True)
    for card in (KEY, "a"):
        online.get({"card": card})
    messages = [json.dumps({"card": KEY}), f"not JSON, from {KEY}", json.dumps({"card": "a"})]
    (rejected := store.path / "rejected" / "payments.jsonl").parent.mkdir()
    rejected.write_text("".join(json.dumps({"offset": 1, "message": each}) + "\n" for each in messages))

    assert "the request log of 't'" in store.erase("payments", KEY).online

    assert traces(store.path, KEY) == []
    assert pq.read_table(store.path / "requests" / "t")["card"].to_pylist() == ["a"]
    assert json.loads(rejected.read_text())["message"] == messages[2]
    assert store.skew("t").ok
