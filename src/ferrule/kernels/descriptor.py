"""The description of an array, or of a view of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from ferrule.core.arguments import axes_of, axis_of, flag, integer
from ferrule.core.dtypes import DataType
from ferrule.core.errors import DataTypeError, OutOfRangeError, ShapeError, one
from ferrule.kernels.arrangement import Arrangement, checked_shape, dense, row_major

ROW_BITS = 128


class ArrayDescriptor:
    """A type and a shape, of 0 to 16 axes, and the slices and transposes that make a view of those.

    Each method changes the descriptor and returns it. Slices apply first, so their axes are those of `shape` as it
    was given. Unless `prefer_packed_rows`, a new array's rows start at multiples of 16 bytes.
    """

    def __init__(self, dtype: DataType | str, shape: Sequence[int], *, prefer_packed_rows: bool = True) -> None:
        self.dtype = DataType(dtype)
        self.prefer_packed_rows = flag("prefer_packed_rows", prefer_packed_rows)
        self.reshape(shape)

    @property
    def dtype(self) -> DataType:
        """The type of the elements. It can be set."""
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: DataType | str) -> None:
        self._dtype = DataType(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, after the slices and transposes."""
        return tuple(self._ranges[axis][1] for axis in self._order)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._lengths)

    def reshape(self, shape: Sequence[int]) -> Self:
        """Start again from `shape`, with no slices or transposes."""
        self._lengths = checked_shape(shape)
        self._ranges = tuple((0, length) for length in self._lengths)
        self._order = tuple(range(self.ndim))
        return self

    def slice(self, axis: int, start: int, length: int) -> Self:
        """Select `length` elements of `axis` from `start` on, in place of any earlier selection there."""
        axis = axis_of(axis, self.ndim)
        chosen = integer("start", start, least=0), integer("length", length, least=0)
        if sum(chosen) > self._lengths[axis]:
            raise OutOfRangeError(f"{length} elements from {start} on leave axis {axis} of shape {self._lengths}.")
        self._ranges = (*self._ranges[:axis], chosen, *self._ranges[axis + 1 :])
        return self

    def transpose(self, a: int, b: int) -> Self:
        """Exchange two axes."""
        a, b = axis_of(a, self.ndim), axis_of(b, self.ndim)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def permute(self, order: Sequence[int]) -> Self:
        """Make axis `order[k]` axis `k`, as `numpy.transpose` does."""
        axes = axes_of(order, self.ndim)
        if len(axes) != self.ndim:
            raise ShapeError(f"axes {order} are not an order of the {self.ndim} axes of shape {self.shape}.")
        self._order = tuple(self._order[axis] for axis in axes)
        return self

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, ArrayDescriptor) else NotImplemented

    def __repr__(self) -> str:
        return f"ArrayDescriptor({self.dtype.value!r}, {self.shape})"

    def _storage(self) -> Arrangement:
        """A new array of the shape before slices and transposes."""
        if self.prefer_packed_rows or self.ndim < 2:
            return dense(self.dtype, self._lengths)
        *rows, length = self._lengths
        padded = length + -length % (ROW_BITS // self.dtype.bits)
        return Arrangement(self.dtype, self._lengths, row_major((*rows, padded)))

    def _select(self, whole: Arrangement) -> Arrangement:
        """The view of `whole`, which has the shape before slices and transposes."""
        for axis, (start, length) in enumerate(self._ranges):
            whole = whole.sliced(axis, start, length)
        return whole.transposed(self._order)


def checked_descriptor(descriptor: object) -> ArrayDescriptor:
    if not isinstance(descriptor, ArrayDescriptor):
        raise DataTypeError(f"expected an ArrayDescriptor, but got {one(type(descriptor))}.")
    return descriptor
