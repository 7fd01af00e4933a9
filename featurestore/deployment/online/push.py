"""Pushing rows to a live source: reading and checking them, adding them to its feed, and moving them into the store."""

import math
import os
import secrets
import struct
import threading
import time
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import compress, groupby, takewhile
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pydantic_core import from_json, to_json

from featurestore import limits
from featurestore.build.checks import conditions_of
from featurestore.build.job import Job, start_job, surviving_gc
from featurestore.build.pushed import ACTION, KIND, PushedPart, conformed, pushed_parts, rows_in, write_batch
from featurestore.definitions.source import SourceSettings
from featurestore.definitions.validation import dump, validate
from featurestore.definitions.version import Key
from featurestore.deployment.online.feeds import Entry, Feed, LayoutChangedError
from featurestore.deployment.online.layout import (
    Cursor,
    Extent,
    StaleError,
    decoded_column,
    decoder,
    encoded,
    encoded_values,
    event_ids,
    instants_of,
    shown,
)
from featurestore.deployment.online.publications import RacedError, open_feed
from featurestore.display import Shown
from featurestore.engine.blanks import are_blank
from featurestore.engine.frame import Frame
from featurestore.engine.history.keys import DAY
from featurestore.engine.history.timing import from_wall, midnight
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, DefinitionError, about, suggest
from featurestore.expr.nodes import Type, column
from featurestore.expr.scalar import RowProgram
from featurestore.expr.values import local_times
from featurestore.hashing import content_hash
from featurestore.names import ColumnNames
from featurestore.sources.erased import are_erased
from featurestore.sources.fields import Field, FieldError, columns_of, names_of
from featurestore.sources.new_rows import read_new_rows, recorded_rule
from featurestore.storage.backend import Backend, author, git_commit
from featurestore.storage.erasures import ErasedKeys
from featurestore.storage.files import Record, StoredFile
from featurestore.storage.registry.events import Event

# Rows by column, with values as records hold them.
Columns = dict[str, list[Any]]
# What the index holds of one state: when it is available, and a digest of its other values.
_STATE = struct.Struct("<q8s")
_ROWS_PER_BATCH = 20_000
# Up to so many rows of a frame are read more quickly one value at a time.
_FEW_ROWS = 20


@dataclass(frozen=True)
class Pushed(Shown):
    """What a push did: `rows` were given for the `source`, and `new` of them were not already held."""

    source: str
    rows: int
    new: int


class RowError(FieldError):
    """A pushed row is refused. `row` counts from 0."""

    def __init__(self, row: int, field: str, problem: str) -> None:
        super().__init__(f"row {row}: {problem}", field)
        self.row = row


class TooLargeError(DataError):
    """A request or a push is past a limit."""


class Layout(Record):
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

    @property
    def revision(self) -> str:
        return content_hash(self.model_dump(mode="json"))[:16]


class Pushers:
    """Pushes to any live source of a store, and keeps each one's feed open. Threads may share it."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._feeds: dict[str, Feed] = {}
        self._open: dict[str, _Pusher] = {}

    def push(self, source: str, rows: Any) -> Pushed:
        """Add a dict, a list of them, a frame or a file. They are taken whole, or refused."""
        while True:
            pusher = self._open.get(source) or self._opened(source)
            try:
                with about(f"pushing to '{source}'"):
                    is_path = isinstance(rows, str | os.PathLike)
                    return pusher.push(pusher.read_file(self._backend, Path(rows)) if is_path else rows)
            except LayoutChangedError:
                self._open.pop(source, None)
            except DataError:
                if pusher.feed.state().revision == pusher.revision:
                    raise
                self._open.pop(source, None)  # a newer layout may accept them

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()

    @surviving_gc
    def _opened(self, name: str) -> "_Pusher":
        with self._lock, start_job(self._backend) as job:
            if not (source := live_version(job, name)):
                raise DefinitionError(f"source '{name}' takes no pushed rows. Give it `refresh: live` and an `id`.")
            if name not in self._feeds:
                self._feeds[name] = open_feed(self._backend.settings, name)
            layout = _layout_of(feed := self._feeds[name])
            if not layout or layout.source != source.short:
                layout = prepare_feed(job, source, feed)
                job.keep_ingests()
            pusher = self._open[name] = _Pusher(feed, layout)
            return pusher


class _Schema:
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
        roles = [self.id, self.time, self.available, self.deleted, self.unique]
        return [[*self.types.items()], roles, self.settings.timezone, self.settings.known]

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

    def digests(self, columns: Columns) -> list[bytes]:
        compared = (
            map(bool, columns[name]) if name == self.deleted else columns[name]
            for name in self.types
            if name != self.arrival
        )
        return [blake2b(to_json(row), digest_size=8).digest() for row in zip(*compared, strict=True)]


class _Pusher:
    """Pushes to one feed, for as long as it has this layout."""

    def __init__(self, feed: Feed, layout: Layout) -> None:
        self.feed, self.revision, self._layout = feed, layout.revision, layout
        self._schema = schema = _Schema(validate(SourceSettings, layout.settings), layout.columns)
        self._fields = {
            name: Field(name, name, type, recorded_rule(layout.reading, name, type))
            for name, type in layout.columns.items()
        }
        self._optional = {schema.arrival, schema.deleted, schema.valid_to, *layout.reading["doubts"]}
        self._required = layout.columns.keys() - self._optional
        with local_times(schema.settings.timezone):
            conditions = {
                name: conditions_of(column(name, layout.columns[name]), checks)
                for name, checks in schema.checks.items()
            }
        self._conditions = {name: RowProgram(each).run for name, each in conditions.items() if each}
        self._rows, self._nulls = layout.rows, dict(layout.nulls)

    def read_file(self, backend: Backend, path: Path) -> pa.Table:
        layout, path = self._layout, path.expanduser().absolute()
        if path.is_file():
            _check_size(path.stat().st_size)
        with start_job(backend) as job:
            names = {name: name for name in layout.columns}
            rows = read_new_rows(path, layout.columns, layout.reading, names, names, job.staging, job.resources)
            _check_rows(len(rows))
            columns = {name: column(name, type) for name, type in layout.columns.items() if name in rows}
            if not columns:
                raise DataError(f"{path.name} has none of the source's columns.")
            return Rows(rows, {}, job.resources).collect(columns)

    def push(self, given: Any) -> Pushed:
        rows = [given] if isinstance(given, Mapping) else given
        columns = self._read_rows(rows) if isinstance(rows, list | tuple) else self._read_frame(rows)
        schema, given_count = self._schema, len(columns[self._schema.time])
        count = len((columns := self._without_erased(columns))[schema.time])
        names, digests = schema.names(columns), schema.digests(columns)
        unique = {name: schema.unique_names(name, columns) for name in schema.unique}
        are_stamped = [value is None for value in columns[schema.arrival]] if schema.arrival else [False] * count
        # The first attempt assumes that the index has none of the rows. It mostly has not, which saves asking.
        assumed: dict[bytes, bytes] = {}
        while True:
            stamped = self._stamped(columns, are_stamped)
            self._check(stamped)
            new, replaced, states = self._new(names, digests, unique, schema.known(stamped), are_stamped, assumed)
            if not new:
                return Pushed(self.feed.name, given_count, 0)
            if len(new) < count:
                stamped = {name: [values[row] for row in new] for name, values in stamped.items()}
            nulls = self._count_missing(stamped, new)
            _check_size(len(entry := Entry(schema.types, stamped, replaced).pack(self._layout.feed)))
            if not (surprises := self.feed.append(self.revision, entry, states, assumed)):
                self._rows, self._nulls = self._rows + len(new), nulls
                return Pushed(self.feed.name, given_count, len(new))
            assumed |= surprises

    def _without_erased(self, columns: Columns) -> Columns:
        for keys in self._layout.erased:
            if names := keys.columns_among(columns):
                parts = [pa.chunked_array([decoded_column(columns[n], self._layout.columns[n])]) for n in names]
                kept = ~are_erased(keys, parts)
                columns = {name: list(compress(values, kept)) for name, values in columns.items()}
        return columns

    def _read_rows(self, given: Sequence[Any]) -> Columns:
        _check_rows(len(given))
        every, rows, lacking = self._fields.keys(), list(given), []
        for number, row in enumerate(given):
            if not (type(row) is dict and self._required <= row.keys() <= every):
                try:
                    names = ColumnNames(names_of(row), "it")
                    rows[number] = {name: row[names.find(name)] for name in every if name in names}
                except DataError as error:
                    raise RowError(number, "", str(error)) from None
                lacking += [(number, name, names) for name in every if name in self._required and name not in names][:1]
        columns = {}
        for name, field in self._fields.items():
            values, read = list[Any](), field.read
            try:
                for row in rows:
                    values.append(read(row.get(name)))
            except FieldError as error:
                raise RowError(len(values), name, str(error)) from None
            columns[name] = encoded_values(values, field.type)
        for number, name, names in lacking:
            self._refuse_missing(columns, number, name, names)
        return columns

    def _read_frame(self, frame: Any) -> Columns:
        given, count = columns_of(frame)
        _check_rows(count)
        names = ColumnNames(given, "the frame")
        columns: Columns = {name: [None] * count for name in self._fields}
        for name, field in self._fields.items():
            if name in names and count <= _FEW_ROWS:
                columns[name] = encoded_values(field.read_values(given[names.find(name)]), field.type)
            elif name in names:
                columns[name] = encoded(field.read_column(given[names.find(name)]))
        for name in self._fields:
            for row in range(count) if name in self._required and name not in names else ():
                self._refuse_missing(columns, row, name, names)
        return columns

    def _refuse_missing(self, columns: Columns, row: int, name: str, given: ColumnNames) -> None:
        """A deletion need hold no more than its id."""
        if not (self._schema.deleted and columns[self._schema.deleted][row]):
            near = suggest(name, (other for other in given if other not in self._fields))
            hint = near.replace("Did you mean", "Is it") if "Did" in near else " Give null if it has no value."
            raise RowError(row, name, f"field '{name}' is missing.{hint}")

    def _stamped(self, columns: Columns, are_stamped: list[bool]) -> Columns:
        """The rows, with this moment in place of each `available` that they left out."""
        if not (name := self._schema.arrival) or not any(are_stamped):
            return columns
        now, zone = time.time_ns() // 1_000, self._schema.settings.timezone
        if self._holds_dates(name):
            today = midnight(pa.array([now]).to_numpy(), zone)
            now = int((today if self._schema.types[name] == "date" else from_wall(today, zone))[0])
        return columns | {name: [now if value is None else value for value in columns[name]]}

    def _holds_dates(self, name: str) -> bool:
        return self._schema.types[name] == "date" or name in self._layout.reading["dates"]

    def _check(self, columns: Columns) -> None:
        """Refuse a row that would stop a build, that is ahead of the clock, or that fails a check of the source."""
        schema = self._schema
        deleted = columns[schema.deleted] if schema.deleted else None
        needed = dict.fromkeys(schema.id, "an event's `id`") | {schema.time: "the source's `time`"}
        for name, role in (
            {name: "`not_null`" for name, each in schema.checks.items() if each.not_null} | needed
        ).items():
            for row, value in enumerate(columns[name]) if None in columns[name] else ():
                if value is None and (name in (*schema.id, schema.available) or not (deleted and deleted[row])):
                    raise RowError(row, name, f"field '{name}' is {role}, so it cannot be null.")
        latest = time.time_ns() // 1_000 + limits.PUSH_AHEAD_SECONDS * 10**6
        for name in filter(None, (schema.time, schema.arrival)):
            for row, moment in enumerate(instants := schema.instants(name, columns[name])):
                if moment is not None and moment > latest:
                    ahead = f"more than {limits.PUSH_AHEAD_SECONDS} seconds ahead of the clock"
                    raise RowError(row, name, f"field '{name}' is {shown(moment)}, which is {ahead}. Check its zone.")
            if schema.types[name] != "date" and self._holds_dates(name):
                self._refuse_times_of_day(name, instants)
        for name, conditions in self._conditions.items():
            for row, value in enumerate(map(decoder(schema.types[name]) or (lambda same: same), columns[name])):
                if failed := next((what for what, holds in conditions({name: value}).items() if holds), None):
                    raise RowError(row, name, f"field '{name}' {failed}, which fails the source's checks.")

    def _refuse_times_of_day(self, name: str, instants: list[int | None]) -> None:
        zone, moments = self._schema.settings.timezone, pa.array(instants, pa.int64()).fill_null(DAY).to_numpy()
        for row in (from_wall(midnight(moments, zone), zone) != moments).nonzero()[0].tolist():
            if instants[row] is not None:
                raise RowError(row, name, f"field '{name}' has a time of day, and the source has only dates there.")

    def _count_missing(self, columns: Columns, rows: list[int]) -> dict[str, int]:
        """`max_missing` is a share of the rows that were published, and of those that this process has pushed since."""
        nulls = {name: count + columns[name].count(None) for name, count in self._nulls.items()}
        for name, count in nulls.items():
            most = self._schema.checks[name].max_missing or 0
            if count > self._nulls[name] and count > math.floor(most * (self._rows + len(rows))):
                problem = f"field '{name}' is null, and would then be in more than {most:.1%} of the source's rows."
                raise RowError(rows[columns[name].index(None)], name, problem)
        return nulls

    def _new(
        self,
        names: list[bytes],
        digests: list[bytes],
        unique: Mapping[str, list[bytes | None]],
        known: list[int],
        are_stamped: list[bool],
        assumed: Mapping[bytes, bytes],
    ) -> tuple[list[int], list[int | None], dict[bytes, bytes]]:
        """The rows that the index lacks, when a state that it holds replaces each, and what they add to the index."""
        schema, rows, replaced, added = self._schema, [], [], dict[bytes, bytes]()
        for row, name in enumerate(names):
            state, until = _STATE.pack(known[row], digests[row]), None
            if name in assumed or name in added:
                held = list(_STATE.iter_unpack(assumed.get(name, b"") + added.get(name, b"")))
                # A retry gets a new arrival time, and must not undo a later correction.
                if any(digest == digests[row] and (at == known[row] or are_stamped[row]) for at, digest in held):
                    continue
                if not schema.available:
                    raise RowError(
                        row,
                        schema.id[0],
                        f"field '{schema.id[0]}' is that of a row with other values, and the source has no `available` "
                        "to say when each took effect. Set `available`, or give the row an id of its own.",
                    )
                until = min((at for at, _ in held if at > known[row]), default=None)
            for field, values in unique.items():
                if value := values[row]:
                    if value in assumed or value in added:
                        raise RowError(row, field, f"field '{field}' is not unique, which fails the source's checks.")
                    added[value] = state
            added[name] = added.get(name, b"") + state
            rows.append(row)
            replaced.append(until)
        return rows, replaced, added


def read_lines(file: BinaryIO) -> list[Any]:
    """The rows of some JSON Lines, such as a command's input."""
    _check_size(len(content := file.read(limits.PUSH_BYTES + 1)))
    rows = []
    for line in filter(bytes.strip, content.removeprefix(BOM_UTF8).splitlines()):
        try:
            rows.append(from_json(line))
        except ValueError as error:
            raise RowError(len(rows), "", f"it is not JSON: {error}. Give one object on each line.") from None
    return rows


def _check_rows(count: int) -> None:
    if count > limits.PUSH_ROWS:
        raise TooLargeError(f"there are {count:,} rows, and the limit is {limits.PUSH_ROWS:,}. Split them.")


def _check_size(size: int) -> None:
    if size > limits.PUSH_BYTES:
        raise TooLargeError(f"the rows are larger than the limit of {limits.PUSH_BYTES:,} bytes. Split them.")


def live_version(job: Job, name: str) -> Key | None:
    """The current version of a source, if it is live."""
    job.load([source := job.backend.registry.versions.find(name, "source").key])
    return source if source.name == name and job.graph.source(source).refresh == "live" else None


def _layout_of(feed: Feed) -> Layout | None:
    return Layout.model_validate_json(content) if (content := feed.layout()) else None


def prepare_feed(job: Job, source: Key, feed: Feed) -> Layout:
    """Tell a feed of today's data of its source, and add to its index the states that it lacks."""
    snapshot, settings = job.files_of(source), job.graph.source(source)
    schema, own = _Schema(settings, snapshot.columns), [part.file for part in snapshot.files]
    counted = [name for name, checks in schema.checks.items() if checks.max_missing is not None]
    reading = {name: snapshot.reading.get(name, {}) for name in ("settings", "columns", "trimmed")}
    reading |= {name: list(snapshot.reading.get(name, ())) for name in ("dates", "doubts")}

    def unindexed(layout: Layout) -> list[PushedPart]:
        """The batches whose states were not indexed in this form as they were pushed."""
        parts = job.pushed_to(source.name)
        return [p for p in parts if p.feed != layout.feed or p.through <= layout.begun or p.columns != layout.columns]

    def paths(files: Sequence[StoredFile]) -> list[str]:
        return [file.path for file in files]

    while True:
        old = _layout_of(feed)
        known: dict[str, Any] = {
            "source": source.short,
            "settings": dump(settings),
            "columns": snapshot.columns,
            "reading": reading,
        }
        known["erased"] = job.erasures.of_source(source.name, settings.key)
        if (
            old
            and (_Schema(validate(SourceSettings, old.settings), old.columns).form, [*old.nulls])
            == (schema.form, counted)
            and old.files.begins(paths(own))
            and old.parts.begins(paths([part.file for part in unindexed(old)]))
        ):
            layout = old.model_copy(update=known)
        else:
            id, nulls = old.feed if old else secrets.token_hex(8), dict.fromkeys(counted, 0)
            generation = content_hash([schema.form, paths(own), old and old.revision])[:16]
            layout = Layout.model_validate(
                known | {"feed": id, "generation": generation, "begun": feed.state().last, "nulls": nulls}
            )
        parts = unindexed(layout)
        added = [
            *own[layout.files.count :],
            *(conformed(p, snapshot, job.staging) for p in parts[layout.parts.count :]),
        ]
        rows = rows_in(added, snapshot.columns, job.staging)
        nulls = _index(job, feed, layout, schema, rows)
        extents = {"files": Extent.of(paths(own)), "parts": Extent.of(paths([part.file for part in parts]))}
        layout = layout.model_copy(update=extents | {"rows": layout.rows + len(rows), "nulls": nulls})
        before, content = old.revision if old else "", layout.model_dump_json().encode()
        if layout.revision == before or feed.set_layout(
            before, layout.feed, layout.revision, layout.generation, content
        ):
            return layout


def _index(job: Job, feed: Feed, layout: Layout, schema: _Schema, rows: Frame) -> dict[str, int]:
    """Add the states of some rows to the layout's generation. Gives its counts of NULLs, with theirs."""
    nulls = dict(layout.nulls)
    for start, scanned in rows.scan(list(schema.types)):
        for first in range(0, len(scanned), _ROWS_PER_BATCH):
            job.progress(f"Indexing {feed.name}", start + first, len(rows))
            batch = scanned.slice(first, _ROWS_PER_BATCH)
            batch = batch.filter(~are_blank(batch)) if layout.erased else batch
            columns = {name: encoded(batch[name]) for name in schema.types}
            known = [0 if moment is None else moment for moment in schema.known(columns)]
            states = list(map(_STATE.pack, known, schema.digests(columns)))
            named: list[Sequence[bytes | None]] = [
                schema.names(columns),
                *(schema.unique_names(name, columns) for name in schema.unique),
            ]
            pairs = [(name, state) for names in named for name, state in zip(names, states, strict=True) if name]
            feed.hold(layout.generation, pairs)
            nulls = {name: count + batch[name].null_count for name, count in nulls.items()}
    return nulls


def index_names(feed: Feed, rows: pa.Table) -> list[bytes]:
    """Every name under which a feed's index may hold some rows."""
    layout = _layout_of(feed)
    assert layout
    schema, given = (
        _Schema(validate(SourceSettings, layout.settings), layout.columns),
        ColumnNames(rows.column_names, ""),
    )
    columns = {name: encoded(rows[given.find(name)]) if name in given else [None] * len(rows) for name in schema.types}
    unique = (each for name in schema.unique for each in schema.unique_names(name, columns) if each)
    return [*schema.names(columns), *unique]


def stage_pushed(job: Job, name: str, feed: Feed) -> tuple[Cursor, list[PushedPart]]:
    """Make a job read the rows of a feed that the store lacks. Gives how far that is, and those rows' batches."""
    state = feed.state()  # first, since entries are trimmed only after their batch is recorded
    parts = job.pushed[name] = pushed_parts(job.backend.registry, name)
    through = max([state.trimmed, *(part.through for part in parts if part.feed == state.id)])
    first = len(parts)

    def tables(entries: Iterator[tuple[int, Entry]], types: Mapping[str, Type]) -> Iterator[pa.Table]:
        nonlocal through
        rows: Columns = {name: [] for name in types}
        for number, entry in entries:
            through = number
            for column_name, values in entry.columns.items():
                rows[column_name] += values
            if len(rows[column_name]) >= 10 * _ROWS_PER_BATCH:
                yield pa.table({each: decoded_column(rows[each], type) for each, type in types.items()})
                rows = {each: [] for each in types}
        yield pa.table({each: decoded_column(rows[each], type) for each, type in types.items()})

    # A busy feed has no end.
    entries = takewhile(lambda each: each[0] <= state.last, feed.since(state.id, through))
    for types, alike in groupby(entries, lambda each: each[1].types):
        file, rows = write_batch(tables(alike, types), types, len(parts), job.staging)
        parts.append(PushedPart(file=file, rows=rows, columns=types, feed=state.id, through=through))
    return Cursor(feed=state.id, through=through), parts[first:]


def move_into_store(job: Job, source: Key, feed: Feed) -> tuple[Cursor, int]:
    """Record in the store the rows of a feed that it lacks. Gives how far it now has them, and how many were new."""
    registry = job.backend.registry
    try:
        cursor, new = stage_pushed(job, source.name, feed)
    except StaleError:
        raise RacedError from None
    if new:
        who, commit, version = author(), git_commit(), job.graph[source].number
        with job.committing():
            if len(pushed_parts(registry, source.name)) + len(new) != len(job.pushed[source.name]):
                raise RacedError  # another publisher has just moved some of them
            registry.events.append(
                [
                    Event(
                        author=who,
                        action=ACTION,
                        kind=KIND,
                        name=source.name,
                        version=version,
                        hash=source.hash,
                        git_commit=commit,
                        details={"part": part.model_dump(mode="json")},
                    )
                    for part in new
                ]
            )
    return cursor, sum(part.rows for part in new)
