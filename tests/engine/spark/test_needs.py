"""Needs at the edges that the catalogue does not reach, and that a plug-in may."""

from datetime import UTC, datetime

import numpy as np
import pyarrow.parquet as pq
import pytest

from featurestore.build.job import open_locally, start_job
from featurestore.expr.nodes import column
from featurestore.transforms.needs import Grouped, Quantiles, Stat

pytestmark = pytest.mark.slow


def test_quantiles_are_exact_and_times_and_cut_groups_agree(engines, data):
    engines.define(features=["rows.x"])
    backend = engines.spark._backend
    with start_job(backend) as job:
        job.load([key := backend.registry.versions.find("rows", "source").key])
        x, n, at, day, code = (
            column(f"{key.short}.{name}", job.snapshot_of(key).columns[name])
            for name in ("x", "n", "at", "day", "code")
        )
        shares, reads = tuple(np.linspace(0, 1, 998)), [x, n, at, day, code]
        needs = [
            Quantiles(x, shares),
            Quantiles(n, shares),
            Stat("median", day),
            Stat("mean", at),
            Stat("max", at),
            Stat("count_distinct", code),
            Grouped({"code": code}, {"last": Stat("max", day), "total": Stat("sum", n)}, most=4),
            Grouped({"day": day}, {"middle": Stat("median", at)}, most=9),
        ]
        got = job.cluster.open(job, [key], {}, []).answer(needs, reads)
        assert got == open_locally(job, [key], {}, []).answer(needs, reads)
    values = np.concatenate([pq.read_table(path)["x"].drop_null() for path in (data / "rows").iterdir()])
    assert got[0] == np.quantile(values, shares).tolist()
    assert datetime(2026, 1, 1, tzinfo=UTC) < got[3] < got[4]
