"""Finding a batch's values in a table, with the rows kept in order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import ARROW_TYPES, conform
from featurestore.expr.keys import comparable
from featurestore.expr.nodes import Lookup, Type

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Past so many keys a hash table outgrows the processor's cache, and DuckDB's takes half of the time of Arrow's.
MANY_KEYS = 250_000
_MOST_CELLS = 2**20
# Gives this thread's cursor. It is called only if there is a query to run, since a database is slow to open.
Cursor = Callable[[], "DuckDBPyConnection"]


def _comparable(values: Any, type: Type) -> Any:
    return comparable(values.cast(ARROW_TYPES[type]))


class _Finder:
    """Finds where each value is in `known`, or NULL. NULL is a value like any other."""

    def __init__(self, known: pa.Array, type: Type) -> None:
        self._known = known
        self._type = type
        self._recent = threading.local()

    def __call__(self, column: pa.ChunkedArray, cursor: Cursor | None = None) -> pa.ChunkedArray:
        if pa.types.is_dictionary(column.type):
            return pa.chunked_array(map(self._through_dictionary, column.chunks), pa.int32())
        values = _comparable(column, self._type)
        if cursor and len(self._known) > MANY_KEYS:
            return self._through_join(values, cursor())
        return pc.index_in(values, self._known)

    def _through_join(self, values: pa.ChunkedArray, cursor: DuckDBPyConnection) -> pa.ChunkedArray:
        asked, known = (
            cursor.from_arrow(pa.table({"key": keys, name: np.arange(len(keys), dtype=np.int32)})).set_alias(name)
            for name, keys in (("asked", values), ("known", self._known))
        )
        pairs = asked.join(known, "asked.key IS NOT DISTINCT FROM known.key").project("asked.asked, known.known")
        at, rows = pairs.to_arrow_table().columns
        found = np.full(len(values), -1, np.int32)
        found[at.to_numpy()] = rows.to_numpy()
        return pa.chunked_array([pa.array(found, mask=found < 0)])

    def _through_dictionary(self, chunk: pa.DictionaryArray) -> pa.Array:
        if not chunk.null_count and chunk.dictionary.equals(self._known[: len(chunk.dictionary)]):
            return chunk.indices
        # Each search hashes all of `known`, and the batches of one row group repeat its dictionary.
        words, found = getattr(self._recent, "search", (None, pa.nulls(0)))
        if words is None or not words.equals(chunk.dictionary):
            words = chunk.dictionary
            found = pc.index_in(pa.concat_arrays([words, pa.nulls(1, words.type)]), self._known)
            self._recent.search = words, found
        return found.take(chunk.indices.fill_null(len(words)) if chunk.indices.null_count else chunk.indices)


def is_in(column: pa.ChunkedArray, members: Sequence[Any], type: Type) -> pa.ChunkedArray:
    """SQL's IN: NULL for a NULL, and for a value that is not found when one of the members is NULL."""
    found = _Finder(_comparable(pa.array(members, ARROW_TYPES[type]), type), type)(column).is_valid()
    return pc.if_else(pc.and_(found, column.is_valid()) if None in members else column.is_valid(), found, None)


class _Pairs:
    """Finds the first row that has each pair of codes, or NULL."""

    def __init__(self, first: pa.Array, second: pa.Array) -> None:
        height, self._width = ((pc.max(codes).as_py() or 0) + 1 for codes in (first, second))
        self._known = self._cells(first, second)
        # Where the possible pairs are few, each is looked for once, and a batch needs no hashing.
        is_small = height * self._width <= min(4 * len(first), _MOST_CELLS)
        self._grid = pc.index_in(np.arange(height * self._width), self._known) if is_small else None

    def _cells(self, first: Any, second: Any) -> Any:
        return pc.add(pc.multiply(first.cast(pa.int64()), self._width), second)

    def find(self, first: Any, second: Any) -> Any:
        cells = self._cells(first, second)
        return pc.index_in(cells, self._known) if self._grid is None else pc.take(self._grid, cells)


class LookupIndex:
    """Finds the row of a lookup's table that has each key."""

    def __init__(self, node: Lookup) -> None:
        rows = node.table.rows
        self._size = rows.num_rows
        self._types = [arg.type for arg in node.args[: len(node.keys)]]
        keys = [
            _comparable(rows[name].combine_chunks(), type) for name, type in zip(node.keys, self._types, strict=True)
        ]
        self._known = keys if len(keys) == 1 else [key.unique() for key in keys]
        self._finders = [*map(_Finder, self._known, self._types)]
        # A compound key is numbered one column at a time, by its first row, so the numbers stay small and distinct.
        self._pairs: list[_Pairs] = []
        if len(keys) > 1:
            codes, *others = map(pc.index_in, keys, self._known)
            for other in others:
                self._pairs.append(pairs := _Pairs(codes, other))
                codes = pairs.find(codes, other)

    def find(self, keys: Sequence[pa.ChunkedArray], cursor: Cursor | None = None) -> pa.ChunkedArray:
        """The row for each key. One that is not there gets the position after the last row."""
        found, *others = (find(key, cursor) for find, key in zip(self._finders, keys, strict=True))
        for codes, pairs in zip(others, self._pairs, strict=True):
            found = pairs.find(found, codes)
        return found.fill_null(self._size) if found.null_count else found


class LookupValues:
    """A lookup's value columns end to end, each followed by its default."""

    def __init__(self, node: Lookup) -> None:
        rows, type = node.table.rows, ARROW_TYPES[node.type]
        self._stride, self._count = rows.num_rows + 1, len(node.values)
        parts = []
        for name, default in zip(node.values, node.defaults, strict=True):
            parts += [rows[name].cast(type).combine_chunks(), pa.array([default], type)]
        self._values = conform(pa.chunked_array(parts), node.type).combine_chunks()

    def read(self, rows: pa.ChunkedArray, pick: pa.ChunkedArray | None = None) -> pa.ChunkedArray:
        """The answer in each of `rows`. A `pick` that names no column gives NULL."""
        if pick is None:
            return pa.chunked_array([self._values]).take(rows)
        picks = pick.fill_null(0).to_numpy().astype(np.int64, copy=False)
        stray = (picks < 0) | (picks >= self._count)
        positions = pa.array(picks * self._stride + rows.to_numpy(), mask=stray if stray.any() else None)
        return pa.chunked_array([self._values.take(positions)])
