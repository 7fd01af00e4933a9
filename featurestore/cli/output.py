"""Printing results to stdout, and messages to stderr.

Tables are laid out here because rich takes over a second for a few thousand rows.
"""

import dataclasses
import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

from featurestore.cli.text import cell, safe

_GAP = "  "
_NARROWEST = 20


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
            return vars(item)
        return item.isoformat() if hasattr(item, "isoformat") else str(item)

    # Only the compact form is encoded in C, which a program that reads thousands of events will notice.
    print_line(json.dumps(value, default=plain, indent=2 if sys.stdout.isatty() else None))


def print_heading(text: str) -> None:
    print_line(click.style(safe(text), bold=True))


def print_fields(fields: Mapping[str, Any], indent: str = "") -> None:
    """Names and values, one pair a line. Empty values are left out."""
    shown = {safe(name): text for name, value in fields.items() if (text := cell(value))}
    width = max(map(len, shown), default=0)
    for name, text in shown.items():
        print_line(f"{indent}{click.style(name.ljust(width), dim=True)}{_GAP}{text}")


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[Any]], indent: str = "", *, keep_empty: bool = False
) -> None:
    """Numbers go to the right. Empty columns are left out, and on a terminal the widest are cut to fit."""
    columns = []
    for header, *values in zip(headers, *rows, strict=True):
        texts = [safe(header), *map(cell, values)]
        if keep_empty or any(texts[1:]):
            columns.append((texts, all(value is None or type(value) in (int, float) for value in values)))
    widths = _fit([max(map(len, texts)) for texts, _ in columns], len(indent))
    padded = [
        [_cut(text, width).rjust(width) if is_number else _cut(text, width).ljust(width) for text in texts]
        for (texts, is_number), width in zip(columns, widths, strict=True)
    ]
    if lines := [indent + _GAP.join(cells).rstrip() for cells in zip(*padded, strict=True)]:
        print_line("\n".join([click.style(lines[0], bold=True), *lines[1:]]))


def _fit(widths: list[int], indent: int) -> list[int]:
    if not sys.stdout.isatty():
        return widths
    room, most = shutil.get_terminal_size().columns - indent - len(_GAP) * (len(widths) - 1), max(widths, default=0)
    most = min(most, room)
    while most > _NARROWEST and sum(min(width, most) for width in widths) > room:
        most -= 1
    return [min(width, max(most, _NARROWEST)) for width in widths]


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def _clear_progress() -> None:
    click.get_current_context().find_root().obj.clear()
