"""Arrays of numbers with no rounding error, held as digits that NumPy can add as integers.

Exact totals can be subtracted without loss and added in any order. So a window's sum depends only on the events in
the window, to the last bit, however the work was divided and whatever else the source holds.
"""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from featurestore.expr.arrow import Floats, Ints, Mask

# The widest digit for which the product of two sums of floats cannot overflow 64 bits in any place.
BITS = 29

# The sum over places of `digit * 2 ** (BITS * place)`. Places that hold only zeros may be left out.
Exact: TypeAlias = dict[int, Ints]


def digits(values: Ints | Floats) -> Iterator[tuple[int, Ints]]:
    """Each place of the values, with its digits."""
    if values.dtype.kind == "i":
        yield from carried({0: values.astype(np.int64, copy=False)}).items()
        return
    rest, digit = values.astype(np.float64, copy=False), np.empty(len(values))
    spare = np.empty(len(values))
    while largest := max(rest.max(initial=0), -rest.min(initial=0)):
        place = (int(np.frexp(largest)[1]) - 1) // BITS
        np.trunc(_scaled(rest, -place, digit), out=digit)
        yield place, digit.astype(np.int64)
        rest = np.subtract(rest, _scaled(digit, place, digit), out=spare)


def squares(values: Ints | Floats) -> Iterator[tuple[int, Ints]]:
    """Terms that add up to the square of each value."""
    # Values of like size at a time, or values of every size would multiply every place by every other.
    sizes = np.abs(values.astype(np.float64))
    while largest := sizes.max(initial=0):
        alike = sizes > largest * 2.0**-64
        number = carried(dict(digits(values * alike)))
        yield from product(number, number).items()
        sizes *= ~alike


def add(total: Exact, terms: Iterable[tuple[int, Ints]]) -> Exact:
    """Add the terms to `total`, and return it."""
    for place, digit in terms:
        total[place] = total[place] + digit if place in total else digit
    return total


def carried(number: Exact) -> Exact:
    """The one form of the number in which every digit is within half the base of zero."""
    pending, done = dict(number), {}
    while pending:
        digit = pending.pop(place := min(pending))
        if digit.max(initial=0) >= 2 ** (BITS - 1) or digit.min(initial=0) < -(2 ** (BITS - 1)):
            carry = ((digit >> (BITS - 1)) + 1) >> 1
            digit = digit - (carry << BITS)
            add(pending, [(place + 1, carry)])
        done[place] = digit
    return done


def product(left: Exact, right: Exact) -> Exact:
    """The product of two carried numbers, carried."""
    return carried(add({}, ((i + j, a * b) for i, a in left.items() for j, b in right.items())))


def to_floats(number: Exact, shape: tuple[int, ...]) -> Floats:
    """The number, rounded. It is not finite where it is too large."""
    total = np.zeros(shape)
    # From the top down, so that digits of opposite sign cancel before anything is rounded.
    for place in sorted(number, reverse=True):
        total += _scaled(number[place], place)
    return total


def to_ints(number: Exact, shape: tuple[int, ...]) -> tuple[Ints, Mask]:
    """A whole number, and where it fits in 64 bits."""
    wrapped = np.zeros(shape, np.int64)
    for place, digit in number.items():
        wrapped += digit << BITS * place
    return wrapped, np.abs(to_floats(number, shape) - wrapped) < 2.0**63


def _scaled(values: Ints | Floats, place: int, out: Floats | None = None) -> Floats:
    """`values * 2 ** (BITS * place)`. It may use the memory of `out`."""
    if not (shift := BITS * place):
        return values.astype(np.float64, copy=False)
    # Multiplying is ten times faster than ldexp, but the factor must itself be a float.
    scaled: Floats = np.multiply(values, 2.0**shift, out) if abs(shift) < 1000 else np.ldexp(values, shift, out)
    return scaled
