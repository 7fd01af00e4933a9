"""What makes two keys equal, for groups, duplicates, joins, fitted tables and counts of distinct values.

Keys are equal when Python's `==` says so. So -0.0 equals 0.0, and lists are equal only if they hold the same items in
the same order, NULLs included. NULL equals NULL, except in a join, where it matches nothing.
"""

import json
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc

Values = TypeVar("Values", pa.Array, pa.ChunkedArray)


def comparable(values: Values) -> Values:
    """The keys in a form that Arrow can hash and sort, in which they have equal bits exactly when they are equal."""
    if pa.types.is_dictionary(values.type):  # codes mean nothing apart from their own chunk's dictionary
        values = values.cast(values.type.value_type)
    if pa.types.is_floating(values.type):
        return pc.add(values, 0.0)  # -0.0 becomes 0.0
    if not pa.types.is_list(values.type):
        return values
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array(map(_list_as_text, values.chunks), pa.string())
    return _list_as_text(values)


def _list_as_text(lists: pa.ListArray) -> pa.Array:
    """Each item ends in a mark that sorts first and that no item holds, so the texts sort as the lists do."""
    items = pc.replace_substring(lists.values, "\0", "\0\1").fill_null("\0\2")
    items = pc.binary_join_element_wise(items, "\0\0", "")
    texts = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, items), "")
    return pc.if_else(lists.is_valid(), texts, None)


def as_text(values: Values) -> Values:
    """The keys as text for people to read, which is also equal exactly when they are. A list is written as JSON."""
    keys = comparable(values)
    if not pa.types.is_list(values.type):
        return keys.cast(pa.string())
    distinct = keys.unique()
    lists = values.take(pc.index_in(distinct, keys)).to_pylist()
    texts = [None if items is None else json.dumps(items, ensure_ascii=False) for items in lists]
    return pc.take(pa.array(texts, pa.string()), pc.index_in(keys, distinct))
