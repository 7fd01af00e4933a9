"""What a store holds today."""

from collections import Counter
from typing import Any

from featurestore.definitions.version import Head, Kind
from featurestore.errors import NotFoundError, suggest
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry

_KINDS: dict[str, Kind | None] = {"features": "feature", "sources": "source", "sets": "set", "builds": None}


def listing(backend: Backend, kind: str, *, archived: bool = False) -> list[dict[str, Any]]:
    if kind not in _KINDS:
        raise NotFoundError(f"cannot list '{kind}'.{suggest(kind, _KINDS)}")
    registry = backend.registry
    if kind == "builds":
        return [summarize_build(entry) for entry in registry.builds.all()]
    heads = [head for head in registry.versions.heads(_KINDS[kind]) if head.archived == archived]
    if kind != "sets":
        return [summarize(head) for head in heads]
    built = Counter(entry.set for entry in registry.builds.all())
    return [summarize(head) | {"builds": built[head.version.key]} for head in heads]


def summarize(head: Head) -> dict[str, Any]:
    version, settings = head.version, head.settings
    summary: dict[str, Any] = {"name": version.key.name, "version": version.number, "hash": version.key.hash}
    if version.key.kind == "source":
        summary |= {"location": location_of(head), "key": settings.get("key", []), "time": settings.get("time")}
    elif version.key.kind == "feature":
        summary |= {"transform": settings["transform"], "inputs": list(version.links)}
        summary["allow_leak"] = settings.get("allow_leak", False)
    else:
        summary |= {"source": settings["source"], "label": settings.get("label"), "features": settings["features"]}
    return summary | {"description": "", "owner": "", "tags": []} | head.about


def summarize_build(entry: BuildEntry) -> dict[str, Any]:
    return {
        "build": entry.id,
        "set": entry.set.name,
        "version": entry.version,
        "rows": entry.rows,
        "created_at": entry.created_at,
        "mlflow_run": entry.mlflow_run,
    }


def location_of(head: Head) -> str:
    location = head.location
    return str(location.get("in_project") or location.get("path") or location.get("url") or "a frame")
