"""Starting a project."""

import os
from pathlib import Path

from featurestore.store.area import Area


class Starting(Area):
    def init(self, folder: str | os.PathLike[str] = ".") -> list[Path]:
        """Write a starter project that runs offline, and return its files. It replaces nothing."""
        from featurestore.starter import write_project
        from featurestore.starter.sample import sample_project

        return write_project(Path(folder), sample_project())
