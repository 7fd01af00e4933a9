"""Comparing the distributions of columns whose rows need not correspond. Every row counts."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import special

from featurestore.engine.resources import Resources
from featurestore.engine.statistics import MomentSums, ValueBuffer, unit_of
from featurestore.engine.streams import spool
from featurestore.expr.arrow import Floats, conform, known_numbers, type_from_arrow
from featurestore.expr.keys import as_text, comparable
from featurestore.expr.nodes import TEMPORAL, Column
from featurestore.storage.registry.database import chunks


def is_categorical(*columns: Column) -> bool:
    """Whether these forms of one column can be compared only as text."""
    return not any(all(each.type in ordered for each in columns) for ordered in (("int", "float"), TEMPORAL))


def as_number(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Times become seconds since 1970."""
    if type_from_arrow(values.type) in TEMPORAL:
        return pc.divide(conform(conform(values, "timestamp").cast(pa.int64()), "float"), 1e6)
    return conform(values, "float")


_BINS = 10
_VALUES_AT_ONCE = 2**20


class NumberColumn:
    """Gathers up to `most` values of a column: in memory, or in a scratch file past `room` bytes."""

    def __init__(self, most: int, room: int, resources: Resources) -> None:
        self.known = self.missing = 0
        self._buffer = ValueBuffer(most, "f8", room, resources)

    def add(self, values: pa.ChunkedArray) -> None:
        numbers = as_number(values)
        for chunk in numbers.chunks:
            self._buffer.add(known_numbers(chunk))
        self.known, self.missing = self._buffer.count, self.missing + numbers.null_count

    def sorted(self) -> Floats:
        values = self._buffer.values()
        values.sort()
        return values


def _by_rank(before: NumberColumn, after: NumberColumn) -> tuple[list[tuple[float, float]], dict[str, Any]]:
    """Each side's count in each decile of `before`, and the Kolmogorov-Smirnov test."""
    if not before.known or not after.known:
        return [(before.known, after.known)], {}
    a, b = before.sorted(), after.sorted()
    distance = max(_lead(a, b), _lead(b, a))
    p_value = float(special.kolmogorov(distance * math.sqrt(len(a) * len(b) / (len(a) + len(b)))))
    means = {"before": _mean(a), "after": _mean(b)}
    return _deciles(a, b), {"test": "ks", "statistic": distance, "p_value": p_value, "mean": means}


def _deciles(a: Floats, b: Floats) -> list[tuple[float, float]]:
    """A value's bin comes from the middle of its rank in `a`, so a very common value has a bin to itself."""
    tenths = np.arange(1, _BINS) * len(a)
    edges = a[(tenths - 1) // _BINS]
    goes_above = (a.searchsorted(edges, "left") + a.searchsorted(edges, "right")) * _BINS >= 2 * tenths

    def counts(values: Floats) -> list[int]:
        cuts = np.where(goes_above, values.searchsorted(edges, "left"), values.searchsorted(edges, "right"))
        return [stop - start for start, stop in pairwise([0, *cuts.tolist(), len(values)])]

    return list(zip(counts(a), counts(b), strict=True))


def _lead(a: Floats, b: Floats) -> float:
    """The most by which the share of `a` at or below some value exceeds the share of `b`."""

    def leads(positions: Any) -> Any:
        return (positions + 1) / len(a) - b.searchsorted(a[positions], "right") / len(b)

    # The lead grows by at most 1 / len(a) with each value, so few runs can beat the best of their starts.
    run = math.isqrt(len(a)) // 16 + 1
    starts = np.arange(0, len(a), run)
    at_starts = leads(starts)
    hopeful = starts[at_starts + run / len(a) >= at_starts.max()]
    return max(
        float(leads(np.minimum(some[:, None] + np.arange(run), len(a) - 1)).max())
        for some in np.array_split(hopeful, len(hopeful) * run // _VALUES_AT_ONCE + 1)
    )


def _mean(ordered: Floats) -> float:
    unit, blocks = unit_of(ordered[[0, -1]]), np.array_split(ordered, len(ordered) // 2**16 + 1)
    return float(MomentSums.merge([MomentSums.partial([block / unit], order=1) for block in blocks]).mean()[0] * unit)


_CATEGORIES, _EXAMPLES = 20, 5
_BATCH_ROWS = 2**18
# Adding up counts takes about so many times their own size.
_WORKING_ROOM = 4
_ADD_UP = "SELECT value, sum(a)::BIGINT AS a, sum(b)::BIGINT AS b FROM read_parquet($1) GROUP BY value"


class CategoryColumn:
    """Counts the values of each batch, in the column `side`, `a` or `b`. Past `room` bytes, they go to `files`."""

    def __init__(self, side: str, room: int, resources: Resources) -> None:
        self.known = self.missing = 0
        self.counts: list[pa.Table] = []
        self.files: list[Path] = []
        self._side, self._room, self._resources = side, room, resources
        self._size = 0

    def add(self, values: pa.ChunkedArray) -> None:
        self.known, self.missing = self.known + len(values) - values.null_count, self.missing + values.null_count
        found = pc.value_counts((as_text if pa.types.is_list(values.type) else comparable)(values).drop_null())
        counts = dict.fromkeys("ab", np.zeros(len(found), np.int64)) | {self._side: found.field("counts")}
        self.counts.append(counted := pa.table({"value": as_text(found.field("values")), **counts}))
        self._size += counted.nbytes
        if self._size * _WORKING_ROOM > self._room:
            self.spill()

    def spill(self) -> None:
        self.files += [spool(self.counts, self._resources)] if self.counts else []
        self.counts, self._size = [], 0


def _by_category(
    before: CategoryColumn, after: CategoryColumn, resources: Resources
) -> tuple[list[tuple[float, float]], dict[str, Any]]:
    """Each side's count of the commonest categories of `before`, of the others and of the new ones."""
    common: list[dict[str, Any]] = []
    examples: list[dict[str, Any]] = []
    totals = Counter[str]()
    for counted in _added_up(before, after, resources):
        a, b = counted["a"].to_numpy(), counted["b"].to_numpy()
        common = _commonest(common, counted.filter(a > 1), "a", _CATEGORIES)
        examples = _commonest(examples, counted.filter(a == 0), "b", _EXAMPLES)
        totals.update(categories=int(np.sum(a == 0)), rows=int(b[a == 0].sum()), seen_once=int(np.sum(a == 1)))
    # The share of categories seen once is the share of new ones to expect (Good-Turing), so identifiers do not drift.
    surprising = max(totals["rows"] - after.known * totals["seen_once"] / max(before.known, 1), 0)
    bins = [(each["a"], each["b"]) for each in common]
    others = before.known - sum(a for a, _ in bins), after.known - sum(b for _, b in bins) - surprising
    unseen = {"categories": totals["categories"], "rows": totals["rows"], "examples": [e["value"] for e in examples]}
    return [*bins, others, (0, surprising)], {"unseen": unseen if examples else None}


def _added_up(before: CategoryColumn, after: CategoryColumn, resources: Resources) -> Iterator[pa.Table]:
    """Batches in which each category comes once, with both its counts."""
    if not before.files and not after.files:
        sums = pa.concat_tables([*before.counts, *after.counts]).group_by("value", use_threads=False)
        yield sums.aggregate([("a", "sum"), ("b", "sum")]).rename_columns({"a_sum": "a", "b_sum": "b"})
        return
    before.spill()
    after.spill()
    files = [*before.files, *after.files]
    with resources.new_cursor() as cursor:
        yield from map(pa.table, cursor.sql(_ADD_UP, params=[list(map(str, files))]).to_arrow_reader(_BATCH_ROWS))
    for file in files:
        file.unlink()


def _commonest(so_far: list[dict[str, Any]], counted: pa.Table, side: str, most: int) -> list[dict[str, Any]]:
    if not counted.num_rows:
        return so_far
    top = counted.take(pc.select_k_unstable(counted, most, [(side, "descending"), ("value", "ascending")]))
    return sorted([*so_far, *top.to_pylist()], key=lambda each: (-each[side], each["value"]))[:most]


# The usual stand-in for the share of an empty bin, whose logarithm would be infinite.
_LEAST_SHARE = 1e-4
_MOST_COLUMNS = 256
Gathered = NumberColumn | CategoryColumn


class Population(NamedTuple):
    """At least one row and at most `most`. `read` gives batches of the columns named, for any thread to go through."""

    read: Callable[[Sequence[str]], Iterable[pa.Table]]
    most: int


def compare_distributions(
    before: Population, after: Population, categorical: Mapping[str, bool], resources: Resources
) -> dict[str, dict[str, Any]]:
    """For each column that `categorical` names. Threads sort some columns while the next are read."""
    # One such share of memory is being filled, and another is being sorted.
    share = resources.memory_limit // 6
    fitting = share // (8 * (before.most + after.most))
    width = min(max(fitting, 1), _MOST_COLUMNS)

    def empty(rows: Population, side: str, name: str) -> Gathered:
        room = math.ceil(share / width * rows.most / (before.most + after.most))
        return CategoryColumn(side, room, resources) if categorical[name] else NumberColumn(rows.most, room, resources)

    def pairs() -> Iterator[tuple[Gathered, Gathered]]:
        for names in chunks(list(categorical), width):
            sides = [
                ({name: empty(rows, side, name) for name in names}, rows.read(names))
                for rows, side in ((before, "a"), (after, "b"))
            ]
            yield from zip(*resources.map(lambda side: _gather(*side), sides), strict=True)

    found = resources.budget.map_ahead(
        lambda pair: _compare(*pair, resources), pairs(), min(resources.threads, width - 1)
    )
    return dict(zip(categorical, found, strict=True))


def _gather(columns: Mapping[str, Gathered], tables: Iterable[pa.Table]) -> Iterable[Gathered]:
    for table in tables:
        for name, column in columns.items():
            column.add(table[name])
    return columns.values()


def _compare(before: Gathered, after: Gathered, resources: Resources) -> dict[str, Any]:
    if isinstance(before, NumberColumn) and isinstance(after, NumberColumn):
        bins, found = _by_rank(before, after)
    else:
        assert isinstance(before, CategoryColumn) and isinstance(after, CategoryColumn)
        bins, found = _by_category(before, after, resources)
    counts = np.array([each for each in [*bins, (before.missing, after.missing)] if any(each)], float)
    statistic, p_value = _chi_square(counts)
    a, b = np.maximum(counts / counts.sum(axis=0), _LEAST_SHARE).T
    sides = {"before": before, "after": after}
    return {
        "psi": float(np.sum((b - a) * np.log(b / a))),
        "test": "chi_square",
        "statistic": statistic,
        "p_value": p_value,
        "psi_p_value": p_value,
        "missing": {name: side.missing / (side.known + side.missing) for name, side in sides.items()},
        "mean": None,
        "unseen": None,
    } | found


def _chi_square(counts: Any) -> tuple[float, float]:
    """Pearson's test that two columns of counts have the same shares."""
    if len(counts) < 2:
        return 0.0, 1.0
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    statistic = float(np.sum((counts - expected) ** 2 / expected))
    return statistic, float(special.chdtrc(len(counts) - 1, statistic))
