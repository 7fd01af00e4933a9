"""How two columns go together: the measures of a contingency table, and mutual information in nats.

Quantities get the nearest-neighbour estimates of Kraskov et al. (2004) and Ross (2014), with scikit-learn's settings
and so its results. It builds trees to find neighbours along one axis, where a sort is many times faster.
"""

from functools import lru_cache

import numpy as np

from featurestore.build.ranking.columns import Codes, standardized
from featurestore.expr.arrow import Floats


class Contingency:
    """The rows with each pair of codes. It holds only the pairs that occur, as the whole table may be vast."""

    def __init__(self, x: Codes, y: Codes) -> None:
        self._rows, self._x, self._y = len(x), np.bincount(x), np.bincount(y)
        pairs, self._cells = np.unique(x * len(self._y) + y, return_counts=True)
        row, column = np.divmod(pairs, len(self._y))
        # Each cell over what it would be if the columns were independent.
        self._lift = self._cells / self._x[row] * self._rows / self._y[column]
        self.shape = int(np.count_nonzero(self._x)), int(np.count_nonzero(self._y))

    def information(self) -> float:
        """Mutual information, in nats."""
        return max(float(np.sum(self._cells * np.log(self._lift))) / self._rows, 0.0)

    def chi_square(self) -> float:
        """Pearson's statistic."""
        return max(float(np.sum(self._cells * self._lift)) - self._rows, 0.0)

    def agreement(self) -> float:
        """The adjusted Rand index: 1 if the columns group the rows alike, and about 0 if they do so only by chance."""
        both, in_x, in_y = (int(np.sum(sizes * (sizes - 1))) for sizes in (self._cells, self._x, self._y))
        if both == in_x == in_y:
            return 1.0
        by_chance = in_x * in_y / (self._rows * (self._rows - 1))
        return (both - by_chance) / ((in_x + in_y) / 2 - by_chance)


_NEIGHBOURS = 3
_JITTER = 1e-10


def information(x: Codes | Floats, y: Codes | Floats) -> float:
    """Integers are categories, and floats quantities."""
    if len(x) < 2 or x.min() == x.max() or y.min() == y.max():
        return 0.0
    if x.dtype.kind == y.dtype.kind == "i":
        return Contingency(x.astype(np.int64), y.astype(np.int64)).information()
    if x.dtype.kind == "i":
        x, y = y, x
    noise = _noise(len(x))
    line = standardized(np.asarray(x, float)[:, None])[:, 0] + noise[0]
    if y.dtype.kind == "i":
        return max(_with_classes(line, np.asarray(y, np.int64)), 0.0)
    scaled = y / np.abs(y).max()  # so that squares are finite
    scaled /= scaled.std()
    return max(_with_quantity(line, scaled + max(1, np.abs(scaled).mean()) * noise[1]), 0.0)


@lru_cache(maxsize=1)
def _noise(rows: int) -> Floats:
    """Enough to break the ties on each of two axes."""
    return _JITTER * np.random.RandomState(0).standard_normal((2, rows))


def _with_classes(x: Floats, classes: Codes) -> float:
    """From how many rows of any class lie nearer to each row than the third of its own class does."""
    sizes = np.bincount(classes)
    if sizes.max() < 2:
        return 0.0
    if (sizes == 1).any():  # such a row has no neighbour
        paired = sizes[classes] > 1
        x, classes = x[paired], classes[paired]
    order = np.argsort(x)
    line = x[order]
    # NumPy sorts narrow integers by radix.
    x = line[np.argsort(classes[order].astype(np.min_scalar_type(len(sizes))), kind="stable")]
    sizes = sizes[sizes > 1]
    ranks = np.minimum(sizes - 1, _NEIGHBOURS)
    members = np.split(x, np.cumsum(sizes)[:-1])
    reach = np.concatenate([_reach(each, rank) for each, rank in zip(members, ranks.tolist(), strict=True)])
    own = np.average(_digamma(ranks) - _digamma(sizes), weights=sizes)
    return float(_digamma(len(x)) + own - _crowding(line, x, reach))


def _reach(line: Floats, rank: int) -> Floats:
    """How far each of some sorted values is from its `rank`th nearest. Those nearest are a run with it inside."""
    reach, runs = np.full(len(line), np.inf), len(line) - rank
    for place in range(rank + 1):
        inside, least = line[place : place + runs], reach[place : place + runs]
        np.minimum(least, np.maximum(inside - line[:runs], line[rank:] - inside), out=least)
    return reach


def _with_quantity(x: Floats, y: Floats) -> float:
    """From how many rows lie nearer to each row, along either axis, than its third neighbour on the plane does."""
    from scipy.spatial import KDTree

    if len(x) <= _NEIGHBOURS:
        return 0.0
    points = np.column_stack([x, y])
    reach = KDTree(points, balanced_tree=False).query(points, [_NEIGHBOURS + 1], p=np.inf)[0][:, 0]
    found = _digamma(len(x)) + _digamma(_NEIGHBOURS)
    for axis in (x, y):
        order = np.argsort(axis)
        found -= _crowding(line := axis[order], line, reach[order])
    return float(found)


def _crowding(line: Floats, x: Floats, reach: Floats) -> float:
    """The mean digamma of how many of the sorted values `line` are less than `reach` from each `x`, itself included."""
    reach = np.maximum(reach, np.spacing(np.abs(x)))
    first, end = np.searchsorted(line, x - reach, "right"), np.searchsorted(line, x + reach, "left")
    # Rounding can put a bound just past the neighbour that set it.
    first += x - line[first] >= reach
    end -= line[end - 1] - x >= reach
    rows = np.bincount(end - first)
    counts = np.flatnonzero(rows)
    return float(np.average(_digamma(counts), weights=rows[counts]))


def _digamma(counts: Codes | int) -> Floats:
    """SciPy is slow to import, and `init --from` needs only `Contingency`."""
    from scipy.special import digamma

    return np.asarray(digamma(counts))
