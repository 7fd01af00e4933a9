"""Rows on their way between tasks. Spark shuffles them in blocks of Arrow bytes, which it need not convert."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.engine.history.keys import bucket_of
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import whole
from featurestore.expr.keys import comparable

# A block's `rank` says which task made it, and when.
SCHEMA = pa.schema({"to": pa.int32(), "label": pa.string(), "rank": pa.int64(), "content": pa.binary()})
# The tables that have reached one task, by label. The rows of each are in the order of the tasks that sent them.
Received = Mapping[str, pa.Table]
_BLOCK_BYTES = 2**23


class Block(NamedTuple):
    to: int
    label: str
    content: bytes | pa.Buffer


def route(table: pa.Table, to: NDArray[np.int64], label: str = "rows") -> Iterator[Block]:
    """Blocks that take each row to its task."""
    table = pa.table([*map(whole, table.columns)], names=table.column_names)
    sizes = np.bincount(to)
    order = np.argsort(to.astype(np.min_scalar_type(len(sizes))), kind="stable")  # a radix sort, for narrow integers
    most = max(_BLOCK_BYTES * len(table) // max(table.nbytes, 1), 1)
    for task, rows in enumerate(np.split(order, np.cumsum(sizes)[:-1])):
        for start in range(0, len(rows), most):
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
                writer.write_table(table.take(rows[start : start + most]))
            yield Block(task, label, sink.getvalue())


def task_of(keys: Iterable[pa.ChunkedArray], rows: int, tasks: int, resources: Resources) -> NDArray[np.int64]:
    """The number of the task that each row goes to, which is the same for rows with equal keys."""
    table = pa.table({f"key{number}": comparable(whole(key)) for number, key in enumerate(keys)})
    # A join cuts its own buckets from the high bits of this hash.
    return bucket_of(table, 2**31, resources) % tasks if table.num_columns else np.zeros(rows, np.int64)


def as_batches(blocks: Iterable[Block], sender: int) -> Iterator[pa.RecordBatch]:
    for number, (to, label, content) in enumerate(blocks):
        ends = pa.py_buffer(np.array([0, len(content)], np.int32))
        held = pa.Array.from_buffers(pa.binary(), 1, [None, ends, pa.py_buffer(content)])
        yield pa.record_batch([[to], [label], [(sender << 32) + number], held], schema=SCHEMA)


def receive(batches: Iterable[pa.RecordBatch], scratch: Path) -> Received:
    """The tables that reached a task. They pass through a file, so that a busy key costs disk rather than memory."""
    places: dict[str, list[tuple[int, int]]] = {}
    with pa.OSFile(path := str(scratch / uuid.uuid4().hex), "w") as file:
        for batch in batches:
            for label, rank, content in zip(batch["label"], batch["rank"], batch["content"], strict=True):
                places.setdefault(label.as_py(), []).append((rank.as_py(), file.tell()))
                file.write(content.as_buffer())
    with pa.memory_map(path) as file:
        spool = file.read_buffer()
    return {
        label: pa.concat_tables(pa.ipc.open_stream(spool[start:]).read_all() for _, start in sorted(each))
        for label, each in places.items()
    }
