"""Turning rows into keys, and records into features, for one publication. It does no I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

from pydantic_core import from_json

from featurestore.deployment.online.layout import (
    ID,
    MICROSECOND,
    Header,
    ages,
    as_in_training,
    microseconds,
    record_key,
    shown,
    time_slot,
)
from featurestore.deployment.pipeline import Pipeline
from featurestore.errors import StoreError
from featurestore.expr.history import History
from featurestore.expr.nodes import Column
from featurestore.expr.values import EPOCH
from featurestore.names import fold
from featurestore.sources.fields import Field, FieldError, Fields, names_of

AT = Field("at", "#at", "timestamp")
_TIME = "#time"

# A value, from a record and the request's time in microseconds.
_Reader = Callable[[list[Any], int], Any]


class StaleError(StoreError):
    """The publication is too old for the request."""


class Answer(NamedTuple):
    """`features` is a dict for one row, and a list of them for several. A set with no history needs no publication."""

    features: Any
    build: str
    published_at: datetime | None


@dataclass
class Question:
    """Rows that have been read, and the keys to fetch for them.

    A refusal waits until the store has confirmed the publication, since a newer one might accept the rows.
    """

    keys: list[bytes]
    rows: list[dict[str, Any]]
    refusal: Exception | None = None


@dataclass
class _Join:
    table: int
    key: tuple[str, ...]  # the ids of the row's columns
    defaults: list[Any]
    readers: list[tuple[str, _Reader]] = field(default_factory=list)


class View:
    def __init__(self, pipeline: Pipeline, header: Header | None, max_staleness: int | None) -> None:
        self.pipeline, self.build, self.name = pipeline, pipeline.build, pipeline.bundle.index.set.name
        self.id = header.id.encode() if header else None
        self.at = header.at.astimezone(UTC) if header else None
        inputs = pipeline.needs
        self._joins = self._plan_joins(inputs.history, header.tables if header else [])
        windows = [node.window for node in inputs.history.values() if node.window and node.agg != "lookup"]
        limit = min(windows, default=None) if max_staleness is None else max_staleness
        self.max_staleness = None if limit is None or not inputs.history else limit * MICROSECOND
        times = {_ids(node)[-1] for node in inputs.history.values() if node.time}
        ids = dict.fromkeys([*(id for join in self._joins for id in join.key), *(raw.id for raw in inputs.raw)])
        self.fields = Fields(inputs.field(id) for id in ids if id not in times)
        # The source's time column, once for each version of the source. A row may leave it out.
        self.times = [inputs.field(id) for id in sorted(times)]
        self._time_types = {time.type for time in self.times}
        self._own_names = frozenset(self.fields.types)

    def ask(self, rows: Sequence[Mapping[str, Any]], at: Any, *, numbered: bool) -> Question:
        question = Question([ID], [])
        try:
            moment = self.now() if at is None else self._given_time(AT, at)
            for row in rows:
                values = self._read(row, moment)
                question.rows.append(values)
                for join in self._joins:
                    question.keys.append(record_key(join.table, [values[id] for id in join.key]))
        except FieldError as error:
            where = f"row {len(question.rows)}: " if numbered and error.field != AT.name else ""
            return Question([ID], [], FieldError(f"{where}{error}", error.field))
        except StaleError as error:
            return Question([ID], [], error)
        return question

    def answer(self, question: Question, found: list[bytes | None]) -> list[dict[str, Any]]:
        """The features of each row, given the values of the question's keys."""
        if question.refusal:
            raise question.refusal
        records, compute = iter(found[1:]), self.pipeline.compute
        for values in question.rows:
            for join in self._joins:
                slots = from_json(record) if (record := next(records)) else join.defaults
                for id, read in join.readers:
                    values[id] = read(slots, values[_TIME])
        return [compute(values) for values in question.rows]

    def now(self) -> datetime:
        """The publisher's clock may be a little ahead of this one."""
        now = as_in_training(datetime.now(UTC), self._time_types)
        return max(now, self.at) if self.at else now

    def check_fresh(self, moment: datetime) -> None:
        if self.at and self.max_staleness is not None and moment - self.at > self.max_staleness:
            raise StaleError(
                f"the publication of '{self.name}' is as of {shown(self.at)}, which at {shown(moment)} is more than "
                f"{_length(self.max_staleness)} old. Run `featurestore publish {self.name}`, or raise `max_staleness`."
            )

    def _read(self, row: Mapping[str, Any], moment: datetime) -> dict[str, Any]:
        values, default = self.fields.read(row), moment
        for time in self.times:
            if (name := self._spelling(row, time.name)) is None:
                values[time.id] = default if time.type == "timestamp" else default.date()
            else:
                moment = self._given_time(time, row[name])
                values[time.id] = moment if time.type == "timestamp" else moment.date()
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
        moment = as_in_training(EPOCH + microseconds(value) * MICROSECOND, self._time_types)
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
            slot = time_slot(id) if ages(node) else id
            if (table := next((number for number, slots in enumerate(tables) if slot in slots), None)) is None:
                raise StoreError(
                    f"the publication of '{self.name}' lacks '{self.pipeline.needs.name_of(id)}', which build "
                    f"{self.build} reads. Run `featurestore publish {self.build}`."
                )
            key = _ids(node)[: len(node.keys)]
            join = joins.setdefault((table, key), _Join(table, key, list(tables[table].values())))
            join.readers.append((id, _reader(id, node, list(tables[table]))))
        return list(joins.values())


def _ids(node: History) -> tuple[str, ...]:
    return tuple(arg.id for arg in node.args if isinstance(arg, Column))


def _reader(id: str, node: History, slots: list[str]) -> _Reader:
    if not ages(node):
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
