"""A frame that gains, when they are first read, the columns that need all of its rows at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.artifacts.plan import upstream
from featurestore.compute.frame import Frame
from featurestore.compute.resources import Resources
from featurestore.errors import DataError
from featurestore.expr.nodes import DRAW, Expr, Fill, History
from featurestore.history.read import SortCache, read_history, sample_keys
from featurestore.offline.fill import fill
from featurestore.offline.rows import Mask, Rows

# For each row of the source, its position in `SPLITS`, or OUT if it is not in the set.
Splits = NDArray[np.int8]
OUT, TRAIN, VALIDATION, TEST = -1, 0, 1, 2
# The snapshot of a source, by its `name@hash`.
EventsOf = Callable[[str], tuple[Frame, SortCache]]


class Workspace:
    """`definitions` may grow while it is in use. With `must_match`, a join that finds no key at all is an error."""

    def __init__(
        self,
        frame: Frame,
        definitions: Mapping[str, Expr],
        events_of: EventsOf,
        resources: Resources,
        *,
        must_match: bool = False,
    ) -> None:
        self.frame = frame
        self.definitions = definitions
        self.resources = resources
        self.splits: Splits = np.zeros(len(frame), np.int8)
        # For each column of history that has been computed, the rows that found nothing.
        self.found_nothing: dict[str, Mask] = {}
        self._events_of = events_of
        self._must_match = must_match
        self._draws: Callable[[], NDArray[np.int32]] | None = None

    def divide(self, splits: Splits, draws: Callable[[], NDArray[np.int32]]) -> None:
        """Set each row's split. Columns that depended on the last division are forgotten."""
        stale = {DRAW.id, *(id for id, expr in self.definitions.items() if isinstance(expr, Fill))}
        self.frame = self.frame.without(stale)
        self.splits, self._draws = splits, draws

    def rows(self, exprs: Iterable[Expr], mask: Mask | None = None) -> Rows:
        """Rows on which `exprs` can be evaluated."""
        self._provide(list(exprs))
        computed = {id: expr for id, expr in self.definitions.items() if id not in self.frame}
        return Rows(self.frame, computed, self.resources, None if mask is None or mask.all() else mask)

    def members(self, exprs: Iterable[Expr]) -> Rows:
        return self.rows(exprs, self.splits != OUT)

    def train(self, exprs: Iterable[Expr]) -> Rows:
        return self.rows(exprs, self.splits == TRAIN)

    def collect(self, exprs: Iterable[Expr], mask: Mask | None = None) -> pa.Table:
        outputs = {str(position): expr for position, expr in enumerate(exprs)}
        return self.rows(outputs.values(), mask).collect(outputs)

    def _provide(self, exprs: list[Expr]) -> None:
        missing = [id for id in upstream(exprs, self.definitions) if id not in self.frame]
        joins: dict[object, dict[str, History]] = defaultdict(dict)
        for id in missing:
            if isinstance(node := self.definitions.get(id), History):
                ids = tuple(read.id for expr in (*node.keys, *node.args) for read in expr.columns())
                joins[node.source, ids][id] = node
        for nodes in joins.values():
            self._join(nodes)
        if DRAW.id in missing and self._draws:
            self.frame = self.frame.attach(pa.table({DRAW.id: pa.array(self._draws(), mask=self.splits != TRAIN)}))
        for id in missing:
            if isinstance(node := self.definitions.get(id), Fill) and id not in self.frame:
                filled = fill(node, self.collect(node.args), self.splits, self.resources)
                self.frame = self.frame.attach(pa.table({id: filled}))

    def _join(self, nodes: dict[str, History]) -> None:
        node = next(iter(nodes.values()))
        events, cache = self._events_of(node.source)
        found = read_history(nodes, self.frame, events, cache, self.resources)
        if self._must_match and not found.matched:
            raise DataError(
                f"no row's key is in the source that it is joined to: {sample_keys(node, self.frame, events)}."
            )
        self.frame = self.frame.attach(found.columns)
        self.found_nothing |= found.empty
