"""Inputs of other shapes than Table's: wide, deep, and with a million categories. The peer is Polars, by hand."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, dataset, race

PEER, DEPTH = "Polars by hand", 30
# The rows, the columns of numbers and the distinct words of each.
SIZES = {
    "wide-500": (20_000, 500, 0),
    "wide-2000": (20_000, 2_000, 0),
    "deep": (2_000_000, 1, 0),
    "million": (5_000_000, 1, 1_000_000),
}


def features_for(shape, columns):
    if shape == "wide":
        return {f"{name}_z": {"transform": "standardize", "input": f"rows.{name}"} for name in columns}
    if shape == "deep":
        inputs = ["rows.x0", *(f"step{n}" for n in range(DEPTH - 1))]
        kinds = [{"transform": "min_max"}, {"transform": "log", "offset": 1}]
        return {f"step{n}": {"input": name} | kinds[n % 2] for n, name in enumerate(inputs)}
    return {
        "mean": {"transform": "group", "input": "rows.x0", "by": "rows.word"},
        "count": {"transform": "count_encode", "input": "rows.word"},
    }


def definitions(data, shape, **set_settings):
    features = features_for(shape, [name for name in pq.read_schema(data / "rows.parquet").names if name != "y"])
    shown = list(features)[-1:] if shape == "deep" else list(features)
    return {
        "sources": {"rows": {"path": str(data / "rows.parquet")}},
        "features": features,
        "training_sets": {"t": {"source": "rows", "features": shown, **set_settings}},
    }


def ours(data, work, shape, **settings):
    store, defined = open_store(work, **settings), definitions(data, shape)

    def run():
        store.register(defined)
        store.build("t")

    return run


def polars(data, work, shape):
    import polars as pl

    def run():
        rows, x, every = pl.read_parquet(data / "rows.parquet").drop("y"), pl.col("x0"), pl.all()
        if shape == "wide":
            out = rows.select(((every - every.mean()) / every.std(ddof=0)).name.suffix("_z"))
        elif shape == "deep":
            for _ in range(DEPTH // 2):
                rows = rows.select(((x - x.min()) / (x.max() - x.min())).log1p())
            out = rows.rename({"x0": f"step{DEPTH - 1}"})
        else:
            fitted = rows.group_by("word").agg(count=pl.len(), mean=x.mean())
            fitted.write_parquet(work / "fitted.parquet", compression="snappy")
            out = rows.join(fitted, on="word", how="left", maintain_order="left").select("count", "mean")
        out.write_parquet(work / "out.parquet", compression="snappy")

    return run


def agree(folders):
    theirs = result_in(folders[PEER])
    assert_same(PEER, theirs, result_in(folders[OURS]), theirs.column_names)


def shape_data(name, scale):
    rows, columns, words = SIZES[name]
    rows = max(int(rows * scale), 100)

    def make(folder):
        random = np.random.default_rng(2)
        table = {f"x{n}": random.lognormal(size=rows) for n in range(columns)}
        if words:
            table["word"] = pa.array([f"user-{n}" for n in range(words)]).take(random.integers(words, size=rows))
        pq.write_table(pa.table(table | {"y": random.integers(2, size=rows)}), folder / "rows.parquet")

    return dataset(f"{name}-of-{rows}", make)


def shape(options, name):
    kind = {"shape": name.partition("-")[0]}
    contenders = [Contender(OURS, ours, kind), Contender(PEER, polars, kind)]
    return race(contenders, shape_data(name, options.scale), options, agree)
