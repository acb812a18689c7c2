"""An array's elements as NumPy sees them. Its *codes* are its elements in its type's `carrier`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ferrule.core.dtypes import DataType, HostArray, limits
from ferrule.core.errors import ArgumentError
from ferrule.kernels.arrangement import Arrangement, checked_strides
from ferrule.quantization.array import pack_codes


class ByteLayout(NamedTuple):
    """Elements that lie `strides` bytes apart, aligned or not, in `nbytes`. The lowest of them is at byte 0."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first: int
    nbytes: int

    @staticmethod
    def of(array: Arrangement, strides: object) -> ByteLayout:
        if array.dtype.bits < 8:
            raise ArgumentError(f"elements of {array.dtype} share bytes, so they cannot have byte strides.")
        steps = checked_strides(strides, array.shape)
        low, high = Arrangement(DataType.UINT8, array.shape, steps).reach
        return ByteLayout(array.dtype, array.shape, steps, -low, high and high - low - 1 + array.dtype.itemsize)

    def codes_in(self, data: HostArray) -> HostArray:
        """A view of the codes in the bytes `data`."""
        raw = np.ndarray(self.shape, f"u{self.dtype.itemsize}", data, self.first, self.strides)
        return raw.view(self.dtype.carrier.numpy)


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
