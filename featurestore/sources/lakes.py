"""Delta and Iceberg tables, read by their own libraries.

A table's log lists its data files. Each becomes a `UserFile` that the library reads when it is fetched, with the
table's schema, partition values and deletes applied. Data files never change, so the log alone identifies them.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import DataError, FeatureStoreError, missing_package
from featurestore.hashing import content_hash
from featurestore.sources.origins import UserFile

if TYPE_CHECKING:
    from featurestore.storage.s3 import Access

_Rows = Callable[[], Iterable[pa.RecordBatch]]


def delta_files(location: str, access: "Access | None") -> tuple[list[UserFile], str]:
    """The table's files, oldest first, and its version."""
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaProtocolError
    except ImportError:
        raise missing_package("a Delta table", "deltalake") from None

    names = ("aws_endpoint_url", "aws_region", "aws_access_key_id", "aws_secret_access_key", "aws_session_token")
    with _refusing("Delta", access):
        table = DeltaTable(location, storage_options=access and {"aws_allow_http": "true", **_named(names, access)})
        schema, version = pa.schema(table.schema().to_arrow()), f"Delta version {table.version()}"
        file = partial(_file, "Delta", access, schema)
        log = pa.table(table.get_add_actions()).select(["modification_time", "path", "size_bytes"]).to_pydict()
        added = sorted(zip(*log.values(), strict=True))
        with suppress(DeltaProtocolError):
            pieces = {piece.path: piece for piece in table.to_pyarrow_dataset().get_fragments()}
            files = []
            for time, path, size in added:
                piece = pieces.get(unquote(path)) or pieces[path]
                files.append(file(piece.path, size, time, partial(piece.to_batches, schema, use_threads=False)))
            return files or [file("empty.parquet", 0, None, list)], version

        # With deletion vectors or renamed columns, the library reads only whole tables, in an order of its own.
        def rows() -> pa.RecordBatchReader:
            return pa.RecordBatchReader.from_stream(
                table.scan(session_config={"datafusion.execution.target_partitions": "1"})
            )

        whole = file("table.parquet", sum(size for *_, size in added), [table.metadata().id, version, added], rows)
        whole.stamp, whole.sha256 = whole.sha256, ""
        return [whole], version


def iceberg_files(metadata_file: str, access: "Access | None") -> tuple[list[UserFile], str]:
    """The files of the table's current snapshot, oldest first, and that snapshot's id."""
    try:
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan, PyArrowFileIO, schema_to_pyarrow
        from pyiceberg.serializers import FromInputFile
        from pyiceberg.table import DataScan
    except ImportError:
        raise missing_package("an Iceberg table", "pyiceberg") from None

    names = ("s3.endpoint", "s3.region", "s3.access-key-id", "s3.secret-access-key", "s3.session-token")
    with _refusing("Iceberg", access):
        # The library's own way to open a table would let the table's properties choose the server and import code.
        io = PyArrowFileIO(_named(names, access) if access else {})
        metadata = FromInputFile.table_metadata(io.new_input(metadata_file))
        schema, current = metadata.schema(), metadata.current_snapshot()
        file = partial(_file, "Iceberg", access, schema_to_pyarrow(schema, include_field_ids=False))
        ages = {
            entry.data_file.file_path: entry.sequence_number or _committed_at(metadata, entry.snapshot_id)
            for manifest in (current.manifests(io) if current else ())
            for entry in manifest.fetch_manifest_entry(io)
        }
        tasks = {task.file.file_path: task for task in DataScan(metadata, io).plan_files()}
        scan, files = ArrowScan(metadata, io, schema, AlwaysTrue()), []
        for path in sorted(tasks, key=lambda path: (ages[path], path)):
            task, name = tasks[path], path.removeprefix(metadata.location).lstrip("/")
            deletes = sorted(each.file_path for each in task.delete_files)
            rows = partial(scan.to_record_batches, [task])
            files.append(file(name, task.file.file_size_in_bytes, [str(schema), deletes], rows))
        version = f"Iceberg snapshot {current.snapshot_id}" if current else "Iceberg table with no snapshot"
        return files or [file("empty.parquet", 0, None, list)], version


def _committed_at(metadata: Any, snapshot_id: int | None) -> float:
    """Iceberg's first format has no sequence numbers. This orders its files by time, ahead of any that have one."""
    snapshot = metadata.snapshot_by_id(snapshot_id)
    return -1 / snapshot.timestamp_ms if snapshot else -1


def _named(names: Iterable[str], access: "Access") -> dict[str, str]:
    return {name: value for name, value in zip(names, access, strict=True) if value}


def _file(
    kind: str, access: "Access | None", schema: pa.Schema, name: str, size: int, state: Any, rows: _Rows
) -> UserFile:
    """A data file. `state` is all else that decides its rows."""

    def fetch(target: Path) -> None:
        with pq.ParquetWriter(target, schema) as writer, _refusing(kind, access):
            for batch in rows():
                writer.write_batch(batch.cast(schema))

    columns = [[field.name, str(field.type)] for field in schema]
    return UserFile(Path(), name, size, "", fetch=fetch, sha256=content_hash([name, size, state, columns]))


@contextmanager
def _refusing(kind: str, access: "Access | None") -> Iterator[None]:
    """These libraries raise errors of many classes, whose messages may quote a server's answer with a key in it."""
    try:
        yield
    except (FeatureStoreError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        for secret in filter(None, access[2:] if access else ()):
            reason = reason.replace(secret, "***")
        raise DataError(
            f"the {kind} table cannot be read: {reason:.300}. Repair or compact it with the engine that wrote it."
        ) from None
