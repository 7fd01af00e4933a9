"""How the values of two builds differ: row by row where rows can be matched, and else as distributions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.audit.alignment import Pairs, find_keys
from featurestore.audit.distributions import is_categorical
from featurestore.audit.source_rows import plain_value
from featurestore.build.replay import COLUMNS_AT_ONCE, POSITION, SIDE, Replay
from featurestore.engine.comparing import differing, spool
from featurestore.engine.local import OUT
from featurestore.engine.streams import in_step
from featurestore.expr.arrow import conform
from featurestore.expr.nodes import NUMERIC, Column
from featurestore.expr.plan import ROW, SPLIT
from featurestore.storage.registry.database import chunks

_BATCH_ROWS = 2**16
# A batch of the rows that both builds have: the columns before, those after, and the rows' positions after.
Matched = tuple[list[pa.ChunkedArray], list[pa.ChunkedArray], pa.ChunkedArray]


def compare_values(before: Replay, after: Replay, pairs: Pairs) -> dict[str, Any]:
    """`matched_by` is `position`, `keep` or, if rows cannot be told to be the same, None."""
    if not (keys := find_keys(before, after)):
        return {"matched_by": None, "keys": [], "rows": None, "columns": _as_distributions(before, after, pairs)}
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
    join = _by_position if ROW in keys else partial(_by_keys, keys=keys)
    matched, moved = _count_by_position(before, after) if ROW in keys else _count_by_keys(before, after, keys)
    # Columns with one key hold the same values.
    hashes = [{each.id: each.key for each in side.manifest.columns} for side in (before, after)]
    unsure = [name for name, (a, b) in pairs.items() if hashes[0].get(a.id, 0) != hashes[1].get(b.id, 1)]
    for names in chunks(unsure, COLUMNS_AT_ONCE):
        for old, new, positions in join(before, after, {name: pairs[name] for name in names}):
            for name, a, b in zip(names, old, new, strict=True):
                tallies[name].add(a, b, positions)
    return {
        "rows": {"matched": matched, "removed": before.size - matched, "added": after.size - matched, "moved": moved},
        "columns": [{"name": name, **tally.summary()} for name, tally in tallies.items()],
    }


def _count_by_position(before: Replay, after: Replay) -> tuple[int, int]:
    """How many rows both have, and how many of those are in another split."""
    a, b = before.splits[: len(after.splits)], after.splits[: len(before.splits)]
    both = (a != OUT) & (b != OUT)
    return int(np.count_nonzero(both)), int(np.count_nonzero(both & (a != b)))


def _count_by_keys(before: Replay, after: Replay, keys: Pairs) -> tuple[int, int]:
    matched = moved = 0
    for (old,), (new,), _ in _by_keys(before, after, {SPLIT: (SIDE, SIDE)}, keys):
        matched, moved = matched + len(old), moved + int(np.count_nonzero(differing(old, new)))
    return matched, moved


def _by_position(before: Replay, after: Replay, pairs: Pairs) -> Iterator[Matched]:
    """Both are in their source's order, so they need no join."""
    a, b = before.rows_in(), after.rows_in()
    shared = min(len(a), len(b))
    a[:shared] = b[:shared] = a[:shared] & b[:shared]
    a[shared:] = b[shared:] = False
    olds, news = _numbered("c", pairs, 0), _numbered("c", pairs, 1)
    for old, new in in_step(before.read(olds, a), after.read(news | {"position": POSITION}, b)):
        yield [old[name] for name in olds], [new[name] for name in news], new["position"]


def _by_keys(before: Replay, after: Replay, pairs: Pairs, keys: Pairs) -> Iterator[Matched]:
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


def _as_distributions(before: Replay, after: Replay, pairs: Pairs) -> list[dict[str, Any]]:
    from featurestore.audit.distributions import Population, compare_distributions

    def population(replay: Replay, side: int) -> Population:
        return Population(lambda names: replay.read({name: pairs[name][side] for name in names}), replay.size)

    categorical = {name: is_categorical(*pair) for name, pair in pairs.items()}
    found = compare_distributions(population(before, 0), population(after, 1), categorical, after.job.resources)
    return [{"name": name, **measures} for name, measures in found.items()]
