"""Streams of tables in bounded memory: cutting them into batches, aligning and comparing them, and spilling them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.engine.resources import Resources
from featurestore.engine.tables import write_file
from featurestore.expr.arrow import ARROW_TYPES, Mask, conform, type_from_arrow

# Sums taken in another order differ in their last digits. So little is no change.
_RELATIVE, _ABSOLUTE = 1e-9, 1e-12


def in_batches(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    """The same rows, `size` at a time until the last."""
    held, rows = [], 0
    for table in tables:
        held.append(table)
        rows += table.num_rows
        while rows >= size:
            joined = pa.concat_tables(held)
            yield joined.slice(0, size)
            held, rows = [joined.slice(size)], rows - size
    if rows:
        yield pa.concat_tables(held)


def in_step(*streams: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    """Pieces of equal length from each stream, until one ends."""
    filled = [(table for table in stream if table.num_rows) for stream in streams]
    held = [next(stream, None) for stream in filled]
    while len(tables := [table for table in held if table is not None]) == len(streams):
        count = min(table.num_rows for table in tables)
        yield [table.slice(0, count) for table in tables]
        held = [t.slice(count) if t.num_rows > count else next(s, None) for t, s in zip(tables, filled, strict=True)]


def write_stream(path: Path, tables: Iterable[pa.Table]) -> pa.Schema:
    """Write one or more tables to a file, one at a time."""
    tables = iter(tables)
    first = next(tables)
    with pa.OSFile(str(path), "w") as file, pa.ipc.new_stream(file, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
    return first.schema


def map_stream(path: Path) -> pa.Table:
    """What `write_stream` wrote, memory-mapped."""
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_all()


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
