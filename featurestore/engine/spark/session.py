"""Finding or starting a Spark session."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from featurestore.errors import StoreError, missing_package

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_OLDEST_RELEASE = (4, 3)
_REQUIREMENT = "pyspark>=4.3"
# A session that lives on this machine has no reason to listen to others.
_PRIVATE = {"spark.driver.host": "127.0.0.1", "spark.driver.bindAddress": "127.0.0.1", "spark.ui.enabled": "false"}


def open_session(given: SparkSession | None, master: str | None) -> SparkSession:
    """The session that was given, else the one that is running, else a new one."""
    try:
        import pyspark
        from pyspark.sql import SparkSession
    except ImportError:
        raise missing_package("the Spark engine", _REQUIREMENT) from None
    if tuple(map(int, pyspark.__version__.split(".")[:2])) < _OLDEST_RELEASE:
        raise StoreError(f"PySpark {pyspark.__version__} is too old. Run `pip install '{_REQUIREMENT}'`.")
    session = given or SparkSession.getActiveSession() or _start(master)
    if not isinstance(session, SparkSession) or type(session).__module__.startswith("pyspark.sql.connect"):
        raise StoreError("`spark` must be a SparkSession whose driver is this process. Spark Connect is not one.")
    if given is None and master and (running := session.sparkContext.master) != master:
        raise StoreError(
            f"the setting 'spark_master' is {master}, but this process has a session on {running}. "
            "Stop it, or pass it as `FeatureStore(spark=session)`."
        )
    return session


def _start(master: str | None) -> SparkSession:
    from pyspark.sql import SparkSession

    home = os.environ.get("JAVA_HOME")
    if not shutil.which("java", path=f"{home}/bin" if home else None):
        raise StoreError(
            f"Spark needs Java, and there is none in {'JAVA_HOME' if home else 'PATH'}. "
            "Install Java 17 or later, and put it on PATH or set JAVA_HOME."
        )
    if not master and "PYSPARK_GATEWAY_PORT" not in os.environ:  # spark-submit has chosen one
        raise StoreError("the engine is spark, but no cluster is named. Set 'spark_master', or try it on local[*].")
    builder = SparkSession.builder.appName("featurestore").config("spark.ui.showConsoleProgress", "false")
    builder = builder.config("spark.log.level", "OFF")  # a refusal would be printed as a stack trace for each attempt
    if master:
        builder = builder.master(master)
    if is_local := bool(master and master.startswith("local")):
        builder = builder.config(map=dict(_PRIVATE))
    try:
        with _on_loopback() if is_local else nullcontext():
            session = builder.getOrCreate()
    except Exception as error:
        reason = str(getattr(error, "java_exception", error)).partition("\n")[0].rstrip(".")
        raise StoreError(
            f"Spark did not start: {reason}. Check 'spark_master', and that Java is 17 or later."
        ) from None
    if is_local and "PYSPARK_PYTHON" not in os.environ:
        session.sparkContext.pythonExec = sys.executable
    return session


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Keep Java, as it starts, from looking up this machine's name, which may fail. It reads only the environment."""
    was_set = "SPARK_LOCAL_IP" in os.environ
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    try:
        yield
    finally:
        if not was_set:
            del os.environ["SPARK_LOCAL_IP"]
