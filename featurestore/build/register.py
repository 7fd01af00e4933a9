"""Registering and archiving definitions: all or nothing, with the changes that others inherit."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from featurestore.build.absent_data import StandIns, note_snapshots
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.build.merging import Bases, Merge, where
from featurestore.definitions.changes import differences, setting_changes
from featurestore.definitions.linker import Linker, Proposed, dependents
from featurestore.definitions.loading import Definitions, load
from featurestore.definitions.objects import Definition, Recorded, Source
from featurestore.definitions.version import Head, Key, Name, Version, reads_files
from featurestore.errors import DefinitionError, FeatureStoreError, about, listed
from featurestore.expr.modules import find_code
from featurestore.results import Archival, Change, Registration
from featurestore.storage.backend import Backend, sign
from featurestore.storage.locations import find_path, record_path, record_source, record_url
from featurestore.storage.manifest import Snapshot
from featurestore.storage.registry import Registry
from featurestore.storage.registry.events import Authorship, Event
from featurestore.storage.registry.versions import split_reference

log = logging.getLogger("featurestore")


@surviving_gc
def register(
    backend: Backend, given: Definitions, message: str, archive: Sequence[str], *, dry_run: bool, force: bool = False
) -> Registration:
    """Register definitions and archive names, all or nothing. The arguments are those of `FeatureStore.register`."""
    with backend.registry.database.session():
        definitions = load(given)
        with start_job(backend) as job:
            return register_in(job, definitions, message, archive, dry_run=dry_run, force=force)


def archive(backend: Backend, reference: str, message: str) -> Archival:
    """Retire one name, as a registration that defines nothing."""
    with start_job(backend) as job:
        (change,) = register_in(job, [], message, [reference]).changes
    return Archival({name: getattr(change, name) for name in ("kind", "name", "hash", "version", "action")})


def register_in(
    job: Job,
    given: Sequence[Definition],
    message: str,
    archive: Sequence[str] = (),
    *,
    dry_run: bool = False,
    force: bool = False,
) -> Registration:
    """As `register`, in a job that may have more to commit."""
    backend, definitions = job.backend, {(each.kind, each.name): each for each in given}
    registry, bases = backend.registry, Bases(backend.files.home)
    retiring = {_name_to_archive(registry, reference)[:2] for reference in archive}
    if both := sorted(retiring & definitions.keys()):
        raise DefinitionError(f"{definitions[both[0]].subject} is both defined and to be archived. Remove one.")
    folder, files = given[0].folder if given else None, {file for each in given for file in _files_of(each)}
    signature = job.staging.waiting.start(sign, folder, files)
    # Sources can take minutes to read, so the work is done outside the lock, and again if another got in first.
    while True:
        seen = registry.events.last()
        merge = Merge(backend, bases)
        proposal, stand_ins = _Proposal(job, merge, definitions, retiring, force), StandIns(job, merge.heads)
        outcomes = proposal.outcomes(stand_ins.snapshot_of if dry_run else job.snapshot_of)
        if dry_run:
            break
        changed = [outcome for outcome in outcomes if outcome.change.action not in ("unchanged", "behind")]
        events = [_event(each, message, signature.result()) for each in changed]
        with bases.locked():
            if not events:
                job.keep_ingests()
            elif not _commit(job, changed, events, seen):
                continue
            bases.save([outcome.head for outcome in outcomes if outcome.is_ours], definitions)
        break
    for warning in (*proposal.warnings, *stand_ins.warnings):
        log.warning("%s", warning)
    return Registration([outcome.change for outcome in outcomes], dry_run)


@dataclass(frozen=True)
class _Outcome:
    head: Head
    change: Change
    # Whether the head is as this registration wrote it, and not as a colleague or an earlier one did.
    is_ours: bool


def _commit(job: Job, changed: Sequence[_Outcome], events: Sequence[Event], seen: Event | None) -> bool:
    """Store the changes, if the log still ends with the event `seen`."""
    registry = job.backend.registry
    with job.committing():
        if registry.events.last() != seen:
            return False
        registry.versions.save([outcome.head for outcome in changed])
        registry.events.append(events)
        note_snapshots(job)
    return True


class _Proposal:
    """What registering some definitions would do to the store as it is at this moment."""

    def __init__(
        self, job: Job, merge: Merge, given: Mapping[Name, Definition], retiring: set[Name], force: bool
    ) -> None:
        self._job, self._heads, self._given, self._retiring = job, merge.heads, given, retiring
        self._current = {name: head.version.key for name, head in merge.heads.items() if not head.archived}
        self._locations = {name: _location(each, job.backend.settings.home) for name, each in given.items()}
        # What comes from another registry, such as a draft's, was not written in this folder, and has no base here.
        self._written = {name: each for name, each in given.items() if not isinstance(each, Recorded)}
        self._behind = merge.behind(self._written, self._locations, force=force)
        self._taken = {name: each for name, each in given.items() if name not in self._behind}
        self.warnings = [merge.warning(name) for name in self._behind]

    def outcomes(self, snapshot_of: Callable[[Key], Snapshot]) -> list[_Outcome]:
        """What becomes of each name that is given, that inherits a change, or that is retired."""
        job, heads, versions = self._job, self._heads, self._job.backend.registry.versions
        linked = self._link(snapshot_of)
        known = {head.version.key: head.version for head in heads.values()}
        known |= {each.key: each for each in versions.stored(key for key in linked.values() if key not in known)}
        latest = versions.latest_numbers() if heads else {}
        outcomes = {}
        for name, key in linked.items():
            version = known.get(key) or replace(job.graph[key], number=latest.get(name, 0) + 1)
            head = self._head(name, version)
            change = _change(heads.get(name), head, was_stored=key in known)
            if name in self._taken or change.action != "unchanged":
                outcomes[name] = _Outcome(head, change, is_ours=name in self._taken and name in self._written)
        for name in self._behind:
            outcomes.setdefault(name, _Outcome(heads[name], _same_version(heads[name], "behind"), is_ours=False))
        staying = [key for name, key in (self._current | linked).items() if name not in self._retiring]
        retired = (_retire(job, heads[name], staying) for name in sorted(self._retiring))
        return [*outcomes.values(), *retired]

    def _link(self, snapshot_of: Callable[[Key], Snapshot]) -> dict[Name, Key]:
        """The version of each definition that is taken, and of each that depends on one."""
        job, heads, current, taken = self._job, self._heads, self._current, self._taken
        job.add(heads[name].version for name in current)
        job.load({read for key in current.values() for read in job.graph.inputs(key) if read not in job.graph})
        job.locations = {name: self._locations[kind, name] for kind, name in taken if kind == "source"}
        job.graph.folders |= {name: each.folder for (kind, name), each in taken.items() if kind == "feature"}
        for each in taken.values():
            if each.kind == "feature" and isinstance(each, Recorded) and each.location:
                job.graph.folders[each.name] = find_path(each.location, job.backend.settings.home)
        # A function's next version would be made from this folder's module, which may lack the colleague's edit.
        frozen = {name for name in self._behind if reads_files(heads[name].settings)}
        inheriting = sorted(dependents(job.graph, current, taken) - taken.keys() - self._retiring - frozen)
        proposed = {name: Proposed(definition.settings, definition.subject) for name, definition in taken.items()}
        for name in inheriting:
            proposed[name] = Proposed(heads[name].settings, f"{name[0]} '{name[1]}', which depends on this change")
        try:
            linked = (linker := Linker(job.graph, current, proposed, self._pinned, snapshot_of)).link()
        except FeatureStoreError as error:
            for kind, failed in (name for name in inheriting if str(error).startswith(proposed[name].subject)):
                reference = f"{kind}:{failed}" if sum(name[1] == failed for name in heads) > 1 else failed
                error.args = (f"{error} If it is no longer wanted, add `--archive {reference}`.",)
            raise
        job.hand_on(linker.reviews)
        moved = {name for name, key in linked.items() if current.get(name) != key}
        if frozen and (stuck := frozen & dependents(job.graph, current, moved)):
            raise DefinitionError(
                f"{self._given[min(stuck)].subject} needs a new version, since its inputs change, but a colleague has "
                "changed its settings or its module. Bring your files up to date first."
            )
        return linked

    def _pinned(self, name: str, pin: str) -> Key:
        self._job.load([key := self._job.backend.registry.versions.find(f"{name}@{pin}", "feature").key])
        return key

    def _head(self, name: Name, version: Version) -> Head:
        if not (definition := self._taken.get(name)):
            return replace(self._heads[name], version=version)
        location, before = self._locations[name], self._heads.get(name)
        if "data" in location:
            location = {"snapshot": self._job.snapshot_of(version.key).model_dump(mode="json")}
        elif self._job.backend.is_shared and before and where(location) == where(before.location):
            location = before.location  # the same place, in another machine's copy of the project
        return Head(version, definition.settings, definition.about, location)


def _retire(job: Job, head: Head, staying: Iterable[Key]) -> _Outcome:
    """Archive a name, unless a definition that stays reads any version of it, since one may have been pinned."""
    if head.archived:
        return _Outcome(head, _same_version(head, "unchanged"), is_ours=True)
    kind, name, _ = head.version.key
    readers = (key for key in staying if any(read[:2] == (kind, name) for read in job.graph.closure([key])))
    if needing := sorted(readers, key=lambda key: key.kind != "set"):
        names = listed((f"{key.kind} '{key.name}'" for key in needing), most=10)
        raise DefinitionError(
            f"{kind} '{name}' is still needed by {names}. "
            f"Change or archive those first, or change them and retire it at once with `register --archive`."
        )
    return _Outcome(replace(head, archived=True), _same_version(head, "archived"), is_ours=True)


def _same_version(head: Head, action: str) -> Change:
    (kind, name, hash), number = head.version.key, head.version.number
    return Change(kind, name, number, hash, action, number, [])


def _location(definition: Definition, home: Path) -> dict[str, Any]:
    if isinstance(definition, Recorded):
        return definition.location
    if not isinstance(definition, Source):
        return record_path(definition.folder, home) if reads_files(definition.settings) else {}
    if "keys_of" in definition.settings:
        return {}
    if path := definition.location.path:
        with about(definition.subject):
            return record_source(path, definition.folder, home)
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
    edits = _edits(before, after) if before and action != "unchanged" else []
    return Change(key.kind, key.name, after.version.number, key.hash, action, previous, causes, edits)


def _edits(before: Head, after: Head) -> list[dict[str, Any]]:
    """Each setting that differs as written, so that pins count, and then the words for people and the location."""
    old, new = (replace(head.version, body=head.version.body | {"settings": head.settings}) for head in (before, after))
    # With nothing else changed, selectors may have picked other columns.
    picked = (each for each in setting_changes(before.version, after.version) if each["name"] in ("input", "features"))
    return [
        *(setting_changes(old, new) or picked),
        *differences(*(head.about | where(head.location) for head in (before, after))),
    ]


def _changed_inputs(before: Version, after: Version) -> list[str]:
    old = {link.key[:2]: link.key for link in before.links.values()}
    return sorted({link.key.name for link in after.links.values() if old.get(link.key[:2], link.key) != link.key})


def _event(outcome: _Outcome, message: str, signature: Authorship) -> Event:
    head, change, location = outcome.head, outcome.change, outcome.head.location
    details = {
        "previous": change.previous,
        "inputs_changed": change.inputs_changed,
        "allow_leak": head.version.settings.get("allow_leak"),
        "location": location.get("path") or location.get("url") or location.get("snapshot", {}).get("id"),
        "moved": [edit for edit in change.settings if edit["name"] in ("path", "url")],
        **head.about,
    }
    return Event(
        **signature,
        action=change.action,
        kind=change.kind,
        name=change.name,
        version=change.version,
        hash=change.hash,
        message=message,
        details={name: value for name, value in details.items() if value},
    )


def _files_of(definition: Definition) -> list[Path]:
    """The YAML file that holds a definition, and the project's own modules that it runs."""
    files = [definition.file] if definition.file else []
    if not isinstance(definition, Recorded) and (function := definition.settings.get("function")):
        with about(definition.subject):
            code = find_code(function, definition.folder)
            files += [] if code.is_installed else [file.resolve() for file in code.texts]
    return files


def _name_to_archive(registry: Registry, reference: str) -> Key:
    named = registry.versions.find(reference).key
    if split_reference(reference)[1:] != (named.name, None):
        raise DefinitionError(f"a name is archived with all its versions. Write '{named.name}', not '{reference}'.")
    return named
