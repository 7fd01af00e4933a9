"""Sorting records into the buckets that their keys hash to. They wait on disk, so there may be any number."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from itertools import chain
from zlib import crc32

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from featurestore.build.job import Job
from featurestore.deployment.online.layout import BucketCodec
from featurestore.deployment.online.stores import Batch
from featurestore.deployment.online.tables import Records

_RECORDS = pa.schema({"hash": pa.int64(), "record": pa.large_binary()})
_BYTES_PER_BATCH, _MOST_BUCKETS_PER_BATCH = 2**23, 50_000
# Small records share buckets of about this size, which take no longer to read than one record does.
_BUCKET_BYTES = 512


class SpooledRecords:
    """Records, which wait on disk until they are sorted into buckets."""

    def __init__(self, job: Job, records: Records) -> None:
        self._job, self._path, self.count, size = job, job.staging.new_path(), 0, 0
        with pq.ParquetWriter(self._path, _RECORDS, use_dictionary=False, write_statistics=False) as writer:
            for keys, contents in _in_batches(records):
                writer.write_table(table := pa.table([[*map(crc32, keys)], contents], _RECORDS))
                self.count, size = self.count + len(keys), size + table.nbytes
        self.buckets = min(self.count, size // _BUCKET_BYTES) + 1
        self._batch_size = min(_BYTES_PER_BATCH * self.buckets // (size + 1) + 1, _MOST_BUCKETS_PER_BATCH)

    def batches(self, id: str) -> Generator[Batch, None, None]:
        """Every bucket of the publication or segment `id` in order, empty ones included."""
        pack, size = BucketCodec(id).pack, self._batch_size
        with self._job.resources.new_cursor() as cursor:
            unsorted = pq.ParquetFile(self._path).iter_batches(size)
            cursor.register("records", pa.RecordBatchReader.from_batches(_RECORDS, unsorted))
            in_order = cursor.sql(f"SELECT hash % {self.buckets} AS bucket, record FROM records ORDER BY bucket")
            pairs = (
                zip(b[0].to_numpy().tolist(), b[1].to_pylist(), strict=True) for b in in_order.to_arrow_reader(size)
            )
            first, held = 0, defaultdict[int, list[bytes]](list)
            # After the last record, a number past the last bucket brings out the rest.
            for bucket, record in chain(chain.from_iterable(pairs), [(self.buckets + size, b"")]):
                while bucket >= first + size and first < self.buckets:
                    numbers = range(first, first := min(first + size, self.buckets))
                    yield [(number, pack(number, held.pop(number, ()))) for number in numbers]
                    self._job.progress("Publishing", first, self.buckets)
                held[bucket].append(record)


def _in_batches(records: Records) -> Iterator[tuple[list[bytes], list[bytes]]]:
    keys, contents, size = [], [], 0
    for key, record in records:
        keys.append(key)
        contents.append(content := key + to_json(record))
        if (size := size + len(content)) > _BYTES_PER_BATCH:
            yield keys, contents
            keys, contents, size = [], [], 0
    if keys:
        yield keys, contents
