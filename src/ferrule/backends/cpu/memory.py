"""Host memory: aligned arrays, their addresses, and the reuse of large results."""

import math
from collections import deque
from ctypes import c_size_t
from typing import Any

import numpy as np

from ferrule.core.dtypes import DataType, HostArray

CACHE_LINE = 64
_DATA_FIELDS = memoryview((c_size_t * 2**56).from_address(object.__basicsize__)).cast("B").cast("P")
"""All of memory, as the first field of the object that would lie at each multiple of 8."""


def address_of(array: HostArray) -> int:
    """The address of the first element. `array.ctypes.data` takes ten times as long as this.

    The pointer is the first field of an array's C struct, which NumPy's ABI fixes for all of version 2.
    """
    return _DATA_FIELDS[id(array) >> 3]


def allocate(shape: tuple[int, ...], dtype: DataType) -> HostArray:
    """A row-major array that starts on a cache line, with arbitrary contents."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + nbytes].view(dtype.numpy).reshape(shape)


def copy(source: HostArray, destination: HostArray) -> None:
    """The short rows of a weight's panels are copied as single elements, which NumPy does twice as fast."""
    alike = (source.shape, source.dtype) == (destination.shape, destination.dtype)
    if (
        alike
        and not source.flags.c_contiguous
        and source.strides[-1:] == destination.strides[-1:] == (source.itemsize,)
    ):
        row = np.dtype((np.void, source.shape[-1] * source.itemsize))
        source, destination = source.view(row), destination.view(row)
    destination[...] = source


class Recycler:
    """Arrays for one large result, in memory that an earlier one has given back if there is any.

    The system would otherwise map fresh pages for each, which takes longer than a simple kernel takes to fill them.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._spares: deque[HostArray] = deque(maxlen=1)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> HostArray:
        block = self._spares.pop() if self._spares else allocate((self._nbytes,), DataType.UINT8)
        loan = _Loan(block, math.prod(shape) * dtype.itemsize, self._spares)
        return np.asarray(loan).view(dtype).reshape(shape)


class _Loan:
    """The base of every view of a result, and so the last of them to go."""

    def __init__(self, block: HostArray, nbytes: int, spares: deque[HostArray]) -> None:
        self._block, self._spares = block, spares
        self.__array_interface__ = {
            "version": 3,
            "data": (address_of(block), False),
            "shape": (nbytes,),
            "typestr": "|u1",
        }

    def __del__(self) -> None:
        self._spares.append(self._block)
