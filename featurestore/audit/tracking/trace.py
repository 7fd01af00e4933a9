"""Lineage from end to end: the registry's graph, and the models that only MLflow knows."""

from typing import Any

from featurestore.audit.lineage import diagrams
from featurestore.audit.lineage import graph as graphs
from featurestore.audit.lineage.graph import Graph
from featurestore.audit.tracking import is_model_uri
from featurestore.audit.tracking.manners import collector_paused
from featurestore.audit.tracking.models import models_by_run, origin
from featurestore.errors import NotFoundError, suggest
from featurestore.storage.backend import Backend

_FORMATS = {"json": Graph.to_json, "tree": diagrams.tree, "mermaid": diagrams.mermaid, "dot": diagrams.dot}


def lineage(backend: Backend, reference: str | None, format: str, *, downstream: bool) -> Any:
    if format == "openlineage":
        return _events(backend, reference)
    if format not in _FORMATS:
        raise NotFoundError(f"lineage has no format '{format}'.{suggest(format, [*_FORMATS, 'openlineage'])}")
    with collector_paused():
        return _FORMATS[format](trace(backend, reference, downstream=downstream))


def trace(backend: Backend, reference: str | None = None, *, downstream: bool = False) -> Graph:
    """The graph of a reference, a run or a model. With none, that of the whole store."""
    if reference is None:
        return _with_models(backend, graphs.whole(backend))
    if not is_model_uri(reference):
        walk = graphs.downstream if downstream else graphs.upstream
        return _with_models(backend, walk(backend, reference))
    found = origin(backend, reference)
    graph = graphs.of_run(backend, found.run_id, found.builds)
    if found.model:
        graph.add_models({found.run_id: [found.model]})
    elif downstream:
        _with_models(backend, graph)
    return graph.walked([found.model] if found.model else graph.roots, "downstream" if downstream else "upstream")


def _with_models(backend: Backend, graph: Graph) -> Graph:
    links = [link for link in backend.registry.runs.all() if link.uri in graph.nodes]
    graph.add_models(models_by_run(backend, links))
    return graph


def _events(backend: Backend, reference: str | None) -> list[dict[str, Any]]:
    """OpenLineage describes runs, so these are the events of the builds that the reference leads to."""
    from featurestore.audit.lineage.openlineage import events

    entries = backend.registry.builds.all()
    if reference is not None:
        is_uri = is_model_uri(reference)
        ids = origin(backend, reference).builds if is_uri else graphs.downstream(backend, reference).names("build")
        if not (entries := [entry for entry in entries if entry.id in ids]):
            raise NotFoundError(f"OpenLineage events describe builds, and '{reference}' has none. Build a set first.")
    return [event for entry in entries for event in events(backend.open(entry))]
