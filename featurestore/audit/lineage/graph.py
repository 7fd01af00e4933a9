"""The lineage of a reference or of a whole store, as plain nodes and edges. It needs only the registry."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from featurestore.audit.lineage.reads import Read, reads_of
from featurestore.audit.lineage.spellings import Spellings
from featurestore.definitions.version import Key, Version
from featurestore.errors import NotFoundError, suggest
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.versions import split_reference

Direction = Literal["upstream", "downstream"]
# Each has `id`, `kind`, `name` and `label`. The kinds are source, column, feature, set, build, run and model.
Node = dict[str, Any]
# Past this many starting points, loading every version is quicker than walking from each.
_MOST_WALKED = 5_000


@dataclass
class Graph:
    """Edges follow the data, whichever the `direction` in which the graph was walked from its `roots`."""

    direction: Direction = "downstream"
    roots: list[str] = field(default_factory=list)
    nodes: dict[str, Node] = field(default_factory=dict)
    # By the ids of its ends, what an edge is for if it is not a plain input: `label`, `key`, `time`, `where`...
    edges: dict[tuple[str, str], str | None] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "direction": self.direction,
            "roots": self.roots,
            "nodes": list(self.nodes.values()),
            "edges": [{"from": start, "to": end, "role": role} for (start, end), role in self.edges.items()],
        }

    def names(self, kind: str) -> list[str]:
        return [node["name"] for node in self.nodes.values() if node["kind"] == kind]

    def steps(self) -> dict[str, list[tuple[str, str | None]]]:
        """For each node, the next ones away from the roots, with the edges' roles."""
        found, is_down = defaultdict(list), self.direction == "downstream"
        for (start, end), role in self.edges.items():
            found[start if is_down else end].append((end if is_down else start, role))
        return found

    def walked(self, roots: Iterable[str], direction: Direction) -> "Graph":
        """The part that can be reached from `roots`."""
        part = Graph(direction, list(roots), self.nodes, self.edges)
        steps, seen, pending = part.steps(), set(part.roots), list(part.roots)
        while pending:
            for id, _ in steps.get(pending.pop(), ()):
                if id not in seen:
                    seen.add(id)
                    pending.append(id)
        part.nodes = {id: node for id, node in self.nodes.items() if id in seen}
        part.edges = {ends: role for ends, role in self.edges.items() if ends[0] in seen and ends[1] in seen}
        return part

    def add_run(self, run_id: str, build_id: str, role: str | None = None) -> str:
        id = self.add(f"runs:/{run_id}", "run", run_id, f"runs:/{run_id}")
        self.edges[f"build:{build_id}", id] = role
        return id

    def add_models(self, by_run: Mapping[str, Sequence[str]]) -> None:
        for run_id, uris in by_run.items():
            for uri in uris if f"runs:/{run_id}" in self.nodes else ():
                self.edges[f"runs:/{run_id}", self.add(uri, "model", uri.removeprefix("models:/"), uri)] = None

    def add(self, id: str, kind: str, name: str, label: str, **details: Any) -> str:
        self.nodes[id] = {"id": id, "kind": kind, "name": name, "label": label, **details}
        return id


def upstream(backend: Backend, reference: str) -> Graph:
    """All that a build, a version or `source.column` was made from. A name means its current version."""
    return _lineage(backend, reference, "upstream")


def downstream(backend: Backend, reference: str) -> Graph:
    """All that was made from it, as far as runs. A name means every version, since old ones have models too."""
    return _lineage(backend, reference, "downstream")


def whole(backend: Backend) -> Graph:
    """Today's definitions, and every build with its versions and runs."""
    registry = backend.registry
    builds, current = registry.builds.all(), [h.version.key for h in registry.versions.heads() if not h.archived]
    graph = _Assembly(backend, registry.versions.upstream([*current, *(entry.set for entry in builds)]), builds).graph
    graph.roots = [id for id, node in graph.nodes.items() if node["kind"] == "source"]
    return graph


def of_run(backend: Backend, run_id: str, build_ids: Sequence[str]) -> Graph:
    """All that a run read. A build that has been deleted is shown as such, with its set."""
    registry = backend.registry
    builds = [entry for id in build_ids if (entry := registry.builds.get(id))]
    gone = registry.events.about(set(build_ids) - {entry.id for entry in builds})
    sets = {event.name: Key("set", event.details["set"], event.hash) for event in gone if event.action == "linked"}
    made = _Assembly(backend, registry.versions.upstream([*(entry.set for entry in builds), *sets.values()]), builds)
    for id, key in sets.items():
        made.graph.edges[made.ids[key], made.graph.add(f"build:{id}", "build", id, id, deleted=True)] = None
        made.graph.add_run(run_id, id)
    return made.graph.walked([f"runs:/{run_id}"], "upstream")


def _lineage(backend: Backend, reference: str, direction: Direction) -> Graph:
    registry = backend.registry
    if entry := registry.builds.get(reference):
        graph = _Assembly(backend, registry.versions.upstream([entry.set]), [entry]).graph
        return graph.walked([f"build:{entry.id}"], direction)
    name, dot, column = reference.removeprefix("column:").partition(".")
    named = [registry.versions.find(name, "source" if dot else None)]
    if direction == "downstream" and _is_bare_name(name, named[0]):
        named = registry.versions.history(*named[0].key[:2])[::-1]
    keys = [version.key for version in named]
    if dot or direction == "downstream":
        made = _Assembly(backend, _around(backend, keys), registry.builds.all())
    else:
        made = _Assembly(backend, registry.versions.upstream(keys), [])
    return made.graph.walked(made.columns_named(named, column) if dot else map(made.ids.__getitem__, keys), direction)


def _is_bare_name(reference: str, found: Version) -> bool:
    return split_reference(reference)[1:] == (found.key.name, None)


def _around(backend: Backend, keys: Sequence[Key]) -> list[Version]:
    """All that reads `keys`, after its other inputs: they decide which columns it joins by."""
    below = backend.registry.versions.downstream(keys)
    others = {link.key for version in below for link in version.links.values()} - {version.key for version in below}
    if len(others) > _MOST_WALKED:
        return backend.registry.versions.history()
    return backend.registry.versions.upstream(others) + below


class _Assembly:
    """The graph of `versions`, which come after their inputs, and of those of `builds` that were made from them."""

    def __init__(self, backend: Backend, versions: Sequence[Version], builds: Sequence[BuildEntry]) -> None:
        self.graph = Graph()
        self.ids: dict[Key, str] = {}
        self._spellings = Spellings(backend)
        for version, reads in reads_of(versions):
            self._add_version(version, reads)
        for entry in builds:
            if entry.set in self.ids:
                self._add_build(entry)
        for link in backend.registry.runs.all():
            if f"build:{link.build_id}" in self.graph.nodes:
                self.graph.add_run(link.run_id, link.build_id)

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
