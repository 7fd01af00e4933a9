"""The events that a few rows can see, from a sorted copy of a source's earlier files and the files appended since.

Sorting a whole source again for one more day would cost as much as all the days before. So the copy is left as it is,
and only the events that the rows ask about are merged with the new ones, until those have grown to a good share of it.
"""

import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.engine.history.cache import SortCache
from featurestore.engine.history.events import SortedEvents, Source
from featurestore.engine.history.kernel import Piece
from featurestore.engine.history.keys import may_be_among
from featurestore.engine.history.order import positions_in, search
from featurestore.engine.history.revisions import REPLACED, replaced_anew
from featurestore.engine.history.spill import Buckets
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints, Mask, take, whole
from featurestore.expr.history import History
from featurestore.expr.nodes import Column
from featurestore.expr.plan import ROW

# Rows are few if there are this many events for each, or if they are no more than `_FEW_ROWS`.
_EVENTS_PER_ROW = 32
_FEW_ROWS = 2**12
# A copy serves for as long as it has this many events for each that was appended.
_EVENTS_PER_APPENDED = 4


class Asked(NamedTuple):
    """What some rows look for: events of their `keys`, with times from `start` to `end`."""

    keys: pa.Table
    start: int
    end: int


def copy_to_extend(events: SortedEvents, rows: int) -> SortedEvents | None:
    """The sorted copy that `Extended` should start from, unless it is better to sort all the events."""
    size = len(events.source.frame)
    if rows > max(size // _EVENTS_PER_ROW, _FEW_ROWS) or events.is_stored:
        return None
    copy = next((each for each in events.before_appends() if each.is_stored), None)
    held = len(copy.source.frame) if copy else 0
    return copy if held and (size - held) * _EVENTS_PER_APPENDED <= held else None


class _Excerpt(NamedTuple):
    """In one piece of a copy, the events from `first` to `stop` for each of the keys that are numbered `key`."""

    piece: Piece
    key: Ints
    first: Ints
    stop: Ints


class Extended(SortedEvents):
    """The events of a timed `source` that are `asked` for, and some more. They last only as long as the scratch folder.

    Every appended event is checked, as it would be if the source were sorted whole.
    """

    def __init__(
        self,
        node: History,
        columns: Sequence[Column],
        source: Source,
        copy: SortedEvents,
        asked: Asked,
        resources: Resources,
    ) -> None:
        self._whole, self._copy, self._asked, self._start = source.frame, copy, asked, len(copy.source.frame)
        copy.prepare(afresh=False)
        # With revisions, the one event that `_excerpts` keeps for each key could turn out to have been replaced.
        self._span = (LOWEST, HIGHEST) if node.id else (asked.start, asked.end)
        self._found = resources.map(self._excerpts, range(copy.buckets if len(asked.keys) else 0))
        appended = source.between(self._start, len(source.frame), SortCache(None, uuid.uuid4().hex))
        size = sum(int((each.stop - each.first).sum()) for _, excerpts in self._found for each in excerpts)
        super().__init__(node, columns, appended, resources, size + len(appended.frame))

    def _excerpts(self, bucket: int) -> tuple[pa.Table, list[_Excerpt]]:
        """A bucket's keys, and its events that are asked for. Each key keeps one, to show that the source has it."""
        keys, sizes = self._copy.keys(bucket)
        asked, excerpts = np.flatnonzero(may_be_among(keys, self._asked.keys)), []
        for piece in self._copy.pieces(bucket, sizes.sum()) if len(asked) else ():
            low, high = (piece.starts.take(at, mode="clip") for at in (asked, asked + 1))
            key, low, high = asked[low < high], low[low < high], high[low < high]
            first, stop = (search(piece.time, np.full(len(key), bound), low, high) for bound in self._span)
            first = np.minimum(first, high - 1)
            excerpts.append(_Excerpt(piece, key, first, np.maximum(stop, first + 1)))
        return keys, excerpts

    def _fill(self, buckets: Buckets, columns: dict[str, Column]) -> None:
        super()._fill(buckets, columns)
        self._resources.map(lambda bucket: self._deal_copied(bucket, columns, buckets), range(len(self._found)))

    def _deal_copied(self, bucket: int, columns: dict[str, Column], buckets: Buckets) -> None:
        """Deal what one bucket of the copy gives. Its ranks are negative, since it comes first in the source."""
        keys, excerpts = self._found[bucket]
        for number, (piece, key, first, stop) in enumerate(excerpts):
            at = positions_in(first, stop)
            stored = {"time": piece.time, "available": piece.available, "replaced": piece.replaced}
            clocks = {name: clock[at] for name, clock in stored.items() if clock is not None}
            kept = np.ones(len(at), bool)
            if self._node.id:
                clocks[ROW] = self._copy.positions(bucket, number)[at]
                clocks["replaced"] = self._revised(clocks[ROW], clocks.get("replaced", HIGHEST))
                kept = clocks["replaced"] > clocks.get("available", LOWEST)
            values = {name: take(whole(piece.columns[each.id]), at) for name, each in columns.items()}
            self._add(buckets, keys.take(np.repeat(key, stop - first)), clocks, values, kept, bucket - len(self._found))

    def _can_be_asked_for(self, keys: pa.Table) -> Mask:
        return super()._can_be_asked_for(keys) & may_be_among(keys, self._asked.keys)

    @cached_property
    def _revisions(self) -> tuple[Ints, Ints]:
        return replaced_anew(self._node, self._whole, self._start, self._resources)

    @cached_property
    def _replaced(self) -> pa.Table:
        if not self._node.id:
            return pa.table({})
        positions, replaced = self._revisions
        return pa.table({REPLACED: replaced[positions >= self._start]})

    def _revised(self, rows: Ints, copied: Ints | int) -> Ints:
        """When the states at some positions are replaced, given when the copy has them replaced."""
        positions, replaced = (np.append(each, HIGHEST) for each in self._revisions)
        at = positions.searchsorted(rows)
        return np.where(positions[at] == rows, replaced[at], copied)
