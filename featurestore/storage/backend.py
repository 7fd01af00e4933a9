"""One store's settings, registry and files, and the author of a change to them."""

from __future__ import annotations

import getpass
import logging
import os
import subprocess
import uuid
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from featurestore.errors import NotFoundError, listed
from featurestore.hashing import content_hash
from featurestore.settings import Settings
from featurestore.storage.registry import Registry
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Authorship

if TYPE_CHECKING:
    from featurestore.definitions.review import Review
    from featurestore.definitions.version import Key
    from featurestore.storage.build import Build
    from featurestore.storage.files import Files
    from featurestore.storage.manifest import Snapshot

# Told what is being done, how many pieces of it are finished, and how many there are.
Progress = Callable[[str, int, int], None]

log = logging.getLogger("featurestore")


class Backend:
    """What the work behind each call is given: one store's settings, registry and files.

    Listing needs only the registry, so what reads files is imported when it is first used.
    """

    def __init__(self, settings: Settings, progress: Progress | None = None, cluster: Any = None) -> None:
        self.settings = settings
        # What jobs distribute their work on, if the engine is not the local one.
        self.cluster = cluster
        self.registry = Registry(settings)
        # Whether other store folders may use the same registry.
        self.is_shared = bool(settings.registry)
        self.progress: Progress = progress or (lambda *_: None)
        # By URI, when each service that the store can do without last failed.
        self.outages: dict[str, float] = {}
        # For each set that this process last registered, the snapshots that it was reviewed on, and what was found.
        self.reviews: dict[Key, tuple[dict[Key, Snapshot], Review]] = {}

    @cached_property
    def files(self) -> Files:
        from featurestore.storage.files import Files

        return Files(self.settings.home, self.settings.storage, self.settings.cache_limit)

    def open(self, entry: BuildEntry) -> Build:
        from featurestore.storage.build import Build
        from featurestore.storage.files import StoredFile
        from featurestore.storage.locations import code_folders

        def folders() -> list[Path]:
            return list(code_folders(self, self.registry.versions.upstream([entry.set])).values())

        return Build(
            StoredFile(**entry.manifest), lambda file: self.files.path(file, entry.id), folders, self.settings.trusted
        )

    def find_build(self, reference: str) -> BuildEntry:
        """A build by its id or alias, or the one that a set's name (`name` or `name@2`) stands for in this folder."""
        if entry := self.registry.builds.get(reference):
            return entry
        version = self.registry.versions.find(reference, "set")
        every, checked_out = self.registry.builds.of_set(version.key), self.checked_out(version.key)
        manifests = [(e, self.open(e).manifest) for e in [e for e in every if e.id == checked_out] or every]
        match [entry for entry, manifest in manifests if manifest.is_current and not manifest.as_of]:
            case [entry]:
                log.info("%s is build %s.", version, entry.id)
                return entry
            case [] if not all(manifest.is_current for _, manifest in manifests):
                raise NotFoundError(
                    f"set {version} was built by an earlier release, whose values may be wrong. "
                    f"Run `featurestore build {reference}`, or name a build: {listed(e.id for e in reversed(every))}."
                )
            case []:
                raise NotFoundError(
                    f"set {version} has not been built. Run `featurestore build {reference}`, or name a build."
                )
            case several:
                raise NotFoundError(
                    f"set {version} has {len(several)} builds, and none was built or fetched in this folder. "
                    f"Run `featurestore build {reference}`, or name one: {listed(e.id for e in reversed(several))}."
                )

    def checked_out(self, version: Key) -> str | None:
        """The id of the build that `build` or `fetch` last gave for a version of a set, in this store folder."""
        try:
            return self._checkout_file(version).read_text(encoding="ascii", errors="replace")
        except FileNotFoundError:
            return None

    def check_out(self, entry: BuildEntry) -> None:
        """Make this the build that its set's name stands for, in this store folder alone."""
        if (before := self.checked_out(entry.set)) == entry.id:
            return
        try:
            write_whole(self._checkout_file(entry.set), entry.id)
        except OSError as error:  # a store that cannot be written to can still be read
            if before:
                log.warning("'%s' still stands for build %s, not %s: %s", entry.set.name, before, entry.id, error)

    def forget_deleted_checkouts(self) -> None:
        """Remove the notes of which build a name stands for, where that build has been deleted."""
        notes = {path: path.read_bytes() for path in self.settings.home.glob("checkouts/" + "?" * 64)}
        stored = {entry.id.encode() for entry in self.registry.builds.all()}
        for path in (path for path, id in notes.items() if id not in stored):
            path.unlink(missing_ok=True)

    def _checkout_file(self, version: Key) -> Path:
        return self.settings.home / "checkouts" / content_hash([version.name, version.hash])


def write_whole(path: Path, text: str) -> None:
    """Replace a small file, so that a reader finds the old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sign(folder: Path | None = None, files: Collection[Path] = ()) -> Authorship:
    """The signature of a change made in `folder`. It waits for git, so get it before taking the registry's lock."""
    return Authorship(author=author(folder), git_commit=git_commit(folder, files))


def author(folder: Path | None = None) -> str:
    """`FEATURESTORE_AUTHOR`, else git's user name, else the login name."""
    if name := os.environ.get("FEATURESTORE_AUTHOR") or _git(folder, "config", "user.name"):
        return name
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def git_commit(folder: Path | None = None, files: Collection[Path] = ()) -> str | None:
    """The commit that is checked out in `folder`. It ends in `-dirty` if any of `files` differs from that commit."""
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if not (commit and files and (top := _git(folder, "rev-parse", "--show-toplevel"))):
        return commit
    status = ["--no-optional-locks", "--literal-pathspecs", "status", "--porcelain", "--ignored", "-uall", "--"]
    is_outside = not all(file.is_relative_to(Path(top)) for file in files)
    return f"{commit}-dirty" if is_outside or _git(folder, *status, *map(str, files)) else commit


def _git(folder: Path | None, *arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError:
        return None
    return done.stdout.strip() or None if done.returncode == 0 else None
