"""The lineage of a reference or of a whole store, as nodes and edges. Only its models need more than the registry."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from featurestore.audit.lineage.graph import FORMATS, Direction, LineageGraph
from featurestore.audit.lineage.reads import Read, reads_of
from featurestore.audit.tracking import is_model_uri
from featurestore.audit.tracking.links import models_by_run, origin
from featurestore.definitions.version import Key, Link, Version
from featurestore.errors import NotFoundError, StoreError, suggest
from featurestore.names import fold
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.versions import split_reference

# Past this many starting points, loading every version is quicker than walking from each.
_MOST_WALKED = 5_000


def lineage(backend: Backend, reference: str | None, format: str, *, downstream: bool) -> Any:
    """The graph in one of the formats that `FeatureStore.lineage` names."""
    if format == "openlineage":
        return _events(backend, reference)
    if format not in FORMATS:
        raise NotFoundError(f"lineage has no format '{format}'.{suggest(format, [*FORMATS, 'openlineage'])}")
    graph = _trace(backend, reference, "downstream" if downstream else "upstream")
    return FORMATS[format](_with_table_versions(backend, graph))


def _trace(backend: Backend, reference: str | None, direction: Direction) -> LineageGraph:
    """The graph of a reference, a run or a model. With none, that of the whole store."""
    if reference is None:
        return _with_models(backend, whole(backend))
    if not is_model_uri(reference):
        return _with_models(backend, walk(backend, reference, direction))
    found = origin(backend, reference)
    graph = _of_run(backend, found.run_id, found.builds)
    if found.model:
        graph.add_models({found.run_id: [found.model]})
    elif direction == "downstream":
        _with_models(backend, graph)
    return graph.walked([found.model] if found.model else graph.roots, direction)


def _with_table_versions(backend: Backend, graph: LineageGraph) -> LineageGraph:
    """Say which version of each Delta or Iceberg table a build read. Only an upstream graph has few builds to open."""
    for id in graph.names("build") if graph.direction == "upstream" else ():
        with suppress(StoreError, NotFoundError):  # the rest of the lineage needs no files, nor the build itself
            reads = backend.open(backend.find_build(id)).manifest.sources.values()
            if tables := {read.source.name: version for read in reads if (version := read.snapshot.table_version)}:
                versions = ", ".join(f"{name} at {version}" for name, version in tables.items())
                graph.nodes[f"build:{id}"] |= {"tables": tables, "label": f"{id} ({versions})"}
    return graph


def _with_models(backend: Backend, graph: LineageGraph) -> LineageGraph:
    links = [link for link in backend.registry.runs.all() if link.uri in graph.nodes]
    graph.add_models(models_by_run(backend, links))
    return graph


def _events(backend: Backend, reference: str | None) -> list[dict[str, Any]]:
    """OpenLineage describes runs, so these are the events of the builds that the reference leads to."""
    from featurestore.audit.lineage.openlineage import events

    entries = backend.registry.builds.all()
    if reference is not None:
        is_uri = is_model_uri(reference)
        ids = origin(backend, reference).builds if is_uri else walk(backend, reference, "downstream").names("build")
        if not (entries := [entry for entry in entries if entry.id in ids]):
            raise NotFoundError(f"OpenLineage events describe builds, and '{reference}' has none. Build a set first.")
    return [event for entry in entries for event in events(backend.open(entry))]


def whole(backend: Backend, *, every_version: bool = False) -> LineageGraph:
    """Today's definitions, and every build with its versions and runs. `every_version` adds old ones never built."""
    versions, builds = backend.registry.versions, backend.registry.builds.all()
    if every_version:
        shown = versions.history()
    else:
        current = [head.version.key for head in versions.heads() if not head.archived]
        shown = versions.upstream([*current, *(entry.set for entry in builds)])
    graph = _GraphBuilder(backend, shown, builds).graph
    graph.roots = [id for id, node in graph.nodes.items() if node["kind"] == "source"]
    return graph


def _of_run(backend: Backend, run_id: str, build_ids: Sequence[str]) -> LineageGraph:
    """All that a run read. A build that has been deleted is shown as such, with its set."""
    registry = backend.registry
    builds = [entry for id in build_ids if (entry := registry.builds.get(id))]
    gone = registry.events.about(set(build_ids) - {entry.id for entry in builds})
    sets = {event.name: Key("set", event.details["set"], event.hash) for event in gone if event.action == "linked"}
    made = _GraphBuilder(
        backend, registry.versions.upstream([*(entry.set for entry in builds), *sets.values()]), builds
    )
    for id, key in sets.items():
        made.graph.edges[made.ids[key], made.graph.add(f"build:{id}", "build", id, id, deleted=True)] = None
        made.graph.add_run(run_id, id)
    return made.graph.walked([f"runs:/{run_id}"], "upstream")


def walk(backend: Backend, reference: str, direction: Direction) -> LineageGraph:
    """All that a build, a version or a column was made from or, downstream, was made from it, as far as runs.

    Upstream, a name means its current version. Downstream it means every version, since old ones have models too.
    """
    registry = backend.registry
    if entry := registry.builds.get(reference):
        graph = _GraphBuilder(backend, registry.versions.upstream([entry.set]), [entry]).graph
        return graph.walked([f"build:{entry.id}"], direction)
    name, dot, column = reference.removeprefix("column:").partition(".")
    if dot and not reference.startswith(("column:", "source:")) and _names_table(backend, name):
        return _of_output(backend, backend.find_build(name), column, direction)
    named = [registry.versions.find(name, "source" if dot else None)]
    if direction == "downstream" and split_reference(name)[1:] == (named[0].key.name, None):
        named = registry.versions.history(*named[0].key[:2])[::-1]
    keys = [version.key for version in named]
    if dot or direction == "downstream":
        made = _GraphBuilder(backend, _around(backend, keys), registry.builds.all())
    else:
        made = _GraphBuilder(backend, registry.versions.upstream(keys), [])
    return made.graph.walked(made.columns_named(named, column) if dot else map(made.ids.__getitem__, keys), direction)


def _names_table(backend: Backend, name: str) -> bool:
    """Whether a name stands for a build or a set. A source of the same name comes first."""
    if backend.registry.builds.get(name):
        return True
    kinds = {version.key.kind for version in backend.registry.versions.matching(name)}
    return "set" in kinds and "source" not in kinds


def _of_output(backend: Backend, entry: BuildEntry, name: str, direction: Direction) -> LineageGraph:
    """One column of a build's table. A feature of many columns keeps only the inputs that this one rests on."""
    from featurestore.audit.lineage.outputs import column_inputs

    made = _GraphBuilder(backend, backend.registry.versions.upstream([entry.set]), [entry])
    name, maker, unread = column_inputs(backend.open(entry), name)
    root = made.graph.add(f"output:{entry.id}.{name}", "output", name, name, build=entry.id)
    made.graph.edges |= {(made.node_of(maker), root): None, (root, f"build:{entry.id}"): None}
    for feature, links in unread.items():
        for link in links:
            made.graph.edges.pop((made.node_of(link), made.ids[feature]), None)
    return made.graph.walked([root], direction)


def _around(backend: Backend, keys: Sequence[Key]) -> list[Version]:
    """The versions that read `keys`, after their other inputs, which decide the columns that they join by."""
    below = backend.registry.versions.downstream(keys)
    others = {link.key for version in below for link in version.links.values()} - {version.key for version in below}
    if len(others) > _MOST_WALKED:
        return backend.registry.versions.history()
    return backend.registry.versions.upstream(others) + below


class _GraphBuilder:
    """The graph of `versions`, which come after their inputs, and of those of `builds` that were made from them."""

    def __init__(self, backend: Backend, versions: Sequence[Version], builds: Sequence[BuildEntry]) -> None:
        self.graph = LineageGraph()
        self.ids: dict[Key, str] = {}
        self._spellings = _Spellings(backend)
        for version, reads in reads_of(versions):
            self._add_version(version, reads)
        for entry in builds:
            if entry.set in self.ids:
                self._add_build(entry)
        for link in backend.registry.runs.all():
            if f"build:{link.build_id}" in self.graph.nodes:
                self.graph.add_run(link.run_id, link.build_id)

    def node_of(self, link: Link) -> str:
        """The node of a feature, or of a source's column."""
        return self._column(link.key, link.part) if link.part else self.ids[link.key]

    def columns_named(self, sources: Sequence[Version], name: str) -> list[str]:
        """The column's node in each version of a source that has it."""
        keys = [source.key for source in sources]
        if found := [self._column(key, name) for key in keys if self._spellings.has(key, name)]:
            return found
        hint = suggest(name, {known for key in keys for known in self._spellings.known(key)})
        raise NotFoundError(f"nothing reads a column '{name}' of source '{keys[0].name}'.{hint}")

    def _add_version(self, version: Version, reads: Iterable[Read]) -> None:
        key, settings, label, edges = version.key, version.settings, str(version), self.graph.edges
        inputs = [(self.ids[k] if column is None else self._column(k, column), role) for k, column, role in reads]
        details = {"version": version.number, "hash": key.hash}
        if key.kind == "feature":
            details |= {"transform": settings["transform"], "allow_leak": settings.get("allow_leak", False)}
        id = self.ids[key] = self.graph.add(f"{key.kind}:{label}", key.kind, key.name, label, **details)
        for start, role in inputs:
            edges.setdefault((start, id), role)

    def _column(self, source: Key, written: str) -> str:
        name, of = self._spellings.settle(source, written), self.graph.nodes[self.ids[source]]
        if (id := f"column:{of['label']}.{name}") not in self.graph.nodes:
            label = f"{source.name}.{name}"
            self.graph.add(id, "column", label, label, source=of["label"], column=name)
            self.graph.edges[of["id"], id] = None
        return id

    def _add_build(self, entry: BuildEntry) -> None:
        details = {"rows": entry.rows, "created_at": entry.created_at, "mlflow_run": entry.mlflow_run}
        id = self.graph.add(f"build:{entry.id}", "build", entry.id, entry.id, **details)
        self.graph.edges[self.ids[entry.set], id] = None
        if entry.mlflow_run:
            self.graph.add_run(entry.mlflow_run, entry.id, "logged")


class _Spellings:
    """Tells whether two spellings are one column, since the registry holds only what definitions wrote.

    `Amount` and `amount` are one, unless a build shows that the file has both. A build is opened only to settle that.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._first: dict[Key, dict[str, str]] = defaultdict(dict)
        self._in_file: dict[Key, list[str]] = {}

    def settle(self, source: Key, written: str) -> str:
        """The one name that the column goes by."""
        first = self._first[source].setdefault(fold(written), written)
        return written if first == written or {first, written} <= {*self._columns(source)} else first

    def has(self, source: Key, name: str) -> bool:
        return fold(name) in self._first[source] or fold(name) in map(fold, self._columns(source))

    def known(self, source: Key) -> list[str]:
        return self._columns(source) or list(self._first[source].values())

    def _columns(self, source: Key) -> list[str]:
        """The source's columns in the newest build that read it, if any did."""
        if source not in self._in_file:
            registry = self._backend.registry
            readers = {version.key for version in registry.versions.downstream([source])}
            builds = (self._backend.open(entry) for entry in registry.builds.all()[::-1] if entry.set in readers)
            reads = (build.manifest.sources.get(source.short) for build in builds)
            self._in_file[source] = next((list(read.snapshot.columns) for read in reads if read), [])
        return self._in_file[source]
