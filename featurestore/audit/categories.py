"""Comparing two columns of categories, by how often each occurs."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.audit.columns import as_text
from featurestore.audit.streams import spool
from featurestore.engine.resources import Resources

_CATEGORIES, _EXAMPLES = 20, 5
_BATCH_ROWS = 2**18
# Adding up tallies takes about so many times their own size.
_WORKING_ROOM = 4
_ADD_UP = "SELECT value, sum(a)::BIGINT AS a, sum(b)::BIGINT AS b FROM read_parquet($1) GROUP BY value"


class Categories:
    """Tallies the values of each batch, in the column `side`, `a` or `b`. Past `room` bytes, they go to `files`."""

    def __init__(self, side: str, room: int, resources: Resources) -> None:
        self.known = self.missing = 0
        self.tallies: list[pa.Table] = []
        self.files: list[Path] = []
        self._side, self._room, self._resources = side, room, resources
        self._size = 0

    def add(self, values: pa.ChunkedArray) -> None:
        self.known, self.missing = self.known + len(values) - values.null_count, self.missing + values.null_count
        found = pc.value_counts((as_text(values) if pa.types.is_list(values.type) else values).drop_null())
        counts = dict.fromkeys("ab", np.zeros(len(found), np.int64)) | {self._side: found.field("counts")}
        self.tallies.append(tally := pa.table({"value": as_text(found.field("values")), **counts}))
        self._size += tally.nbytes
        if self._size * _WORKING_ROOM > self._room:
            self.spill()

    def spill(self) -> None:
        self.files += [spool(self.tallies, self._resources)] if self.tallies else []
        self.tallies, self._size = [], 0


def by_category(
    before: Categories, after: Categories, resources: Resources
) -> tuple[list[tuple[float, float]], dict[str, Any]]:
    """Each side's count of the commonest categories of `before`, of the others and of the new ones."""
    common: list[dict[str, Any]] = []
    examples: list[dict[str, Any]] = []
    totals = Counter[str]()
    for tally in _added_up(before, after, resources):
        a, b = tally["a"].to_numpy(), tally["b"].to_numpy()
        common = _commonest(common, tally.filter(a > 1), "a", _CATEGORIES)
        examples = _commonest(examples, tally.filter(a == 0), "b", _EXAMPLES)
        totals.update(categories=int(np.sum(a == 0)), rows=int(b[a == 0].sum()), seen_once=int(np.sum(a == 1)))
    # The share of categories seen once is the share of new ones to expect (Good-Turing), so identifiers do not drift.
    surprising = max(totals["rows"] - after.known * totals["seen_once"] / max(before.known, 1), 0)
    bins = [(each["a"], each["b"]) for each in common]
    others = before.known - sum(a for a, _ in bins), after.known - sum(b for _, b in bins) - surprising
    unseen = {"categories": totals["categories"], "rows": totals["rows"], "examples": [e["value"] for e in examples]}
    return [*bins, others, (0, surprising)], {"unseen": unseen if examples else None}


def _added_up(before: Categories, after: Categories, resources: Resources) -> Iterator[pa.Table]:
    """Batches in which each category comes once, with both its counts."""
    if not before.files and not after.files:
        sums = pa.concat_tables([*before.tallies, *after.tallies]).group_by("value", use_threads=False)
        yield sums.aggregate([("a", "sum"), ("b", "sum")]).rename_columns({"a_sum": "a", "b_sum": "b"})
        return
    before.spill()
    after.spill()
    files = [*before.files, *after.files]
    with resources.new_cursor() as cursor:
        yield from map(pa.table, cursor.sql(_ADD_UP, params=[list(map(str, files))]).to_arrow_reader(_BATCH_ROWS))
    for file in files:
        file.unlink()


def _commonest(so_far: list[dict[str, Any]], tally: pa.Table, side: str, most: int) -> list[dict[str, Any]]:
    if not tally.num_rows:
        return so_far
    top = tally.take(pc.select_k_unstable(tally, most, [(side, "descending"), ("value", "ascending")]))
    return sorted([*so_far, *top.to_pylist()], key=lambda each: (-each[side], each["value"]))[:most]
