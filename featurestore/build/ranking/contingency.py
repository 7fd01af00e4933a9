"""How two columns of codes go together. scikit-learn has these measures, but takes a second to import."""

import numpy as np

from featurestore.build.ranking.columns import Codes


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
