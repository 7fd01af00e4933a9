"""Answer `History` expressions for a frame of rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from featurestore.engine.frame import Frame
from featurestore.engine.history.cache import MissingError, SortCache
from featurestore.engine.history.join import BucketJoin, Found
from featurestore.engine.history.keys import can_match, first_keys
from featurestore.engine.history.timing import Timing, complete_until, with_completeness
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, listed
from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, identity
from featurestore.expr.plan import upstream
from featurestore.expr.serial import to_json

__all__ = [
    "EventsOf", "Found", "SortCache", "derived_in", "joins_among", "no_match", "read_history",
    "refuse_other_key_types", "sample_keys", "with_formulas",
]  # fmt: skip

# The snapshot of a source, by its `name@hash`.
EventsOf = Callable[[str], tuple[Frame, SortCache]]
# The more columns are answered at once, the fewer rows can be, and each share of the rows is a pass over the events.
_NODES_AT_ONCE = 64


def read_history(
    nodes: Mapping[str, History],
    rows: Frame,
    events: Frame,
    cache: SortCache,
    resources: Resources,
    events_of: EventsOf | None = None,
) -> Found:
    """Compute `nodes`, which share their source, keys and arguments. `events` is that source's snapshot.

    A join of joins reads its other sources from `events_of`, unless `events` already has the derived columns.
    """
    source = _Source(derived_in(nodes.values()), events, cache, events_of, resources)
    if not _can_join(node := next(iter(nodes.values()))):
        refuse_other_key_types(node, rows, source.frame_with(node.keys))
    _keep_freed_memory(resources)
    on_disk = 8 * len(nodes) * len(rows) > resources.memory_limit // 4
    turns = _in_turns(with_completeness(nodes, partial(complete_until, events=events)))
    found = [_run(partial(BucketJoin, turn, rows, resources, on_disk), source) for turn in turns]
    columns = {name: each.columns[name] for each in found for name in each.columns.column_names}
    empty = {name: mask for each in found for name, mask in each.empty.items()}
    return Found(pa.table({name: columns[name] for name in nodes}), empty, found[0].matched)


def _keep_freed_memory(resources: Resources) -> None:
    """Have the C allocator reuse one bucket's arrays for the next, instead of faulting in new pages for each.

    glibc gives freed memory back to the system once it exceeds twice the largest block that was ever freed. The block
    that is freed here is never touched, so it costs nothing.
    """
    np.empty(min(resources.thread_memory // 8, 2**24), np.uint8)


def _in_turns(nodes: Mapping[str, History]) -> Iterator[dict[str, History]]:
    """A few nodes at a time. The aggregates of one value and window stay together, since they share their work."""
    alike: dict[object, dict[str, History]] = defaultdict(dict)
    for name, node in nodes.items():
        alike[identity(node.value), identity(node.where), Timing.of(node), node.window][name] = node
    turn: dict[str, History] = {}
    for group in alike.values():
        if len(turn) >= _NODES_AT_ONCE:
            yield turn
            turn = {}
        turn |= group
    yield turn


def _run(join: Callable[["_Source"], BucketJoin], source: "_Source") -> Found:
    """A cache that cannot be written, or that is emptied while it is being read, is done without."""
    with suppress(MissingError, OSError):
        with suppress(MissingError):
            return join(source).run(afresh=False)
        return join(source).run(afresh=True)
    return join(replace(source, stored_cache=replace(source.stored_cache, folder=None))).run(afresh=True)


def joins_among(ids: Iterable[str], definitions: Mapping[str, Expr]) -> list[dict[str, History]]:
    """The columns of history among `ids`, in groups that one join answers, each after those that give it a key."""
    joins: dict[object, dict[str, History]] = defaultdict(dict)
    for id in ids:
        if isinstance(node := definitions.get(id), History):
            joins[node.source, tuple(read.id for read in (*node.keys, *node.row_columns))][id] = node

    def joins_behind(nodes: dict[str, History]) -> int:
        reads = upstream(next(iter(nodes.values())).args, definitions)
        return sum(isinstance(definitions.get(id), History) for id in reads)

    return sorted(joins.values(), key=joins_behind)


def derived_in(nodes: Iterable[History]) -> dict[str, Expr]:
    """The definitions of all the columns that some nodes of one source derive for its events."""
    return {id: expr for node in nodes for id, expr in node.derived.items()}


def with_formulas(
    frame: Frame, columns: Iterable[Column], definitions: Mapping[str, Expr], resources: Resources
) -> Frame:
    """The frame with those of `columns` that it lacks. It must have whatever history they read."""
    if not (missing := {column.id: column for column in columns if column.id not in frame}):
        return frame
    formulas = {id: expr for id, expr in definitions.items() if id not in frame}
    return frame.attach(Rows(frame, formulas, resources).collect(missing))


def refuse_other_key_types(node: History, rows: Frame, events: Frame) -> None:
    for own, other in zip(node.row_keys, node.keys, strict=True):
        if not can_match(own.type, other.type):
            raise DataError(
                f"the rows' key is {own.type} and that of source '{node.source}' is {other.type}, so they cannot be "
                f"compared: {sample_keys(node, rows, events)}. Give them one type with `types`."
            )


def no_match(node: History, rows: Frame, events: Frame) -> DataError:
    return DataError(f"no row's key is in the source that it is joined to: {sample_keys(node, rows, events)}.")


def sample_keys(node: History, rows: Frame, events: Frame) -> str:
    """A clause that shows a few keys from each side of the join that has its keys at hand."""

    def sample(frame: Frame, keys: Sequence[Column]) -> str:
        return listed(first_keys(frame, keys)) or "none" if all(key.id in frame for key in keys) else "computed ones"

    own, other = sample(rows, node.row_keys), sample(events, node.keys)
    return f"the rows have keys such as {own}, and '{node.source}' has {other}"


def _can_join(node: History) -> bool:
    return all(can_match(own.type, other.type) for own, other in zip(node.row_keys, node.keys, strict=True))


@dataclass
class _Source:
    """A source's rows. Derived columns are computed only when the cache lacks them, and then once."""

    derived: Mapping[str, Expr]
    frame: Frame
    stored_cache: SortCache
    events_of: EventsOf | None
    resources: Resources
    # Whether it is an error for a hop to match no key. Some of a source's files may well have none that matches.
    must_match: bool = True

    def __post_init__(self) -> None:
        self._extended = self.frame

    @property
    def cache(self) -> SortCache:
        """What is derived from rows that are not worth caching is not worth it either."""
        lasts = all(cache.folder for cache in self._caches_behind(self.derived))
        return self.stored_cache if lasts else replace(self.stored_cache, folder=None)

    def identify(self, column: Column) -> object:
        if column.id in self.frame or column.id not in self.derived:
            return self.frame.stored.get(column.id, (column.id, column.type))
        ids = sorted(upstream([column], self.derived).keys() & self.derived.keys())
        definitions = [to_json(self.derived[id], lambda table: repr(table.rows.to_pydict())) for id in ids]
        return [column.id, definitions, [cache.snapshot_id for cache in self._caches_behind(ids)]]

    def frame_with(self, columns: Sequence[Column]) -> Frame:
        frame = self._extended
        for nodes in joins_among(
            [id for id in upstream(columns, self._missing(frame)) if id not in frame], self.derived
        ):
            assert self.events_of
            node = next(iter(nodes.values()))
            rows = with_formulas(frame, node.row_columns, self.derived, self.resources)
            events, cache = self.events_of(node.source)
            found = read_history(nodes, rows, events, cache, self.resources, self.events_of)
            if self.must_match and len(rows) and not found.matched:
                raise no_match(node, rows, events)
            frame = rows.attach(found.columns)
        self._extended = with_formulas(frame, columns, self.derived, self.resources)
        return self._extended

    def between(self, start: int, stop: int, cache: SortCache) -> Self:
        return replace(self, frame=self.frame.between(start, stop), stored_cache=cache, must_match=False)

    def _missing(self, frame: Frame) -> dict[str, Expr]:
        return {id: expr for id, expr in self.derived.items() if id not in frame}

    def _caches_behind(self, ids: Iterable[str]) -> list[SortCache]:
        joins = [node for id in ids if id not in self.frame and isinstance(node := self.derived[id], History)]
        sources = sorted({hop.source for node in joins for hop in node.hops()})
        return [self.events_of(source)[1] for source in sources] if self.events_of else []
