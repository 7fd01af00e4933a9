"""Taking from a build what serving needs."""

from typing import Any

from featurestore.deployment.bundle import Bundle, Index
from featurestore.sources.facts import MARKERS
from featurestore.storage.build import Build


def bundle_of(build: Build) -> Bundle:
    manifest = build.manifest
    reading: dict[str, dict[str, Any]] = {}
    for id, raw in build.plan.raw.items():
        if raw.source_name == build.plan.source:
            recorded = manifest.sources[raw.source].snapshot.reading
            reading[id] = recorded.get("columns", {}).get(raw.name, {}) | {"trimmed": recorded.get("trimmed", False)}
    index = Index(
        build=manifest.id,
        set=manifest.set,
        plan=manifest.plan,
        parameters=manifest.parameters,
        reading=reading,
        markers=MARKERS,
    )
    return Bundle(index, build.plan, build.locate)
