"""Everything about one version or one build, fitted parameters included."""

from typing import Any

from featurestore.audit.listing import location_of, summarize_build
from featurestore.audit.trail import builds_using, last_used
from featurestore.definitions.version import Version
from featurestore.expr.nodes import ParamTable
from featurestore.expr.plan import Step, map_tables
from featurestore.expr.values import as_json
from featurestore.storage.backend import Backend
from featurestore.storage.build import Build, StoredTable
from featurestore.storage.registry.builds import BuildEntry

# A longer fitted table is shown in part, with the file that holds it all.
TABLE_ROWS = 1_000


def details(backend: Backend, reference: str) -> dict[str, Any]:
    if entry := backend.registry.builds.get(reference):
        return _of_build(backend.open(entry), entry)
    return _of_version(backend, backend.registry.versions.find(reference))


def parameters(step: Step, most_rows: int = TABLE_ROWS) -> dict[str, Any]:
    """A step's fitted parameters as JSON."""

    def shown(table: ParamTable) -> dict[str, Any]:
        rows = [
            {name: as_json(value) for name, value in row.items()} for row in table.rows.slice(0, most_rows).to_pylist()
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
        **head.about,
        "settings": head.settings if head.version.key == key else version.settings,
        "inputs": sorted(f"{each.key.kind}:{each}" for each in inputs),
        "builds": [entry.id for entry in builds],
    }
    if key.kind == "feature":
        # A feature is fitted once for each set that holds it.
        found["fits"] = [
            {"build": build.id, "set": str(build.manifest.set), **_of_step(step)}
            for build in map(backend.open, last_used(builds))
            for step in build.plan.steps
            if (step.kind, step.name, step.hash) == key
        ]
    elif key.kind == "source":
        found["location"] = location_of(head)
        if builds:
            found["snapshot"] = backend.open(builds[-1]).manifest.sources[key.short].snapshot.model_dump(mode="json")
    return found


def _of_step(step: Step) -> dict[str, Any]:
    return {"columns": [output.name for output in step.outputs], "parameters": parameters(step)}


def _of_build(build: Build, entry: BuildEntry) -> dict[str, Any]:
    manifest = build.manifest
    features = [
        {"name": step.name, "version": step.version, "hash": step.hash, "transform": step.transform, **_of_step(step)}
        for step in build.plan.steps
        if step.kind == "feature"
    ]
    fields = {"engine", "author", "allow_leak", "source_rows", "row_changes", "choices", "libraries"}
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
