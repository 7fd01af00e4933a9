"""Sending work to an executor, and a refusal back."""

import io
import json
import os
import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from py4j.protocol import Py4JError
from pyspark import cloudpickle
from pyspark.errors import PySparkException

from featurestore import errors
from featurestore.engine.resources import Resources
from featurestore.errors import FeatureStoreError, StoreError
from featurestore.expr.modules import code_of
from featurestore.expr.nodes import Invoke, ParamTable
from featurestore.storage.files import Area, Files, Staging, StoredFile
from featurestore.threads import ThreadBudget

SHARING = "Every executor must see the store and the sources at the driver's paths, such as on a shared file system."
_REFUSAL = re.compile(r"featurestore refused: (\[.*\])")


@dataclass(frozen=True)
class Site:
    """What a task must know of its driver. Work that outlives its job has no staging `folder`."""

    home: Path
    folder: Path | None
    memory_limit: int
    releases: Mapping[str, str]


class _Outbox(Staging):
    """A task's files wait for the driver to take them over. Each has a new name, so a second attempt spoils nothing."""

    def __init__(self, home: Path, folder: Path) -> None:
        super().__init__(Files(home), folder, ThreadBudget(1))  # the driver syncs them
        self.added: list[tuple[Area, Path, str]] = []

    def add(self, area: Area, path: Path, sha256: str | None = None) -> StoredFile:
        file = super().add(area, path, sha256)
        self.added.append((area, path, file.sha256))
        return file


class Task:
    """One attempt on an executor. Where work held its job's `staging`, `resources` or `progress`, it gets these."""

    def __init__(self, site: Site, closing: ExitStack) -> None:
        self._site = site
        self._closing = closing

    @cached_property
    def scratch(self) -> Path:
        """A folder on the executor's own disk."""
        disk = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        return Path(self._closing.enter_context(tempfile.TemporaryDirectory(dir=disk)))

    @cached_property
    def resources(self) -> Resources:
        return self._closing.enter_context(Resources(self.scratch, 1, self._site.memory_limit))

    @cached_property
    def staging(self) -> _Outbox:
        return _Outbox(self._site.home, self._site.folder or self.scratch)

    def progress(self, *_: object) -> None:
        """Spark has its own."""

    def load(self, shipped: bytes) -> Any:
        task = self

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str) -> Any:
                return getattr(task, name)

        return Unpickler(io.BytesIO(shipped)).load()


def ship(work: object, stand_ins: Mapping[int, str]) -> bytes:
    """`stand_ins` names, by the identity of each of the driver's objects, the task's attribute that replaces it."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            return stand_ins.get(id(value))

        def reducer_override(self, value: object) -> Any:
            if isinstance(value, ParamTable):
                return ParamTable.of, (value.rows,)
            if isinstance(value, Invoke):  # An executor's `sys.path` need not be the driver's.
                return Invoke, (value.type, value.args, value.function, value.digest, (code_of(value).root,))
            return super().reducer_override(value)  # type: ignore[no-untyped-call]

    Pickler(buffer := io.BytesIO()).dump(work)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


@cache
def releases() -> dict[str, str]:
    """Those that decide values, or which task a key is sent to."""
    return {name: version(name) for name in ("featurestore", "duckdb")}


@contextmanager
def start_task(site: Site) -> Iterator[Task]:
    """Spark hands a failure to the driver as text, so a refusal is written in a form that `explaining` can read."""
    try:
        if releases() != site.releases:
            raise StoreError(f"an executor has {releases()}, and the driver {site.releases}. Install the same on all.")
        if not (site.folder or site.home).is_dir():
            raise StoreError(f"an executor cannot see {site.home}. {SHARING}")
        with ExitStack() as closing:
            yield Task(site, closing)
    except FeatureStoreError as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        raise RuntimeError(f"featurestore refused: {json.dumps([kind.__name__, str(error)])}") from None


@contextmanager
def explaining() -> Iterator[None]:
    """Raise what a task refused, or else one of our errors for whatever stopped Spark."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        if refusals := _REFUSAL.findall(text := str(error)):
            kind, message = json.loads(refusals[-1])
            raise getattr(errors, kind)(message) from None
        if missing := re.search(r"No module named '(\w+)", text):
            raise StoreError(
                f"an executor cannot import {missing[1]}. Install featurestore there, and name that Python in "
                "PYSPARK_PYTHON."
            ) from None
        reasons = re.findall(r"[\w.]+(?:Error|Exception): .*", text) or [text.strip().partition("\n")[0]]
        raise StoreError(f"Spark failed: {reasons[-1].strip():.500}") from error
