"""Deleting builds from the registry. Their files are left for the sweep."""

import logging
from collections.abc import Iterable, Sequence

from featurestore.audit.tracking.links import models_of
from featurestore.errors import NotFoundError, StoreError, listed
from featurestore.storage.authorship import author, git_commit
from featurestore.storage.backend import Backend
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

_USERS = {"models": "model", "runs": "run", "online": "the online values of"}

log = logging.getLogger("featurestore")


def find_builds(backend: Backend, references: Iterable[str]) -> list[BuildEntry]:
    """Only an id will do: the build that a set's name stands for changes with use."""
    found = {}
    for reference in references:
        if not (entry := backend.registry.builds.get(reference)):
            raise NotFoundError(f"there is no build '{reference}'. Give an id from `featurestore list builds`.")
        found[entry.id] = entry
    return list(found.values())


def delete_builds(backend: Backend, entries: Sequence[BuildEntry], message: str, *, force: bool, dry_run: bool) -> None:
    """All or none."""
    registry, who, commit = backend.registry, author(), git_commit()
    ids = [entry.id for entry in entries]
    models = models_of(backend, ids)  # MLflow can be slow, so it is asked outside the lock

    def event(entry: BuildEntry) -> Event:
        runs = [link.run_id for link in registry.runs.of_build(entry.id)]
        uses = {"models": models[entry.id], "runs": runs, "online": _published_as(backend, entry)}
        users = [f"{_USERS[use]} {name}" for use, names in uses.items() for name in names]
        if users and not force:
            raise StoreError(f"build {entry.id} is used by {listed(users)}. To delete it all the same, add --force.")
        forced = {"forced": True, **{use: names for use, names in uses.items() if names}} if users else {}
        return Event(
            author=who,
            action="deleted",
            kind="build",
            name=entry.id,
            version=entry.version,
            hash=entry.set.hash,
            message=message,
            git_commit=commit,
            details={"set": entry.set.name, **forced},
        )

    if dry_run:
        for entry in entries:
            event(entry)
        return
    with registry.transaction():
        registry.events.append([event(entry) for entry in find_builds(backend, ids)])
        for entry in entries:
            registry.builds.delete(entry.id)
    for entry in entries:
        log.info("Deleted build %s of %s@%d.", entry.id, entry.set.name, entry.version)


def _published_as(backend: Backend, entry: BuildEntry) -> list[str]:
    latest = {event.details["set"]: event.name for event in backend.registry.events.of_action("published")}
    return [name for name, build in latest.items() if build == entry.id]
