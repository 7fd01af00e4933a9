"""Building training sets, and applying them to new rows."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from featurestore.results import BuildResult
from featurestore.store.area import Area, Reference

if TYPE_CHECKING:
    from featurestore.build.dataset import TrainingData


class Building(Area):
    def build(self, training_set: str) -> BuildResult:
        """Materialize a set (`name` or `name@2`) on today's data. The same inputs reuse the same build."""
        from featurestore.build.builds import build

        result = build(self._backend, training_set)
        if result.reused or not self._backend.settings.tracking:
            return result
        from featurestore.audit.tracking.builds import log_new_build

        return replace(result, mlflow_run=log_new_build(self._backend, result.build))

    def fetch(self, reference: Reference) -> TrainingData:
        """The table of a set, built first if need be, or of a build or a model. It links an active MLflow run."""
        from featurestore.build.builds import describe
        from featurestore.build.dataset import TrainingData

        reference = self._resolve(reference)
        if entry := self._backend.registry.builds.get(reference):
            self._backend.registry.builds.mark_used(entry)
            stored = self._backend.open(entry)
            result = describe(stored.manifest, entry.mlflow_run)
        else:
            result = self.build(reference)
            stored = self._backend.open(self._backend.find_build(result.build))
        if "mlflow" in sys.modules:
            from featurestore.audit.tracking.links import link_active_run

            link_active_run(self._backend, result.build)
        return TrainingData(stored, result, self._spark.read, self._check_output)

    def transform(
        self, reference: Reference, rows: Any, output: str | os.PathLike[str] | None = None, *, label: bool = False
    ) -> Any:
        """Apply a build's fitted plan to new rows. A set's name means the last-used build of its current version.

        `rows` is a pandas, Polars or Arrow frame, which gives one of the same kind, or a file, which gives pandas.
        The result has the features, any `keep` columns that the rows hold and, with `label`, the label.
        With `output`, it is streamed to that Parquet or CSV file, and the number of rows is returned.
        A Spark DataFrame gives one too, which is computed on the executors when it is used.
        """
        from featurestore.build.apply import transform

        self._check_output(output, rows)
        run = self._spark.transform if self._spark.takes(rows) else transform
        return run(self._backend, self._backend.find_build(self._resolve(reference)), rows, output, label=label)
