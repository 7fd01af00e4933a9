"""Production in small: a month of real flights pushed in arrival order, and promotions under load."""

import http.client
import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from urllib.parse import urlsplit

import pandas as pd
import pyarrow.parquet as pq
import pytest
from pydantic_core import to_json

from examples.flights import data as flights
from tests.deployment.conftest import payment

pytestmark = pytest.mark.slow
START, END = pd.Timestamp("2013-02-01T10:00Z"), pd.Timestamp("2013-03-01T10:00Z")
HOUR, DAY = pd.Timedelta(hours=1), pd.Timedelta(days=1)
FIELDS = ["id", "departs_at", "origin", "carrier", "tailnum"]


def aggregate(agg, by, **settings):
    return {"transform": "aggregate", "input": "flights.arr_delay", "agg": agg, "by": by, **settings}


FEATURES = {
    "airport": aggregate(["count", "mean", "std", "max"], "origin", window=["6h", "7d"]),
    "late": aggregate("count", "carrier", window="1d", where="arr_delay > 15"),
    "plane": aggregate(["last", "median", "time_since_last"], "tailnum", window="14d"),
    "maker": {"transform": "lookup", "input": "planes.manufacturer"},
    "makers": aggregate("sum", "maker", window="12h"),
}


class Server:
    """`featurestore serve` in a process of its own, on loopback."""

    def __init__(self, store, *arguments):
        command = [sys.executable, "-m", "featurestore", "--store", store.path, "serve", *arguments, "--port", "0"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self._address = urlsplit(self.process.stdout.readline().strip()).netloc

    def post(self, path, body):
        connection = http.client.HTTPConnection(self._address, timeout=60)
        try:
            connection.request("POST", path, to_json(body))
            response = connection.getresponse()
            answer = json.loads(response.read())
        finally:
            connection.close()
        assert response.status == 200, answer
        return answer

    def kill(self):
        self.process.kill()
        self.process.communicate()


@pytest.fixture
def serve(each_store):
    servers = []
    yield lambda *arguments: servers.append(Server(each_store, *arguments)) or servers[-1]
    for server in servers:
        if server.process.returncode is None:
            server.kill()


def states_of_flights(folder):
    """Each flight is known an hour ahead, and again on landing. Some reports are late, corrected or withdrawn."""
    flights.write_data(folder)
    real = pd.read_parquet(folder / "flights.parquet").rename_axis("id").reset_index()
    real = real.loc[real.departs_at.between(START - 7 * DAY, END), [*FIELDS, "arr_delay", "known_at"]].assign(
        void=False
    )
    planned = real.assign(arr_delay=float("nan"), known_at=real.departs_at - HOUR)
    landed = real.assign(known_at=real.known_at.mask(real.id % 20 == 0, real.known_at + 2 * DAY))
    corrected = landed[landed.id % 15 == 0]
    corrected = corrected.assign(arr_delay=corrected.arr_delay + 0.1, carrier="UA", known_at=corrected.known_at + DAY)
    withdrawn = landed[landed.id % 101 == 0].assign(void=True, known_at=lambda rows: rows.known_at + 5 * HOUR)
    return pd.concat([planned, landed, corrected, withdrawn]).sort_values("known_at", kind="stable")


def records(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))


def test_every_answer_of_a_replayed_month_equals_the_builds(each_store, serve, cli, tmp_path):
    states, draw = states_of_flights(tmp_path), random.Random(0)
    states[states.known_at <= START].to_parquet("before.parquet", index=False)
    source = {"path": "before.parquet", "time": "departs_at", "available": "known_at", "id": "id", "deleted": "void"}
    source |= {"refresh": "live", "checks": {"departs_at": {"fresher_than": "1d"}}}
    each_store.register(
        {
            "sources": {"flights": source, "planes": {"path": "planes.csv", "key": "tailnum"}},
            "features": FEATURES,
            "training_sets": {"t": {"source": "flights", "features": list(FEATURES), "keep": ["id"], "split": "none"}},
        }
    )
    each_store.build("t")
    each_store.publish("t", START)
    server, answers = serve("t"), {}
    with each_store.online("t", log=True) as online:
        for number, start in enumerate(pd.date_range(START, END, freq="3h", inclusive="left")):
            arrived = records(states[states.known_at.between(start, start + 3 * HOUR, inclusive="right")])
            arrived += draw.sample(arrived, len(arrived) // 10)
            draw.shuffle(arrived)  # within these hours, a correction may overtake what it corrects
            for first in range(0, len(arrived), 500):
                server.post("/push/flights", {"rows": arrived[first : first + 500]})
            if number == 100:  # what it has acknowledged must outlive it
                server.kill()
                server = serve("t")
                assert server.post("/push/flights", {"rows": arrived[:500]})["new"] == 0
            due = states[states.departs_at.between(start, start + 3 * HOUR, inclusive="right")].drop_duplicates("id")
            rows = records(due[FIELDS])
            answers |= zip(due.id, online.get_many(rows).features, strict=True)
            if rows:
                assert server.post("/features", {"row": rows[0]})["features"] == answers[rows[0]["id"]]
            if number % 30 == 29:
                each_store.publish("t", start + 3 * HOUR)

    logged = each_store.skew("t")
    assert (logged.ok, logged.rows) == (True, len(answers))
    each_store.publish("t", END)
    built = {row.pop("id"): row for row in each_store.fetch("t").to_arrow(columns=["id", *logged.features]).to_pylist()}
    assert len(answers) > 24_000
    assert [id for id, features in answers.items() if features != built[id]] == []

    log = max((each_store.path / "requests" / "t").glob("*.parquet"), key=lambda path: path.stat().st_size)
    planted = pq.read_table(log).to_pandas()
    planted.loc[0, "feature_late"] += 1
    planted.to_parquet(log)
    assert json.loads(cli("skew", "t", "--json", code=1).stdout)["features"]["late"]["differing"] == 1


def test_promotions_and_publications_under_load_drop_no_request_and_mix_no_builds(cards, each_store, serve):
    # Only the longer window has the file's payments, and both have every pushed one.
    short, long = (cards(window, checks={"at": {"fresher_than": "1d"}}) for window in ("29m", "1d"))
    each_store.publish(short)
    each_store.promote(short, "prod")
    server, done, acknowledged, in_file = serve("t@prod"), threading.Event(), [0], {short: 0, long: 15}

    def push():
        for id in count(100):
            if done.wait(0.02):
                return
            server.post("/push/payments", {"row": payment(id, 100.0, 0, at=pd.Timestamp.now("UTC").isoformat())})
            acknowledged[0] += 1

    def ask():
        builds = []
        while not done.wait(0.005):
            least, answer = acknowledged[0], server.post("/features", {"rows": [{"card": "a"}] * 5})
            (spend,) = {row["spend"] for row in answer["features"]}
            pushed, rest = divmod(spend, 100)
            assert (rest, least <= pushed <= acknowledged[0] + 1) == (in_file[answer["build"]], True)
            builds.append(answer["build"])
        return builds

    with ThreadPoolExecutor(5) as pool:
        clients, pusher = [pool.submit(ask) for _ in range(4)], pool.submit(push)
        try:
            for _ in range(3):
                for move, build in (({"alias": "prod"}, long), ({"back": True}, short)):
                    each_store.promote(long if build == long else "t@prod", **move)
                    assert server.post("/features", {"row": {"card": "a"}})["build"] == build
                    each_store.publish("t")
                    time.sleep(0.2)
        finally:
            done.set()
    pusher.result()
    assert {build for client in clients for build in client.result()} == {short, long}
