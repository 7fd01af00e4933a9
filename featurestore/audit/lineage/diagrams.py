"""A graph as text: a tree for people, and Mermaid and DOT for programs that draw."""

import re

from featurestore.audit.lineage.graph import Graph, Node

_MERMAID_SHAPES = {"source": "[({})]", "column": "([{}])", "set": "[[{}]]", "run": "({})", "model": "{{{{{}}}}}"}
_DOT_SHAPES = {"source": "cylinder", "column": "ellipse", "set": "box3d", "build": "folder", "model": "hexagon"}


def tree(graph: Graph) -> str:
    """What hangs from a node is shown once, so the tree has at most a line for each edge."""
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
        case "feature":
            return str(node["transform"]) + (", leak allowed" if node["allow_leak"] else "")
        case "build":
            return "deleted build" if node.get("deleted") else f"build of {node['created_at'][:10]}"
    return str(node["kind"])


def _numbered(graph: Graph) -> dict[str, str]:
    """Users' names appear only in quoted labels."""
    return {id: f"n{number}" for number, id in enumerate(graph.nodes)}


def _one_line(text: str) -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _mermaid_text(text: str) -> str:
    """A label is read as HTML and as Markdown, so all but plain characters are written by their numbers."""
    return re.sub(r"[^\w .,@/-]|(?<![^\W_])_|_(?![^\W_])", lambda found: f"#{ord(found[0])};", _one_line(text))


def _dot_text(text: str) -> str:
    return _one_line(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
