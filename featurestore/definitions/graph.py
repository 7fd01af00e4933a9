"""Versions with everything that they read."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.source import SourceSettings
from featurestore.definitions.training_set import SetSettings
from featurestore.definitions.validation import validate
from featurestore.definitions.version import Key, Version


class Graph:
    """Each version's settings are parsed once, when they are first needed."""

    def __init__(self, versions: Iterable[Version] = ()) -> None:
        self._versions = {version.key: version for version in versions}
        self._parsed: dict[Key, Any] = {}
        # By the name of each feature that runs a user's function, the folder where it was defined.
        self.folders: dict[str, Path] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._versions

    def __iter__(self) -> Iterator[Key]:
        return iter(self._versions)

    def __getitem__(self, key: Key) -> Version:
        return self._versions[key]

    def add(self, version: Version) -> Version:
        """Returns the graph's own copy, which is the earlier one if the key was known."""
        return self._versions.setdefault(version.key, version)

    def source(self, key: Key) -> SourceSettings:
        if key not in self._parsed:
            self._parsed[key] = validate(SourceSettings, self[key].settings)
        settings: SourceSettings = self._parsed[key]
        return settings

    def feature(self, key: Key) -> FeatureSettings:
        if key not in self._parsed:
            self._parsed[key] = FeatureSettings.parse(self[key].settings, self.folders.get(key.name))
        settings: FeatureSettings = self._parsed[key]
        return settings

    def training_set(self, key: Key) -> SetSettings:
        return validate(SetSettings, self[key].settings)

    def inputs(self, key: Key) -> tuple[Key, ...]:
        return self._versions[key].inputs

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
