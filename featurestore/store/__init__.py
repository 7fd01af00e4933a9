"""The public interface. Each method hands over to the module that does the work, and imports it only then."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from featurestore.build.cluster import Spark
from featurestore.settings import Settings
from featurestore.storage.backend import Backend, Progress
from featurestore.store.analysis import Analysing
from featurestore.store.audit import Auditing
from featurestore.store.building import Building
from featurestore.store.definitions import Defining
from featurestore.store.serving import Serving
from featurestore.store.starting import Starting
from featurestore.store.tracking import Tracking
from featurestore.store.upkeep import Upkeep


class FeatureStore(Starting, Defining, Building, Auditing, Tracking, Analysing, Serving, Upkeep):
    """A store of feature definitions, and of the training sets built from them.

    It is at `path`, else at `FEATURESTORE_HOME`, else the nearest `.featurestore/` at or above the working folder, else
    a new one there on the first write. Keyword arguments override settings, such as `tracking="off"`.
    `progress` is called with what is being done, the pieces finished, and their total (0 if unknown).
    `spark` is a SparkSession to build on. Giving one sets `engine="spark"`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        progress: Progress | None = None,
        spark: Any = None,
        **settings: object,
    ) -> None:
        loaded = Settings.load(path, **(settings if spark is None else {"engine": "spark", **settings}))
        self._spark = Spark(loaded, spark)
        self._backend = Backend(loaded, progress, self._spark if loaded.engine == "spark" else None)

    def __repr__(self) -> str:
        return f"FeatureStore({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The store's folder."""
        return self._backend.settings.home
