"""Building training sets, and applying them to new rows."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from featurestore.results import BuildResult
from featurestore.store.area import Area

if TYPE_CHECKING:
    from featurestore.offline.dataset import TrainingData


class Building(Area):
    def build(self, training_set: str) -> BuildResult:
        """Materialize a set (`name` or `name@2`) on today's data. The same inputs reuse the same build."""
        from featurestore.offline.build import build

        return build(self._backend, training_set)

    def fetch(self, reference: str) -> TrainingData:
        """The table of a set, built first if need be, or of a build."""
        from featurestore.offline.build import describe
        from featurestore.offline.dataset import TrainingData

        if entry := self._backend.registry.builds.get(reference):
            stored = self._backend.open(entry)
            return TrainingData(stored, describe(stored.manifest, entry.mlflow_run))
        result = self.build(reference)
        return TrainingData(self._backend.open(self._backend.find_build(result.build)), result)

    def transform(
        self, reference: str, rows: Any, output: str | os.PathLike[str] | None = None, *, label: bool = False
    ) -> Any:
        """Apply a build's fitted plan to new rows. A set's name means the last-used build of its current version.

        `rows` is a pandas, Polars or Arrow frame, which gives one of the same kind, or a file, which gives pandas.
        The result has the features, any `keep` columns that the rows hold and, with `label`, the label.
        With `output`, it is streamed to that Parquet or CSV file, and the number of rows is returned.
        """
        from featurestore.offline.new_rows import transform

        return transform(self._backend, self._backend.find_build(reference), rows, output, label=label)
