"""The seeded hash of each row, and the random split and the folds that are cut from it."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from featurestore.compute.frame import BATCH_ROWS
from featurestore.definitions.training_set import Split
from featurestore.expr.nodes import Column
from featurestore.offline import draws
from featurestore.offline.rows import Mask
from featurestore.offline.workspace import OUT, Splits, Workspace


class Splitter:
    """Each method gives a value for every row of the workspace. Only `members` get a split."""

    def __init__(self, split: Split, by: list[Column], workspace: Workspace, members: Mask) -> None:
        self.workspace = workspace
        self._split = split
        self._by = by
        self._members = members

    def fractions(self) -> NDArray[np.uint32]:
        """The numbers that splits are cut from."""
        return self._hashes[0]

    def draws(self) -> NDArray[np.int32]:
        """The numbers that folds are cut from."""
        return self._hashes[1]

    def at_random(self) -> Splits:
        (test, validation), fractions = shares(self._split), self.fractions()
        splits = (fractions < int(test * 2**32)).view(np.int8) + (fractions < int((test + validation) * 2**32))
        return np.where(self._members, splits, np.int8(OUT))

    @cached_property
    def _hashes(self) -> tuple[NDArray[np.uint32], NDArray[np.int32]]:
        workspace, seed, count = self.workspace, self._split.seed, len(self._members)
        groups = workspace.collect(self._by) if self._by else None
        fractions, folds = np.empty(count, np.uint32), np.empty(count, np.int32)
        size = BATCH_ROWS * 4 if groups else BATCH_ROWS // 8  # few lookups of each value, or arrays that fit the cache

        def hash_from(start: int) -> None:
            stop = min(start + size, count)
            if groups:
                hashes = draws.hash_values(groups[start:stop], seed)
            else:
                hashes = draws.hash_positions(workspace.start + start, workspace.start + stop, seed)
            fractions[start:stop], folds[start:stop] = draws.fractions(hashes), draws.draws(hashes)

        workspace.resources.map(hash_from, range(0, count, size))
        return fractions, folds


def shares(split: Split) -> tuple[float, float]:
    """Those of test and of validation."""
    assert isinstance(split.test, float) and isinstance(split.validation, float)
    return split.test, split.validation
