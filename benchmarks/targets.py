"""What each workload must reach, and its goal."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.common import OURS
from benchmarks.history.workloads import COLD, WARM
from benchmarks.live import BUSY
from benchmarks.spark.workloads import PEER
from benchmarks.table.workloads import EDIT

BY_HAND = ("DuckDB by hand", "Polars by hand")
FEAST = ("Feast on DuckDB",)


@dataclass(frozen=True)
class Target:
    """`must` and `goal` are how many times as fast as the fastest of `peers`, by default of all the others."""

    title: str
    workload: str
    must: float | None = None
    goal: float = 2
    ours: str = OURS
    peers: tuple[str, ...] = ()

    def best_peer(self, results: dict[str, Any]) -> str:
        times = results[self.workload]
        peers = self.peers or [name for name in times if not name.startswith(OURS)]
        return min(peers, key=lambda name: times[name]["seconds"])

    def ratio(self, results: dict[str, Any]) -> float:
        times = results[self.workload]
        return times[self.best_peer(results)]["seconds"] / times[self.ours]["seconds"]


def _history(title: str, workload: str, must: float, cold: float = 1, cold_peers: tuple[str, ...] = ()) -> list[Target]:
    return [
        Target(title, workload, must, max(2 * must, 8), WARM),
        Target(f"{title}, empty store", workload, cold, 2 * cold, COLD, cold_peers),
    ]


def _spark(name: str) -> list[Target]:
    sizes = [f"{times}x the rows" for times in (1, 4)]
    workload = f"spark-{name.lower()}"
    return [Target(f"Spark {name}, {size}", workload, 1, 2, f"{OURS}, {size}", (f"{PEER}, {size}",)) for size in sizes]


TARGETS = [
    Target("Table", "table", 1.5, peers=BY_HAND),
    Target("Table, against scikit-learn", "table", 9, 14, peers=("scikit-learn and pandas",)),
    Target("Orders", "orders"),
    Target("Edit of Table", "table", 20, 40, EDIT, BY_HAND),
    Target("Edit of Orders", "orders", 20, 40, EDIT),
    Target("1,000 rows", "small-table", 0.35, 1, peers=BY_HAND),
    Target("1,000 rows, against scikit-learn", "small-table", 1.3, peers=("scikit-learn and pandas",)),
    Target("2,000 features", "wide-2000", 0.7),
    Target("A chain 30 deep", "deep", 1),
    Target("A million categories", "million", 1.3),
    *_history("Lookup", "lookup", 4, 2, FEAST),
    *_history("Lookup, text keys", "lookup-text", 4, 2, FEAST),
    *_history("Windows", "windows", 8),
    *_history("Windows, text keys", "windows-text", 8),
    *_history("Revised", "revised", 3),
    *_history("Two hops", "two-hops", 3),
    Target("Daily", "daily", 15, 40),
    Target("Text", "text", 1, 2),
    Target("Text, one row", "text-row", 20, 50),
    Target("Discover", "discover", 2, 5, peers=("getML FastProp",)),
    Target("One row", "one-row", 1_500, 3_000),
    Target("One row, another shape", "one-row-other", 1_500, 3_000),
    Target("Online read", "online", 2, 5),
    Target("HTTP", "http", 2),
    Target("Live read", "live-read", 1, 2),
    Target("Live read, a key's first", "live-read", ours=f"{OURS}, a key's first request"),
    Target("Live read over HTTP", "live-http", 1, 2),
    Target("Busy key", "busy-key", 1 / 3, 1 / 1.5, BUSY, (OURS,)),
    Target("Push, one row", "push-1", 2, 5),
    Target("Push, 1,000 rows", "push-1000", 2, 5),
    Target("Push to Redis, one row", "push-1-redis", 2, 5),
    Target("Push to Redis, 1,000 rows", "push-1000-redis", 2, 5),
    Target("--help", "start-up", 10, 20, "featurestore --help"),
    Target("list features", "start-up", 4, 8, "featurestore list features"),
    Target("Fetch", "fetch", 1 / 1.2, 1),
    Target("CSV", "csv", 1 / 1.5, 1),
    Target("3,000 small files", "small-files", 0.5, 2),
    Target("One more small file", "one-more-file"),
    *_spark("Table"),
    *_spark("Windows"),
    Target("One more feature, ridge", "idea-ridge", 1),
    Target("One more feature, boosting", "idea-boosting", 1),
    Target("`xy`", "xy"),
    Target("`write`, Parquet", "write-parquet", 1),
    Target("`write`, CSV", "write-csv", 0.8),
    Target("`transform`", "transform"),
    Target("`profile`", "profile"),
]


@dataclass(frozen=True)
class Bound:
    """A figure that must be at most `most`. It is worked out from the results of some `workloads`."""

    title: str
    workloads: tuple[str, ...]
    figure: Callable[..., float]
    most: float
    unit: str


def _growth(times: dict[str, Any], measure: str, larger: int, who: str = "") -> float:
    return times[f"{who}{larger}x the rows"][measure] / times[f"{who}1x the rows"][measure]


def _logging(size: str) -> Bound:
    def added(times: dict[str, Any]) -> float:
        return times[f"{size}, tracking on"]["seconds"] - times[f"{size}, tracking off"]["seconds"]

    return Bound(f"Time that MLflow adds, {size}", ("tracking",), added, 1.2, " s")


BOUNDS = [
    Bound("Table's memory", ("table",), lambda times: times[OURS]["peak_gb"], 1, " GB"),
    Bound("Time for ten times the rows", ("ten-times",), lambda times: _growth(times, "seconds", 10), 12, "x"),
    Bound(
        "Memory for them, under a 2 GB limit", ("ten-times",), lambda times: times["10x the rows"]["peak_gb"], 3, " GB"
    ),
    Bound(
        "Time for four times the features",
        ("wide-500", "wide-2000"),
        lambda few, many: many[OURS]["seconds"] / few[OURS]["seconds"],
        4.8,
        "x",
    ),
    Bound(
        "The store after thirty daily builds, over the source and one table",
        ("thirty-days",),
        lambda sizes: sizes[OURS]["store_gb"] / sizes[OURS]["data_gb"],
        1.5,
        "x",
    ),
    _logging("36 features"),
    _logging("2,000 features"),
    _logging("a new store"),
    _logging("a script"),
    _logging("a script on a new store"),
    *(
        Bound(
            f"Spark driver's memory for four times the rows, {name}",
            (f"spark-{name.lower()}",),
            lambda times: _growth(times, "driver_gb", 4, f"{OURS}, "),
            1.1,
            "x",
        )
        for name in ("Table", "Windows")
    ),
]
