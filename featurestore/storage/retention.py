"""Deleting builds: those that are named, and those that a rule of retention no longer keeps."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from featurestore.durations import microseconds
from featurestore.errors import DefinitionError, NotFoundError, StoreError, about, listed
from featurestore.storage.backend import Backend, sign
from featurestore.storage.registry import Registry
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

# Gives the registered models that were trained on each of some builds.
ModelsOf = Callable[[list[str]], Mapping[str, list[str]]]
# What uses a build: by each key of `_USERS` that applies, their names.
Uses = dict[str, list[str]]

_USERS = {"aliases": "alias", "models": "model", "runs": "run", "online": "the online values of"}

log = logging.getLogger("featurestore")


@dataclass(frozen=True)
class Retention:
    """Keeps each set's newest `keep_last` builds, and all that are not `older_than` a duration. With neither, all."""

    keep_last: int | None = None
    older_than: str | None = None

    def expired(self, registry: Registry) -> list[BuildEntry]:
        """The builds that it does not keep, whether or not anything uses them."""
        if self.keep_last is None and self.older_than is None:
            return []
        count = 0 if self.keep_last is None else self.keep_last
        if isinstance(count, bool) or not isinstance(count, int) or count < 0:
            raise DefinitionError(f"`keep_last` is a number of builds, such as 7, so it cannot be {count!r}.")
        with about("`older_than`"):
            seconds = 0 if self.older_than is None else microseconds(str(self.older_than)) / 10**6
        # Backtests are counted apart, or a few of them would push out the build that the set's name means.
        backtests = {event.name for event in registry.events.of_action("built") if "as_of" in event.details}
        series, now = defaultdict(list), datetime.now(UTC)
        for entry in reversed(registry.builds.all()):
            series[entry.set.name, entry.id in backtests].append(entry)
        older = (entry for entries in series.values() for entry in entries[count:])
        expired = (e for e in older if (now - datetime.fromisoformat(e.created_at)).total_seconds() >= seconds)
        return sorted(expired, key=lambda entry: entry.created_at)


def find_builds(registry: Registry, references: Iterable[str]) -> list[BuildEntry]:
    """A set's name will not do: the build that it stands for changes with use."""
    found = {}
    for reference in references:
        if not (entry := registry.builds.get(reference)):
            raise NotFoundError(f"there is no build '{reference}'. Give an id from `featurestore list builds`.")
        found[entry.id] = entry
    return list(found.values())


class Deletion:
    """Deletes builds. One that is in use is refused if it was `named`, short of `force`, and is otherwise spared."""

    def __init__(
        self, backend: Backend, named: Sequence[BuildEntry], models_of: ModelsOf, message: str, *, force: bool
    ) -> None:
        self._registry, self._message, self._force = backend.registry, message, force
        self._named = [entry.id for entry in named]
        self._models = models_of(self._named) if named else {}  # MLflow can be slow, so it is asked outside the lock
        # By the id of each build that was spared, what uses it.
        self.spared: dict[str, list[str]] = {}

    def choose(self, entries: Sequence[BuildEntry]) -> dict[str, Uses]:
        """By the id of each of `entries` that may be deleted now, what uses it all the same."""
        chosen = {}
        for id, uses in self._uses(entries).items():
            users = [f"{_USERS[use]} {name}" for use, names in uses.items() for name in names]
            if users and id not in self._named:
                self.spared[id] = users
            elif users and not self._force:
                raise StoreError(f"build {id} is used by {listed(users)}. To delete it all the same, add --force.")
            else:
                chosen[id] = uses
        return chosen

    def delete(self, entries: Sequence[BuildEntry]) -> list[str]:
        """Delete those that `choose` gives under the write lock, all or none, and give their ids."""
        registry, signature = self._registry, sign()
        with registry.transaction():
            stored = {entry.id for entry in registry.builds.all()}  # another gc may have got there first
            chosen = self.choose([entry for entry in entries if entry.id in stored])
            deleted = [entry for entry in entries if entry.id in chosen]
            for entry in deleted:
                registry.builds.delete(entry.id)
                details = {"forced": True, **uses} if (uses := chosen[entry.id]) else {}
                registry.events.append([entry.event("deleted", signature, details, self._message)])
        for entry in deleted:
            log.info("Deleted build %s of %s@%d.", entry.id, entry.set.name, entry.version)
        return list(chosen)

    def _uses(self, entries: Sequence[BuildEntry]) -> dict[str, Uses]:
        """Any linked run counts, since MLflow may be out of reach, or hold a model that was never registered."""
        registry, runs = self._registry, defaultdict(list)
        for link in registry.runs.all():
            runs[link.build_id].append(link.run_id)
        by_use = {
            "aliases": registry.aliases.by_build(),
            "models": self._models,
            "runs": runs,
            "online": {event.name: [event.details["set"]] for event in live_publications(registry)},
        }
        return {e.id: {use: names for use, found in by_use.items() if (names := found.get(e.id))} for e in entries}


def live_publications(registry: Registry) -> list[Event]:
    """The event of the publication that is live for each set in each online store."""
    live: dict[tuple[str, str | None], Event] = {}
    for event in registry.events.of_action("published"):
        name = event.details["set"]
        live.pop((name, None), None)  # the first release did not say which store, so any later publication replaces it
        live[name, event.details.get("place")] = event
    return list(live.values())
