"""Retiring a definition. Its versions, events and builds stay."""

from collections.abc import Iterable
from typing import Any

from featurestore.definitions.version import Head, Key
from featurestore.errors import DefinitionError, listed
from featurestore.storage.authorship import author, git_commit
from featurestore.storage.backend import Backend
from featurestore.storage.registry import Registry
from featurestore.storage.registry.events import Event
from featurestore.storage.registry.versions import split_reference


def archive(backend: Backend, reference: str, message: str = "") -> dict[str, Any]:
    registry = backend.registry
    named = name_to_archive(registry, reference)
    who, commit = author(), git_commit()
    with registry.transaction():
        head = registry.versions.head(named)
        fields: dict[str, Any] = {**head.version.key._asdict(), "version": head.version.number}
        if not head.archived:
            refuse_if_needed(named, _readers(registry, head))
            registry.versions.set_archived(named, True)
            registry.events.append([Event(author=who, action="archived", message=message, git_commit=commit, **fields)])
    return fields | {"action": "unchanged" if head.archived else "archived"}


def name_to_archive(registry: Registry, reference: str) -> Key:
    named = registry.versions.find(reference).key
    if split_reference(reference)[1:] != (named.name, None):
        raise DefinitionError(f"a name is archived with all its versions. Write '{named.name}', not '{reference}'.")
    return named


def refuse_if_needed(retiring: Key, readers: Iterable[Key]) -> None:
    """`readers` are the definitions that stay current and read any version of it, since one may have been pinned."""
    if needing := sorted(readers, key=lambda key: key.kind != "set"):
        names = listed((f"{key.kind} '{key.name}'" for key in needing), most=10)
        raise DefinitionError(
            f"{retiring.kind} '{retiring.name}' is still needed by {names}. "
            f"Change or archive those first, or change them and retire it at once with `register --archive`."
        )


def _readers(registry: Registry, head: Head) -> list[Key]:
    kind, name, _ = head.version.key
    versions = registry.versions
    readers = {each.key for each in versions.downstream(version.key for version in versions.history(kind, name))}
    return [
        each.version.key
        for each in versions.heads()
        if not each.archived and each != head and each.version.key in readers
    ]
