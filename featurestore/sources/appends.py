"""Finds the stored files whose rows a new copy begins with, so that only the rows after them need be stored."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import Frame
from featurestore.expr.arrow import ARROW_TYPES, whole
from featurestore.expr.nodes import Type
from featurestore.sources.columns import type_of

_WIDENINGS = (("int", "float"), ("date", "timestamp"))


def leading_files(copy: Path, earlier: Sequence[Path]) -> int:
    """How many of the `earlier` files, end to end, hold exactly the first rows of `copy`."""
    types = _types(copy)
    batches, waiting = rows_from(copy, 0), pa.table({})
    for count, path in enumerate(earlier):
        if not all(name in types and _widens(type, types[name]) for name, type in _types(path).items()):
            return count
        for old in _batches(path, types):
            while len(old):
                if not len(waiting) and (waiting := next(batches, None)) is None:
                    return count
                rows = min(len(old), len(waiting))
                if not all(map(_same, old.slice(0, rows).columns, waiting.slice(0, rows).columns)):
                    return count
                old, waiting = old.slice(rows), waiting.slice(rows)
    return len(earlier)


def rows_from(copy: Path, first: int) -> Iterator[pa.Table]:
    """The rows of `copy` from position `first` on."""
    return _batches(copy, _types(copy), first)


def _batches(path: Path, types: dict[str, Type | None], first: int = 0) -> Iterator[pa.Table]:
    frame = Frame.of_files([path], {name: (name, type) for name, type in types.items() if type})
    schema = pa.schema({name: ARROW_TYPES[type] if type else pa.null() for name, type in types.items()})
    scans = (frame.scan(list(frame.stored), part) for part in frame.parts if part.stop > first)
    for start, batch in chain.from_iterable(scans):
        if start + len(batch) > first:
            rows = batch.slice(max(first - start, 0), len(batch) - max(first - start, 0))
            yield pa.table([rows[name] if type else pa.nulls(len(rows)) for name, type in types.items()], schema=schema)


def _types(path: Path) -> dict[str, Type | None]:
    """None stands for a column that has no values, and so no type."""
    return {field.name: None if field.type == pa.null() else type_of(field.type) for field in pq.read_schema(path)}


def _widens(old: Type | None, new: Type | None) -> bool:
    return old in (None, new) or (old, new) in _WIDENINGS


def _same(old: pa.ChunkedArray, new: pa.ChunkedArray) -> bool:
    if old.type == pa.float64():  # by their bits, since -0.0 equals 0.0
        return bool(whole(old).view(pa.int64()).equals(whole(new).view(pa.int64())))
    return bool(old.equals(new))
