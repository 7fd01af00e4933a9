"""Answering requests for one build from one publication: reading the rows, checking their times, and joining them."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from typing import Any
from zoneinfo import ZoneInfo

from featurestore.deployment.online.feeds import Feed
from featurestore.deployment.online.joins import OVERRIDE, ROW_TIME, RowValues, plan_stages, run_stages, table_of
from featurestore.deployment.online.layout import (
    MICROSECOND,
    Header,
    OnlineTable,
    StaleError,
    microseconds,
    shown,
    shown_length,
)
from featurestore.deployment.online.live import EventReader, MovedError, Timelines
from featurestore.deployment.online.stores import Head, OnlineStore
from featurestore.deployment.pipeline import Pipeline, PipelineInputs
from featurestore.errors import FeatureStoreError, StoreError, suggest
from featurestore.expr.arrow import HIGHEST, LOWEST
from featurestore.expr.plan import upstream
from featurestore.expr.values import EPOCH
from featurestore.names import fold
from featurestore.sources.fields import Field, FieldError, Fields, names_of

AT = Field("at", "#at", "timestamp")
# Callers may send any names, so only so many are remembered as meaning nothing.
_MOST_IGNORED_NAMES = 10_000


class RowTime:
    """The column that times a build's rows, and the moment at which such a row would stand."""

    def __init__(self, inputs: PipelineInputs) -> None:
        # One field for each version of the rows' source.
        zones = {node.row_time.id: node.clock.row_zone for node in inputs.history.values() if node.row_time}
        self.fields = [inputs.field(id) for id in sorted(zones)]
        self._daily_in = next((ZoneInfo(zone) for id, zone in zones.items() if inputs.holds_dates(id)), None)

    def as_in_training(self, moment: int) -> int:
        """Rows that are timed by a date stand at their zone's midnight, and see none of that day's events."""
        return self.of(self.value(moment, "date")) if self._daily_in else moment

    def of(self, value: date) -> int:
        """The moment of a row that has this time or date."""
        if not isinstance(value, datetime):
            value = datetime.combine(value, datetime.min.time(), self._daily_in or UTC)
        return microseconds(value)

    def value(self, moment: int, type: str) -> date:
        """The time or the date of a row that stands at this moment."""
        value = EPOCH + moment * MICROSECOND
        return value.astimezone(self._daily_in or UTC).date() if type == "date" else value


class RequestFields:
    """What a request's row has. It must give the `required` fields, and may give its `times` and its event's `ids`."""

    def __init__(self, inputs: PipelineInputs) -> None:
        nodes, self.row_time = inputs.history.values(), RowTime(inputs)
        keys = [id for node in nodes for key in node.row_keys for id in upstream([key], inputs.definitions)]
        # The ids of the row's own columns that keys and features are computed from.
        self.computed_from = [
            id
            for id in dict.fromkeys([*keys, *(raw.id for raw in inputs.raw)])
            if id not in inputs.definitions and id not in inputs.history
        ]
        self.times = self.row_time.fields
        self.required = [inputs.field(id) for id in self.computed_from if all(id != each.id for each in self.times)]
        ids = dict.fromkeys(read.id for node in nodes for read in node.row_id if read.id not in self.computed_from)
        self.ids = [inputs.field(id) for id in ids if all(id != each.id for each in self.times)]

    @property
    def all(self) -> list[Field]:
        return [*self.required, *self.times, *self.ids]


def missing_history(inputs: PipelineInputs, header: Header | None) -> str | None:
    """The name of a history value that a build reads and the publication lacks, if there is one."""
    lacking = (id for id, node in inputs.history.items() if not (header and table_of(id, node, header)))
    return next(map(inputs.name_of, lacking), None)


class Retriever:
    """Serves one build from one publication, while the store's head is `head`. Threads may share it.

    `max_staleness` is in microseconds. `timelines` are those that the publication before has left.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        header: Header | None,
        store: OnlineStore,
        feeds: Mapping[str, Feed],
        max_staleness: int | None,
        timelines: Timelines | None = None,
    ) -> None:
        self.pipeline, self.build, self.name = pipeline, pipeline.build, pipeline.bundle.index.set.name
        self.head, self.id, self._store = Head(), header.id if header else "", store
        inputs = pipeline.needs
        if lacking := missing_history(inputs, header):
            raise StoreError(
                f"the publication of '{self.name}' lacks '{lacking}', which build {self.build} reads. "
                f"Run `featurestore publish {self.build}`, or promote that build to an alias."
            )
        self.request = request = RequestFields(inputs)
        self.fields, self._row_time = Fields(request.required), request.row_time
        read = {*request.computed_from, *(each.id for node in inputs.history.values() for each in node.row_id)}
        self._computed_times = [each for each in request.times if each.id in read]
        self._plain_names = set(self.fields.types)
        self.history = {inputs.name_of(id): inputs.field(id) for id in inputs.history}
        self._history_names = {fold(name): each for name, each in self.history.items()}

        self._at = self._row_time.as_in_training(microseconds(header.at)) if header else LOWEST
        self.at = EPOCH + self._at * MICROSECOND if header else None
        tables = (table_of(id, node, header) for id, node in inputs.history.items()) if header else ()
        self._tables: list[OnlineTable] = list({id(table): table for table in tables if table}.values())
        self.live_sources = sorted({table.source for table in self._tables if table.refresh == "live"})
        self._max_staleness = max_staleness if inputs.history else None
        lag = 0 if max_staleness is None and self._never_refreshed() else self._max_staleness
        self._first = max((table.periods[0] for table in self._tables), default=LOWEST)
        self._stop = min([HIGHEST if lag is None else self._at + lag + 1, *(each.periods[-1] for each in self._tables)])

        self.events = None
        if header and any(table in header.events for table in self._tables):
            self.events = EventReader(pipeline, header, store, feeds, self.read, timelines)
        on_events = self.events.join if self.events else None
        self.stages = plan_stages({**inputs.definitions, **inputs.history}, header, on_events)

    @property
    def needs_one_read(self) -> bool:
        """Whether all that a request needs is one list of the publication's buckets."""
        return len(self.stages) == 1 and not self.events

    def read(self, buckets: Sequence[int]) -> list[bytes | None]:
        if (found := self._store.read(self.head, self.id, buckets)) is None:
            raise MovedError
        return found

    def rows(self, rows: Sequence[Mapping[str, Any]], at: Any, override: Any, *, numbered: bool) -> list[RowValues]:
        """Read `rows`, whose time by default is `at` or else now. With `numbered`, a refusal says which row it is."""
        moment = self.now() if at is None else self._row_time.as_in_training(self._given_time(AT, at))
        given, read = None if override is None else self._overridden(override), list[RowValues]()
        try:
            for row in rows:
                values = self.fields.read(row)
                values[ROW_TIME] = moment
                if given:
                    values[OVERRIDE] = given
                if self.request.ids or not (type(row) is dict and row.keys() <= self._plain_names):
                    self._read_optional(row, values)
                if not self._first <= values[ROW_TIME] < self._stop:
                    raise self._refusal(values[ROW_TIME], AT if values[ROW_TIME] == moment else self.request.times[0])
                for each in self._computed_times:
                    values[each.id] = self._row_time.value(values[ROW_TIME], each.type)
                read.append(values)
        except FieldError as error:
            raise FieldError(f"row {len(read)}: {error}" if numbered else str(error), error.field) from None
        return read

    def join(self, rows: list[RowValues]) -> None:
        """Give the rows their history. Raises MovedError if the publication is no longer the one to serve."""
        if self.events:
            self.events.catch_up([values[ROW_TIME] for values in rows])
        run_stages(self.stages, rows, self.read)

    def now(self) -> int:
        """The time of a request that gives none. The publisher's clock may be a little ahead of this one."""
        return max(self._row_time.as_in_training(time.time_ns() // 1_000), self._at)

    def confirmed(self) -> "Retriever":
        """This retriever, unless its publication is no longer the one to serve."""
        self.read([])
        return self

    def healthy(self) -> "Retriever":
        """This retriever, unless a request would be refused now, whatever its rows."""
        if not self._first <= (now := self.now()) < self._stop:
            raise self._refusal(now)
        if self.events:
            self.events.catch_up([now])
        return self.confirmed()

    def _read_optional(self, row: Mapping[str, Any], values: RowValues) -> None:
        """Read the row's time, its id and its `override`, and refuse a field that is named after history."""
        values |= dict.fromkeys(each.id for each in self.request.ids)
        for name in names_of(row):
            if name in self._plain_names:
                continue
            folded = fold(name)
            if timed := [each for each in self.request.times if fold(each.name) == folded]:
                values[ROW_TIME] = self._given_time(timed[0], row[name])
            if ids := [each for each in self.request.ids if fold(each.name) == folded]:
                values |= {each.id: each.read(row[name]) for each in ids}
            if timed or ids:
                continue
            if name == "override":
                values[OVERRIDE] = values.get(OVERRIDE, {}) | self._overridden({} if row[name] is None else row[name])
            elif folded in self._history_names and folded not in map(fold, self.fields.types):
                raise FieldError(
                    f"field '{name}' is history, which comes from the online store. Leave it out or, to use this "
                    "value in its place, give it under `override`.",
                    name,
                )
            elif len(self._plain_names) < _MOST_IGNORED_NAMES:
                self._plain_names = self._plain_names | {name}

    def _overridden(self, given: Any) -> RowValues:
        if not isinstance(given, Mapping):
            raise FieldError("`override` must map the names of history values to values.", "override")
        values = {}
        for name, value in given.items():
            if not (field := self.history.get(name) or self._history_names.get(fold(str(name)))):
                hint = suggest(wrong := str(name)[:60], self.history)
                raise FieldError(f"`override` names '{wrong}', which is not history of this set.{hint}", "override")
            values[field.id] = field.read(value)
        return values

    def _given_time(self, field: Field, given: Any) -> int:
        if (value := field.read(given)) is None:
            raise FieldError(
                f"field '{field.name}' has no value. Give a time, or leave it out to mean now.", field.name
            )
        return self._row_time.of(value)

    def _never_refreshed(self) -> str | None:
        return next((table.source for table in self._tables if table.refresh == "never"), None)

    def _refusal(self, moment: int, given_in: Field = AT) -> FeatureStoreError:
        """Why the publication cannot answer for a row at this time."""
        subject = f"the publication of '{self.name}' is as of {shown(self._at)}"
        publish = f"Run `featurestore publish {self.name}`"
        for table in self._tables:
            if table.refresh == "periodic" and not table.periods[0] <= moment < table.periods[-1]:
                return StaleError(
                    f"{subject}, and holds source '{table.source}' for requests from {shown(table.periods[0])} until "
                    f"{shown(table.periods[-1])}, so it is stale for {shown(moment)}. {publish} after each refresh."
                )
        if moment < self._first:
            return FieldError(
                f"field '{given_in.name}' is {shown(moment)}, but {subject}, so it holds that row's future. "
                "Give a later time, or use `transform`, which reads history at any time.",
                given_in.name,
            )
        if self._max_staleness is not None:
            return StaleError(
                f"{subject}, which at {shown(moment)} is more than {shown_length(self._max_staleness)} old. "
                f"{publish}, or raise `max_staleness`."
            )
        return StaleError(
            f"{subject}, and source '{self._never_refreshed()}' has no `refresh`, so at {shown(moment)} its values "
            "are older than training saw. Say how the source is kept, with `refresh: live` or such as `refresh: 1d` "
            "and a `delay`, or accept the lag with `max_staleness`, which is the only way for a grid."
        )
