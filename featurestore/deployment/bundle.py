"""The part of a build that serving needs, which can be saved to a folder of its own."""

import json
import shutil
from pathlib import Path
from typing import Any, Self

from featurestore.errors import StoreError
from featurestore.expr.plan import Plan
from featurestore.storage.build import Locate, load_plan
from featurestore.storage.files import Files, Record, StoredFile
from featurestore.storage.manifest import FORMAT, Pin

_INDEX = "pipeline.json"


class Index(Record):
    format: int = FORMAT
    build: str
    set: Pin
    plan: StoredFile
    parameters: tuple[StoredFile, ...]
    # By the id of each of the row's own columns, how its text became values in training.
    reading: dict[str, dict[str, Any]]
    # Text that means missing among numbers, flags and times.
    markers: tuple[str, ...]


class Bundle:
    def __init__(self, index: Index, plan: Plan, locate: Locate) -> None:
        self.index = index
        self.plan = plan
        self._locate = locate

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            data = json.loads((folder / _INDEX).read_bytes())
            if data["format"] > FORMAT:
                raise StoreError(f"the pipeline in {folder} is from a newer release. Upgrade featurestore.")
            index = Index.model_validate(data)
        except (OSError, ValueError, LookupError, TypeError):
            raise StoreError(f"{folder} holds no readable {_INDEX}. Name a folder that `save` wrote.") from None
        files = Files(folder.absolute())
        for file in (index.plan, *index.parameters):
            if fault := files.fault(file):
                raise StoreError(f"the pipeline's file {folder / file.path} is {fault}. Save the pipeline again.")

        def locate(file: StoredFile) -> Path:
            return files.home / file.path

        return cls(index, load_plan(index.plan, locate), locate)

    def save(self, folder: Path) -> None:
        """Files are named by their content and the index comes last, so an earlier pipeline there stays whole."""
        try:
            for file in (self.index.plan, *self.index.parameters):
                if Files(folder).fault(file):
                    (target := folder / file.path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(self._locate(file), target)
            (partial := folder / f"{_INDEX}.partial").write_bytes(self.index.model_dump_json(indent=1).encode())
            partial.replace(folder / _INDEX)
        except OSError as error:
            raise StoreError(f"cannot save the pipeline in {folder}: {error.strerror or error}.") from None
