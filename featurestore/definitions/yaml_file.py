"""Reading YAML 1.2 within our limits, keeping the line of every key."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from featurestore import limits
from featurestore.definitions.validation import Steps
from featurestore.errors import DefinitionError


@dataclass(frozen=True)
class Document:
    value: Any
    name: str
    lines: dict[Steps, int]

    def place(self, steps: Steps) -> str:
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
            indexed = [(node, _index(node, name)) for node in list(yaml.compose_all(content))]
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


def _index(root: Node, name: str) -> dict[Steps, int]:
    """The line of each key. Aliases are followed, so that their expansion is measured before it is built."""
    lines: dict[Steps, int] = {}
    pending: list[tuple[Steps, Node]] = [((), root)]
    for _ in range(limits.DEFINITION_VALUES):
        if not pending:
            return lines
        steps, node = pending.pop()
        if len(steps) > limits.DEFINITION_DEPTH:
            raise DefinitionError(f"{name}: its aliases nest past the limit of {limits.DEFINITION_DEPTH} levels.")
        if isinstance(node, SequenceNode):
            pending += [((*steps, position), item) for position, item in enumerate(node.value)]
        elif isinstance(node, MappingNode):
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, ScalarNode):
                    raise DefinitionError(f"{name}:{line}: a key must be a single value.")
                if (path := (*steps, key.value)) in lines:
                    raise DefinitionError(f"{name}:{line}: duplicate key '{key.value}', first on line {lines[path]}.")
                lines[path] = line
                pending.append((path, value))
    raise DefinitionError(f"{name} holds over {limits.DEFINITION_VALUES:,} values once its aliases are expanded.")
