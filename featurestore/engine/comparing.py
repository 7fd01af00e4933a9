"""Comparing streams of rows, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.resources import Resources
from featurestore.engine.streams import in_step
from featurestore.engine.tables import write_file
from featurestore.expr.arrow import ARROW_TYPES, Mask, conform, type_from_arrow

# Sums taken in another order differ in their last digits. So little is no change.
_RELATIVE, _ABSOLUTE = 1e-9, 1e-12


def differing(a: pa.ChunkedArray, b: pa.ChunkedArray) -> Mask:
    """Where two columns disagree. NULL equals NULL, and numbers are compared by value whatever their types."""
    if a.equals(b):
        return np.zeros(len(a), bool)
    types = {type_from_arrow(a.type), type_from_arrow(b.type)}
    if "float" in types and types <= {"float", "int", "bool"}:
        x, y = (conform(values, "float").to_numpy() for values in (a, b))
        return np.asarray(~np.isclose(x, y, _RELATIVE, _ABSOLUTE, equal_nan=True))
    if "list" in types:
        return np.array([x != y for x, y in zip(a.to_pylist(), b.to_pylist(), strict=True)], bool)
    common = ARROW_TYPES["int" if types == {"int", "bool"} else types.pop() if len(types) == 1 else "string"]
    found: Mask = pc.coalesce(pc.not_equal(a.cast(common), b.cast(common)), pc.xor(a.is_null(), b.is_null())).to_numpy()
    return found


def side_by_side(streams: Sequence[Iterator[pa.Table]]) -> Iterator[pa.Table]:
    """Streams of other columns of the same rows, as one."""
    if len(streams) == 1:
        return streams[0]
    return (pa.table({name: t[name] for t in tables for name in t.column_names}) for tables in in_step(*streams))


def spool(tables: Iterable[pa.Table], resources: Resources) -> Path:
    """The rows as a scratch file, which DuckDB can join or sort in bounded memory."""
    write_file(tables, path := resources.new_path().with_suffix(".parquet"), resources.budget)
    return path
