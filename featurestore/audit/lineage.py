"""The lineage of a reference or of a whole store, as nodes and edges. Only its models need more than the registry."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from featurestore.audit.tracking import is_model_uri
from featurestore.audit.tracking.links import models_by_run, origin
from featurestore.definitions.version import Key, Link, Version
from featurestore.errors import NotFoundError, StoreError, suggest
from featurestore.names import fold
from featurestore.results import Lineage
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.versions import split_reference

Direction = Literal["upstream", "downstream"]
# Each has `id`, `kind`, `name` and `label`. The kinds are source, column, feature, set, build, run and model,
# and output for one column of a build's table.
Node = dict[str, Any]
# A version, one of its columns if it is a source, and what that is read for if it is not a plain input.
Read = tuple[Key, str | None, str | None]
_HISTORY = ("lookup", "aggregate", "outcome")
# The links to the source in a feature's `over` and in a grid's `keys_of`. The modules that name them are slow to load.
_OVER, _KEYS_OF = "#over", "#keys_of"
_MERMAID_SHAPES = {"source": "[({})]", "column": "([{}])", "set": "[[{}]]", "run": "({})", "model": "{{{{{}}}}}"}
_DOT_SHAPES = {"source": "cylinder", "column": "ellipse", "set": "box3d", "build": "folder", "model": "hexagon"}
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

    def to_json(self) -> Lineage:
        edges = [{"from": start, "to": end, "role": role} for (start, end), role in self.edges.items()]
        return Lineage(direction=self.direction, roots=self.roots, nodes=list(self.nodes.values()), edges=edges)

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


def lineage(backend: Backend, reference: str | None, format: str, *, downstream: bool) -> Any:
    """The graph in one of the formats that `FeatureStore.lineage` names."""
    if format == "openlineage":
        return _events(backend, reference)
    if format not in _FORMATS:
        raise NotFoundError(f"lineage has no format '{format}'.{suggest(format, [*_FORMATS, 'openlineage'])}")
    return _FORMATS[format](_with_table_versions(backend, _trace(backend, reference, downstream=downstream)))


def _trace(backend: Backend, reference: str | None = None, *, downstream: bool = False) -> Graph:
    """The graph of a reference, a run or a model. With none, that of the whole store."""
    if reference is None:
        return _with_models(backend, whole(backend))
    if not is_model_uri(reference):
        walk = _downstream if downstream else upstream
        return _with_models(backend, walk(backend, reference))
    found = origin(backend, reference)
    graph = _of_run(backend, found.run_id, found.builds)
    if found.model:
        graph.add_models({found.run_id: [found.model]})
    elif downstream:
        _with_models(backend, graph)
    return graph.walked([found.model] if found.model else graph.roots, "downstream" if downstream else "upstream")


def _with_table_versions(backend: Backend, graph: Graph) -> Graph:
    """Say which version of each Delta or Iceberg table a build read. Only an upstream graph has few builds to open."""
    for id in graph.names("build") if graph.direction == "upstream" else ():
        with suppress(StoreError, NotFoundError):  # the rest of the lineage needs no files, nor the build itself
            reads = backend.open(backend.find_build(id)).manifest.sources.values()
            if tables := {read.source.name: version for read in reads if (version := read.snapshot.table_version)}:
                versions = ", ".join(f"{name} at {version}" for name, version in tables.items())
                graph.nodes[f"build:{id}"] |= {"tables": tables, "label": f"{id} ({versions})"}
    return graph


def _with_models(backend: Backend, graph: Graph) -> Graph:
    links = [link for link in backend.registry.runs.all() if link.uri in graph.nodes]
    graph.add_models(models_by_run(backend, links))
    return graph


def _events(backend: Backend, reference: str | None) -> list[dict[str, Any]]:
    """OpenLineage describes runs, so these are the events of the builds that the reference leads to."""
    from featurestore.audit.openlineage import events

    entries = backend.registry.builds.all()
    if reference is not None:
        is_uri = is_model_uri(reference)
        ids = origin(backend, reference).builds if is_uri else _downstream(backend, reference).names("build")
        if not (entries := [entry for entry in entries if entry.id in ids]):
            raise NotFoundError(f"OpenLineage events describe builds, and '{reference}' has none. Build a set first.")
    return [event for entry in entries for event in events(backend.open(entry))]


def upstream(backend: Backend, reference: str) -> Graph:
    """All that a build, a version or `source.column` was made from. A name means its current version."""
    return _lineage(backend, reference, "upstream")


def _downstream(backend: Backend, reference: str) -> Graph:
    """All that was made from it, as far as runs. A name means every version, since old ones have models too."""
    return _lineage(backend, reference, "downstream")


def whole(backend: Backend, *, every_version: bool = False) -> Graph:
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


def _of_run(backend: Backend, run_id: str, build_ids: Sequence[str]) -> Graph:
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


def _lineage(backend: Backend, reference: str, direction: Direction) -> Graph:
    registry = backend.registry
    if entry := registry.builds.get(reference):
        graph = _GraphBuilder(backend, registry.versions.upstream([entry.set]), [entry]).graph
        return graph.walked([f"build:{entry.id}"], direction)
    name, dot, column = reference.removeprefix("column:").partition(".")
    if dot and not reference.startswith(("column:", "source:")) and _names_table(backend, name):
        return _of_output(backend, backend.find_build(name), column, direction)
    named = [registry.versions.find(name, "source" if dot else None)]
    if direction == "downstream" and _is_bare_name(name, named[0]):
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


def _of_output(backend: Backend, entry: BuildEntry, name: str, direction: Direction) -> Graph:
    """One column of a build's table. A feature of many columns keeps only the inputs that this one rests on."""
    from featurestore.audit.outputs import column_inputs

    made = _GraphBuilder(backend, backend.registry.versions.upstream([entry.set]), [entry])
    name, origin, unread = column_inputs(backend.open(entry), name)
    root = made.graph.add(f"output:{entry.id}.{name}", "output", name, name, build=entry.id)
    made.graph.edges |= {(made.node_of(origin), root): None, (root, f"build:{entry.id}"): None}
    for feature, links in unread.items():
        for link in links:
            made.graph.edges.pop((made.node_of(link), made.ids[feature]), None)
    return made.graph.walked([root], direction)


def _is_bare_name(reference: str, found: Version) -> bool:
    return split_reference(reference)[1:] == (found.key.name, None)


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
        self.graph = Graph()
        self.ids: dict[Key, str] = {}
        self._spellings = _Spellings(backend)
        for version, reads in _reads_of(versions):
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


class _Needs(NamedTuple):
    """What a feature leaves for its set to settle, since only a set says whose rows it is computed for."""

    # The sources whose columns it reads as the row's own. Any but the set's source is looked up.
    sources: frozenset[Key] = frozenset()
    # The row's columns that its history is matched by, and whether any of that history has a time.
    keys: frozenset[str] = frozenset()
    timed: bool = False


def _reads_of(versions: Sequence[Version]) -> Iterator[tuple[Version, list[Read]]]:
    """What each version reads: its inputs, then the columns that decide which rows it sees.

    `versions` must come after their inputs. A column that is read twice keeps the role of its first read.
    """
    known: dict[Key, Version] = {}
    needs: dict[Key, _Needs] = {}
    for version in versions:
        key, reads = version.key, _inputs(version)
        known[key] = version
        if key.kind == "source":
            needs[key] = _Needs(frozenset([key]))
            if link := version.links.get(_KEYS_OF):  # a grid's columns are named after its source's key and time
                reads = _named_columns(events := known[link.key], "key", "time")
                own = {name: events.settings[name] for name in ("key", "time") if name in events.settings}
                known[key] = replace(version, body=version.body | {"settings": own})
        elif version.settings.get("transform") in _HISTORY:
            needs[key], joined = _history_reads(version, needs, known)
            reads += joined
        else:
            needs[key] = _together({needs[link.key] for link in version.links.values()})
            reads += _row_columns(version, needs[key], known) if key.kind == "set" else []
        yield version, reads


def _inputs(version: Version) -> list[Read]:
    roles = _roles_in_set(version) if version.key.kind == "set" else {_OVER: "rows"}
    return [
        (key, part, roles.get(text)) if key.kind == "source" else (key, None, roles.get(text))
        for text, (key, part) in version.links.items()
    ]


def _roles_in_set(version: Version) -> dict[str, str | None]:
    """The role of each of a set's inputs. One that is not in the table decides the rows, as through `where`."""
    settings = version.settings
    return {
        **dict.fromkeys(version.links, "rows"),
        **dict.fromkeys(settings.get("keep", ()), "keep"),
        **dict.fromkeys(settings.get("features", ())),
        settings.get("label", ""): "label",
    }


def _together(needs: set[_Needs]) -> _Needs:
    if len(needs) == 1:
        return needs.pop()
    sources, keys = (s for each in needs for s in each.sources), (key for each in needs for key in each.keys)
    return _Needs(frozenset(sources), frozenset(keys), any(each.timed for each in needs))


def _history_reads(
    version: Version, needs: Mapping[Key, _Needs], known: Mapping[Key, Version]
) -> tuple[_Needs, list[Read]]:
    """What a lookup, an aggregate or an outcome needs of the rows that ask it, and what it reads of its source."""
    settings, links = version.settings, version.links

    def needs_of(names: Iterable[str]) -> set[_Needs]:
        return {needs[links[name].key] for name in names if name in links}

    inputs = [settings["input"]] if isinstance(settings["input"], str) else settings["input"]
    source = min(_together(needs_of([_OVER]) or needs_of(inputs) or needs_of(links)).sources)
    pairs = _key_pairs(settings.get("by") or known[source].settings.get("key", ()))
    filters = [*_references(settings.get("where")), *settings.get("per", ())]
    # A name is a column of the source, unless it links to a feature. That feature is worked out for the source's rows.
    reads = _join(
        known[source], [name for name in pairs if name not in links], is_lookup=settings["transform"] == "lookup"
    )
    reads += [(source, name.removeprefix(f"{source.name}."), "where") for name in filters if name not in links]
    reads += _joins_of(known[source], _together(needs_of([*inputs, *pairs, *filters])), known)
    keys = frozenset(name for name in pairs.values() if name not in links)
    return _together({_Needs(keys=keys, timed="time" in known[source].settings), *needs_of(pairs.values())}), reads


def _row_columns(version: Version, need: _Needs, known: Mapping[Key, Version]) -> list[Read]:
    """The columns by which a set's rows are chosen, joined to other sources, and split."""
    own = known[next(key for key, part in version.links.values() if key.kind == "source" and part is None)]
    settings = version.settings
    by_time = settings["split"].get("method") == "time" if "split" in settings else "label" in settings
    looked_up = frozenset(key for key in need.sources if key.name != settings.get("acts_as"))
    reads = _joins_of(own, _Needs(looked_up, need.keys, need.timed or by_time), known)
    if "acts_as" in settings:
        reads += [(own.key, name, None) for name in _columns_read(version, settings["acts_as"], known)]
    return reads + (_named_columns(own, "id", "deleted", "available") if own.settings.get("id") else [])


def _joins_of(rows: Version, need: _Needs, known: Mapping[Key, Version]) -> list[Read]:
    """The columns, on both sides, by which the rows of a source get what `need` asks for."""
    keys, timed, reads = set(need.keys), need.timed, []
    for other in (known[key] for key in sorted(need.sources - {rows.key})):
        pairs = _key_pairs(other.settings.get("key", ()))
        reads += _join(other, pairs, is_lookup=True)
        keys, timed = keys | set(pairs), timed or "time" in other.settings
    return [
        *reads,
        *((rows.key, name, "key") for name in sorted(keys)),
        *(_named_columns(rows, "time") if timed else ()),
    ]


def _columns_read(version: Version, source: str, known: Mapping[Key, Version]) -> list[str]:
    """The columns of a source that a set and its features read outside any history."""
    pending, seen, names = [version], set[Key](), set[str]()
    while pending:
        for key, part in pending.pop().links.values():
            if key.kind == "source":
                names.update([part] if part and key.name == source else ())
            elif key not in seen and known[key].settings["transform"] not in _HISTORY:
                seen.add(key)
                pending.append(known[key])
    return sorted(names)


def _key_pairs(by: str | Sequence[str] | dict[str, str]) -> dict[str, str]:
    return by if isinstance(by, dict) else {name: name for name in ([by] if isinstance(by, str) else by)}


def _join(source: Version, keys: Iterable[str], *, is_lookup: bool) -> list[Read]:
    """The columns that decide which of a source's rows a join sees."""
    roles = ["time", "available", "id", "deleted", *(["valid_to"] if is_lookup else [])]
    return [*((source.key, name, "key") for name in keys), *_named_columns(source, *roles)]


def _named_columns(source: Version, *settings: str) -> list[Read]:
    """The columns that some of a source's settings name. Each setting is its columns' role."""
    return [(source.key, name, role) for role in settings for name in _key_pairs(source.settings.get(role) or ())]


def _references(formula: str | None) -> list[str]:
    if not formula:
        return []
    from featurestore.expr.formula import Formula

    return list(Formula(formula).references)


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


# A graph as text: a tree for people, and Mermaid and DOT for programs that draw.


def tree(graph: Graph) -> str:
    """An indented tree. Each node's branches are shown once, so it has at most a line for each edge."""
    steps, shown, lines = graph.steps(), set(), []

    def add(id: str, role: str | None, branch: str, indent: str) -> None:
        node = graph.nodes[id]
        # A column's line already names its source.
        following = [] if node["kind"] == "column" and graph.direction == "upstream" else steps.get(id, [])
        is_repeat = bool(following) and id in shown
        notes = ", ".join(filter(None, [_note(node), role and f"as {role}", "see above" if is_repeat else None]))
        lines.append(f"{branch}{_one_line(node['label'])}  ({notes})")
        shown.add(id)
        for position, step in enumerate([] if is_repeat else following, 1):
            is_last = position == len(following)
            add(*step, indent + ("└── " if is_last else "├── "), indent + ("    " if is_last else "│   "))

    for root in graph.roots:
        add(root, None, "", "")
    return "\n".join(lines)


def mermaid(graph: Graph) -> str:
    ids, lines = _numbered(graph), ["flowchart LR"]
    for id, node in graph.nodes.items():
        text = f'"{_mermaid_text(node["label"])}<br>{_mermaid_text(_note(node))}"'
        lines.append(f"  {ids[id]}{_MERMAID_SHAPES.get(node['kind'], '[{}]').format(text)}")
    lines += [f"  {ids[a]} {f'-.->|{role}|' if role else '-->'} {ids[b]}" for (a, b), role in graph.edges.items()]
    return "\n".join(lines)


def dot(graph: Graph) -> str:
    ids, lines = _numbered(graph), ["digraph lineage {", "  rankdir=LR;"]
    for id, node in graph.nodes.items():
        text = f"{_dot_text(node['label'])}\\n{_dot_text(_note(node))}"
        lines.append(f'  {ids[id]} [label="{text}", shape={_DOT_SHAPES.get(node["kind"], "box")}];')
    for (start, end), role in graph.edges.items():
        style = f' [label="{role}", style=dashed]' if role else ""
        lines.append(f"  {ids[start]} -> {ids[end]}{style};")
    return "\n".join([*lines, "}"])


def _note(node: Node) -> str:
    match node["kind"]:
        case "column":
            return f"column of {node['source']}"
        case "output":
            return f"column of build {node['build']}"
        case "feature":
            return str(node["transform"]) + (", leak allowed" if node["allow_leak"] else "")
        case "build":
            return "deleted build" if node.get("deleted") else f"build of {node['created_at'][:10]}"
    return str(node["kind"])


def _numbered(graph: Graph) -> dict[str, str]:
    """A plain id for each node, so that users' names appear only in quoted labels."""
    return {id: f"n{number}" for number, id in enumerate(graph.nodes)}


def _one_line(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _mermaid_text(text: str) -> str:
    """A label is read as HTML and as Markdown, so all but plain characters are written by their numbers."""
    return re.sub(r"[^\w .,@/-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", _one_line(text))


def _dot_text(text: str) -> str:
    return _one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


_FORMATS = {"json": Graph.to_json, "tree": tree, "mermaid": mermaid, "dot": dot}
