"""Pushing rows to a live source: reading and checking them, and adding them to its feed."""

import math
import os
import threading
import time
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pydantic_core import from_json

from featurestore import limits
from featurestore.build.checks import conditions_of
from featurestore.build.job import start_job, surviving_gc
from featurestore.deployment.online.feed_index import INDEXED, Columns, FeedLayout, live_version, prepare_feed
from featurestore.deployment.online.feeds import Feed, FeedEntry, LayoutChangedError
from featurestore.deployment.online.layout import decoded_column, decoder, encoded, encoded_values, shown
from featurestore.deployment.online.publications import Feeds
from featurestore.display import Shown
from featurestore.engine.history.keys import DAY
from featurestore.engine.history.timing import from_wall, midnight
from featurestore.engine.rows import Rows
from featurestore.errors import DataError, DefinitionError, about
from featurestore.expr.nodes import column
from featurestore.expr.scalar import RowProgram
from featurestore.expr.values import local_times
from featurestore.names import ColumnNames
from featurestore.sources.erased import are_erased
from featurestore.sources.fields import Field, FieldError, Fields, columns_of, names_of
from featurestore.sources.new_rows import read_new_rows, recorded_rule
from featurestore.storage.backend import Backend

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
        self.row, self.problem = row, problem


class TooLargeError(DataError):
    """A request or a push is past a limit."""


class Pushers:
    """Pushes to any live source of a store, and keeps each one's feed open. Threads may share it."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._lock = backend, threading.Lock()
        self._feeds = Feeds(backend.settings)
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
        self._feeds.close()

    @surviving_gc
    def _opened(self, name: str) -> "_Pusher":
        with self._lock, start_job(self._backend) as job:
            if not (source := live_version(job, name)):
                raise DefinitionError(f"source '{name}' takes no pushed rows. Give it `refresh: live` and an `id`.")
            layout = FeedLayout.of(feed := self._feeds[name])
            if not layout or layout.source != source.short:
                layout = prepare_feed(job, source, feed)
                job.keep_ingests()
            pusher = self._open[name] = _Pusher(feed, layout)
            return pusher


class _Pusher:
    """Pushes to one feed, for as long as it has this layout."""

    def __init__(self, feed: Feed, layout: FeedLayout) -> None:
        self.feed, self.revision, self._layout = feed, layout.revision, layout
        self._roles = roles = layout.roles()
        self._fields = {
            name: Field(name, name, type, recorded_rule(layout.reading, name, type))
            for name, type in layout.columns.items()
        }
        optional = {roles.arrival, roles.deleted, roles.valid_to, *layout.reading["doubts"]}
        self._required = Fields(field for name, field in self._fields.items() if name not in optional)
        with local_times(roles.settings.timezone):
            conditions = {
                name: conditions_of(column(name, layout.columns[name]), checks) for name, checks in roles.checks.items()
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
        numbers: Sequence[int] = range(count := len(columns[self._roles.time]))
        for keys in self._layout.erased:
            if names := keys.columns_among(columns):
                parts = [pa.chunked_array([decoded_column(columns[n], self._layout.columns[n])]) for n in names]
                kept = (~are_erased(keys, parts)).nonzero()[0].tolist()
                columns, numbers = _taken(columns, kept), [numbers[row] for row in kept]
        try:
            return Pushed(self.feed.name, count, self._append(columns))
        except RowError as error:
            raise RowError(numbers[error.row], error.field or "", error.problem) from None

    def _append(self, columns: Columns) -> int:
        """Check the rows, and add to the feed those that it lacks. Gives how many they were."""
        roles, count = self._roles, len(columns[self._roles.time])
        names, digests = roles.names(columns), roles.digests(columns)
        unique = {name: roles.unique_names(name, columns) for name in roles.unique}
        are_stamped = [value is None for value in columns[roles.arrival]] if roles.arrival else [False] * count
        # The first attempt assumes that the index has none of the rows. It mostly has not, which saves asking.
        assumed: dict[bytes, bytes] = {}
        while True:
            stamped = self._stamped(columns, are_stamped)
            self._check(stamped)
            new, replaced, states = self._new(names, digests, unique, roles.known(stamped), are_stamped, assumed)
            if not new:
                return 0
            if len(new) < count:
                stamped = _taken(stamped, new)
            nulls = self._count_missing(stamped, new)
            _check_size(len(entry := FeedEntry(roles.types, stamped, replaced).pack(self._layout.feed)))
            if not (surprises := self.feed.append(self.revision, entry, states, assumed)):
                self._rows, self._nulls = self._rows + len(new), nulls
                return len(new)
            assumed |= surprises

    def _read_rows(self, given: Sequence[Any]) -> Columns:
        _check_rows(len(given))
        every, required, rows, irregular = self._fields.keys(), self._required.types.keys(), list(given), {}
        for number, row in enumerate(given):
            if not (type(row) is dict and required <= row.keys() <= every):
                try:
                    names = irregular[number] = ColumnNames(names_of(row), "it")
                    rows[number] = {name: row[names.find(name)] for name in every if name in names}
                except DataError as error:
                    raise RowError(number, "", str(error)) from None
        columns = {}
        for name, field in self._fields.items():
            values, read = list[Any](), field.read
            try:
                for row in rows:
                    values.append(read(row.get(name)))
            except FieldError as error:
                raise RowError(len(values), name, str(error)) from None
            columns[name] = encoded_values(values, field.type)
        for number, names in irregular.items():
            self._refuse_missing(columns, [number], names)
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
        self._refuse_missing(columns, range(count), names)
        return columns

    def _refuse_missing(self, columns: Columns, rows: Sequence[int], given: ColumnNames) -> None:
        """Refuse `rows` that were `given` too few fields. A deletion need hold no more than its id."""
        if all(name in given for name in self._required.types):
            return
        for row in rows:
            try:
                if not (self._roles.deleted and columns[self._roles.deleted][row]):
                    self._required.find(given)
            except FieldError as error:
                raise RowError(row, error.field or "", str(error)) from None

    def _stamped(self, columns: Columns, are_stamped: list[bool]) -> Columns:
        """The rows, with this moment in place of each `available` that they left out."""
        if not (name := self._roles.arrival) or not any(are_stamped):
            return columns
        now, zone = time.time_ns() // 1_000, self._roles.settings.timezone
        if self._holds_dates(name):
            today = midnight(pa.array([now]).to_numpy(), zone)
            now = int((today if self._roles.types[name] == "date" else from_wall(today, zone))[0])
        return columns | {name: [now if value is None else value for value in columns[name]]}

    def _holds_dates(self, name: str) -> bool:
        return self._roles.types[name] == "date" or name in self._layout.reading["dates"]

    def _check(self, columns: Columns) -> None:
        """Refuse a row that would stop a build, that is ahead of the clock, or that fails a check of the source."""
        roles = self._roles
        deleted = columns[roles.deleted] if roles.deleted else None
        needed = {name: "`not_null`" for name, checks in roles.checks.items() if checks.not_null}
        needed |= dict.fromkeys(roles.id, "an event's `id`") | {roles.time: "the source's `time`"}
        for name, role in needed.items():
            for row, value in enumerate(columns[name]) if None in columns[name] else ():
                if value is None and (name in (*roles.id, roles.available) or not (deleted and deleted[row])):
                    raise RowError(row, name, f"field '{name}' is {role}, so it cannot be null.")
        latest = time.time_ns() // 1_000 + limits.PUSH_AHEAD_SECONDS * 10**6
        for name in filter(None, (roles.time, roles.arrival)):
            for row, moment in enumerate(instants := roles.instants(name, columns[name])):
                if moment is not None and moment > latest:
                    ahead = f"more than {limits.PUSH_AHEAD_SECONDS} seconds ahead of the clock"
                    raise RowError(row, name, f"field '{name}' is {shown(moment)}, which is {ahead}. Check its zone.")
            if roles.types[name] != "date" and self._holds_dates(name):
                self._refuse_times_of_day(name, instants)
        for name, conditions in self._conditions.items():
            for row, value in enumerate(map(decoder(roles.types[name]) or (lambda same: same), columns[name])):
                if failed := next((what for what, holds in conditions({name: value}).items() if holds), None):
                    raise RowError(row, name, f"field '{name}' {failed}, which fails the source's checks.")

    def _refuse_times_of_day(self, name: str, instants: list[int | None]) -> None:
        zone, moments = self._roles.settings.timezone, pa.array(instants, pa.int64()).fill_null(DAY).to_numpy()
        for row in (from_wall(midnight(moments, zone), zone) != moments).nonzero()[0].tolist():
            if instants[row] is not None:
                raise RowError(row, name, f"field '{name}' has a time of day, and the source has only dates there.")

    def _count_missing(self, columns: Columns, rows: list[int]) -> dict[str, int]:
        """`max_missing` is a share of the rows that were published, and of those that this process has pushed since."""
        nulls = {name: count + columns[name].count(None) for name, count in self._nulls.items()}
        for name, count in nulls.items():
            most = self._roles.checks[name].max_missing or 0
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
        roles, rows, replaced, added = self._roles, [], [], dict[bytes, bytes]()
        for row, name in enumerate(names):
            state, until = INDEXED.pack(known[row], digests[row]), None
            if name in assumed or name in added:
                held = list(INDEXED.iter_unpack(assumed.get(name, b"") + added.get(name, b"")))
                # A retry gets a new arrival time, and must not undo a later correction.
                if any(digest == digests[row] and (at == known[row] or are_stamped[row]) for at, digest in held):
                    continue
                if not roles.available:
                    raise RowError(
                        row,
                        roles.id[0],
                        f"field '{roles.id[0]}' is that of a row with other values, and the source has no `available` "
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


def _taken(columns: Columns, rows: list[int]) -> Columns:
    return {name: [values[row] for row in rows] for name, values in columns.items()}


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
