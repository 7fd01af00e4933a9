"""Registering and archiving definitions: all or nothing, with the changes that others inherit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.definitions.linker import Draft, Linker, Name, dependents
from featurestore.definitions.loading import Definitions, load
from featurestore.definitions.objects import Definition, Source
from featurestore.definitions.version import Head, Key, Version
from featurestore.errors import DefinitionError, FeatureStoreError, about, listed
from featurestore.results import Change, Registration
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.locations import record_path, record_url
from featurestore.storage.registry import Registry
from featurestore.storage.registry.events import Event
from featurestore.storage.registry.versions import split_reference


@surviving_gc
def register(
    backend: Backend, given: Definitions, message: str, archive: Sequence[str], *, dry_run: bool
) -> Registration:
    definitions = {(each.kind, each.name): each for each in load(given)}
    folder, registry = next(iter(definitions.values())).folder, backend.registry
    retiring = {name_to_archive(registry, reference)[:2] for reference in archive}
    if both := sorted(retiring & definitions.keys()):
        raise DefinitionError(f"{definitions[both[0]].subject} is both defined and to be archived. Remove one.")
    with start_job(backend) as job:
        # Sources can take minutes to read, so the work is done outside the lock, and again if another got in first.
        while True:
            seen = registry.events.last()
            outcomes = _work_out(job, definitions, retiring)
            changed = [outcome for outcome in outcomes if outcome.change.action != "unchanged"]
            if dry_run:
                break
            if not changed:
                job.keep_ingests()
                break
            events = _events(changed, message, folder)
            with job.committing():
                if registry.events.last() == seen:
                    registry.versions.save([outcome.head for outcome in changed])
                    registry.events.append(events)
                    break
    return Registration([outcome.change for outcome in outcomes], dry_run)


@dataclass(frozen=True)
class _Outcome:
    head: Head
    change: Change


def _work_out(job: Job, definitions: Mapping[Name, Definition], retiring: set[Name]) -> list[_Outcome]:
    """What becomes of each name."""
    versions = job.backend.registry.versions
    heads = {head.version.key[:2]: head for head in versions.heads()}
    current = {name: head.version.key for name, head in heads.items() if not head.archived}
    job.load(current.values())
    locations = {name: _location(definition, job.backend.settings.home) for name, definition in definitions.items()}
    job.locations = {name: location for (kind, name), location in locations.items() if kind == "source"}
    job.graph.folders |= {name: each.folder for (kind, name), each in definitions.items() if kind == "feature"}

    drafts = {name: Draft(definition.settings, definition.subject) for name, definition in definitions.items()}
    inheriting = sorted(dependents(job.graph, current, definitions) - definitions.keys() - retiring)
    for name in inheriting:
        drafts[name] = Draft(heads[name].settings, f"{name[0]} '{name[1]}', which depends on this change")

    def pinned(name: str, pin: str) -> Key:
        job.load([key := versions.find(f"{name}@{pin}", "feature").key])
        return key

    linker = Linker(job.graph, current, drafts, pinned, job.snapshot_of)
    try:
        linked = linker.link()
    except FeatureStoreError as error:
        for kind, failed in (name for name in inheriting if str(error).startswith(drafts[name].subject)):
            reference = f"{kind}:{failed}" if sum(name[1] == failed for name in heads) > 1 else failed
            error.args = (f"{error} If it is no longer wanted, add `--archive {reference}`.",)
        raise
    numbered = versions.numbered([job.graph[key] for key in linked.values()])
    stored = {version.key for version in versions.stored(linked.values())}
    outcomes = []
    for name, version in zip(linked, numbered, strict=True):
        if definition := definitions.get(name):
            location = locations[name]
            if "data" in location:
                location = {"snapshot": job.snapshot_of(version.key).model_dump(mode="json")}
            head = Head(version, definition.settings, definition.about, location)
        else:
            head = replace(heads[name], version=version)
        change = _change(heads.get(name), head, was_stored=version.key in stored)
        if definition or change.action != "unchanged":
            outcomes.append(_Outcome(head, change))
    staying = [key for name, key in (current | linked).items() if name not in retiring]
    outcomes += [_retire(job, heads[name], staying) for name in sorted(retiring & current.keys())]
    return outcomes


def _retire(job: Job, head: Head, staying: Iterable[Key]) -> _Outcome:
    key, number = head.version.key, head.version.number
    refuse_if_needed(key, (each for each in staying if any(read[:2] == key[:2] for read in job.graph.closure([each]))))
    return _Outcome(replace(head, archived=True), Change(key.kind, key.name, number, key.hash, "archived", number, []))


def _location(definition: Definition, home: Path) -> dict[str, Any]:
    if not isinstance(definition, Source):
        return record_path(definition.folder, home) if "function" in definition.settings else {}
    if "keys_of" in definition.settings:
        return {}
    if path := definition.location.path:
        return record_path(definition.folder / Path(path).expanduser(), home)
    if url := definition.location.url:
        with about(definition.subject):
            return record_url(url, definition.folder)
    return {"data": definition.location.data}


def _change(before: Head | None, after: Head, *, was_stored: bool) -> Change:
    key = after.version.key
    causes = _changed_inputs(before.version, after.version) if before else []
    if before is None:
        action = "created"
    elif before.version.key == key:
        action = "restored" if before.archived else "unchanged" if before == after else "updated"
    elif causes and before.settings == after.settings:
        action = "inherited"
    else:
        action = "restored" if was_stored else "changed"
    previous = before.version.number if before else None
    return Change(key.kind, key.name, after.version.number, key.hash, action, previous, causes)


def _changed_inputs(before: Version, after: Version) -> list[str]:
    old = {link.key[:2]: link.key for link in before.links.values()}
    return sorted({link.key.name for link in after.links.values() if old.get(link.key[:2], link.key) != link.key})


def _events(changed: Sequence[_Outcome], message: str, folder: Path) -> list[Event]:
    who, commit = author(folder), git_commit(folder)

    def event(head: Head, change: Change) -> Event:
        location = head.location
        details = {
            "previous": change.previous,
            "inputs_changed": change.inputs_changed,
            "allow_leak": head.version.settings.get("allow_leak"),
            "location": location.get("path") or location.get("url") or location.get("snapshot", {}).get("id"),
            **head.about,
        }
        return Event(
            author=who,
            action=change.action,
            kind=change.kind,
            name=change.name,
            version=change.version,
            hash=change.hash,
            message=message,
            git_commit=commit,
            details={name: value for name, value in details.items() if value},
        )

    return [event(outcome.head, outcome.change) for outcome in changed]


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
