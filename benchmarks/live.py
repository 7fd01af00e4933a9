"""Exact sliding windows read online, for an ordinary key and for a busy one, and pushes, beside Feast."""

import json
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import OURS, open_store
from benchmarks.harness import Contender, dataset, feast_python, race
from benchmarks.serving import agree, drive_server, each_call, feast_features

KEYS, EVENTS, BUSY_EVENTS = 1_000, 100, 1_000_000
COLD, BUSY, FEAST = f"{OURS}, a key's first request", f"{OURS}, a busy key", "Feast"
_AT, _HOUR = datetime(2026, 12, 1, tzinfo=UTC), 3_600 * 10**6
_AGGREGATES, _HOURS = ["count", "sum", "mean", "max"], [6, 24, 72, 168]
_NAMES = [f"paid_{agg}_{hours}h" for agg, hours in product(_AGGREGATES, _HOURS)]
_PUSHES = {1: 200, 1_000: 15}


def live_data(busy_events=0):
    """A week of events, and their 16 values for each key at its end. Key 0 has `busy_events` more."""

    def make(folder):
        random, end = np.random.default_rng(0), int(_AT.timestamp()) * 10**6
        key = np.concatenate([np.arange(KEYS).repeat(EVENTS), np.zeros(busy_events, np.int64)])
        age, amount = random.integers(1, 168 * _HOUR, len(key)), random.lognormal(3, 1, len(key)).round(2)
        age[: KEYS * EVENTS : EVENTS] = 1  # so that no window is empty
        at = pa.array(end - age, pa.timestamp("us", "UTC"))
        events = pa.table({"id": np.arange(len(key)), "key": key, "at": at, "known": at, "amount": amount})
        pq.write_table(events, folder / "events.parquet")
        values = {"key": np.arange(KEYS), "at": pa.repeat(_AT, KEYS)}
        pq.write_table(pa.table(values), folder / "rows.parquet")
        for hours in _HOURS:
            found = events.filter(age <= hours * _HOUR).group_by("key").aggregate([("amount", a) for a in _AGGREGATES])
            values |= {f"paid_{a}_{hours}h": found.sort_by("key")[f"amount_{a}"].cast("float64") for a in _AGGREGATES}
        pq.write_table(pa.table(values), folder / "values.parquet")

    return dataset(f"live-{busy_events}", make)


def publish(data, work, online=None):
    events = {"path": str(data / "events.parquet"), "key": "key", "time": "at", "available": "known", "id": "id"}
    windows = [f"{hours}h" for hours in _HOURS]
    store = open_store(work, online=online)
    store.register(
        {
            "sources": {
                "rows": {"path": str(data / "rows.parquet"), "time": "at"},
                "events": events | {"refresh": "live"},
            },
            "features": {
                "paid": {"transform": "aggregate", "input": "events.amount", "agg": _AGGREGATES, "window": windows}
            },
            "training_sets": {"live": {"source": "rows", "features": ["paid"], "split": "none"}},
        }
    )
    store.build("live")
    return lambda: store.publish("live", _AT)


def _feast_store(data, work, online=None):
    """The finished values, and a view of the events that takes pushes."""
    from feast import Entity, FeatureStore, FeatureView, Field, FileSource, PushSource, ValueType
    from feast.types import Float64, Int64

    where = f"type: sqlite, path: {work / 'online.db'}"
    where = f"type: redis, connection_string: '{online.removeprefix('redis://')}'" if online else where
    (work / "feature_store.yaml").write_text(
        f"project: benchmark\nprovider: local\nregistry: {work / 'registry.db'}\nentity_key_serialization_version: 3\n"
        f"offline_store: {{type: file}}\nonline_store: {{{where}}}\n"
    )
    entity = Entity(name="customer", join_keys=["key"], value_type=ValueType.INT64)
    values, events = (FileSource(path=str(data / f"{n}.parquet"), timestamp_field="at") for n in ("values", "events"))
    finished = [Field(name=name, dtype=Float64) for name in _NAMES]
    raw = [Field(name="id", dtype=Int64), Field(name="amount", dtype=Float64)]
    views = [
        FeatureView(name="values", entities=[entity], schema=finished, source=values),
        FeatureView(name="events", entities=[entity], schema=raw, source=PushSource(name="feed", batch_source=events)),
    ]
    store = FeatureStore(str(work))
    store.apply([entity, *views])
    return store


def prepare_feast(data, work, online=None):
    store = _feast_store(data, work, online)
    return lambda: store.write_to_online_store("values", pq.read_table(data / "values.parquet").to_pandas())


def read_ours(data, work, keys=KEYS, rounds=5):
    """Each request is a moment later than the one before, so that no answer could be remembered."""
    online = open_store(work).online("live")
    times = [_AT + timedelta(microseconds=max(number - 20, 0)) for number in range(KEYS * rounds)]
    rows = [{"key": number % keys, "at": at} for number, at in enumerate(times)]
    return each_call(online.get, rows, work, lambda answer: answer.features)


def read_feast(data, work):
    from feast import FeatureStore

    store, names = FeatureStore(str(work)), [f"values:{name}" for name in _NAMES]
    return each_call(
        lambda row: store.get_online_features(names, [row]).to_dict(),
        [{"key": key} for key in range(KEYS)] * 5,
        work,
        lambda answer: {name: values[0] for name, values in answer.items()},
    )


def http_ours(data, work):
    command = [sys.executable, "-m", "featurestore", "--store", work / "store", "serve", "live", "--port"]
    bodies = [{"row": {"key": key}, "at": _AT.isoformat()} for key in range(KEYS)]
    return lambda: drive_server(command, work, "/features", bodies, lambda answer: answer["features"])


def http_feast(data, work):
    command = [Path(sys.executable).with_name("feast"), "serve", "--host", "127.0.0.1", "--no-access-log"]
    command += ["--max-requests", "0", "--port"]
    bodies = [{"features": [f"values:{name}" for name in _NAMES], "entities": {"key": [key]}} for key in range(KEYS)]
    return lambda: drive_server(command, work, "/get-online-features", bodies, feast_features)


def _agree_with_the_first(folders):
    first, *others = folders
    for other in others:
        agree({name: folders[name] for name in (first, other)})


def live_read(options):
    contenders = [
        Contender(OURS, read_ours, before=publish),
        Contender(COLD, read_cold, before=publish),
        Contender(FEAST, read_feast, {}, prepare_feast, feast_python()),
    ]
    return race(contenders, live_data(), options, _agree_with_the_first)


def read_cold(data, work):
    return read_ours(data, work, rounds=1)


def read_busy(data, work):
    return read_ours(data, work, keys=1)


def live_http(options):
    contenders = [
        Contender(OURS, http_ours, before=publish),
        Contender(FEAST, http_feast, {}, prepare_feast, feast_python()),
    ]
    return race(contenders, live_data(), options, agree)


def busy_key(options):
    data = live_data(int(BUSY_EVENTS * options.scale))

    def check(folders):
        values = pq.read_table(data / "values.parquet", columns=_NAMES).to_pylist()
        for name, expected in {OURS: values[:20], BUSY: values[:1] * 20}.items():
            found = json.loads((folders[name] / "answers.json").read_text())
            np.testing.assert_allclose([[*row.values()] for row in found], [[*row.values()] for row in expected])

    contenders = [Contender(OURS, read_ours, before=publish), Contender(BUSY, read_busy, before=publish)]
    return race(contenders, data, options, check)


def _timed_pushes(push, newest, size):
    """Both are given the same pandas frames, of events that are new. `newest` gives a key's latest amount."""
    import pandas as pd

    def run():
        first, times = KEYS * EVENTS, []
        for number in range(_PUSHES[size]):
            place = np.arange(number * size, (number + 1) * size)
            at = pd.Timestamp.now("UTC").floor("s") + pd.Timedelta(seconds=number)  # Feast keeps whole seconds
            frame = pd.DataFrame({"id": first + place, "key": place % KEYS, "at": at, "known": at, "amount": place / 4})
            start = time.perf_counter()
            push(frame)
            times.append(time.perf_counter() - start)
        assert newest(int(frame.key.iloc[-1]), at) == frame.amount.iloc[-1]
        return {"seconds": statistics.median(times)}

    return run


def push_ours(data, work, size, online=None):
    publish(data, work, online)()
    store = open_store(work, online=online)

    def newest(key, at):
        return store.online("live").get({"key": key}, at + timedelta(seconds=1)).features["paid_max_6h"]

    return _timed_pushes(lambda frame: store.push("events", frame), newest, size)


def push_feast(data, work, size, online=None):
    store = _feast_store(data, work, online)

    def newest(key, _):
        return store.get_online_features(["events:amount"], [{"key": key}]).to_dict()["amount"][0]

    return _timed_pushes(lambda frame: store.push("feed", frame), newest, size)


def on_redis(data, work, size, push):
    def run():
        with _redis(work) as url:
            return globals()[push](data, work, size, url)()

    return run


@contextmanager
def _redis(work):
    """A server of the contender's own, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", work]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if "Ready to accept" in line)
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.terminate()


def push(options, size, redis=False):
    def contender(name, entrant, python):
        if redis:
            return Contender(name, on_redis, {"size": size, "push": entrant.__name__}, python=python)
        return Contender(name, entrant, {"size": size}, python=python)

    contenders = [contender(OURS, push_ours, sys.executable), contender(FEAST, push_feast, feast_python())]
    return race(contenders, live_data(), options)
