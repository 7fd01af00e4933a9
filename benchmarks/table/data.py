"""The Table workload's input, and what every contender must make of it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import dataset

ROWS = 5_000_000
NUMBERS = [f"n{number}" for number in range(12)]
SCALED, LOGGED, BINNED = NUMBERS[:6], NUMBERS[6:9], NUMBERS[9:]
SMALL = {"s0": 3, "s1": 5, "s2": 8}
LARGE = {"c0": 200, "c1": 5_000, "c2": 100_000}
BINS, FOLDS, SMOOTHING = 10, 5, 20.0
# The column whose mean each large category is encoded with.
MEASURE = "n0"
_ROWS_PER_GROUP = 1_000_000


def table_data(rows: int) -> Path:
    def make(folder: Path) -> None:
        random = np.random.default_rng(0)
        chunks = (_rows(random, min(_ROWS_PER_GROUP, rows - start)) for start in range(0, rows, _ROWS_PER_GROUP))
        with pq.ParquetWriter(folder / "rows.parquet", _rows(random, 1).schema) as writer:
            for chunk in chunks:
                writer.write_table(chunk)

    return dataset(f"table-{rows}", make)


def _rows(random: np.random.Generator, count: int) -> pa.Table:
    def words(names: list[str], codes: np.ndarray) -> pa.Array:
        return pa.array(names).take(codes)

    columns = {name: pa.array(random.lognormal(1, 0.8, count), mask=random.random(count) < 0.03) for name in NUMBERS}
    for name, size in (SMALL | LARGE).items():
        columns[name] = words([f"v{code}" for code in range(size)], random.integers(size, size=count))
    columns["part"] = words(["train", "test"], (random.random(count) < 0.2).astype(int))
    return pa.table(columns | {"y": (random.random(count) < 0.3).astype(np.int64)})


def definitions(data: Path, *, log_offset: int = 1) -> dict:
    """`log_offset` is what the Edit workload changes, in one feature."""
    features: dict[str, dict] = {}
    for name in NUMBERS:
        features[f"{name}_filled"] = {"transform": "impute", "input": f"rows.{name}", "strategy": "median"}
    for name in SCALED:
        features[f"{name}_z"] = {"transform": "standardize", "input": f"{name}_filled"}
    for name in LOGGED:
        offset = log_offset if name == LOGGED[0] else 1
        features[f"{name}_log"] = {"transform": "log", "input": f"{name}_filled", "offset": offset}
    for name in BINNED:
        features[f"{name}_bin"] = {"transform": "bin", "input": f"{name}_filled", "method": "quantile", "bins": BINS}
    for name in SMALL:
        features[f"{name}_is"] = {"transform": "one_hot", "input": f"rows.{name}"}
    for name in LARGE:
        features[f"{name}_count"] = {"transform": "count_encode", "input": f"rows.{name}"}
        features[f"{name}_target"] = {"transform": "target_encode", "input": f"rows.{name}", "smoothing": SMOOTHING}
        features[f"{name}_mean"] = {"transform": "group", "input": f"rows.{MEASURE}", "by": f"rows.{name}"}
    shown = [name for name in features if not name.endswith("_filled")]
    return {
        "sources": {"rows": {"path": str(data / "rows.parquet")}},
        "features": features,
        "training_sets": {"table": {"source": "rows", "label": "y", "split": {"column": "part"}, "features": shown}},
    }
