"""What changed between two snapshots of a source, and which rows' history that can affect.

Every answer errs on one side only: a row may be called affected when it is not, and never the reverse.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame, blank, gaps_between
from featurestore.engine.history.read import EventsOf, SortCache, derived_in, joins_among, read_history
from featurestore.engine.history.revisions import sharing_ids
from featurestore.engine.history.timing import Timing, availability, instants, newest
from featurestore.engine.local import LocalEngine
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import ARROW_TYPES, HIGHEST, LOWEST, Ints, Mask
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, column
from featurestore.storage.manifest import FileRows

# Of a touched event: its time, and the first moment at which the change to it can be seen.
TIME, KNOWN = column("#time", "timestamp"), column("#known", "timestamp")
# If most of a source has changed, finding the rows that it spares costs more than it saves, unless it is this small.
_FEW_EVENTS = 2**16
# Given the earliest and the latest time of each of some sets of rows, it flags the sets in which a row may pass.
_TimeTest = Callable[[Ints, Ints], Mask]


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


def shared_mask(shared: Sequence[Shared], size: int) -> Mask:
    """Which of the later snapshot's rows are shared."""
    mask = np.zeros(size, bool)
    for _, start, rows in shared:
        mask[start : start + rows] = True
    return mask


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
        node = next(iter(nodes.values()))
        if not any(self._differs(hop.source) for each in nodes.values() for hop in each.hops()) or not among.any():
            return dict.fromkeys(nodes, np.zeros(len(rows), bool))
        if self._is_mostly_new(node.source):
            return dict.fromkeys(nodes, among)
        by_reach = {_reach(each): each for each in nodes.values()}
        found = self._seeing([*map(_probe, by_reach.values())], self.touched([*nodes.values()]), rows, among)
        for mask, each in zip(found, by_reach.values(), strict=True):
            if each.outcome and each.outcome.complete_until is None and self._differs(each.source):
                mask |= among & _by_time(each, rows, partial(_is_known_after, each, self._complete_in_both(each)))
        masks = dict(zip(by_reach, found, strict=True))
        return {id: masks[_reach(each)] for id, each in nodes.items()}

    def touched(self, nodes: Sequence[History]) -> pa.Table:
        """The events that were added, removed or revised, or whose derived columns may have changed.

        `nodes` share their source and keys. The table has those keys, by id, then `TIME` and `KNOWN`. An event whose
        key may have changed is there under both.
        """
        node, derived = nodes[0], derived_in(nodes)
        (events, cache), resources = self._after(node.source), self._resources
        shared = shared_rows(self._files[node.source], cache.files)
        size = sum(rows for _, rows in self._files[node.source])
        added = gaps_between([(each.after, each.after + each.rows) for each in shared], len(events))
        removed = gaps_between([(each.before, each.before + each.rows) for each in shared], size)
        # The range of no rows gives the table its columns when nothing else does.
        changed = [LocalEngine(events.between(*gap), derived, self._after, resources) for gap in added or [(0, 0)]]
        changed += [
            LocalEngine(self._before(node.source)[0].between(*gap), derived, self._before, resources) for gap in removed
        ]
        found = [_described(node, each) for each in changed]

        now = LocalEngine(events, derived, self._after, resources)
        # An old event is described as it is now and, if its key is derived, as it was.
        views = [now]
        if any(key.id in derived for key in node.keys):
            views.append(LocalEngine(events, derived, self._before, resources))
        if node.id and (changes := pa.concat_tables(found)).num_rows:
            states = sharing_ids(node, events, pa.concat_tables(each.collect(node.id) for each in changed), resources)
            since = int(_ticks(changes, KNOWN.id).min()) if node.available else LOWEST
            found += [_described(node, view.subset(states, _describing(node)), since) for view in views]
        for hop in joins_among(derived, derived):
            rederived = reduce(np.logical_or, self.affected(hop, now, shared_mask(shared, len(now))).values())
            if rederived.any():
                found += [_described(node, view.subset(rederived, _describing(node))) for view in views]
        every = pa.concat_tables(found)
        return every.filter(_ticks(every, TIME.id) != LOWEST)  # a deletion need not have a time

    def _differs(self, source: str) -> bool:
        return self._files[source] != self._after(source)[1].files

    def _is_mostly_new(self, source: str) -> bool:
        events, cache = self._after(source)
        kept = sum(each.rows for each in shared_rows(self._files[source], cache.files))
        return len(events) + sum(rows for _, rows in self._files[source]) - 2 * kept > max(kept, _FEW_EVENTS)

    def _seeing(self, probes: Sequence[History], touched: pa.Table, rows: LocalEngine, among: Mask) -> list[Mask]:
        """For each probe, the rows that see one of the touched events. Times rule most rows out before keys do."""
        found, node = [np.zeros(len(rows), bool) for _ in probes], probes[0]
        if not touched.num_rows:
            return found
        near = among & _by_time(node, rows, _reaching(probes, touched)) if node.time else among
        if near.any():
            asking = rows.subset(near, node.args)
            frame = Frame.of_table(asking.rows(node.args).collect({each.id: each for each in node.row_columns}))
            named = {str(number): probe for number, probe in enumerate(probes)}
            cache = SortCache(None, uuid.uuid4().hex)
            answers = read_history(named, frame, Frame.of_table(touched), cache, self._resources)
            for mask, name in zip(found, named, strict=True):
                mask[near] = ~answers.empty[name]
        return found

    def _complete_in_both(self, node: History) -> int:
        """A time up to which both snapshots are complete. An outcome that is known later may be NULL in only one."""
        events, cache = self._after(node.source)
        shared = shared_rows(self._files[node.source], cache.files)
        ends = [newest(node, events.between(each.after, each.after + each.rows)) for each in shared]
        return int(np.max([(LOWEST, LOWEST), *ends], axis=0).min())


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


def _reaching(probes: Sequence[History], touched: pa.Table) -> _TimeTest:
    """Whether a row's time lets some probe see some of the span from the first touched event to the last."""
    when, known = _ticks(touched, TIME.id), int(_ticks(touched, KNOWN.id).min())
    first, last = int(when.min()), int(when.max())

    def reaches(probe: History, earliest: Ints, latest: Ints) -> Mask:
        timing = Timing.of(probe)
        found = timing.end(latest) > first
        if probe.available:
            found &= timing.as_of(latest) >= known
        return found if probe.window is None else found & (timing.start(earliest, probe.window) <= last)

    return lambda earliest, latest: reduce(np.logical_or, (reaches(probe, earliest, latest) for probe in probes))


def _is_known_after(outcome: History, moment: int, _: Ints, latest: Ints) -> Mask:
    return Timing.of(outcome).as_of(latest) > moment


def _by_time(node: History, rows: LocalEngine, test: _TimeTest) -> Mask:
    """The rows whose times pass a test. No rule gives a later row an earlier bound, so most batches fail it whole."""
    assert node.row_time
    reader, found, start = rows.rows([node.row_time]), np.zeros(len(rows), bool), 0
    for batch in reader.batches(reader.program({"": node.row_time})):
        times = instants(batch[0], node.clock.row_zone)
        if len(times) and test(times.min(keepdims=True), times.max(keepdims=True))[0]:
            found[start : start + len(times)] = test(times, times)
        start += len(times)
    return found


def _describing(node: History) -> list[Column]:
    return [each for each in (*node.keys, node.time, node.time and node.available) if each]


def _described(node: History, events: LocalEngine, since: int = LOWEST) -> pa.Table:
    """The keys, `TIME` and `KNOWN` of some events, whose change is not seen before `since`."""
    reads = {each.id: each for each in _describing(node)}
    table = events.rows(reads.values()).collect(reads) if reads else blank(len(events))
    time = instants(table[node.time.id], node.clock.zone) if node.time else np.zeros(len(table), np.int64)
    known = np.maximum(availability(node, table), since) if node.time else time
    keys, clocks = {key.id: table[key.id] for key in node.keys}, {TIME.id: time, KNOWN.id: known}
    return pa.table(keys | {id: pa.array(ticks, ARROW_TYPES["timestamp"]) for id, ticks in clocks.items()})


def _ticks(events: pa.Table, id: str) -> Ints:
    return np.asarray(events[id].cast(pa.int64()).to_numpy())
