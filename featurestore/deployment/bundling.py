"""Taking from a build what serving needs, the modules behind its `python` features included."""

from pathlib import Path
from typing import Any

from featurestore.deployment.bundle import Bundle, Index
from featurestore.expr.modules import code_of
from featurestore.expr.nodes import Invoke
from featurestore.expr.plan import Plan, upstream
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


def modules_of(plan: Plan) -> dict[Path, bytes]:
    """By its path from the project's folder, each file that the features' functions need."""
    definitions = plan.definitions(new_rows=True)
    exprs = (definitions[id] for id in upstream(plan.features.values(), definitions) if id in definitions)
    nodes = (node for expr in exprs for node in expr.walk() if isinstance(node, Invoke))
    return {path: content for node in nodes for path, content in code_of(node).files().items()}


def write_modules(modules: dict[Path, bytes], folder: Path) -> None:
    for path, content in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)
