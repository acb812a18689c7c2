"""Host memory: aligned arrays and their addresses."""

import math
from ctypes import c_size_t

import numpy as np

from ferrule.core.dtypes import DataType, HostArray

CACHE_LINE = 64
_DATA_FIELD = object.__basicsize__


def address_of(array: HostArray) -> int:
    """The address of the first element. `array.ctypes.data` takes seven times as long as this.

    The pointer is the first field of an array's C struct, which NumPy's ABI fixes for all of version 2.
    """
    return c_size_t.from_address(id(array) + _DATA_FIELD).value


def allocate(shape: tuple[int, ...], dtype: DataType) -> HostArray:
    """A row-major array that starts on a cache line, with arbitrary contents."""
    nbytes = math.prod(shape) * dtype.itemsize
    raw = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -address_of(raw) % CACHE_LINE
    return raw[start : start + nbytes].view(dtype.numpy).reshape(shape)
