import shutil
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest
from starlette.testclient import TestClient

from featurestore import FeatureStore
from featurestore.deployment.online.server import create_app

NOW = datetime.now(UTC).replace(microsecond=0)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class RedisServer:
    """A real server of this test's own, on a free loopback port."""

    password = "correct-horse"

    def __init__(self, folder, **options):
        self.port, self.options = free_port(), options
        self.folder, self.url = folder, f"redis://:{self.password}@127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        options = {"bind": "127.0.0.1", "port": self.port, "save": "", "requirepass": self.password, "dir": self.folder}
        options |= self.options
        arguments = [text for name, value in options.items() for text in (f"--{name}", str(value))]
        self.process = subprocess.Popen(["redis-server", *arguments], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.01)
        pytest.fail("redis-server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(autouse=True)
def early_batches(monkeypatch):
    """Frames of over 100 rows run as batches, so that small tests reach both paths."""
    monkeypatch.setattr("featurestore.deployment.pipeline._FEW_ROWS", 100)


@pytest.fixture
def redis_server(tmp_path):
    assert shutil.which("redis-server"), "Install redis-server to run this test."
    server = RedisServer(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def redis_cluster(tmp_path):
    """Two nodes, each with half of the slots."""
    import redis

    nodes, buses = [], [free_port(), free_port()]
    try:
        for bus in buses:
            options = {"cluster-enabled": "yes", "cluster-port": bus, "cluster-config-file": f"{bus}.conf"}
            nodes.append(RedisServer(tmp_path, **options))
        clients = [redis.Redis.from_url(node.url) for node in nodes]
        for half, each in enumerate(clients):
            each.execute_command("CLUSTER", "ADDSLOTSRANGE", half * 8192, half * 8192 + 8191)
        clients[0].execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        deadline = time.monotonic() + 30
        while not all(b"cluster_state:ok" in each.execute_command("CLUSTER", "INFO") for each in clients):
            assert time.monotonic() < deadline, "the cluster did not form"
            time.sleep(0.1)
        yield nodes
    finally:
        for node in nodes:
            node.stop()


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.slow)])
def each_store(request, store, monkeypatch):
    """`store`, with each kind of online store. Other processes that open it get the same."""
    if request.param == "redis":
        monkeypatch.setenv("FEATURESTORE_ONLINE", request.getfixturevalue("redis_server").url)
    return FeatureStore(store.path)


@pytest.fixture
def shop(store, define):
    """Builds the set `t`. Customer a paid 10 on January 1 and 5 on January 8, and has been gold since January 2.

    Its sources have no `refresh`, and are never too old to publish.
    """

    def build(window="7d", paid=5.0, **more):
        def day(number):
            return datetime(2024, 1, number, tzinfo=UTC)

        features = {
            "spend": {"transform": "aggregate", "input": "payments.paid", "agg": "sum", "window": window},
            "idle": {"transform": "aggregate", "input": "payments.paid", "agg": "time_since_last"},
            "tier": {"transform": "lookup", "input": "tiers.tier", "max_age": "10d"},
            "size": {"transform": "max_abs", "input": "rows.amount"},
        }
        define(
            {"customer": ["a", "b"], "seen": [day(3), day(9)], "amount": [2.0, 4.0]},
            features | more,
            tables={
                "payments": {"customer": ["a", "a", "b"], "time": [day(1), day(8), day(9)], "paid": [10.0, paid, paid]},
                "tiers": {"customer": ["a"], "time": [day(2)], "tier": ["gold"]},
            },
            sources={
                "rows": {"key": "customer", "time": "seen"},
                "payments": {"key": "customer", "time": "time", "checks": {"time": {"fresher_than": "100000d"}}},
                "tiers": {"key": "customer", "time": "time"},
            },
        )
        return store.build("t").build

    return build


@pytest.fixture
def cards(store, define):
    """Builds the set `t` on the live source `payments`, in which card a paid 10 and then 5, an hour apart.

    The last was half an hour before `NOW`. Keywords change the source's settings, and None removes one.
    """

    def build(window="1d", **settings):
        times = [f"{NOW - timedelta(minutes=minutes):%F %T}" for minutes in (90, 30)]
        rows = [f"{id},a,{at},{at},{paid},false" for id, at, paid in zip((1, 2), times, ("10.0", "5.0"), strict=True)]
        live = {"key": "card", "time": "at", "available": "known", "id": "id", "deleted": "void", "refresh": "live"}
        define(
            {"card": ["a"], "seen": [NOW]},
            {"spend": {"transform": "aggregate", "input": "payments.paid", "agg": "sum", "window": window}},
            tables={"payments": "\n".join(["id,card,at,known,paid,void", *rows, ""])},
            sources={
                "rows": {"key": "card", "time": "seen"},
                "payments": {name: value for name, value in (live | settings).items() if value},
            },
        )
        return store.build("t").build

    return build


def payment(id, paid, minutes_ago=1, **more):
    return {"id": id, "card": "a", "at": NOW - timedelta(minutes=minutes_ago), "paid": paid, **more}


def spend(online, at=None):
    return online.get({"card": "a"}, at).features["spend"]


@pytest.fixture
def client():
    """A client of the API for some online features, which calls it with no network."""
    return lambda online, token=None: TestClient(create_app(online, token), base_url="http://localhost")
