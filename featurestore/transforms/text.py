"""Breaking a text down, and building one up."""

from pydantic import Field, field_validator

from featurestore.expr import Expr, call
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, RowTransform
from featurestore.transforms.values import cast


class _TextTransform(ColumnTransform):
    def _text(self, inputs: Inputs) -> Expr:
        self.require(
            inputs["input"], ["string"], needs="text", instead="Set its type to string in the source's `types`."
        )
        return inputs.x


class SplitText(_TextTransform):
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
        return call("split_part", self._text(inputs), separator=self.separator, part=self.part)


class Extract(_TextTransform):
    """The first match of a regular expression, or its first group if it has one. It is NULL if nothing matches."""

    name = "extract"

    pattern: str = Field(min_length=1, description="A regular expression, in RE2 syntax.")

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return call("extract", self._text(inputs), pattern=self.pattern)


class JoinText(RowTransform):
    """The inputs as one text, which crosses their categories. It is NULL if any of them is."""

    name = "join_text"

    separator: str = Field("_", description="What goes between them.")

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        self.require_categories(inputs["input"])
        parts = [part for column in inputs["input"] for part in (self.separator, cast(column.expr, "string"))]
        return call("concat", *parts[1:])
