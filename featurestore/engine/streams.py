"""Streams of tables, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeVar

import pyarrow as pa

from featurestore.threads import ThreadBudget

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(work: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`work` on each item, in order. Threads work on the next few while one result is in use."""
    with ThreadBudget(threads) as budget:
        yield from budget.map_ahead(work, items)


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
