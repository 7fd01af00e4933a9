"""What earlier builds hold that a new one can reuse."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from featurestore.build.predecessor import Predecessor
from featurestore.errors import StoreError
from featurestore.expr.plan import Step, map_tables
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build, StoredTable
from featurestore.storage.files import StoredFile
from featurestore.storage.manifest import BuildColumn, Manifest


class Earlier:
    """Finds fits and columns by their keys, in the builds of `backend`. With None, it finds nothing.

    Anything that rests on a missing or damaged file is passed over, and so computed again.
    """

    def __init__(self, backend: Backend | None) -> None:
        self._backend = backend
        self._opened: dict[str, Build] = {}
        # The set's last build, if its values may be taken up row by row.
        self.predecessor: Predecessor | None = None

    def newest(self, key: str) -> Build | None:
        """The last build to be recorded under a key, if its manifest can be read."""
        for build in self._holding([key]):
            with suppress(StoreError):
                return build if build.manifest else None
        return None

    def steps(self, keys: Sequence[str]) -> dict[str, Step]:
        found, wanted = dict[str, Step](), set(keys)
        for build in self._holding(keys):
            with suppress(StoreError):
                found |= {step.key: step for step in build.plan.steps if step.key in wanted and self._is_whole(step)}
        return found

    def columns(self, keys: Sequence[str]) -> dict[str, tuple[Manifest, BuildColumn]]:
        found, wanted = dict[str, tuple[Manifest, BuildColumn]](), set(keys)
        for build in self._holding(keys):
            with suppress(StoreError):
                manifest = build.manifest
                columns = [column for column in manifest.columns if column.key in wanted]
                groups = {column.group for column in columns}
                whole = {group for group in groups if self._are_whole(manifest.groups[group])}
                found |= {column.key: (manifest, column) for column in columns if column.group in whole}
        return found

    def build_with(self, key: str) -> Manifest | None:
        """A build that holds the column with this key."""
        return next((manifest for manifest, _ in self.columns([key]).values()), None)

    def _holding(self, keys: Sequence[str]) -> Iterator[Build]:
        if not self._backend:
            return
        builds = self._backend.registry.builds
        for id in builds.holding(keys):
            if id not in self._opened and (entry := builds.get(id)):
                self._opened[id] = self._backend.open(entry)
            if id in self._opened:  # unless gc has just deleted it
                yield self._opened[id]

    def _is_whole(self, step: Step) -> bool:
        tables: list[object] = []
        map_tables(step.params, tables.append)
        return self._are_whole([table.file for table in tables if isinstance(table, StoredTable)])

    def _are_whole(self, files: Sequence[StoredFile]) -> bool:
        return bool(self._backend and not any(map(self._backend.files.fault, files)))
