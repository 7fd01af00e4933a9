"""A build on thousands of small CSV files, and the same build after one more arrives."""

import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, dataset, race

FILES, ROWS_PER_FILE = 3_000, 100
OUTPUTS = ["amount_z", "unit_price"]


def _write(path, number):
    random = np.random.default_rng(number)
    columns = {
        "id": number * ROWS_PER_FILE + np.arange(ROWS_PER_FILE),
        "day": pa.array(np.full(ROWS_PER_FILE, np.datetime64("2015-01-01") + number)),
        "shop": [f"shop{code}" for code in random.integers(50, size=ROWS_PER_FILE)],
        "amount": random.lognormal(3, 1, ROWS_PER_FILE).round(2),
        "items": random.integers(1, 9, ROWS_PER_FILE),
    }
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def _files(options):
    count = max(int(FILES * options.scale), 10)

    def make(folder):
        for number in range(count):
            _write(folder / f"part-{number:05}.csv", number)

    return dataset(f"small-files-{count}", make)


def _definitions(folder):
    return {
        "sources": {"sales": {"path": str(folder / "*.csv")}},
        "features": {
            "amount_z": {"transform": "standardize", "input": "sales.amount"},
            "unit_price": {"transform": "formula", "expr": "sales.amount / sales.items"},
        },
        "training_sets": {"all": {"source": "sales", "features": OUTPUTS}},
    }


def ours(data, work):
    store = open_store(work, tracking="off")

    def run():
        store.register(_definitions(data))
        store.build("all")

    return run


def ours_after_one_more(data, work):
    """All but the last file have been built on before the clock starts."""
    *known, last = sorted(data.glob("*.csv"))
    (folder := work / "files").mkdir()
    for path in known:
        shutil.copy(path, folder)
    time.sleep(2.1)  # as yesterday's files would be, they are old enough for their times to vouch for them
    store = open_store(work, tracking="off")
    store.register(_definitions(folder))
    store.build("all")
    shutil.copy(last, folder)
    return lambda: store.build("all")


def polars(data, work):
    import polars as pl

    amount = pl.col("amount")
    features = {"amount_z": (amount - amount.mean()) / amount.std(ddof=0), "unit_price": amount / pl.col("items")}
    return lambda: pl.scan_csv(data / "*.csv").select(**features).collect().write_parquet(work / "out.parquet")


def agree(folders):
    mine, theirs = map(result_in, folders.values())
    assert_same(OURS, mine, theirs, OUTPUTS)


def small_files(options):
    return race([Contender(OURS, ours), Contender("Polars", polars)], _files(options), options, agree)


def one_more_file(options):
    contenders = [Contender(OURS, ours_after_one_more), Contender("Polars, run again", polars)]
    return race(contenders, _files(options), options, agree)
