"""Work that needs all the rows of a group at once."""

from collections.abc import Iterator, Sequence
from typing import NoReturn

import pyarrow as pa

from featurestore import limits
from featurestore.engine.frame import Frame
from featurestore.engine.local import LocalEngine
from featurestore.engine.spark.parcels import Parcel, deal, task_of
from featurestore.engine.spark.shipping import Task
from featurestore.errors import DataError
from featurestore.expr.nodes import Expr
from featurestore.expr.plan import SPLIT


def deal_by_group(keys: Sequence[Expr], count: int, rows: pa.Table, local: LocalEngine) -> Iterator[Parcel]:
    """Send columns of a partition's rows, with their splits, to `count` tasks."""
    to = task_of(local.collect(keys).columns if keys else [], len(rows), count, local.resources)
    return deal(rows.append_column(SPLIT, [local.splits]), to)


def open_groups(task: Task, rows: pa.Table) -> LocalEngine:
    """The rows that `deal_by_group` sent to this task."""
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
