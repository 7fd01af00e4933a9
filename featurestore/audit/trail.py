"""Who changed what, when and why, and which builds used it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from featurestore.definitions.version import Key
from featurestore.storage.backend import Backend
from featurestore.storage.registry import Registry
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event
from featurestore.storage.registry.versions import split_reference


def trail(backend: Backend, reference: str | None = None) -> list[dict[str, Any]]:
    """Events, oldest first: all of them, a name's, one version's, or those that led to a build."""
    registry = backend.registry
    if reference is None:
        events = registry.events.all()
    elif build_id := _build_named(registry, reference):
        events = _leading_to(registry, build_id)
    else:
        events = _about(registry, reference)
    return _describe(registry, events)


def trail_of_run(backend: Backend, run_id: str, build_ids: Collection[str]) -> list[dict[str, Any]]:
    """The events that led to the builds that an MLflow run read, without other runs' links to them."""
    found = {event.sequence: event for id in build_ids for event in _leading_to(backend.registry, id)}
    events = [found[sequence] for sequence in sorted(found)]
    return _describe(backend.registry, [event for event in events if event.details.get("run", run_id) == run_id])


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


def last_used(builds: Iterable[BuildEntry]) -> list[BuildEntry]:
    """One build for each set's name."""
    return list({entry.set.name: entry for entry in sorted(builds, key=lambda entry: entry.used_at)}.values())


def _build_named(registry: Registry, reference: str) -> str | None:
    """A build's id. The log remembers one that has been deleted, by its whole id."""
    if entry := registry.builds.get(reference):
        return entry.id
    id = reference.removeprefix("build:")
    return id if any(event.kind == "build" for event in registry.events.about([id])) else None


def _about(registry: Registry, reference: str) -> list[Event]:
    """The events of a name, or of one version."""
    versions = registry.versions.matching(reference)
    _, name, pin = split_reference(reference)
    keys = {version.key for version in versions}
    names, exact = {key[:2] for key in keys}, pin is not None or versions[0].key.name != name
    found = [(_key(event), event) for event in registry.events.about({key.name for key in keys})]
    # A publication is a build's event, but it changes what its set's name gives online.
    found += [(("set", event.details["set"], event.hash), event) for event in registry.events.of_action("published")]
    events = (event for key, event in found if (key in keys if exact else key[:2] in names))
    return sorted(events, key=lambda event: event.sequence)


def _leading_to(registry: Registry, build_id: str) -> list[Event]:
    own = [event for event in registry.events.about([build_id]) if event.kind == "build"]
    built = [event for event in own if event.action == "built"]
    keys = {v.key for v in registry.versions.upstream(Key("set", e.details["set"], e.hash) for e in built)}
    about = registry.events.about({key.name for key in keys})
    before = [event for event in about if _key(event) in keys and event.sequence < built[-1].sequence]
    return sorted([*before, *own], key=lambda event: event.sequence)


def _key(event: Event) -> Any:
    return event.kind, event.name, event.hash


def _describe(registry: Registry, events: list[Event]) -> list[dict[str, Any]]:
    used_by = builds_using(registry, {_key(event) for event in events if event.kind != "build"})
    return [
        vars(event)
        | {
            "allow_leak": bool(event.details.get("allow_leak")),
            "builds": [entry.id for entry in used_by.get(_key(event), ())],
        }
        for event in events
    ]
