"""A version: one immutable state of a definition, named by the hash of its content."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

Kind = Literal["source", "feature", "set"]
KINDS: tuple[Kind, ...] = ("source", "feature", "set")
# A definition, whichever version is current. Each kind has names of its own.
Name = tuple[Kind, str]


class Key(NamedTuple):
    kind: Kind
    name: str
    hash: str

    @property
    def short(self) -> str:
        return f"{self.name}@{self.hash[:8]}"


class Link(NamedTuple):
    """What a reference stood for. `part` is a source's column, as written, or the suffix of one output of a feature."""

    key: Key
    part: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {**self.key._asdict(), "part": self.part}


@dataclass(frozen=True)
class Version:
    """`body` holds `settings` and, by each reference in them, `inputs`. A feature's has its code's `revision` too."""

    key: Key
    body: dict[str, Any]
    number: int = 0  # 0 until the registry has given one

    def __str__(self) -> str:
        return f"{self.key.name}@{self.number}"

    @property
    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = self.body["settings"]
        return settings

    @cached_property
    def links(self) -> dict[str, Link]:
        inputs = self.body.get("inputs", {})
        return {text: Link(Key(to["kind"], to["name"], to["hash"]), to["part"]) for text, to in inputs.items()}

    @cached_property
    def inputs(self) -> tuple[Key, ...]:
        """The versions that it reads, once each."""
        return tuple(dict.fromkeys(link.key for link in self.links.values()))


@dataclass(frozen=True)
class Head:
    """What a name means today: its current version, and all that its hash leaves out."""

    version: Version
    # As last written. Unlike the version's, they say which inputs are pinned now.
    settings: dict[str, Any]
    # Description, owner and tags.
    about: dict[str, Any]
    # Where a source's rows are, or the folder that holds a feature's Python module.
    location: dict[str, Any]
    archived: bool = False


def reads_files(settings: Mapping[str, Any]) -> bool:
    """Whether a feature runs a user's function or model, which is looked for in the folder where it was defined."""
    return "function" in settings or settings.get("transform") == "text_embed"
