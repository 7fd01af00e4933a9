"""Daily and Thirty days: the input of Windows as a file for each day, for events and for rows, and then more days."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, dataset, race
from benchmarks.history import peers
from benchmarks.history.data import EVENTS, KEYS, ROWS, VALUES, definitions

YEAR, MONTH = 365, 30
FIRST = f"{OURS}, the first build"
_SOURCES = ("events", "rows")
_START, _DAY = 1_767_225_600 * 10**6, 86_400 * 10**6
# The store reads a file that is younger than this again, since its times cannot yet vouch for it.
_SECONDS_TO_SETTLE = 2.1


def daily_data(scale: float) -> Path:
    """A year and a month of files, such as `events-000.parquet`. Within a day, events and rows are in no order."""

    def make(folder: Path) -> None:
        random, keys = np.random.default_rng(4), int(KEYS * scale)
        rows, events = (max(int(count * scale) // YEAR, 1) for count in (ROWS, EVENTS))

        def keyed(day: int, times: np.ndarray) -> dict:
            at = pa.array(_START + day * _DAY + times, pa.timestamp("us", "UTC"))
            return {"key": random.integers(keys, size=len(times)), "at": at}

        for day in range(YEAR + MONTH):
            values = {name: random.lognormal(3, 1, events) for name in VALUES}
            happened = keyed(day, random.permutation(events) * (_DAY // events))
            pq.write_table(pa.table(happened | values), folder / f"events-{day:03}.parquet")
            asking = {"id": np.arange(day * rows, (day + 1) * rows)} | keyed(day, random.integers(_DAY, size=rows))
            pq.write_table(pa.table(asking), folder / f"rows-{day:03}.parquet")

    return dataset(f"daily-{scale}", make)


def _deliver(data: Path, work: Path, days: range) -> None:
    for name in _SOURCES:
        (work / name).mkdir(exist_ok=True)
        for day in days:
            os.link(data / f"{name}-{day:03}.parquet", work / name / f"{day:03}.parquet")


def _register(store, data: Path, work: Path) -> None:
    described = definitions(data, "windows")
    for name in _SOURCES:
        described["sources"][name]["path"] = str(work / name)
    store.register(described)


def build_year(data, work, days=YEAR):
    store = open_store(work)
    _deliver(data, work, range(days))
    time.sleep(_SECONDS_TO_SETTLE)

    def run():
        _register(store, data, work)
        store.build("history")

    return run


def build_next_day(data, work):
    store = open_store(work)
    _deliver(data, work, range(YEAR, YEAR + 1))
    return lambda: store.build("history")


def duckdb_again(data, work):
    _deliver(data, work, range(YEAR + 1))
    return peers.duckdb_windows(work, work, files="/*.parquet")


def build_month(data, work):
    store = open_store(work)

    def run():
        start = time.perf_counter()
        for day in range(YEAR, YEAR + MONTH):
            _deliver(data, work, range(day, day + 1))
            built = store.build("history")
        seconds = time.perf_counter() - start
        table = {file for files in store.fetch(built.build).stored.manifest.groups for file in files}
        data_bytes = sum(_bytes_in(work / name) for name in _SOURCES) + sum(file.size for file in table)
        return {"seconds": seconds, "store_gb": _bytes_in(store.path) / 1e9, "data_gb": data_bytes / 1e9}

    return run


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _agree(folders):
    ours = result_in(folders[OURS])
    for name in folders.keys() - {OURS}:
        assert_same(name, result_in(folders[name]).sort_by("id"), ours, ours.column_names[1:], tolerance=1e-6)


def daily(options):
    contenders = [
        Contender(OURS, build_next_day, before=build_year),
        Contender(FIRST, build_year, {"days": YEAR + 1}),
        Contender("DuckDB range join, run again", duckdb_again),
    ]
    return race(contenders, daily_data(options.scale), options, _agree)


def thirty_days(options):
    """The last of the thirty builds is checked against a first build of the same files."""
    contenders = [Contender(OURS, build_month, before=build_year), Contender(FIRST, build_year, {"days": YEAR + MONTH})]
    return {OURS: race(contenders, daily_data(options.scale), replace(options, repeats=1), _agree)[OURS]}
