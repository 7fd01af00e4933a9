"""Comparing columns whose rows need not correspond. Every row counts."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import special

from featurestore.audit.categories import Categories, by_category
from featurestore.audit.ranks import Numbers, by_rank
from featurestore.engine.resources import Resources
from featurestore.engine.streams import map_ahead
from featurestore.storage.registry.database import chunks

# The usual stand-in for the share of an empty bin, whose logarithm would be infinite.
_LEAST_SHARE = 1e-4
_MOST_COLUMNS = 256
Gathered = Numbers | Categories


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
        return Categories(side, room, resources) if categorical[name] else Numbers(rows.most, room, resources)

    def pairs() -> Iterator[tuple[Gathered, Gathered]]:
        for names in chunks(list(categorical), width):
            sides = [
                ({name: empty(rows, side, name) for name in names}, rows.read(names))
                for rows, side in ((before, "a"), (after, "b"))
            ]
            yield from zip(*resources.map(lambda side: _gather(*side), sides), strict=True)

    found = map_ahead(lambda pair: _compare(*pair, resources), pairs(), min(resources.threads, width))
    return dict(zip(categorical, found, strict=True))


def _gather(columns: Mapping[str, Gathered], tables: Iterable[pa.Table]) -> Iterable[Gathered]:
    for table in tables:
        for name, column in columns.items():
            column.add(table[name])
    return columns.values()


def _compare(before: Gathered, after: Gathered, resources: Resources) -> dict[str, Any]:
    if isinstance(before, Numbers) and isinstance(after, Numbers):
        bins, found = by_rank(before, after)
    else:
        assert isinstance(before, Categories) and isinstance(after, Categories)
        bins, found = by_category(before, after, resources)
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
