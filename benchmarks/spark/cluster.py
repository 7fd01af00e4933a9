"""The session that every contender gets, and its driver's memory."""

import os
from pathlib import Path

from benchmarks.entrant import peak_gb

MASTER, EXECUTORS = "local-cluster[2,1,2048]", 2


def start(driver_heap="1g"):
    """A session whose executors are up, and have done their imports."""
    import pyspark

    from featurestore.engine.spark.session import open_session

    def imports(batches):
        import pyarrow.dataset  # noqa: F401

        import featurestore.engine.spark.engine  # noqa: F401

        return batches

    os.environ["SPARK_HOME"] = pyspark.__path__[0]
    os.environ["PYSPARK_SUBMIT_ARGS"] = " ".join(
        [
            f"--executor-memory 2g --driver-memory {driver_heap}",
            "--conf spark.scheduler.minRegisteredResourcesRatio=1",
            f"--conf spark.cores.max={EXECUTORS}",
            f"--conf spark.sql.shuffle.partitions={4 * EXECUTORS}",  # the default of 200 is for a far larger cluster
            "pyspark-shell",
        ]
    )
    spark = open_session(None, MASTER)
    spark.range(4 * EXECUTORS, numPartitions=4 * EXECUTORS).mapInArrow(imports, "id long").distinct().count()
    return spark


def measured(spark, work):
    """The work, made to report the highest memory of the driver: this process and its JVM."""

    def run():
        work()
        status = Path(f"/proc/{spark.sparkContext._gateway.proc.pid}/status").read_text()
        return {"driver_gb": peak_gb() + int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9}

    return run
