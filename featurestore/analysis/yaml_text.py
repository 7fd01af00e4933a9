"""Writing definitions as YAML text, with the comments and layout that a person would give them."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

WIDTH = 116


def flow(value: Any, space: str = " ") -> str:
    """A value on one line, with `space` after each comma."""
    match value:
        case Mapping():
            return "{" + f",{space}".join(f"{flow(key)}: {flow(item, space)}" for key, item in value.items()) + "}"
        case list() | tuple():
            return "[" + f",{space}".join(flow(item, space) for item in value) + "]"
        case str():
            return _text(value)
    return "null" if value is None else str(value).lower()


def entry(name: str, value: Any, indent: str) -> list[str]:
    """The lines of `name: value`, which break only after a comma."""
    first, *pieces = flow(value, "\n").split("\n")
    lines = [f"{indent}{flow(name)}: {first}"]
    for piece in pieces:
        if len(lines[-1]) + len(piece) < WIDTH:
            lines[-1] += f" {piece}"
        else:
            lines.append(f"{indent}    {piece}")
    return lines


def comment(text: str, indent: str = "") -> list[str]:
    """The lines of a comment. Names and values come from the data, so nothing in them may end it."""
    return textwrap.wrap(
        _visible(text), WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ", break_on_hyphens=False
    )


def _text(text: str) -> str:
    if re.fullmatch(r"(\.\./|/)*[^\W\d_][\w./-]*|[0-9]+[dhms]", text) and text.lower() not in ("true", "false", "null"):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return '"' + _visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _visible(text: str) -> str:
    """Python's escapes are also YAML's."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
