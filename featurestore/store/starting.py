"""Starting a project."""

import os
from pathlib import Path

from featurestore.analysis.starter import Project, start
from featurestore.store.area import Area


class Starting(Area):
    def init(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        data: str | os.PathLike[str] | None = None,
        label: str | None = None,
        **reading: object,
    ) -> Project:
        """Write a starter project that runs offline. It replaces nothing, and creates no store.

        With `data` (a file, a folder or a glob), write definitions that turn its columns into numbers with no gaps.
        `label` is the column to predict. Other keywords say how to read the data, such as `sheet="2024"`.
        """
        return start(Path(folder), None if data is None else Path(data), label, reading, self._backend.settings)
