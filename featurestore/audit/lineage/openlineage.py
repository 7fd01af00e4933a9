"""A build as OpenLineage run events, with the raw columns behind each of its own."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from featurestore.expr.history import History
from featurestore.expr.nodes import Column, Expr, Fill, bottom_up
from featurestore.expr.plan import Plan
from featurestore.storage.build import Build
from featurestore.storage.manifest import Manifest, SourceRead

NAMESPACE = "featurestore"
_SPEC = "https://openlineage.io/spec"
_FACET_VERSIONS = {
    "ColumnLineageDatasetFacet": "1-2-0",
    "DatasetVersionDatasetFacet": "1-0-1",
    "OutputStatisticsOutputDatasetFacet": "1-0-2",
    "SchemaDatasetFacet": "1-2-0",
}
_DIRECT = ("IDENTITY", "TRANSFORMATION", "AGGREGATION")
# Raw columns by id, each with one of the specification's subtypes for how it is used.
Uses = set[tuple[str, str]]
Derived = Mapping[str, Expr] | None


def events(build: Build) -> list[dict[str, Any]]:
    """A START and a COMPLETE. The same build always gives the same events."""
    manifest = build.manifest
    run_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{NAMESPACE}:{build.manifest_file.sha256}")
    shared = {
        "eventTime": manifest.created_at,
        "producer": _producer(manifest),
        "schemaURL": f"{_SPEC}/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {"runId": str(run_id)},
        "job": {"namespace": NAMESPACE, "name": f"build.{manifest.set.name}"},
        "inputs": [_input(manifest, read) for read in manifest.sources.values()],
    }
    return [{"eventType": "START", **shared}, {"eventType": "COMPLETE", **shared, "outputs": [_output(build)]}]


def _input(manifest: Manifest, read: SourceRead) -> dict[str, Any]:
    facets = _described(manifest, read.snapshot.id, read.snapshot.columns.items())
    return {"namespace": NAMESPACE, "name": f"sources.{read.source.name}", "facets": facets}


def _output(build: Build) -> dict[str, Any]:
    manifest, tracer = build.manifest, _Tracer(build.plan)
    columns = [column for column in manifest.columns if column.role != "bookkeeping"]
    fields = {column.name: {"inputFields": tracer.input_fields(column.id)} for column in columns}
    facets = _described(manifest, manifest.id, ((column.name, column.type) for column in columns))
    statistics = _facet(manifest, "OutputStatisticsOutputDatasetFacet", rowCount=sum(manifest.rows.values()))
    return {
        "namespace": NAMESPACE,
        "name": f"sets.{manifest.set.name}",
        "facets": facets | {"columnLineage": _facet(manifest, "ColumnLineageDatasetFacet", fields=fields)},
        "outputFacets": {"outputStatistics": statistics},
    }


def _described(manifest: Manifest, version: str, columns: Iterable[tuple[str, str]]) -> dict[str, Any]:
    return {
        "version": _facet(manifest, "DatasetVersionDatasetFacet", datasetVersion=version),
        "schema": _facet(manifest, "SchemaDatasetFacet", fields=[{"name": n, "type": type} for n, type in columns]),
    }


def _facet(manifest: Manifest, name: str, **fields: Any) -> dict[str, Any]:
    url = f"{_SPEC}/facets/{_FACET_VERSIONS[name]}/{name}.json#/$defs/{name}"
    return {"_producer": _producer(manifest), "_schemaURL": url, **fields}


def _producer(manifest: Manifest) -> str:
    return f"pkg:generic/featurestore@{manifest.libraries.get('featurestore', '0')}"


class _Tracer:
    """Follows a plan's expressions back to raw columns, each step once."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._uses: dict[str, Uses] = {id: {(id, "IDENTITY")} for id in plan.raw}
        for step in plan.steps:
            for output in step.outputs:
                self._uses[output.id] = self._of(output.expr)

    def input_fields(self, id: str) -> list[dict[str, Any]]:
        fields: dict[str, dict[str, Any]] = {}
        for raw_id, subtype in sorted(self._uses.get(id, ())):
            raw = self._plan.raw[raw_id]
            field = {"namespace": NAMESPACE, "name": f"sources.{raw.source_name}", "field": raw.name}
            how = {"type": "DIRECT" if subtype in _DIRECT else "INDIRECT", "subtype": subtype}
            fields.setdefault(raw_id, field | {"transformations": []})["transformations"].append(how)
        return list(fields.values())

    def _of(self, expr: Expr, derived: Derived = None) -> Uses:
        """How `expr` uses raw columns, on the set's rows or, given their `derived` columns, on a source's rows."""
        if isinstance(expr, Column):
            if derived is None:
                return self._uses.get(expr.id, set())
            return self._of(derived[expr.id], derived) if expr.id in derived else {(expr.id, "IDENTITY")}
        uses: Uses = set()
        for node in bottom_up([expr], lambda node: () if isinstance(node, History | Fill) else node.args):
            if isinstance(node, History):
                uses |= self._of_history(node, derived)
            elif isinstance(node, Fill):
                others = (id for arg in node.args[1:] for id, _ in self._of(arg))
                uses |= _changed(self._of(node.args[0])) | {(id, "WINDOW") for id in others}
            elif isinstance(node, Column):
                uses |= _changed(self._of(node, derived))
        return uses

    def _of_history(self, node: History, rows: Derived) -> Uses:
        """The raw columns that a lookup or an aggregate reads: for its value, to join on, and to filter by."""

        def raw(*exprs: Expr | None) -> Uses:
            return set().union(*(self._of(expr, node.derived) for expr in exprs if expr is not None))

        value = raw(node.value)
        joined = raw(*node.keys, node.time, node.available, *node.id, node.deleted, node.valid_to)
        joined |= set().union(*(self._of(arg, rows) for arg in node.args))
        return {
            *((id, "AGGREGATION" if node.agg != "lookup" and how in _DIRECT else how) for id, how in value),
            *((id, "JOIN") for id, _ in joined),
            *((id, "FILTER") for id, _ in raw(node.where)),
        }


def _changed(uses: Uses) -> Uses:
    return {(id, "TRANSFORMATION" if subtype == "IDENTITY" else subtype) for id, subtype in uses}
