"""Selectors, which stand for several of a source's columns: `homes.*`, `homes.Bsmt*` or `{source: homes, ...}`.

A definition keeps them as they were written. Its version holds the columns that they picked when it was registered.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from featurestore.definitions.source import Names, SourceSettings
from featurestore.definitions.validation import StrictModel, as_list
from featurestore.errors import DefinitionError, listed
from featurestore.expr.nodes import TEMPORAL, Type
from featurestore.names import ColumnNames, fold

Family = Literal["number", "string", "bool", "time"]
_TYPES: dict[Family, Sequence[Type]] = {
    "number": ("int", "float"),
    "string": ("string",),
    "bool": ("bool",),
    "time": TEMPORAL,
}
_COLUMNS_SHOWN = 40


class Selector(StrictModel):
    """Some of a source's columns, in `input` or a set's `features`. Its key, id and times are never among them."""

    source: str = Field(description="The source whose columns are picked.")
    match: str = Field("*", description="A pattern for their names, in which `*` stands for any text.")
    type: Annotated[tuple[Family, ...], BeforeValidator(as_list)] = Field(
        (), description="Only columns of this type, or of these."
    )
    excepted: Names = Field((), alias="except", description="Names or patterns to leave out.")

    def __str__(self) -> str:
        conditions = [f" of type {' or '.join(self.type)}" * bool(self.type)]
        conditions += [f" except {listed(self.excepted)}" * bool(self.excepted)]
        return f"{self.source}.{self.match}{''.join(conditions)}"

    def pick(self, columns: Mapping[str, Type], settings: SourceSettings, skipped: Collection[str] = ()) -> list[str]:
        """The names that it picks among its source's `columns`, in their order. `skipped` holds folded names."""
        names = ColumnNames(columns, f"`except`: source '{self.source}'")
        excepted = {name for text in self.excepted for name in _named(text, names)}
        types = {type for family in self.type for type in _TYPES[family]}
        fitting = [
            name
            for name in _matching(self.match, columns)
            if name not in excepted and (not types or columns[name] in types)
        ]
        roles = (*settings.key, *settings.id, settings.time, settings.available, settings.valid_to, settings.deleted)
        never = {*skipped, *(fold(name) for name in roles if name)}
        if picked := [name for name in fitting if fold(name) not in never]:
            return picked
        why = f" It skips {listed(fitting)}, which the source or the set has another use for." if fitting else ""
        has = listed((f"{name} ({type})" for name, type in columns.items()), _COLUMNS_SHOWN)
        raise DefinitionError(f"the selector {self} picks no column.{why} Source '{self.source}' has {has}.")


# References and selectors, as `input` and a set's `features` take them.
Choices = Annotated[tuple[str | Selector, ...], BeforeValidator(as_list)]


def _named(text: str, names: ColumnNames) -> list[str]:
    """A misspelled name is refused, or the column that it was meant to keep out would be let in."""
    return _matching(text, names) if "*" in text and text not in names else [names.find(text)]


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    first, *rest = map(re.escape, fold(pattern).split("*"))
    # Atomic groups, so that a pattern of many stars cannot take exponential time.
    middle, last = "".join(f"(?>.*?{part})" for part in rest[:-1]), f".*{rest[-1]}" if rest else ""
    compiled = re.compile(first + middle + last, re.DOTALL)
    return [name for name in names if compiled.fullmatch(fold(name))]
