"""Indexing by the values of integer tensors, as NumPy does it: negative indices count from the end."""

from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import axis_of
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.dtypes import DataType, check_convertible
from ferrule.core.errors import DataTypeError, OutOfRangeError, ShapeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Axes, Axis, Natural
from ferrule.graph.tensor import Tensor, along, apply
from ferrule.ir import indexing
from ferrule.ir.checks import CheckRange
from ferrule.ir.elementwise import aligned, cast
from ferrule.ir.joining import with_length
from ferrule.ir.updating import UpdateSlice
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, broadcast, common_shape, reshape, transpose
from ferrule.runtime.feeding import host_array


def take(x: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    """`x` with `axis` replaced by the axes of `indices`. Without `axis`, they index the flattened tensor."""
    x, axis = along(x, axis)
    return apply("take", x, as_indices(x, indices, axis), axes=(axis,), destination=axis)


def take_along_axis(x: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    """For axis 1, y[i, j] = x[i, indices[i, j]]. The two have one rank, and broadcast on the other axes."""
    x, axis = along(x, axis)
    return apply("take_along_axis", x, as_indices(x, indices, axis), axis=axis)


def as_indices(x: Tensor, indices: Any, axis: int) -> Tensor:
    """`indices` into `axis` of `x`, as a tensor. Those that are known already are checked now."""
    if isinstance(indices, Symbolic):
        return x.graph.constant(indices)
    if not isinstance(indices, Tensor):
        array, extent = host_array(indices), x.shape[axis]
        if array.size == 0 and isinstance(indices, list | tuple):
            array = array.astype(np.int64)
        if array.dtype.kind in "iu" and isinstance(extent, int):
            for index in (int(array.min()), int(array.max())) if array.size else ():
                if not -extent <= index < extent:
                    raise OutOfRangeError(f"index {index} is outside axis {axis} of shape {x.shape}.")
        indices = x.graph.constant(array)
    if indices.dtype is DataType.BOOL:
        raise DataTypeError(
            "a Boolean mask cannot index a tensor, because the result's shape would depend on its values. "
            "Use fr.where(mask, x, 0), or integer indices."
        )
    return indices  # type: ignore[no-any-return]


@operation("update_slice")
def _update_slice(context: Context, x: Value, new: Value, start: Value, *, axis: Axis) -> Value:
    if not start.dtype.is_integer or start.size != 1:
        raise DataTypeError(f"start must be one integer, but is {start.type}.")
    check_convertible(new.dtype, x.dtype)
    message = f"a slice of shape {new.shape} must agree with {x.shape} on every axis but {axis}."
    new = assume_shape(new, with_length(x.shape, axis, new.shape[axis]) if new.ndim == x.ndim else x.shape, message)
    noun = f"the slice does not fit in the {x.shape[axis]} places of axis {axis}: its start"
    start = CheckRange(noun, 0, x.shape[axis] - new.shape[axis] + 1)(reshape(start, ()))
    return UpdateSlice(axis)(x, cast(new, x.dtype), cast(start, DataType.INT64))


@operation("take")
def _take(context: Context, x: Value, *indices: Value, axes: Axes, destination: Natural) -> Value:
    """`indices` broadcast together and index `axes`. Their shape goes after `destination` of the other axes."""
    extents = [x.shape[axis] for axis in axes]
    position, *later = aligned(
        *(
            cast(indexing.checked(index, extent, from_end=True), DataType.INT64)
            for index, extent in zip(indices, extents, strict=True)
        )
    )
    for index, extent in zip(later, extents[1:], strict=True):
        position = position * extent + index
    others = [axis for axis in range(x.ndim) if axis not in axes]
    destination = axis_of(destination, len(others) + 1)
    lengths: list[Dim] = [x.shape[axis] for axis in others]
    lengths.insert(destination, dims.product(extents))
    merged = reshape(transpose(x, (*others[:destination], *axes, *others[destination:])), lengths)
    return indexing.take(merged, position, destination)


@operation("take_along_axis")
def _take_along_axis(context: Context, x: Value, indices: Value, *, axis: Axis) -> Value:
    if indices.ndim != x.ndim:
        raise ShapeError(f"the indices have shape {indices.shape}, but must have as many axes as the input {x.shape}.")
    shape = common_shape(with_length(x.shape, axis, 1), with_length(indices.shape, axis, 1))
    spread = tuple(1 if have == 1 else want for have, want in zip(indices.shape, shape, strict=True))
    indices = indexing.checked(indices, x.shape[axis], from_end=True)
    return indexing.Gather(axis)(
        broadcast(x, with_length(shape, axis, x.shape[axis])),
        broadcast(indices, with_length(spread, axis, indices.shape[axis])),
    )
