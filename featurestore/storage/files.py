"""The store's files: immutable, named by their content, and staged in a scratch folder until a job commits."""

from __future__ import annotations

import glob
import hashlib
import mmap
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from filelock import FileLock
from pydantic import BaseModel, ConfigDict

from featurestore.errors import StoreError
from featurestore.settings import Settings
from featurestore.storage.caches import size_of, trim
from featurestore.threads import ONE_THREAD, Pending, ThreadBudget

if TYPE_CHECKING:
    from featurestore.storage.s3 import Bucket

# File times are coarse: a file written again within one tick keeps its stamp, so a young file's stamp proves nothing.
_SETTLED_NS = 2 * 10**9
_MAPPED_BYTES = 2**27


def stamp(status: os.stat_result) -> str:
    """Text that changes whenever the file does. No program can set a POSIX change time back."""
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def is_settled(status: os.stat_result) -> bool:
    """Whether any later write is certain to change the file's stamp."""
    return os.name == "posix" and time.time_ns() - status.st_ctime_ns > _SETTLED_NS


def sha256_of(path: Path, *, is_ours: bool = False) -> str:
    """Mapping a file saves a copy, but is safe only if nobody else can cut it short."""
    with path.open("rb") as file:
        if is_ours and 0 < path.stat().st_size < _MAPPED_BYTES:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return hashlib.sha256(content).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checksums:
    """This machine's memory of the files that it has hashed. Losing it costs only time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._new: dict[str, str] = {}

    def known(self, path: Path) -> str | None:
        """The file's SHA-256, if it can be told without reading the file."""
        digest = ""
        with suppress(OSError):
            if not (digest := self._new.get(key := stamp(path.stat()), "")):
                digest = (note := self.folder / key).read_text(errors="replace")
                os.utime(note)  # notes that nobody uses are removed
        return digest if len(digest) == 64 else None

    def used_at(self, path: Path) -> float:
        """When the file was last checked, as it is before each use. Marking the file itself would change its stamp."""
        note = self.folder / stamp(path.stat())
        return (note if note.exists() else path).stat().st_mtime

    def of(self, path: Path) -> str:
        """The file's SHA-256."""
        if digest := self.known(path):
            return digest
        settled = is_settled(before := path.stat())
        digest = sha256_of(path)
        if settled and stamp(path.stat()) == stamp(before):
            self.note(stamp(before), digest)
        return digest

    def note(self, settled_stamp: str, digest: str) -> None:
        """Remember the checksum of a file that was settled, and had this stamp before and after it was read."""
        self._new[settled_stamp] = digest

    def save(self) -> None:
        """Keep what was learned for later processes, if the store is writable."""
        with suppress(OSError):
            for key, digest in self._new.copy().items():
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / key).write_text(digest)
                self._new.pop(key, None)


@contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    """A new folder on the store's file system, so that a file joins the store by being renamed.

    It does not create the store. For one that cannot be written to, it is in the system's temporary folder.
    """
    place = next(place for place in _places(home) if place.is_dir())
    if not os.access(place, os.W_OK):
        place = Path(tempfile.gettempdir())
    folder = place / f"{_prefix(home, place)}{uuid.uuid4().hex}"
    try:
        with FileLock(_lock_of(folder)):
            folder.mkdir()
            yield folder
    finally:
        remove_scratch(folder)


def abandoned(home: Path) -> Iterator[Path]:
    """The folders of processes that died. Each is locked while the caller has it."""
    for place in _places(home):
        found = place.glob(f"{glob.escape(_prefix(home, place))}*")
        for folder in sorted({path.with_name(path.name.removesuffix(".lock")) for path in found}):
            if not _lock_of(folder).exists():
                yield folder
                continue
            with suppress(TimeoutError, PermissionError), FileLock(_lock_of(folder), blocking=False):
                yield folder


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _lock_of(folder).unlink(missing_ok=True)


def _places(home: Path) -> list[Path]:
    return [home / "tmp", home, *home.parents]


def _prefix(home: Path, place: Path) -> str:
    return "staging-" if place == home / "tmp" else f".{home.name.lstrip('.')}-staging-"


def _lock_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.lock")


Area = Literal["snapshots", "columns", "parameters", "plans", "manifests"]
AREAS: tuple[Area, ...] = get_args(Area)
Kept = Literal["erasures"]  # gc never looks here
Fault = Literal["missing", "damaged"]
RECOVERY = (
    "Restore it from a backup, or remove the build with `featurestore gc --delete BUILD` and build its set again."
)
# These threads wait for a disk or a server, and need no core of their own.
_WAITING_THREADS = 7
_RESERVE, _RESERVE_BYTES = "reserve", 2**18


def is_stored_name(name: str) -> bool:
    """Whatever else is found in the store's folders was not put there by the store."""
    return bool(re.fullmatch(r"[0-9a-f]{64}(\.\w+)?", name))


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


class CollectedError(StoreError):
    """A stored file was freed while a job was using it. The job can be done again without it."""

    @classmethod
    def of(cls, file: StoredFile) -> CollectedError:
        return cls(f"the store's file {file.path} was removed while it was in use. Run the command again.")


class Files:
    """Reads the store's files. They are written through `staging`.

    With `storage`, they live in that bucket, and `home` holds checked copies of those that this machine has used.
    """

    def __init__(self, home: Path, storage: str | None = None, cache_limit: int = Settings.cache_limit) -> None:
        self.home = home
        self.cache = home / "cache"
        self.cache_limit = cache_limit
        self.checksums = Checksums(self.cache / "checksums")
        self._storage = storage
        self._found_at: dict[StoredFile, float] = {}

    @cached_property
    def bucket(self) -> Bucket | None:
        if not self._storage:
            return None
        from featurestore.storage.s3 import Bucket

        return Bucket(self._storage)

    def reach(self) -> None:
        """Refuse storage that cannot be used, before work that may take minutes."""
        if self.bucket:
            self.bucket.size("reach")

    def path(self, file: StoredFile, build: str = "BUILD") -> Path:
        """Where the file can be read, once it is known to be whole. A refusal names `build` in its advice."""
        if fault := self.fault(file):
            elsewhere = fault == "missing" and not (self.home / "registry.db").exists()
            hint = " Check that the setting 'storage' is as it was for the build." if elsewhere else ""
            raise StoreError(f"the store's file {file.path} is {fault}.{hint} {RECOVERY.replace('BUILD', build)}")
        return self.home / file.path

    def fault(self, file: StoredFile) -> Fault | None:
        fault = self._local_fault(file)
        if fault and self.bucket:
            fault = self._download(file, self.bucket)
        if not fault:
            self._found_at[file] = time.monotonic()
        return fault

    def inspect(self, file: StoredFile) -> Fault | None:
        """As `fault`, but the original is read in full, whatever this machine remembers or has copied."""
        if self.bucket:
            return self._download(file, self.bucket)
        try:
            return None if sha256_of(self.home / file.path) == file.sha256 else "damaged"
        except FileNotFoundError:
            return "missing"

    def _download(self, file: StoredFile, bucket: Bucket) -> Fault | None:
        """Check the bucket's file and, if it is whole, make it this machine's copy."""
        try:
            with self.staging() as staging:
                if not bucket.download(file.path, path := staging.new_path()):
                    return "missing"
                if sha256_of(path) != file.sha256:
                    return "damaged"
                _sync(path)
                self.adopt(file, path)
        except OSError as error:
            raise StoreError(f"cannot copy {file.path} into {self.home}: {error.strerror or error}.") from None
        self.checksums.save()
        return None

    def adopt(self, file: StoredFile, path: Path) -> None:
        """Give a durable file its final name."""
        (target := self.home / file.path).parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
        # Nothing writes to a stored file again, so its stamp need not settle first.
        self.checksums.note(stamp(target.stat()), file.sha256)

    def vanished(self, since: float = 0) -> StoredFile | None:
        """A file that was found whole after the monotonic time `since`, and is now gone."""
        found = (file for file, at in self._found_at.copy().items() if at >= since)
        return next((file for file in found if not (self.home / file.path).exists()), None)

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """A place for new files. Those that are not committed by the end leave no trace."""
        with scratch_folder(self.home) as folder, ThreadBudget(_WAITING_THREADS) as waiting:
            yield Staging(self, folder, waiting)
        with suppress(OSError, StoreError):
            trim(self)

    def local_paths(self, areas: Iterable[str] = AREAS) -> list[Path]:
        """The stored files that are on this machine."""
        found = (path for area in areas for path in sorted(self.home.glob(f"{area}/*")))
        return [path for path in found if is_stored_name(path.name)]

    def make_reserve(self) -> None:
        """Keep a file that only takes up room, so that gc can still write to the registry once the disk is full."""
        with suppress(OSError):
            if size_of(path := self.home / _RESERVE) < _RESERVE_BYTES:
                path.write_bytes(bytes(_RESERVE_BYTES))

    @contextmanager
    def reserve_released(self) -> Iterator[None]:
        if was_there := (self.home / _RESERVE).exists():
            (self.home / _RESERVE).unlink(missing_ok=True)
        try:
            yield
        finally:
            if was_there:
                self.make_reserve()

    def _local_fault(self, file: StoredFile) -> Fault | None:
        path = self.home / file.path
        if not (digest := self.checksums.known(path)):
            try:
                digest = self.checksums.of(path)
            except FileNotFoundError:
                return "missing"
            if self.cache.is_dir():  # or a store that was copied would be hashed by every reader
                self.checksums.save()
        return None if digest == file.sha256 else "damaged"


class Staging:
    """New files that can be read at once, and that join the store together. Threads may share it."""

    def __init__(self, files: Files, folder: Path, waiting: ThreadBudget) -> None:
        self.files = files
        self.folder = folder
        self.waiting = waiting
        self._staged: dict[StoredFile, Path] = {}
        self._syncs: dict[StoredFile, Pending[None]] = {}
        self._created: list[Path] = []

    def new_path(self, extension: str = "parquet") -> Path:
        """An unused path in the staging folder."""
        return self.folder / f"{uuid.uuid4().hex}.{extension}"

    def add(self, area: Area | Kept, path: Path, sha256: str | None = None) -> StoredFile:
        """Take over a finished file that was written at a `new_path`. It goes to disk while the work goes on."""
        syncing = self.waiting.start(_sync, path)
        file = StoredFile(
            path=f"{area}/{sha256 or sha256_of(path, is_ours=True)}{path.suffix}", size=path.stat().st_size
        )
        if self._staged.setdefault(file, path) is path:
            self._syncs[file] = syncing
        return file

    def add_json(self, area: Area | Kept, text: str) -> StoredFile:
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
        """`flush`, `place` and `finish`, for files that no registry records."""
        self.flush()
        self.place()
        self.finish()

    def flush(self) -> None:
        """The slow part of a commit, which needs no lock: make the staged files durable, here and in the bucket."""
        if bucket := self.files.bucket:
            self.waiting.map(lambda file: bucket.upload(self._staged[file], file.path), self._staged)
        for file in self._staged:
            self._syncs[file].result()

    def place(self, needed: Iterable[StoredFile] = ()) -> None:
        """Give the flushed files their names, and make sure that those and the `needed` ones are all in the store.

        The caller holds the registry's write lock, as gc does when it deletes.
        """
        (self.waiting if self.files.bucket else ONE_THREAD).map(self._make_sure_of, {*self._staged, *needed})
        home, self._created = self.files.home, []
        try:
            for file, path in self._staged.items():
                if not (home / file.path).exists():
                    self._created.append(home / file.path)
                self.files.adopt(file, path)
            if os.name == "posix" and self._staged:
                self.waiting.map(_sync, {home, *((home / file.path).parent for file in self._staged)})
        except BaseException:
            self.withdraw()
            raise

    def withdraw(self) -> None:
        """Undo `place`, under the same lock."""
        for path in self._created:
            with suppress(OSError):
                path.unlink(missing_ok=True)
                path.parent.rmdir()
        self._created = []

    def finish(self) -> None:
        """Settle a commit. Nothing here can fail it."""
        self._staged.clear()
        self._created = []
        self.files.checksums.save()
        self.files.make_reserve()
        with suppress(OSError):
            (self.files.home / "tmp").mkdir(exist_ok=True)

    def _make_sure_of(self, file: StoredFile) -> None:
        bucket, path = self.files.bucket, self._staged.get(file) or self.files.home / file.path
        if bucket and bucket.size(file.path) == file.size:
            return
        if not path.exists():
            raise CollectedError.of(file)
        if bucket:  # another machine's gc took it, but this one has a copy
            bucket.upload(self.path(file), file.path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


MARKS = "marks"


def leave_mark(files: Files, chain: str) -> None:
    """Note among the files which audit log wrote them, so that gc can refuse to judge them by another registry."""
    if files.bucket:
        files.bucket.touch(f"{MARKS}/{chain}")
    (files.home / MARKS).mkdir(exist_ok=True)
    (files.home / MARKS / chain).touch()
