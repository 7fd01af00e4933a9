"""The aggregates that need each key's events in order of value: quantiles and distinct counts.

Each takes a batch of events at a time, with the `Runs` of rows that see them, and keeps only a few numbers per row.
"""

import numpy as np
import pyarrow as pa

from featurestore.engine.history.order import ordinals, running_total, stable_order
from featurestore.engine.history.spans import Runs, count_up_to
from featurestore.expr.arrow import Floats, Ints


class Quantile:
    """The quantile at `q` of the `count` values that each row sees, interpolated between its two neighbours."""

    def __init__(self, count: Ints, key: Ints, q: float) -> None:
        self._key = key
        position = (count - 1) * q
        self._share = position - np.floor(position)
        self._ranks = np.stack([np.floor(position), np.ceil(position)], axis=1).astype(np.int64)
        self._neighbours = np.zeros(self._ranks.shape)

    def add(self, values: pa.Array, runs: Runs) -> None:
        numbers = values.cast(pa.float64(), safe=False).to_numpy()
        for ranks, neighbours, leave, count in zip(self._ranks, self._neighbours, runs.leave, runs.count, strict=True):
            here = (ranks >= 0) & (ranks < count)
            seen = np.flatnonzero(leave > runs.enter)
            enter, rows = runs.enter[seen], here.nonzero()[1]
            # Numbering each key's events from 0 leaves fewer bits to find.
            key = self._key[enter]
            labels = np.arange(len(key)) - key.searchsorted(key)
            chosen = _select(labels, enter, leave[seen], rows, ranks[here])
            neighbours[here] = numbers[seen[key.searchsorted(self._key[rows]) + chosen]]
            ranks -= count

    def result(self) -> Floats:
        low, high, share = self._neighbours[:, 0], self._neighbours[:, 1], self._share
        between = low + (high - low) * share
        return np.asarray(np.where(np.isfinite(between), between, low * (1 - share) + high * share))


def _select(labels: Ints, enter: Ints, leave: Ints, rows: Ints, ranks: Ints) -> Ints:
    """For each of `rows`, the label that has that rank among those of the events that it sees.

    This is a wavelet matrix over the log of events entering and leaving. It finds every answer's bits from the top.
    """
    if not len(rows):
        return rows
    events, when = labels.astype(np.int32), np.concatenate([enter, leave])
    log = np.concatenate([events << 1 | 1, events << 1])[stable_order(when)]
    start, stop = np.zeros_like(rows), count_up_to(when, int(rows.max()) + 1)[rows]
    chosen = np.zeros_like(rows)
    for bit in reversed(range(int(labels.max()).bit_length())):
        low = log & (2 << bit) == 0
        lows, present = running_total(low), running_total(low * ((log & 1) * 2 - 1))
        below = present[stop] - present[start]
        high = ranks >= below
        ranks, chosen = ranks - below * high, chosen << 1 | high
        start, stop = (lows[at] + high * (lows[-1] + at - 2 * lows[at]) for at in (start, stop))
        log = log[np.argsort(~low, kind="stable")]
    return chosen


class Distinct:
    """How many different values each row sees. Equal values must come in order of `enter`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._count = np.zeros(shape, np.int64)
        self._value: pa.Scalar | None = None
        self._reach = np.zeros((shape[0], 1), np.int64)

    def add(self, values: pa.Array, runs: Runs) -> None:
        """Trim each run to the rows that no earlier run of its value has reached, and count what is left."""
        fresh = np.concatenate(
            [[not (self._value is not None and values[0].equals(self._value))], np.diff(ordinals(values)[0]) != 0]
        )
        # Lifting each value's runs above those of the value before lets one running maximum serve them all.
        lift = fresh.cumsum() * (runs.rows + 1)
        reach = np.maximum.accumulate(np.hstack([self._reach, runs.leave + lift]), axis=1)
        for count, reached, leave in zip(self._count, reach[:, :-1] - lift, runs.leave, strict=True):
            enter = np.maximum(runs.enter, reached)
            count += count_up_to(enter, runs.rows) - count_up_to(np.maximum(enter, leave), runs.rows)
        self._value, self._reach = values[-1], reach[:, -1:] - lift[-1]

    def result(self) -> Ints:
        return self._count
