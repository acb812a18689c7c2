"""Vectorised float32 trigonometric and hyperbolic functions, within 4 units in the last place for every input.

They have C's names, under which float64 finds them in the device's maths library.
"""

import math
from itertools import pairwise

from ferrule.core.dtypes import DataType
from ferrule.lang.kernel import Value
from ferrule.lang.math import exp, expm1, fma, for_float32, log1p, polynomial, with_sign_of

TURN_BITS = 0x28BE60DB_9391054A_7F09D5F4_7D4D3770_36D8A566_4F10E410  # The first 192 bits of 1 / (2 pi).
SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(1, 7))
ATAN = (-0.33333126, 0.19993146, -0.14205897, 0.10645598, -0.07508683, 0.04269874, -0.01605327, 0.0028423243)
HUGE = 2.0**20  # Beyond this, 1 is nothing beside a square.


def _turn_pieces(skipped: int) -> list[float]:
    """1 / (2 pi) after its first bits, in pieces. One of 28 bits times a float32 is exact in float64."""
    cuts = pairwise(skipped + bits for bits in (0, 28, 56, 84, 136))
    return [math.ldexp((TURN_BITS >> (192 - last)) % 2 ** (last - first), -last) for first, last in cuts]


def _turns(x: Value) -> Value:
    """The angle `x` as a float64 fraction of a turn, which is little more than 1/2 either way.

    Whole turns are dropped after each exact product, so even the largest float32 leaves an accurate fraction.
    """
    k, wide = x.kernel, x.cast(DataType.FLOAT64)
    large = abs(wide) >= 2.0**79  # Such a float32 is a multiple of 2^56, so that many bits give only whole turns.
    pairs = zip(_turn_pieces(56), _turn_pieces(0), strict=True)
    first, *later = (large.select(k.constant(far, wide.dtype), near) for far, near in pairs)
    turns = wide * first
    for piece in later:
        turns = fma(piece, wide, turns - k.apply("rint", turns))
    return turns


def _sine_of_turns(turns: Value) -> Value:
    """Taylor's series, for at most a quarter turn either way."""
    angle = (turns * math.tau).cast(DataType.FLOAT32)
    square = angle * angle
    result = fma(angle * square, polynomial(square, SINE), angle)
    return (abs(result) > 1.0).select(with_sign_of(result, angle.kernel.constant(1.0, angle.dtype)), result)


@for_float32
def sin(x: Value) -> Value:
    turns = _turns(x)
    folded = (turns > 0.25).select(0.5 - turns, (turns < -0.25).select(-0.5 - turns, turns))
    return x.equals(0.0).select(x, _sine_of_turns(folded))


@for_float32
def cos(x: Value) -> Value:
    return (abs(x) < 2.0**-12).select(1.0, _sine_of_turns(0.25 - abs(_turns(x))))


@for_float32
def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def _angle(opposite: Value, adjacent: Value) -> Value:
    """The angle of a right triangle, from the ratio of its shorter side to its longer."""
    steep = opposite > adjacent
    ratio = steep.select(adjacent, opposite) / steep.select(opposite, adjacent)
    square = ratio * ratio
    angle = fma(ratio * square, polynomial(square, ATAN), ratio)
    return steep.select(math.pi / 2 - angle, angle)


def _other_side(x: Value) -> Value:
    return x.kernel.apply("sqrt", (1.0 - x) * (1.0 + x))


@for_float32
def atan(x: Value) -> Value:
    return with_sign_of(x, _angle(abs(x), x.kernel.constant(1.0, x.dtype)))


@for_float32
def asin(x: Value) -> Value:
    return with_sign_of(x, _angle(abs(x), _other_side(x)))


@for_float32
def acos(x: Value) -> Value:
    angle = _angle(_other_side(x), abs(x))
    return (x < 0.0).select(math.pi - angle, angle)


def _half_exp(size: Value) -> Value:
    """e^size / 2 for a large `size`. It is finite a little further than e^size is."""
    return exp(size - 1.0) * (math.e / 2)


@for_float32
def sinh(x: Value) -> Value:
    size = abs(x)
    grown = expm1(size)
    return with_sign_of(x, (size > 80.0).select(_half_exp(size), 0.5 * (grown + grown / (grown + 1.0))))


@for_float32
def cosh(x: Value) -> Value:
    size = abs(x)
    return (size > 80.0).select(_half_exp(size), fma(0.5, exp(size), 0.5 / exp(size)))


def _area(size: Value, excess: Value) -> Value:
    """ln(1 + excess), or ln(2 size) where `size` is so large that `excess` may have overflowed."""
    huge = size > HUGE
    result = log1p(huge.select(size - 1.0, excess))
    return huge.select(result + math.log(2), result)


@for_float32
def asinh(x: Value) -> Value:
    size = abs(x)
    return with_sign_of(x, _area(size, size + x * x / (1.0 + x.kernel.apply("sqrt", fma(x, x, 1.0)))))


@for_float32
def acosh(x: Value) -> Value:
    above = x - 1.0
    return (x < 1.0).select(math.nan, _area(x, above + x.kernel.apply("sqrt", above * (x + 1.0))))


@for_float32
def atanh(x: Value) -> Value:
    size = abs(x)
    return (size > 1.0).select(math.nan, with_sign_of(x, 0.5 * log1p((size + size) / (1.0 - size))))
