"""The store's files: immutable, and named by their content."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from featurestore.artifacts.stamps import Checksums, sha256_of, stamp
from featurestore.errors import StoreError

Area = Literal["snapshots", "columns", "parameters", "plans", "manifests"]


class Record(BaseModel):
    """Frozen data that is stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class StoredFile(Record):
    """A file at `{area}/{sha256}.{extension}`, relative to the store."""

    path: str
    size: int

    @property
    def sha256(self) -> str:
        return Path(self.path).stem


class Files:
    """Reads the store's files. They are written through `staging`."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.cache = home / "cache"
        self.checksums = Checksums(self.cache / "checksums")

    def path(self, file: StoredFile) -> Path:
        """Where the file can be read, once it is known to be whole."""
        if fault := self.fault(file):
            raise StoreError(f"the store's file {file.path} is {fault}. Restore it from a backup.")
        return self.home / file.path

    def fault(self, file: StoredFile) -> Literal["missing", "damaged"] | None:
        path = self.home / file.path
        if not path.is_file():
            return "missing"
        return None if self.checksums.of(path) == file.sha256 else "damaged"

    @contextmanager
    def staging(self) -> Iterator["Staging"]:
        """A place for new files. Those that are not committed by the end leave no trace."""
        scratch = self.home / "tmp"
        with tempfile.TemporaryDirectory(prefix="featurestore-", dir=scratch if scratch.is_dir() else None) as folder:
            yield Staging(self, Path(folder))


class Staging:
    """New files that can be read at once, and that join the store together. Threads may share it."""

    def __init__(self, files: Files, folder: Path) -> None:
        self.files = files
        self.folder = folder
        self._staged: dict[StoredFile, Path] = {}

    def new_path(self, extension: str = "parquet") -> Path:
        """An unused path in the staging folder."""
        return self.folder / f"{uuid.uuid4().hex}.{extension}"

    def add(self, area: Area, path: Path, sha256: str | None = None) -> StoredFile:
        """Take over a finished file that was written at a `new_path`."""
        file = StoredFile(path=f"{area}/{sha256 or sha256_of(path)}{path.suffix}", size=path.stat().st_size)
        self._staged.setdefault(file, path)
        return file

    def add_json(self, area: Area, text: str) -> StoredFile:
        path = self.new_path("json")
        path.write_bytes(text.encode())
        return self.add(area, path)

    def path(self, file: StoredFile) -> Path:
        """Where a staged or a stored file can be read."""
        return self._staged.get(file) or self.files.path(file)

    def has(self, file: StoredFile) -> bool:
        """Whether the file is staged, or stored and whole."""
        return file in self._staged or not self.files.fault(file)

    def discard(self, files: Iterable[StoredFile]) -> None:
        for file in files:
            self._staged.pop(file, None)

    def commit(self) -> None:
        """Make the staged files durable, under their final names."""
        home = self.files.home
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        for file, path in self._staged.items():
            (target := home / file.path).parent.mkdir(exist_ok=True)
            # The first files of a new store are staged outside it, perhaps on another file system.
            arrived = Path(shutil.move(path, home / "tmp" / path.name))
            _sync(arrived)
            arrived.replace(target)
            # Nothing writes to a stored file again, so its stamp need not settle first.
            self.files.checksums.note(stamp(target), file.sha256)
        if os.name == "posix":
            for folder in {(home / file.path).parent for file in self._staged}:
                _sync(folder)
        self._staged.clear()
        self.files.checksums.save()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
