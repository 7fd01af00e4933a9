"""Each workload at one and at four times its size, from an empty store."""

from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from benchmarks.common import OURS, assert_same, open_store, result_in
from benchmarks.harness import Contender, race
from benchmarks.history import data as history
from benchmarks.spark import peers
from benchmarks.spark.cluster import measured, start
from benchmarks.table import data as wide

PEER = "PySpark by hand"
# Near the least that Spark allows. A JVM fills whatever it is given, so only a tight heap shows what a driver needs.
OUR_DRIVER_HEAP = "480m"


def build(data, work, name):
    store = open_store(work, spark=(spark := start(OUR_DRIVER_HEAP)))

    def run():
        store.register(wide.definitions(data) if name == "table" else history.definitions(data, "windows"))
        store.build(name)

    return measured(spark, run)


def table(options):
    contenders = [Contender(OURS, build, {"name": "table"}), Contender(PEER, peers.table)]
    return _at_two_sizes(contenders, lambda scale: wide.table_data(int(wide.ROWS * scale)), options, _tables_agree)


def windows(options):
    contenders = [Contender(OURS, build, {"name": "history"}), Contender(PEER, peers.windows)]
    return _at_two_sizes(
        contenders, lambda scale: history.history_data(scale, skewed_text=False), options, _windows_agree
    )


def _at_two_sizes(contenders, data_at, options, agree):
    return {
        f"{name}, {times}x the rows": results
        for times, repeats in ((1, options.repeats), (4, 1))
        for name, results in race(
            contenders, data_at(options.scale * times), replace(options, repeats=repeats), agree
        ).items()
    }


def _tables_agree(folders):
    """Columns that rest on the peer's approximate quantiles need agree only as closely as those allow."""
    ours, theirs = result_in(folders[OURS]), result_in(folders[PEER])
    order = pc.sort_indices(theirs["position"])
    for column in ours.column_names[1:]:
        # Folds differ between contenders, and so does the mean of a group that has only NULLs.
        rows = pc.equal(ours["_split"], "test") if column.endswith("_target") else ours[column].is_valid()
        got, want = theirs.select([column]).take(order).filter(rows), ours.select([column]).filter(rows)
        if column.endswith("_bin"):
            assert np.mean(got[0].to_numpy() != want[0].to_numpy()) < 2 * wide.BINS * peers.RANK_ERROR, column
        else:
            assert_same(PEER, got, want, [column], 10 * peers.RANK_ERROR if column.endswith(("_z", "_log")) else 1e-7)


def _windows_agree(folders):
    ours = result_in(folders[OURS])
    assert_same(PEER, result_in(folders[PEER]).sort_by("id"), ours, ours.column_names[1:], tolerance=1e-6)
