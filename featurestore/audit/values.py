"""How the values of two builds differ: row by row where rows can be matched, and else as distributions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.artifacts.manifest import ROW, SPLIT
from featurestore.audit.alignment import Pairs, find_keys
from featurestore.audit.replay import COLUMNS_AT_ONCE, POSITION, SIDE, Replay
from featurestore.audit.streams import differing, spool
from featurestore.audit.witnesses import plain_value
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import Column
from featurestore.expr.types import NUMERIC
from featurestore.registry.database import chunks

_BATCH_ROWS = 2**16


def compare_values(before: Replay, after: Replay, pairs: Pairs) -> dict[str, Any]:
    """`matched_by` is `position`, `keep` or, if rows cannot be told to be the same, None."""
    if not (keys := find_keys(before, after)):
        return {"matched_by": None, "keys": [], "rows": None, "columns": list(_as_distributions(before, after, pairs))}
    how = {"matched_by": "position", "keys": []} if ROW in keys else {"matched_by": "keep", "keys": list(keys)}
    return how | _row_by_row(before, after, keys, pairs)


def _numbered(prefix: str, pairs: Pairs, side: int) -> dict[str, Column]:
    """Users' names stay out of queries."""
    return {f"{prefix}{number}": pair[side] for number, pair in enumerate(pairs.values())}


@dataclass
class _Tally:
    """The changes to one column, so far."""

    is_number: bool
    counts: Counter[str] = field(default_factory=Counter)
    total: float = 0.0
    largest: float = 0.0
    example: tuple[int, dict[str, Any]] | None = None

    def add(self, a: pa.ChunkedArray, b: pa.ChunkedArray, positions: pa.ChunkedArray) -> None:
        if not (changed := differing(a, b)).any():
            return
        a, b, rows = a.filter(changed), b.filter(changed), positions.filter(changed).to_numpy()
        self.counts.update(changed=len(a), became_missing=b.null_count, became_known=a.null_count)
        if self.is_number:
            gaps = np.nan_to_num(np.abs(conform(b, "float").to_numpy() - conform(a, "float").to_numpy()))
            self.total, self.largest = self.total + float(gaps.sum()), max(self.largest, float(gaps.max()))
        first = int(rows.argmin())
        if not self.example or rows[first] < self.example[0]:
            self.example = rows[first], {"before": plain_value(a[first:]), "after": plain_value(b[first:])}

    def summary(self) -> dict[str, Any]:
        counts = {name: self.counts[name] for name in ("changed", "became_missing", "became_known")}
        measured = self.is_number and counts["changed"] - counts["became_missing"] - counts["became_known"]
        return counts | {
            "mean_change": self.total / measured if measured else None,
            "largest_change": self.largest if measured else None,
            "example": self.example and self.example[1],
        }


def _row_by_row(before: Replay, after: Replay, keys: Pairs, pairs: Pairs) -> dict[str, Any]:
    tallies = {name: _Tally(all(each.type in NUMERIC for each in pair)) for name, pair in pairs.items()}
    matched = moved = 0
    for old, new, _ in _joined(before, after, keys, {SPLIT: (SIDE, SIDE)}):
        matched, moved = matched + len(old[0]), moved + int(np.count_nonzero(differing(old[0], new[0])))
    # Columns with one key hold the same values.
    hashes = [{each.id: each.key for each in side.manifest.columns} for side in (before, after)]
    unsure = [name for name, (a, b) in pairs.items() if hashes[0].get(a.id, 0) != hashes[1].get(b.id, 1)]
    for names in chunks(unsure, COLUMNS_AT_ONCE):
        for old, new, positions in _joined(before, after, keys, {name: pairs[name] for name in names}):
            for name, a, b in zip(names, old, new, strict=True):
                tallies[name].add(a, b, positions)
    sizes = [
        sum(side.manifest.rows.values()) - side.manifest.row_changes.get("resample", 0) for side in (before, after)
    ]
    return {
        "rows": {"matched": matched, "removed": sizes[0] - matched, "added": sizes[1] - matched, "moved": moved},
        "columns": [{"name": name, **tally.summary()} for name, tally in tallies.items()],
    }


def _joined(
    before: Replay, after: Replay, keys: Pairs, pairs: Pairs
) -> Iterator[tuple[list[pa.ChunkedArray], list[pa.ChunkedArray], pa.ChunkedArray]]:
    """Batches of the rows that both have: the columns before, those after, and the rows' positions after."""
    resources = after.job.resources
    paths = [
        spool(replay.read({"position": POSITION} | _numbered("k", keys, side) | _numbered("c", pairs, side)), resources)
        for side, replay in enumerate((before, after))
    ]
    chosen = ", ".join(f"{side}.c{number}" for side in "ab" for number in range(len(pairs)))
    same = " AND ".join(f"a.k{number} IS NOT DISTINCT FROM b.k{number}" for number in range(len(keys)))
    query = f"SELECT {chosen}, b.position FROM read_parquet($1) a JOIN read_parquet($2) b ON {same}"
    with resources.new_cursor() as cursor:
        for batch in cursor.sql(query, params=list(map(str, paths))).to_arrow_reader(_BATCH_ROWS):
            columns = [pa.chunked_array([values]) for values in batch.columns]
            yield columns[: len(pairs)], columns[len(pairs) : -1], columns[-1]
    for path in paths:
        path.unlink()


def _as_distributions(before: Replay, after: Replay, pairs: Pairs) -> Iterator[dict[str, Any]]:
    from featurestore.audit.distributions import compare_distributions, is_categorical

    for names in chunks(list(pairs), COLUMNS_AT_ONCE):
        old, new = (
            replay.read({name: pairs[name][side] for name in names}) for side, replay in enumerate((before, after))
        )
        kinds = {name: is_categorical(*pairs[name]) for name in names}
        for name, found in compare_distributions(old, new, kinds, after.job.resources).items():
            yield {"name": name, **found}
