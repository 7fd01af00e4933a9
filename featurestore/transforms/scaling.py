"""Putting numbers on a common scale."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from featurestore.expr import call, const
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import Expr
from featurestore.transforms.base import Inputs, Outputs, Params, Results, RowTransform, Several
from featurestore.transforms.fitting import finite, floats, is_constant, learned, rounding, starts_of_runs
from featurestore.transforms.maths import NumberTransform
from featurestore.transforms.needs import Aggregate, Moments, Need, Quantiles, Sample, Stat
from featurestore.transforms.values import clamp, number, unless_null, zero_within
from featurestore.transforms.wording import literal, sentence

# How near to 0 and 1 a probability may come before its normal quantile is taken, as in scikit-learn.
_TAIL = 1e-7


class _Scaler(NumberTransform):
    """`(x - centre) / scale`. A column that varies by no more than rounding has the scale 1, and gives exactly 0."""

    # The name of the parameter that holds the centre.
    centre: ClassVar[str]
    glossary: ClassVar = {
        "scale": "What the distance from the centre is divided by. It is 1 if the train values do not vary.",
        "rounding": "A distance from the centre that is within this counts as 0.",
    }

    def _params(self, centre: float, spread: float | None, low: float, high: float) -> Params:
        """`low` and `high` are the values between which the spread was measured."""
        finite(centre)
        if not is_constant(low, high):
            return {self.centre: centre, "scale": _scale(spread)}
        if low == high:
            return {self.centre: low, "scale": 1.0}
        return {self.centre: centre, "scale": 1.0, "rounding": float(rounding(centre))}

    def apply(self, inputs: Inputs, params: Params) -> Expr:
        gap = number(inputs.x) - float(params[self.centre])
        return zero_within(gap, params.get("rounding")) / float(params["scale"])

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        return [outputs[0] * params["scale"] + float(params[self.centre])]


def _stats(inputs: Inputs, *aggs: Aggregate) -> dict[str, Need]:
    return {agg: Stat(agg, inputs.x) for agg in aggs}


def _extremes(results: Results) -> tuple[float, float]:
    return float(learned(results["min"])), float(results["max"])


def _scale(spread: float | None) -> float:
    """With no spread, the scale is 1."""
    finite(spread)
    return spread or 1.0


class Standardize(_Scaler):
    """`(x - mean) / std`, with the population's standard deviation. With no spread beyond rounding, the scale is 1."""

    name = "standardize"
    centre = "mean"

    @property
    def uses_weight(self) -> bool:
        return True

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        if not inputs.weight:
            return _stats(inputs, "mean", "var_pop", "min", "max")
        weight = number(inputs.weight)
        x = call("case", call("gt", weight, 0.0), number(inputs.x), const(None, "float"))
        return {"moments": Moments((x, weight * x, weight)), "min": Stat("min", x), "max": Stat("max", x)}

    def fit(self, results: Results) -> Params:
        low, high = _extremes(results)
        is_weighted = "moments" in results
        mean, variance = _weighted(*results["moments"]) if is_weighted else (results["mean"], results["var_pop"])
        return self._params(mean, variance and math.sqrt(variance), low, high)

    def describe(self) -> str:
        return sentence(f"How many train standard deviations {self.input_text} is above its train mean")


def _weighted(count: int, means: Floats, covariances: Floats) -> tuple[float, float]:
    """The weighted mean and variance of x, from the moments of x, w * x and w.

    The mean of `w * (x - mean)**2` is the covariance of x with `w * (x - mean)`. Sums of squares lose more digits.
    """
    mean = float(means[1] / means[2])
    squares = (covariances[0, 1] - mean * covariances[0, 2]) * (count - 1) / count if count > 1 else 0.0
    return mean, max(float(squares / means[2]), 0.0)


class MinMax(_Scaler):
    """Maps the least and greatest train values to the ends of a range. Other rows can fall outside it."""

    name = "min_max"
    centre = "min"

    range: tuple[float, float] = Field((0, 1), description="Where the least and the greatest value go.")

    @model_validator(mode="after")
    def _range_rises(self) -> Self:
        if self.range[0] >= self.range[1]:
            raise ValueError("`range` must go from a lower number to a higher one.")
        return self

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return _stats(inputs, "min", "max")

    def fit(self, results: Results) -> Params:
        low, high = _extremes(results)
        params = {"min": low, "max": high} | self._params(low, high - low, low, high)
        return params | {"scale": params["scale"] / (self.range[1] - self.range[0])}

    def apply(self, inputs: Inputs, params: Params) -> Expr:
        scaled = super().apply(inputs, params)
        return scaled + self.range[0] if self.range[0] else scaled

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        return super().invert(inputs, [outputs[0] - self.range[0]], params)

    def describe(self) -> str:
        low, high = map(literal, self.range)
        return sentence(f"The value of {self.input_text}", f"scaled so that the train values run from {low} to {high}")


class MaxAbs(NumberTransform):
    """Divides by the greatest absolute train value, so that zero stays zero."""

    name = "max_abs"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return _stats(inputs, "min", "max")

    def fit(self, results: Results) -> Params:
        return {"scale": _scale(max(map(abs, _extremes(results))))}

    def apply(self, inputs: Inputs, params: Params) -> Expr:
        return number(inputs.x) / float(params["scale"])

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        return [outputs[0] * params["scale"]]

    def describe(self) -> str:
        return sentence(f"The value of {self.input_text}", "divided by its greatest absolute train value")


class RobustScale(_Scaler):
    """`(x - median) / IQR`, which outliers hardly move. With no spread beyond rounding, the scale is 1."""

    name = "robust_scale"
    centre = "median"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"quartiles": Quantiles(inputs.x, (0.25, 0.5, 0.75))}

    def fit(self, results: Results) -> Params:
        lower, median, upper = learned(results["quartiles"])
        return self._params(median, upper - lower, lower, upper)

    def describe(self) -> str:
        return sentence(f"How many train interquartile ranges {self.input_text} is above its train median")


class MeanNormalize(_Scaler):
    """`(x - mean) / (max - min)`. With no spread beyond rounding, the scale is 1."""

    name = "mean_normalize"
    centre = "mean"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return _stats(inputs, "mean", "min", "max")

    def fit(self, results: Results) -> Params:
        low, high = _extremes(results)
        return self._params(results["mean"], high - low, low, high)

    def describe(self) -> str:
        return sentence(f"How far {self.input_text} is above its train mean", "as a share of its train range")


class QuantileScale(NumberTransform):
    """Replaces a value by its place among the train values, giving a uniform or a normal distribution."""

    name = "quantile_scale"
    glossary: ClassVar = {"quantiles": "The train values at evenly spaced shares, from the least to the greatest."}

    output: Literal["uniform", "normal"] = Field("uniform", description="The distribution to give.")
    quantiles: int = Field(
        1000, ge=2, le=10_000, description="How many quantiles to learn; never more than there are train rows."
    )

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {
            "rows": Stat("count"),
            "quantiles": Quantiles(inputs.x, tuple(_shares(self.quantiles).tolist())),
            "few": Sample({"x": inputs.x}, self.quantiles),
        }

    def fit(self, results: Results) -> Params:
        quantiles = learned(results["quantiles"])
        if results["rows"] < self.quantiles:
            quantiles = np.quantile(floats(results["few"][0]), _shares(max(results["rows"], 2)))
        finite(quantiles)
        return {"quantiles": np.maximum.accumulate(quantiles).tolist()}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        xs, ys = _knots(np.array(params["quantiles"]))
        share = call("interpolate", number(inputs.x), xs=xs.tolist(), ys=ys.tolist())
        if self.output == "uniform":
            return share
        tail = _TAIL - math.ulp(1)
        return call("normal_quantile", clamp(share, tail, 1 - tail))

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        share, quantiles = outputs[0], params["quantiles"]
        if self.output == "normal":
            share = call("normal_cdf", share)
            share = call("case", call("lt", share, _TAIL), 0.0, call("gt", share, 1 - _TAIL), 1.0, share)
        return [call("interpolate", share, xs=np.linspace(0, 1, len(quantiles)).tolist(), ys=quantiles)]

    def describe(self) -> str:
        scale = "from 0 to 1" if self.output == "uniform" else "as a normal score"
        return sentence(f"The place of {self.input_text} among up to {self.quantiles:,} of its train quantiles", scale)


def _shares(count: int) -> Floats:
    """Rounded by way of percentages, as in scikit-learn: the last digit decides if a quantile lands on a tie."""
    return np.linspace(0, 1, count) * 100 / 100


def _knots(quantiles: Floats) -> tuple[Floats, Floats]:
    """The points of the distribution function. It jumps at a repeated quantile, whose own share is half way up.

    Quantiles that differ only by rounding are repeats, and so is any value that rounds to them.
    """
    shares = np.linspace(0, 1, len(quantiles))
    first = np.flatnonzero(starts_of_runs(quantiles))
    last = np.append(first[1:], len(quantiles)) - 1
    middle = (shares[first] + shares[last]) / 2
    middle[-1], middle[0] = 1, 0
    jumps = last > first
    low, high = quantiles[first[jumps]], quantiles[last[jumps]]
    low, high = low - rounding(low) / 4, high + rounding(high) / 4
    # The floor keeps the slope of a jump at zero finite.
    step = np.spacing(np.clip(np.maximum(np.abs(low), np.abs(high)), 1e-284, 1e308))
    with np.errstate(over="ignore"):  # a step beyond the largest float
        xs = np.nan_to_num(np.concatenate([quantiles[first[~jumps]], low, high, low - step, high + step]))
    ys = np.concatenate([middle[~jumps], middle[jumps], middle[jumps], shares[first[jumps]], shares[last[jumps]]])
    xs, kept = np.unique(xs, return_index=True)
    return xs, ys[kept]


class Normalize(RowTransform):
    """Divides each row, or each column, by its length. What has no length stays zero.

    A row with a NULL has no known length, so all its outputs are NULL. Outputs take the inputs' names as suffixes.
    """

    name = "normalize"
    glossary: ClassVar = {"norms": "What each input is divided by."}
    by_input = ("norms",)

    norm: Literal["l2", "l1", "max"] = Field(
        "l2", description="The length: Euclidean, the sum of absolute values, or the greatest absolute value."
    )
    axis: Literal["rows", "columns"] = Field("rows", description="A column's length is learned from the train rows.")

    def check(self, inputs: Inputs) -> Several:
        self.require_numbers(inputs["input"])
        return Several("float", tuple(column.name for column in inputs["input"]))

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        if self.axis == "rows":
            return {}
        needs = {}
        for n, column in enumerate(inputs["input"]):
            size = call("abs", number(column.expr))
            needs[f"max_{n}"] = Stat("max", size)
            if self.norm != "max":
                needs[f"{self.norm}_{n}"] = Stat("sum", size * size if self.norm == "l2" else size)
        return needs

    def fit(self, results: Results) -> Params:
        greatest = [learned(value) for name, value in results.items() if name.startswith("max")]
        totals = [_scale(results[f"{self.norm}_{n}"]) for n in range(len(greatest))]
        if self.norm != "l2":
            return {"norms": totals}
        finite(max(greatest) * max(greatest))  # A square that overflowed is NULL, which the sum skipped.
        return {"norms": [*map(math.sqrt, totals)]}

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        xs = [*map(number, inputs.xs)]
        norms = params["norms"] if self.axis == "columns" else [self._row_norm(xs)] * len(xs)
        return [(column.name, x / norm) for column, x, norm in zip(inputs["input"], xs, norms, strict=True)]

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr] | None:
        return None if self.axis == "rows" else [y * norm for y, norm in zip(outputs, params["norms"], strict=True)]

    def _row_norm(self, xs: Sequence[Expr]) -> Expr:
        sizes = [call("abs", x) for x in xs]
        if self.norm == "l2":
            norm = call("distance", *xs, center=[0.0] * len(xs))
        elif self.norm == "l1":
            norm = call("sum", *sizes)
        else:
            norm = unless_null(call("sum", *sizes), call("greatest", *sizes))
        return call("case", call("eq", norm, 0.0), const(1.0), norm)

    def describe(self) -> str:
        length = {"l2": "Euclidean length", "l1": "sum of absolute values", "max": "greatest absolute value"}[self.norm]
        divisor = f"their {length} in the row" if self.axis == "rows" else f"its own {length} over the train rows"
        return sentence(f"The values of {self.input_text}", f"each divided by {divisor}")
