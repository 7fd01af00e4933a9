"""Telling whether two spellings are one column. The registry holds only what definitions wrote."""

from collections import defaultdict

from featurestore.definitions.version import Key
from featurestore.names import fold
from featurestore.storage.backend import Backend


class Spellings:
    """`Amount` and `amount` are one column, unless a build shows that the file has both. It is asked only then."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._first: dict[Key, dict[str, str]] = defaultdict(dict)
        self._in_file: dict[Key, list[str]] = {}

    def settle(self, source: Key, written: str) -> str:
        """The one name that the column goes by."""
        first = self._first[source].setdefault(fold(written), written)
        return written if first == written or {first, written} <= {*self._columns(source)} else first

    def has(self, source: Key, name: str) -> bool:
        return fold(name) in self._first[source] or fold(name) in map(fold, self._columns(source))

    def known(self, source: Key) -> list[str]:
        return self._columns(source) or list(self._first[source].values())

    def _columns(self, source: Key) -> list[str]:
        """The source's columns in the newest build that read it, if any did."""
        if source not in self._in_file:
            registry = self._backend.registry
            readers = {version.key for version in registry.versions.downstream([source])}
            builds = (self._backend.open(entry) for entry in registry.builds.all()[::-1] if entry.set in readers)
            reads = (build.manifest.sources.get(source.short) for build in builds)
            self._in_file[source] = next((list(read.snapshot.columns) for read in reads if read), [])
        return self._in_file[source]
