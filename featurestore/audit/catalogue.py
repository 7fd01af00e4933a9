"""`list` and `show`: what a store holds today, and everything about one version or one build."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from featurestore.audit.events import build_order, builds_using, latest_builds
from featurestore.definitions.version import KINDS, Head, Key, Kind, Version
from featurestore.errors import NotFoundError, suggest
from featurestore.results import (
    BuildDetails,
    BuildSummary,
    FeatureSummary,
    Result,
    SetSummary,
    SourceSummary,
    VersionDetails,
)
from featurestore.storage.backend import Backend
from featurestore.storage.registry import Registry
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

if TYPE_CHECKING:
    from featurestore.expr.nodes import ParamTable
    from featurestore.expr.plan import Step
    from featurestore.storage.build import Build

# A longer fitted table is shown in part, with the file that holds it all.
_TABLE_ROWS = 1_000
NO_WORDS: dict[str, Any] = {"description": "", "owner": "", "tags": []}
_KINDS: dict[str, Kind | None] = {"features": "feature", "sources": "source", "sets": "set", "builds": None}


def listing(backend: Backend, kind: str, *, archived: bool = False) -> list[Any]:
    """A summary of each current, or each archived, definition of a kind, or of every build."""
    if kind not in _KINDS:
        raise NotFoundError(f"cannot list '{kind}'.{suggest(kind, _KINDS)}")
    registry = backend.registry
    if kind == "builds":
        aliases = registry.aliases.by_build()
        return [BuildSummary(summarize_build(e), aliases=aliases.get(e.id, [])) for e in registry.builds.all()]
    heads = [head for head in registry.versions.heads(_KINDS[kind]) if head.archived == archived]
    built = Counter(entry.set for entry in registry.builds.all()) if kind == "sets" else Counter()
    return [_summarize(registry, head, built[head.version.key]) for head in heads]


def _summarize(registry: Registry, head: Head, builds: int) -> Result:
    version, settings = head.version, head.settings
    named = {"name": version.key.name, "version": version.number, "hash": version.key.hash}
    about = NO_WORDS | head.about
    if version.key.kind == "source":
        own = {"location": location_of(head), "key": settings.get("key", []), "time": settings.get("time")}
        return SourceSummary(named | own | about)
    if version.key.kind == "feature":
        own = {"transform": settings["transform"], "inputs": [name for name in version.links if name[0] != "#"]}
        return FeatureSummary(named | own, allow_leak=settings.get("allow_leak", False), **about)
    is_plain = all(isinstance(each, str) for each in settings.get("features", ()))  # a selector is a mapping
    features = (settings if is_plain else version.settings).get("features", [])
    own = {"source": settings["source"], "label": settings.get("label"), "features": features}
    return SetSummary(named | own | about, builds=builds, aliases=registry.aliases.of_set(version.key.name))


def summarize_build(entry: BuildEntry) -> BuildSummary:
    return BuildSummary(
        build=entry.id,
        set=entry.set.name,
        version=entry.version,
        rows=entry.rows,
        created_at=entry.created_at,
        mlflow_run=entry.mlflow_run,
    )


def location_of(head: Head) -> str:
    if "keys_of" in head.settings:
        return "a grid"
    location = head.location
    return str(location.get("in_project") or location.get("path") or location.get("url") or "a frame")


def words_at(event: Event) -> dict[str, Any] | None:
    """The description, owner and tags that an event registered. None if it is of another kind."""
    if event.kind not in KINDS or event.action == "archived":
        return None
    return {name: event.details[name] for name in NO_WORDS if name in event.details}


def words_of(key: Key, head: Head, events: Iterable[Event]) -> dict[str, Any]:
    """The description, owner and tags that a version last had. `events` are oldest first."""
    if key == head.version.key:
        return head.about
    own = [words_at(event) for event in events if (event.kind, event.name, event.hash) == key]
    return next((words for words in reversed(own) if words is not None), {})


def show(backend: Backend, reference: str) -> VersionDetails | BuildDetails:
    if entry := backend.registry.builds.get(reference):
        aliases = backend.registry.aliases.by_build().get(entry.id, [])
        return BuildDetails(_of_build(backend.open(entry), entry), aliases=aliases)
    return VersionDetails(_of_version(backend, backend.registry.versions.find(reference)))


def _parameters(step: Step) -> dict[str, Any]:
    """A step's fitted parameters as JSON."""
    from featurestore.expr.plan import map_tables  # `list` starts without these
    from featurestore.expr.values import abridged
    from featurestore.storage.build import StoredTable

    def shown(table: ParamTable) -> dict[str, Any]:
        rows = [
            {name: abridged(value) for name, value in row.items()}
            for row in table.rows.slice(0, _TABLE_ROWS).to_pylist()
        ]
        file = {"file": table.file.path} if isinstance(table, StoredTable) else {}
        return {"rows": rows, "row_count": table.rows.num_rows, **file}

    plain: dict[str, Any] = map_tables(step.params, shown)
    return plain


def _of_version(backend: Backend, version: Version) -> dict[str, Any]:
    registry, key = backend.registry, version.key
    head, builds = registry.versions.head(key), builds_using(registry, [key]).get(key, [])
    inputs = registry.versions.stored(link.key for link in version.links.values())
    found = {
        **key._asdict(),
        "version": version.number,
        "current": head.version.key == key and not head.archived,
        "archived": head.archived,
        **words_of(key, head, registry.events.about([key.name])),
        "settings": head.settings if head.version.key == key else version.settings,
        "inputs": sorted(f"{each.key.kind}:{each}" for each in inputs),
        "builds": [entry.id for entry in builds],
    }
    if key.kind == "feature":
        found["computes"] = _computes(registry, key)
        # A feature is fitted once for each set that holds it.
        found["fits"] = [
            {"build": build.id, "set": str(build.manifest.set), **_of_step(step)}
            for build in map(backend.open, latest_builds(builds, build_order(backend)))
            for step in build.plan.steps
            if (step.kind, step.name, step.hash) == key
        ]
    elif key.kind == "set":
        found["aliases"] = registry.aliases.of_set(key.name)
    else:
        found["location"] = location_of(head)
        if builds:
            found["snapshot"] = backend.open(builds[-1]).manifest.sources[key.short].snapshot.model_dump(mode="json")
    return found


def _computes(registry: Registry, feature: Key) -> str:
    from featurestore.audit.sentences import computes  # `list` starts without these
    from featurestore.definitions.graph import Graph

    return computes(Graph(registry.versions.upstream([feature])), feature)


def _of_step(step: Step) -> dict[str, Any]:
    return {"columns": [output.name for output in step.outputs], "parameters": _parameters(step)}


def _of_build(build: Build, entry: BuildEntry) -> dict[str, Any]:
    manifest = build.manifest
    features = [
        {"name": step.name, "version": step.version, "hash": step.hash, "transform": step.transform, **_of_step(step)}
        for step in build.plan.steps
        if step.kind == "feature"
    ]
    fields = {"as_of", "engine", "author", "allow_leak", "source_rows", "row_changes", "choices", "libraries"}
    return {
        "kind": "build",
        **summarize_build(entry),
        **manifest.model_dump(mode="json", include=fields),
        "sources": [
            read.source.model_dump() | {"snapshot": read.snapshot.model_dump(mode="json")}
            for read in manifest.sources.values()
        ],
        "features": features,
        "columns": [column.model_dump(include={"name", "type", "role", "nulls"}) for column in manifest.columns],
        "gaps": [gap.model_dump() for gap in manifest.gaps.values()],
        "manifest": build.manifest_file.path,
    }
