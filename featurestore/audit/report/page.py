"""The report's page: the store's contents as JSON, with the markup, style and scripts that draw them."""

import base64
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from featurestore.audit.catalogue import location_of, summarize_build
from featurestore.audit.changes import changed_inputs
from featurestore.audit.events import builds_using
from featurestore.audit.lineage import whole
from featurestore.audit.report.fits import fits
from featurestore.audit.tracking.links import models_by_run
from featurestore.definitions.changes import setting_changes
from featurestore.definitions.version import Head, Key, Version
from featurestore.errors import DataError, StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event, now

_SCRIPTS = ("elements.js", "charts.js", "lineage.js", "catalogue.js", "builds.js", "app.js")
_LARGEST_EXACT = 2**53


def write_report(backend: Backend, output: Path) -> Path:
    if not output.parent.is_dir():
        raise DataError(f"cannot write {output}: there is no folder {output.parent}.")
    page = _page(_content(backend))
    try:
        output.write_bytes(page.encode())
    except OSError as error:
        raise DataError(f"cannot write {output}: {error.strerror}.") from None
    return output


def _page(data: dict[str, Any]) -> str:
    style, script = _asset("style.css"), "\n".join(['"use strict";', *map(_asset, _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_digest(style),
        script_hash=_digest(script),
        # With no `<` in it, nothing that a user wrote can end the element that holds the data.
        data=json.dumps(_exact(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files("featurestore.audit.report") / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """How a content security policy names the one script, and the one style, that may run."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _exact(value: Any) -> Any:
    """Integers that JavaScript would round become text."""
    if isinstance(value, dict):
        return {name: _exact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > _LARGEST_EXACT else value


def _content(backend: Backend) -> dict[str, Any]:
    """All that the page shows, as plain data."""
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
        manifest = (build := backend.open(entry)).manifest
        files = [
            {"source": str(read.source), "file": origin.name, "rows": origin.rows, "sha256": origin.sha256}
            for read in manifest.sources.values()
            for origin in read.snapshot.origins(build.locate)
        ]
    except StoreError as error:
        return summarize_build(entry) | {"error": str(error)}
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
