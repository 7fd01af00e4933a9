"""Which builds exist, what each holds that another could reuse, and which MLflow runs trained on them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, delete, insert, select, update

from featurestore.definitions.version import Key
from featurestore.display import Shown
from featurestore.errors import NotFoundError, suggest
from featurestore.storage.registry.aliases import Aliases, split_alias
from featurestore.storage.registry.database import Database, chunks
from featurestore.storage.registry.events import Authorship, Event
from featurestore.storage.registry.tables import builds, heads, results, runs, versions
from featurestore.storage.registry.versions import HASH_PREFIX


@dataclass(frozen=True)
class BuildEntry:
    id: str
    set: Key
    version: int
    manifest: dict[str, Any]  # the path and size of its file
    rows: dict[str, int]
    created_at: str
    mlflow_run: str | None = field(default=None, kw_only=True)

    def event(self, action: str, signature: Authorship, details: dict[str, Any], message: str = "") -> Event:
        """An audit event about this build. Its set's name is added to the `details`."""
        return Event(
            **signature,
            action=action,
            kind="build",
            name=self.id,
            version=self.version,
            hash=self.set.hash,
            message=message,
            details={"set": self.set.name, **details},
        )


class Builds:
    def __init__(self, database: Database, aliases: Aliases) -> None:
        self._database = database
        self._aliases = aliases

    def all(self) -> list[BuildEntry]:
        """Oldest first."""
        return self._where()

    def of_set(self, key: Key) -> list[BuildEntry]:
        return self._where(versions.c.name == key.name, versions.c.kind == key.kind, versions.c.hash == key.hash)

    def get(self, reference: str) -> BuildEntry | None:
        """The build whose id is, or starts with, `reference`, or the one behind an alias such as `fraud@prod`."""
        if (named := split_alias(reference)) and self._is_set(named[0]):
            if not (entry := self.get(id := self.behind(*named))):
                raise NotFoundError(
                    f"{reference} is build {id}, which has been deleted. "
                    f"Run `featurestore promote {reference} --back`, or promote another build."
                )
            return entry
        prefix = reference.removeprefix("build:")
        found = self._where(builds.c.id.startswith(prefix)) if HASH_PREFIX.fullmatch(prefix) else []
        if len(found) > 1:
            raise NotFoundError(f"the ids of {len(found)} builds start with {prefix}. Give more characters.")
        return found[0] if found else None

    def behind(self, name: str, alias: str) -> str:
        """The id of the build that an alias of the set `name` stands for, even if that has been deleted."""
        if alias not in (aliases := self._aliases.of_set(name)):
            hint = suggest(alias, aliases) or f" Set it with `featurestore promote BUILD --as {alias}`."
            raise NotFoundError(f"set '{name}' has no alias '{alias}'.{hint}")
        return aliases[alias]

    def holding(self, keys: Sequence[str]) -> list[str]:
        """The ids of builds that between them hold every one of `keys` that any does: for each key, the newest."""
        newest: dict[str, tuple[str, str]] = {}
        for some in chunks(keys):
            query = select(results.c.key, builds.c.created_at, builds.c.id).join(builds).where(results.c.key.in_(some))
            newest |= {key: (at, id) for key, at, id in self._database.rows(query.order_by(builds.c.created_at))}
        return [id for _, id in sorted(set(newest.values()))]

    def add(self, entry: BuildEntry, keys: Iterable[str]) -> None:
        version = select(versions.c.id).filter_by(**entry.set._asdict()).scalar_subquery()
        fields = {name: value for name, value in vars(entry).items() if name in builds.c}
        with self._database.writing() as connection:
            connection.execute(insert(builds).values(version_id=version), fields | {"used_at": entry.created_at})
            connection.execute(insert(results), [{"key": key, "build_id": entry.id} for key in set(keys)])

    def delete(self, id: str) -> None:
        with self._database.writing() as connection:
            connection.execute(delete(builds).filter_by(id=id))

    def redirect(self, id: str, manifest: dict[str, Any], rows: dict[str, int], *, reusable: bool) -> None:
        """Give a build the manifest that `erase` wrote for it."""
        with self._database.writing() as connection:
            connection.execute(update(builds).filter_by(id=id).values(manifest=manifest, rows=rows))
            if not reusable:
                connection.execute(delete(results).filter_by(build_id=id))

    def set_run(self, id: str, mlflow_run: str) -> None:
        with self._database.writing() as connection:
            connection.execute(update(builds).filter_by(id=id).values(mlflow_run=mlflow_run))

    def _is_set(self, name: str) -> bool:
        return bool(self._database.rows(select(heads.c.name).filter_by(kind="set", name=name)))

    def _where(self, *conditions: ColumnElement[bool]) -> list[BuildEntry]:
        query = select(builds, versions.c.name, versions.c.hash, versions.c.number).join(versions).where(*conditions)
        return [
            BuildEntry(
                r.id, Key("set", r.name, r.hash), r.number, r.manifest, r.rows, r.created_at, mlflow_run=r.mlflow_run
            )
            for r in self._database.rows(query.order_by(builds.c.created_at))
        ]


@dataclass(frozen=True, repr=False)
class LinkedRun(Shown):
    """A link outlives its build, so that a model can still say what it was trained on."""

    build_id: str
    run_id: str
    # The tracking store that holds the run, and the one that holds its models: see `tracking.address`.
    tracking: str
    models: str
    linked_at: str
    # Whether the run itself has been given its input and tags.
    logged: bool = False

    @property
    def uri(self) -> str:
        return f"runs:/{self.run_id}"


class LinkedRuns:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of_builds(self, build_ids: Collection[str]) -> list[LinkedRun]:
        """Oldest first. The runs that log the builds themselves are not among them."""
        wanted = set(build_ids)
        return [link for link in self._where() if link.build_id in wanted]

    def of_run(self, run_id: str) -> list[LinkedRun]:
        return self._where(runs.c.run_id == run_id)

    def all(self) -> list[LinkedRun]:
        return self._where()

    def get(self, build_id: str, run_id: str) -> LinkedRun | None:
        return next(iter(self._where(runs.c.build_id == build_id, runs.c.run_id == run_id)), None)

    def add(self, link: LinkedRun) -> None:
        with self._database.writing() as connection:
            connection.execute(insert(runs).values(**vars(link)))

    def mark_logged(self, link: LinkedRun) -> None:
        with self._database.writing() as connection:
            connection.execute(update(runs).filter_by(build_id=link.build_id, run_id=link.run_id).values(logged=True))

    def _where(self, *conditions: ColumnElement[bool]) -> list[LinkedRun]:
        query = select(runs).where(*conditions).order_by(runs.c.linked_at)
        return [LinkedRun(**row._asdict()) for row in self._database.rows(query)]
