"""Our Parquet copies: writing one, and hashing the values in one."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.engine.frame import BATCH_ROWS
from featurestore.engine.resources import Resources
from featurestore.expr.arrow import flags
from featurestore.hashing import content_hash
from featurestore.sources.numbers import bytes_of

_GROUP_BYTES = 2**26


class Writer:
    """Writes tables to one Parquet file in a thread of its own, in row groups of a useful size."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._pool = ThreadPoolExecutor(1)
        self._writing: Future[None] = self._pool.submit(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if self._waiting and not failure:
                self._flush()
            self._writing.result()
        finally:
            self._pool.shutdown()
            if self._file:
                self._file.close()

    def write(self, table: pa.Table) -> None:
        self._waiting.append(table)
        rows, size = sum(map(len, self._waiting)), sum(one.get_total_buffer_size() for one in self._waiting)
        if rows >= BATCH_ROWS or size >= _GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        table, self._waiting = pa.concat_tables(self._waiting), []
        self._writing.result()
        if not self._file:
            text = [field.name for field in table.schema if field.type == pa.string()]
            # Floats hardly compress, and trying takes longer than writing them.
            packed = {field.name: "snappy" for field in table.schema if field.type != pa.float64()}
            self._file = pq.ParquetWriter(
                self._path,
                table.schema,
                use_dictionary=text,
                compression=packed,
                write_statistics=False,
                write_batch_size=2**16,
                max_rows_per_page=2**16,
            )
        self._writing = self._pool.submit(self._file.write_table, table)


def hash_values(path: Path, resources: Resources) -> str:
    """The SHA-256 of the values in one of our copies, whatever bytes the Parquet writer chose."""

    def update(column: tuple[str, pa.Array]) -> None:
        name, values = column
        for digest, part in zip(digests[name], _streams(values), strict=False):
            digest.update(part)

    with pq.ParquetFile(path, pre_buffer=False) as file:
        digests = {name: [hashlib.sha256() for _ in range(5)] for name in file.schema_arrow.names}
        for batch in file.iter_batches(BATCH_ROWS):
            resources.map(update, zip(batch.column_names, batch.columns, strict=True))
    return content_hash([[name, *(digest.hexdigest() for digest in own)] for name, own in digests.items()])


def _streams(values: pa.Array) -> Iterator[memoryview]:
    """Runs of bytes that together define the values, and that do not depend on where batches end."""
    yield flags(values.is_valid()).data
    values = values.drop_null()
    if pa.types.is_list(values.type):
        yield np.asarray(values.value_lengths()).data
        yield from _streams(values.flatten())
    elif values.type == pa.string():
        data, offsets = bytes_of(values)
        yield np.diff(offsets).data
        yield data[offsets[0] : offsets[-1]].data
    elif len(values):
        yield np.asarray(values).view(np.uint8).data
