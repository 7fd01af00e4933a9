"""A lineage graph, and its forms: JSON, a tree for people, and Mermaid and DOT for programs that draw."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from featurestore.results import Lineage

Direction = Literal["upstream", "downstream"]
# Each has `id`, `kind`, `name` and `label`. The kinds are source, column, feature, set, build, run and model,
# and output for one column of a build's table.
Node = dict[str, Any]
_MERMAID_SHAPES = {"source": "[({})]", "column": "([{}])", "set": "[[{}]]", "run": "({})", "model": "{{{{{}}}}}"}
_DOT_SHAPES = {"source": "cylinder", "column": "ellipse", "set": "box3d", "build": "folder", "model": "hexagon"}


@dataclass
class LineageGraph:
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

    def walked(self, roots: Iterable[str], direction: Direction) -> "LineageGraph":
        """The part that can be reached from `roots`."""
        part = LineageGraph(direction, list(roots), self.nodes, self.edges)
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


def tree(graph: LineageGraph) -> str:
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


def mermaid(graph: LineageGraph) -> str:
    ids, lines = _numbered(graph), ["flowchart LR"]
    for id, node in graph.nodes.items():
        text = f'"{_mermaid_text(node["label"])}<br>{_mermaid_text(_note(node))}"'
        lines.append(f"  {ids[id]}{_MERMAID_SHAPES.get(node['kind'], '[{}]').format(text)}")
    lines += [f"  {ids[a]} {f'-.->|{role}|' if role else '-->'} {ids[b]}" for (a, b), role in graph.edges.items()]
    return "\n".join(lines)


def dot(graph: LineageGraph) -> str:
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


def _numbered(graph: LineageGraph) -> dict[str, str]:
    """A plain id for each node, so that users' names appear only in quoted labels."""
    return {id: f"n{number}" for number, id in enumerate(graph.nodes)}


def _one_line(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _mermaid_text(text: str) -> str:
    """A label is read as HTML and as Markdown, so all but plain characters are written by their numbers."""
    return re.sub(r"[^\w .,@/-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", _one_line(text))


def _dot_text(text: str) -> str:
    return _one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


FORMATS = {"json": LineageGraph.to_json, "tree": tree, "mermaid": mermaid, "dot": dot}
