"""The seeded hash behind random splits and folds. Builds depend on its values, so it must never change."""

import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hash_positions(start: int, stop: int, seed: int) -> Hashes:
    return _mix(np.arange(start, stop, dtype=np.uint64), _start(seed))


def hash_values(table: pa.Table, seed: int) -> Hashes:
    """A hash of each row's values, whatever its position."""
    hashes = _start(seed)
    for column in table.columns:
        hashes = _mix(_numbers(column), hashes)
    return hashes


def fractions(hashes: Hashes) -> NDArray[np.uint32]:
    """The half of each hash that decides its split, as a fraction of 2**32."""
    return (hashes >> np.uint64(32)).astype(np.uint32)


def draws(hashes: Hashes) -> NDArray[np.int32]:
    """The other half, which decides its fold."""
    return (hashes & np.uint64(2**31 - 1)).astype(np.int32)


def _start(seed: int) -> Hashes:
    return _mix(np.array([seed], np.uint64), np.zeros(1, np.uint64))


def _mix(values: Hashes, state: Hashes) -> Hashes:
    """SplitMix64's output for the `values`-th step from `state`."""
    x = (values + np.uint64(1)) * _GOLDEN + state
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _numbers(column: pa.ChunkedArray) -> Hashes:
    """Values are hashed as text, so that a group stays on its side if its column turns from integers into text."""
    text = pc.binary_join(column, "\0") if pa.types.is_list(column.type) else column.cast(pa.string())
    encoded = pc.dictionary_encode(text.cast(pa.binary()).combine_chunks())
    digests = b"".join([hashlib.blake2b(value, digest_size=8).digest() for value in encoded.dictionary.to_pylist()])
    codes: NDArray[np.int32] = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    return np.frombuffer(digests + bytes(8), "<u8")[codes]
