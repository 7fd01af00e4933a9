"""The audit log as the report tells it: each event with the definition that it concerns, and what it changed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from featurestore.audit.catalogue import words_at
from featurestore.audit.changes import changed_inputs, with_split
from featurestore.audit.report.definitions import Definitions
from featurestore.definitions.changes import differences, setting_changes
from featurestore.definitions.version import KINDS, Key, Version
from featurestore.storage.registry.events import Event

Json = dict[str, Any]
# The details that the page shows. The others are hashes and paths of the store's own files.
_DETAILS = ("alias", "build", "as_of", "keys", "erasure", "source", "rows", "builds")


def history(events: Sequence[Event], definitions: Definitions) -> list[Json]:
    """Newest first. A run of publications that only refresh one build is one entry, which says how many `times`."""
    entries: list[Json] = []
    last_published: dict[tuple[str, str], Json] = {}
    for event, changes in _with_changes(events, definitions):
        entry: Json = told(event) | {"changes": changes}
        if event.action == "published":
            place = entry["name"], entry["place"]
            if (before := last_published.get(place)) and before["build"] == entry["build"]:
                before |= {"times": before.get("times", 1) + 1, "until": event.at}
                continue
            last_published[place] = entry
        entries.append(entry)
    return entries[::-1]


def told(event: Event) -> Json:
    """An event under the `kind` and `name` of a definition: a build's or an alias's set, or an erasure's source."""
    details = event.details
    entry = {field: getattr(event, field) for field in ("at", "author", "action", "version", "message", "git_commit")}
    entry |= {name: details[name] for name in _DETAILS if name in details}
    match event.kind:
        case "build":
            place = {"place": details.get("place") or details["store"]} if event.action == "published" else {}
            return entry | place | {"kind": "set", "name": details["set"], "build": event.name}
        case "alias":
            return entry | {"kind": "set", "name": event.name, "previous": details.get("previous")}
    return entry | {"kind": "source" if event.kind == "erasure" else event.kind, "name": event.name}


def _with_changes(events: Sequence[Event], definitions: Definitions) -> Iterator[tuple[Event, list[Json]]]:
    """Each event but those of pushed rows, with how its definition differs from the one that was current until then."""
    current: dict[tuple[str, str], tuple[Version, Mapping[str, Any]]] = {}
    for event in (event for event in events if event.kind != "feed"):
        changes, name = [], (event.kind, event.name)
        kind = next((kind for kind in KINDS if kind == event.kind), None)
        if kind and (words := words_at(event)) is not None:
            after = definitions.versions[Key(kind, event.name, event.hash)]
            if name in current:
                before, old_words = current[name]
                changes = [*_changes(before, after, definitions), *differences(old_words, words)]
            changes += event.details.get("moved", ())
            current[name] = after, words
        yield event, changes


def _changes(before: Version, after: Version, definitions: Definitions) -> Iterator[Json]:
    """The settings that differ, with its default for one that a side leaves out, and then the inputs that do."""
    versions = definitions.versions
    if before.key == after.key:
        return
    old, new = definitions.every_setting(before.key), definitions.every_setting(after.key)
    for change in setting_changes(with_split(before, versions), with_split(after, versions)):
        name = change["name"]
        sides = {"before": old.get(name, change["before"]), "after": new.get(name, change["after"])}
        if sides["before"] != sides["after"]:
            yield change | sides
    for old_input, new_input in changed_inputs(before, after):
        yield {
            "name": "input",
            "before": str(versions[old_input]),
            "after": str(versions[new_input]),
            "inherited": True,
        }
