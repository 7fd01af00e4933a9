"""The seeded hash behind random splits and folds. Builds depend on its values, so it must never change."""

import hashlib
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.definitions.training_set import Split
from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.local import OUT, Splits, Workspace
from featurestore.expr.arrays import Mask, mix
from featurestore.expr.nodes import Column

Hashes = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class RowHashes:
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
                hashes = hash_values(groups[start:stop], seed)
            else:
                hashes = hash_positions(workspace.start + start, workspace.start + stop, seed)
            fractions[start:stop], folds[start:stop] = _fractions(hashes), _draws(hashes)

        workspace.resources.map(hash_from, range(0, count, size))
        return fractions, folds


def shares(split: Split) -> tuple[float, float]:
    """Those of test and of validation."""
    assert isinstance(split.test, float) and isinstance(split.validation, float)
    return split.test, split.validation


def hash_positions(start: int, stop: int, seed: int) -> Hashes:
    return _step(np.arange(start, stop, dtype=np.uint64), _start(seed))


def hash_values(table: pa.Table, seed: int) -> Hashes:
    """A hash of each row's values, whatever its position."""
    hashes = _start(seed)
    for column in table.columns:
        hashes = _step(_numbers(column), hashes)
    return hashes


def _fractions(hashes: Hashes) -> NDArray[np.uint32]:
    """The half of each hash that decides its split, as a fraction of 2**32."""
    return (hashes >> np.uint64(32)).astype(np.uint32)


def _draws(hashes: Hashes) -> NDArray[np.int32]:
    """The other half, which decides its fold."""
    return (hashes & np.uint64(2**31 - 1)).astype(np.int32)


def _start(seed: int) -> Hashes:
    return _step(np.array([seed], np.uint64), np.zeros(1, np.uint64))


def _step(values: Hashes, state: Hashes) -> Hashes:
    """SplitMix64's output for the `values`-th step from `state`."""
    return mix((values + np.uint64(1)) * _GOLDEN + state)


def _numbers(column: pa.ChunkedArray) -> Hashes:
    """Values are hashed as text, so that a group stays on its side if its column turns from integers into text."""
    text = pc.binary_join(column, "\0") if pa.types.is_list(column.type) else column.cast(pa.string())
    encoded = pc.dictionary_encode(text.cast(pa.binary()).combine_chunks())
    digests = b"".join([hashlib.blake2b(value, digest_size=8).digest() for value in encoded.dictionary.to_pylist()])
    codes: NDArray[np.int32] = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    return np.frombuffer(digests + bytes(8), "<u8")[codes]
