"""`audit`: the events that say who changed what, when and why, and the builds that used each version."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

from featurestore.definitions.version import Key
from featurestore.results import AuditEvent
from featurestore.storage.backend import Backend
from featurestore.storage.registry import Registry
from featurestore.storage.registry.aliases import split_alias
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event
from featurestore.storage.registry.versions import split_reference

BuildOrder = Callable[[BuildEntry], tuple[bool, str]]


def audit(backend: Backend, reference: str | None = None) -> list[AuditEvent]:
    """Events, oldest first: all of them, a name's, one version's, an alias's, or those that led to a build."""
    registry = backend.registry
    if reference is None:
        events = registry.events.all()
    elif (named := split_alias(reference)) and (moves := _moves(registry, *named)):
        events = moves
    elif build_id := _build_named(registry, reference):
        events = _leading_to(registry, build_id)
    else:
        events = _about(registry, reference)
    return _describe(registry, events)


def audit_run(backend: Backend, run_id: str, build_ids: Collection[str]) -> list[AuditEvent]:
    """The events that led to the builds that an MLflow run read, without other runs' links to them."""
    events = _in_order(event for id in build_ids for event in _leading_to(backend.registry, id))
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


def build_order(backend: Backend) -> BuildOrder:
    """A sort key that puts last the builds that are checked out in this store folder, and otherwise the newest."""
    checked_out = cache(backend.checked_out)
    return lambda entry: (checked_out(entry.set) == entry.id, entry.created_at)


def latest_builds(builds: Iterable[BuildEntry], order: BuildOrder) -> list[BuildEntry]:
    """For each set's name, the build that comes last in `order`."""
    return list({entry.set.name: entry for entry in sorted(builds, key=order)}.values())


def _build_named(registry: Registry, reference: str) -> str | None:
    """The id of the build that `reference` names, if any. A deleted build is found in the log, by its whole id."""
    if entry := registry.builds.get(reference):
        return entry.id
    id = reference.removeprefix("build:")
    return id if any(event.kind == "build" for event in registry.events.about([id])) else None


def _moves(registry: Registry, name: str, alias: str) -> list[Event]:
    """Each move of an alias, among the events that led to the build that it was last given."""
    moves = [event for event in registry.events.about([name]) if event.kind == "alias"]
    if not (moves := [event for event in moves if event.details["alias"] == alias]):
        return []
    build_id = moves[-1].details.get("build") or moves[-1].details["previous"]
    return _in_order([*moves, *_leading_to(registry, build_id)])


def _about(registry: Registry, reference: str) -> list[Event]:
    """The events of a name, or of one version."""
    versions = registry.versions.matching(reference)
    _, name, pin = split_reference(reference)
    keys = {version.key for version in versions}
    names, exact = {key[:2] for key in keys}, pin is not None or versions[0].key.name != name
    found = [(_key(event), event) for event in registry.events.about({key.name for key in keys})]
    # A publication is a build's event, but it changes what its set's name gives online.
    found += [(("set", event.details["set"], event.hash), event) for event in registry.events.of_action("published")]
    # So do pushed rows, for a source.
    found += [(("source", *key[1:]), event) for key, event in found if event.kind == "feed"]
    return _in_order(event for key, event in found if (key in keys if exact else key[:2] in names))


def _leading_to(registry: Registry, build_id: str) -> list[Event]:
    own = [event for event in registry.events.about([build_id]) if event.kind == "build"]
    built = [event for event in own if event.action == "built"]
    keys = {v.key for v in registry.versions.upstream(Key("set", e.details["set"], e.hash) for e in built)}
    about = registry.events.about({key.name for key in keys})
    before = [event for event in about if (event.kind, event.name, event.hash) in keys]
    before = [event for event in before if event.sequence < built[-1].sequence]
    moves = [e for e in about if e.kind == "alias" and build_id in (e.details.get("build"), e.details.get("previous"))]
    return _in_order([*before, *own, *moves])


def _in_order(events: Iterable[Event]) -> list[Event]:
    """Each of the events once, oldest first."""
    return [event for _, event in sorted({event.sequence: event for event in events}.items())]


def _key(event: Event) -> Any:
    """The version that an event is about: for an alias, that of the set, and for an erasure, that of the source."""
    return {"alias": "set", "erasure": "source"}.get(event.kind, event.kind), event.name, event.hash


def _describe(registry: Registry, events: list[Event]) -> list[AuditEvent]:
    used_by = builds_using(registry, {_key(event) for event in events if event.kind != "build"})
    return [
        AuditEvent(
            vars(event),
            allow_leak=bool(event.details.get("allow_leak")),
            builds=[] if event.kind in ("alias", "erasure") else [entry.id for entry in used_by.get(_key(event), ())],
        )
        for event in events
    ]
