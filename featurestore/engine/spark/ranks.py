"""Exact order statistics in two passes, with no column ever whole in one place.

The first pass takes evenly spaced values from each sorted stretch, which bracket any rank closely. The second counts
what is below each bracket, and sends only what is inside it to a task that finds the rank there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.local import LocalEngine
from featurestore.engine.protocol import Work
from featurestore.engine.spark.parcels import Delivery, Parcel, deal
from featurestore.engine.spark.shipping import Task
from featurestore.engine.spark.tasks import reply
from featurestore.expr.arrow import LOWEST, Ints
from featurestore.expr.nodes import Expr

if TYPE_CHECKING:
    from featurestore.engine.spark.engine import SparkEngine

# The values that a stretch gives the driver: fewer, if there are very many stretches.
_MARKS_PER_STRETCH = 2048
_MARKS_PER_COLUMN = 2**20


class Ranking(NamedTuple):
    """Integers above the lowest there is, and which ranks are wanted once their count is known."""

    values: Work[Ints]
    reads: Sequence[Expr]
    ranks: Callable[[int], Sequence[int]]


class Ranked(NamedTuple):
    """For each rank, the value there and the next, or the same again if it is the last."""

    total: int
    values: list[tuple[int, int]]


class _Bracket(NamedTuple):
    """The values at two neighbouring `ranks` are from `low` to `high`."""

    ranking: int
    ranks: tuple[int, int]
    low: int
    high: int


def select(engine: SparkEngine, rankings: Sequence[Ranking]) -> list[Ranked]:
    works, reads = [each.values for each in rankings], [read for each in rankings for read in each.reads]
    most = min(max(_MARKS_PER_COLUMN // engine.stretches, 16), _MARKS_PER_STRETCH)
    marks = engine.each(lambda local: [_marks(work(local), most) for work in works], reads)
    totals, brackets, found = [], list[_Bracket](), dict[_Bracket, tuple[int, int]]()
    for number, (ranking, own) in enumerate(zip(rankings, zip(*marks, strict=True), strict=True)):
        values, weights = map(np.concatenate, zip(*own, strict=True))
        order = np.argsort(values)
        values, through = values[order], np.cumsum(weights[order])
        # At most this many values are below a mark without being counted by the marks before it.
        slack = sum(int(each.max(initial=1)) - 1 for _, each in own)
        totals.append(total := int(weights.sum()))
        for rank in ranking.ranks(total) if total else ():
            ranks = rank, min(rank + 1, total - 1)
            low = values[np.searchsorted(through, rank - slack, "right")] if rank >= slack else LOWEST
            high = values[np.searchsorted(through, ranks[1], "right")]
            brackets.append(bracket := _Bracket(number, ranks, int(low), int(high)))
            if not slack or low == high:
                found[bracket] = bracket.low, bracket.high
    if open_ := [bracket for bracket in dict.fromkeys(brackets) if bracket not in found]:
        found |= _search(engine, works, reads, open_)
    return [Ranked(total, [found[b] for b in brackets if b.ranking == number]) for number, total in enumerate(totals)]


def _marks(values: Ints, most: int) -> tuple[Ints, Ints]:
    """Evenly spaced values that end with the highest, and how many values each stands for."""
    ends = np.unique(np.linspace(0, len(values), most + 1).astype(np.int64))
    return np.sort(values)[ends[1:] - 1], np.diff(ends)


def _search(
    engine: SparkEngine, works: Sequence[Work[Ints]], reads: Sequence[Expr], brackets: Sequence[_Bracket]
) -> dict[_Bracket, tuple[int, int]]:
    count = min(engine.tasks.enough_for(len(engine)), len(brackets))

    def send(local: LocalEngine) -> Iterator[Parcel]:
        for ranking in dict.fromkeys(bracket.ranking for bracket in brackets):
            values = np.sort(works[ranking](local))
            numbers = np.array([number for number, each in enumerate(brackets) if each.ranking == ranking])
            starts = np.searchsorted(values, [brackets[number].low for number in numbers], "right")
            stops = np.searchsorted(values, [brackets[number].high for number in numbers], "left")
            inside = pa.array([values[a:b] for a, b in zip(starts, stops, strict=True)], pa.large_list(pa.int64()))
            yield from deal(pa.table({"bracket": numbers, "below": starts, "inside": inside}), numbers % count)

    def find(task: Task, delivery: Delivery) -> list[Parcel]:
        found, rows = {}, delivery["rows"]
        for number in rows["bracket"].unique().to_pylist():
            bracket, own = brackets[number], rows.filter(pc.equal(rows["bracket"], number))
            line = np.concatenate([[bracket.low], np.sort(pc.list_flatten(own["inside"]).to_numpy()), [bracket.high]])
            low, high = line.take(np.array(bracket.ranks) - pc.sum(own["below"]).as_py() + 1, mode="clip")
            found[bracket] = int(low), int(high)
        return [reply(task, found)]

    replies = engine.tasks.results(engine.tasks.deliver(engine.send(send, reads), count, find))
    return {bracket: values for found in replies for bracket, values in found.items()}
