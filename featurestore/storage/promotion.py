"""`promote`: pointing an alias at a build, taking it back to the build before, and removing it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from featurestore.display import Shown
from featurestore.errors import DefinitionError, NotFoundError, StoreError
from featurestore.storage.backend import Backend, sign
from featurestore.storage.registry import Registry
from featurestore.storage.registry.aliases import KIND, PROMOTED, REMOVED, ROLLED_BACK, check_alias, split_alias
from featurestore.storage.registry.builds import BuildEntry
from featurestore.storage.registry.events import Event

# The step before an alias moves, which makes its new build ready to be served. It runs outside the registry's write
# lock, and a refusal leaves the alias where it was. It returns a quick check, which is made under the lock: is the
# build still ready? If not, the step runs again.
Prepare = Callable[[BuildEntry], Callable[[], bool]]

_ATTEMPTS = 3

log = logging.getLogger("featurestore")


@dataclass(frozen=True, repr=False)
class Promotion(Shown):
    """What `promote` did: the `alias` of a `set` stood for the build `previous`, and now stands for `build`.

    `action` is `promoted`, `rolled back`, `removed` or `unchanged`.
    """

    set: str
    alias: str
    action: str
    build: str | None
    previous: str | None


def move_alias(
    backend: Backend,
    reference: str,
    alias: str | None,
    message: str,
    preparing: Callable[[Backend], AbstractContextManager[Prepare]],
    *,
    back: bool,
    remove: bool,
) -> Promotion:
    """Do what `FeatureStore.promote` says. `preparing` gives the step that makes a build ready to be served."""
    if (alias is not None) + back + remove != 1:
        raise DefinitionError("`promote` takes exactly one of an alias (--as prod), --back and --remove.")
    if remove:
        return remove_alias(backend, reference, message)
    with preparing(backend) as prepare:
        if alias is None:
            return roll_back(backend, reference, message, prepare)
        return promote(backend, backend.find_build(reference), alias, message, prepare)


def promote(backend: Backend, entry: BuildEntry, alias: str, message: str, prepare: Prepare) -> Promotion:
    """Point one of its set's aliases at a build."""
    check_alias(alias)
    manifest = backend.open(entry).manifest
    done = _move(backend.registry, entry, alias, PROMOTED, message, prepare)
    if manifest.as_of:
        log.warning("Build %s was fitted on only what was known at %s.", entry.id, manifest.as_of.isoformat())
    if not manifest.is_current:
        log.warning("Build %s was made by an earlier release, whose values may be wrong.", entry.id)
    return done


def roll_back(backend: Backend, reference: str, message: str, prepare: Prepare) -> Promotion:
    """Undo the latest promotion of the alias `reference` that has not been undone yet."""
    registry = backend.registry
    name, alias = _named(reference)
    seen = registry.aliases.last_move(name)
    current = registry.builds.behind(name, alias)
    if not (earlier := registry.aliases.trail(name, alias)[:-1]):
        raise NotFoundError(
            f"{name}@{alias} stood for no build before {current}. Promote another, or end the alias with --remove."
        )
    if not (entry := registry.builds.get(earlier[-1])):
        raise NotFoundError(
            f"before build {current}, {name}@{alias} was build {earlier[-1]}, which has been deleted. "
            f"Choose one from `featurestore list builds`, and run `featurestore promote BUILD --as {alias}`."
        )
    return _move(registry, entry, alias, ROLLED_BACK, message, prepare, unless_moved_since=seen)


def remove_alias(backend: Backend, reference: str, message: str) -> Promotion:
    """End the alias `reference`, so that its build is no longer kept or served for its sake."""
    registry, signature = backend.registry, sign()
    name, alias = _named(reference)
    with registry.transaction():
        previous = registry.builds.behind(name, alias)
        built = registry.events.about([previous])[0]  # the build itself may have been deleted
        event = Event(
            **signature,
            action=REMOVED,
            kind=KIND,
            name=name,
            version=built.version,
            hash=built.hash,
            message=message,
            details={"alias": alias, "previous": previous},
        )
        registry.events.append([event])
    return Promotion(name, alias, REMOVED, None, previous)


def _named(reference: str) -> tuple[str, str]:
    if not (named := split_alias(reference)):
        raise DefinitionError(f"--back and --remove need an alias, such as fraud@prod, and '{reference}' is not one.")
    return named


def _move(
    registry: Registry,
    entry: BuildEntry,
    alias: str,
    action: str,
    message: str,
    prepare: Prepare,
    unless_moved_since: int | None = None,
) -> Promotion:
    name, signature = entry.set.name, sign()
    for _ in range(_ATTEMPTS):
        is_ready = prepare(entry)
        with registry.transaction():
            if not registry.builds.get(entry.id):
                raise NotFoundError(f"build {entry.id} has just been deleted, so {name}@{alias} was not moved.")
            # Two people who roll back at once mean one step, not two.
            if unless_moved_since not in (None, registry.aliases.last_move(name)):
                raise StoreError(f"an alias of '{name}' has just been moved. See `featurestore audit {name}` first.")
            if not is_ready():
                continue
            if (previous := registry.aliases.of_set(name).get(alias)) == entry.id:
                return Promotion(name, alias, "unchanged", entry.id, previous)
            event = Event(
                **signature,
                action=action,
                kind=KIND,
                name=name,
                version=entry.version,
                hash=entry.set.hash,
                message=message,
                details={"alias": alias, "build": entry.id, **({"previous": previous} if previous else {})},
            )
            registry.events.append([event])
        return Promotion(name, alias, action, entry.id, previous)
    raise StoreError(f"'{name}' kept being published meanwhile, so {name}@{alias} was not moved. Promote it again.")
