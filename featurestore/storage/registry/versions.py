"""Versions, and which is current for each name."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import CTE, ColumnElement, Row, bindparam, delete, func, insert, select

from featurestore.definitions.version import KINDS, Head, Key, Kind, Name, Version
from featurestore.errors import NotFoundError, listed, suggest
from featurestore.storage.registry.aliases import split_alias
from featurestore.storage.registry.database import Database, chunks
from featurestore.storage.registry.tables import heads, inputs, versions

HASH_PREFIX = re.compile(r"[0-9a-f]{8,64}")


class Versions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def heads(self, kind: Kind | None = None, name: str | None = None) -> list[Head]:
        """Current definitions, archived ones included, by name."""
        query = select(versions, heads.c.settings, heads.c.about, heads.c.location, heads.c.archived).join(heads)
        rows = self._database.rows(query.where(*_equal(kind=kind, name=name)))
        rows = sorted(rows, key=lambda row: (row.name, row.kind))  # a server's order depends on its locale
        return [Head(_version(row), row.settings, row.about, row.location, row.archived) for row in rows]

    def head(self, key: Key) -> Head:
        """Today's definition of the name that `key` is a version of."""
        return self.heads(key.kind, key.name)[0]

    def history(self, kind: Kind | None = None, name: str | None = None) -> list[Version]:
        """Every version, oldest first."""
        return self._where(*_equal(kind=kind, name=name))

    def find(self, reference: str, kind: Kind | None = None) -> Version:
        """The one version that `[kind:]name[@number or hash]`, or a hash alone, stands for."""
        found = self.matching(reference, kind)
        if len(found) > 1:
            options = listed(f"{version.key.kind}:{version}" for version in found)
            raise NotFoundError(f"'{reference}' could be any of {options}. Write one of those.")
        return found[0]

    def matching(self, reference: str, kind: Kind | None = None) -> list[Version]:
        """As `find`, but a name that several kinds share gives them all."""
        kind, name, pin = split_reference(reference, kind)
        current = self.heads(kind, name) if name else []
        if not current:
            if HASH_PREFIX.fullmatch(reference) and (found := self._where(*_equal(kind=kind), _hash_starts(reference))):
                return found
            names = [
                row.name for row in self._database.rows(select(versions.c.name).join(heads).where(*_equal(kind=kind)))
            ]
            hint = suggest(name, names) or (
                f" Nothing like it is registered in the store at {self._database.name}. Run `featurestore register`."
            )
            raise NotFoundError(f"there is no {kind or 'definition'} '{name}'.{hint}")
        if pin is None:
            return [head.version for head in current]
        is_number = re.fullmatch(r"[0-9]{1,7}", pin)
        if not is_number and not HASH_PREFIX.fullmatch(pin):
            hint = " An alias stands for a build that is already made." if split_alias(reference) else ""
            raise NotFoundError(
                f"in '{reference}', @ needs a version number, or eight or more characters of a hash.{hint}"
            )
        pinned = versions.c.number == int(pin) if is_number else _hash_starts(pin)
        if found := self._where(*_equal(kind=kind, name=name), pinned):
            return found
        latest = max(version.number for version in self.history(kind, name))
        raise NotFoundError(f"'{name}' has no version {pin}. Its versions run from 1 to {latest}.")

    def upstream(self, keys: Iterable[Key]) -> list[Version]:
        """The versions of `keys` and all that they read, each after its inputs."""
        return self._walk(keys, down=False)

    def downstream(self, keys: Iterable[Key]) -> list[Version]:
        """The versions of `keys` and all that read them, each after its inputs."""
        return self._walk(keys, down=True)

    def stored(self, keys: Iterable[Key]) -> list[Version]:
        """Those of `keys` that the registry holds."""
        queries = (select(versions).where(versions.c.id.in_(some)) for some in chunks([*self._ids(keys).values()]))
        return [_version(row) for query in queries for row in self._database.rows(query)]

    def latest_numbers(self) -> dict[Name, int]:
        """The number of the last version that each name has been given."""
        query = select(versions.c.kind, versions.c.name, func.max(versions.c.number))
        rows = self._database.rows(query.group_by(versions.c.name, versions.c.kind))
        return {(kind, name): number for kind, name, number in rows}

    def save(self, changed: Sequence[Head]) -> None:
        """Make each head current, storing its version if that is new. Inputs come before their readers."""
        with self._database.writing() as connection:
            keys = [head.version.key for head in changed]
            known = self._ids(keys)
            new = [head.version for head in changed if head.version.key not in known]
            if new:
                rows = [{**each.key._asdict(), "number": each.number, "body": each.body} for each in new]
                connection.execute(insert(versions), rows)
            reads = [(each.key, key) for each in new for key in each.inputs]
            ids = self._ids([*keys, *(key for _, key in reads)])
            if reads:
                connection.execute(insert(inputs), [{"version_id": ids[a], "input_id": ids[b]} for a, b in reads])
            same_name = (heads.c.kind == bindparam("kind"), heads.c.name == bindparam("name"))
            connection.execute(delete(heads).where(*same_name), [key._asdict() for key in keys])
            connection.execute(insert(heads), [_head_row(head, ids[head.version.key]) for head in changed])

    def _where(self, *conditions: ColumnElement[bool]) -> list[Version]:
        return [
            _version(row) for row in self._database.rows(select(versions).where(*conditions).order_by(versions.c.id))
        ]

    def _ids(self, keys: Iterable[Key]) -> dict[Key, int]:
        wanted, query = set(keys), select(versions.c.id, versions.c.kind, versions.c.name, versions.c.hash)
        queries = (query.where(versions.c.hash.in_(some)) for some in chunks([*{key.hash for key in wanted}]))
        found = {Key(*key): id for each in queries for id, *key in self._database.rows(each)}
        return {key: id for key, id in found.items() if key in wanted}

    def _walk(self, keys: Iterable[Key], *, down: bool) -> list[Version]:
        ids = [*self._ids(keys).values()]
        queries = (
            select(versions).where(versions.c.id.in_(select(_reachable(some, down=down)))) for some in chunks(ids)
        )
        found = {row.id: row for query in queries for row in self._database.rows(query)}
        return [_version(found[id]) for id in sorted(found)]


def _reachable(ids: Sequence[int], *, down: bool) -> CTE:
    """`ids`, and the versions that they read or, going `down`, that read them."""
    here, there = (inputs.c.input_id, inputs.c.version_id) if down else (inputs.c.version_id, inputs.c.input_id)
    found = select(versions.c.id).where(versions.c.id.in_(ids)).cte(recursive=True)
    return found.union(select(there).join(found, here == found.c.id))


def split_reference(reference: str, kind: Kind | None = None) -> tuple[Kind | None, str, str | None]:
    """The kind, name and pin in `[kind:]name[@pin]`."""
    for each in [kind] if kind else KINDS:
        if reference.startswith(f"{each}:"):
            kind, reference = each, reference.removeprefix(f"{each}:")
    name, at, pin = reference.partition("@")
    return kind, name, pin if at else None


def _equal(**values: str | None) -> list[ColumnElement[bool]]:
    return [versions.c[column] == value for column, value in values.items() if value is not None]


def _hash_starts(prefix: str) -> ColumnElement[bool]:
    return versions.c.hash.startswith(prefix)


def _version(row: Row[Any]) -> Version:
    return Version(Key(row.kind, row.name, row.hash), row.body, row.number)


def _head_row(head: Head, version_id: int) -> dict[str, Any]:
    key, fields = head.version.key, ("settings", "about", "location", "archived")
    return {"kind": key.kind, "name": key.name, "version_id": version_id} | {f: getattr(head, f) for f in fields}
