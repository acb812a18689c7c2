"""Where the elements of an array lie, and whether two arrays share any."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ferrule.core.arguments import integer
from ferrule.core.dims import OPEN
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import OutOfRangeError, ShapeError
from ferrule.runtime.dlpack import host_view

MOST_AXES = 16
WORD_BYTES = 8
"""The address of a sub-byte array is a multiple of this many bytes, and its `offset` holds the rest."""
MOST_LISTED = 2**24  # Elements whose places are compared one by one, where no rule tells whether two are the same.
MOST_WORK = 10**6  # Of NumPy's search for an element that two arrays share.


class Arrangement(NamedTuple):
    """Element `i` lies `offset + sum(i * strides)` elements from the array's address."""

    dtype: DataType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    stored: bool = False
    """Whether a `Storage` holds the elements, which it lays out as each plan wants them."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.is_dense_in(range(len(self.shape)))

    def is_dense_in(self, order: Sequence[int]) -> bool:
        """Whether the elements are row-major, with no gaps, if the axes are taken in `order`."""
        wanted = row_major([self.shape[axis] for axis in order])
        pairs = zip(order, wanted, strict=True)
        return self.size == 0 or all(self.shape[axis] == 1 or self.strides[axis] == step for axis, step in pairs)

    @property
    def reach(self) -> tuple[int, int]:
        """The place of the lowest element, and that beyond the highest."""
        if self.size == 0:
            return 0, 0
        steps = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(min(step, 0) for step in steps), self.offset + sum(max(step, 0) for step in steps) + 1

    @property
    def span(self) -> tuple[int, int]:
        """The first byte that holds an element, and that beyond the last."""
        low, high = self.reach
        return low * self.dtype.bits // 8, -(-high * self.dtype.bits // 8)

    def transposed(self, order: Sequence[int]) -> Arrangement:
        return self._replace(shape=tuple(self.shape[a] for a in order), strides=tuple(self.strides[a] for a in order))

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> Arrangement:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return Arrangement(self.dtype, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def reshaped(self, shape: tuple[int, ...]) -> Arrangement | None:
        """The same elements in the same order, if strides can describe them."""
        try:
            return self._replace(
                shape=shape, strides=_phantom(1, self.shape, self.strides).reshape(shape, copy=False).strides
            )
        except ValueError:
            return None

    def overlaps_itself(self) -> bool:
        if self.size == 0:
            return False
        axes = sorted(
            (abs(stride), length) for length, stride in zip(self.shape, self.strides, strict=True) if length > 1
        )
        covered = 1
        for stride, length in axes:
            if stride < covered:  # The axes interleave, which they may do without meeting.
                return self.size > MOST_LISTED or len(np.unique(self._places())) < self.size
            covered += stride * (length - 1)
        return False

    def _places(self) -> HostArray:
        steps = (np.arange(length) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return np.asarray(sum(np.ix_(*steps)))

    def in_bits(self, address: int) -> HostArray:
        """An array that cannot be read, whose addresses are those of this one's bits."""
        bits = self.dtype.bits
        return _phantom(8 * address + self.offset * bits, (*self.shape, bits), (*(s * bits for s in self.strides), 1))


def _phantom(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> HostArray:
    return host_view(None, address, shape, DataType.UINT8, strides)


def overlap(a: Arrangement, a_address: int, b: Arrangement, b_address: int) -> bool:
    """Whether two arrays share an element, or are so entangled that this cannot be ruled out."""
    try:
        return np.shares_memory(a.in_bits(a_address), b.in_bits(b_address), max_work=MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@lru_cache(maxsize=1024)
def dense(dtype: DataType, shape: tuple[int, ...]) -> Arrangement:
    return Arrangement(dtype, shape, row_major(shape))


def checked_shape(shape: object, *, least: int = 0) -> tuple[int, ...]:
    """`shape`, which may be one length, as a tuple that an array can have."""
    items = shape if isinstance(shape, tuple | list) else [shape]
    lengths = tuple(integer("a length", item, least=least) for item in items)
    if len(lengths) > MOST_AXES or math.prod(max(length, 1) for length in lengths) > OPEN:
        raise ShapeError(f"an array has at most {MOST_AXES} axes and {OPEN:,} elements, but the shape is {lengths}.")
    return lengths


def checked_strides(strides: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(strides, tuple | list) or len(strides) != len(shape):
        raise ShapeError(f"expected a stride for each axis of {shape}, but got {strides!r}.")
    if any(abs(integer("a stride", stride)) > OPEN for stride in strides):
        raise OutOfRangeError(f"strides {strides} are longer than any buffer.")
    return tuple(map(int, strides))
