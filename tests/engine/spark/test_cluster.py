"""What goes wrong on a cluster."""

import sys

import psutil
import pytest

from featurestore import FeatureStore
from featurestore.errors import StoreError

Z = {"z": {"transform": "standardize", "input": "rows.x"}}


def executors():
    """Those that descend from this process."""
    found = []
    for child in psutil.Process().children(recursive=True):
        try:
            found += [child] if any("CoarseGrainedExecutorBackend" in word for word in child.cmdline()) else []
        except psutil.Error:
            continue
    return found


@pytest.mark.slow
def test_a_build_survives_the_loss_of_an_executor(engines, tmp_path, monkeypatch):
    """The function ends its own executor the first time that a task calls it, which is after the join's shuffle."""
    (tmp_path / "spark_test_saboteur.py").write_text(f"""
import os, psutil

def same(x):
    for parent in psutil.Process().parents():
        if parent.pid in {[each.pid for each in executors()]} and not os.path.exists({str(tmp_path / "lost")!r}):
            with open({str(tmp_path / "lost")!r}, "w") as file:
                file.write(str(parent.pid))
            parent.kill()
    return x
""")
    monkeypatch.syspath_prepend(tmp_path)
    features = {
        "spent": {"transform": "aggregate", "input": "events.amount", "agg": "sum"},
        "same": {"transform": "python", "input": "spent", "function": "spark_test_saboteur:same", "type": "float"},
        "scaled": {"transform": "robust_scale", "input": "same"},
    }
    engines.define(features, label="y")
    engines.agree()
    assert int((tmp_path / "lost").read_text()) not in [each.pid for each in executors()]


@pytest.mark.slow
def test_an_executor_that_cannot_see_the_store_or_has_another_release_is_refused(spark, store, monkeypatch):
    from featurestore.engine.spark import tasks
    from featurestore.settings import Settings

    with pytest.raises(StoreError, match=r"an executor cannot see .* shared file system"):
        tasks.Tasks(spark, Settings(store.path), None).map(lambda task, item: item, [1])
    monkeypatch.setattr(tasks, "releases", lambda: {"featurestore": "0.0.1"})
    with pytest.raises(StoreError, match="Install the same on all"):
        tasks.Tasks(spark, Settings(store.path), None).map(lambda task, item: item, [1])


@pytest.fixture
def on_spark(store, define):
    """A store whose set is registered but not built."""
    define("x\n1\n2\n", Z)
    return lambda **settings: FeatureStore(store.path, engine="spark", **settings)


def test_missing_pyspark_gets_the_remedy_and_no_local_build(on_spark, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", None)
    with pytest.raises(StoreError, match=r"pip install 'pyspark>=4.3'"):
        on_spark(spark_master="local[1]").build("t")
    assert on_spark().list("builds") == []


def test_missing_java_or_master_gets_the_remedy(on_spark, monkeypatch, tmp_path):
    monkeypatch.setattr(pytest.importorskip("pyspark.sql").SparkSession, "getActiveSession", lambda: None)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(StoreError, match="Install Java 17"):
        on_spark(spark_master="local[1]").build("t")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "java").touch(0o755)
    with pytest.raises(StoreError, match="Set 'spark_master'"):
        on_spark().build("t")
