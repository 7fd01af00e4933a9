"""What a source held for a row's key as of the row's time, and what came of it afterwards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from featurestore.durations import microseconds
from featurestore.errors import DefinitionError, about
from featurestore.expr import call, const, history
from featurestore.expr.formula import Formula
from featurestore.expr.history import History
from featurestore.expr.nodes import NUMERIC, TEMPORAL, Expr, Type
from featurestore.transforms.base import Input, Inputs, Outputs, References, Several, Transform
from featurestore.transforms.wording import (
    duration,
    each_of,
    joined,
    literal,
    one_line,
    ordinal,
    percent,
    sentence,
    statistic,
)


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
    "count", "sum", "mean", "min", "max", "range", "std", "var", "median", "quantile", "count_distinct",
    "first", "last", "any", "mode", "slope", "time_since_first", "time_since_last",
]  # fmt: skip
Aggs = Agg | Annotated[tuple[Agg, ...], Field(min_length=1)]
# Gives the expression, on the source's rows, that a name in a setting stands for.
Resolve = Callable[[str], Expr]

_ON_ANY_TYPE = ("count", "count_distinct", "first", "last", "any", "time_since_first", "time_since_last")
_ON_SINGLE_VALUES = ("min", "max", "mode")
_OF_TIMES = ("slope", "time_since_first", "time_since_last")


class HistoryTransform(Transform):
    """Its input is evaluated on a source's rows. The planner makes the join, and `read` says what to take from it."""

    input: References = Field(
        description="A column of the source, or a feature that learns nothing, worked out for each of its rows."
    )
    by: str | tuple[str, ...] | dict[str, str] | None = Field(
        None,
        description="The columns or features to match, by default the source's `key`. "
        "A map gives the row's for each of the source's, where the names differ.",
    )
    where: str | None = Field(
        None, description="A condition on the source's columns, or on features of its rows. Other rows are ignored."
    )
    over: str | None = Field(None, description="The source whose rows are read, if `input` does not show it.")

    def identity(self, references: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self.references()["input"]
        spelled_out = {
            "where": self.where and Formula(self.where).identity(str),
            "by": [*self.key_pairs(()).items()],
            # The versions behind the features in `where`, `by` and `per`, and behind `over`.
            "links": {text: references[text] for text in sorted(references) if text not in inputs},
        }
        return super().identity(references) | {setting: value for setting, value in spelled_out.items() if value}

    def key_pairs(self, source_key: Sequence[str]) -> dict[str, str]:
        """The row's column or feature for each of the source's."""
        if isinstance(self.by, dict):
            return self.by
        return {name: name for name in ([self.by] if isinstance(self.by, str) else self.by or source_key)}

    def event_names(self) -> list[str]:
        """The names, outside `input`, that stand for a column or a feature of the source's rows."""
        return [*self.key_pairs(()), *(Formula(self.where).references if self.where else ())]

    @property
    def needs_time(self) -> str | None:
        """The setting that makes sense only if the source has a `time`."""
        raise NotImplementedError

    def read(self, join: History, resolve: Resolve) -> Outputs:
        """What to take from `join`, which is a plain lookup of the input."""
        raise NotImplementedError

    def describe(self, key: Sequence[str] = ("key",), timed: bool = True) -> str:
        """As for any transform, given the `key` of the source that it reads, and whether that has a time."""
        return super().describe()

    def _values(self, key: Sequence[str]) -> str:
        """The input and the source's rows that match, in words."""
        pairs = self.key_pairs(key)
        matches = joined(row if own == row else f"{row} (as {own})" for own, row in pairs.items())
        parts = [self.input_text, self.over and f"in {self.over}", pairs and f"for the row's {matches}"]
        return " ".join(str(part) for part in parts if part)

    @property
    def _only_where(self) -> str | None:
        return self.where and f"counting only rows where {one_line(self.where)}"


class Lookup(HistoryTransform):
    """The value in the source's newest row for the key, at or before the row's time.

    With no such row it is NULL. A source with no `time` is joined by key, and must hold each key once.
    """

    name = "lookup"

    max_age: Duration | None = Field(None, description="Ignore source rows older than this, such as `90d`.")
    offset: Duration | None = Field(None, description="Give the value as of this long ago. `max_age` counts from then.")

    @property
    def needs_time(self) -> str | None:
        return "max_age" if self.max_age else "offset" if self.offset else None

    def check(self, inputs: Inputs) -> Type:
        return inputs.x.type

    def read(self, join: History, resolve: Resolve) -> Outputs:
        return replace(join, window=_length(self.max_age), offset=_length(self.offset) or 0)

    def describe(self, key: Sequence[str] = ("key",), timed: bool = True) -> str:
        if not timed:
            return sentence(f"The value of {self._values(key)}", self._only_where)
        return sentence(
            f"The latest value of {self._values(key)} as of {_before_row(self.offset)}",
            self.max_age and f"if it is at most {duration(self.max_age)} old by then",
            self._only_where,
        )


class _Statistic(NamedTuple):
    """One column of an aggregate or an outcome."""

    agg: Agg
    window: str | None
    per: bool | int | float | str | None


class _Statistics(HistoryTransform):
    """What `aggregate` and `outcome` share: a column for each statistic, window and value of `per`."""

    agg: Aggs = Field(
        description="The statistic, or several. `std` and `var` are the sample's. `any` tells whether there is a "
        "value or, of flags, a true one. `mode` is the least of the commonest values. `slope` is by least squares, "
        "per day. `time_since_first` and `time_since_last` are in seconds."
    )
    q: float | None = Field(None, ge=0, le=1, description="Which quantile `agg: quantile` gives.")
    nth: int = Field(1, ge=1, le=2**31, description="With `first` or `last`: 2 gives the second from that end.")
    per: dict[str, Annotated[tuple[bool | int | float | str, ...], Field(min_length=1)]] | None = Field(
        None,
        min_length=1,
        max_length=1,
        description="A column or a feature of the source's rows, with the values that each get a column, "
        "such as `{department: [DELI, MEAT]}`.",
    )

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if ("quantile" in self._aggs) != (self.q is not None):
            raise ValueError("`q` and `agg: quantile` go together; give both or neither.")
        if any(window and not microseconds(window) for window in self.windows):
            raise ValueError("a window of no length holds no rows.")
        if any(len(set(listed)) < len(listed) for listed in (self._aggs, self.windows, self._per_values)):
            raise ValueError("an aggregate, a window or a value of `per` is listed twice.")
        if self.nth > 1:
            self._only_with("nth", ("first", "last"))
        return self

    def _only_with(self, setting: str, aggs: Sequence[Agg]) -> None:
        if others := [agg for agg in self._aggs if agg not in aggs]:
            raise ValueError(
                f"`{setting}` does not apply to `agg: {others[0]}`. Remove it, or set `agg` to {' or '.join(aggs)}."
            )

    @property
    def _aggs(self) -> tuple[Agg, ...]:
        return (self.agg,) if isinstance(self.agg, str) else self.agg

    @property
    def _window_setting(self) -> str | tuple[str, ...] | None:
        raise NotImplementedError

    @property
    def windows(self) -> tuple[str | None, ...]:
        return self._window_setting if isinstance(self._window_setting, tuple) else (self._window_setting,)

    @property
    def _per_values(self) -> tuple[bool | int | float | str | None, ...]:
        return next(iter(self.per.values())) if self.per else (None,)

    def event_names(self) -> list[str]:
        return [*super().event_names(), *(self.per or ())]

    def check(self, inputs: Inputs) -> Type | Several:
        for agg in self._aggs:
            self._require_suitable(agg, inputs["input"])
        type, suffixes = self._type(self._aggs[0], inputs.x.type), tuple(map(self._suffix, self._statistics()))
        return Several(type, suffixes) if any(suffixes) else type

    def read(self, join: History, resolve: Resolve) -> Outputs:
        conditions = {value: self._condition(join.where, value, resolve) for value in self._per_values}

        def one(column: _Statistic) -> History:
            agg, window, value = column
            type, q = self._type(agg, join.value.type), self.q if agg == "quantile" else None
            return replace(join, type=type, where=conditions[value], agg=agg, window=_length(window), q=q, nth=self.nth)

        outputs = [(self._suffix(column), one(column)) for column in self._statistics()]
        return outputs if outputs[0][0] else outputs[0][1]

    def _statistics(self) -> list[_Statistic]:
        return [_Statistic(*each) for each in product(self._aggs, self.windows, self._per_values)]

    def _suffix(self, column: _Statistic) -> str:
        """What tells one column from the others. It is empty for a feature of one column."""
        agg, window, value = column
        listed = isinstance(self.agg, tuple) or isinstance(self._window_setting, tuple)
        parts = [agg, *([window] if window else [])] if listed else []
        if self.per:
            parts.append(str(value).lower() if isinstance(value, bool) else str(value) or "empty")
        return "_".join(parts)

    def _condition(self, where: Expr | None, value: Any, resolve: Resolve) -> Expr | None:
        """`where`, narrowed to the rows that have one value of `per`."""
        if not self.per:
            return where
        with about("`per`"):
            has_value = call("eq", resolve(next(iter(self.per))), const(value))
        return call("and", where, has_value) if where else has_value

    def _require_suitable(self, agg: Agg, columns: Sequence[Input]) -> None:
        if agg not in _ON_ANY_TYPE:
            single = agg in _ON_SINGLE_VALUES
            types, needs = ((*NUMERIC, *TEMPORAL, "string"), "single values") if single else (NUMERIC, "numbers")
            self.require(
                columns, types, needs=f"{needs} for {agg}", instead="Use count, count_distinct, first or last."
            )

    def _type(self, agg: Agg, value: Type) -> Type:
        if agg in ("min", "max", "first", "last", "mode"):
            return value
        exact = (agg == "sum" and value != "float") or (agg == "range" and value == "int")
        return "bool" if agg == "any" else "int" if exact or agg in ("count", "count_distinct") else "float"

    def _clauses(self, key: Sequence[str], period: str) -> list[object]:
        """The sentence's clauses, given the words for the time that the statistics cover."""
        names: dict[str, str] = {"quantile": f"{percent(self.q or 0)} quantile"}
        if self.nth > 1:
            names |= {"first": f"{ordinal(self.nth)} value", "last": f"{ordinal(self.nth)} last value"}
        statistics = joined(names.get(agg) or statistic(agg) for agg in self._aggs)
        start = "Whether there is a value (or for a flag, a true one)" if self.agg == "any" else f"The {statistics}"
        per = self.per and f"separately for {next(iter(self.per))} {joined(map(literal, self._per_values))}"
        return [f"{start} of {self._values(key)} {period}".rstrip(), self._only_where, per]


class Aggregate(_Statistics):
    """A statistic of the source's rows for the key in `[t - window, t)`, where `t` is the row's time.

    NULL values are skipped. With nothing found it is NULL, but 0 for `count`, `count_distinct` and `sum`, and false
    for `any`. A list of `agg` or `window` gives the columns `{feature}_{agg}_{window}`, and `per` adds `_{value}`.
    """

    name = "aggregate"

    window: Duration | Annotated[tuple[Duration, ...], Field(min_length=1)] | None = Field(
        None, description="How far back to look, such as `7d`, or several. With none, all earlier rows count."
    )
    offset: Duration | None = Field(None, description="End the window this long earlier, such as `364d`.")
    half_life: Length | None = Field(
        None, description="For `count`, `sum` and `mean`: the age at which a row weighs half as much."
    )

    @model_validator(mode="after")
    def _decay_suits(self) -> Self:
        if self.half_life:
            self._only_with("half_life", ("count", "sum", "mean"))
        return self

    @property
    def _window_setting(self) -> str | tuple[str, ...] | None:
        return self.window

    @property
    def needs_time(self) -> str | None:
        given = [setting for setting in ("window", "offset", "half_life") if getattr(self, setting)]
        return next(iter([*given, *(agg for agg in self._aggs if agg in _OF_TIMES)]), None)

    def read(self, join: History, resolve: Resolve) -> Outputs:
        join = replace(join, valid_to=None, offset=_length(self.offset) or 0, half_life=_length(self.half_life))
        return super().read(join, resolve)

    def _type(self, agg: Agg, value: Type) -> Type:
        return "float" if self.half_life else super()._type(agg, value)

    def describe(self, key: Sequence[str] = ("key",), timed: bool = True) -> str:
        end = _before_row(self.offset)
        if self.window:
            windows = each_of(f"the {duration(window)}" for window in self.windows if window)
            period = f"over {windows} {'up to' if self.offset else 'before'} {end}"
        else:
            period = f"at any time {'up to' if self.offset else 'before'} {end}" if timed else ""
        fading = self.half_life and f"with a weight that halves every {duration(self.half_life)}"
        return sentence(*self._clauses(key, period), fading)


class Outcome(_Statistics):
    """A label: a statistic of the source's rows for the key in `[t, t + within)`, where `t` is the row's time.

    The rows are read as they stood at `t + within + settle`, which is when the label is known. Of the set's own
    source, only rows later than `t` count. A feature may read an outcome only as history of earlier rows.
    """

    name = "outcome"

    within: Length = Field(description="How far ahead to look, such as `14d`.")
    settle: Duration | None = Field(
        None,
        description="How much longer to wait for late rows and corrections. "
        "It is required, though it may be `0d`, if the source has an `available` other than its `time`.",
    )

    @property
    def _window_setting(self) -> str:
        return self.within

    @property
    def needs_time(self) -> str:
        return "within"

    def read(self, join: History, resolve: Resolve) -> Outputs:
        assert join.time
        if self.settle is None and join.available and join.available.id != join.time.id:
            raise DefinitionError(
                "the source's rows can become `available` after their `time`, so the label can still change when its "
                "window has ended. Set `settle` to how long to wait for them, such as `2d`, or to `0d`."
            )
        return super().read(looking_forward(join, _length(self.settle) or 0), resolve)

    def describe(self, key: Sequence[str] = ("key",), timed: bool = True) -> str:
        settled = self.settle and _length(self.settle) and f"as known {duration(self.settle)} after that"
        return sentence(*self._clauses(key, f"over the {duration(self.within)} from the row's time on"), settled)


def looking_forward(join: History, settle: int) -> History:
    """`join` as a label. A label is never served, so it does not wait for the source's `refresh` and `delay`."""
    clock = replace(join.clock, delay=0, refresh=None)
    return replace(join, outcome=history.Outcome(settle), clock=clock, valid_to=None)


def _length(text: str | None) -> int | None:
    return microseconds(text) if text else None


def _before_row(offset: str | None) -> str:
    return f"{duration(offset)} before the row's time" if offset else "the row's time"
