"""Numbering the distinct rows of some columns."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def group_numbers(columns: Iterable[pa.ChunkedArray]) -> NDArray[np.int64]:
    """For each row, the number of its combination of values, counted in order of first appearance. NULL is a value."""
    numbers = None
    for column in columns:
        if pa.types.is_list(column.type):
            column = pc.binary_join(column, "\0")
        codes, count = _encode(column)
        numbers = codes if numbers is None else _encode(pa.chunked_array([numbers * count + codes]))[0]
    assert numbers is not None
    return numbers


def first_of_each(numbers: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which rows are the first of their group."""
    return np.diff(np.maximum.accumulate(numbers), prepend=-1) > 0


def _encode(column: pa.ChunkedArray) -> tuple[NDArray[np.int64], int]:
    chunks = pc.dictionary_encode(column, null_encoding="encode").chunks
    codes = np.concatenate([np.empty(0, np.int64), *(chunk.indices.to_numpy() for chunk in chunks)])
    return codes, len(chunks[-1].dictionary) if chunks else 0
