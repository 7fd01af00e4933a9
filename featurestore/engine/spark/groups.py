"""Work that needs all the rows of a group at once."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

import pyarrow as pa

from featurestore import limits
from featurestore.engine.frame import Frame
from featurestore.engine.local import Workspace
from featurestore.engine.spark.parcels import Parcel, deal, task_of
from featurestore.engine.spark.shipping import Task
from featurestore.errors import DataError
from featurestore.expr.nodes import Expr
from featurestore.storage.manifest import SPLIT


def deal_by_group(keys: Sequence[Expr], count: int, rows: pa.Table, workspace: Workspace) -> Iterator[Parcel]:
    """Send columns of the workspace's rows, with their splits, to `count` tasks."""
    to = task_of(workspace.collect(keys).columns if keys else [], len(rows), count, workspace.resources)
    return deal(rows.append_column(SPLIT, [workspace.splits]), to)


def open_groups(task: Task, rows: pa.Table) -> Workspace:
    """The rows that `deal_by_group` sent to this task."""
    if len(rows) > limits.SPARK_TASK_ROWS:
        raise DataError(
            f"{len(rows):,} rows must meet in one task, past the limit of {limits.SPARK_TASK_ROWS:,}. "
            "Give `fill`, medians and distinct counts a `by` that makes smaller groups."
        )
    workspace = Workspace(Frame.of_table(rows), {}, already_joined, task.resources)
    workspace.splits = rows[SPLIT].to_numpy()
    return workspace


def already_joined(source: str) -> NoReturn:
    raise AssertionError(f"work read the history of {source}, which was not among its reads")
