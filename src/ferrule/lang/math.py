"""Arithmetic with NumPy's meaning for every input, and vectorised float32 exponentials and logarithms.

A CPU's maths library is called once per lane, about twenty times slower than these polynomials. Their
coefficients are least-squares fits of relative error at Chebyshev nodes. On every 61st float32, with and
without fused multiply-add, the largest errors in units of the last place are 1.2 for `exp`, 0.9 for `log`,
1.4 for `erf`, 2.1 for `expm1`, 2.6 for `log1p` and 2.7 for `tanh`. float64 has no tuned path and uses the library.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import zip_longest

from ferrule.core.dtypes import DataType, Number
from ferrule.lang.kernel import Value, Variable

# ln 2 in two parts. The first has few enough bits that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # Adding this to a small float32 leaves its nearest integer in the low bits.
BIASED = ROUNDER + 2 * 127  # This also adds the biases of two exponent fields.

EXP = (0.49999988, 0.16666518, 0.041669536, 0.008368942, 0.0013751314)
EXPM1 = (0.5, 0.16666673, 0.041666593, 0.008332598, 0.0013891414, 0.00020101097, 2.4679553e-05)
LOG = (-0.49999988, 0.33333337, -0.25001577, 0.20001175, -0.16608596, 0.14196686, -0.13261995, 0.12819512, -0.07473211)
ERF_NEAR = (0.12837917, -0.37612626, 0.11283597, -0.026854329, 0.005189312, -0.0008018855, 7.8824974e-05)
ERF_FAR = (-1.8496056, -2.6389675, -0.8431084, -0.04155609, 0.010028538, -0.001991371, 0.00027863454, -1.9585674e-05)


def fma(a: Value | Number, b: Value, c: Value | Number) -> Value:
    """`a * b + c`, rounded once where the device has the instruction."""
    return b.kernel.apply("fma", a, b, c) if b.dtype.is_float else a * b + c


def dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """The sum of the products of `a` and `b`, in that order."""
    total = a[0] * b[0]
    for x, y in zip(a[1:], b[1:], strict=True):
        total = fma(x, y, total)
    return total


def is_nan(x: Value) -> Value:
    return x.differs(x)


def maximum(a: Value, b: Value) -> Value:
    """The larger operand, or NaN if either is."""
    larger = (b < a).select(a, b)
    return is_nan(a).select(a, larger) if a.dtype.is_float else larger


def minimum(a: Value, b: Value) -> Value:
    """The smaller operand, or NaN if either is."""
    smaller = (a < b).select(a, b)
    return is_nan(a).select(a, smaller) if a.dtype.is_float else smaller


def across_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """All lanes of `x` combined, in every lane."""
    distance = x.kernel.lanes
    while distance := distance // 2:
        x = combine(x, x.exchange(distance))
    return x


def spread_totals(vectors: list[Value]) -> list[Value]:
    """The sum over the lanes of each of `vectors`: that of number n ends up in lane n % lanes of result n // lanes.

    Each round halves the vectors, so all of them take about as many exchanges as there are vectors.
    """
    k, distance = vectors[0].kernel, 1
    while distance < k.lanes:
        odd = k.lane_has(distance)
        pairs = zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[-1])
        vectors = [odd.select(b, a) + odd.select(a, b).exchange(distance) for a, b in pairs]
        distance *= 2
    return vectors


def transposed(vectors: list[Value]) -> list[Value]:
    """A square of `vectors`, turned. Each round swaps one bit of a lane's number with that bit of its vector's."""
    k = vectors[0].kernel
    distance = 1
    while distance < k.lanes:
        odd = k.lane_has(distance)
        partners = [vectors[number ^ distance].exchange(distance) for number in range(k.lanes)]
        pairs = enumerate(zip(vectors, partners, strict=True))
        vectors = [odd.select(own, other) if n & distance else odd.select(other, own) for n, (own, other) in pairs]
        distance *= 2
    return vectors


def clamp(x: Value, low: Number, high: Number) -> Value:
    """`x` limited to a range. NaN stays NaN."""
    x = (x < low).select(low, x)
    return (x > high).select(high, x)


def absolute(x: Value) -> Value:
    return abs(x) if x.dtype.is_float else (x < 0).select(-x, x)


def sign(x: Value) -> Value:
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def remainder(a: Value, b: Value) -> Value:
    """The remainder that has the sign of `b`. For integers, a divisor of 0 gives 0."""
    rest = a % (b if b.dtype.is_float else _safe_divisor(b))
    return (rest.differs(0) & ((rest < 0) ^ (b < 0))).select(rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    """The quotient, rounded down. For integers, a divisor of 0 gives 0."""
    if a.dtype.is_float:
        # floor(a / b) would be one too large wherever the division rounds up to a whole number.
        rest = a % b
        whole = a.kernel.apply("rint", (a - rest) / b)
        return b.equals(0).select(a / b, (rest.differs(0) & ((rest < 0) ^ (b < 0))).select(whole - 1, whole))
    divisor = _safe_divisor(b)
    rounded_up = (a % divisor).differs(0) & ((a < 0) ^ (b < 0))
    quotient = a // divisor - rounded_up.cast(a.dtype)
    return b.equals(divisor).select(quotient, a * b)


def _safe_divisor(b: Value) -> Value:
    """`b`, with 1 in place of the divisors that can trap: 0 and -1."""
    traps = b.equals(0) | b.equals(-1) if b.dtype.is_signed else b.equals(0)
    return traps.select(1, b)


def power(base: Value, exponent: Value) -> Value:
    """For integers, by repeated squaring; a negative exponent gives the quotient rounded toward zero."""
    k = base.kernel
    if base.dtype.is_float:
        return _float32_power(base, exponent) if base.dtype is DataType.FLOAT32 else k.apply("pow", base, exponent)
    base, exponent = k.unify(base, exponent)
    result, square = Variable(k.constant(1, base.dtype, vector=base.vector)), Variable(base)
    with k.loop(0, 8 * base.dtype.itemsize, certain=True) as bit:
        wanted = ((exponent >> bit.cast(base.dtype)) & 1).differs(0)
        result.value = wanted.select(result.value * square.value, result.value)
        square.value = square.value * square.value
    return ((exponent < 0) & absolute(base).differs(1)).select(0, result.value)


def left_shift(a: Value, count: Value) -> Value:
    return _shifts_out(count).select(0, a << (count & (8 * a.dtype.itemsize - 1)))


def right_shift(a: Value, count: Value) -> Value:
    last = 8 * a.dtype.itemsize - 1
    return _shifts_out(count).select(a >> last if a.dtype.is_signed else 0, a >> (count & last))


def _shifts_out(count: Value) -> Value:
    return (count < 0) | (count >= 8 * count.dtype.itemsize)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. `coefficients` start with the constant term."""
    result = x.kernel.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def for_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """Use `function` for float32, and the maths library's function of its name otherwise."""

    @wraps(function)
    def choose(x: Value) -> Value:
        return function(x) if x.dtype is DataType.FLOAT32 else x.kernel.apply(function.__name__, x)

    return choose


def with_sign_of(x: Value, magnitude: Value) -> Value:
    """The float32 `magnitude`, which is not negative, with the sign of `x`."""
    sign_bit = x.bitcast(DataType.UINT32) & 0x8000_0000
    return (magnitude.bitcast(DataType.UINT32) | sign_bit).bitcast(DataType.FLOAT32)


def _scaled_exp(shifted: Value, r: Value) -> Value:
    """2^n * e^r for a small `r`, where `shifted` is n + BIASED."""
    result = polynomial(r, (1.0, 1.0, *EXP))
    # 2^n comes as two factors, so that results near overflow and subnormal ones are right too.
    exponent = shifted.bitcast(DataType.UINT32)
    half = exponent >> 1
    for part in (half, exponent - half):
        result = result * (part << 23).bitcast(DataType.FLOAT32)
    return result


@for_float32
def exp(x: Value) -> Value:
    """e^x = 2^n * e^r, with n the integer nearest to x / ln 2."""
    x = clamp(x, -104.0, 89.0)  # Beyond these, the result is 0 or infinite already.
    shifted = fma(1 / math.log(2), x, BIASED)
    n = shifted - BIASED
    return _scaled_exp(shifted, fma(-LN2_LOW, n, fma(-LN2_HIGH, n, x)))


def _reduced(x: Value) -> tuple[Value, Value]:
    """2^n and r, such that e^x is 2^n * e^r. With `x` from -88 to 89, the first ranges from 0 to infinity."""
    shifted = fma(1 / math.log(2), x, ROUNDER + 127)  # Its low bits are the exponent field of 2^n.
    n = shifted - (ROUNDER + 127)
    return (shifted.bitcast(DataType.UINT32) << 23).bitcast(x.dtype), fma(-LN2_LOW, n, fma(-LN2_HIGH, n, x))


def decay(x: Value) -> Value:
    """e^x for a float32 `x` below 89, in three quarters of the instructions of `exp`. It is 0 below 1e-38, and
    infinite above 2.4e38."""
    scale, r = _reduced((x < -88.0).select(-88.0, x))
    return polynomial(r, (1.0, 1.0, *EXP)) * scale


def sigmoid(x: Value) -> Value:
    """In float32, a result below 4.2e-39 is 0."""
    return 1.0 / (1.0 + (decay(-(x < -89.0).select(-89.0, x)) if x.dtype is DataType.FLOAT32 else exp(-x)))


@for_float32
def exp2(x: Value) -> Value:
    """2^x, which is exact for whole numbers."""
    x = clamp(x, -151.0, 129.0)
    shifted = x + BIASED
    return _scaled_exp(shifted, (x - (shifted - BIASED)) * math.log(2))


def _exponent_and_fraction(x: Value) -> tuple[Value, Value]:
    """n and f such that a positive x is 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**24, x).bitcast(DataType.INT32)
    exponent = (bits - x.kernel.constant(math.sqrt(0.5), x.dtype).bitcast(DataType.INT32)) >> 23
    f = (bits - (exponent << 23)).bitcast(DataType.FLOAT32) - 1.0
    n = exponent.cast(DataType.FLOAT32)
    return subnormal.select(n - 24.0, n), f


def _as_logarithm(x: Value, result: Value) -> Value:
    """`result` where `x` is positive and finite, and elsewhere what every logarithm of `x` is."""
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


@for_float32
def log(x: Value) -> Value:
    """ln x = n ln 2 + ln(1 + f)."""
    n, f = _exponent_and_fraction(x)
    return _as_logarithm(x, fma(LN2_HIGH, n, fma(LN2_LOW, n, f * f * polynomial(f, LOG)) + f))


@for_float32
def log2(x: Value) -> Value:
    """n + ln(1 + f) / ln 2, which is exact for powers of two."""
    n, f = _exponent_and_fraction(x)
    return _as_logarithm(x, fma(1 / math.log(2), fma(f * f, polynomial(f, LOG), f), n))


def _float32_power(x: Value, y: Value) -> Value:
    """2^(y log2 |x|), with C's special cases. The exponent is a float64, because its error is the result's."""
    k, size = x.kernel, abs(x)
    n, f = _exponent_and_fraction(size)
    n, f = _as_logarithm(size, n).cast(DataType.FLOAT64), f.cast(DataType.FLOAT64)
    s = f / (f + 2.0)  # ln(1 + f) is 2 artanh(s), whose series falls off quickly.
    logarithm = fma(s, polynomial(s * s, [2 / math.log(2) / odd for odd in range(1, 13, 2)]), n)
    exponent = clamp(y.cast(DataType.FLOAT64) * logarithm, -151.0, 129.0)
    whole = k.apply("rint", exponent)
    result = _scaled_exp(whole.cast(x.dtype) + BIASED, ((exponent - whole) * math.log(2)).cast(x.dtype))
    result = (y.equals(0.0) | size.equals(1.0) & (x.equals(1.0) | ~is_nan(y))).select(1.0, result)
    integral, even = (k.apply("rint", part).equals(part) for part in (y, y * 0.5))
    result = (integral & ~even).select(with_sign_of(x, result), result)
    return (~integral & (x < 0.0) & (x > -math.inf)).select(math.nan, result)


def log1p(x: Value) -> Value:
    """ln(1 + x). The factor x / (u - 1) undoes the rounding of u = 1 + x."""
    u = x + 1.0
    return (u.equals(1.0) | u.equals(math.inf)).select(x, log(u) * (x / (u - 1.0)))


@for_float32
def expm1(x: Value) -> Value:
    """e^x - 1, by a series where the subtraction would cancel."""
    return (abs(x) < 0.7).select(with_sign_of(x, fma(x * x, polynomial(x, EXPM1), x)), exp(x) - 1.0)


@for_float32
def tanh(x: Value) -> Value:
    """m / (m + 2) for m = e^2x - 1, whose 1 cancels exactly where x is small."""
    size = abs(x)
    scale, r = _reduced((size > 10.0).select(10.0, size) * 2.0)
    m = fma(scale, fma(r * r, polynomial(r, EXP), r), scale - 1.0)
    return with_sign_of(x, m / (m + 2.0))


@for_float32
def erf(x: Value) -> Value:
    """An odd polynomial below 1, and 1 - e^p(x) from there to 4, where the result rounds to 1."""
    size = clamp(abs(x), 0.0, 4.0)
    near = fma(size, polynomial(x * x, ERF_NEAR), size)
    far = 1.0 - exp(polynomial(size - 1.0, ERF_FAR))
    return with_sign_of(x, (size < 1.0).select(near, far))
