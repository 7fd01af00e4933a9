"""The Transforms workload's input: a column of each kind that some transform needs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import dataset

COLOURS = ["amber", "blue", "green", "grey", "pink", "red", "teal", "white"]
CLUSTERS = 5
POINT = ["p0", "p1", "p2", "p3"]


def transforms_data(rows: int) -> Path:
    return dataset(f"transform-inputs-{rows}", lambda folder: pq.write_table(_rows(rows), folder / "rows.parquet"))


def _rows(count: int) -> pa.Table:
    """Clusters, steps and the cities' effects are distinct, so that fits on other samples or folds still agree."""
    random = np.random.default_rng(0)

    def colours() -> pa.Array:
        return pa.array(COLOURS).take(random.integers(len(COLOURS), size=count))

    cities = min(count // 100, 5_000)
    city, cluster = random.integers(cities, size=count), random.integers(CLUSTERS, size=count)
    centres = np.array([np.roll(np.arange(CLUSTERS), shift) for shift in range(len(POINT))]) * 30.0
    serial = pa.array(random.integers(10**6, size=count)).cast(pa.string())
    return pa.table(
        {
            "amount": random.lognormal(1, 0.8, count),
            "change": random.gamma(4, 1, count) - 3,
            "gappy": pa.array(random.lognormal(1, 0.8, count), mask=random.random(count) < 0.05),
            **{name: centre[cluster] + random.normal(size=count) for name, centre in zip(POINT, centres, strict=True)},
            "colour": colours(),
            "city": pa.array([f"city {number}" for number in range(cities)]).take(city),
            "tags": pc.binary_join_element_wise(colours(), colours(), colours(), "|"),
            "code": pc.binary_join_element_wise(colours(), serial, "-"),
            "at": pa.array(random.integers(1_500_000_000, 1_800_000_000, count) * 10**6, pa.timestamp("us", "UTC")),
            "hour": random.integers(24, size=count),
            "price": random.random(cities)[city] + random.normal(0, 0.05, count),
            "vector": pa.FixedSizeListArray.from_arrays(random.random(4 * count), 4).cast(pa.list_(pa.float64())),
            "step": cluster + random.normal(0, 0.1, count),
        }
    )
