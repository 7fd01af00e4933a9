"""The part of a build that serving needs, which can be saved to a folder or packed into an MLflow model."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self
from zipfile import ZipFile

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


_FOLDER, _ARCHIVE = "pipeline", "pipeline.zip"
_MOST_LOOSE_TABLES = 4


def pack(bundle: Bundle, data: Path) -> None:
    if len(bundle.index.parameters) <= _MOST_LOOSE_TABLES:
        bundle.save(data / _FOLDER)
        return
    data.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="featurestore-") as folder, ZipFile(data / _ARCHIVE, "w") as archive:
        bundle.save(Path(folder))
        for path in sorted(Path(folder).rglob("*.*")):
            archive.write(path, path.relative_to(folder))


def unpack(data: Path) -> Bundle:
    if not (data / _ARCHIVE).exists():
        return Bundle.load(data / _FOLDER)
    with TemporaryDirectory(prefix="featurestore-") as folder, ZipFile(data / _ARCHIVE) as archive:
        archive.extractall(folder)
        bundle = Bundle.load(Path(folder))
        # A table is kept once it has been read, and the files are about to go.
        bundle.plan.to_json(lambda table: table.rows)
    return bundle
