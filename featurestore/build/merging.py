"""The three-way merge of `register`: the definitions as given, as the store has them, and as last given from here.

The last of these is the base. As in git, it tells an edit made here from a colleague's edit that has not arrived here.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from featurestore.definitions.feature import FeatureSettings
from featurestore.definitions.objects import Definition
from featurestore.definitions.version import Head, Name, reads_files
from featurestore.errors import DefinitionError, about, counted
from featurestore.hashing import content_hash
from featurestore.storage.backend import Backend, write_whole
from featurestore.storage.locations import record_path

# A definition as a person wrote it, in a form that is the same on every machine.
Written = dict[str, Any]

_FRAME = "a frame"
_EVERY_FOLDER = "*"
_CONFLICTS_SHOWN = 5


def where(location: Mapping[str, Any]) -> dict[str, str]:
    """A source's `path`, relative to the project if it is inside it, or its `url`, or that its `data` is a frame."""
    if "path" in location:
        return {"path": location.get("in_project", location["path"])}
    return {"url": location["url"]} if "url" in location else {"data": _FRAME} if location else {}


def as_registered(head: Head) -> Written:
    code = {"code": head.version.body["revision"]} if reads_files(head.settings) else {}
    archived = {"archived": True} if head.archived else {}
    return head.settings | head.about | (code or where(head.location)) | archived


def as_given(definition: Definition, location: Mapping[str, Any]) -> Written:
    if not reads_files(definition.settings):
        return definition.settings | definition.about | where(location)
    with about(definition.subject):
        code = FeatureSettings.parse(definition.settings).transform.defined_in(definition.folder).fingerprint()
    return definition.settings | definition.about | {"code": code}


class Bases:
    """This store folder's memory of each definition, by the folder from which it was last registered.

    Hold it `locked` from reading the registry until reading it, and from a commit until `save`, so that the two agree.
    """

    def __init__(self, home: Path) -> None:
        self._home, self._file = home, home / "registered.json"
        self._lock = FileLock(home / "registered.lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):  # a store that cannot be written to can still be read
                if self._file.exists():
                    stack.enter_context(self._lock)
            yield

    def read(self) -> dict[str, dict[str, str]]:
        """By `kind:name`, and then by folder, the hash of the definition as it was written."""
        try:
            found: dict[str, dict[str, str]] = json.loads(self._file.read_bytes())
        except (OSError, ValueError):
            return {}
        return found

    def folder_of(self, definition: Definition) -> str:
        return where(record_path(definition.folder, self._home))["path"]

    def save(self, heads: list[Head], definitions: Mapping[Name, Definition]) -> None:
        """Note what was registered from here. A head that has no definition was archived, on behalf of every folder."""
        with suppress(OSError), self._lock:
            bases = (before := self.read()).copy()
            for head in heads:
                kind, name, _ = head.version.key
                label, base = f"{kind}:{name}", content_hash(as_registered(head))
                if definition := definitions.get((kind, name)):
                    bases[label] = bases.get(label, {}) | {self.folder_of(definition): base}
                else:
                    bases[label] = {_EVERY_FOLDER: base}
            if bases != before:
                write_whole(self._file, json.dumps(bases))


class Merge:
    """Compares given definitions with the registry's `heads`, both as they were at one moment."""

    def __init__(self, backend: Backend, bases: Bases) -> None:
        self._backend, self._folder_of = backend, bases.folder_of
        with bases.locked():
            self.heads = {head.version.key[:2]: head for head in backend.registry.versions.heads()}
            self._bases = bases.read()

    def behind(
        self, definitions: Mapping[Name, Definition], locations: Mapping[Name, Mapping[str, Any]], *, force: bool
    ) -> list[Name]:
        """The names that only a colleague has changed. Any that both have changed is refused, short of `force`."""
        behind, conflicts = [], []
        for name, definition in definitions.items():
            if not (head := self.heads.get(name)):
                continue
            if (ours := as_given(definition, locations[name])) == (theirs := as_registered(head)):
                continue
            by_folder = self._bases.get(":".join(name), {})
            base = by_folder.get(self._folder_of(definition)) or by_folder.get(_EVERY_FOLDER)
            if base == content_hash(theirs):
                continue
            if base == content_hash(ours) and ours.get("data") != _FRAME:  # leaving a frame out would lose its rows
                behind.append(name)
            elif base:
                conflicts.append(("was changed in the store since this folder registered it", definition, ours, head))
            elif (self._backend.is_shared or by_folder) and self._is_superseded(definition, head):
                conflicts.append(("is an earlier version, from a folder that is new to it", definition, ours, head))
        if conflicts and not force:
            shown = [self._describe(*conflict) for conflict in conflicts[:_CONFLICTS_SHOWN]]
            more = [f"So with {counted(extra, 'other')}."] if (extra := len(conflicts) - len(shown)) else []
            advice = "Nothing was registered. Bring the two together here, or keep yours, and then add --force."
            raise DefinitionError("\n".join([*shown, *more, advice]))
        return behind

    def warning(self, name: Name) -> str:
        """What to say of a name that this folder is behind on."""
        return (
            f"{name[0]} '{name[1]}' stays as it is in the store ({self._last_change(self.heads[name])}), "
            "since this folder has not changed it. Bring your files up to date."
        )

    def _is_superseded(self, definition: Definition, head: Head) -> bool:
        """With no base, a state that the store has left behind may be a deliberate return to it, or a stale copy."""
        if definition.settings == head.settings:
            return head.archived
        history = self._backend.registry.versions.history(definition.kind, definition.name)
        return any(each.settings == definition.settings for each in history if each.key != head.version.key)

    def _describe(self, finding: str, definition: Definition, ours: Written, head: Head) -> str:
        here, there = (json.dumps(each, ensure_ascii=False, sort_keys=True) for each in (ours, as_registered(head)))
        return f"{definition.subject} {finding} ({self._last_change(head)}).\n  here:  {here}\n  store: {there}"

    def _last_change(self, head: Head) -> str:
        kind, name, _ = head.version.key
        events = [event for event in self._backend.registry.events.about([name]) if event.kind == kind]
        last = [event for event in events if event.action != "inherited"][-1]
        return f"{head.version}, {last.action} by {last.author} at {last.at[:16]}Z"
