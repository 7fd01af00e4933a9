"""One row through a fitted plan, an online read in process, and the same read over HTTP."""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.common import OURS, open_store
from benchmarks.harness import Contender, feast_python, race
from benchmarks.history import data as history
from benchmarks.history.peers import feast_store
from benchmarks.table import peers
from benchmarks.table.data import table_data
from benchmarks.table.workloads import build

CONNECTIONS, SECONDS = 32, 5
_PUBLISHED = datetime(2027, 1, 1, tzinfo=UTC)  # the end of the events
_KEYS = range(0, 10_000, 10)


def each_call(function, arguments, work, keep=lambda answer: answer):
    """Work that reports the median time of one call, and leaves the first answers to be compared."""

    def run():
        (work / "answers.json").write_text(json.dumps([keep(function(argument)) for argument in arguments[:20]]))
        times = []
        for argument in arguments:
            start = time.perf_counter()
            function(argument)
            times.append(time.perf_counter() - start)
        return {"seconds": statistics.median(times)}

    return run


def agree(folders):
    import pandas as pd

    ours, theirs = (pd.DataFrame(json.loads((folder / "answers.json").read_text())) for folder in folders.values())
    pd.testing.assert_frame_equal(ours, theirs[ours.columns], check_dtype=False)


def _table_rows(data):
    import pandas as pd

    rows = pd.read_parquet(data / "rows.parquet")
    return rows[rows["part"] == "train"], rows[rows["part"] == "test"].head(5_000)


def row_through_pipeline(data, work):
    rows = _table_rows(data)[1].to_dict("records")
    return each_call(open_store(work).pipeline("table").transform_row, rows, work)


def row_through_scikit_learn(data, work):
    train, test = _table_rows(data)
    steps, rows = peers.scikit_learn_steps().fit(train, train["y"]), [test[n : n + 1] for n in range(20)]
    return each_call(
        steps.transform, rows, work, lambda values: dict(zip(peers.SCIKIT_LEARN_NAMES, values[0], strict=True))
    )


def one_row(options):
    contenders = [
        Contender(OURS, row_through_pipeline, before=build),
        Contender("scikit-learn", row_through_scikit_learn),
    ]
    return race(contenders, table_data(int(2_000_000 * options.scale)), options, agree)


def publish(data, work):
    store, definitions = open_store(work), history.definitions(data, "lookup", "earlier_rows")
    for feature in definitions["features"].values():
        del feature["max_age"]  # Feast's online store does not apply one
    definitions["sources"]["events"] |= {"refresh": "1d", "delay": "0d"}
    store.register(definitions)
    store.build("history")
    return lambda: store.publish("history")


def materialize(data, work):
    store = feast_store(data, work)
    return lambda: store.materialize(datetime(2026, 1, 1, tzinfo=UTC), _PUBLISHED)


def read_ours(data, work):
    online = open_store(work).online("history")
    return each_call(online.get, [{"key": key} for key in _KEYS] * 5, work, lambda answer: answer.features)


def read_feast(data, work):
    from feast import FeatureStore

    store, names = FeatureStore(str(work)), [f"events:{name}" for name in history.VALUES]
    return each_call(
        lambda row: store.get_online_features(names, [row]).to_dict(),
        [{"key": key} for key in _KEYS] * 5,
        work,
        lambda answer: {name: values[0] for name, values in answer.items()},
    )


def http_ours(data, work):
    command = [sys.executable, "-m", "featurestore", "--store", work / "store", "serve", "history", "--port"]
    bodies = [{"row": {"key": key}} for key in _KEYS]
    return lambda: drive_server(command, work, "/features", bodies, lambda answer: answer["features"])


def feast_features(answer):
    pairs = zip(answer["metadata"]["feature_names"], answer["results"], strict=True)
    return {name: result["values"][0] for name, result in pairs}


def http_feast(data, work):
    command = [Path(sys.executable).with_name("feast"), "serve", "--host", "127.0.0.1", "--no-access-log"]
    command += ["--max-requests", "0", "--port"]  # by default it restarts its worker, and drops the connections
    bodies = [{"features": [f"events:{name}" for name in history.VALUES], "entities": {"key": [key]}} for key in _KEYS]
    return lambda: drive_server(command, work, "/get-online-features", bodies, feast_features)


def online_read(options, ours=read_ours, theirs=read_feast):
    contenders = [
        Contender(OURS, ours, before=publish),
        Contender("Feast on SQLite", theirs, {}, materialize, feast_python()),
    ]
    return race(contenders, history.history_data(0.1, skewed_text=False), options, agree)


def http(options):
    return online_read(options, http_ours, http_feast)


def drive_server(command, work, path, bodies, keep):
    """Start a server on loopback, and keep each connection busy for a few seconds."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: "
    requests = [f"{head}{len(text)}\r\n\r\n{text}".encode() for text in map(json.dumps, bodies)]
    server = subprocess.Popen([*command, str(port)], cwd=work, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        answers, times = asyncio.run(_drive(port, requests))
    finally:
        server.terminate()
        server.wait()
    (work / "answers.json").write_text(json.dumps([keep(json.loads(answer)) for answer in answers]))
    cuts = statistics.quantiles(times, n=100)
    return {"seconds": SECONDS / len(times), "per_second": len(times) / SECONDS, "p50": cuts[49], "p99": cuts[98]}


async def _drive(port, requests):
    async def connect():
        for _ in range(600):
            try:
                return await asyncio.open_connection("127.0.0.1", port)
            except ConnectionRefusedError:
                await asyncio.sleep(0.1)
        raise TimeoutError("the server did not start")

    async def ask(connection, request):
        reader, writer = connection
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
        assert head.startswith(b"HTTP/1.1 200"), body
        return body

    async def keep_asking(connection, times, until):
        while (start := time.perf_counter()) < until:
            await ask(connection, requests[len(times) % len(requests)])
            times.append(time.perf_counter() - start)

    first, times = await connect(), []
    answers = [await ask(first, request) for request in requests[:20]]
    connections, until = [await connect() for _ in range(CONNECTIONS)], time.perf_counter() + SECONDS
    await asyncio.gather(*(keep_asking(connection, times, until) for connection in connections))
    return answers, times
