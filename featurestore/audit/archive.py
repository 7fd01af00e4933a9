"""Retiring a definition. Its versions, events and builds stay."""

from typing import Any

from featurestore.backend import Backend
from featurestore.backend.authorship import author, git_commit
from featurestore.definitions.version import Head
from featurestore.errors import DefinitionError, listed
from featurestore.registry import Registry
from featurestore.registry.events import Event
from featurestore.registry.versions import split_reference


def archive(backend: Backend, reference: str, message: str = "") -> dict[str, Any]:
    registry = backend.registry
    named = registry.versions.find(reference).key
    if split_reference(reference)[1:] != (named.name, None):
        raise DefinitionError(f"a name is archived with all its versions. Write '{named.name}', not '{reference}'.")
    who, commit = author(), git_commit()
    with registry.transaction():
        head = registry.versions.head(named)
        fields: dict[str, Any] = {**head.version.key._asdict(), "version": head.version.number}
        if not head.archived:
            _refuse_if_needed(registry, head)
            registry.versions.set_archived(named, True)
            registry.events.append([Event(author=who, action="archived", message=message, git_commit=commit, **fields)])
    return fields | {"action": "unchanged" if head.archived else "archived"}


def _refuse_if_needed(registry: Registry, head: Head) -> None:
    """Any version counts, since a reader may have pinned an old one."""
    kind, name, _ = head.version.key
    versions = registry.versions
    readers = {each.key for each in versions.downstream(version.key for version in versions.history(kind, name))}
    current = [each.version.key for each in versions.heads() if not each.archived and each != head]
    if needing := sorted((key for key in current if key in readers), key=lambda key: key.kind != "set"):
        names = listed((f"{key.kind} '{key.name}'" for key in needing), most=10)
        raise DefinitionError(f"{kind} '{name}' is still needed by {names}. Change or archive those first.")
