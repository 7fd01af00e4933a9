"""The Spark engine. PySpark is imported, and a session is started, only when there is work for them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from featurestore.settings import Settings

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from featurestore.build.dataset import Selection
    from featurestore.build.job import Job
    from featurestore.engine.frame import Frame
    from featurestore.engine.protocol import Engine
    from featurestore.engine.spark.tasks import Tasks
    from featurestore.expr.nodes import Expr
    from featurestore.sources.origins import UserFile
    from featurestore.storage.backend import Backend
    from featurestore.storage.build import Build

T = TypeVar("T")


class Spark:
    """A store's way to Spark: through the user's session, or else one on `spark_master`."""

    def __init__(self, settings: Settings, session: SparkSession | None) -> None:
        self._settings = settings
        self._given = session

    def each_file(self, job: Job, work: Callable[[UserFile], T], files: Sequence[UserFile]) -> list[T]:
        if not files:
            return []
        tasks = self._tasks(job)
        from featurestore.build.spark import each_file

        return each_file(tasks, work, files)

    def open(self, job: Job, frames: Sequence[Frame], definitions: Mapping[str, Expr]) -> Engine:
        tasks = self._tasks(job)
        from featurestore.engine.spark.engine import SparkEngine

        return SparkEngine(tasks, job, frames, definitions, job.events_of)

    def read(self, selection: Selection) -> DataFrame:
        tasks = self._tasks()
        from featurestore.build.spark import read_table

        return read_table(tasks, selection)

    @staticmethod
    def takes(rows: object) -> bool:
        """Whether the rows are a Spark DataFrame."""
        return (sql := sys.modules.get("pyspark.sql")) is not None and isinstance(rows, sql.DataFrame)

    def transform(
        self,
        backend: Backend,
        build: Build,
        given: Any,
        output: str | os.PathLike[str] | None,
        *,
        label: bool,
        independent: bool,
    ) -> DataFrame:
        from featurestore.build.spark import transform

        tasks = self._tasks(session=given.sparkSession)
        return transform(tasks, backend, build, given, output, label=label, independent=independent)

    def _tasks(self, job: Job | None = None, session: SparkSession | None = None) -> Tasks:
        from featurestore.engine.spark.session import open_session

        session = open_session(session or self._given, self._settings.spark_master)
        from featurestore.engine.spark.tasks import Tasks

        return Tasks(session, self._settings, job)
