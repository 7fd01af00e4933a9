"""How results look in a notebook and at a prompt: a short text, and HTML in which users' text stays text."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, TypeVar

from featurestore.errors import counted

T = TypeVar("T")

MOST_ROWS, MOST_COLUMNS = 20, 14
_MOST_ITEMS, _MOST_CHARACTERS = 6, 100


class Shown:
    """A result that shows its entries or attributes, cut short. The object itself still holds them all."""

    __slots__ = ()

    def _fields(self) -> Mapping[str, Any]:
        fields = self if isinstance(self, Mapping) else vars(self)
        return {name: value for name, value in fields.items() if not _is_empty(value)}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={brief(each)}' for name, each in self._fields().items())})"

    def _repr_html_(self) -> str:
        return fields_html(type(self).__name__, self._fields())


class Listing(list[T]):
    """A list of results that shows as a table."""

    def __repr__(self) -> str:
        more = [f"… and {len(self) - MOST_ROWS:,} more"] if len(self) > MOST_ROWS else []
        return "[" + ",\n ".join([*map(repr, self[:MOST_ROWS]), *more]) + "]"

    def _repr_html_(self) -> str:
        return table_html([*map(_record, self[:MOST_ROWS])], len(self))


def brief(value: Any) -> str:
    """Any value as one short line."""
    if _are_records(value):
        return f"[{counted(len(value), 'item')}]"
    if isinstance(value, Mapping):
        return "{" + _some((f"{brief(key)}: {brief(each)}" for key, each in value.items()), len(value)) + "}"
    if isinstance(value, list | tuple):
        return f"[{_some(map(brief, value), len(value))}]"
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 1]}…"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def text_html(text: str) -> str:
    """A notebook would read what lies between two dollar signs as mathematics, so those are set apart too."""
    return escape(text).replace("$", "<span>$</span>")


def fields_html(title: str, fields: Mapping[str, Any]) -> str:
    """A line for each field, and then a table for each that is a list of records."""
    tables = {name: value for name, value in fields.items() if _are_records(value)}
    lines = [_cell("th", name) + _cell("td", value) for name, value in fields.items() if name not in tables]
    parts = [f"<p><b>{text_html(title)}</b></p>", _table(lines)]
    for name, rows in tables.items():
        parts += [f"<p>{text_html(name)}</p>", table_html([*map(_record, rows[:MOST_ROWS])], len(rows))]
    return f"<div>{''.join(parts)}</div>"


def table_html(first: Sequence[Mapping[str, Any]], count: int, width: int = 0) -> str:
    """The `first` of `count` rows, without their empty columns. `width` counts the columns if those hold only some."""
    names = [*dict.fromkeys(name for row in first for name, value in row.items() if not _is_empty(value))]
    shown = names[:MOST_COLUMNS]
    lines = ["".join(_cell("td", row.get(name)) for name in shown) for row in first]
    cuts = [(len(first), count, "rows"), (len(shown), width or len(names), "columns")]
    note = " ".join(f"The first {some} of {whole:,} {what}." for some, whole, what in cuts if some < whole)
    return _table(["".join(_cell("th", name) for name in shown), *lines]) + f"<p><small>{note}</small></p>" * bool(note)


def _table(lines: Sequence[str]) -> str:
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _cell(tag: str, value: Any) -> str:
    side = "right" if type(value) in (int, float) else "left"
    text = "" if _is_empty(value) else text_html(brief(value))
    return f'<{tag} style="text-align: {side}; white-space: nowrap">{text}</{tag}>'


def _some(texts: Iterable[str], count: int) -> str:
    first = [text for text, _ in zip(texts, range(_MOST_ITEMS), strict=False)]
    return ", ".join(first) + (f", … {count - len(first):,} more" if count > len(first) else "")


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | Mapping) and not value)


def _are_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping | Shown)


def _record(item: Any) -> Mapping[str, Any]:
    """A row of a table. A hash is cut to the length by which commands show it."""
    fields = item if isinstance(item, Mapping) else vars(item)
    return {name: each[:12] if name in ("hash", "chain") and each else each for name, each in fields.items()}
