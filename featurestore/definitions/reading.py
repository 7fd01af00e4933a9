"""What a user can say about how a source is read."""

import codecs
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, field_validator

from featurestore.expr.nodes import Type

DateOrder = Literal["dmy", "mdy", "ymd"]
# YAML reads an unquoted date as a date, which these settings take as the text that was written.
DateOrText = Annotated[str, BeforeValidator(lambda given: given.isoformat() if isinstance(given, date) else given)]


class ReadOptions(BaseModel):
    """Settings that are left out are worked out from the whole of the data."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    columns: tuple[str, ...] | None = Field(
        default=None, min_length=1, description="The only columns to read. No other reaches the store."
    )
    exclude: tuple[str, ...] = Field(default=(), description="Columns to keep out of the store.")
    optional: tuple[str, ...] = Field(
        default=(), description="Columns that only some of the files have, and that are NULL in the others."
    )
    types: dict[str, Literal[Type, "unix_s", "unix_ms"]] = Field(
        default={},
        description="The types of some columns, such as `{zip: string}`. "
        "`unix_s` and `unix_ms` are times, counted in seconds or milliseconds from 1970.",
    )
    nulls: tuple[DateOrText, ...] | dict[str, tuple[DateOrText, ...]] = Field(
        default=(),
        description="More markers of a missing value: a list for every column, or a list for each of some columns. "
        "`{country: []}` says that `NA` is a real value of `country`.",
    )
    timezone: str = Field(default="UTC", description="The zone of times that name none, such as `Europe/Oslo`.")
    encoding: str = Field(default="utf-8", description="The encoding of a text file, such as `cp1252` or `utf-16`.")
    separator: str | None = Field(
        default=None, min_length=1, max_length=1, description="The character between the cells of a text file."
    )
    quote: Literal['"', "'", "none"] | None = Field(
        default=None, description="The character around cells that hold a separator. With `none`, quotes are text."
    )
    escape: Literal["\\"] | None = Field(
        default=None, description="A backslash, if one comes before each quote inside a cell, as from Spark or MySQL."
    )
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal mark: is `1,234` about one?")
    date_order: DateOrder | None = Field(default=None, description="The order of day, month and year in `01/02/03`.")
    sheet: str | None = Field(default=None, description="The sheet to read, in a workbook that has several.")
    header_row: int | None = Field(
        default=None, ge=0, description="The line that names the columns, counted from 1, or 0 if none does."
    )
    skip_rows: tuple[PositiveInt, ...] = Field(
        default=(), description="Lines that are not data, such as `[2, 3]` for labels under the header."
    )
    skip_footer: int | None = Field(
        default=None, ge=0, description="How many rows at the end are not data. Empty rows do not count."
    )
    short_rows: bool = Field(default=False, description="Whether rows leave off their last cells when those are empty.")
    total_row: bool | None = Field(
        default=None, description="Whether a last row that starts with `Total` is a sum to skip, and not data."
    )

    @field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"'{name}' is not a time zone. Use a name such as Europe/Oslo") from None
        return name

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError(f"'{name}' is not a text encoding. Use a name such as cp1252 or utf-16") from None
        return codecs.lookup(name).name

    @field_validator("separator")
    @classmethod
    def _usable_separator(cls, separator: str | None) -> str | None:
        if separator and (not separator.isascii() or separator in '"\r\n\0'):
            raise ValueError(f"{separator!r} cannot separate cells. Use an ASCII character such as ';'")
        return separator


@dataclass(frozen=True)
class DatabaseQuery:
    """Rows from a database. `${NAME}` in the URL is read from the environment, and only on connecting."""

    url: str = field(repr=False)
    sql: str
