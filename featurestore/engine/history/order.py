"""Sorting and searching arrays of integers, faster than NumPy does for these shapes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from featurestore.engine.keys import ordinals
from featurestore.expr.arrow import HIGHEST, Ints, Mask, whole

# Gives the rows of some tables in batches, in ascending order of the named columns.
Sort: TypeAlias = Callable[[Iterable[pa.Table], Sequence[str]], Iterator[pa.Table]]


def stable_order(*columns: Ints) -> Ints:
    """The positions that sort by the first column, then by the next, with ties left in their order.

    NumPy sorts integers several times faster than it finds their order. So this is a radix sort whose digits are as
    wide as fits beside a position in 64 bits.
    """
    size = len(columns[0])
    positions, low_bits = np.arange(size, dtype=np.uint64), size.bit_length()
    order: Ints | None = None
    for column in reversed(columns):
        distance = (column - column.min(initial=HIGHEST)).view(np.uint64)
        for shift in range(0, int(distance.max(initial=0)).bit_length(), 64 - low_bits):
            packed = (distance if order is None else distance.take(order)) >> shift
            packed <<= low_bits
            packed |= positions
            packed.sort()
            packed &= 2**low_bits - 1
            order = packed.view(np.int64) if order is None else order.take(packed.view(np.int64))
    return positions.view(np.int64) if order is None else order


def sort_in_memory(tables: Iterable[pa.Table], by: Sequence[str]) -> Iterator[pa.Table]:
    """The `Sort` for rows that fit in memory."""
    if filled := [table for table in tables if table.num_rows]:
        table = pa.concat_tables(filled)
        yield table.take(stable_order(*(ordinals(whole(table[name]))[0] for name in by)))


def running_total(values: Ints | Mask) -> Ints:
    """The total before each position, then the total of all."""
    totals = np.empty(len(values) + 1, np.int64)
    totals[0] = 0
    np.cumsum(values, out=totals[1:])
    return totals


def positions_in(start: Ints, stop: Ints) -> Ints:
    """The positions from each `start` to its `stop`, end to end."""
    before = running_total(sizes := stop - start)
    return np.repeat(start - before[:-1], sizes) + np.arange(before[-1])


def search(values: Ints, targets: Ints, start: Ints, stop: Ints) -> Ints:
    """For each target, the first position from `start` to `stop` that holds no less. Each stretch must be sorted."""
    found, last = start.copy(), stop - 1
    for bit in reversed(range(int((stop - start).max(initial=0)).bit_length())):
        probe = found + (2**bit - 1)
        np.minimum(probe, last, out=probe)
        found += np.multiply(values.take(probe, mode="clip") < targets, 2**bit, out=probe)
    return np.minimum(found, stop, out=found)
