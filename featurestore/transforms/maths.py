"""Logs, powers and products."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, combinations_with_replacement
from typing import Self

from pydantic import Field, model_validator

from featurestore import limits
from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.expr import call, const
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import Expr, Type
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results, RowTransform
from featurestore.transforms.fitting import floats, quietly, sample
from featurestore.transforms.needs import Need, Stat
from featurestore.transforms.values import number


class NumberTransform(ColumnTransform):
    """A function from a number to a float."""

    def check(self, inputs: Inputs) -> Type:
        self.require_numbers(inputs["input"])
        return "float"


class Log(NumberTransform):
    """The logarithm of `x + offset`. It is NULL where that is not above zero."""

    name = "log"

    base: float = Field(math.e, gt=0, description="The base of the logarithm.")
    offset: float = Field(0, description="Added first. With 1, this is `log1p`, which keeps zero at zero.")

    @model_validator(mode="after")
    def _base_is_usable(self) -> Self:
        if self.base == 1:
            raise ValueError("no logarithm has a `base` of 1.")
        return self

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x = number(inputs.x)
        natural = call("log1p", x) if self.offset == 1 else call("ln", x + self.offset if self.offset else x)
        return natural if self.base == math.e else natural / math.log(self.base)

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        natural = outputs[0] * math.log(self.base)
        return [call("expm1", natural) if self.offset == 1 else call("exp", natural) - self.offset]


class Power(NumberTransform):
    """`x` raised to a power: a square, a root or a reciprocal. A negative number has a cube root, but no other."""

    name = "power"

    exponent: float = Field(description="0.5 is the square root, 0.333333 the cube root and -1 the reciprocal.")

    @model_validator(mode="after")
    def _exponent_is_usable(self) -> Self:
        if self.exponent == 0:
            raise ValueError(
                "an `exponent` of 0 makes every value 1. Use log for the step between roots and reciprocals."
            )
        return self

    @property
    def _is_cube_root(self) -> bool:
        return math.isclose(self.exponent, 1 / 3, abs_tol=1e-6)

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x = number(inputs.x)
        if self._is_cube_root:
            return call("cbrt", x)
        # Each is several times faster than `pow`.
        shortcuts = {0.5: call("sqrt", x), 2: x * x, -1: const(1.0) / x}
        return shortcuts.get(self.exponent) or call("pow", x, float(self.exponent))

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        y = outputs[0]
        if self._is_cube_root:
            return [y * y * y]
        if self.exponent % 2 == 1:
            return [call("sign", y) * call("pow", call("abs", y), 1 / self.exponent)]
        return [call("case", call("ge", y, 0.0), call("pow", y, 1 / self.exponent), const(None, "float"))]


class _FittedPower(NumberTransform):
    """A power whose exponent, `lambda`, makes the train values most nearly normal."""

    shift: float = Field(0, description="Added to each value first.")

    def _shifted(self, inputs: Inputs) -> Expr:
        return number(inputs.x) + self.shift if self.shift else number(inputs.x)

    def _estimate(self, values: Floats) -> float:
        raise NotImplementedError

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"sample": sample(self._shifted(inputs))}

    def fit(self, results: Results) -> Params:
        values = floats(results["sample"][0])
        if values.min() == values.max():
            return {"lambda": 1.0}
        try:
            with quietly():
                return {"lambda": float(self._estimate(values))}
        except (RuntimeError, ValueError) as error:
            raise DataError(f"{self.name} found no best power for the train values. Use quantile_scale.") from error


class BoxCox(_FittedPower):
    """The Box-Cox power that makes positive values most nearly normal. The result is not standardized.

    The power is estimated from up to 1,000,000 train rows. On other rows, a value that is not positive gives NULL.
    """

    name = "box_cox"

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {**super().needs(inputs), "outside": Stat("sum", call("le", self._shifted(inputs), 0.0))}

    def fit(self, results: Results) -> Params:
        if outside := results["outside"]:
            found = f"{counted(outside, 'train row')} <= 0{' after the shift' if self.shift else ''}"
            raise DataError(f"box_cox needs positive values, but found {found}. Set `shift`, or use yeo_johnson.")
        return super().fit(results)

    def _estimate(self, values: Floats) -> float:
        from scipy.stats import boxcox_normmax

        return float(boxcox_normmax(values, method="mle"))

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        return _bend(call("ln", self._shifted(inputs)), params["lambda"])

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        return [call("exp", _unbend(outputs[0], params["lambda"])) - self.shift]


class YeoJohnson(_FittedPower):
    """The Yeo-Johnson power that makes values of either sign most nearly normal. The result is not standardized.

    The power is estimated from up to 1,000,000 train rows.
    """

    name = "yeo_johnson"

    def _estimate(self, values: Floats) -> float:
        from scipy.stats import yeojohnson_normmax

        return float(yeojohnson_normmax(values))

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        x, power = self._shifted(inputs), params["lambda"]
        log = call("log1p", call("abs", x))
        return call("case", call("ge", x, 0.0), _bend(log, power), call("neg", _bend(log, 2 - power)))

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        y, power = outputs[0], params["lambda"]
        above, below = (call("expm1", _unbend(call("abs", y), side)) for side in (power, 2 - power))
        return [call("case", call("ge", y, 0.0), above, call("neg", below)) - self.shift]


def _bend(log: Expr, power: float) -> Expr:
    """`(x**power - 1) / power` from the log of x, which keeps its digits as the power nears zero."""
    return call("expm1", log * power) / power if power else log


def _unbend(y: Expr, power: float) -> Expr:
    return call("log1p", y * power) / power if power else y


class Polynomial(RowTransform):
    """Every product of the inputs up to a degree, with suffixes such as `a`, `a_pow2` and `a_x_b`."""

    name = "polynomial"

    degree: int = Field(2, ge=1, le=20, description="The most factors in one product.")
    interaction_only: bool = Field(False, description="Leave out products that repeat an input.")
    bias: bool = Field(False, description="Begin with a column of ones, whose suffix is `bias`.")

    def apply(self, inputs: Inputs, params: Params) -> Outputs:
        columns = inputs["input"]
        self.require_numbers(columns)
        self._limit_terms(len(columns))
        choose = combinations if self.interaction_only else combinations_with_replacement
        products: dict[tuple[int, ...], Expr] = {(n,): number(column.expr) for n, column in enumerate(columns)}
        for degree in range(2, self.degree + 1):
            for term in choose(range(len(columns)), degree):
                products[term] = products[term[:-1]] * products[term[-1:]]

        def name(term: tuple[int, ...]) -> str:
            return "_x_".join(columns[n].name + (f"_pow{times}" * (times > 1)) for n, times in Counter(term).items())

        return [("bias", const(1.0))] * self.bias + [(name(term), product) for term, product in products.items()]

    def _limit_terms(self, width: int) -> None:
        sizes = range(0 if self.bias else 1, self.degree + 1)
        terms = sum(math.comb(width if self.interaction_only else width + size - 1, size) for size in sizes)
        if terms > limits.FEATURE_COLUMNS:
            raise UnsuitableError(
                f"degree {self.degree} of {counted(width, 'input')} gives {terms:,} columns, "
                f"and the limit is {limits.FEATURE_COLUMNS:,}. Lower `degree`, or give fewer inputs."
            )
