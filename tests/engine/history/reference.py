"""The time rules, one row and one event at a time, and a way to put the same question to the product."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

import pyarrow as pa

from featurestore.engine.frame import Frame
from featurestore.engine.history.read import SortCache, read_history
from featurestore.expr.arrow import ARROW_TYPES
from featurestore.expr.history import History
from featurestore.expr.nodes import column

ANY_TYPE = [
    "lookup",
    "count",
    "count_distinct",
    "min",
    "max",
    "first",
    "last",
    "any",
    "time_since_first",
    "time_since_last",
]
NUMBERS_ONLY = ["sum", "mean", "range", "std", "var", "median", "quantile", "slope"]
Q = 0.3
NO_CACHE = SortCache(None, "snapshot")


def frame(records, types):
    return Frame.of_table(
        pa.table({name: pa.array([record[name] for record in records], ARROW_TYPES[t]) for name, t in types.items()})
    )


def result_type(agg, type):
    if agg in ("count", "count_distinct") or (agg, type) in [("sum", "int"), ("sum", "bool"), ("range", "int")]:
        return "int"
    if agg == "any":
        return "bool"
    return type if agg in ("lookup", "min", "max", "first", "last", "mode") else "float"


@dataclass
class Case:
    """Rows have the `keys` and a time `t`. Events also have a value `v`, and may have `known` and `ok`."""

    rows: list
    events: list
    type: str = "float"
    keys: dict = field(default_factory=lambda: {"k": "int"})
    row_keys: dict | None = None
    clock: str | None = "timestamp"
    late: bool = False
    filtered: bool = False

    def node(self, agg, window=None):
        keys = tuple(column(*key) for key in self.keys.items())
        time = self.clock and column("t", self.clock)
        args = (*(column(*key) for key in (self.row_keys or self.keys).items()), *([time] if time else []))
        available = column("known", self.clock) if self.late else None
        where = column("ok", "bool") if self.filtered else None
        value, q = column("v", self.type), Q if agg == "quantile" else None
        return History(result_type(agg, self.type), args, "log", keys, time, available, value, where, agg, window, q)

    def frames(self):
        time = {"t": self.clock} if self.clock else {}
        extra = ({"known": self.clock} if self.late else {}) | ({"ok": "bool"} if self.filtered else {})
        rows = frame(self.rows, (self.row_keys or self.keys) | time)
        return rows, frame(self.events, self.keys | time | extra | {"v": self.type})

    def read(self, resources, aggs, windows=(None,), cache=NO_CACHE):
        nodes = {f"{agg} {window}": self.node(agg, window) for agg in aggs for window in windows}
        return read_history(nodes, *self.frames(), cache, resources)

    def values(self, resources, agg, window=None, cache=NO_CACHE):
        return self.read(resources, [agg], [window], cache).columns[0].to_pylist()

    def visible(self, row, agg, window):
        found = [e for e in self.events if all(row[k] is not None and row[k] == e[k] for k in self.keys)]
        found = [e for e in found if (not self.filtered or e["ok"]) and (agg == "lookup" or e["v"] is not None)]
        if not self.clock:
            return found
        if (now := row["t"]) is None:
            return []
        found = [e for e in found if e["t"] < now or (agg == "lookup" and e["t"] == now)]
        found = [e for e in found if window is None or e["t"] >= now - window]
        found = [e for e in found if not self.late or e["known"] <= now]
        return sorted(found, key=lambda e: (e["t"], e["known"] if self.late else 0))

    def expected(self, row, agg, window):
        events = self.visible(row, agg, window)
        values, times = [event["v"] for event in events], [event["t"] for event in events]
        if agg.startswith("time_since"):
            return (row["t"] - times[0 if agg == "time_since_first" else -1]) / 10**6 if events else None
        if agg in ("lookup", "first", "last"):
            return values[0 if agg == "first" else -1] if events else None
        found = statistic(agg, values, times)
        if result_type(agg, self.type) == "int" and found is not None:
            return int(found) if -(2**63) <= found < 2**63 else None
        return found


def statistic(agg, values, times):
    """An aggregate that does not depend on the order of the values. `times` are in microseconds."""
    if agg == "count":
        return len(values)
    if agg == "count_distinct":
        return len({tuple(value) if isinstance(value, list) else value for value in values})
    if agg == "any":
        return any(value is not False for value in values)
    if len(values) < {"sum": 0, "std": 2, "var": 2}.get(agg, 1):
        return None
    if agg in ("min", "max", "mode"):
        return {"min": min(values), "max": max(values), "mode": max(sorted(values), key=values.count)}[agg]
    numbers = [Fraction(value) for value in values]
    found = _slope(times, numbers) if agg == "slope" else _statistic(agg, sorted(numbers))
    is_whole = agg in ("sum", "range") and not any(isinstance(value, float) for value in values)
    return found if found is None or is_whole else float(found)


def _slope(times, values):
    days = [Fraction(time, 86_400 * 10**6) for time in times]
    centred = [day - sum(days) / len(days) for day in days]
    spread = sum(day**2 for day in centred)
    return sum(day * value for day, value in zip(centred, values, strict=True)) / spread if spread else None


def _statistic(agg, values):
    count, total = len(values), sum(values)
    if agg in ("sum", "mean"):
        return total if agg == "sum" else total / count
    if agg == "range":
        return values[-1] - values[0]
    if agg in ("var", "std"):
        variance = sum((value - total / count) ** 2 for value in values) / (count - 1)
        return variance if agg == "var" else math.sqrt(variance)
    position = (count - 1) * (0.5 if agg == "median" else Q)
    low, high = float(values[math.floor(position)]), float(values[math.ceil(position)])
    return low + (high - low) * (position % 1)
