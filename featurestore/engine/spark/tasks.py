"""Running work on the executors, through `mapInArrow`."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol, TypeVar

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from featurestore.engine.resources import Resources
from featurestore.engine.spark.parcels import SCHEMA, Delivery, Parcel, as_batches, receive
from featurestore.engine.spark.shipping import Site, Task, explaining, releases, ship, start_task
from featurestore.settings import Settings
from featurestore.storage.backend import Progress
from featurestore.storage.files import Staging

T = TypeVar("T")
R = TypeVar("R")
Batches = Iterator[pa.RecordBatch]
# The rows that a task is given after a shuffle, if there are more than the cores can take at once.
_ROWS_PER_TASK = 3_000_000
# An executor runs several tasks at once, and each takes this part of `memory_limit`.
_MEMORY_SHARE = 4


class Job(Protocol):
    """What tasks need of the job that they work for."""

    staging: Staging
    resources: Resources
    progress: Progress


class Tasks:
    """A method that returns a DataFrame is lazy. With a job, work can add files to it."""

    def __init__(self, session: SparkSession, settings: Settings, job: Job | None) -> None:
        self.session = session
        self._job = job
        folder = job.staging.folder if job else None
        self._site = Site(settings.home, folder, settings.memory_limit // _MEMORY_SHARE, releases())
        held = {"staging": job.staging, "resources": job.resources, "progress": job.progress} if job else {}
        self._stand_ins = {id(value): name for name, value in held.items()}

    def enough_for(self, rows: int) -> int:
        """How many tasks to share some rows among: a whole number for each core."""
        cores = self.session.sparkContext.defaultParallelism
        return cores * (1 + rows // (cores * _ROWS_PER_TASK))

    def map(self, work: Callable[[Task, T], R], items: Sequence[T]) -> list[R]:
        """A task for each item, and their results in order."""
        return self.results(self.send(lambda task, item: [reply(task, work(task, item))], items))

    def tables(self, work: Callable[[Task, T], Iterable[pa.Table]], items: Sequence[T], schema: pa.Schema) -> DataFrame:
        """A partition for each item."""
        return self._for_each(lambda task, item: rows_of(work(task, item), schema), items, schema)

    def send(self, work: Callable[[Task, T], Iterable[Parcel]], items: Sequence[T]) -> DataFrame:
        return self._for_each(lambda task, item: _posted(work(task, item)), items, SCHEMA)

    def send_from(self, rows: DataFrame, work: Callable[[Task, Batches], Iterable[Parcel]]) -> DataFrame:
        return self.run(rows, lambda task, batches: _posted(work(task, batches)), SCHEMA)

    def deliver(self, parcels: DataFrame, count: int, work: Callable[[Task, Delivery], Iterable[Parcel]]) -> DataFrame:
        """Shuffle parcels to `count` tasks. Those that get any do the work, and send parcels on."""
        shuffled = parcels.repartitionById(count, "to")
        return self.send_from(shuffled, lambda task, batches: work(task, receive(batches, task.scratch)))

    def results(self, replies: DataFrame) -> list[Any]:
        """Run what leads to some parcels from `reply`, and take over the files that their tasks added."""
        found = []
        for content in collect(replies).sort_by("rank")["content"]:
            result, added = pickle.loads(content.as_py())
            found.append(result)
            for file in added if self._job else ():
                self._job.staging.add(*file)  # type: ignore[union-attr]
        return found

    def run(self, rows: DataFrame, work: Callable[[Task, Batches], Batches], schema: pa.Schema) -> DataFrame:
        site, shipped = self._site, ship(work, self._stand_ins)

        def on_executor(batches: Iterable[pa.RecordBatch]) -> Batches:
            if (first := next(batches := iter(batches), None)) is not None:
                with start_task(site) as task:
                    yield from task.load(shipped)(task, chain([first], batches))

        return rows.mapInArrow(on_executor, from_arrow_schema(schema))

    def _for_each(self, work: Callable[[Task, T], Batches], items: Sequence[T], schema: pa.Schema) -> DataFrame:
        shipped = [ship(item, self._stand_ins) for item in items]  # apart, so that a task loads only its own

        def on_item(task: Task, numbers: Batches) -> Batches:
            for batch in numbers:
                yield from work(task, task.load(shipped[batch[0][0].as_py()]))

        return self.run(self.session.range(len(items), numPartitions=len(items)), on_item, schema)


def reply(task: Task, result: object) -> Parcel:
    """A small result for the driver."""
    return Parcel(0, "reply", pickle.dumps((result, task.staging.added)))


def collect(rows: DataFrame) -> pa.Table:
    with explaining():
        return rows.toArrow()


def rows_of(tables: Iterable[pa.Table], schema: pa.Schema) -> Batches:
    """Tables as Spark takes them. Columns are matched by position."""
    for table in tables:
        yield from table.rename_columns(schema.names).cast(schema).combine_chunks().to_batches()


def by_position(types: Iterable[pa.DataType]) -> pa.Schema:
    """A schema with plain names, since Spark reads dots in a name and ignores its case."""
    return pa.schema({f"c{position}": type for position, type in enumerate(types)})


def _posted(parcels: Iterable[Parcel]) -> Batches:
    context = TaskContext.get()
    assert context
    return as_batches(parcels, context.partitionId())
