"""What the store remembers of each erased key: a keyed hash, by which it knows the key if it comes again.

An erasure is four kinds of event:

- `erasing` names the file that holds the hash. From then on, every new snapshot leaves the key out.
- `redirected` gives the files that take the place of some batches of pushed rows.
- `rewritten` redirects one build from its old manifest, and so from its old files, to new ones.
- `erased` says that the old files are gone, and tells other machines to drop their copies.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING, Any

from pydantic import field_serializer

from featurestore.names import ColumnNames
from featurestore.storage.backend import Backend, write_whole
from featurestore.storage.files import Record, StoredFile

if TYPE_CHECKING:
    from featurestore.storage.registry.events import Event

BEGUN, REDIRECTED, REWRITTEN, FINISHED = "erasing", "redirected", "rewritten", "erased"
_HEEDED = "last-erasure"


class ErasedKeys(Record):
    """Some keys of one source. Whoever can read `secret` can test a guess, so they are pseudonymous, not anonymous."""

    columns: tuple[str, ...]
    secret: str
    digests: frozenset[str] = frozenset()
    # The key of the version of the source that is being read, which may have renamed `columns`.
    renamed: tuple[str, ...] = ()

    @field_serializer("digests")
    def _in_order(self, digests: frozenset[str]) -> list[str]:
        return sorted(digests)

    def digest(self, key: Iterable[Any]) -> str:
        spelled = repr([spelling(part) for part in key]).encode(errors="backslashreplace")
        return hashlib.blake2b(spelled, key=self.secret.encode(), digest_size=16).hexdigest()

    def holds(self, key: Sequence[Any]) -> bool:
        """Whether a key, which has a value for each column, is among them."""
        return None not in key and self.digest(key) in self.digests

    def columns_among(self, names: Iterable[str]) -> list[str]:
        """The key's columns as a table spells them, or none if it lacks any."""
        table = ColumnNames(names, "the source")
        for key in (self.columns, self.renamed):
            if len(key) == len(self.columns) and all(name in table for name in key):
                return [table.find(name) for name in key]
        return []

    def under(self, key: Sequence[str]) -> ErasedKeys:
        """These keys, for a version of the source whose setting `key` is as given."""
        return self.model_copy(update={"renamed": tuple(key)})


def spelling(value: Any) -> str:
    """One part of a key as text, so that 17, 17.0 and "17" are one key if a column's type changes."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value.isoformat() if isinstance(value, date) else str(value)


class Erasures:
    """The erasures that had begun when this was made. A store that has none pays for one query."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.events = backend.registry.events.of_action(BEGUN)
        self._redirects = backend.registry.events.of_action(REDIRECTED) if self.events else []

    def of_source(self, name: str, key: Sequence[str] = ()) -> list[ErasedKeys]:
        """A source's erased keys, together as far as they share their columns. `key` is as for `ErasedKeys.under`."""
        digests: dict[tuple[tuple[str, ...], str], set[str]] = {}
        for each in (self.key_of(event) for event in self.events if event.name == name):
            digests.setdefault((each.columns, each.secret), set()).update(each.digests)
        return [
            ErasedKeys(columns=columns, secret=secret, digests=frozenset(some), renamed=tuple(key))
            for (columns, secret), some in digests.items()
        ]

    def key_of(self, event: Event) -> ErasedKeys:
        path = self._backend.files.path(StoredFile(**event.details["record"]))
        return ErasedKeys.model_validate_json(path.read_bytes())

    def are_outdated(self) -> bool:
        """Whether an erasure has since changed what a new snapshot would hold."""
        now = Erasures(self._backend)
        return (len(now.events), len(now._redirects)) != (len(self.events), len(self._redirects))


def redirected(file: StoredFile, events: Iterable[Event]) -> StoredFile:
    """The file that stands for a batch of pushed rows, after some `redirected` events."""
    for event in events:
        file = StoredFile(**event.details["files"][file.path]) if file.path in event.details["files"] else file
    return file


def unheeded(backend: Backend) -> Event | None:
    """The event of the last erasure that finished, if this machine's folder has not been cleaned since."""
    home = backend.settings.home
    if not home.is_dir() or not (finished := backend.registry.events.of_action(FINISHED)):
        return None
    with suppress(FileNotFoundError):
        if (home / _HEEDED).read_text(encoding="utf-8", errors="replace") == finished[-1].chain:
            return None
    return finished[-1]


def note_heeded(backend: Backend, finished: Event) -> None:
    write_whole(backend.settings.home / _HEEDED, finished.chain)
