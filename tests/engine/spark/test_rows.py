"""Both engines choose the same rows, put them on the same sides, and refuse in the same words."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from featurestore import limits
from featurestore.errors import DataError

pytestmark = pytest.mark.slow

# It differs unless the train rows and their folds are the same.
RISK = {"risk": {"transform": "target_encode", "input": "rows.city"}}
Z = {"z": {"transform": "standardize", "input": "rows.x"}}


def test_every_kind_of_split_agrees(engines):
    for split in (
        {"column": "part"},
        {"method": "random", "by": ["user", "city"], "seed": 3},
        {"method": "random", "stratify": True, "validation": 0.15},
        {"method": "random", "stratify": True, "by": "user"},
        {"method": "time", "test": "2026-03-01", "validation": 0.2},
    ):
        engines.define(RISK, label="y", where="rows.n > -15", split=split)
        assert len(engines.agree().rows) > 1


def test_drops_agree(engines):
    drop = {"duplicates": ["user", "city", "kind"], "missing": True, "outliers": {"method": "std", "factor": 2}}
    engines.define(Z, label="kind", where="rows.n != 0", split={"method": "random", "stratify": True}, drop=drop)
    assert all(count < 0 for count in engines.agree().stored.manifest.row_changes.values())


def test_steps_on_the_driver_agree_say_so_and_have_a_limit(engines, caplog, monkeypatch):
    settings = {"label": "y", "features": ["rows.z", "rows.n"], "select": {"method": "anova", "k": 1}}
    engines.define(**settings, resample="random_under")
    with caplog.at_level("INFO", "featurestore"):
        engines.agree()
    assert {"`select` runs on the driver alone.", "`resample` runs on the driver alone."} <= set(caplog.messages)
    monkeypatch.setattr(limits, "SPARK_DRIVER_VALUES", 1_000)
    engines.define(**settings)
    with pytest.raises(DataError, match=r"`select` runs on the driver alone.*limit of 1,000"):
        engines.spark.build("t")


def test_an_edit_computes_only_its_column_and_a_pin_reads_its_own_source(engines):
    engines.define(Z, label="y")
    engines.spark.build("t")
    engines.define(Z | {"log": {"transform": "log", "input": "rows.x"}}, label="y")
    assert engines.agree().result.columns_reused == 2
    engines.sources["rows"]["types"] = {"n": "float"}
    engines.define(Z, label="y", features=["z@1", "rows.n"])
    engines.agree()


def test_failed_checks_name_the_same_rows(engines):
    engines.sources["rows"]["checks"] = {"id": {"max": 5_998, "unique": True}, "code": {"unique": True}}
    engines.define(Z)
    assert "rows.id is above 5998 in 3,001 rows of 9,000 (33.3%): row 5999 has 5999, row 6000" in engines.refusal()


def test_refusals_from_executors_keep_their_words(engines, tmp_path):
    engines.define(Z, label="y", split={"column": "kind"})
    assert "must hold train, validation or test" in engines.refusal()

    engines.sources["other"] = {"path": str(path := tmp_path / "other.parquet"), "key": "user", "time": "at"}
    times = pa.array([1, None, None, None], pa.timestamp("us"))
    pq.write_table(pa.table({"user": [1, 2, 3, 4], "at": times, "v": [1, 2, 3, 4]}), path)
    engines.define(features=["other.v"])
    assert "3 rows with no `time`" in engines.refusal()
    pq.write_table(pa.table({"user": [-1], "at": times[:1], "v": [1]}), path)
    assert "no row's key is in the source" in engines.refusal()
