"""What a billion rows would need, from the rates measured on two executors."""

from benchmarks.common import OURS
from benchmarks.history.data import EVENTS
from benchmarks.spark.cluster import EXECUTORS
from benchmarks.table.data import ROWS
from docs.generate import table

_BILLION, _CORES = 10**9, 100
# By workload, what is counted, and how many of them its smaller size has.
_SIZES = {
    "spark-table": ("Table's rows", ROWS),
    "spark-windows": ("Windows' events, with a tenth as many rows", EVENTS),
}


def estimate(results: dict) -> str:
    def row(workload, counted, size):
        small, large = (results[workload][f"{OURS}, {times}x the rows"]["seconds"] for times in (1, 4))
        each = (large - small) / (3 * size)  # seconds, on all the executors together
        fixed, work = small - each * size, each * EXECUTORS * _BILLION
        rate = f"{each * EXECUTORS * 1e6:.1f} s"
        return [counted, f"{fixed:.0f} s", rate, f"{work / 60:.0f} min", f"{fixed + work / _CORES:.0f} s"]

    headers = ["", "Fixed cost", "One core, for each million", "One core, for a billion", f"{_CORES} cores, at best"]
    return table(headers, [row(workload, *each) for workload, each in _SIZES.items() if workload in results])
