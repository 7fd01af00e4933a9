"""One store's settings, registry and files, and the author of a change to them."""

from __future__ import annotations

import getpass
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from featurestore.errors import NotFoundError
from featurestore.settings import Settings
from featurestore.storage.registry import Registry
from featurestore.storage.registry.builds import BuildEntry

if TYPE_CHECKING:
    from featurestore.build.job import Job
    from featurestore.definitions.version import Key
    from featurestore.engine.protocol import Engine
    from featurestore.expr.nodes import Expr
    from featurestore.sources.origins import UserFile
    from featurestore.storage.build import Build
    from featurestore.storage.files import Files

T = TypeVar("T")
# Told what is being done, how many pieces of it are finished, and how many there are.
Progress = Callable[[str, int, int], None]


class Cluster(Protocol):
    """The other machines, on which a job works when its engine is not the local one."""

    def each_file(self, job: Job, work: Callable[[UserFile], T], files: Sequence[UserFile]) -> list[T]: ...

    def open(self, job: Job, own: Sequence[Key], definitions: Mapping[str, Expr], sources: Sequence[Key]) -> Engine:
        """A source's rows, as an `OpenEngine` gives them."""


class Backend:
    """Listing needs only the registry, so what reads files is imported when it is first used."""

    def __init__(self, settings: Settings, progress: Progress | None = None, cluster: Cluster | None = None) -> None:
        self.settings = settings
        self.cluster = cluster
        self.registry = Registry(settings)
        self.progress: Progress = progress or (lambda *_: None)
        # By URI, when each service that the store can do without last failed.
        self.outages: dict[str, float] = {}

    @cached_property
    def files(self) -> Files:
        from featurestore.storage.files import Files

        return Files(self.settings.home, self.settings.storage)

    def open(self, entry: BuildEntry) -> Build:
        from featurestore.storage.build import Build
        from featurestore.storage.files import StoredFile

        return Build(StoredFile(**entry.manifest), lambda file: self.files.path(file, entry.id))

    def find_build(self, reference: str) -> BuildEntry:
        """A build by its id. A set's name, or `name@2`, means the last-used build of that version."""
        if entry := self.registry.builds.get(reference):
            return entry
        version = self.registry.versions.find(reference, "set")
        if entry := self.registry.builds.last_used(version.key):
            return entry
        raise NotFoundError(f"set {version} has not been built. Run `featurestore build {reference}`, or name a build.")


def author(folder: Path | None = None) -> str:
    """`FEATURESTORE_AUTHOR`, else git's user name, else the login name."""
    if name := os.environ.get("FEATURESTORE_AUTHOR") or _git(folder, "config", "user.name"):
        return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def git_commit(folder: Path | None = None) -> str | None:
    return _git(folder, "rev-parse", "--verify", "HEAD")


def _git(folder: Path | None, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError:
        return None
    return done.stdout.strip() or None if done.returncode == 0 else None
