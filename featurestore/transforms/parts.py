"""Taking text, times and lists apart, and joining text."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, field_validator

from featurestore import limits
from featurestore.errors import DataError
from featurestore.expr import TEMPORAL, Vector, call
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results, RowTransform, Several
from featurestore.transforms.fitting import learned
from featurestore.transforms.needs import Need, Stat
from featurestore.transforms.values import cast, number, numbered
from featurestore.transforms.wording import joined, literal, ordinal, sentence


class SplitText(ColumnTransform):
    """One part of a text that a separator divides. It is NULL if there are too few parts."""

    name = "split_text"

    separator: str = Field(min_length=1, description="What divides the parts.")
    part: int = Field(description="Which part: counted from 1, or from -1 at the end.")

    @field_validator("part")
    @classmethod
    def _counts_from_one(cls, part: int) -> int:
        if part == 0:
            raise ValueError("the first part is 1, and the last is -1.")
        return part

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return call("split_part", self.require_text(inputs), separator=self.separator, part=self.part)

    def describe(self) -> str:
        end = " from the end" if self.part < 0 else ""
        return sentence(
            f"The {ordinal(abs(self.part))} part{end} of {self.input_text}", f"split at {literal(self.separator)}"
        )


class Extract(ColumnTransform):
    """The first match of a regular expression, or its first group if it has one. It is NULL if nothing matches."""

    name = "extract"

    pattern: str = Field(min_length=1, description="A regular expression, in RE2 syntax.")

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return call("extract", self.require_text(inputs), pattern=self.pattern)

    def describe(self) -> str:
        return sentence(
            f"The first match of the pattern {self.pattern} in {self.input_text}", "or its first group if it has one"
        )


class JoinText(RowTransform):
    """The inputs as one text, which crosses their categories. It is NULL if any of them is."""

    name = "join_text"

    separator: str = Field("_", description="What goes between them.")

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        self.require_categories(inputs["input"])
        parts = [part for column in inputs["input"] for part in (self.separator, cast(column.expr, "string"))]
        return call("concat", *parts[1:])

    def describe(self) -> str:
        return sentence(f"The text of {self.input_text}", f"joined by {literal(self.separator)}")


Part = Literal["year", "quarter", "month", "week", "day", "day_of_week", "day_of_year", "hour", "minute", "second"]
_PANDAS_NAMES = {"weekday": "day_of_week", "dayofweek": "day_of_week", "dayofyear": "day_of_year"}


class DateParts(ColumnTransform):
    """Parts of a date or a time, each in a column with the part's name as its suffix."""

    name = "date_parts"

    parts: tuple[Part, ...] = Field(
        ("year", "month", "day", "day_of_week"), min_length=1, description="Monday is 0, and weeks are ISO weeks."
    )
    timezone: str = Field("UTC", description="The zone whose clocks are read, such as `Europe/Paris`.")

    @field_validator("parts", mode="before")
    @classmethod
    def _one_name_for_each_part(cls, parts: Any) -> Any:
        parts = [parts] if isinstance(parts, str) else parts
        return [_PANDAS_NAMES.get(str(part), part) for part in parts] if isinstance(parts, list | tuple) else parts

    @field_validator("parts")
    @classmethod
    def _no_part_twice(cls, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        if len(set(parts)) < len(parts):
            raise ValueError("a part is listed twice.")
        return parts

    @property
    def discrete(self) -> bool:
        return True

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        instead = "Set its type to date or timestamp in the source's `types`."
        self.require(inputs["input"], TEMPORAL, needs="dates or times", instead=instead)
        return [(part, call("date_part", inputs.x, part=part, timezone=self.timezone)) for part in self.parts]

    def describe(self) -> str:
        parts = joined(part.replace("_", " ") for part in self.parts)
        return sentence(f"The {parts} of {self.input_text}", f"in the time zone {self.timezone}")


class Cyclical(ColumnTransform):
    """A number that wraps round, such as an hour, as a point on a circle: the columns `sin` and `cos`."""

    name = "cyclical"

    period: float = Field(gt=0, description="The length of one turn: 24 for hours, 7 for days of the week.")

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        self.require_numbers(inputs["input"])
        angle = number(inputs.x) * math.tau / self.period
        return [("sin", call("sin", angle)), ("cos", call("cos", angle))]

    def describe(self) -> str:
        return sentence(
            f"The sine and cosine of {self.input_text}", f"on a circle of which one turn is {literal(self.period)}"
        )


class Unpack(ColumnTransform):
    """A column for each position in a list of numbers, such as an embedding. Suffixes count from 1.

    Every list must be as long as those in the train rows. A NULL list gives NULL in each column.
    """

    name = "unpack"
    reads_number_lists = True

    def check(self, inputs: Inputs) -> Several:
        instead = "Give it the type `list` in the source's `types`, or make a list with `split` in a formula."
        self.require(inputs["input"], ["list"], needs="a list of numbers", instead=instead)
        return Several("float")

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        length = call("length", inputs.x)
        return {"shortest": Stat("min", length), "longest": Stat("max", length)}

    def fit(self, results: Results) -> Params:
        shortest, longest = results["shortest"], learned(results["longest"] or None)
        if shortest != longest:
            raise DataError(
                f"the train rows' lists hold from {shortest:,} to {longest:,} items, and must all be of one length. "
                "Correct them, or use multi_hot if the items are categories."
            )
        if longest > limits.EMBEDDING_WIDTH:
            raise DataError(
                f"the lists hold {longest:,} items, and the limit is {limits.EMBEDDING_WIDTH:,}. Shorten them."
            )
        return {"length": longest}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        vector = Vector("float", (inputs.x,), "unpack", params["length"], {})
        return list(zip(numbered(vector.width), vector.elements(), strict=True))

    def describe(self) -> str:
        return sentence(f"A column for each position in the lists of {self.input_text}")
