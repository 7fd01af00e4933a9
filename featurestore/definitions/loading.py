"""Gathering definitions from YAML files, folders, dicts and Python objects."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from featurestore import limits
from featurestore.definitions.objects import Definition, Feature, Source, TrainingSet
from featurestore.definitions.validation import SettingError, SettingPath
from featurestore.errors import DefinitionError, listed, suggest


@dataclass(frozen=True)
class Document:
    value: Any
    name: str
    lines: dict[SettingPath, int]

    def place(self, steps: SettingPath) -> str:
        """`file:line: ` for the key that `steps` lead to, or for the nearest above it."""
        known = (self.lines[steps[:length]] for length in range(len(steps), 0, -1) if steps[:length] in self.lines)
        return f"{self.name}:{next(known, 1)}: "


def read_yaml(path: Path) -> list[Document]:
    try:
        with path.open("rb") as file:
            content = file.read(limits.DEFINITION_BYTES + 1)
    except OSError as error:
        raise DefinitionError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > limits.DEFINITION_BYTES:
        raise DefinitionError(f"{path} is over the limit of {limits.DEFINITION_BYTES:,} bytes. Split it into several.")
    return parse_yaml(content, str(path))


def parse_yaml(content: bytes, name: str) -> list[Document]:
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = limits.DEFINITION_DEPTH
    try:
        with warnings.catch_warnings(action="ignore"):
            nodes, size = list(yaml.compose_all(content)), _Size(name)
            indexed = [(node, _index(node, name, size)) for node in nodes]
            return [Document(yaml.constructor.construct_document(node), name, lines) for node, lines in indexed]
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise DefinitionError(f"{name}:{line}: not valid YAML: {_explain(error)}") from None
    except YAMLError as error:
        raise DefinitionError(f"{name} is not YAML text. Save it as UTF-8. ({str(error).splitlines()[0]})") from None
    except (ValueError, TypeError, KeyError, IndexError, AssertionError, OverflowError) as error:
        # The parser lets these through for a bad date, number, tag, key or directive.
        raise DefinitionError(f"{name}: not valid YAML: {error}. Put the value in quotes if it is text.") from None


def _explain(error: MarkedYAMLError) -> str:
    problem = str(error.problem or error.context)
    if "'\\t'" in problem:
        return "it is indented with a tab. Use spaces."
    if "depth" in problem:
        return f"it is nested past the limit of {limits.DEFINITION_DEPTH} levels."
    if "escape" in problem:
        return f"{problem}. Put text that holds a backslash in single quotes."
    return f"{problem}{f', {error.context}' if error.context and error.problem else ''}."


@dataclass
class _Size:
    """How much a file holds, over all its documents, once its aliases are expanded."""

    name: str
    values: int = 0
    characters: int = 0

    def add(self, value: Node, key: str = "") -> None:
        self.values += 1
        self.characters += len(key) + (len(value.value) if isinstance(value, ScalarNode) else 0)
        for count, limit, what in (
            (self.values, limits.DEFINITION_VALUES, "values"),
            (self.characters, limits.DEFINITION_CHARACTERS, "characters"),
        ):
            if count > limit:
                raise DefinitionError(f"{self.name} holds over {limit:,} {what} once its aliases are expanded.")


def _index(root: Node, name: str, size: _Size) -> dict[SettingPath, int]:
    """The line of each key. Aliases are followed, so that their expansion is measured before it is built."""
    lines: dict[SettingPath, int] = {}
    pending: list[tuple[SettingPath, Node]] = [((), root)]
    while pending:
        steps, node = pending.pop()
        if len(steps) > limits.DEFINITION_DEPTH:
            raise DefinitionError(f"{name}: its aliases nest past the limit of {limits.DEFINITION_DEPTH} levels.")
        if isinstance(node, SequenceNode):
            for position, item in enumerate(node.value):
                size.add(item)
                pending.append(((*steps, position), item))
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise DefinitionError(f"{name}:{line}: a key must be a single value.")
                if (path := (*steps, key.value)) in lines:
                    raise DefinitionError(f"{name}:{line}: duplicate key '{key.value}', first on line {lines[path]}.")
                size.add(value, key.value)
                lines[path] = line
                pending.append((path, value))
    return lines


@runtime_checkable
class Defining(Protocol):
    """Something that can say what defines it, such as a tuned transformer."""

    def definitions(self) -> list[Definition]: ...


Definitions: TypeAlias = "str | os.PathLike[str] | Definition | Defining | Mapping[str, Any] | Iterable[Definitions]"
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
    elif isinstance(given, Defining):
        yield from given.definitions()
    elif isinstance(given, Mapping):
        yield from from_document(Document(given, "", {}), None)
    elif isinstance(given, str | os.PathLike):
        for path in _files(Path(given)):
            for document in read_yaml(path):
                yield from from_document(document, path.resolve())
    elif isinstance(given, Iterable):
        for item in given:
            yield from _gather(item)
    else:
        raise DefinitionError(f"cannot register {given!r}. Give a path, a Source, a Feature or a TrainingSet.")


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.iterdir() if not file.name.startswith(".") and not file.is_fifo())
    return sorted(file for file in visible if file.suffix.lower() in (".yaml", ".yml"))


def from_document(document: Document, file: Path | None) -> Iterator[Definition]:
    folder = file.parent if file else Path.cwd()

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
            definition.file, definition.folder, definition.place = file, folder, place(section, name)
            yield definition
