"""What the names in a definition refer to."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from featurestore.errors import DefinitionError, suggest
from featurestore.names import ColumnNames


class Reference(NamedTuple):
    """`source.part`, or `feature[_part][@pin]`."""

    is_column: bool
    name: str
    part: str | None
    pin: str | None = None


class Namespace:
    """The names of today's sources and features."""

    def __init__(self, sources: Collection[str], features: Collection[str]) -> None:
        self._sources = sources
        self._features = features

    def read(self, text: str) -> Reference:
        """A reference in a feature, or among a set's features."""
        source, dot, column = text.partition(".")
        if dot and source in self._sources:
            return Reference(True, source, column)
        if feature := next(self._features_named(text), None):
            return feature
        if dot:
            raise DefinitionError(f"there is no source '{source}'.{suggest(source, self._sources)}")
        raise self.no_feature(text)

    def read_in_set(self, text: str, source: str, columns: ColumnNames, gives: Callable[[str, str], bool]) -> Reference:
        """A reference in which a bare name can also be a column of the set's source.

        `gives` tells whether a feature is known to have an output with some suffix.
        """
        if text in columns:
            if any(
                not each.pin and (not each.part or gives(each.name, each.part)) for each in self._features_named(text)
            ):
                raise DefinitionError(
                    f"'{text}' is both a feature and a column of '{source}'. "
                    f"Write {source}.{text} for the column, or give the feature another name."
                )
            return Reference(True, source, text)
        if "." in text or any(self._features_named(text)):
            return self.read(text)
        options = [*columns, *self._features]
        raise DefinitionError(f"'{text}' is neither a column of '{source}' nor a feature.{suggest(text, options)}")

    def no_feature(self, text: str) -> DefinitionError:
        nearest = suggest(text, self._features)
        hint = nearest if "Did you mean" in nearest else " A column is written source.column."
        return DefinitionError(f"there is no feature '{text}'.{hint}")

    def _features_named(self, text: str) -> Iterator[Reference]:
        """The features that `text` could be, or be one column of, the longest name first."""
        pinned = re.fullmatch(r"(.+)@([0-9a-f]+)", text)
        name, pin = pinned.groups() if pinned else (text, None)
        if name in self._features:
            yield Reference(False, name, None, pin)
        for end in range(len(name) - 1, 0, -1):
            if name[end] == "_" and name[:end] in self._features:
                yield Reference(False, name[:end], name[end + 1 :], pin)
