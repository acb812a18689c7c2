"""An array's elements in the IR, which has only the machine's types, and the conversions between all types."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType, Number, limits, type_of_number
from ferrule.core.errors import DataTypeError
from ferrule.ir import elementwise as each
from ferrule.ir.bits import Argument, Bitcast
from ferrule.ir.elementwise import as_float, cast, where
from ferrule.ir.leaves import literal
from ferrule.ir.value import Value
from ferrule.kernels.host import largest_code

MAGNITUDES = 0x7FFFFFFF_7FFFFFFF  # All of a complex64 but its two signs.
SPARE_BITS = 2 ** (64 - 53) - 1


class Operand(NamedTuple):
    """Elements of `dtype`, whose `value` has that type's `carrier`: sub-byte integers are widened to 8 bits,
    normalized numbers are their codes, and a complex64 is its 64 bits.

    A result that was rounded keeps the `exact` value, for a destination of another type.
    """

    value: Value
    dtype: DataType
    exact: Value | None = None

    @staticmethod
    def of(value: Value) -> Operand:
        return Operand(value, value.dtype)

    @staticmethod
    def rounding(exact: Value, dtype: DataType) -> Operand:
        return Operand(_encode(exact, dtype), dtype, exact)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def numbers(self, precision: DataType = DataType.FLOAT32) -> Value:
        """The real numbers that it stands for. Normalized ones are floats of `precision`."""
        if self.dtype is DataType.COMPLEX64:
            raise DataTypeError("complex64 values cannot be converted to real ones.")
        if not self.dtype.is_normalized:
            return self.value
        fractions = cast(self.value, precision) / largest_code(self.dtype)
        return each.maximum(fractions, -1) if self.value.dtype.is_signed else fractions

    def converted(self, dtype: DataType) -> Value:
        """The elements as `dtype`, in its carrier, with a single rounding. No gradient flows through this."""
        if dtype is self.dtype:
            return self.value
        if self.dtype is DataType.COMPLEX64 and dtype is DataType.BOOL:
            return each.not_equal(self.value & MAGNITUDES, 0)
        wide = dtype.is_float and dtype is not DataType.FLOAT32
        x = self.exact or self.numbers(DataType.FLOAT64 if wide else DataType.FLOAT32)
        return _encode(_rounded_to_odd(x) if dtype.is_float and dtype.bits == 16 else x, dtype)


def _encode(x: Value, dtype: DataType) -> Value:
    """The real numbers `x` as `dtype`, in its carrier."""
    if dtype is DataType.COMPLEX64:
        return cast(Bitcast(DataType.UINT32)(cast(x, DataType.FLOAT32)), DataType.UINT64)
    if not dtype.is_array_only:
        return cast(x, dtype)
    low, high = limits(dtype)
    if dtype.is_normalized:  # NaN stays until the cast, which makes it 0.
        return cast(each.rint(each.minimum(each.maximum(as_float(x), low), high) * largest_code(dtype)), dtype.carrier)
    if x.dtype.is_float:
        return each.minimum(each.maximum(cast(x, dtype.carrier), low), high)
    return lowest_bits(x, dtype)


def lowest_bits(x: Value, dtype: DataType) -> Value:
    """The integers of the sub-byte `dtype` that the lowest bits of `x` hold."""
    bits, sign = cast(x, DataType.INT32) & (2**dtype.bits - 1), 2 ** (dtype.bits - 1)
    return cast((bits ^ sign) - sign if dtype.carrier.is_signed else bits, dtype.carrier)


def _rounded_to_odd(x: Value) -> Value:
    """`x` in float32, such that rounding it again gives what a single rounding of `x` would."""
    if x.dtype.itemsize < 4 or x.dtype is DataType.FLOAT32:
        return x
    if x.dtype.is_integer and x.dtype.bits == 64:  # Bits that a float64 may lack leave a trace in one that it has.
        spare = x & SPARE_BITS
        x = where((abs(cast(x, DataType.FLOAT64)) >= 2.0**53) & (spare > 0), (x - spare) | (SPARE_BITS + 1), x)
    x = cast(x, DataType.FLOAT64)
    near = cast(x, DataType.FLOAT32)
    back, bits = cast(near, DataType.FLOAT64), Bitcast(DataType.UINT32)(near)
    odd = (bits - cast(abs(back) > abs(x), DataType.UINT32)) | 1
    return Bitcast(DataType.FLOAT32)(where((back < x) | (back > x), odd, bits))


def scalar(number: Number | complex | Argument, dtype: DataType) -> Value:
    """`number` as an element of `dtype`, in its carrier."""
    if isinstance(number, Argument):
        return _encode(number(), dtype)
    if isinstance(number, complex):
        if dtype is not DataType.COMPLEX64:
            raise DataTypeError(f"{number} is complex, but the array holds {dtype}.")
        return literal(np.complex64(number).view(np.uint64).item(), DataType.UINT64)
    if dtype.is_float:
        return literal(number, dtype)
    low, high = limits(dtype)
    if dtype is not DataType.COMPLEX64 and not (low <= number <= high and (dtype.is_normalized or number % 1 == 0)):
        raise DataTypeError(f"{number} is not a value of {dtype}.")
    if dtype.is_normalized or dtype is DataType.COMPLEX64:
        return _encode(literal(number, type_of_number(float(number))), dtype)
    return literal(int(number), dtype.carrier)
