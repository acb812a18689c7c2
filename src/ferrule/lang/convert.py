"""Conversions between data types, with the same result on every device.

A 16-bit float is a uint16 in memory and a float32 in registers. Where a device has no instruction for a
conversion it is integer code, because LLVM would make a call that does not link.
"""

from ferrule.core.dtypes import DataType, limits, working_type
from ferrule.lang.kernel import Value
from ferrule.lang.math import is_nan

BITS, FLOAT = DataType.UINT32, DataType.FLOAT32
REBIAS = (127 - 15) << 23  # From float16's exponent bias to float32's.


def memory_type(dtype: DataType) -> DataType:
    """The type that a pointer to `dtype` has."""
    if dtype is DataType.BOOL:
        return DataType.UINT8
    return dtype if working_type(dtype) is dtype else DataType.UINT16


def from_memory(stored: Value, dtype: DataType) -> Value:
    """A loaded element of `dtype` in its working type."""
    if working_type(dtype) is dtype:
        return stored.differs(0) if dtype is DataType.BOOL else stored
    k = stored.kernel
    if dtype is DataType.BFLOAT16:
        x = (stored.cast(BITS) << 16).bitcast(FLOAT)
    elif dtype in k.native_halves:
        x = k.pure("widen", (stored,), FLOAT, stored.vector)
    else:
        x = _widen_float16(stored.cast(BITS))
    k.halves[x, dtype] = stored
    return x


def to_memory(x: Value, dtype: DataType) -> Value:
    """A value in the working type of `dtype`, ready to store. Floats round to nearest, ties to even."""
    k = x.kernel
    if working_type(dtype) is not dtype:
        if (x, dtype) in k.halves:
            return k.halves[x, dtype]
        if dtype in k.native_halves:
            return k.pure("narrow", (x,), memory_type(dtype), x.vector, dtype)
        x = _narrow_bfloat16(x) if dtype is DataType.BFLOAT16 else _narrow_float16(x)
    return x.cast(memory_type(dtype))


def convert(x: Value, dtype: DataType) -> Value:
    """`x` rounded to `dtype`, in its working type. Floats saturate into integers, and NaN gives 0."""
    if dtype is DataType.BOOL:
        return x if x.dtype is dtype else x.differs(0)
    if working_type(dtype) is not dtype:
        return from_memory(to_memory(x.cast(FLOAT), dtype), dtype)
    if x.dtype.is_float and dtype.is_integer:
        low, high = limits(dtype)
        beyond = float(high + 1)  # A power of two, so it is exact where `high` itself is not.
        inside = (x >= float(low)) & (x < beyond)
        result = inside.select(x, 0.0).cast(dtype)
        return (x >= beyond).select(high, (x < float(low)).select(low, result))
    return x.cast(dtype)


def _widen_float16(half: Value) -> Value:
    magnitude = half & 0x7FFF
    normal = (magnitude << 13) + REBIAS
    subnormal = (magnitude.bitcast(DataType.INT32).cast(FLOAT) * 2.0**-24).bitcast(BITS)
    bits = (magnitude < 0x0400).select(subnormal, (magnitude < 0x7C00).select(normal, normal + REBIAS))
    return (bits | ((half & 0x8000) << 16)).bitcast(FLOAT)


def _narrow_bfloat16(x: Value) -> Value:
    bits = x.bitcast(BITS)
    return is_nan(x).select(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def _narrow_float16(x: Value) -> Value:
    size = abs(x)
    bits = size.bitcast(BITS)
    normal = (bits - REBIAS + 0x0FFF + ((bits >> 13) & 1)) >> 13
    # Floats near 0.5 are 2^-24 apart, as float16's subnormals are, so this sum does the rounding.
    subnormal = (size + 0.5).bitcast(BITS) & 0x07FF
    finite = (size < 2.0**-14).select(subnormal, normal)
    magnitude = is_nan(x).select(0x7E00, (size < 65520.0).select(finite, 0x7C00))
    return magnitude | ((x.bitcast(BITS) >> 16) & 0x8000)
