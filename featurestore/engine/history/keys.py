"""Keys and times, in the form that both sides of a join share."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.frame import Frame
from featurestore.engine.keys import group_numbers
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import ARROW_TYPES, HIGHEST, LOWEST, Ints, Mask, flags, mix, whole
from featurestore.expr.keys import comparable
from featurestore.expr.nodes import TEMPORAL, Column, Type

DAY = 86_400_000_000


def can_match(left: Type, right: Type) -> bool:
    return left == right or {left, right} in ({"int", "float"}, {*TEMPORAL})


def key_table(batch: pa.Table, columns: Sequence[Column], like: Sequence[Column]) -> pa.Table:
    """The batch's keys in the types of the source's keys. One that no value of that type equals becomes NULL."""
    keys = [_as_type(whole(batch[own.id]), ARROW_TYPES[other.type]) for own, other in zip(columns, like, strict=True)]
    keys = keys or [pa.repeat(0, batch.num_rows)]
    return pa.table({f"key{number}": comparable(key) for number, key in enumerate(keys)})


def _as_type(values: pa.Array, type: pa.DataType) -> pa.Array:
    if values.type == type:
        return values
    converted = values.cast(type, safe=False)
    exact = pc.equal(converted.cast(values.type, safe=False), values)
    if pa.types.is_floating(type) or pa.types.is_floating(values.type):
        # Some processors cast 2**63 to the highest integer, which casts back to it.
        exact = pc.and_(exact, pc.less(converted if pa.types.is_floating(type) else values, 2.0**63))
    return pc.if_else(exact, converted, None)


def key_numbers(known: pa.Table, keys: pa.Table) -> Ints:
    """The position of each of `keys` among the `known` ones, which are distinct, or their count if it is not there."""
    count = known.num_rows
    numbers: Ints = np.minimum(group_numbers(pa.concat_tables([known, keys]).columns)[count:], count)
    return numbers


def may_be_among(keys: pa.Table, known: pa.Table) -> Mask:
    """The keys each of whose parts is in that column of `known`. Those that are rows of it are among them."""
    parts = zip(keys.columns, known.columns, strict=True)
    found: Mask = np.logical_and.reduce([flags(whole(pc.is_in(own, whole(other)))) for own, other in parts])
    return found


def bucket_of(keys: pa.Table, buckets: int, resources: Resources) -> Ints:
    """A bucket for each key. It may differ between releases of DuckDB."""
    if buckets == 1 or not keys.num_rows:
        return np.zeros(keys.num_rows, np.int64)
    if keys.schema.types == [pa.int64()]:  # most keys, for which no database need be opened
        hashes = mix(keys[0].fill_null(0).to_numpy().view(np.uint64))
    else:
        query = resources.cursor.from_arrow(keys).project(f"hash({', '.join(keys.column_names)})")
        hashes = query.to_arrow_table()[0].to_numpy()
    found: Ints = ((hashes >> 32) * buckets >> 32).view(np.int64)
    return found


def hasher_of(types: Sequence[Type], buckets: int) -> str | None:
    """The release of DuckDB, if `bucket_of` depends on it for keys of these types."""
    if buckets == 1 or list(types) in ([], ["int"]):
        return None
    import duckdb

    return duckdb.__version__


def microseconds(times: pa.ChunkedArray) -> Ints:
    """Dates or timestamps, kept off both ends of the 64-bit range. NULL is the lowest integer, before any event."""
    is_date = pa.types.is_date(times.type)
    ticks = times.cast(pa.int32() if is_date else pa.int64()).fill_null(0).to_numpy().astype(np.int64, copy=False)
    most = (HIGHEST - 1) // (DAY if is_date else 1)
    found: Ints = ticks.clip(-most, most) * DAY if is_date else ticks.clip(-most, most)
    return np.where(times.is_null().to_numpy(), LOWEST, found) if times.null_count else found


def shown(keys: pa.Table) -> list[str]:
    """Keys as a message shows them, with text quoted so that its type and its spaces can be seen."""
    columns = [
        [repr(value) for value in column.to_pylist()]
        if pa.types.is_string(column.type) or pa.types.is_list(column.type)
        else column.cast(pa.string()).to_pylist()
        for column in map(whole, keys.columns)
    ]
    return [parts[0] if len(parts) == 1 else f"({', '.join(parts)})" for parts in zip(*columns, strict=True)]


def first_keys(frame: Frame, columns: Sequence[Column], most: int = 3) -> list[str]:
    """The first few different keys that hold no NULL."""
    ids = [column.id for column in columns]
    for _, batch in frame.scan(list(dict.fromkeys(ids))):
        if found := shown(batch.select(ids).drop_null().slice(0, 1000)):
            return list(dict.fromkeys(found))[:most]
    return []
