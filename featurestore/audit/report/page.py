"""The report's page: the store's contents as JSON, with the markup, style and scripts that draw them."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from featurestore.audit.catalogue import summarize_build
from featurestore.audit.events import builds_using
from featurestore.audit.lineage.trace import whole
from featurestore.audit.report.definitions import Definitions
from featurestore.audit.report.fits import fits
from featurestore.audit.report.history import history, told
from featurestore.audit.tracking.links import models_by_run
from featurestore.errors import DataError, StoreError
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import now
from featurestore.storage.retention import live_publications

_SCRIPTS = ("elements", "search", "fits", "history", "lineage", "labels", "catalogue", "builds", "production", "app")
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
    style, script = _asset("style.css"), "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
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
    """Integers that JavaScript would round, and floats that JSON lacks, become text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {name: _exact(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_exact(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > _LARGEST_EXACT else value


def _content(backend: Backend) -> dict[str, Any]:
    """All that the page shows, as plain data."""
    registry = backend.registry
    # Versions are read last, so that they include any that a registration adds meanwhile.
    events, heads, links = registry.events.all(), registry.versions.heads(), registry.runs.all()
    named = {head.version.key[:2] for head in heads}
    definitions = Definitions([each for each in registry.versions.history() if each.key[:2] in named], heads, events)
    using, aliases = builds_using(registry, definitions.versions), registry.aliases.by_build()
    fitted = fits(backend, definitions.versions, using)
    uses = {
        key: {"builds": [entry.id for entry in using.get(key, [])], "fits": fitted.get(key, [])}
        for key in definitions.versions
    }
    graph, models = whole(backend, every_version=True), models_by_run(backend, links)
    graph.add_models(models)
    runs = defaultdict(list)
    for link in links:
        runs[link.build_id].append({"run": link.uri, "models": models.get(link.run_id, [])})
    return {
        "project": backend.settings.home.parent.name,
        "written_at": now(),
        "definitions": list(definitions.by_name(uses)),
        "builds": [
            _build(backend, entry) | {"runs": runs[entry.id], "aliases": aliases.get(entry.id, [])}
            for entry in reversed(registry.builds.all())
        ],
        "events": history(events, definitions),
        "live": [told(event) for event in live_publications(registry)],
        "nodes": [
            {field: node.get(field) for field in ("id", "kind", "name", "label", "version", "source", "transform")}
            for node in graph.nodes.values()
        ],
        "edges": [[*ends, role] for ends, role in graph.edges.items()],
    }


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
    fields = {"author", "engine", "as_of", "allow_leak", "source_rows", "row_changes", "libraries", "erased"}
    return (
        summarize_build(entry)
        | manifest.model_dump(mode="json", include=fields)
        | {
            "outdated": not manifest.is_current,
            "split": manifest.choices.get("split"),
            "files": files,
            "features": [[pin.name, pin.version] for pin in manifest.features],
        }
    )
