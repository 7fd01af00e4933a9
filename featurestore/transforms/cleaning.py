"""Finding and mending bad values: gaps, and outliers beyond bounds that are given or learned."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator

from featurestore.errors import DataError
from featurestore.expr import NUMERIC, ParamTable, Type, call, const, lookup, nodes
from featurestore.expr.values import as_json
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, References, Results
from featurestore.transforms.fitting import (
    counts,
    finite,
    is_constant,
    known,
    learned,
    rounding,
    weighted_means,
    weighted_sums,
)
from featurestore.transforms.groups import group_keys
from featurestore.transforms.needs import Grouped, Need, Quantiles, Stat
from featurestore.transforms.values import Value, cast, clamp, holding, misfit, number
from featurestore.transforms.wording import joined, literal, percent, sentence, statistic


class Impute(ColumnTransform):
    """Replaces NULL with a statistic of the train rows, or with a constant."""

    name = "impute"
    reference_settings = ("input", "by")
    glossary: ClassVar = {
        "value": "What NULL becomes. With `by`, a group that has no row in the table gets that of all train rows."
    }

    strategy: Literal["mean", "median", "mode", "min", "max", "constant"] = Field(
        "mean", description="What to fill with. Of equally common values, `mode` takes the least."
    )
    value: Value | None = Field(
        None, description="The constant. With another strategy, it is used only if the train rows hold no values."
    )
    by: References | None = Field(
        None, description="Learn a value for each group. A group with none gets that of all train rows."
    )

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        self.restrict("strategy", by=["mean", "median", "mode", "min", "max"])
        if self.strategy == "constant" and self.value is None:
            raise ValueError("`strategy: constant` needs a `value`.")
        return self

    @property
    def uses_weight(self) -> bool:
        return self.strategy == "mean"

    def check(self, inputs: Inputs) -> Type:
        (given,) = inputs["input"]
        self.require_categories([given, *inputs["by"]])
        averages = self.strategy in ("mean", "median")
        if averages:
            instead = "Set `strategy` to mode or constant."
            self.require([given], NUMERIC, needs=f"numbers for a {self.strategy}", instead=instead)
        type = holding("float" if averages else given.type, [self.value])
        if type is None:
            raise misfit(self.value, given, "value")
        return type

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        x, keys = inputs.x, group_keys(inputs["by"])
        if self.strategy == "constant":
            return {}
        overall: Need
        if self.strategy == "mode":
            overall, groups = counts(x), Grouped({**keys, "value": x}, {"count": Stat("count")})
        elif inputs.weight:
            sums = weighted_sums(x, inputs.weight)
            return {**sums, **({"groups": Grouped(keys, sums)} if keys else {})}
        else:
            overall = Stat(self.strategy, x)
            groups = Grouped(keys, {"value": overall})
        return {"overall": overall, "groups": groups} if keys else {"overall": overall}

    def pools_rows(self, inputs: Inputs) -> bool:
        return bool(self.by)

    def fit(self, results: Results) -> Params:
        results = _as_means(results) if "weight" in results else results
        overall = _mode(known(results["overall"])) if self.strategy == "mode" else results["overall"]
        if overall is None and self.value is None:
            raise DataError(f"there are no values in the train rows to take a {self.strategy} of. Set `value`.")
        params: Params = {"value": self.value if overall is None else as_json(overall)}
        if "groups" in results:
            groups = known(results["groups"], "value")
            params["groups"] = ParamTable.of(_modes(groups) if self.strategy == "mode" else groups)
        return params

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        type, value = self.check(inputs), params.get("value", self.value)
        if not self.by:
            return call("coalesce", cast(inputs.x, type), const(value, type))
        of_group = lookup(params["groups"], group_keys(inputs["by"]), "value", None)
        return call("coalesce", cast(inputs.x, type), cast(of_group, type), const(value, type))

    def describe(self) -> str:
        gaps = f"The value of {self.input_text}, or where that is NULL"
        if self.strategy == "constant":
            return sentence(gaps, literal(self.value))
        rows = f"the train rows with the same {joined(self.by)}" if self.by else "the train rows"
        otherwise = self.value is not None and f"or {literal(self.value)} if train holds no values"
        return sentence(gaps, f"its {statistic(self.strategy)} in {rows}", otherwise)


def _as_means(sums: Results) -> Results:
    """Answers to `weighted_sums`, in the form that unweighted means have."""
    means = {"overall": sums["weighted"] / sums["weight"] if sums["weight"] else None}
    if (groups := sums.get("groups")) is not None:
        means["groups"] = groups.drop_columns(["weight", "weighted"]).append_column("value", weighted_means(groups))
    return means


def _mode(counted: pa.Table) -> Any:
    return counted["category"][int(np.argmax(counted["count"].to_numpy()))].as_py() if counted.num_rows else None


def _modes(counted: pa.Table) -> pa.Table:
    """The commonest value of each group. The sort is stable, so a tie goes to the least."""
    keys = counted.column_names[:-2]
    commonest = counted.take(pc.sort_indices(counted, [("count", "descending")]))
    modes = commonest.group_by(keys, use_threads=False).aggregate([("value", "first")])
    return modes.rename_columns({"value_first": "value"}).sort_by([(key, "ascending") for key in keys])


class MissingFlag(ColumnTransform):
    """1 where the input is NULL, and 0 elsewhere."""

    name = "missing_flag"

    @property
    def discrete(self) -> bool:
        return True

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return call("flag", call("is_null", inputs.x))

    def describe(self) -> str:
        return sentence(f"Whether {self.input_text} is NULL", "as 1 or 0")


class Fill(ColumnTransform):
    """Replaces NULL from neighbouring rows of the same split. It runs on batches only, never on one row."""

    name = "fill"
    reference_settings = ("input", "by", "order")

    method: Literal["forward", "backward", "interpolate"] = Field(
        "forward",
        description="Take the value before, the value after, or a straight line between them by position. "
        "The last two read later rows, so they need `allow_leak: true`.",
    )
    by: References | None = Field(None, description="Fill only from rows of the same group.")
    order: References | None = Field(
        None, description="What orders the rows: by default their time, and then their position."
    )

    @property
    def uses_time(self) -> bool:
        return self.order is None

    @property
    def leak(self) -> str | None:
        return None if self.method == "forward" else f"`method: {self.method}` reads later rows"

    def pools_rows(self, inputs: Inputs) -> bool:
        return True

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        self.require_categories([*inputs["by"], *inputs["order"]])
        type = inputs.x.type
        if self.method == "interpolate":
            self.require(inputs["input"], NUMERIC, needs="numbers to interpolate", instead="Use `method: forward`.")
            type = "float"
        # In a file that is not sorted by time, the row before can be in the future.
        order = inputs["order"] or ((inputs.time,) if inputs.time else ())
        arguments = (inputs.x, *(column.expr for column in (*inputs["by"], *order)))
        return nodes.Fill(type, arguments, self.method, len(inputs["by"]))

    def describe(self) -> str:
        taken = {
            "forward": "the last value before it",
            "backward": "the next value after it",
            "interpolate": "a point on the line between the values around it",
        }
        return sentence(
            f"The value of {self.input_text}, or where that is NULL",
            f"{taken[self.method]} in its split",
            self.by and f"among the rows with the same {joined(self.by)}",
            f"in order of {joined(self.order or ('time', 'position'))}",
        )


_FACTORS = {"iqr": 1.5, "std": 3.0}
_TAILS = {"lower": 0.01, "upper": 0.99}


class _Bounded(ColumnTransform):
    """A transform that compares a number with a lower and an upper bound."""

    method: Literal["iqr", "std", "percentile", "fixed"] = Field(
        "iqr",
        description="The bounds lie `factor` interquartile ranges beyond the quartiles, `factor` sample standard "
        "deviations from the mean, at the quantiles `lower` and `upper`, or at the values `lower` and `upper`.",
    )
    factor: float | None = Field(None, gt=0, description="By default 1.5 for `iqr` and 3 for `std`.")
    lower: float | None = Field(
        None, description="A value for `fixed`; a share such as 0.05 for `percentile`. Alone, it bounds one side."
    )
    upper: float | None = Field(None, description="As `lower`. With neither, `percentile` takes 0.01 and 0.99.")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        self.restrict("method", factor=["iqr", "std"], lower=["percentile", "fixed"], upper=["percentile", "fixed"])
        given = list(self._given().values())
        if self.method == "fixed" and not given:
            raise ValueError("`method: fixed` needs `lower`, `upper` or both.")
        if self.method == "percentile" and not all(0 <= share <= 1 for share in given):
            raise ValueError("for `percentile`, `lower` and `upper` are shares from 0 to 1: write 0.99 for the 99th.")
        if given != sorted(given):
            raise ValueError("`lower` is above `upper`. Swap them.")
        return self

    def implied(self) -> dict[str, Any]:
        if self.method == "percentile" and self._given() == _TAILS:
            return dict(_TAILS)
        return {"factor": _FACTORS.get(self.method)}

    def _given(self) -> dict[str, float]:
        return {side: bound for side, bound in (("lower", self.lower), ("upper", self.upper)) if bound is not None}

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        match self.method:
            case "iqr":
                return {"quantiles": Quantiles(inputs.x, (0.25, 0.75))}
            case "percentile":
                return {"quantiles": Quantiles(inputs.x, tuple((self._given() or _TAILS).values()))}
            case "std":
                return {agg: Stat(agg, inputs.x) for agg in ("mean", "var", "min", "max")}
        return {}

    def fit(self, results: Results) -> Params:
        if self.method == "percentile":
            finite(bounds := learned(results["quantiles"]))
            return dict(zip(self._given() or _TAILS, bounds, strict=True))
        if self.method == "iqr":
            low, high = learned(results["quantiles"])
            spread = high - low
        elif is_constant(learned(results["min"]), results["max"]):
            low, high, spread = results["min"], results["max"], 0
        else:
            finite(results["var"])
            low, high, spread = results["mean"], results["mean"], math.sqrt(results["var"])
        reach = spread * (self.factor or _FACTORS[self.method])
        finite(low - reach, high + reach)
        return {"lower": low - reach, "upper": high + reach}

    def _bounds(self, params: Params) -> tuple[float | None, float | None]:
        return (self.lower, self.upper) if self.method == "fixed" else (params.get("lower"), params.get("upper"))

    def _beyond(self) -> str:
        """Where a value is when it is beyond the bounds, in words."""
        if self.method in _FACTORS:
            reach = literal(self.factor or _FACTORS[self.method])
            if self.method == "iqr":
                return f"more than {reach} interquartile ranges beyond its train quartiles"
            return f"more than {reach} standard deviations from its train mean"
        sides = {"lower": "below", "upper": "above"}
        return " or ".join(
            f"{sides[side]} {literal(bound) if self.method == 'fixed' else f'its {percent(bound)} train quantile'}"
            for side, bound in (self._given() or _TAILS).items()
        )


class Clip(_Bounded):
    """Brings a value that is beyond a bound back to it."""

    name = "clip"

    def check(self, inputs: Inputs) -> Type:
        self.require_numbers(inputs["input"])
        stays_whole = self.method == "fixed" and holding(inputs.x.type, [self.lower, self.upper]) == "int"
        return "int" if stays_whole else "float"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return clamp(cast(inputs.x, self.check(inputs)), *self._bounds(params))

    def describe(self) -> str:
        return sentence(f"The value of {self.input_text}", f"brought back to the bound if it is {self._beyond()}")


class OutlierFlag(_Bounded):
    """1 where a value is beyond a bound by more than rounding, and 0 where it is not."""

    name = "outlier_flag"

    @property
    def discrete(self) -> bool:
        return True

    def check(self, inputs: Inputs) -> Type:
        self.require_numbers(inputs["input"])
        return "int"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x, sides = number(inputs.x), zip(("lt", "gt"), (-1, 1), self._bounds(params), strict=True)
        tests = [call(beyond, x, bound + way * rounding(bound)) for beyond, way, bound in sides if bound is not None]
        return cast(call("or", *tests), "int")

    def describe(self) -> str:
        return sentence(f"Whether {self.input_text} is {self._beyond()}", "as 1 or 0")
