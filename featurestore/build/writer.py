"""Computing columns and writing them to Parquet. Each thread takes a few columns of a range of rows."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore.engine.frame import Part
from featurestore.engine.local import OUT, LocalEngine
from featurestore.engine.rows import Rows
from featurestore.expr.history import History
from featurestore.expr.nodes import DRAW, Column
from featurestore.expr.plan import LABEL_ID, ROW, SPLIT, SPLITS, upstream
from featurestore.expr.vectors import sharing_vectors
from featurestore.storage.backend import Progress
from featurestore.storage.files import Staging, StoredFile

_COLUMNS_PER_GROUP = 8
_ROWS_PER_PAGE = 2**16


@dataclass
class Group:
    """Columns that share files, by the names that they are stored under."""

    columns: Mapping[str, Column]
    files: list[StoredFile] = field(default_factory=list)
    nulls: Counter[str] = field(default_factory=Counter)
    # By id, for each column computed on the way: the NULLs that came from inputs that were not NULL.
    introduced: Counter[str] = field(default_factory=Counter)


@dataclass
class Written:
    splits: list[StoredFile]
    groups: list[Group]
    # By the id of each column of history, the rows that found nothing.
    found_nothing: Counter[str]

    @classmethod
    def joined(cls, stretches: Sequence[Self]) -> Self:
        whole, *rest = stretches
        for stretch in rest:
            whole.splits += stretch.splits
            whole.found_nothing.update(stretch.found_nothing)
            for group, more in zip(whole.groups, stretch.groups, strict=True):
                group.files += more.files
                group.nulls.update(more.nulls)
                group.introduced.update(more.introduced)
        return whole


def write_rows(
    columns: Mapping[str, Column], with_splits: bool, staging: Staging, progress: Progress, local: LocalEngine
) -> Written:
    splits = _write_splits(local, staging) if with_splits else []
    groups, members = _write_columns(columns, local, staging, progress), local.splits != OUT
    counts = {id: int(np.count_nonzero(empty & members)) for id, empty in local.found_nothing.items()}
    return Written(splits, groups, Counter(counts))


def write_parquet(batches: Iterable[pa.Table], staging: Staging) -> StoredFile:
    batches = iter(batches)
    first, path = next(batches), staging.new_path()
    # Numbers gain little from a dictionary or from compression, and both take several times longer than the writing.
    whole = [
        field.name for field in first.schema if pa.types.is_integer(field.type) or pa.types.is_temporal(field.type)
    ]
    text = [field.name for field in first.schema if not pa.types.is_primitive(field.type)]
    with pq.ParquetWriter(
        path,
        first.schema,
        use_dictionary=text,
        compression=dict.fromkeys(text, "snappy"),
        column_encoding=dict.fromkeys(whole, "DELTA_BINARY_PACKED"),
        write_batch_size=_ROWS_PER_PAGE,
        max_rows_per_page=_ROWS_PER_PAGE,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        for batch in chain([first], batches):
            writer.write_table(batch)
    return staging.add("columns", path)


def _write_splits(local: LocalEngine, staging: Staging) -> list[StoredFile]:
    """The files that hold each row's split, and its position in the source."""

    def write(part: Part) -> StoredFile:
        splits = local.splits[part.start : part.stop]
        positions = np.arange(local.start + part.start, local.start + part.stop)
        if not (members := splits != OUT).all():
            splits, positions = splits[members], positions[members]
        names = pa.DictionaryArray.from_arrays(splits, pa.array(SPLITS), safe=False)
        return write_parquet([pa.table({SPLIT: names, ROW: positions})], staging)

    return local.resources.map(write, local.frame.parts)


def _write_columns(
    columns: Mapping[str, Column], local: LocalEngine, staging: Staging, progress: Progress
) -> list[Group]:
    rows = local.members(columns.values())
    together = sharing_vectors(columns, rows.definitions)
    grouped = set(chain(*together))
    names = [name for name in columns if name not in grouped]
    # Opening a file costs time for each of its columns, so a wide table is read in fewer, wider groups.
    width = max(_COLUMNS_PER_GROUP, len(names) // 32)
    some = [*together, *(names[start : start + width] for start in range(0, len(names), width))]
    writers = [_GroupWriter(Group({name: columns[name] for name in group}), rows, local) for group in some]
    tasks = [(writer, part) for writer in writers for part in rows.frame.parts]
    finished: list[int] = []

    def counted(batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        for batch in batches:
            progress("Writing columns", sum(finished), total)
            yield batch
            finished.append(batch.num_rows)

    def write(task: tuple[_GroupWriter, Part]) -> StoredFile:
        return write_parquet(counted(task[0].batches(task[1])), staging)

    total = len(rows) * len(writers)
    for (writer, _), file in zip(tasks, rows.resources.map(write, tasks), strict=True):
        writer.group.files.append(file)
    return [writer.group for writer in writers]


class _GroupWriter:
    """Computes a group's columns and, beside them, where each column behind them is NULL."""

    def __init__(self, group: Group, rows: Rows, local: LocalEngine) -> None:
        self.group, definitions = group, local.definitions
        self._rows = rows
        self._lock = threading.Lock()
        behind = upstream(group.columns.values(), definitions)
        computed = {id: definitions[id] for id in behind if id in definitions and id != LABEL_ID}
        self._inputs = {
            id: [read.id for read in expr.columns() if read.id not in (DRAW.id, LABEL_ID)]
            for id, expr in computed.items()
            if not isinstance(expr, History)
        }
        self._stored = {column.id: name for name, column in group.columns.items()}
        watched = {id for output, inputs in self._inputs.items() for id in (output, *inputs)} - self._stored.keys()
        extra = {f"#{id}": local.is_missing(behind[id]) for id in watched}
        self._program = rows.program({**{f".{name}": column for name, column in group.columns.items()}, **extra})

    def batches(self, part: Part) -> Iterator[pa.Table]:
        names = list(self.group.columns)
        for batch in self._rows.batches(self._program, part):
            stored = batch.select(range(len(names))).rename_columns(names)
            introduced = {id: self._introduced(batch, id, inputs) for id, inputs in self._inputs.items()}
            with self._lock:
                self.group.nulls.update({name: stored[name].null_count for name in names})
                self.group.introduced.update(introduced)
            yield stored

    def _introduced(self, batch: pa.Table, id: str, inputs: Sequence[str]) -> int:
        def is_null(id: str) -> pa.ChunkedArray:
            return batch[f".{self._stored[id]}"].is_null() if id in self._stored else batch[f"#{id}"]

        if id in self._stored and not batch[f".{self._stored[id]}"].null_count:
            return 0
        nulls = is_null(id)
        if not any(chunk.true_count for chunk in nulls.chunks):
            return 0
        return int(pc.sum(reduce(pc.and_not, map(is_null, inputs), nulls)).as_py())
