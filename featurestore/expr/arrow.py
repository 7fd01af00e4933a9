"""The Arrow form of each type, and moving values between Arrow and NumPy with as few copies as possible."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike, NDArray

from featurestore.expr.nodes import Type
from featurestore.expr.values import EPOCH

ARROW_TYPES: dict[Type, pa.DataType] = {
    "string": pa.string(),
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "date": pa.date32(),
    "timestamp": pa.timestamp("us", "UTC"),
    "list": pa.list_(pa.string()),
}


def conform(values: pa.ChunkedArray, type: Type) -> pa.ChunkedArray:
    """`values` in the Arrow form of `type`, with NaN and infinities as NULL. Text may stay dictionary-encoded."""
    if type == "string" and values.type == pa.dictionary(pa.int32(), pa.string()):
        return values
    if values.type != ARROW_TYPES[type]:
        values = values.cast(ARROW_TYPES[type], safe=type == "int")
    if type == "float" and not all(np.isfinite(slots(chunk)).all() for chunk in getattr(values, "chunks", [values])):
        return pc.if_else(pc.is_finite(values), values, None)
    return values


def slots(values: pa.Array) -> NDArray[Any]:
    """Fixed-width values with no copy, as floats or else as integers. A NULL's slot holds anything."""
    width, kind = values.type.byte_width, "f" if pa.types.is_floating(values.type) else "i"
    return np.frombuffer(values.buffers()[1] or b"", f"{kind}{width}", len(values), values.offset * width)


def flags(values: pa.Array) -> NDArray[np.bool_]:
    """Booleans, with NULL as false. NumPy unpacks bits ten times as fast as Arrow does."""
    values = values.fill_null(False) if values.null_count else values
    first, skipped = divmod(values.offset, 8)
    packed = np.frombuffer(values.buffers()[1] or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(values), bitorder="little")[skipped:].view(np.bool_)


def type_from_arrow(arrow: pa.DataType) -> Type:
    """The type whose Arrow form `arrow` is, or widens to. A column of nothing but NULLs counts as float."""
    if pa.types.is_dictionary(arrow):
        return type_from_arrow(arrow.value_type)
    tests: dict[Type, bool] = {
        "int": pa.types.is_integer(arrow),
        "float": pa.types.is_floating(arrow) or pa.types.is_null(arrow),
        "bool": pa.types.is_boolean(arrow),
        "date": pa.types.is_date(arrow),
        "timestamp": pa.types.is_timestamp(arrow),
        "list": pa.types.is_list(arrow),
    }
    return next((type for type, holds in tests.items() if holds), "string")


def python_values(values: pa.ChunkedArray, type: Type) -> list[Any]:
    """`values` in the Python form of `type`."""
    if type == "timestamp":  # Arrow would load pandas to attach a zone.
        counts = conform(values, type).cast(pa.int64()).to_pylist()
        return [None if count is None else EPOCH + timedelta(microseconds=count) for count in counts]
    return list(conform(values, type).to_pylist())


Ints: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_BLOCK_ROWS = 2**16


def whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The values as one plain array."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if isinstance(values, pa.ChunkedArray):
        return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    return values


def plain_numbers(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values with no dictionary, unless they are text."""
    is_coded = pa.types.is_dictionary(values.type) and values.type.value_type != pa.string()
    return values.cast(values.type.value_type) if is_coded else values


def empty(size: int, dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`, for a long array. Arrow's allocator reuses memory, where NumPy's has the kernel clear more."""
    return np.frombuffer(pa.allocate_buffer(size * np.dtype(dtype).itemsize), dtype)


def blocks(rows: int) -> Iterator[slice]:
    """Slices of so few rows that their values, and what is made of them, stay in the processor's cache."""
    return (slice(start, start + _BLOCK_ROWS) for start in range(0, rows, _BLOCK_ROWS))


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
