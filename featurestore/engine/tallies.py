"""Counts, sums and means by keys that are small whole numbers. Such a key is a position, so nothing need be hashed."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import Ints, flags, slots

_MOST_CELLS = 2**21
_BATCH_ROWS = 2**16  # so that a batch's cells stay in the processor's cache


def tally(
    table: pa.Table, keys: Sequence[str], measures: Sequence[tuple[str, str | None]]
) -> list[pa.ChunkedArray] | None:
    """A column for each key and then for each measure, in the order of the keys with NULL last. None unless they suit.

    A measure is `count`, or `sum` or `mean` of a column of floats.
    """
    if not (ranges := _ranges([table[key] for key in keys])):
        return None
    shape = [len(values) + 1 for values in ranges]
    rows = np.zeros(math.prod(shape), np.int64)
    missing = {name: np.zeros_like(rows) for _, name in measures if name and table[name].null_count}
    sums = {name: np.zeros(len(rows)) for agg, name in measures if name and agg != "count"}
    for batch in table.to_batches(_BATCH_ROWS):
        np.add.at(rows, cells := _cells([batch[key] for key in keys], ranges), 1)
        known = {name: flags(batch[name].is_valid()) for name in missing}
        for name, counts in missing.items():
            np.add.at(counts, cells.compress(~known[name]), 1)
        for name, total in sums.items():
            values = slots(batch[name])
            with np.errstate(all="ignore"):
                np.add.at(total, cells, np.where(known[name], values, 0) if name in known else values)
    (filled,) = np.nonzero(rows)

    def measure(agg: str, name: str | None) -> pa.Array:
        counts = rows[filled] - (missing[name][filled] if name in missing else 0)
        if not name or agg == "count":
            return pa.array(counts)
        return pa.array(sums[name][filled] / (np.maximum(counts, 1) if agg == "mean" else 1), mask=counts == 0)

    places = zip(np.unravel_index(filled, shape), ranges, strict=True)
    columns = [pa.array(at + values.start, mask=at == len(values)) for at, values in places]
    return [pa.chunked_array([column]) for column in (*columns, *(measure(*each) for each in measures))]


def _ranges(keys: Sequence[pa.ChunkedArray]) -> list[range] | None:
    if not all(key.type in (pa.int32(), pa.int64()) and key.null_count < len(key) for key in keys):
        return None
    ends = [pc.min_max(key).as_py() for key in keys]
    if not all(end["min"] >= 0 and end["max"] < _MOST_CELLS for end in ends):
        return None
    ranges = [range(end["min"], end["max"] + 1) for end in ends]
    return ranges if math.prod(len(each) + 1 for each in ranges) <= _MOST_CELLS else None


def _cells(keys: Sequence[pa.Array], ranges: Sequence[range]) -> Ints:
    """Each row's place in a grid of the keys' values, in which NULL comes after the highest."""
    cells = np.zeros(len(keys[0]), np.int64)
    for key, values in zip(keys, ranges, strict=True):
        cells *= len(values) + 1
        cells += slots(key.fill_null(values.stop) if key.null_count else key)
        cells -= values.start
    return cells
