"""Taking from a build what serving needs, the modules behind its `python` features included."""

from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from tokenize import detect_encoding
from typing import Any

from featurestore.deployment.bundle import Bundle, Index
from featurestore.expr.modules import load, module_texts
from featurestore.expr.nodes import Invoke
from featurestore.expr.plan import Plan, upstream
from featurestore.sources.facts import MARKERS
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build
from featurestore.storage.locations import make_importable
from featurestore.storage.registry.builds import BuildEntry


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


def make_functions_importable(backend: Backend, entry: BuildEntry) -> None:
    """Let the modules be found beside their definition files."""
    versions = backend.registry.versions
    for version in versions.upstream([entry.set]):
        if "function" in version.settings:
            make_importable(versions.head(version.key).location, backend.settings.home)


def modules_of(plan: Plan) -> dict[Path, str]:
    """By its path from a folder on `sys.path`, each text that the features' digests cover, and no other."""
    definitions = plan.definitions(new_rows=True)
    exprs = (definitions[id] for id in upstream(plan.features.values(), definitions) if id in definitions)
    found = {}
    for node in {node.function: node for expr in exprs for node in expr.walk() if isinstance(node, Invoke)}.values():
        load(node)  # It refuses a text that has changed.
        own = node.function.partition(":")[0]
        is_package = (spec := find_spec(own)) and spec.submodule_search_locations
        for name, text in module_texts(node.function).items():
            path = Path(*name.split("."))
            found[path / "__init__.py" if name == own and is_package else path.with_suffix(".py")] = text
    return found


def write_modules(modules: dict[Path, str], folder: Path) -> None:
    for path, text in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        # The text may declare any encoding, and Python will read it by that.
        encoding, _ = detect_encoding(BytesIO(text.encode("ascii", "replace")).readline)
        (folder / path).write_bytes(text.encode(encoding))
