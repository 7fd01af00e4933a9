"""The one Arrow form of each type."""

from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featurestore.expr.types import Type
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
    bits = np.unpackbits(np.frombuffer(values.buffers()[1] or b"", np.uint8), bitorder="little")
    return bits[values.offset : values.offset + len(values)].view(np.bool_)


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
