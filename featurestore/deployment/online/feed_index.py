"""What a feed knows of its source: how its rows are read, and an index of the states that it already holds.

The index is how a push tells a retry from a correction. `prepare_feed` fills it from the source's files.
"""

import secrets
import struct
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any, Self

import pyarrow as pa
from pydantic_core import to_json

from featurestore.build.job import Job
from featurestore.build.pushed import PushedPart, conformed, rows_in
from featurestore.definitions.source import SourceSettings
from featurestore.definitions.validation import dump, validate
from featurestore.definitions.version import Key
from featurestore.deployment.online.feeds import Feed
from featurestore.deployment.online.layout import Extent, encoded, event_ids, instants_of
from featurestore.engine.blanks import are_blank
from featurestore.engine.frame import Frame
from featurestore.expr.nodes import Type
from featurestore.hashing import content_hash
from featurestore.names import ColumnNames
from featurestore.storage.erasures import ErasedKeys
from featurestore.storage.files import Record, StoredFile

# Rows by column, with values as records hold them.
Columns = dict[str, list[Any]]
# What the index holds of one state: when it is available, and a digest of its other values.
INDEXED = struct.Struct("<q8s")
_ROWS_PER_BATCH = 20_000


class FeedLayout(Record):
    """What a feed says of its source, so that a pusher needs none of the source's files."""

    feed: str
    source: str  # the version, as `name@hash`
    settings: dict[str, Any]
    columns: dict[str, Type]
    reading: dict[str, Any]
    # The index's generation has the states of these files and batches, and was begun after the entry `begun`.
    generation: str
    files: Extent = Extent()
    parts: Extent = Extent()
    begun: int
    rows: int = 0
    # For each column that has a `max_missing`, how many of those rows lack it.
    nulls: dict[str, int]
    # The keys whose rows are dropped.
    erased: Sequence[ErasedKeys] = ()

    @classmethod
    def of(cls, feed: Feed) -> Self | None:
        return cls.model_validate_json(content) if (content := feed.layout()) else None

    def roles(self) -> "Roles":
        return Roles(validate(SourceSettings, self.settings), self.columns)

    @property
    def revision(self) -> str:
        return content_hash(self.model_dump(mode="json"))[:16]


class Roles:
    """The roles of a live source's columns, and how the index knows a row."""

    def __init__(self, settings: SourceSettings, columns: Mapping[str, Type]) -> None:
        assert settings.time
        find, self.settings, self.types = ColumnNames(columns, "the source").find, settings, dict(columns)
        self.id, self.time = [find(name) for name in settings.id], find(settings.time)
        self.available, self.deleted, self.valid_to = (
            name and find(name) for name in (settings.available, settings.deleted, settings.valid_to)
        )
        self.checks = {find(name): checks for name, checks in settings.checks.items()}
        self.unique = [name for name, checks in self.checks.items() if checks.unique]
        # The column that a row may leave to its arrival.
        self.arrival = self.available if self.available != self.time else None

    @property
    def form(self) -> object:
        """All that decides what the index holds of a row."""
        names = [self.id, self.time, self.available, self.deleted, self.unique]
        return [[*self.types.items()], names, self.settings.timezone, self.settings.known]

    def instants(self, name: str, values: list[Any], *, at_end: bool = False) -> list[Any]:
        return instants_of(values, self.types[name], self.settings.timezone, at_end=at_end)

    def known(self, columns: Columns) -> list[int]:
        name = self.available or self.time
        return self.instants(name, columns[name], at_end=self.settings.known == "end")

    def names(self, columns: Columns) -> list[bytes]:
        """The name of each row's event in the index."""
        return list(map(to_json, event_ids([columns[name] for name in self.id])))

    def unique_names(self, name: str, columns: Columns) -> list[bytes | None]:
        """The names under which the index notes the values of a column that must be unique."""
        prefix, values = to_json(name) + b"=", event_ids([columns[name]])
        return [None if value is None else prefix + to_json(value) for value in values]

    def every_name(self, columns: Columns) -> list[Sequence[bytes | None]]:
        """For the id, and for each column that must be unique, the name of each row in the index."""
        return [self.names(columns), *(self.unique_names(name, columns) for name in self.unique)]

    def digests(self, columns: Columns) -> list[bytes]:
        compared = (
            map(bool, columns[name]) if name == self.deleted else columns[name]
            for name in self.types
            if name != self.arrival
        )
        return [blake2b(to_json(row), digest_size=8).digest() for row in zip(*compared, strict=True)]


def live_version(job: Job, name: str) -> Key | None:
    """The current version of a source, if it is live."""
    job.load([source := job.backend.registry.versions.find(name, "source").key])
    return source if source.name == name and job.graph.source(source).refresh == "live" else None


def prepare_feed(job: Job, source: Key, feed: Feed) -> FeedLayout:
    """Tell a feed of today's data of its source, and add to its index the states that it lacks."""
    snapshot, settings = job.files_of(source), job.graph.source(source)
    roles, own = Roles(settings, snapshot.columns), [part.file for part in snapshot.files]
    counted = [name for name, checks in roles.checks.items() if checks.max_missing is not None]
    reading = {name: snapshot.reading.get(name, {}) for name in ("settings", "columns", "trimmed")}
    reading |= {name: list(snapshot.reading.get(name, ())) for name in ("dates", "doubts")}

    def unindexed(layout: FeedLayout) -> list[PushedPart]:
        """The batches whose states were not indexed in this form as they were pushed."""
        parts = job.pushed_to(source.name)
        return [p for p in parts if p.feed != layout.feed or p.through <= layout.begun or p.columns != layout.columns]

    def paths(files: Iterable[StoredFile]) -> list[str]:
        return [file.path for file in files]

    def has_only_grown(old: FeedLayout) -> bool:
        is_alike = old.roles().form == roles.form and [*old.nulls] == counted
        return is_alike and old.files.begins(paths(own)) and old.parts.begins(paths(p.file for p in unindexed(old)))

    known: dict[str, Any] = {
        "source": source.short,
        "settings": dump(settings),
        "columns": snapshot.columns,
        "reading": reading,
        "erased": job.erasures.of_source(source.name, settings.key),
    }
    while True:
        if (old := FeedLayout.of(feed)) and has_only_grown(old):
            layout = old.model_copy(update=known)
        else:
            id, nulls = old.feed if old else secrets.token_hex(8), dict.fromkeys(counted, 0)
            generation = content_hash([roles.form, paths(own), old and old.revision])[:16]
            layout = FeedLayout(**known, feed=id, generation=generation, begun=feed.state().last, nulls=nulls)
        parts = unindexed(layout)
        added = [
            *own[layout.files.count :],
            *(conformed(p, snapshot, job.staging) for p in parts[layout.parts.count :]),
        ]
        rows = rows_in(added, snapshot.columns, job.staging)
        nulls = _index(job, feed, layout, roles, rows)
        extents = {"files": Extent.of(paths(own)), "parts": Extent.of(paths(part.file for part in parts))}
        layout = layout.model_copy(update=extents | {"rows": layout.rows + len(rows), "nulls": nulls})
        before, content = old.revision if old else "", layout.model_dump_json().encode()
        if layout.revision == before or feed.set_layout(
            before, layout.feed, layout.revision, layout.generation, content
        ):
            return layout


def _index(job: Job, feed: Feed, layout: FeedLayout, roles: Roles, rows: Frame) -> dict[str, int]:
    """Add the states of some rows to the layout's generation. Gives its counts of NULLs, with theirs."""
    nulls = dict(layout.nulls)
    for start, scanned in rows.scan(list(roles.types)):
        for first in range(0, len(scanned), _ROWS_PER_BATCH):
            job.progress(f"Indexing {feed.name}", start + first, len(rows))
            batch = scanned.slice(first, _ROWS_PER_BATCH)
            batch = batch.filter(~are_blank(batch)) if layout.erased else batch
            columns = {name: encoded(batch[name]) for name in roles.types}
            known = [0 if moment is None else moment for moment in roles.known(columns)]
            states = list(map(INDEXED.pack, known, roles.digests(columns)))
            names = roles.every_name(columns)
            pairs = [(name, state) for some in names for name, state in zip(some, states, strict=True) if name]
            feed.hold(layout.generation, pairs)
            nulls = {name: count + batch[name].null_count for name, count in nulls.items()}
    return nulls


def index_names(feed: Feed, rows: pa.Table) -> list[bytes]:
    """Every name under which a feed's index may hold some rows."""
    layout = FeedLayout.of(feed)
    assert layout
    roles, given = layout.roles(), ColumnNames(rows.column_names, "")
    columns = {name: encoded(rows[given.find(name)]) if name in given else [None] * len(rows) for name in roles.types}
    return [name for names in roles.every_name(columns) for name in names if name]
