"""The one Arrow form of each type."""

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.types import Type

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
    values = values.cast(ARROW_TYPES[type], safe=type == "int")
    if type == "float" and not pc.all(finite := pc.is_finite(values), min_count=0).as_py():
        return pc.if_else(finite, values, None)
    return values
