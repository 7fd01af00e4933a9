"""A source's settings, and the checks that a column can be given."""

from datetime import date, datetime
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from featurestore.definitions.reading import ReadOptions
from featurestore.definitions.validation import StrictModel
from featurestore.names import fold

Bound = int | float | datetime | date


class Checks(StrictModel):
    """Conditions on one column. A failure stops the build. NULLs fail only `not_null` and `max_missing`."""

    not_null: bool = Field(False, description="No value is missing.")
    unique: bool = Field(False, description="No value appears twice.")
    min: Bound | None = Field(None, description="The least value allowed.")
    max: Bound | None = Field(None, description="The greatest value allowed.")
    allowed: tuple[bool | int | float | str, ...] | None = Field(None, description="The only values allowed.")
    max_missing: float | None = Field(None, ge=0, le=1, description="The largest share of rows that may be missing.")


Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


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


class SourceSettings(ReadOptions):
    """A table of raw data."""

    query: str | None = Field(None, description="The SQL that selects the rows from `url`.")
    key: Names = Field((), description="The column or columns that identify an entity, such as a customer.")
    time: str | None = Field(None, description="The column that says when each row happened.")
    available: str | None = Field(None, description="The column that says when each row became known.")
    checks: dict[str, Checks] = Field({}, description="Checks on the source's rows, by column.")

    @model_validator(mode="after")
    def _available_follows_time(self) -> Self:
        if self.available and not self.time:
            raise ValueError("`available` needs a `time`. If they are the same, name the column for both")
        return self

    def read_options(self) -> ReadOptions:
        options = {name: getattr(self, name) for name in ReadOptions.model_fields}
        if self.timezone != "UTC":
            # A row's time that is only a date is midnight in the source's zone.
            typed = set(map(fold, self.types))
            untyped = [name for name in (self.time, self.available) if name and fold(name) not in typed]
            options["types"] = dict.fromkeys(untyped, "timestamp") | self.types
        return ReadOptions.model_construct(**options)
