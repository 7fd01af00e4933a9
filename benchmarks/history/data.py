"""The input of the Lookup, Windows, Revised and Two hops workloads."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import dataset

ROWS, EVENTS, KEYS = 1_000_000, 10_000_000, 100_000
VALUES = ["a", "b", "c", "d"]
MAX_AGE_DAYS = 30
AGGREGATES, WINDOW_DAYS = ["count", "sum", "mean", "max"], [1, 7, 30, 90]
REVISED_SHARE, KEYS_PER_CATEGORY = 0.1, 100
_START, _YEAR = 1_767_225_600 * 10**6, 365 * 86_400 * 10**6


def history_data(scale: float, *, skewed_text: bool) -> Path:
    """Events are in no order. With `skewed_text`, keys are text, and one of them holds a tenth of the events."""

    def make(folder: Path) -> None:
        random = np.random.default_rng(1)
        rows, events, keys = (int(count * scale) for count in (ROWS, EVENTS, KEYS))

        def keyed(codes: np.ndarray, times: np.ndarray) -> dict:
            key = pa.array([f"customer-{code:07}" for code in range(keys)]).take(codes) if skewed_text else codes
            return {"key": key, "at": pa.array(_START + times, pa.timestamp("us", "UTC"))}

        codes = random.integers(keys, size=events)
        codes[random.random(events) < 0.1 * skewed_text] = 0
        # No two events share a time, since the peers break ties in different ways.
        times = random.permutation(events) * (_YEAR // events)
        values = {name: random.lognormal(3, 1, events) for name in VALUES}
        pq.write_table(pa.table(keyed(codes, times) | values), folder / "events.parquet")
        asking = keyed(random.integers(keys, size=rows), random.integers(_YEAR, size=rows))
        pq.write_table(pa.table({"id": np.arange(rows)} | asking), folder / "rows.parquet")
        pq.write_table(pa.table({"id": np.arange(rows)} | asking).slice(0, 1_000), folder / "earlier_rows.parquet")

    return dataset(f"history-{'text' if skewed_text else 'int'}-{scale}", make)


def revised_data(scale: float) -> Path:
    """The events of Windows, with an id. A tenth get a second state within 30 days: half corrected, half deleted."""
    windows = history_data(scale, skewed_text=False)

    def make(folder: Path) -> None:
        random, events = np.random.default_rng(2), _copy_rows(windows, folder).select(["key", "at", "a"])
        ids, times = np.arange(len(events)), events["at"].cast(pa.int64()).to_numpy()
        first = pa.table({"event": ids, **_columns(events), "loaded": events["at"], "gone": np.zeros(len(ids), bool)})
        chosen = random.choice(ids, int(len(ids) * REVISED_SHARE), replace=False)
        loaded = times[chosen] + random.integers(1, 30 * 86_400 * 10**6, len(chosen))
        changes = {"a": random.lognormal(3, 1, len(chosen)), "gone": random.random(len(chosen)) < 0.5}
        second = _columns(first.take(chosen)) | changes | {"loaded": pa.array(loaded, events["at"].type)}
        pq.write_table(pa.concat_tables([first, pa.table(second)]), folder / "events.parquet")

    return dataset(f"history-revised-{scale}", make)


def two_hops_data(scale: float) -> Path:
    """The input of Windows, and a table that puts its keys in categories of about a hundred."""
    windows = history_data(scale, skewed_text=False)

    def make(folder: Path) -> None:
        random, keys = np.random.default_rng(3), int(KEYS * scale)
        pq.write_table(_copy_rows(windows, folder), folder / "events.parquet")
        names = pa.array([f"category-{code:04}" for code in range(max(keys // KEYS_PER_CATEGORY, 1))])
        categories = names.take(random.integers(len(names), size=keys))
        pq.write_table(pa.table({"key": np.arange(keys), "category": categories}), folder / "categories.parquet")

    return dataset(f"history-two-hops-{scale}", make)


def _copy_rows(windows: Path, folder: Path) -> pa.Table:
    """Copy the rows of Windows into `folder`, and give its events."""
    for name in ("rows.parquet", "earlier_rows.parquet"):
        shutil.copy(windows / name, folder)
    return pq.read_table(windows / "events.parquet")


def _columns(table: pa.Table) -> dict:
    return dict(zip(table.column_names, table.columns, strict=True))


def definitions(data: Path, kind: str, rows: str = "rows") -> dict:
    lookups = {
        name: {"transform": "lookup", "input": f"events.{name}", "max_age": f"{MAX_AGE_DAYS}d"} for name in VALUES
    }
    windows = [f"{days}d" for days in WINDOW_DAYS]
    aggregates = {"w": {"transform": "aggregate", "input": "events.a", "agg": AGGREGATES, "window": windows}}
    features = lookups if kind == "lookup" else aggregates
    sources = {
        "rows": {"path": str(data / f"{rows}.parquet"), "time": "at"},
        "events": {"path": str(data / "events.parquet"), "key": "key", "time": "at"},
    }
    feeding = {}
    if kind == "revised":
        sources["events"] |= {"id": "event", "available": "loaded", "deleted": "gone"}
    if kind == "two hops":
        sources["categories"] = {"path": str(data / "categories.parquet"), "key": "key"}
        feeding["category"] = {"transform": "lookup", "input": "categories.category"}
        aggregates["w"]["by"] = "category"
    return {
        "sources": sources,
        "features": feeding | features,
        "training_sets": {"history": {"source": "rows", "keep": "id", "features": list(features)}},
    }
