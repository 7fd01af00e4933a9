"""Values as text for a terminal."""

import re
from collections.abc import Mapping
from typing import Any

# Control characters, and those that reorder text, could make a terminal show something other than what is there.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str, *, lines: bool = False) -> str:
    """`text` with its control characters spelled out. With `lines`, line breaks stay."""
    return _CONTROLS.sub(lambda found: "\n" if lines and found[0] == "\n" else ascii(found[0])[1:-1], text)


def cell(value: Any) -> str:
    """Any value, on one line."""
    match value:
        case None:
            return ""
        case bool():
            return "true" if value else "false"
        case float():
            return f"{value:.6g}"
        case Mapping():
            return ", ".join(f"{cell(key)}: {_nested(item)}" for key, item in value.items())
        case list() | tuple():
            return ", ".join(map(_nested, value))
    return safe(str(value))


def when(time: str) -> str:
    """A stored time, to the second, in UTC."""
    return time[:19].replace("T", " ")


def sizes(rows: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in rows.items())


def _nested(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{cell(value)}}}"
    return f"[{cell(value)}]" if isinstance(value, list | tuple) else "null" if value is None else cell(value)
