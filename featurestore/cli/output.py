"""Values as text that is safe on a terminal. Results go to stdout, and messages to stderr.

Tables are laid out here because rich takes over a second for a few thousand rows.
"""

import dataclasses
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

_GAP = "  "
_NARROWEST = 20
_MOST_LINES = 60
# A time, a hash or a number.
_WHOLE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:.+Z-]+)?|\b[0-9a-f]{8,}\b|-?\d+([.,]\d+)*(e[+-]?\d+)?%?")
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


def percent(share: float) -> str:
    """A share that is small but not zero never reads as 0.0%."""
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _nested(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{cell(value)}}}"
    return f"[{cell(value)}]" if isinstance(value, list | tuple) else "null" if value is None else cell(value)


def print_line(text: str = "") -> None:
    """Print text that is already `safe`."""
    _clear_progress()
    click.echo(text)


def say(message: str) -> None:
    """A message that is not part of the result."""
    _clear_progress()
    click.echo(safe(message, lines=True), err=True)


def print_json(value: Any) -> None:
    def plain(item: Any) -> Any:
        if dataclasses.is_dataclass(item):
            return {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
        return item.isoformat() if hasattr(item, "isoformat") else str(item)

    # Only the compact form is encoded in C, which a program that reads thousands of events will notice.
    print_line(json.dumps(value, default=plain, indent=2 if sys.stdout.isatty() else None))


def print_heading(text: str) -> None:
    print_line(click.style(safe(text), bold=True))


def print_section(title: str) -> None:
    print_line()
    print_heading(title)


def print_fields(fields: Mapping[str, Any], indent: str = "") -> None:
    """Names and values, one pair a line. Empty values are left out."""
    shown = {safe(name): text for name, value in fields.items() if (text := cell(value))}
    width = max(map(len, shown), default=0)
    for name, text in shown.items():
        print_line(f"{indent}{click.style(name.ljust(width), dim=True)}{_GAP}{text}")


def abridged(rows: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
    """The rows of a table with a line for each column of a set. Of very many, the first and the last: the label's."""
    if len(rows) <= _MOST_LINES:
        return rows
    head, tail = rows[: _MOST_LINES - 10], rows[-5:]
    return [*head, [f"… {len(rows) - len(head) - len(tail):,} more", *[None] * (len(rows[0]) - 1)], *tail]


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "", *, keep_empty: bool = False
) -> None:
    """Numbers go to the right. Empty columns are left out.

    On a terminal, long text is cut to fit. If that is not enough, each row becomes a block of lines.
    """
    columns = []
    for header, *values in zip(headers, *rows, strict=True):
        texts = [safe(header), *map(cell, values)]
        if keep_empty or any(texts[1:]):
            columns.append((texts, all(value is None or type(value) in (int, float) for value in values)))
    if (widths := _fit([texts for texts, _ in columns], len(indent))) is None:
        _print_blocks([texts for texts, _ in columns], indent)
        return
    padded = [
        [_cut(text, width).rjust(width) if is_number else _cut(text, width).ljust(width) for text in texts]
        for (texts, is_number), width in zip(columns, widths, strict=True)
    ]
    if lines := [indent + _GAP.join(cells).rstrip() for cells in zip(*padded, strict=True)]:
        print_line("\n".join([click.style(lines[0], bold=True), *lines[1:]]))


def _fit(columns: Sequence[Sequence[str]], indent: int) -> list[int] | None:
    """The width of each column, or None if they cannot share a line of the terminal."""
    widths = [max(map(len, texts)) for texts in columns]
    if not sys.stdout.isatty():
        return widths
    room = shutil.get_terminal_size().columns - indent - len(_GAP) * (len(widths) - 1)
    are_whole = [any(map(_WHOLE.fullmatch, texts)) for texts in columns]
    for most in range(max(room, _NARROWEST), _NARROWEST - 1, -1):
        fitted = [width if is_whole else min(width, most) for width, is_whole in zip(widths, are_whole, strict=True)]
        if sum(fitted) <= room:
            return fitted
    return None


def _cut(text: str, width: int) -> str:
    """Part of a number, a hash or a time would read as another, so one that does not fit goes whole."""
    if len(text) <= width:
        return text
    end = width - 1
    return text[: next((each.start() for each in _WHOLE.finditer(text) if each.start() < end < each.end()), end)] + "…"


def _print_blocks(columns: Sequence[Sequence[str]], indent: str) -> None:
    """Each row as lines of a name and a value."""
    names, *rows = zip(*columns, strict=True)
    room = shutil.get_terminal_size().columns
    width = min(max(map(len, names)), room // 2)
    margin = indent + " " * width + _GAP
    wrapper = textwrap.TextWrapper(max(room - len(margin), 1), break_on_hyphens=False)

    def field(name: str, text: str) -> str:
        label = click.style(_cut(name, width).ljust(width), dim=True)
        return indent + label + _GAP + f"\n{margin}".join(wrapper.wrap(text))

    blocks = ("\n".join(field(name, text) for name, text in zip(names, row, strict=True) if text) for row in rows)
    print_line("\n\n".join(blocks))


def _clear_progress() -> None:
    click.get_current_context().find_root().obj.clear()
