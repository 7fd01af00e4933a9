"""Versions with everything that they read."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.source import SourceSettings
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import validate
from featurestore.definitions.version import Key, Link, Version
from featurestore.errors import about
from featurestore.expr.values import as_type, local_times
from featurestore.names import fold

GRID_TIME = "at"


class Graph:
    """Some versions, by their keys. Each one's settings are parsed once, when they are first needed."""

    def __init__(self, versions: Iterable[Version] = ()) -> None:
        self._versions = {version.key: version for version in versions}
        self._parsed: dict[Key, Any] = {}
        # By the name of each feature that runs a user's function, the folder where it was defined.
        self.folders: dict[str, Path] = {}
        # The store's setting of that name: the classes that a `sklearn` feature may import.
        self.trusted: tuple[str, ...] | None = None
        # In a backtest, the time past which no source counts as complete.
        self.as_of: datetime | None = None

    def __contains__(self, key: Key) -> bool:
        return key in self._versions

    def __iter__(self) -> Iterator[Key]:
        return iter(self._versions)

    def __getitem__(self, key: Key) -> Version:
        return self._versions[key]

    def add(self, version: Version, parsed: FeatureSettings | None = None) -> Version:
        """Returns the graph's own copy, which is the earlier one if the key was known.

        `parsed` are a feature's settings, if the caller already has them.
        """
        if parsed and version.key not in self._versions:
            self._parsed[version.key] = parsed
        return self._versions.setdefault(version.key, version)

    def source(self, key: Key) -> SourceSettings:
        if key not in self._parsed:
            self._parsed[key] = validate(SourceSettings, self[key].settings)
            for events in map(self.source, self.inputs(key)):  # a grid's
                inherited = {"key": events.key, "time": GRID_TIME, "timezone": events.timezone}
                self._parsed[key] = self._parsed[key].model_copy(update=inherited)
        settings: SourceSettings = self._parsed[key]
        if self.as_of and settings.complete_until:
            with about("`complete_until`"), local_times(settings.timezone):
                until = min(as_type(settings.complete_until, "timestamp"), self.as_of)
            return settings.model_copy(update={"complete_until": until.isoformat()})
        return settings

    def feature(self, key: Key) -> FeatureSettings:
        if key not in self._parsed:
            self._parsed[key] = self.parse(key.name, self[key].settings)
        settings: FeatureSettings = self._parsed[key]
        return settings

    def parse(self, name: str, settings: dict[str, Any]) -> FeatureSettings:
        """Some settings of the feature called `name`, with the folder and the trust that it has in this graph."""
        return FeatureSettings.parse(settings, self.folders.get(name), self.trusted)

    def training_set(self, key: Key) -> SetSettings:
        if key not in self._parsed:
            self._parsed[key] = validate(SetSettings, self[key].settings)
        settings: SetSettings = self._parsed[key]
        return settings

    def inputs(self, key: Key) -> tuple[Key, ...]:
        return self._versions[key].inputs

    def columns_behind(self, link: Link) -> set[tuple[str, str]]:
        """The raw columns that a reference is made from, each as its source's name and its own, folded."""
        links = [link, *(each for key in self.closure([link.key]) for each in self[key].links.values())]
        return {(key.name, fold(part)) for key, part in links if key.kind == "source" and part}

    def closure(self, keys: Iterable[Key]) -> list[Key]:
        """`keys` and all that they read, each after its inputs."""
        ordered: dict[Key, None] = {}

        def visit(key: Key) -> None:
            if key not in ordered:
                for read in self.inputs(key):
                    visit(read)
                ordered[key] = None

        for key in keys:
            visit(key)
        return list(ordered)
