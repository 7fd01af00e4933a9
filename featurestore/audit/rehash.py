"""Checking that each stored version still has the hash that names it. It reads no data."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice
from typing import Any

from featurestore.audit.logbook import Finding
from featurestore.backend import Backend
from featurestore.backend.locations import make_importable
from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.graph import Graph
from featurestore.definitions.version import Key, Link, Version
from featurestore.errors import FeatureStoreError
from featurestore.hashing import content_hash
from featurestore.names import ColumnNames, fold
from featurestore.planner.binder import Binder
from featurestore.planner.identity import feature_identity, set_identity
from featurestore.transforms.base import Inputs, Transform
from featurestore.transforms.catalogue import find_transform
from featurestore.transforms.formula import Formula

# A definition that fails every guess at which of its columns have twins is damaged. So many guesses are made.
_MOST_GUESSES = 256


class _Spellings(ColumnNames):
    def __init__(self, twinned: Collection[str]) -> None:
        self._twinned = twinned

    def identity(self, name: str) -> str:
        return name if name in self._twinned else fold(name)


class _NoData(Binder):
    """Stands in for the data, of which a hash knows one thing: which columns have a twin in another letter case."""

    def __init__(self, version: Version, twinned: Collection[str]) -> None:
        self.graph, self._spellings = Graph([version]), _Spellings(twinned)

    def names(self, source: Key) -> ColumnNames:
        return self._spellings

    def inputs(self, transform: Transform, links: Mapping[str, Link]) -> Inputs:
        return Inputs({})


class _Untyped(Formula):
    """A formula's hash comes from its text, so the types of its inputs need not be known."""

    def identity(self, references: Mapping[str, Any], inputs: Inputs) -> dict[str, Any]:
        return {}


def check_hashes(backend: Backend, versions: Sequence[Version]) -> Iterator[Finding]:
    for version in versions:
        subject = f"{version.key.kind} {version}"
        try:
            if version.key.kind == "feature" and (reason := _why_unknown(backend, version)):
                yield Finding(subject, "definition", reason, damage=False)
            elif not any(_hash(version, twinned) == version.key.hash for twinned in _twinnings(version)):
                yield Finding(subject, "definition", "its stored settings or inputs no longer give its hash.")
        except (FeatureStoreError, LookupError, TypeError) as error:
            yield Finding(subject, "definition", f"its stored definition cannot be read: {error}")


def _why_unknown(backend: Backend, version: Version) -> str | None:
    """Only the code that made a hash can make it again."""
    name = version.settings["transform"]
    if has_module := "function" in version.settings:
        make_importable(backend.registry.versions.head(version.key).location, backend.settings.home)
    try:
        transform = find_transform(name)
        is_plain = not has_module and transform.fingerprint is Transform.fingerprint
        revision = transform.revision if is_plain else FeatureSettings.parse(version.settings).transform.fingerprint()
    except FeatureStoreError as error:
        return f"its code is not at hand: {error}"
    return None if revision == version.body["revision"] else f"the code of {name} has changed since it was registered."


def _hash(version: Version, twinned: Collection[str]) -> str:
    key, binder = version.key, _NoData(version, twinned)
    identity: dict[str, Any] = {"name": key.name, "settings": version.settings}
    if key.kind == "feature":
        settings = binder.graph.feature(key)
        if isinstance(settings.transform, Formula):
            settings = replace(settings, transform=_Untyped(expr=settings.transform.expr))
        identity = feature_identity(binder, settings, version.links)
    elif key.kind == "set":
        identity = set_identity(binder, binder.graph.training_set(key), version.links)
    return content_hash(identity)


def _twinnings(version: Version) -> Iterator[Collection[str]]:
    """The usual case first. Only a name that folding changes can make a difference."""
    parts = {link.part for link in version.links.values() if link.key.kind == "source"}
    names = sorted(part for part in parts if part and part != fold(part))
    some = chain.from_iterable(combinations(names, count) for count in range(len(names)))
    return chain(islice(some, _MOST_GUESSES), [names])
