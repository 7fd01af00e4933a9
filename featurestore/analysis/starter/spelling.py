"""Writing YAML by hand, for its comments and layout, in such a way that any text stays text."""

import re
import textwrap
from collections.abc import Mapping
from typing import Any

WIDTH = 116


def flow(value: Any) -> str:
    """A value on one line."""
    match value:
        case Mapping():
            return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
        case list():
            return f"[{', '.join(map(flow, value))}]"
        case str():
            return _text(value)
    return str(value).lower()


def comment(text: str, indent: str = "") -> list[str]:
    """The lines of a comment."""
    return textwrap.wrap(
        _visible(text), WIDTH, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ", break_on_hyphens=False
    )


def _text(text: str) -> str:
    if re.fullmatch(r"(\.\./|/)*[^\W\d_][\w./-]*", text) and text.lower() not in ("true", "false", "null"):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return '"' + _visible(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _visible(text: str) -> str:
    """Python's escapes are also YAML's."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
