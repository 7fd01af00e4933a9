"""Aliases, such as `fraud@prod`: names that people move from one build of a set to another.

They have no table. Each move is an audit event of kind `alias`, filed under the set's name, so the log cannot disagree
with where an alias points. Every query here goes through the log's index of names.
"""

import re
from collections import defaultdict

from sqlalchemy import ColumnElement, func, select

from featurestore.errors import DefinitionError
from featurestore.storage.registry.database import Database
from featurestore.storage.registry.tables import events, heads

KIND = "alias"
PROMOTED, ROLLED_BACK, REMOVED = "promoted", "rolled back", "removed"

_NAME = re.compile(r"[a-z][a-z0-9_-]{0,63}")
_VERSION_OR_HASH = re.compile(r"v?[0-9]+|[0-9a-f]{6,}")
_ALIAS = events.c.details["alias"].as_string()


def check_alias(name: str) -> None:
    """Refuse a name that an alias cannot have."""
    if _VERSION_OR_HASH.fullmatch(name):
        raise DefinitionError(f"the alias '{name}' looks like a version or a hash. Choose a word, such as prod.")
    if not _NAME.fullmatch(name):
        raise DefinitionError(
            f"'{name}' cannot be an alias. Write up to 64 small letters, digits, underscores and hyphens, "
            "starting with a letter, such as prod."
        )


def split_alias(reference: str) -> tuple[str, str] | None:
    """The set's name and the alias in `[set:]name@alias`, or None if `reference` has another form."""
    name, _, alias = reference.removeprefix("set:").partition("@")
    is_alias = re.fullmatch(r"[\w-]+", name) and _NAME.fullmatch(alias) and not _VERSION_OR_HASH.fullmatch(alias)
    return (name, alias) if is_alias else None


class Aliases:
    """Reads aliases. `storage.promotion` moves them."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def of_set(self, name: str) -> dict[str, str]:
        """The id of the build behind each of a set's aliases. `gc --force` may have deleted that build since."""
        return {alias: build for _, alias, build in self._current(events.c.name == name)}

    def by_build(self) -> dict[str, list[str]]:
        """By the id of each aliased build in the store, its aliases in full, such as `fraud@prod`."""
        found = defaultdict(list)
        for name, alias, build in self._current(events.c.name.in_(select(heads.c.name).filter_by(kind="set"))):
            found[build].append(f"{name}@{alias}")
        return dict(found)

    def last_move(self, name: str) -> int:
        """A number that grows whenever one of a set's aliases moves. It is 0 if none ever has."""
        rows = self._database.rows(select(events.c.sequence).filter_by(name=name, kind=KIND))
        return max((row.sequence for row in rows), default=0)

    def trail(self, name: str, alias: str) -> list[str]:
        """The builds that an alias can go back through, oldest first, and last the one that it stands for now."""
        query = select(events.c.action, events.c.details).filter_by(name=name, kind=KIND)
        trail: list[str] = []
        moves = self._database.rows(query.order_by(events.c.sequence))
        for move in (move for move in moves if move.details["alias"] == alias):
            if move.action == PROMOTED:
                trail.append(move.details["build"])
            else:
                trail = trail[:-1] if move.action == ROLLED_BACK else []
        return trail

    def _current(self, sets: ColumnElement[bool]) -> list[tuple[str, str, str]]:
        """The set, the alias and the build of each alias's last move, unless that removed it."""
        last = select(func.max(events.c.sequence)).where(sets, events.c.kind == KIND).group_by(events.c.name, _ALIAS)
        query = select(events.c.name, events.c.action, events.c.details).where(events.c.sequence.in_(last))
        moves = (row for row in self._database.rows(query) if row.action != REMOVED)
        return sorted((row.name, row.details["alias"], row.details["build"]) for row in moves)
