"""The input of the Lookup and Windows workloads."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import dataset

ROWS, EVENTS, KEYS = 1_000_000, 10_000_000, 100_000
VALUES = ["a", "b", "c", "d"]
MAX_AGE_DAYS = 30
AGGREGATES, WINDOW_DAYS = ["count", "sum", "mean", "max"], [1, 7, 30, 90]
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


def definitions(data: Path, kind: str, rows: str = "rows") -> dict:
    lookups = {
        name: {"transform": "lookup", "input": f"events.{name}", "max_age": f"{MAX_AGE_DAYS}d"} for name in VALUES
    }
    windows = [f"{days}d" for days in WINDOW_DAYS]
    aggregates = {"w": {"transform": "aggregate", "input": "events.a", "agg": AGGREGATES, "window": windows}}
    features = lookups if kind == "lookup" else aggregates
    return {
        "sources": {
            "rows": {"path": str(data / f"{rows}.parquet"), "time": "at"},
            "events": {"path": str(data / "events.parquet"), "key": "key", "time": "at"},
        },
        "features": features,
        "training_sets": {"history": {"source": "rows", "keep": "id", "features": list(features)}},
    }
