"""All that the page shows, as plain data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from featurestore.audit.changes import changed_inputs, setting_changes
from featurestore.audit.lineage.graph import whole
from featurestore.audit.listing import location_of, summarize_build
from featurestore.audit.report.fits import fits
from featurestore.audit.tracking.models import models_by_run
from featurestore.audit.trail import builds_using
from featurestore.definitions.version import Head, Key, Version
from featurestore.errors import StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event, now


def content(backend: Backend) -> dict[str, Any]:
    registry = backend.registry
    versions = {version.key: version for version in registry.versions.history()}
    using, links = builds_using(registry, versions), registry.runs.all()
    graph, models = whole(backend), models_by_run(backend, links)
    graph.add_models(models)
    runs = defaultdict(list)
    for link in links:
        runs[link.build_id].append({"run": link.uri, "models": models.get(link.run_id, [])})
    return {
        "project": backend.settings.home.parent.name,
        "written_at": now(),
        "definitions": list(_definitions(backend, versions, using)),
        "builds": [_build(backend, entry) | {"runs": runs[entry.id]} for entry in reversed(registry.builds.all())],
        "nodes": [
            {field: node.get(field) for field in ("id", "kind", "name", "label", "version", "source", "transform")}
            for node in graph.nodes.values()
        ],
        "edges": [[*ends, role] for ends, role in graph.edges.items()],
    }


def _definitions(
    backend: Backend, versions: Mapping[Key, Version], using: Mapping[Key, Sequence[BuildEntry]]
) -> Iterator[dict[str, Any]]:
    fitted, by_name, events = fits(backend, using), defaultdict(list), defaultdict(list)
    for key, version in versions.items():
        builds = [entry.id for entry in using.get(key, [])]
        own = {"number": version.number, "hash": key.hash, "settings": version.settings}
        by_name[key[:2]].append(own | {"builds": builds, "fits": fitted.get(key, [])})
    for event in backend.registry.events.all():
        events[event.kind, event.name].append(event)
    for head in backend.registry.versions.heads():
        key = head.version.key
        history = list(_history(key, events[key[:2]], versions))
        yield _about(head) | {"versions": by_name[key[:2]], "history": history[::-1]}


def _about(head: Head) -> dict[str, Any]:
    key = head.version.key
    return {
        "kind": key.kind,
        "name": key.name,
        "current": head.version.number,
        "archived": head.archived,
        "location": location_of(head) if key.kind == "source" else None,
        **{"description": "", "owner": "", "tags": []} | head.about,
    }


def _history(key: Key, events: Sequence[Event], versions: Mapping[Key, Version]) -> Iterator[dict[str, Any]]:
    """Each event, with how its version differs from the one that was current until then."""
    before = None
    for event in events:
        after, changes = versions.get(key._replace(hash=event.hash)), list[dict[str, Any]]()
        if before and after:
            inputs = ((versions[old], versions[new]) for old, new in changed_inputs(before, after))
            changes = setting_changes(before, after)
            changes += [{"name": "input", "before": str(old), "after": str(new)} for old, new in inputs]
        fields = ("at", "author", "action", "version", "message", "git_commit")
        yield {field: getattr(event, field) for field in fields} | {"changes": changes}
        before = after


def _build(backend: Backend, entry: BuildEntry) -> dict[str, Any]:
    try:
        manifest = backend.open(entry).manifest
    except StoreError as error:
        return summarize_build(entry) | {"error": str(error)}
    files = [
        {"source": str(read.source), "file": part.origin, "rows": part.rows, "sha256": part.origin_sha256}
        for read in manifest.sources.values()
        for part in read.snapshot.files
    ]
    fields = {"author", "engine", "allow_leak", "row_changes", "libraries"}
    return (
        summarize_build(entry)
        | manifest.model_dump(include=fields)
        | {
            "split": manifest.choices.get("split"),
            "files": files,
            "features": [[pin.name, pin.version] for pin in manifest.features],
        }
    )
