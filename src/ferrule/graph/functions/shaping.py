"""NumPy's functions that rearrange, repeat or fill a tensor's elements."""

from collections.abc import Sequence
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import axes_of, dim, integer
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Axis, Length
from ferrule.graph.tensor import Axes, Tensor, along, apply, elementwise, lengths, tensor, tensors
from ferrule.ir import joining, resampling, views
from ferrule.ir.value import Value


def reshape(x: Tensor, shape: Dim | Sequence[Dim]) -> Tensor:
    """The same elements in the same row-major order. One length may be -1."""
    return tensor(x).reshape(shape)


def transpose(x: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Axis `k` of the result is `axes[k]` of `x`. With no `axes`, they are reversed."""
    return tensor(x).T if axes is None else tensor(x).transpose(axes)


def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """`x` with two axes exchanged."""
    return tensor(x).swapaxes(axis1, axis2)


def moveaxis(x: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """`x` with the axes `source` at the positions `destination`. The others keep their order."""
    sources, destinations = axes_of(source, tensor(x).ndim), axes_of(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ArgumentError(f"source {source} and destination {destination} must have as many axes.")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return x.transpose([moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    """`x` without axes of length 1. See `Tensor.squeeze`."""
    return tensor(x).squeeze(axis)


def expand_dims(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    """`x` with new axes of length 1, at the positions `axis` of the result."""
    added = _several(axis)
    rank, remaining = tensor(x).ndim + len(added), iter(x.shape)
    positions = axes_of(added, rank)
    return x.reshape([1 if number in positions else next(remaining) for number in range(rank)])


def broadcast_to(x: Tensor, shape: Dim | Sequence[Dim]) -> Tensor:
    """`x` repeated along new leading axes, and along its axes of length 1, to fill `shape`."""
    return apply("broadcast", x, shape=lengths(shape))


def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """`x` reversed along `axis`, or along every axis."""
    axes = axes_of(axis, tensor(x).ndim)
    return x[tuple(slice(None, None, -1 if number in axes else 1) for number in range(x.ndim))]


def roll(x: Tensor, shift: Dim | Sequence[Dim], axis: Axes = None) -> Tensor:
    """`x` with its elements moved on by `shift` along `axis`, or in row-major order, the last coming first."""
    if axis is None:
        return roll(tensor(x).flatten(), shift, 0).reshape(x.shape)
    shifts, axes = _several(shift), _several(axis)
    count = max(len(shifts), len(axes))
    if not {len(shifts), len(axes)} <= {1, count}:
        raise ArgumentError(f"shift {shift} must be one number, or one for each of the axes {axis}.")
    for number in range(count):
        x, position = along(x, integer("axis", axes[number % len(axes)]))
        distance = shifts[number % len(shifts)]
        if x.shape[position] != 0:
            cut = -dim("shift", distance) % x.shape[position]
            x = apply("rotate", x, cut=cut, axis=position)
    return x


def tile(x: Tensor, reps: Dim | Sequence[Dim]) -> Tensor:
    """Copies of the whole of `x`, as many along each of the last axes as `reps` says."""
    counts = lengths(reps)
    rank = max(tensor(x).ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape, strict=True))
    spaced = x.reshape([size for _, length in pairs for size in (1, length)])
    return broadcast_to(spaced, [size for pair in pairs for size in pair]).reshape([n * length for n, length in pairs])


def repeat(x: Tensor, repeats: Dim, axis: int | None = None) -> Tensor:
    """Each element `repeats` times in a row, along `axis` or in the flattened tensor."""
    x, axis = along(x, axis)
    return apply("repeat", x, times=dim("repeats", repeats, least=0), axis=axis)


def tril(x: Tensor, k: Dim = 0) -> Tensor:
    """`x` with zeros above diagonal `k` of its last two axes. Diagonals above the main one are positive."""
    return elementwise("where", _diagonals(x, k) <= 0, x, False)


def triu(x: Tensor, k: Dim = 0) -> Tensor:
    """`x` with zeros below diagonal `k` of its last two axes. Diagonals above the main one are positive."""
    return elementwise("where", _diagonals(x, k) >= 0, x, False)


def full_like(x: Tensor, fill_value: Any, dtype: DataType | str | None = None) -> Tensor:
    """`fill_value` with the shape of `x`, and its type unless `dtype` is given."""
    wanted = tensor(x).dtype if dtype is None else DataType(dtype)
    fill = x.graph.constant(fill_value, "float64") if isinstance(fill_value, float) else tensors(x, fill_value)[1]
    return broadcast_to(fill.astype(wanted), x.shape)


def zeros_like(x: Tensor, dtype: DataType | str | None = None) -> Tensor:
    """Zeros with the shape of `x`, and its type unless `dtype` is given."""
    return full_like(x, 0, dtype)


def ones_like(x: Tensor, dtype: DataType | str | None = None) -> Tensor:
    """Ones with the shape of `x`, and its type unless `dtype` is given."""
    return full_like(x, 1, dtype)


def _several(setting: Any) -> tuple[Any, ...]:
    return tuple(setting) if isinstance(setting, tuple | list) else (setting,)


def _diagonals(x: Tensor, k: Dim) -> Tensor:
    """For each place in the last two axes of `x`, how far above diagonal `k` it lies."""
    if tensor(x).ndim < 2:
        raise ShapeError(f"a triangle needs at least two axes, but the shape is {x.shape}.")
    rows, columns = (x.graph.arange(length) for length in x.shape[-2:])
    return columns - (rows[:, None] + dim("k", k))


@operation("broadcast")
def _broadcast(context: Context, x: Value, *, shape: tuple[Length, ...]) -> Value:
    return views.broadcast(x, shape)


@operation("repeat")
def _repeat(context: Context, x: Value, *, times: Length, axis: Axis) -> Value:
    return resampling.repeat(x, axis, times)


@operation("rotate")
def _rotate(context: Context, x: Value, *, cut: Dim, axis: Axis) -> Value:
    """The elements from `cut` on, and then those before it."""
    cut = dims.minimum(dims.maximum(cut, 0), x.shape[axis])  # A remainder of an empty named axis may be anything.
    head, tail = joining.sections(x, axis, (cut, x.shape[axis] - cut))
    return joining.concatenate((tail, head), axis)
