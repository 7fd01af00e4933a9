"""A column's values as numbers or as categories, which is all that a distribution needs to know of its type."""

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.expr.arrow import conform, type_from_arrow
from featurestore.expr.nodes import Column
from featurestore.expr.types import TEMPORAL


def is_categorical(*columns: Column) -> bool:
    """Whether these forms of one column can be compared only as text."""
    return not any(all(each.type in ordered for each in columns) for ordered in (("int", "float"), TEMPORAL))


def as_text(values: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(values, ", ") if pa.types.is_list(values.type) else values.cast(pa.string())


def as_number(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Times become seconds since 1970."""
    if type_from_arrow(values.type) in TEMPORAL:
        return pc.divide(conform(conform(values, "timestamp").cast(pa.int64()), "float"), 1e6)
    return conform(values, "float")
