"""A source's settings, and the checks that a column can be given."""

from collections.abc import Iterable
from datetime import date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from featurestore.definitions.reading import DateOrText, ReadOptions
from featurestore.definitions.validation import StrictModel, as_list
from featurestore.durations import microseconds
from featurestore.names import fold
from featurestore.transforms.history import Duration, Length

Bound = int | float | datetime | date


class Checks(StrictModel):
    """Conditions on one column. A failure stops the build. NULLs fail only `not_null` and `max_missing`."""

    not_null: bool = Field(False, description="No value is missing.")
    unique: bool = Field(False, description="No value appears twice.")
    min: Bound | None = Field(None, description="The least value allowed.")
    max: Bound | None = Field(None, description="The greatest value allowed.")
    allowed: tuple[bool | int | float | str, ...] | None = Field(None, description="The only values allowed.")
    max_missing: float | None = Field(None, ge=0, le=1, description="The largest share of rows that may be missing.")


class SourceChecks(Checks):
    """Conditions on one column of a source."""

    fresher_than: Length | None = Field(
        None,
        description="On the `time` column: `publish`, and a live request, are refused if the newest row is older. "
        "Builds ignore it.",
    )


Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]


class Location(StrictModel):
    """Where a source's rows are. It is not part of a version, so data can move."""

    path: Annotated[str | None, BeforeValidator(lambda path: getattr(path, "__fspath__", lambda: path)())] = Field(
        None, min_length=1, description="A file, a folder or a glob, relative to the definition file."
    )
    url: str | None = Field(
        None,
        description="A SQLAlchemy URL, with `query`. Write a password as `${NAME}`, to be read from the environment.",
    )
    data: Any = Field(None, description="In Python only: a pandas, Polars or Arrow frame, copied at registration.")

    @model_validator(mode="after")
    def _is_one_place(self) -> Self:
        if sum(given is not None for given in (self.path, self.url, self.data)) != 1:
            raise ValueError("give either a `path`, or a `url` and a `query`, or in Python a frame as `data`")
        return self


def _divides_a_day(refresh: str) -> str:
    if refresh != "live" and microseconds("1d") % microseconds(refresh):
        raise ValueError(f"'{refresh}' does not divide a day. Use `live`, or a length such as 15m, 6h or 1d")
    return refresh


Refresh = Annotated[Literal["live"] | Length, AfterValidator(_divides_a_day)]
_NEED_A_TIME = ("valid_to", "refresh", "delay", "known", "complete_until")
_OF_A_GRID = ("every", "start", "end", "active")


class SourceSettings(ReadOptions):
    """A table of raw data or, with `keys_of`, a grid of another source's keys and evenly spaced times."""

    query: str | None = Field(None, description="The SQL that selects the rows from `url`.")
    key: Names = Field((), description="The column or columns that identify an entity, such as a customer.")
    time: str | None = Field(None, description="The column that says when each row happened.")
    available: str | None = Field(None, description="The column that says when each row became known.")
    checks: dict[str, SourceChecks] = Field({}, description="Checks on the source's rows, by column.")

    id: Names = Field(
        (),
        description="The column or columns that identify an event. Rows that share them are states of that event, "
        "and each replaces the one before from its `available` on.",
    )
    deleted: str | None = Field(None, description="A flag column. A state that has it set removes its event.")
    valid_to: str | None = Field(
        None, description="The column that says when each row expires for a `lookup`. No feature may read it."
    )

    refresh: Refresh | None = Field(
        None,
        description="How often the source is brought up to date: `live`, which needs an `id` and takes pushed rows, "
        "or a length that divides a day, such as `1d`.",
    )
    delay: Duration | None = Field(None, description="How long the source lags behind the clock, such as `2h`.")
    known: Literal["start", "end"] | None = Field(
        None, description="If rows have only dates: whether a day's row is known at its start or at its end."
    )
    complete_until: DateOrText | None = Field(
        None, description="The time up to which the source holds every row. By default, that of its newest row."
    )

    keys_of: str | None = Field(None, description="Make a grid, with a row for each key of this source at each step.")
    every: Length | None = Field(None, description="The length of a grid's steps, such as `14d`.")
    start: DateOrText | None = Field(None, description="The date or time of a grid's first step.")
    end: DateOrText | None = Field(None, description="The time at which a grid stops. By default, its source's newest.")
    active: Length | None = Field(None, description="A grid has a key only while it has an event this recent.")

    @model_validator(mode="after")
    def _events_are_consistent(self) -> Self:
        if self.keys_of:
            return self
        if given := self._given(_OF_A_GRID):
            raise ValueError(f"`{given[0]}` is a setting of a grid. Remove it, or name a source in `keys_of`")
        if self.available and not self.time:
            raise ValueError("`available` needs a `time`. If they are the same, name the column for both")
        if not self.time and (given := self._given(_NEED_A_TIME)):
            raise ValueError(f"`{given[0]}` needs a `time`. Name the column that says when each row happened")
        if self.refresh == "live" and not self.id:
            raise ValueError("`refresh: live` needs an `id`, so that a row which is pushed twice counts once")
        for name, checks in self.checks.items():
            if checks.fresher_than and fold(name) != fold(self.time or ""):
                raise ValueError(f"`fresher_than` is a check of the source's `time` column, which '{name}' is not")
        if self.deleted and not self.id:
            raise ValueError("`deleted` needs an `id`, to say which event a row removes")
        if self.deleted and not self.available:
            raise ValueError("`deleted` needs an `available`, to say from when the event is gone")
        for setting in self._given(("deleted", "valid_to")):
            others = {"key": self.key, "id": self.id, "time": [self.time], "available": [self.available]}
            for other, names in others.items():
                if fold(getattr(self, setting)) in (fold(name) for name in names if name):
                    raise ValueError(f"`{setting}` and `{other}` name the same column. Give `{setting}` its own")
        return self

    @model_validator(mode="after")
    def _grid_is_complete(self) -> Self:
        if not self.keys_of:
            return self
        if missing := [setting for setting in ("every", "start") if not getattr(self, setting)]:
            raise ValueError(f"a grid needs `{missing[0]}`, as in `every: 14d, start: 2024-01-01`")
        if given := self._given(name for name in type(self).model_fields if name not in ("keys_of", *_OF_A_GRID)):
            raise ValueError(
                f"`{given[0]}` does not apply to a grid, whose keys and time zone are those of '{self.keys_of}'. "
                "Remove it"
            )
        return self

    def _given(self, settings: Iterable[str]) -> list[str]:
        """Those of `settings` that are not at their defaults."""
        return [name for name in settings if getattr(self, name) != type(self).model_fields[name].default]

    @property
    def fresher_than(self) -> str | None:
        """The user's own limit on the age of the newest row."""
        return next((checks.fresher_than for checks in self.checks.values() if checks.fresher_than), None)

    def read_options(self) -> ReadOptions:
        options = {name: getattr(self, name) for name in ReadOptions.model_fields}
        if self.timezone != "UTC":
            # A row's time that is only a date is midnight in the source's zone.
            typed = set(map(fold, self.types))
            untyped = [name for name in (self.time, self.available, self.valid_to) if name and fold(name) not in typed]
            options["types"] = dict.fromkeys(untyped, "timestamp") | self.types
        return ReadOptions.model_construct(**options)
