"""Gathering definitions from files, folders, dicts and Python objects."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from featurestore.definitions.objects import Definition, Feature, Source, TrainingSet
from featurestore.definitions.validation import SettingError
from featurestore.definitions.yaml_file import Document, read_yaml
from featurestore.errors import DefinitionError, listed, suggest

Definitions: TypeAlias = "str | os.PathLike[str] | Definition | Mapping[str, Any] | Iterable[Definitions]"
SECTIONS: dict[str, type[Definition]] = {"sources": Source, "features": Feature, "training_sets": TrainingSet}


def load(given: Definitions) -> list[Definition]:
    """Every definition in `given`. A name may be defined once for each kind."""
    found: dict[tuple[str, str], Definition] = {}
    for definition in _gather(given):
        first = found.setdefault((definition.kind, definition.name), definition)
        if first is not definition and not (first.place and first.place == definition.place):
            also = f", first at {first.place.removesuffix(': ')}" if first.place else ""
            raise DefinitionError(f"{definition.subject} is defined twice{also}.")
    if not found:
        parts = given if isinstance(given, list | tuple) else [given]
        paths = listed(part for part in parts if isinstance(part, str | os.PathLike))
        raise DefinitionError(
            f"there is nothing to register{paths and f' in {paths}'}. A definition file has {', '.join(SECTIONS)}."
        )
    return list(found.values())


def _gather(given: Definitions) -> Iterator[Definition]:
    if isinstance(given, Definition):
        yield given
    elif isinstance(given, Mapping):
        yield from from_document(Document(given, "", {}), Path.cwd())
    elif isinstance(given, str | os.PathLike):
        for path in _files(Path(given)):
            for document in read_yaml(path):
                yield from from_document(document, path.resolve().parent)
    elif isinstance(given, Iterable):
        for item in given:
            yield from _gather(item)
    else:
        raise DefinitionError(f"cannot register {given!r}. Give a path, a Source, a Feature or a TrainingSet.")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.iterdir() if not file.name.startswith("."))
    return sorted(file for file in visible if file.suffix.lower() in (".yaml", ".yml"))


def from_document(document: Document, folder: Path) -> Iterator[Definition]:
    def place(*steps: str | int) -> str:
        return document.place(steps) if document.name else ""

    def mapping(value: Any, what: str, *steps: str) -> Mapping[str, Any]:
        if not isinstance(value, Mapping | None):
            raise DefinitionError(f"{place(*steps)}{what} must hold `key: value` pairs, not {repr(value)[:60]}.")
        return {str(key): item for key, item in (value or {}).items()}

    for section, entries in mapping(document.value, "a definition file").items():
        if section not in SECTIONS:
            raise DefinitionError(f"{place(section)}unknown key '{section}'.{suggest(section, SECTIONS)}")
        for name, settings in mapping(entries, f"`{section}`", section).items():
            try:
                definition = SECTIONS[section](name, **mapping(settings, f"'{name}'", section, name))
            except SettingError as error:
                raise DefinitionError(f"{place(section, name, *error.steps)}{error}") from None
            definition.folder, definition.place = folder, place(section, name)
            yield definition
