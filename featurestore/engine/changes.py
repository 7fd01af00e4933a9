"""What changed between two snapshots of a source, and which rows' history that can affect.

Every answer errs on one side only: a row may be called affected when it is not, and never the reverse.
"""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame
from featurestore.engine.history.read import EventsOf, SortCache, derived_in, joins_among, read_history
from featurestore.engine.history.revisions import sharing_ids
from featurestore.engine.history.timing import Timing, availability, instants, newest
from featurestore.engine.local import LocalEngine
from featurestore.engine.resources import Resources
from featurestore.expr import const
from featurestore.expr.arrow import ARROW_TYPES, HIGHEST, LOWEST, Ints, Mask
from featurestore.expr.history import History
from featurestore.expr.nodes import column
from featurestore.storage.manifest import FileRows

# Of a touched event: its time, and the first moment at which the change to it can be seen.
TIME, KNOWN = column("#time", "timestamp"), column("#known", "timestamp")
# If most of a source has changed, finding the rows that it spares costs more than it saves, unless it is this small.
_FEW_EVENTS = 2**16
_BLOCK_ROWS = 2**10


class Shared(NamedTuple):
    """Consecutive rows that two snapshots both hold, with the position of the first in each."""

    before: int
    after: int
    rows: int


def shared_rows(before: FileRows, after: FileRows) -> list[Shared]:
    """The rows of the files that are in both snapshots, and in the same order, since order settles ties."""
    old, new = (list(accumulate((rows for _, rows in files), initial=0)) for files in (before, after))
    blocks = SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    return [Shared(old[a], new[b], old[a + size] - old[a]) for a, b, size in blocks if old[a + size] > old[a]]


class Changes:
    """The difference that it makes to read history from `after`, and not from `before`.

    `files` are those of each source in `before`, which is itself opened only to read what has since been removed.
    """

    def __init__(self, files: Mapping[str, FileRows], before: EventsOf, after: EventsOf, resources: Resources) -> None:
        self._files, self._before, self._after, self._resources = files, before, after, resources

    def affected(self, nodes: Mapping[str, History], rows: LocalEngine, among: Mask) -> dict[str, Mask]:
        """For each of `nodes`, which one join answers, the rows `among` some whose answer may have changed.

        A row is taken to have the keys that it had. If those are history too, ask about that history as well.
        """
        node, reaches = next(iter(nodes.values())), {id: _reach(each) for id, each in nodes.items()}
        if not any(self._differs(hop.source) for each in nodes.values() for hop in each.hops()) or not among.any():
            return dict.fromkeys(nodes, np.zeros(len(rows), bool))
        if self._is_mostly_new(node.source):
            return dict.fromkeys(nodes, among)
        touched, times = self.touched(list(nodes.values())), _row_times(node, rows)
        probes = {reach: _probe(nodes[id]) for id, reach in reaches.items()}
        found = dict(zip(probes, self._seeing([*probes.values()], touched, rows, times, among), strict=True))
        return {id: found[reaches[id]] | among & self._may_mature(each, times) for id, each in nodes.items()}

    def touched(self, nodes: Sequence[History]) -> pa.Table:
        """The events that were added, removed or revised, or whose derived columns may have changed.

        `nodes` share their source and keys. The table has those keys, by id, then `TIME` and `KNOWN`. An event whose
        key may have changed is there under both.
        """
        node, derived = nodes[0], derived_in(nodes)
        shared = shared_rows(self._files[node.source], self._after(node.source)[1].files)
        now = LocalEngine(self._after(node.source)[0], derived, self._after, self._resources)
        is_old = _covered(len(now), [(each.after, each.rows) for each in shared])
        changed = [(now, ~is_old)]
        if sum(each.rows for each in shared) < sum(rows for _, rows in self._files[node.source]):
            then = LocalEngine(self._before(node.source)[0], derived, self._before, self._resources)
            changed.append((then, ~_covered(len(then), [(each.before, each.rows) for each in shared])))
        found = [_described(node, events, chosen) for events, chosen in changed]

        # An old event is described as it is now and, if its key is derived, as it was.
        views = [now]
        if any(key.id in derived for key in node.keys):
            views.append(LocalEngine(now.frame, derived, self._before, self._resources))
        if node.id and (changes := pa.concat_tables(found)).num_rows:
            ids = [events.subset(chosen, node.id).collect(node.id) for events, chosen in changed]
            states = is_old & sharing_ids(node, now.frame, pa.concat_tables(ids), self._resources)
            since = _ticks(changes, KNOWN.id).min() if node.available else LOWEST
            found += [_described(node, view, states, since) for view in views]
        for hops in joins_among(derived, derived):
            rederived = np.logical_or.reduce([*self.affected(hops, now, is_old).values()])
            found += [_described(node, view, rederived) for view in views if rederived.any()]
        every = pa.concat_tables(found)
        return every.filter(_ticks(every, TIME.id) != LOWEST)  # a deletion need not have a time

    def _differs(self, source: str) -> bool:
        return self._files[source] != self._after(source)[1].files

    def _is_mostly_new(self, source: str) -> bool:
        events, cache = self._after(source)
        kept = sum(each.rows for each in shared_rows(self._files[source], cache.files))
        return len(events) + sum(rows for _, rows in self._files[source]) - 2 * kept > max(kept, _FEW_EVENTS)

    def _seeing(
        self, probes: Sequence[History], touched: pa.Table, rows: LocalEngine, times: Ints, among: Mask
    ) -> list[Mask]:
        """For each probe, the rows that see one of the touched events. Times rule most rows out before keys do."""
        found, node = [np.zeros(len(rows), bool) for _ in probes], probes[0]
        near = among & _near(probes, touched, times) if touched.num_rows else np.zeros(len(rows), bool)
        if near.any():
            asking = rows.subset(near, node.args)
            frame = Frame.of_table(asking.rows(node.args).collect({each.id: each for each in node.row_columns}))
            named = {str(number): probe for number, probe in enumerate(probes)}
            cache = SortCache(None, uuid.uuid4().hex)
            answers = read_history(named, frame, Frame.of_table(touched), cache, self._resources)
            for mask, name in zip(found, named, strict=True):
                mask[near] = ~answers.empty[name]
        return found

    def _may_mature(self, node: History, times: Ints) -> Mask | bool:
        """The rows whose outcome is not yet known by the files that both snapshots have."""
        if not node.outcome or node.outcome.complete_until is not None or not self._differs(node.source):
            return False
        events, cache = self._after(node.source)
        shared = shared_rows(self._files[node.source], cache.files)
        ends = [newest(node, events.between(each.after, each.after + each.rows)) for each in shared]
        return Timing.of(node).as_of(times) > int(np.max([(LOWEST, LOWEST), *ends], axis=0).min())


def _reach(node: History) -> object:
    """Nodes that agree in this look at the same events."""
    return Timing.of(node), node.window


def _probe(node: History) -> History:
    """History of the touched events, which finds nothing for a row unless `node` looks where one of them is."""
    is_late = node.time and (node.available or node.clock.known_at_end)
    return History(
        "timestamp" if node.time and node.agg == "lookup" else "int",
        (*node.row_keys, *filter(None, [node.row_time])),
        node.source,
        node.keys,
        time=node.time and TIME,
        available=KNOWN if is_late else None,
        value=TIME,
        where=None,
        agg="lookup" if node.time and node.agg == "lookup" else "count",
        window=node.window,
        q=None,
        offset=node.offset,
        clock=replace(node.clock, known_at_end=False),
        outcome=node.outcome and replace(node.outcome, complete_until=HIGHEST),
    )


def _near(probes: Sequence[History], touched: pa.Table, times: Ints) -> Mask:
    """The rows whose times let some probe see some of the span from the first touched event to the last."""
    if not probes[0].time:
        return np.ones(len(times), bool)
    when, known = _ticks(touched, TIME.id), int(_ticks(touched, KNOWN.id).min())
    first, last = int(when.min()), int(when.max())

    def reaches(probe: History, earliest: Ints, latest: Ints) -> Mask:
        timing = Timing.of(probe)
        found = timing.end(latest) > first
        if probe.available:
            found &= timing.as_of(latest) >= known
        return found if probe.window is None else found & (timing.start(earliest, probe.window) <= last)

    # No rule gives a later row an earlier bound, so a block's least and greatest times answer for all its rows.
    starts = np.arange(0, len(times), _BLOCK_ROWS)
    earliest, latest = np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)
    blocks = np.logical_or.reduce([reaches(probe, earliest, latest) for probe in probes])
    near = np.repeat(blocks, _BLOCK_ROWS)[: len(times)]
    near[near.copy()] = np.logical_or.reduce([reaches(probe, *[times[near]] * 2) for probe in probes])
    return near


def _described(node: History, events: LocalEngine, chosen: Mask, since: int = LOWEST) -> pa.Table:
    """The keys, `TIME` and `KNOWN` of some events, whose change is not seen before `since`."""
    reads = {each.id: each for each in (*node.keys, node.time, node.time and node.available) if each}
    table = events.subset(chosen, reads.values()).rows(reads.values()).collect(reads or {TIME.id: const(0)})
    time = instants(table[node.time.id], node.clock.zone) if node.time else np.zeros(len(table), np.int64)
    known = np.maximum(availability(node, table), since) if node.time else time
    clocks = {TIME.id: time, KNOWN.id: known}
    keys = {key.id: table[key.id] for key in node.keys}
    return pa.table(keys | {id: pa.array(ticks, ARROW_TYPES["timestamp"]) for id, ticks in clocks.items()})


def _row_times(node: History, rows: LocalEngine) -> Ints:
    if not node.row_time:
        return np.ones(len(rows), np.int64)
    return instants(rows.collect([node.row_time])[0], node.clock.row_zone)


def _ticks(events: pa.Table, id: str) -> Ints:
    return np.asarray(events[id].cast(pa.int64()).to_numpy())


def _covered(size: int, ranges: Sequence[tuple[int, int]]) -> Mask:
    """The rows that are in some ranges, each given as a start and a length."""
    covered = np.zeros(size, bool)
    for start, rows in ranges:
        covered[start : start + rows] = True
    return covered
