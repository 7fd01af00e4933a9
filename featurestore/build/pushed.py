"""Rows that were pushed to a live source, and that `publish` has moved into the store.

Each batch is one Parquet file, which an audit event records and `gc` never frees. In a snapshot they follow the
source's own files, less the states that those files have since repeated.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.definitions.source import SourceSettings
from featurestore.engine.frame import Frame
from featurestore.engine.resources import Resources
from featurestore.engine.rows import Rows
from featurestore.errors import DataError
from featurestore.expr.arrow import ARROW_TYPES, Mask
from featurestore.expr.nodes import Column, Type, column
from featurestore.hashing import content_hash
from featurestore.names import ColumnNames
from featurestore.sources.columns import CellError
from featurestore.sources.frames import read_frame_column
from featurestore.sources.new_rows import recorded_rule
from featurestore.storage.erasures import REDIRECTED, redirected
from featurestore.storage.files import Record, Staging, StoredFile
from featurestore.storage.manifest import Snapshot, SnapshotFile
from featurestore.storage.registry import Registry

KIND, ACTION = "feed", "pushed"
# A column of every batch's file. It orders all of a source's pushed rows, and keeps its values when some are left out.
ORDER = "#order"
_FIRST_ORDER, _ORDERS_PER_BATCH = 2**62, 2**36
_ORIGIN = "<pushed "

# The pushed states that continue a run of equal values which began with, or passed through, one of the files' states.
_REPEATED = """
    WITH states AS (
        SELECT {id}, {stamp} AS stamp, hash({values}) AS content, position, false AS is_pushed FROM files
        UNION ALL SELECT {id}, {stamp}, hash({values}), position, true FROM pushed
    ), changes AS (SELECT *, content IS DISTINCT FROM lag(content) OVER event AS is_change FROM states {event}),
    runs AS (SELECT *, count(*) FILTER (is_change) OVER event AS run FROM changes {event})
    SELECT position FROM runs
    QUALIFY is_pushed AND NOT bool_and(is_pushed) OVER (PARTITION BY {id}, run ORDER BY stamp, is_pushed, position)
"""
_EVENT = "WINDOW event AS (PARTITION BY {id} ORDER BY stamp, is_pushed, position)"


class PushedPart(Record):
    """One batch: the rows of a `feed` that came after the batch before, `through` the entry of that number."""

    file: StoredFile
    rows: int
    columns: dict[str, Type]
    feed: str
    through: int


def write_batch(
    tables: Iterator[pa.Table], columns: Mapping[str, Type], number: int, staging: Staging
) -> tuple[StoredFile, int]:
    """Stage the file of a source's batch `number`, counted from 0, and count its rows."""
    schema = pa.schema({name: ARROW_TYPES[type] for name, type in columns.items()} | {ORDER: pa.int64()})
    first, rows = _FIRST_ORDER + number * _ORDERS_PER_BATCH, 0
    with pq.ParquetWriter(path := staging.new_path(), schema, write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(table.append_column(ORDER, [first + np.arange(rows, rows := rows + len(table))]))
    return staging.add("snapshots", path), rows


def pushed_parts(registry: Registry, source: str) -> list[PushedPart]:
    """The batches of the source with this name, oldest first."""
    events = [event for event in registry.events.about([source]) if event.kind == KIND]
    parts = (PushedPart.model_validate(event.details["part"]) for event in events if event.action == ACTION)
    redirects = [event for event in events if event.action == REDIRECTED]
    return [part.model_copy(update={"file": redirected(part.file, redirects)}) for part in parts]


def is_pushed(part: SnapshotFile) -> bool:
    return part.origin.startswith(_ORIGIN)


def without_pushed(snapshot: Snapshot) -> Snapshot:
    """The rows of the source's own files."""
    if len(own := tuple(part for part in snapshot.files if not is_pushed(part))) == len(snapshot.files):
        return snapshot
    return snapshot.model_copy(update={"id": content_hash([part.file.path for part in own]), "files": own})


def with_pushed(
    snapshot: Snapshot, parts: Sequence[PushedPart], settings: SourceSettings, staging: Staging, resources: Resources
) -> Snapshot:
    """A snapshot of a source's files, followed by its pushed rows."""
    files = [conformed(part, snapshot, staging) for part in parts]
    own, pushed = (rows_in(each, snapshot.columns, staging) for each in ([p.file for p in snapshot.files], files))
    repeated, start, added = _repeated(own, pushed, settings, resources), 0, []
    for number, (part, file) in enumerate(zip(parts, files, strict=True), 1):
        kept = ~repeated[start : (start := start + part.rows)]
        if rows := int(kept.sum()):
            if rows < part.rows:
                file = _staged(pq.read_table(staging.path(file)).filter(kept), staging)
            added.append(SnapshotFile(file=file, rows=rows, origin=f"{_ORIGIN}{number}>", origin_sha256=file.sha256))
    if not added:
        return snapshot
    id = content_hash([snapshot.id, [part.origin_sha256 for part in added]])
    # Its `contents` stay those of the files, so that another source of the same files is still known to hold its rows.
    return snapshot.model_copy(
        update={"id": id, "files": (*snapshot.files, *added), "origins_sha256": snapshot.contents}
    )


def conformed(part: PushedPart, snapshot: Snapshot, staging: Staging) -> StoredFile:
    """A batch's file or, if the source's columns have changed their types or spellings since, a copy that has too."""
    names = ColumnNames(part.columns, "the pushed rows")
    spellings = {name: names.find(name) for name in snapshot.columns if name in names}
    if all(own == name and part.columns[own] == snapshot.columns[name] for name, own in spellings.items()):
        return part.file
    table, columns = pq.read_table(staging.path(part.file)), {}
    for name, own in spellings.items():
        try:
            rule = recorded_rule(snapshot.reading, name, snapshot.columns[name])
            columns[name] = table[own] if part.columns[own] == rule.type else read_frame_column(table[own], rule)
        except CellError as error:
            raise DataError(
                f"column '{name}' is now of type {snapshot.columns[name]}, which the pushed value {error.cell!r} does "
                f"not fit. Set `types: {{{name}: {part.columns[own]}}}`."
            ) from None
    return _staged(pa.table(columns | {ORDER: table[ORDER]}), staging)


def rows_in(files: Sequence[StoredFile], columns: Mapping[str, Type], staging: Staging) -> Frame:
    """The rows of some stored files, with each column under its own name."""
    return Frame.of_files([*map(staging.path, files)], {name: (name, type) for name, type in columns.items()})


def sharing_an_id(
    rows: Frame, id: Sequence[Column], others: Frame, other_id: Sequence[Column], resources: Resources
) -> Mask:
    """Which of `rows` are states of an event that has a state among `others`."""
    found = np.zeros(len(rows), bool)
    with resources.new_cursor() as cursor:
        cursor.register("rows", _numbered(Rows(rows, {}, resources), id))
        cursor.register("others", _numbered(Rows(others, {}, resources), other_id))
        using = ", ".join(f"c{number}" for number in range(len(id)))
        for batch in cursor.sql(f"SELECT rows.position FROM rows SEMI JOIN others USING ({using})").to_arrow_reader():
            found[batch[0].to_numpy()] = True
    return found


def _repeated(own: Frame, pushed: Frame, settings: SourceSettings, resources: Resources) -> Mask:
    """The pushed states that add nothing: the files hold the same values no later, and no other state comes between."""
    found, names = np.zeros(len(pushed), bool), ColumnNames(own.stored, "the source")
    columns = {name: column(name, type) for name, (_, type) in own.stored.items()}
    id = [columns[names.find(name)] for name in settings.id]
    if not id or not (shared := sharing_an_id(own, id, pushed, id, resources)).any():
        return found
    aliases = {name: f"c{number}" for number, name in enumerate(columns)}
    time, available = (name and aliases[names.find(name)] for name in (settings.time, settings.available))
    compared = {alias: alias for alias in aliases.values() if alias != available or alias == time}
    if deleted := settings.deleted and aliases[names.find(settings.deleted)]:
        compared[deleted] = f"coalesce({deleted}::BOOLEAN, false)"  # a pushed row may leave it out
    ids, values = ", ".join(aliases[each.id] for each in id), ", ".join(compared.values())
    query = _REPEATED.format(id=ids, stamp=available or "0", values=values, event=_EVENT.format(id=ids))
    with resources.new_cursor() as cursor:
        cursor.register("files", _numbered(Rows(own, {}, resources, shared), [*columns.values()]))
        cursor.register("pushed", _numbered(Rows(pushed, {}, resources), [*columns.values()]))
        for batch in cursor.sql(query).to_arrow_reader():
            found[batch[0].to_numpy()] = True
    return found


def _numbered(rows: Rows, columns: Sequence[Column]) -> pa.RecordBatchReader:
    """Some columns, as c0, c1 and so on, and then each row's `position` among those that are given."""
    schema = pa.schema({f"c{number}": ARROW_TYPES[each.type] for number, each in enumerate(columns)})

    def batches() -> Iterator[pa.RecordBatch]:
        start = 0
        for part in rows.frame.parts:
            for batch in rows.batches(rows.program(dict(zip(schema.names, columns, strict=True))), part):
                positions = np.arange(start, start := start + len(batch))
                yield from batch.cast(schema).append_column("position", [positions]).to_batches()

    return pa.RecordBatchReader.from_batches(schema.append(pa.field("position", pa.int64())), batches())


def _staged(table: pa.Table, staging: Staging) -> StoredFile:
    pq.write_table(table, path := staging.new_path(), write_page_checksum=True)
    return staging.add("snapshots", path)
