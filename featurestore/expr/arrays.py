"""Moving between Arrow and NumPy, copying as little as possible."""

from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.expr.arrow import flags, slots

Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

LOWEST, HIGHEST = -(2**63), 2**63 - 1


def whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The values as one plain array."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values


def known_numbers(values: pa.Array, wanted: Mask | None = None) -> NDArray[Any]:
    """The numbers that are not NULL, among those that are wanted."""
    if pa.types.is_boolean(values.type):
        values = values.cast(pa.int8())
    if values.null_count:
        known = flags(values.is_valid())
        wanted = known if wanted is None else known & wanted
    return slots(values) if wanted is None else slots(values).compress(wanted)


def sort_and_count(numbers: NDArray[Any]) -> int:
    """How many are distinct. Sorting, which is done in place, is several times faster than hashing many values."""
    numbers.sort(kind="stable" if numbers.itemsize == 1 else None)  # by radix, or else with SIMD
    return int(np.count_nonzero(numbers[1:] != numbers[:-1])) + bool(len(numbers))


def masked(values: pa.Array | NDArray[Any], valid: Mask) -> pa.Array:
    """The values, flattened, and made NULL where they are not valid."""
    array = pa.array(values.ravel()) if isinstance(values, np.ndarray) else values
    if array.null_count or array.offset or not pa.types.is_primitive(array.type):
        return pc.if_else(valid.ravel(), array, pa.scalar(None, array.type))
    return pa.Array.from_buffers(array.type, len(array), [_packed(valid), array.buffers()[1]])


def take(values: pa.Array, positions: Ints) -> pa.Array:
    """Like Arrow's `take`, which is several times slower on booleans and on numbers with NULLs among them."""
    if not pa.types.is_primitive(values.type):
        return values.take(positions)
    if pa.types.is_boolean(values.type):
        data = _packed(flags(values)[positions])
    else:
        data = pa.py_buffer(slots(values).take(positions, mode="clip"))
    valid = _packed(flags(values.is_valid())[positions]) if values.null_count else None
    return pa.Array.from_buffers(values.type, len(positions), [valid, data])


def take_rows(table: pa.Table, positions: Ints) -> pa.RecordBatch:
    return pa.record_batch([take(whole(column), positions) for column in table.columns], schema=table.schema)


def choose_rows(table: pa.Table, wanted: Mask) -> pa.Table:
    """As `filter`, at half of the cost."""
    if len(positions := np.flatnonzero(wanted)) == table.num_rows or not table.num_columns:
        return table.slice(0, len(positions))
    arrays = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns)
    return pa.table([take(values, positions) for values in arrays], table.column_names)


def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, in which each bit depends on all. Splits rest on it, so it must never change."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _packed(mask: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))
