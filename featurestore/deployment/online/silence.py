"""Dead feeds. A source that has stopped would give every key an empty window, which training never saw.

A source is silent at a moment if its newest row is older than the shortest window on it, and older than any gap in its
past. The check `fresher_than` sets a limit in place of those two.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from featurestore.deployment.online.layout import Silence, StaleError, shown, shown_length
from featurestore.engine.frame import Frame
from featurestore.engine.history.timing import availability, instants
from featurestore.expr.arrow import HIGHEST, LOWEST, Ints
from featurestore.expr.history import History

# Rows are grouped into steps of this share of the limit, which spares sorting them.
_STEPS_PER_LIMIT = 16


class Watch(NamedTuple):
    """One `node` of history on a timed source, and the shortest `window` of all such nodes, if they have any."""

    node: History
    window: int | None

    @property
    def name(self) -> str:
        return f"{self.node.source}/{self.window}"


def watches(nodes: Iterable[History]) -> list[Watch]:
    """One for each timed source that `nodes` read. A window with an offset is not empty until that has passed too."""
    by_source: dict[str, list[History]] = {}
    for hop in (hop for node in nodes for hop in node.hops() if hop.time and not hop.outcome):
        by_source.setdefault(hop.source, []).append(hop)
    return [
        Watch(
            hops[0], min((hop.window + hop.offset for hop in hops if hop.window and hop.agg != "lookup"), default=None)
        )
        for hops in by_source.values()
    ]


def measure(watch: Watch, events: Frame, as_of: int, fresher_than: int | None) -> Silence | None:
    """The gaps in a source's `events` that are not over by `as_of`, or None if nothing limits them."""
    if not (limit := fresher_than or watch.window):
        return None
    node, step, gaps = watch.node, max(limit // _STEPS_PER_LIMIT, 1), []
    if node.available and not fresher_than:
        # Rows that were all loaded at once show their gaps only by their times.
        newest, until = _gaps(node, events, step, lambda time, _: time)
        limit = int((until - newest)[until <= as_of].max(initial=limit))
    newest, until = _gaps(node, events, step, lambda time, batch: np.maximum(time, availability(node, batch)))
    is_long = until - limit > newest
    for time, end in zip(newest[is_long].tolist(), until[is_long].tolist(), strict=True):
        if end - time > limit and end > as_of:
            gaps.append((time, limit, end))
        limit = fresher_than or max(limit, end - time)
    return Silence(is_fixed=bool(fresher_than), gaps=gaps)


def _gaps(node: History, events: Frame, step: int, known_at: Callable[[Ints, pa.Table], Ints]) -> tuple[Ints, Ints]:
    """The time of each row that was for a while the newest, and when a newer one was known."""
    assert node.time

    def by_step(table: pa.Table) -> pa.Table:
        grouped = table.group_by("step", use_threads=False).aggregate([("known", "min"), ("time", "max")])
        return grouped.select(["step", "known_min", "time_max"]).rename_columns(table.column_names)

    steps = []
    for _, batch in events.scan(list({node.time.id, (node.available or node.time).id})):
        known = known_at(time := instants(batch[node.time.id], node.clock.zone), batch)
        steps.append(by_step(pa.table({"step": known // step, "known": known, "time": time}).filter(time > LOWEST)))
    table = by_step(pa.concat_tables(steps)).sort_by("step")
    newest, first = np.unique(np.maximum.accumulate(table["time"].to_numpy()), return_index=True)
    return newest, np.append(table["known"].to_numpy()[first][1:], HIGHEST)[: len(newest)]


class Pulse:
    """Follows a source from its published `silence` on, as rows are pushed."""

    def __init__(self, source: str, silence: Silence) -> None:
        self._source, self._is_fixed = source, silence.is_fixed
        self._gaps = [list(gap) for gap in silence.gaps]

    def hear(self, times: Iterable[int], available: Iterable[int]) -> None:
        for time, known in zip(times, available, strict=True):
            for gap in self._gaps:
                newest, limit, until = gap
                if newest < time < until:
                    gap[:2] = time, limit if self._is_fixed else max(limit, max(time, known) - newest)

    def check(self, as_of: int) -> None:
        """Refuse if the source is silent at that moment."""
        for newest, limit, until in self._gaps:
            if newest + limit < as_of < until:
                rule = "its `fresher_than`" if self._is_fixed else "its shortest window or its longest gap"
                raise StaleError(
                    f"source '{self._source}' is silent: at {shown(as_of)} its newest row is from {shown(newest)}, "
                    f"which is older than {rule}, {shown_length(limit)}. Restart its feed or, if such gaps are normal, "
                    "set a longer `fresher_than` in the checks of its time column."
                )
