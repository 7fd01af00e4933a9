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


def rank_words(column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, pa.Array]:
    """Dictionary-encoded text as positions among its sorted words, and those words. NULL stays NULL."""
    dictionaries = [pa.array([], pa.string())]
    starts, end = [], 0
    for chunk in column.chunks:
        # The batches of one row group repeat its dictionary.
        if not chunk.dictionary.equals(dictionaries[-1]):
            dictionaries.append(chunk.dictionary)
            end += len(chunk.dictionary)
        starts.append(end - len(chunk.dictionary))
    merged = pa.concat_arrays(dictionaries).dictionary_encode()
    order = pc.sort_indices(merged.dictionary).cast(pa.int32())
    ranks = pc.inverse_permutation(order).take(merged.indices)
    chunks = [ranks.slice(start).take(chunk.indices) for start, chunk in zip(starts, column.chunks, strict=True)]
    return pa.chunked_array(chunks, pa.int32()), merged.dictionary.take(order)


def first_of_each(numbers: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Which rows are the first of their group."""
    return np.diff(np.maximum.accumulate(numbers), prepend=-1) > 0


def _encode(column: pa.ChunkedArray) -> tuple[NDArray[np.int64], int]:
    chunks = pc.dictionary_encode(column, null_encoding="encode").chunks
    codes = np.concatenate([np.empty(0, np.int64), *(chunk.indices.to_numpy() for chunk in chunks)])
    return codes, len(chunks[-1].dictionary) if chunks else 0
