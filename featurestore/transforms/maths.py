"""Logs, powers and products."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, combinations_with_replacement
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from featurestore import limits
from featurestore.errors import DataError, UnsuitableError, counted
from featurestore.expr import call, const
from featurestore.expr.arrow import Floats
from featurestore.expr.nodes import Expr, Type
from featurestore.transforms.base import ColumnTransform, Inputs, Outputs, Params, Results, RowTransform
from featurestore.transforms.fitting import floats, is_constant, quietly, sample
from featurestore.transforms.needs import Need, Stat
from featurestore.transforms.values import clamp, number
from featurestore.transforms.wording import literal, sentence

# The logarithms between which a power is usable. Below, it vanishes beside 1. Above, it nears the limit of a float32.
_SMALLEST_LOG, _LARGEST_LOG = -10, 60
# The furthest that a value can be below its centre, as a share of it, and still keep its digits in the difference.
_LEAST_CHANGE = 1e-6 - 1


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

    def describe(self) -> str:
        kind = "natural" if self.base == math.e else f"base-{literal(self.base)}"
        return sentence(
            f"The {kind} logarithm of {self.input_text}", self.offset and f"after adding {literal(self.offset)}"
        )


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

    def describe(self) -> str:
        names: dict[float, str] = {0.5: "square root", 2: "square", 3: "cube", -1: "reciprocal"}
        if name := "cube root" if self._is_cube_root else names.get(self.exponent):
            return sentence(f"The {name} of {self.input_text}")
        return sentence(f"The value of {self.input_text} to the power of {literal(self.exponent)}")


class _FittedPower(NumberTransform):
    """A power whose exponent, `lambda`, makes the train values most nearly normal.

    The textbook form, `(x**lambda - 1) / lambda`, fails for values that are close together and far from 1: latitudes
    need a power near -700, which leaves only the 1. There the parameters have a `centre`, the median, and the power
    is taken of `x / centre`. That is the same curve, moved and stretched so that floats can follow it.
    """

    # What is added to a value's size before its logarithm is taken.
    offset: ClassVar[float]
    glossary: ClassVar = {
        "lambda": "The exponent.",
        "centre": "Values are measured against this one first, so that the power keeps their digits.",
    }

    shift: float = Field(0, description="Added to each value first.")

    def _shifted(self, inputs: Inputs) -> Expr:
        return number(inputs.x) + self.shift if self.shift else number(inputs.x)

    def _estimate(self, values: Floats) -> float:
        """SciPy's estimate of `lambda`."""
        raise NotImplementedError

    def _textbook(self, x: Expr, power: float) -> Expr:
        raise NotImplementedError

    def _textbook_inverse(self, y: Expr, power: float) -> Expr:
        raise NotImplementedError

    def needs(self, inputs: Inputs) -> Mapping[str, Need]:
        return {"sample": sample(self._shifted(inputs))}

    def fit(self, results: Results) -> Params:
        values = floats(results["sample"][0])
        if is_constant(low := values.min(), high := values.max()):
            return {"lambda": 1.0}
        with quietly():
            with suppress(RuntimeError, ValueError):
                if self._keeps_digits(values, power := self._estimate(values)):
                    return {"lambda": power}
                if low < 0 < high:
                    return {"lambda": power, "centre": 0.0}
            with suppress(RuntimeError, ValueError):
                if not low < 0 < high:
                    return self._fit_centred(values)
        raise DataError(f"{self.name} found no best power for the train values. Use quantile_scale.")

    def _keeps_digits(self, values: Floats, power: float) -> bool:
        """Whether the textbook form gives these values results of a usable size, and keeps them apart."""
        for sizes, exponent in ((values[values >= 0], power), (-values[values < 0], 2 - power)):
            if not len(sizes := np.unique(sizes)):
                continue
            logs = np.log1p(sizes) if self.offset else np.log(sizes)
            # The rounding of each result, as the change in the logarithm that would cause as much.
            errors = math.ulp(1) * (np.abs(logs) + np.abs(np.expm1(-exponent * logs) / (exponent or 1)))
            # Of a million measured values, some agree by chance to more digits than any formula keeps.
            gaps = np.diff(logs)
            would_merge = (gaps < errors[1:]) & ((gaps > 1e-10) | (np.diff(sizes) >= 0.01))
            is_coarse = not is_constant(sizes[0], sizes[-1]) and errors.max() > 1e-5 * logs.std()
            if would_merge.any() or is_coarse or (exponent * logs[[0, -1]]).max() > _LARGEST_LOG:
                return False
        return True

    def _fit_centred(self, values: Floats) -> Params:
        """For values of one sign. Their logarithms are brought to a range of 1, where SciPy's search is at home."""
        from scipy.stats import boxcox_normmax

        sizes = np.abs(values)
        centre = float(np.quantile(sizes, 0.5, method="lower"))
        logs = np.log1p(np.maximum((sizes - centre) / (centre + self.offset), _LEAST_CHANGE))
        power = float(boxcox_normmax(np.exp(logs / np.ptp(logs)), method="mle", ymax=np.inf) / np.ptp(logs))
        return {"lambda": 2 - power, "centre": -centre} if values.min() < 0 else {"lambda": power, "centre": centre}

    def apply(self, inputs: Inputs, params: Params) -> Expr:
        x, power = self._shifted(inputs), params["lambda"]
        if (centre := params.get("centre")) is None:
            return self._textbook(x, power)
        return _by_side(_curve, (x - centre) / (abs(centre) + self.offset), power, centre)

    def invert(self, inputs: Inputs, outputs: Sequence[Expr], params: Params) -> Sequence[Expr]:
        y, power = outputs[0], params["lambda"]
        if (centre := params.get("centre")) is None:
            return [self._textbook_inverse(y, power) - self.shift]
        return [_by_side(_uncurve, y, power, centre) * (abs(centre) + self.offset) + centre - self.shift]

    def describe(self) -> str:
        return sentence(
            f"The {self.name.title().replace('_', '-')} power of {self.input_text}",
            self.shift and f"after adding {literal(self.shift)}",
            "with the exponent that makes the train values most nearly normal",
        )


class BoxCox(_FittedPower):
    """The Box-Cox power that makes positive values most nearly normal. The result is not standardized.

    The power is estimated from up to 1,000,000 train rows. On other rows, a value that is not positive gives NULL.
    Where the usual formula would merge values or overflow, as for latitudes or years, it is applied to `x / median`.
    """

    name = "box_cox"
    offset = 0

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

    def apply(self, inputs: Inputs, params: Params) -> Expr:
        y = super().apply(inputs, params)
        return call("case", call("gt", self._shifted(inputs), 0.0), y, None) if "centre" in params else y

    def _textbook(self, x: Expr, power: float) -> Expr:
        return _bend(call("ln", x), power)

    def _textbook_inverse(self, y: Expr, power: float) -> Expr:
        return call("exp", _unbend(y, power))


class YeoJohnson(_FittedPower):
    """The Yeo-Johnson power that makes values of either sign most nearly normal. The result is not standardized.

    The power is estimated from up to 1,000,000 train rows. Where the usual formula would merge values or overflow, as
    for latitudes or years, it is applied to `(1 + x) / (1 + median)`.
    """

    name = "yeo_johnson"
    offset = 1

    def _estimate(self, values: Floats) -> float:
        from scipy.stats import yeojohnson_normmax

        return float(yeojohnson_normmax(values))

    def _textbook(self, x: Expr, power: float) -> Expr:
        log = call("log1p", call("abs", x))
        return call("case", call("ge", x, 0.0), _bend(log, power), call("neg", _bend(log, 2 - power)))

    def _textbook_inverse(self, y: Expr, power: float) -> Expr:
        above, below = (call("expm1", _unbend(call("abs", y), side)) for side in (power, 2 - power))
        return call("case", call("ge", y, 0.0), above, call("neg", below))


def _bend(log: Expr, power: float) -> Expr:
    """`(x**power - 1) / power` from the log of x, which keeps its digits as the power nears zero."""
    return call("expm1", log * power) / power if power else log


def _unbend(y: Expr, power: float) -> Expr:
    return call("log1p", y * power) / power if power else y


def _by_side(function: Callable[[Expr, float], Expr], x: Expr, power: float, centre: float) -> Expr:
    """Negative values take the mirror image of the power `2 - power`. About a centre of 0, both sides are needed."""
    above, below = function(x, power), -function(-x, 2 - power)
    return call("case", call("ge", x, 0.0), above, below) if not centre else above if centre > 0 else below


def _curve(change: Expr, power: float) -> Expr:
    """The power of `1 + change`. Where it would level out or overflow, it goes on in a straight line."""
    held = clamp(change, *_reach(power))
    log = call("log1p", held)
    return _bend(log, power) + (change - held) * call("exp", log * (power - 1))


def _uncurve(y: Expr, power: float) -> Expr:
    ends = (math.expm1(power * math.log1p(end)) / power if power else math.log1p(end) for end in _reach(power))
    held = clamp(y, *ends)
    log = _unbend(held, power)
    return call("expm1", log) + (y - held) / call("exp", log * (power - 1))


def _reach(power: float) -> tuple[float, float]:
    """The least and the greatest change whose power has a usable size."""
    low, high = sorted((_SMALLEST_LOG / power, _LARGEST_LOG / power)) if power else (-math.inf, math.inf)
    return max(math.expm1(low), _LEAST_CHANGE), math.expm1(min(high, 700))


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

    def describe(self) -> str:
        return sentence(
            f"Every product of {self.input_text} with up to {counted(self.degree, 'factor')}",
            self.interaction_only and "none of them repeated",
            self.bias and "and a column of ones",
        )
