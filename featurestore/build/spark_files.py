"""Files that executors read for themselves: a source's, to snapshot them, and a build's, as a DataFrame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from featurestore.build.dataset import Groups, Selection
from featurestore.engine.spark.shipping import SHARING, Task
from featurestore.engine.spark.tasks import Tasks, by_position
from featurestore.errors import StoreError
from featurestore.expr.plan import SPLIT
from featurestore.sources.origins import UserFile

T = TypeVar("T")


def each_file(tasks: Tasks, work: Callable[[UserFile], T], files: Sequence[UserFile]) -> list[T]:
    def on_file(_: Task, seen: tuple[UserFile, int]) -> tuple[UserFile, T]:
        file, size = seen
        if not file.path.is_file() or file.path.stat().st_size != size:
            raise StoreError(f"an executor does not see {file.path} as the driver does. {SHARING}")
        return file, work(file)

    found = tasks.map(on_file, [(file, file.path.stat().st_size) for file in files])
    for file, (noted, _) in zip(files, found, strict=True):
        vars(file).update(vars(noted))
    return [result for _, result in found]


def read_table(tasks: Tasks, selection: Selection) -> DataFrame:
    """A partition for each set of files that hold the same rows."""
    numbers = sorted({column.group for column in selection.wanted})
    groups = [selection.groups[number] for number in numbers]
    paths = {file: selection.locate(file) for files in groups for file in files}
    shapes = {tuple(pq.read_metadata(paths[file]).num_rows for file in files) for files in groups}
    pieces = [[[file] for file in files] for files in zip(*groups, strict=True)] if len(shapes) == 1 else [[*groups]]
    wanted = [column.model_copy(update={"group": numbers.index(column.group)}) for column in selection.wanted]
    schemas = [pq.read_schema(paths[files[0]]) for files in groups]
    types = {column.name: schemas[column.group].field(column.stored_as).type for column in wanted} | {
        SPLIT: pa.string()
    }

    def selected(piece: Groups) -> Selection:
        own = {file: paths[file] for files in piece for file in files}
        return replace(selection, groups=piece, wanted=wanted, locate=own.__getitem__)

    schema = by_position(types[name] for name in selection.names)
    return tasks.tables(lambda _, each: each.stream(), [*map(selected, pieces)], schema).toDF(*selection.names)
