"""Who changed what, when and why, and which builds used it."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from featurestore.backend import Backend
from featurestore.definitions.version import Key
from featurestore.registry import Registry
from featurestore.registry.builds import BuildEntry
from featurestore.registry.events import Event
from featurestore.registry.versions import split_reference


def trail(backend: Backend, reference: str | None = None) -> list[dict[str, Any]]:
    """Events, oldest first: all of them, a name's, one version's, or those that led to a build."""
    registry = backend.registry
    if reference is None:
        events = registry.events.all()
    elif entry := registry.builds.get(reference):
        events = _leading_to(registry, entry)
    else:
        versions = registry.versions.matching(reference)
        _, name, pin = split_reference(reference)
        keys = {version.key for version in versions}
        kinds, exact = {key.kind for key in keys}, pin is not None or versions[0].key.name != name
        about = registry.events.about({key.name for key in keys})
        events = [event for event in about if (_key(event) in keys if exact else event.kind in kinds)]
    used_by = builds_using(registry, {_key(event) for event in events if event.kind != "build"})
    return [_describe(event, [entry.id for entry in used_by.get(_key(event), [])]) for event in events]


def builds_using(registry: Registry, keys: Collection[Key]) -> dict[Key, list[BuildEntry]]:
    """For each of `keys` that a build was made from, those builds, oldest first."""
    builds = registry.builds.all()
    using: dict[Key, set[int]] = defaultdict(set)
    for position, entry in enumerate(builds):
        using[entry.set].add(position)
    for version in reversed(registry.versions.upstream(list(using))):
        for link in version.links.values():
            using[link.key] |= using[version.key]
    return {key: [builds[position] for position in sorted(using[key])] for key in keys if key in using}


def _leading_to(registry: Registry, entry: BuildEntry) -> list[Event]:
    keys = {version.key for version in registry.versions.upstream([entry.set])}
    events = registry.events.about({entry.id, *(key.name for key in keys)})
    return [
        event for event in events if event.name == entry.id or (_key(event) in keys and event.at <= entry.created_at)
    ]


def _key(event: Event) -> Any:
    return event.kind, event.name, event.hash


def _describe(event: Event, builds: list[str]) -> dict[str, Any]:
    return vars(event) | {"allow_leak": bool(event.details.get("allow_leak")), "builds": builds}
