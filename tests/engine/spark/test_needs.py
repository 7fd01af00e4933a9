"""Needs at the edges that the catalogue does not reach, and that a plug-in may."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore.build.job import start_job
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
        got = job.cluster.open(job, [job.frame_of(key)], {}).answer(needs, reads)
        assert got == job.open([key], {}).answer(needs, reads)
    values = np.concatenate([pq.read_table(path)["x"].drop_null() for path in (data / "rows").iterdir()])
    assert got[0] == np.quantile(values, shares).tolist()
    assert datetime(2026, 1, 1, tzinfo=UTC) < got[3] < got[4]


def test_shifting_a_column_shifts_its_means_and_equal_keys_meet(engines, tmp_path):
    random = np.random.default_rng(0)
    group, small = random.integers(3, size=4_000), random.integers(10, size=4_000)
    rows = pa.table(
        {
            "x": 1e15 + small + group,
            "key": np.where(group == 0, random.choice([0.0, -0.0], 4_000), group),
            "tags": pa.array([["a", None], ["b", None], [], [""], None]).take(small % 5),
        }
    )
    (folder := tmp_path / "shifted").mkdir()
    for number in range(4):
        pq.write_table(rows[number * 1_000 : (number + 1) * 1_000], folder / f"{number}.parquet")
    engines.sources = {"rows": {"path": str(folder)}}
    features = {agg: {"transform": "group", "input": "rows.x", "by": "rows.key", "agg": agg} for agg in ("mean", "std")}
    engines.define(features | {"z": {"transform": "standardize", "input": "rows.x"}}, split="none")
    built, shifted = engines.agree().to_arrow(), small + group
    members = [shifted[group == each] for each in range(3)]
    assert built["mean"].to_pylist() == [1e15 + members[each].mean() for each in group]
    assert built["std"].to_pylist() == pytest.approx([members[each].std(ddof=1) for each in group])
    centre = 1e15 + shifted.mean()
    assert built["z"].to_numpy() == pytest.approx((rows["x"].to_numpy() - centre) / shifted.std())
    engines.define(features=["rows.key"], split="none", drop={"duplicates": ["key", "tags"]})
    assert engines.agree().rows == {"train": 15}
