"""Turning a request's rows into keys, and their records into features. Nothing here does any I/O."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from featurestore.deployment.online.layout import (
    MICROSECOND,
    Buckets,
    Header,
    buckets_of,
    microseconds,
    needs_event_time,
    record_key,
    shown,
    time_slot,
)
from featurestore.deployment.pipeline import Inputs, Pipeline
from featurestore.errors import FeatureStoreError, StoreError, UnsuitableError
from featurestore.expr.history import History
from featurestore.expr.values import EPOCH
from featurestore.names import fold
from featurestore.sources.fields import Field, FieldError, Fields, names_of

AT = Field("at", "#at", "timestamp")
_TIME = "#time"
# The parts of a History, and of its clock, that records can answer for. Any other must be left at its default.
_SERVED = {"nth", "id", "deleted", "derived", "clock", "zone", "row_zone", "calendar"}
_SETTING_OF = {"known_at_end": "known: end"}

# Gives a history value, from a record's slots and the request's time in microseconds.
_Reader = Callable[[list[Any], int], Any]


class StaleError(StoreError):
    """The publication is too old for the request."""


class Query(NamedTuple):
    """Rows that have been read, the keys of their records, and the buckets in which to look for those.

    A `refusal` waits until the store has confirmed the publication, since a newer one might accept the rows.
    """

    rows: list[dict[str, Any]]
    keys: list[bytes]
    buckets: list[int]
    refusal: FeatureStoreError | None = None


class RowTime:
    """The column that times a build's rows, and the moment at which such a row would stand."""

    def __init__(self, inputs: Inputs) -> None:
        # One field for each version of the rows' source.
        ids = {node.row_time.id for node in inputs.history.values() if node.row_time}
        self.fields = [inputs.field(id) for id in sorted(ids)]
        daily = (each for each in self.fields if inputs.holds_dates(each.id))
        zones = (UTC if each.type == "date" else ZoneInfo(each.rule.timezone) for each in daily)
        self._daily_in: tzinfo | None = next(zones, None)

    def as_in_training(self, moment: datetime) -> datetime:
        """Rows that are timed by a date stand at their zone's midnight, and see none of that day's events."""
        if not (zone := self._daily_in):
            return moment
        return datetime.combine(moment.astimezone(zone).date(), datetime.min.time(), zone).astimezone(UTC)


def check_servable(inputs: Inputs) -> None:
    """Refuse history that the online store would not give exactly as a build does."""
    for id, node in inputs.history.items():
        if reason := next(_obstacles(node, inputs), None):
            raise UnsuitableError(
                f"'{inputs.name_of(id)}' cannot be served online, since it uses {reason}. "
                "Use `transform`, or give its value to a pipeline."
            )


def _obstacles(node: History, inputs: Inputs) -> Iterator[str]:
    for settings in (node, node.clock):
        for each in fields(settings):
            if each.name not in _SERVED and each.default not in (MISSING, getattr(settings, each.name)):
                yield f"`{_SETTING_OF.get(each.name, each.name)}`"
    if node.agg == "time_since_first":
        yield "`time_since_first`"
    if node.row_id:
        yield "history of the rows' own source, which has an `id`"
    if any(key.id in node.derived for key in node.keys) or not all(inputs.is_raw(key.id) for key in node.row_keys):
        yield "a feature as a key in `by`"
    if node.clock.calendar and needs_event_time(node):
        yield "an age in calendar days, under a `timezone`"


@dataclass
class _Join:
    """The history values that one record holds."""

    table: int
    key: tuple[str, ...]  # the ids of the row's columns
    defaults: list[Any]
    readers: list[tuple[str, _Reader]] = field(default_factory=list)


class Retriever:
    """Serves one build from one publication. `max_staleness` is in microseconds, by default the shortest window."""

    def __init__(self, pipeline: Pipeline, header: Header | None, max_staleness: int | None) -> None:
        self.pipeline, self.build, self.name = pipeline, pipeline.build, pipeline.bundle.index.set.name
        inputs = pipeline.needs
        self._row_time = RowTime(inputs)
        # A row may leave these out.
        self.times = self._row_time.fields
        self.at = self._row_time.as_in_training(header.at.astimezone(UTC)) if header else None
        self._buckets, self._size = (Buckets(header.id), header.buckets) if header else (Buckets(""), 0)
        self._joins = self._plan_joins(inputs.history, header.tables if header else [])
        windows = [node.window for node in inputs.history.values() if node.window and node.agg != "lookup"]
        limit = min(windows, default=None) if max_staleness is None else max_staleness
        self.max_staleness = None if limit is None or not inputs.history else limit * MICROSECOND
        ids = dict.fromkeys([*(id for join in self._joins for id in join.key), *(raw.id for raw in inputs.raw)])
        self.fields = Fields(inputs.field(id) for id in ids if all(id != each.id for each in self.times))
        self._own_names = frozenset(self.fields.types)

    def query(self, rows: Sequence[Mapping[str, Any]], at: Any, *, numbered: bool) -> Query:
        """Read `rows`, whose time by default is `at` or else now. With `numbered`, a refusal says which row it is."""
        read: list[dict[str, Any]] = []
        keys = []
        try:
            moment = self.now() if at is None else self._given_time(AT, at)
            for row in rows:
                read.append(values := self._read(row, moment))
                for join in self._joins:
                    keys.append(record_key(join.table, [values[id] for id in join.key]))
        except FieldError as error:
            where = f"row {len(read)}: " if numbered and error.field != AT.name else ""
            return Query([], [], [], FieldError(f"{where}{error}", error.field))
        except StaleError as error:
            return Query([], [], [], error)
        return Query(read, keys, buckets_of(keys, self._size))

    def features(self, query: Query, found: list[bytes | None]) -> list[dict[str, Any]]:
        """The features of each row, given the query's buckets."""
        if query.refusal:
            raise query.refusal
        records, compute = map(self._buckets.find, query.keys, query.buckets, found), self.pipeline.compute
        for values in query.rows:
            for join in self._joins:
                slots = next(records) or join.defaults
                for id, read in join.readers:
                    values[id] = read(slots, values[_TIME])
        return [compute(values) for values in query.rows]

    def now(self) -> datetime:
        """The time of a request that gives none. The publisher's clock may be a little ahead of this one."""
        now = self._row_time.as_in_training(datetime.now(UTC))
        return max(now, self.at) if self.at else now

    def check_fresh(self, moment: datetime) -> None:
        """Refuse a request at `moment` if the publication is too old for it."""
        if self.at and self.max_staleness is not None and moment - self.at > self.max_staleness:
            raise StaleError(
                f"the publication of '{self.name}' is as of {shown(self.at)}, which at {shown(moment)} is more than "
                f"{_length(self.max_staleness)} old. Run `featurestore publish {self.name}`, or raise `max_staleness`."
            )

    def _read(self, row: Mapping[str, Any], moment: datetime) -> dict[str, Any]:
        values, default = self.fields.read(row), moment
        for each in self.times:
            moment = default if (name := self._spelling(row, each.name)) is None else self._given_time(each, row[name])
            values[each.id] = moment if each.type == "timestamp" else moment.date()
        self.check_fresh(moment)
        values[_TIME] = microseconds(moment)
        return values

    def _spelling(self, row: Mapping[str, Any], name: str) -> str | None:
        if name in row:
            return name
        if type(row) is dict and row.keys() <= self._own_names:
            return None
        return next((own for own in names_of(row) if fold(own) == fold(name) and own not in self._own_names), None)

    def _given_time(self, time: Field, given: Any) -> datetime:
        if (value := time.read(given)) is None:
            raise FieldError(f"field '{time.name}' has no value. Give a time, or leave it out to mean now.", time.name)
        moment = EPOCH + microseconds(value) * MICROSECOND
        if time is AT:
            moment = self._row_time.as_in_training(moment)
        if self.at and self.times and moment < self.at:
            raise FieldError(
                f"field '{time.name}' is {shown(moment)}, but the publication is as of {shown(self.at)}, so it holds "
                "that row's future. Give a later time, or use `transform`, which reads history at any time.",
                time.name,
            )
        return moment

    def _plan_joins(self, history: Mapping[str, History], tables: list[dict[str, Any]]) -> list[_Join]:
        joins: dict[object, _Join] = {}
        for id, node in history.items():
            slot = time_slot(id) if needs_event_time(node) else id
            if (table := next((number for number, slots in enumerate(tables) if slot in slots), None)) is None:
                raise StoreError(
                    f"the publication of '{self.name}' lacks '{self.pipeline.needs.name_of(id)}', which build "
                    f"{self.build} reads. Run `featurestore publish {self.build}`."
                )
            key = tuple(each.id for each in node.row_keys)
            join = joins.setdefault((table, key), _Join(table, key, list(tables[table].values())))
            join.readers.append((id, _reader(id, node, list(tables[table]))))
        return list(joins.values())


def _reader(id: str, node: History, slots: list[str]) -> _Reader:
    if not needs_event_time(node):
        return _stored(slots.index(id), node)
    when, window = slots.index(time_slot(id)), node.window
    value: _Reader = (
        _stored(slots.index(id), node) if node.agg == "lookup" else lambda record, now: (now - record[when]) / 1e6
    )

    def read(record: list[Any], now: int) -> Any:
        expired = record[when] is None or (window is not None and record[when] < now - window)
        return None if expired else value(record, now)

    return read


def _stored(position: int, node: History) -> _Reader:
    if node.type == "timestamp":
        return lambda record, _: None if record[position] is None else EPOCH + record[position] * MICROSECOND
    if node.type == "date":
        return lambda record, _: record[position] and date.fromisoformat(record[position])
    return lambda record, _: record[position]


def _length(span: timedelta) -> str:
    return str(span).removesuffix(", 0:00:00")
