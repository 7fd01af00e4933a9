import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from featurestore import FeatureStore, limits
from featurestore.errors import StoreError

A = {"customer": "a", "amount": 1}
ASKED = {"row": A, "at": "2024-01-10"}


@pytest.fixture
def api(shop, store, client):
    shop()
    store.publish("t", "2024-01-10")
    return client(store.online("t", "7d"))


def test_a_row_or_a_batch_gets_its_features_with_the_build_and_time(api, store):
    features = {"spend": 5.0, "idle": 172_800.0, "tier": "gold", "size": 0.25}
    origin = {"build": store.pipeline("t").build, "published_at": "2024-01-10T00:00:00Z"}
    assert api.post("/features", json=ASKED).json() == {"features": features, **origin}
    batch = json.dumps({"rows": [A, A | {"amount": float("nan")}], "at": "2024-01-10"})
    assert api.post("/features", content=batch).json() == {"features": [features, features | {"size": None}], **origin}
    assert api.post("/features", json={"rows": []}).json()["features"] == []
    assert api.get("/features").status_code == 405


def test_bad_input_gets_a_422_that_names_the_field(api):
    at = {"at": "2024-01-10"}
    for body, field in [
        (at | {"row": {"customer": "a"}}, "amount"),
        (at | {"row": {"amount": 1}}, "customer"),
        (at | {"rows": [A, A | {"amount": "much"}]}, "amount"),
        (at | {"row": A | {"customer": ["a"]}}, "customer"),
        (at | {"row": A | {"seen": "2024-01-09"}}, "seen"),
        ({"row": A, "at": "noon"}, "at"),
        ({"row": [A]}, "row"),
        ({"rows": A}, "rows"),
        ({"row": A, "rows": [A]}, "row"),
        ({"row": A, "time": "2024-01-10"}, "time"),
    ]:
        response = api.post("/features", json=body)
        assert (response.status_code, response.json()["field"]) == (422, field)
        assert f"'{field}'" in response.json()["error"]
    for content in (
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 10**5,
        b'{"rows": [1]}',
        b'{"row": {"amount": 1%s}}' % (b"0" * 9999),
    ):
        assert api.post("/features", content=content).status_code == 422


def test_an_oversized_body_or_batch_gets_a_413(api):
    most = {"rows": [A] * limits.REQUEST_ROWS, "at": "2024-01-10"}
    assert api.post("/features", json=most).status_code == 200
    assert api.post("/features", json=most | {"rows": [*most["rows"], A]}).status_code == 413
    assert api.post("/features", content=json.dumps(ASKED).ljust(limits.REQUEST_BYTES)).status_code == 200
    assert api.post("/features", content=json.dumps(ASKED).ljust(limits.REQUEST_BYTES + 1)).status_code == 413


def test_a_stale_publication_gets_a_503_until_the_next(api, store):
    for response in (api.post("/features", json={"row": A}), api.get("/health")):
        assert response.status_code == 503
        assert "Run `featurestore publish t`" in response.json()["error"]
    store.publish("t")
    assert api.get("/health").json()["status"] == "ok"
    assert api.post("/features", json={"row": A}).status_code == 200


def test_metrics_count_requests_and_rows(api):
    api.post("/features", json={"rows": [A] * 3, "at": "2024-01-10"})
    api.post("/features", json={})
    text = api.get("/metrics").text
    for line in ('requests_total{status="200"} 1.0', 'requests_total{status="422"} 1.0', "rows_total 3.0"):
        assert f"featurestore_{line}\n" in text
    assert "featurestore_request_seconds_count 2.0" in text
    assert float(re.search(r'timestamp_seconds\{.*set="t"\} (.*)', text)[1]) == 1_704_844_800


def test_the_openapi_page_lists_the_fields_and_needs_no_other_server(api):
    schemas = api.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["Row"]["required"] == ["customer", "amount"]
    assert list(schemas["Features"]["properties"]) == ["spend", "idle", "tier", "size"]
    links = re.findall(r'(?:src|href)="([^"]+)"', api.get("/").text)
    assert len(links) >= 2
    assert all(link.startswith("/") and api.get(link).status_code == 200 for link in links)


def test_the_openapi_page_follows_a_new_publication(api, shop, store):
    api.get("/openapi.json")
    store.publish(build := shop(twice={"transform": "formula", "expr": "spend * 2"}), "2024-01-10")
    described = api.get("/openapi.json").json()
    assert described["info"]["version"] == build
    assert "twice" in described["components"]["schemas"]["Features"]["properties"]


@pytest.mark.slow
def test_idle_and_half_sent_connections_are_dropped_and_a_busy_one_is_kept(api):
    script = """
from featurestore import FeatureStore, limits
limits.REQUEST_SECONDS = 1
FeatureStore().serve("t", port=0, ready=lambda url: print(url, flush=True))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = urlsplit(server.stdout.readline().strip())
            starts = [b"", b"POST /feat", b"POST /features HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"]
            stalled = [socket.create_connection((url.hostname, url.port), timeout=10) for _ in starts]
            for connection, start in zip(stalled, starts, strict=True):
                connection.sendall(start)
            busy = HTTPConnection(url.netloc, timeout=10)
            for _ in range(8):
                busy.request("POST", "/features", json.dumps(ASKED))
                assert json.load(busy.getresponse())["features"]["spend"] == 5.0
                time.sleep(0.2)
            for connection in stalled:
                with connection, suppress(ConnectionResetError):
                    assert connection.recv(1) == b""
        finally:
            server.terminate()


def test_a_token_guards_everything_but_the_bare_status(api, store, client):
    guarded = client(store.online("t"), token="sésame")
    for header in (b"", b"Bearer", b"Bearer sesame", b"Basic !", b"Bearer \xff", "sésame".encode()):
        assert guarded.post("/features", json=ASKED, headers={"Authorization": header}).status_code == 401
    assert {guarded.get(path).status_code for path in ("/metrics", "/docs", "/openapi.json")} == {401}
    assert guarded.get("/health").json() == {"status": "unavailable"}
    assert guarded.get("/docs", auth=("anyone", "sésame")).status_code == 200
    right = {"Authorization": "Bearer open"}
    assert client(store.online("t"), token="open").post("/features", json=ASKED, headers=right).status_code == 200


def test_without_a_token_only_requests_addressed_to_this_machine_are_answered(api):
    for host, status in {"127.0.0.1:8000": 200, "[::1]:8000": 200, "localhost.example": 403, "[": 403}.items():
        assert api.post("/features", json=ASKED, headers={"Host": host}).status_code == status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "features.example"])
def test_any_other_address_needs_a_token(cli, monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to bind"))
    monkeypatch.setenv("FEATURESTORE_TOKEN", " ")
    assert "Set FEATURESTORE_TOKEN" in cli("serve", "t", "--host", host, code=1).stderr


def test_a_port_in_use_is_refused(api, store):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StoreError, match="Choose another port"):
        store.serve("t", port=taken.getsockname()[1])


@pytest.mark.slow
def test_with_redis_down_the_answer_is_a_503_until_it_is_back_and_published(shop, store, client, redis_server):
    shop()
    (remote := FeatureStore(store.path, online=redis_server.url)).publish("t", "2024-01-10")
    with client(remote.online("t")) as api:
        expected = api.post("/features", json=ASKED).json()
        redis_server.process.send_signal(signal.SIGSTOP)
        assert api.post("/features", json=ASKED).status_code == 503
        redis_server.stop()
        for response in (api.post("/features", json=ASKED), api.get("/health")):
            assert response.status_code == 503
            assert redis_server.password not in response.text
        assert api.get("/metrics").status_code == 200
        redis_server.start()
        assert api.post("/features", json=ASKED).status_code == 503
        remote.publish("t", "2024-01-10")
        assert api.post("/features", json=ASKED).json() == expected


@pytest.fixture
def connect(shop, each_store):
    """Opens a connection to a real `featurestore serve`."""
    shop()
    each_store.publish("t", "2024-01-10")
    command = [sys.executable, "-m", "featurestore", "serve", "t", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            url = urlsplit(json.loads(server.stdout.readline())["url"])
            assert url.hostname == "127.0.0.1"
            yield lambda: HTTPConnection(url.netloc, timeout=30)
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_server_picks_up_a_new_build_without_dropping_a_request(connect, shop, each_store):
    published = threading.Event()

    def ask():
        connection, seen, last = connect(), set(), False
        while not last:
            last = published.wait(0.01)
            connection.request("POST", "/features", json.dumps(ASKED))
            answer = json.load(connection.getresponse())
            seen.add((answer["build"], answer["features"]["spend"]))
        return seen

    first = each_store.pipeline("t").build
    (probe := connect()).request("GET", "/metrics")
    assert probe.getresponse().status == 200
    with ThreadPoolExecutor(32) as pool:
        askers = [pool.submit(ask) for _ in range(32)]
        try:
            second = shop(window="30d")
            each_store.publish(second, "2024-01-10")
        finally:
            published.set()
    assert set().union(*(asker.result() for asker in askers)) == {(first, 5.0), (second, 15.0)}


@pytest.mark.slow
def test_a_413_does_not_wait_for_the_rest_of_the_body(connect):
    chunk = b" " * (limits.REQUEST_BYTES + 1)
    for header, start in [
        (("Content-Length", str(10**10)), b""),
        (("Transfer-Encoding", "chunked"), b"%x\r\n%s\r\n" % (len(chunk), chunk)),
    ]:
        (connection := connect()).putrequest("POST", "/features")
        connection.putheader(*header)
        connection.endheaders(start)
        assert connection.getresponse().status == 413
        connection.close()
