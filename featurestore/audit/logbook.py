"""Checking the audit log against itself, and the registry's other tables against the log."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from featurestore.definitions.version import KINDS, Head, Version
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

_LOST = "The log may have lost its last events."


class Finding(NamedTuple):
    """Something that differs or, if it is not `damage`, that could not be checked."""

    subject: str
    check: str
    message: str
    damage: bool = True


def check_chain(events: Sequence[Event]) -> Iterator[Finding]:
    """Each link is checked against the stored one before it, so that one edit names one event."""
    sequence, chain = 0, ""
    for event in events:
        if event.sequence > sequence + 1:
            first, last = sequence + 1, event.sequence - 1
            gap = f"event {first} is" if first == last else f"events {first} to {last} are"
            yield Finding("audit log", "log", f"{gap} missing.")
        elif event.chained_to(chain) != event.chain:
            what = f"event {event.sequence} ({event.action} {event.kind} {event.name})"
            yield Finding("audit log", "log", f"{what} is not as it was written, or the event before it was replaced.")
        sequence, chain = event.sequence, event.chain


def check_versions(events: Sequence[Event], versions: Sequence[Version]) -> Iterator[Finding]:
    logged = {(each.kind, each.name, each.hash, each.version): each for each in events if each.kind in KINDS}
    held = {(*version.key, version.number): version for version in versions}
    for fields, version in held.items():
        if fields not in logged:
            yield Finding(f"{version.key.kind} {version}", "log", f"no event records this version. {_LOST}")
    for fields, event in logged.items():
        if fields not in held:
            subject = f"{event.kind} {event.name}@{event.version}"
            yield Finding(subject, "log", f"event {event.sequence} records this version, but the registry lacks it.")


def check_heads(events: Sequence[Event], heads: Sequence[Head]) -> Iterator[Finding]:
    latest = {(event.kind, event.name): event for event in events if event.kind in KINDS}
    for head in heads:
        key = head.version.key
        if (event := latest.pop(key[:2], None)) and (difference := _head_difference(head, event)):
            message = f"{difference}, unlike in its last event, number {event.sequence}. {_LOST}"
            yield Finding(f"{key.kind} {key.name}", "log", message)
    for kind, name in latest:
        yield Finding(f"{kind} {name}", "log", "the log records it, but it has no current version.")


def check_builds(events: Sequence[Event], entries: Sequence[BuildEntry]) -> Iterator[Finding]:
    latest = {each.name: each for each in events if each.kind == "build" and each.action in ("built", "deleted")}
    built = {id: event for id, event in latest.items() if event.action == "built"}
    for entry in entries:
        subject = f"build {entry.id}"
        if not (event := built.pop(entry.id, None)):
            yield Finding(subject, "log", f"no event records that it was built. {_LOST}")
        elif event.details.get("manifest", "") not in entry.manifest["path"] or event.hash != entry.set.hash:
            yield Finding(
                subject, "log", f"its manifest or its set is not the one that event {event.sequence} records."
            )
    for id, event in built.items():
        yield Finding(
            f"build {id}", "log", f"event {event.sequence} records it, but it is gone with no event to say so."
        )


def _head_difference(head: Head, event: Event) -> str | None:
    if event.hash != head.version.key.hash:
        return f"its current version is {head.version.number}"
    if head.archived != (event.action == "archived"):
        return "it is archived" if head.archived else "it is not archived"
    edited = [
        name for name in ("description", "owner", "tags") if (head.about.get(name) or None) != event.details.get(name)
    ]
    return f"it has another `{edited[0]}`" if edited and not head.archived else None
