"""Which stored files are still needed."""

from collections.abc import Collection

from featurestore.errors import StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.files import StoredFile
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.snapshot import Snapshot


class Needs:
    """`refresh` reads each manifest once, so that a second call, under the lock, is quick."""

    def __init__(self, backend: Backend, ignored_builds: Collection[str]) -> None:
        self._backend = backend
        self._ignored = ignored_builds
        self._read: set[str] = set()
        self.paths: set[str] = set()
        # The SHA-256 of each needed file, and of the user's file that each needed snapshot was made from.
        self.digests: set[str] = set()

    def refresh(self) -> None:
        registry = self._backend.registry
        for entry in registry.builds.all():
            if entry.id not in self._ignored and entry.manifest["path"] not in self._read:
                self._add_build(entry)
        # A frame's snapshot is its only copy, and an archived source can be restored.
        for head in registry.versions.heads("source"):
            if "snapshot" in head.location:
                self._add_snapshot(Snapshot.model_validate(head.location["snapshot"]))

    def _add_build(self, entry: BuildEntry) -> None:
        build = self._backend.open(entry)
        try:
            manifest = build.manifest
        except (StoreError, FileNotFoundError) as error:
            if not self._backend.registry.builds.get(entry.id):  # another gc has just deleted it
                return
            raise StoreError(f"nothing was freed, as the files of build {entry.id} are not known: {error}") from None
        self._add(build.manifest_file, *manifest.files())
        for read in manifest.sources.values():
            self._add_snapshot(read.snapshot)
        self._read.add(entry.manifest["path"])

    def _add_snapshot(self, snapshot: Snapshot) -> None:
        self._add(*(part.file for part in snapshot.files))
        self.digests |= {part.origin_sha256 for part in snapshot.files}

    def _add(self, *files: StoredFile) -> None:
        self.paths |= {file.path for file in files}
        self.digests |= {file.sha256 for file in files}
