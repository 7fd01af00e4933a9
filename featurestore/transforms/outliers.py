"""Values beyond bounds that are given, or learned from the train rows."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from featurestore.expr import Type, call
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results
from featurestore.transforms.fitting import finite, is_constant, learned, rounding
from featurestore.transforms.needs import Need, Quantiles, Stat
from featurestore.transforms.values import cast, clamp, holding, number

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


class Clip(_Bounded):
    """Brings a value that is beyond a bound back to it."""

    name = "clip"

    def check(self, inputs: Inputs) -> Type:
        self.require_numbers(inputs["input"])
        stays_whole = self.method == "fixed" and holding(inputs.x.type, [self.lower, self.upper]) == "int"
        return "int" if stays_whole else "float"

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return clamp(cast(inputs.x, self.check(inputs)), *self._bounds(params))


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
