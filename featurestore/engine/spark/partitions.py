"""The rows that one task works on: a partition of a frame, or whole groups that a shuffle brought together."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from featurestore import limits
from featurestore.engine.frame import Frame
from featurestore.engine.local import LocalEngine
from featurestore.engine.spark.shuffle import Block, route, task_of
from featurestore.engine.spark.tasks import Task
from featurestore.engine.streams import write_stream
from featurestore.errors import DataError
from featurestore.expr.nodes import Column, Expr
from featurestore.expr.plan import ROW, SPLIT


@dataclass(frozen=True)
class Partition:
    """One part of a frame, as a frame of its own. `start` is the position of its first row in the whole."""

    # It lacks its file's footer, which describes every other part too and is not worth sending.
    bare: Frame
    start: int

    @property
    def frame(self) -> Frame:
        (part,) = self.bare.parts
        return replace(self.bare, parts=(replace(part, metadata=part.path and pq.read_metadata(part.path)),))

    def read(self, columns: Iterable[Column]) -> pa.Table:
        """Stored columns, by id."""
        ids = list(dict.fromkeys(column.id for column in columns))
        return pa.concat_tables(batch for _, batch in self.frame.scan(ids))


def partitions_of(frame: Frame) -> list[Partition]:
    return [
        Partition(
            replace(frame, parts=(replace(part, start=0, stop=part.stop - part.start, metadata=None),)), part.start
        )
        for part in frame.parts
    ]


def numbered(table: pa.Table, start: int) -> pa.Table:
    """The table with a last column, `ROW`, of its rows' positions in their source."""
    return table.append_column(ROW, [np.arange(start, start + len(table))])


def way_back(partitions: Sequence[Partition], label: str = "rows") -> Callable[[pa.Table], Iterator[Block]]:
    """A function that routes rows to the partitions that their positions are in."""
    starts = np.array([partition.start for partition in partitions])
    return lambda rows: route(rows, np.searchsorted(starts, rows[ROW].to_numpy(), "right") - 1, label)


def in_row_order(rows: pa.Table) -> pa.Table:
    """All the rows of one partition, which came back in any order, in their own and without their positions."""
    positions = rows[ROW].to_numpy()
    return rows.drop_columns(ROW).take(pc.inverse_permutation(positions - positions.min()))


def save(table: pa.Table, folder: Path) -> Path:
    """Write the table under a new name, so that only an attempt that finished is ever read."""
    write_stream(path := folder / uuid.uuid4().hex, [table])
    return path


def route_by_group(keys: Sequence[Expr], count: int, rows: pa.Table, local: LocalEngine) -> Iterator[Block]:
    """Send columns of a partition's rows, with their splits, to `count` tasks."""
    to = task_of(local.collect(keys).columns if keys else [], len(rows), count, local.resources)
    return route(rows.append_column(SPLIT, [local.splits]), to)


def open_groups(task: Task, rows: pa.Table) -> LocalEngine:
    """The rows that `route_by_group` sent to this task."""
    if len(rows) > limits.SPARK_TASK_ROWS:
        raise DataError(
            f"{len(rows):,} rows must meet in one task, past the limit of {limits.SPARK_TASK_ROWS:,}. "
            "Give `fill`, medians and distinct counts a `by` that makes smaller groups."
        )
    local = LocalEngine(Frame.of_table(rows), {}, already_joined, task.resources)
    local.splits = rows[SPLIT].to_numpy()
    return local


def already_joined(source: str) -> NoReturn:
    raise AssertionError(f"work read the history of {source}, which was not among its reads")
