"""Operators that rearrange, cut, join or repeat elements."""

from collections.abc import Sequence

from ferrule.core import dims
from ferrule.core.arguments import axes_of, axis_of, integer
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.errors import ShapeError
from ferrule.graph.functions import shaping
from ferrule.graph.functions.elementary import where
from ferrule.graph.functions.joining import concatenate
from ferrule.graph.tensor import Tensor, apply_many, lengths
from ferrule.ir.views import common_shape
from ferrule.onnx.operators.registry import Call, Ints, one_of, operator

FAR = 2**31 - 1  # Exporters write the largest integer of a type for "to the end".


def cut(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[(*[slice(None)] * axis_of(axis, x.ndim), part)]


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """The vector `x`, shaped to broadcast along `axis` of a tensor of `rank`."""
    return x.reshape(x.size, *[1] * (rank - 1 - axis_of(axis, rank)))


operator("Identity")(lambda call, x: x)


@operator("Reshape")
def _reshape(call: Call, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = call.sizes(shape, "the shape")
    if not allowzero:
        if 0 in wanted[x.ndim :]:
            raise ShapeError(f"the shape {wanted} copies the length of an axis that {x.shape} does not have.")
        wanted = [x.shape[axis] if length == 0 else length for axis, length in enumerate(wanted)]
    return call.importer.typed(x.reshape(wanted), call.importer.code(x))


@operator("Flatten")
def _flatten(call: Call, x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(dims.product(x.shape[:axis]), dims.product(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(call: Call, x: Tensor, axes: Tensor | Ints | None = None) -> Tensor:
    return x.squeeze(call.axes(axes))


@operator("Unsqueeze")
def _unsqueeze(call: Call, x: Tensor, axes: Tensor | Ints) -> Tensor:
    return shaping.expand_dims(x, call.axes(axes) or ())


@operator("Transpose")
def _transpose(call: Call, x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return call.importer.typed(shaping.transpose(x, perm), call.importer.code(x))


@operator("Expand")
def _expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    return shaping.broadcast_to(x, common_shape(lengths(call.sizes(shape, "the shape")), x.shape))


@operator("Tile")
def _tile(call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    return shaping.tile(x, call.sizes(repeats, "the repeats"))


@operator("Concat")
def _concatenate(call: Call, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return concatenate([first, *others], axis) if others else first


@operator("Split")
def _split(
    call: Call, x: Tensor, split: Tensor | Ints | None = None, *, axis: int = 0, num_outputs: int | None = None
) -> Sequence[Tensor]:
    axis = axis_of(axis, x.ndim)
    extent = x.shape[axis]
    parts: Sequence[Dim]
    if split is not None:
        parts = call.sizes(split, "the lengths") if isinstance(split, Tensor) else split
    elif num_outputs is None:
        parts = [extent // len(call.wanted)] * len(call.wanted)
    else:  # The last parts are shorter, if the axis does not divide evenly.
        each = dims.ceildiv(extent, integer("num_outputs", num_outputs, least=1))
        parts = [dims.minimum(each, dims.maximum(extent - each * number, 0)) for number in range(len(call.wanted))]
    return apply_many("split", x, lengths=lengths(list(parts)), axis=axis)


@operator("Slice")
def _slice_by_attributes(call: Call, x: Tensor, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Tensor:
    return _sliced(x, starts, ends, axes, [1] * len(starts))


@operator("Slice", since=10)
def _slice(
    call: Call, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    first, last = call.sizes(starts, "the starts"), call.sizes(ends, "the ends")
    return _sliced(
        x, first, last, call.axes(axes), [1] * len(first) if steps is None else call.numbers(steps, "the steps")
    )


def _sliced(x: Tensor, starts: Sequence[Dim], ends: Sequence[Dim], axes: Ints | None, steps: Sequence[int]) -> Tensor:
    items = [slice(None)] * x.ndim
    positions = axes_of(tuple(range(len(starts))) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(positions, starts, ends, steps, strict=True):
        extent = x.shape[axis]
        if (
            step < 0 and isinstance(start, int) and start < -1
        ):  # Unlike Python's, this start never lies before the first.
            start = dims.maximum(start + extent, 0)
        items[axis] = slice(_bound(start, extent, -step), _bound(end, extent, step), step)
    return x[tuple(items)]


def _bound(position: Dim, extent: Dim, direction: int) -> Dim | None:
    """`position`, or None if it stands for the end that lies in `direction`."""
    if isinstance(position, int) and isinstance(extent, Symbolic) and abs(position) >= FAR:
        return None if position * direction > 0 else position
    return position


@operator("Trilu")
def _triangle(call: Call, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = map(call.graph.arange, x.shape[-2:])
    diagonal = rows[:, None] if k is None else rows[:, None] + k.reshape(())
    return where(columns >= diagonal if upper else columns <= diagonal, x, False)


@operator("DepthToSpace")
def _depth_to_space(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, integer("blocksize", blocksize, least=1)
    depth = channels // n**2
    split, order = one_of(
        "mode", mode, {"DCR": ((n, n, depth), (0, 3, 4, 1, 5, 2)), "CRD": ((depth, n, n), (0, 1, 4, 2, 5, 3))}
    )
    return x.reshape(batch, *split, height, width).transpose(order).reshape(batch, depth, height * n, width * n)


@operator("SpaceToDepth")
def _space_to_depth(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, integer("blocksize", blocksize, least=1)
    order = one_of("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = x.reshape(batch, channels, height // n, n, width // n, n).transpose(order)
    return blocks.reshape(batch, channels * n**2, height // n, width // n)
