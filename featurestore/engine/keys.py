"""Keys as whole numbers, so that NumPy can group and sort rows. `expr.keys` says which keys are equal."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.expr.arrow import HIGHEST, Ints, Mask, blocks, empty, masked, slots, sort_and_count
from featurestore.expr.keys import comparable
from featurestore.threads import ONE_THREAD, ThreadBudget

_ROWS_WORTH_RANGES = 2**18
_SAMPLE_STEP = 256
_RANGES = 32
_RoughOrder = Callable[[pa.Array], NDArray[Any]]


def group_numbers(columns: Iterable[pa.ChunkedArray]) -> Ints:
    """For each row, the number of its combination of values, counted in order of first appearance. NULL is a value."""
    numbers = None
    for column in columns:
        codes, count = _encode(comparable(column))
        numbers = codes if numbers is None else _encode(pa.chunked_array([numbers * count + codes]))[0]
    assert numbers is not None
    return numbers


def first_of_each(numbers: Ints) -> Mask:
    """Which rows are the first of their group, given their `group_numbers`."""
    return np.diff(np.maximum.accumulate(numbers), prepend=-1) > 0


def _encode(column: pa.ChunkedArray) -> tuple[Ints, int]:
    chunks = pc.dictionary_encode(column, null_encoding="encode").chunks
    codes = np.concatenate([np.empty(0, np.int64), *(chunk.indices.to_numpy() for chunk in chunks)])
    return codes, len(chunks[-1].dictionary) if chunks else 0


class SortedCodes(NamedTuple):
    """A column as positions in `values`, which are distinct and sorted, and end with NULL. Some may not occur."""

    codes: NDArray[np.int32]
    values: pa.Array

    @classmethod
    def of(cls, column: pa.ChunkedArray, budget: ThreadBudget = ONE_THREAD) -> Self:
        if column.null_count == len(column):
            return cls(np.zeros(len(column), np.int32), pa.nulls(1, comparable(column[:0]).type))
        if pa.types.is_dictionary(column.type):
            positions, values = _from_dictionaries(column)
        elif column.type == pa.int64() and (span := _short_span(column)):
            positions = (pc.subtract(chunk, span.start) for chunk in column.chunks)
            values = pa.array(np.arange(len(span)) + span.start)
        elif _has_many_values(column := comparable(column)):
            return cls._by_range(column, budget)
        else:
            return cls._hashed(column)
        return cls._joined(positions, values, len(column))

    @classmethod
    def _hashed(cls, column: pa.ChunkedArray, rough: _RoughOrder | None = None) -> Self:
        chunks = pc.dictionary_encode(column).chunks
        ranks, values = _sorted(chunks[-1].dictionary if chunks else pa.array([], column.type), rough)
        return cls._joined((ranks.take(chunk.indices) for chunk in chunks), values, len(column))

    @classmethod
    def _joined(cls, positions: Iterable[pa.Array], values: pa.Array, rows: int) -> Self:
        codes, start = empty(rows, np.int32), 0
        for chunk in positions:
            codes[start : (start := start + len(chunk))] = slots(
                chunk.fill_null(len(values)) if chunk.null_count else chunk
            )
        return cls(codes, pa.concat_arrays([values, pa.nulls(1, values.type)]))

    def as_dictionary(self) -> pa.DictionaryArray:
        """The column again, in a form whose codes `of` takes up with no hashing or sorting."""
        narrow = self.codes.astype(np.min_scalar_type(-len(self.values)), copy=False)
        codes = masked(narrow, known) if not (known := self.codes < len(self.values) - 1).all() else pa.array(narrow)
        return pa.DictionaryArray.from_arrays(codes, self.values[:-1], safe=False)

    @classmethod
    def _by_range(cls, column: pa.ChunkedArray, budget: ThreadBudget) -> Self:
        """Cut the values into ranges, each of which is hashed and sorted within the processor's cache."""
        rough = _rough_order(column, budget)
        sample = np.sort(rough(_sample(column).drop_null()))
        pivots = sample[np.arange(1, _RANGES) * len(sample) // _RANGES]

        def cut(chunk: pa.Array) -> tuple[Ints, list[pa.Array]]:
            places, ranges = rough(chunk), np.zeros(len(chunk), np.int8)
            for pivot in pivots:
                ranges += (places > pivot).view(np.int8)
            order, ends = np.argsort(ranges, kind="stable"), np.bincount(ranges, minlength=_RANGES).cumsum()
            ordered = chunk.take(order)
            return order, [ordered[start:stop] for start, stop in pairwise([0, *ends])]

        orders, pieces = zip(*budget.map(cut, column.chunks), strict=True)
        found = budget.map(lambda each: cls._hashed(pa.chunked_array(each), rough), zip(*pieces, strict=True))
        values = pa.concat_arrays([*(words[:-1] for _, words in found), pa.nulls(1, column.type)])
        first, in_ranges = 0, list[list[NDArray[np.int32]]]()
        for (own, words), of_chunks in zip(found, zip(*pieces, strict=True), strict=True):
            # Each range counted from 0, and had a NULL of its own.
            nulls = own == len(words) - 1
            own += first
            own[nulls], first = len(values) - 1, first + len(words) - 1
            in_ranges.append(np.split(own, np.cumsum([*map(len, of_chunks)])[:-1]))

        def put_back(chunk: tuple[Ints, Sequence[NDArray[np.int32]], NDArray[np.int32]]) -> None:
            order, in_order, own = chunk
            own[order] = np.concatenate(in_order)

        codes = empty(len(column), np.int32)
        chunks = np.split(codes, np.cumsum([*map(len, orders)])[:-1])
        budget.map(put_back, zip(orders, zip(*in_ranges, strict=True), chunks, strict=True))
        return cls(codes, values)


def _sample(column: pa.ChunkedArray) -> pa.Array:
    return pa.concat_arrays([chunk[::_SAMPLE_STEP] for chunk in column.chunks])


def _has_many_values(column: pa.ChunkedArray) -> bool:
    """Whether a long column of texts or numbers has so many distinct values that a hash table of them would be slow."""
    if len(column) < _ROWS_WORTH_RANGES or column.type not in (pa.string(), pa.int64(), pa.float64()):
        return False
    return 2 * pc.count_distinct(sample := _sample(column)).as_py() > len(sample) > 0


def _rough_order(column: pa.ChunkedArray, budget: ThreadBudget) -> _RoughOrder:
    """Turns values of the column into numbers that never sort against them, but may tie. A NULL may get any."""
    if column.type != pa.string():
        return slots
    ends = [
        end.as_py().encode() for each in budget.map(pc.min_max, column.chunks) for end in each.values() if end.is_valid
    ]
    shared = len(os.path.commonprefix(ends))  # noqa: RUF071  # these are no paths

    def next_eight_bytes(texts: pa.Array) -> NDArray[np.uint64]:
        heads = pc.binary_slice(texts.fill_null("").view(pa.binary()), shared, shared + 8)
        padded = pc.ascii_rpad(heads.view(pa.string()), 8, "\0")
        return np.frombuffer(padded.buffers()[2] or b"", ">u8", len(texts)).astype(np.uint64)

    return next_eight_bytes


def _short_span(integers: pa.ChunkedArray) -> range | None:
    """The range of the integers, if it is no longer than the column. Each is then a position, and needs no hash."""
    ends = pc.min_max(integers).as_py()
    return range(ends["min"], ends["max"] + 1) if ends["max"] - ends["min"] < len(integers) else None


def _sorted(distinct: pa.Array, rough: _RoughOrder | None = None) -> tuple[pa.Array, pa.Array]:
    """The rank of each value, and the values in order. A `rough` order with no ties is exact, and far faster."""
    is_exact = rough and sort_and_count((places := rough(distinct)).copy()) == len(distinct)
    order = (pa.array(np.argsort(places)) if is_exact else pc.sort_indices(distinct)).cast(pa.int32())
    return pc.inverse_permutation(order), distinct.take(order)


def _from_dictionaries(column: pa.ChunkedArray) -> tuple[Iterator[pa.Array], pa.Array]:
    """Each chunk as positions among the sorted words of all, and those words. Only the dictionaries are hashed."""
    dictionaries = [pa.array([], column.type.value_type)]
    starts, end = [], 0
    for chunk in column.chunks:
        # The batches of one row group repeat its dictionary.
        if not chunk.dictionary.equals(dictionaries[-1]):
            dictionaries.append(chunk.dictionary)
            end += len(chunk.dictionary)
        starts.append(end - len(chunk.dictionary))
    if len(words := dictionaries[-1]) == end and pc.less(words[:-1], words[1:]).true_count == end - 1:
        return (chunk.indices for chunk in column.chunks), words
    merged = pa.concat_arrays(dictionaries).dictionary_encode()
    ranks, words = _sorted(merged.dictionary)
    ranks = ranks.take(merged.indices)
    return (ranks.slice(start).take(chunk.indices) for start, chunk in zip(starts, column.chunks, strict=True)), words


class Groups:
    """Rows by their keys. Each row has a `cell` in a grid of `size` cells, which is sorted by key with NULL last.

    Cells may be empty. `filled` lists the others, and `keys` has a column of their values for each key. With no keys
    there is one group, even of no rows.
    """

    def __init__(self, keys: Sequence[SortedCodes], rows: int) -> None:
        self.cell: NDArray[Any] = keys[0].codes if keys else np.zeros(rows, np.int8)
        self.size = 1
        kept: list[Ints | None] = []
        for codes, values in keys:
            self.size *= len(values)
            if kept:
                cell = empty(rows, np.int32 if self.size < 2**31 else np.int64)
                self.cell = np.add(np.multiply(self.cell, len(values), cell, dtype=cell.dtype), codes, cell)
            kept.append(self._drop_empty_cells() if self.size > 2 * rows else None)
        self.rows = np.zeros(self.size, np.int64)
        for block in blocks(rows):
            np.add.at(self.rows, self.cell[block], 1)
        self.filled = cells = np.flatnonzero(self.rows) if keys else np.arange(1)
        self.keys: list[pa.Array] = []
        for (_, values), old_cells in zip(reversed(keys), reversed(kept), strict=True):
            cells, positions = np.divmod(cells if old_cells is None else old_cells[cells], len(values))
            self.keys.insert(0, values.take(positions) if len(keys) > 1 else take_rising(values, positions))

    def _drop_empty_cells(self) -> Ints:
        """Renumber the cells, and give the old number of each."""
        old_cells, self.cell = np.unique(self.cell, return_inverse=True)
        self.size = len(old_cells)
        return old_cells


def take_rising(values: Any, positions: Ints) -> Any:
    """`values.take(positions)`, for positions that rise. It needs no copy if they leave no gap."""
    return values[: len(positions)] if len(positions) and positions[-1] < len(positions) else values.take(positions)


def ordinals(values: pa.Array) -> tuple[Ints, Callable[[Ints], pa.Array]]:
    """Integers that sort as the values do, and the way back from them. No value may be NULL."""
    if pa.types.is_floating(values.type):
        if (bits := slots(values).view(np.int64)).min(initial=0) < 0:  # with no sign set, the bits are in order
            bits = _unfold(slots(comparable(values)).view(np.int64))
        return bits, lambda ints: pa.array(_unfold(ints).view(np.float64))
    if pa.types.is_int64(values.type) or pa.types.is_timestamp(values.type):
        return values.view(pa.int64()).to_numpy(), lambda ints: pa.array(ints).view(values.type)
    codes, distinct = SortedCodes.of(pa.chunked_array([values]))
    examples = np.zeros(len(distinct), np.int64)
    examples[codes] = np.arange(len(codes))
    return codes.astype(np.int64), lambda ints: values.take(examples.take(ints, mode="clip"))


def _unfold(bits: Ints) -> Ints:
    """The bits of negative floats count downwards. This turns them round, and is its own inverse."""
    return bits ^ ((bits >> 63) & HIGHEST)
