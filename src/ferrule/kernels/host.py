"""An array's elements as NumPy sees them. Its *codes* are its elements in its type's `carrier`."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ferrule.core.dtypes import DataType, HostArray, limits
from ferrule.kernels.arrangement import Arrangement
from ferrule.quantization.array import pack_codes


def slots_of(data: HostArray, dtype: DataType) -> HostArray:
    """Every element that the bytes `data` have room for. Sub-byte ones are unsigned, and a copy."""
    if dtype.bits >= 8:
        return data.view(dtype.carrier.numpy)
    return np.ravel((data[:, None] >> np.arange(0, 8, dtype.bits, dtype=np.uint8)) & (2**dtype.bits - 1))


def bytes_of(slots: HostArray, dtype: DataType) -> HostArray:
    """The inverse of `slots_of`. Spare bits are 0."""
    if dtype.bits >= 8:
        return slots.view(np.uint8)
    return pack_codes(slots.view(np.uint8)[None] & (2**dtype.bits - 1), dtype.bits).ravel()


def codes_among(slots: HostArray, arrangement: Arrangement) -> HostArray:
    """A view of the elements of `arrangement`, given the `slots` of its span."""
    first = arrangement.offset - arrangement.span[0] * 8 // arrangement.dtype.bits
    return as_strided(slots[first:], arrangement.shape, [stride * slots.itemsize for stride in arrangement.strides])


def values_of(codes: HostArray, dtype: DataType) -> HostArray:
    """`codes` in the NumPy type that shows `dtype`."""
    if dtype.is_normalized:
        return np.asarray(np.maximum(codes / np.float32(largest_code(dtype)), -1), np.float32)
    return codes.view(dtype.numpy)  # ml_dtypes keeps a sub-byte integer in the low bits of a byte.


def largest_code(dtype: DataType) -> int:
    """The code that stands for 1 in a normalized type."""
    return 2**dtype.bits - 1 if dtype.bits < 8 else int(limits(dtype.carrier)[1])
