"""What users do with a build, beside the usual way by hand. The peers start from the same table in one Parquet file."""

import json
import time

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.common import OURS, assert_same, open_store
from benchmarks.harness import Contender, race
from benchmarks.table import peers
from benchmarks.table.data import table_data
from benchmarks.table.workloads import build

ROWS = 1_000_000
# Folds differ between contenders, and so does the mean of a group that has only NULLs.
_FITTED_ALIKE = [name for name in peers.SCIKIT_LEARN_NAMES if not name.endswith(("_mean", "_target"))]


def built(data, work, **_):
    def run():
        build(data, work)()
        open_store(work).fetch("table").write(work / "table.parquet")

    return run


def keeping(work, compute, save):
    """Times `compute`, and then saves its result to be compared."""

    def run():
        start, result = time.perf_counter(), compute()
        seconds = time.perf_counter() - start
        (work / "answers.json").write_text(json.dumps(save(result)))
        return {"seconds": seconds}

    return run


def _sums(frame):
    return frame[_FITTED_ALIKE].sum().tolist()


def our_frame(data, work):
    store = open_store(work)
    return keeping(work, lambda: store.fetch("table").xy("train")[0], _sums)


def pandas_frame(data, work):
    import pandas as pd

    return keeping(work, lambda: pd.read_parquet(work / "table.parquet", filters=[("_split", "=", "train")]), _sums)


def our_export(data, work, name):
    store = open_store(work)
    return lambda: store.fetch("table").write(work / name)


def polars_export(data, work, name):
    import polars as pl

    rows = pl.scan_parquet(work / "table.parquet")
    return lambda: (
        rows.sink_csv(work / name) if name.endswith("csv") else rows.sink_parquet(work / name, compression="snappy")
    )


def our_transform(data, work):
    import pandas as pd

    store, rows = open_store(work), pd.read_parquet(data / "rows.parquet")
    return keeping(work, lambda: store.transform("table", rows), _sums)


def scikit_learn_transform(data, work):
    import pandas as pd

    rows = pd.read_parquet(data / "rows.parquet")
    steps = peers.scikit_learn_steps().fit(train := rows[rows["part"] == "train"], train["y"])
    return keeping(
        work, lambda: steps.transform(rows), lambda X: _sums(pd.DataFrame(X, columns=peers.SCIKIT_LEARN_NAMES))
    )


_STATISTICS = ["missing", "distinct", "mean", "std", "min", "median", "max", "skew", "kurtosis"]


def our_profile(data, work):
    import featurestore.analysis.profile  # noqa: F401

    def save(found):
        by_name = {row["column"]: row for row in found.to_json()["table"]}
        return [[by_name[name][each] for each in _STATISTICS] for name in _FITTED_ALIKE]

    store = open_store(work)
    return keeping(work, lambda: store.profile("table"), save)


def polars_profile(data, work):
    import polars as pl

    def statistics(x):
        low, high = x.quantile(0.25, "linear"), x.quantile(0.75, "linear")
        outliers = (~x.is_between(low - 1.5 * (high - low), high + 1.5 * (high - low))).sum()
        plain = [x.null_count(), x.drop_nulls().n_unique(), x.mean(), x.std(), x.min(), x.median(), x.max()]
        return pl.concat_list(
            each.cast(float) for each in [*plain, x.skew(bias=False), x.kurtosis(bias=False), outliers]
        )

    def compute():
        rows = pl.read_parquet(work / "table.parquet").filter(_split="train").drop("_split")
        return rows.select(statistics(pl.col(name)).alias(name) for name in rows.columns), rows.n_unique()

    return keeping(work, compute, lambda found: [found[0][name][0].to_list()[:-1] for name in _FITTED_ALIKE])


def _same_answers(folders):
    ours, theirs = (json.loads((folder / "answers.json").read_text()) for folder in folders.values())
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def _same_files(folders):
    files = [next(folder.glob("out.*")) for folder in folders.values()]
    ours, theirs = (pyarrow.csv.read_csv(file) if file.suffix == ".csv" else pq.read_table(file) for file in files)
    assert_same("Polars", theirs, ours, ours.column_names[1:])


# For each, our call, the peer's name and call, their arguments, and how their results are compared.
CALLS = {
    "xy": (our_frame, "pandas", pandas_frame, {}, _same_answers),
    "write-parquet": (our_export, "Polars", polars_export, {"name": "out.parquet"}, _same_files),
    "write-csv": (our_export, "Polars", polars_export, {"name": "out.csv"}, _same_files),
    "transform": (our_transform, "scikit-learn", scikit_learn_transform, {}, _same_answers),
    "profile": (our_profile, "Polars by hand", polars_profile, {}, _same_answers),
}


def call(options, name):
    ours, peer, theirs, arguments, agree = CALLS[name]
    contenders = [Contender(OURS, ours, arguments, built), Contender(peer, theirs, arguments, built)]
    return race(contenders, table_data(int(ROWS * options.scale)), options, agree)
