"""What a source held for a row's key, as of the row's time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from featurestore.durations import microseconds
from featurestore.errors import DefinitionError
from featurestore.expr.formula import Formula
from featurestore.expr.history import History
from featurestore.expr.nodes import NUMERIC, TEMPORAL, Type
from featurestore.transforms.base import Input, Inputs, Outputs, References, Several, Transform


def _duration(text: str) -> str:
    try:
        microseconds(text)
    except DefinitionError as error:
        raise ValueError(str(error)) from None
    return text


def _has_length(text: str) -> str:
    if not microseconds(text):
        raise ValueError(f"it must be longer than {text}")
    return text


Duration = Annotated[str, BeforeValidator(str), AfterValidator(_duration)]
Length = Annotated[Duration, AfterValidator(_has_length)]
Agg = Literal[
    "count", "sum", "mean", "min", "max", "range", "std", "var", "median", "quantile",
    "count_distinct", "first", "last", "time_since_last",
]  # fmt: skip
_ON_ANY_TYPE = ("count", "count_distinct", "first", "last", "time_since_last")


class HistoryTransform(Transform):
    """Its input is evaluated on another source's rows. The planner makes the join, and `read` says what to take."""

    input: References = Field(description="A column of the source, or a feature that is a formula of its columns.")
    by: str | tuple[str, ...] | dict[str, str] | None = Field(
        None,
        description="The source's columns to match, by default its `key`. "
        "A map gives the row's column for each, where the names differ.",
    )
    where: str | None = Field(None, description="A condition on the source's columns. Other rows are ignored.")

    def identity(self, references: Mapping[str, Any]) -> dict[str, Any]:
        where = {"where": Formula(self.where).identity(str)} if self.where else {}
        return super().identity(references) | where | ({"by": [*self.key_pairs(()).items()]} if self.by else {})

    def key_pairs(self, source_key: Sequence[str]) -> dict[str, str]:
        """The row's column for each of the source's."""
        if isinstance(self.by, dict):
            return self.by
        return {name: name for name in ([self.by] if isinstance(self.by, str) else self.by or source_key)}

    @property
    def needs_time(self) -> str | None:
        """The setting that makes sense only if the source has a `time`."""
        raise NotImplementedError

    def read(self, join: History) -> Outputs:
        """What to take from `join`, a plain lookup of the input."""
        raise NotImplementedError


class Lookup(HistoryTransform):
    """The value in the source's newest row for the key, at or before the row's time.

    With no such row it is NULL. A source with no `time` is joined by key, and must hold each key once.
    """

    name = "lookup"

    max_age: Duration | None = Field(None, description="Ignore source rows older than this, such as `90d`.")

    @property
    def needs_time(self) -> str | None:
        return "max_age" if self.max_age else None

    def check(self, inputs: Inputs) -> Type:
        return inputs.x.type

    def read(self, join: History) -> Outputs:
        return replace(join, window=microseconds(self.max_age) if self.max_age else None)


class Aggregate(HistoryTransform):
    """A statistic of the source's rows for the key in `[t - window, t)`, where `t` is the row's time.

    NULL values are skipped. With nothing found it is NULL, and 0 for `count`, `count_distinct` and `sum`.
    A list of `agg` or `window` gives the columns `{feature}_{agg}_{window}`.
    """

    name = "aggregate"

    agg: Agg | Annotated[tuple[Agg, ...], Field(min_length=1)] = Field(
        description="The statistic, or several. `std` and `var` are the sample's; `time_since_last` is in seconds."
    )
    window: Duration | Annotated[tuple[Duration, ...], Field(min_length=1)] | None = Field(
        None, description="How far back to look, such as `7d`, or several. With none, all earlier rows count."
    )
    q: float | None = Field(None, ge=0, le=1, description="Which quantile `agg: quantile` gives.")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if ("quantile" in self._aggs) != (self.q is not None):
            raise ValueError("`q` and `agg: quantile` go together; give both or neither.")
        if any(window and not microseconds(window) for window in self._windows):
            raise ValueError("a window of no length holds no rows.")
        if len(set(self._aggs)) < len(self._aggs) or len(set(self._windows)) < len(self._windows):
            raise ValueError("an aggregate or a window is listed twice.")
        return self

    @property
    def _aggs(self) -> tuple[Agg, ...]:
        return (self.agg,) if isinstance(self.agg, str) else self.agg

    @property
    def _windows(self) -> tuple[str | None, ...]:
        return self.window if isinstance(self.window, tuple) else (self.window,)

    @property
    def _is_several(self) -> bool:
        return isinstance(self.agg, tuple) or isinstance(self.window, tuple)

    @property
    def needs_time(self) -> str | None:
        return "window" if self.window else "time_since_last" if "time_since_last" in self._aggs else None

    def check(self, inputs: Inputs) -> Type | Several:
        types = [self._result(agg, inputs["input"]) for agg in self._aggs]
        return Several(types[0], tuple(suffix for suffix, _, _ in self._columns())) if self._is_several else types[0]

    def read(self, join: History) -> Outputs:
        def one(agg: Agg, window: str | None) -> History:
            length, q = microseconds(window) if window else None, self.q if agg == "quantile" else None
            return replace(join, type=_result_type(agg, join.value.type), agg=agg, window=length, q=q)

        outputs = [(suffix, one(agg, window)) for suffix, agg, window in self._columns()]
        return outputs if self._is_several else outputs[0][1]

    def _columns(self) -> list[tuple[str, Agg, str | None]]:
        return [(f"{agg}_{window}" if window else agg, agg, window) for agg in self._aggs for window in self._windows]

    def _result(self, agg: Agg, columns: Sequence[Input]) -> Type:
        if agg not in _ON_ANY_TYPE:
            types = (*NUMERIC, *TEMPORAL, "string") if agg in ("min", "max") else NUMERIC
            self.require(
                columns, types, needs=f"numbers for {agg}", instead="Use count, count_distinct, first or last."
            )
        return _result_type(agg, columns[0].type)


def _result_type(agg: Agg, value: Type) -> Type:
    if agg in ("min", "max", "first", "last"):
        return value
    exact = (agg == "sum" and value != "float") or (agg == "range" and value == "int")
    return "int" if exact or agg in ("count", "count_distinct") else "float"
