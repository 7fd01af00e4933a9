"""Running work on the executors through `mapInArrow`: sending it there, and bringing back results and refusals."""

import io
import json
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import TaskContext, cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from featurestore import errors
from featurestore.engine.resources import Resources
from featurestore.engine.spark.shuffle import SCHEMA, Block, Received, as_batches, receive
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.expr.modules import code_of
from featurestore.expr.nodes import Invoke, ParamTable
from featurestore.settings import Settings
from featurestore.storage.backend import Progress
from featurestore.storage.files import Area, Files, Kept, Staging, StoredFile
from featurestore.threads import ThreadBudget
from featurestore.transforms.fitting import quietly

SHARING = "Every executor must see the store and the sources at the driver's paths, such as on a shared file system."
_REFUSAL = re.compile(r"featurestore refused: (\[.*\])")


@dataclass(frozen=True)
class Driver:
    """What a task must know of its driver. Work that outlives its job has no staging `folder`."""

    home: Path
    folder: Path | None
    memory_limit: int
    releases: Mapping[str, str]


class _TaskStaging(Staging):
    """A task's files wait for the driver to take them over. Each has a new name, so a second attempt spoils nothing."""

    def __init__(self, home: Path, folder: Path) -> None:
        super().__init__(Files(home), folder, ThreadBudget(1))  # the driver syncs them
        self.added: list[tuple[Area | Kept, Path, str]] = []

    def add(self, area: Area | Kept, path: Path, sha256: str | None = None) -> StoredFile:
        file = super().add(area, path, sha256)
        self.added.append((area, path, file.sha256))
        return file


class Task:
    """One attempt on an executor. Where work held its job's `staging`, `resources` or `progress`, it gets these."""

    def __init__(self, driver: Driver, closing: ExitStack) -> None:
        self._driver = driver
        self._closing = closing

    @cached_property
    def scratch(self) -> Path:
        """A folder on the executor's own disk."""
        disk = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        return Path(self._closing.enter_context(tempfile.TemporaryDirectory(dir=disk)))

    @cached_property
    def resources(self) -> Resources:
        return self._closing.enter_context(Resources(self.scratch, 1, self._driver.memory_limit))

    @cached_property
    def staging(self) -> _TaskStaging:
        return _TaskStaging(self._driver.home, self._driver.folder or self.scratch)

    def progress(self, *_: object) -> None:
        """Report nothing: Spark shows the progress of its tasks itself."""

    def load(self, pickled: bytes) -> Any:
        task = self

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return getattr(task, name)

        return Unpickler(io.BytesIO(pickled)).load()


def serialize(work: object, stand_ins: Mapping[int, str]) -> bytes:
    """Pickle work for an executor. `stand_ins` maps the `id` of a driver's object to the task attribute for it."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return stand_ins.get(id(value))

        def reducer_override(self, value: object) -> Any:
            if isinstance(value, ParamTable):
                return ParamTable.of, (value.rows,)
            if isinstance(value, Invoke):  # An executor's `sys.path` need not be the driver's.
                return Invoke, (value.type, value.args, value.function, value.digest, (code_of(value).root,))
            return super().reducer_override(value)  # type: ignore[no-untyped-call]

    Pickler(buffer := io.BytesIO()).dump(work)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


@cache
def releases() -> dict[str, str]:
    """The releases of the packages that decide values, or which task a key is sent to."""
    return {name: version(name) for name in ("featurestore", "duckdb")}


@contextmanager
def start_task(driver: Driver) -> Iterator[Task]:
    """Run one task. Spark hands a failure to the driver as text, so a refusal is written as JSON."""
    try:
        if releases() != driver.releases:
            raise StoreError(
                f"an executor has {releases()}, and the driver {driver.releases}. Install the same on all."
            )
        if not (driver.folder or driver.home).is_dir():
            raise StoreError(f"an executor cannot see {driver.home}. {SHARING}")
        with ExitStack() as closing:
            yield Task(driver, closing)
    except FeatureStoreError as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        raise RuntimeError(f"featurestore refused: {json.dumps([kind.__name__, str(error)])}") from None


@contextmanager
def translating_errors() -> Iterator[None]:
    """Raise what a task refused, or else one of our errors for whatever stopped Spark."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        if refusals := _REFUSAL.findall(text := str(error)):
            kind, message = json.loads(refusals[-1])
            raise getattr(errors, kind)(message) from None
        if missing := re.search(r"No module named '(\w+)", text):
            raise StoreError(
                f"an executor cannot import {missing[1]}. Install featurestore there, and name that Python in "
                "PYSPARK_PYTHON."
            ) from None
        reasons = re.findall(r"[\w.]+(?:Error|Exception): .*", text) or [text.strip().partition("\n")[0]]
        raise StoreError(f"Spark failed: {reasons[-1].strip():.500}") from error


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
    """Runs work as Spark tasks. A method that returns a DataFrame is lazy. Given a job, work can add files to it."""

    def __init__(self, session: SparkSession, settings: Settings, job: Job | None) -> None:
        self.session = session
        self._job = job
        folder = job.staging.folder if job else None
        self._driver = Driver(settings.home, folder, settings.memory_limit // _MEMORY_SHARE, releases())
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
        """A DataFrame with a partition for each item, which holds the rows that the work gives."""
        return self._for_each(lambda task, item: rows_of(work(task, item), schema), items, schema)

    def send(self, work: Callable[[Task, T], Iterable[Block]], items: Sequence[T]) -> DataFrame:
        """The blocks that a task makes of each item, ready for `shuffle`."""
        return self._for_each(lambda task, item: _posted(work(task, item)), items, SCHEMA)

    def send_from(self, rows: DataFrame, work: Callable[[Task, Batches], Iterable[Block]]) -> DataFrame:
        """As `send`, with a task for each partition of a DataFrame."""
        return self.run(rows, lambda task, batches: _posted(work(task, batches)), SCHEMA)

    def shuffle(self, blocks: DataFrame, count: int, work: Callable[[Task, Received], Iterable[Block]]) -> DataFrame:
        """Shuffle blocks to `count` tasks. Those that get any do the work, and send blocks on."""
        shuffled = blocks.repartitionById(count, "to")
        return self.send_from(shuffled, lambda task, batches: work(task, receive(batches, task.scratch)))

    def results(self, replies: DataFrame) -> list[Any]:
        """Run what leads to some blocks from `reply`, and take over the files that their tasks added."""
        found = []
        for content in collect(replies).sort_by("rank")["content"]:
            result, added = pickle.loads(content.as_py())
            found.append(result)
            for file in added if self._job else ():
                self._job.staging.add(*file)  # type: ignore[union-attr]
        return found

    def run(self, rows: DataFrame, work: Callable[[Task, Batches], Batches], schema: pa.Schema) -> DataFrame:
        driver, pickled = self._driver, serialize(work, self._stand_ins)

        def on_executor(batches: Iterable[pa.RecordBatch]) -> Batches:
            if (first := next(batches := iter(batches), None)) is not None:
                with start_task(driver) as task:
                    yield from task.load(pickled)(task, chain([first], batches))

        with quietly():  # PySpark warns of the release of pandas, though we hand it only Arrow
            return rows.mapInArrow(on_executor, from_arrow_schema(schema))

    def _for_each(self, work: Callable[[Task, T], Batches], items: Sequence[T], schema: pa.Schema) -> DataFrame:
        pickled = [serialize(item, self._stand_ins) for item in items]  # apart, so that a task loads only its own

        def on_item(task: Task, numbers: Batches) -> Batches:
            for batch in numbers:
                yield from work(task, task.load(pickled[batch[0][0].as_py()]))

        return self.run(self.session.range(len(items), numPartitions=len(items)), on_item, schema)


def reply(task: Task, result: object) -> Block:
    """A small result for the driver."""
    return Block(0, "reply", pickle.dumps((result, task.staging.added)))


def collect(rows: DataFrame) -> pa.Table:
    with translating_errors():
        return rows.toArrow()


def rows_of(tables: Iterable[pa.Table], schema: pa.Schema) -> Batches:
    """Tables as Spark takes them. Columns are matched by position."""
    for table in tables:
        yield from table.rename_columns(schema.names).cast(schema).combine_chunks().to_batches()


def by_position(types: Iterable[pa.DataType]) -> pa.Schema:
    """A schema with plain names, since Spark reads dots in a name and ignores its case."""
    return pa.schema({f"c{position}": type for position, type in enumerate(types)})


def _posted(blocks: Iterable[Block]) -> Batches:
    context = TaskContext.get()
    assert context
    return as_batches(blocks, context.partitionId())
