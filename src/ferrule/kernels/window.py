"""The window through which a kernel reads a source, and what it finds beyond the source's edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, ShapeError
from ferrule.ir import elementwise as each
from ferrule.ir.indexing import positions, take
from ferrule.ir.joining import section, with_length
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import Overlay, broadcast, require, reshape, transpose
from ferrule.kernels.choices import EdgeMode
from ferrule.kernels.operand import Operand, scalar
from ferrule.kernels.properties import Check, at_least, member_of, optional, per_axis, record, settle

PerAxis = int | tuple[int, ...]
_signed: Callable[[str, object], int] = at_least(-dims.OPEN)


def _one_or_each(check: Check) -> Check:
    return lambda name, value: (per_axis(check) if isinstance(value, tuple | list) else check)(name, value)


def _stride(name: str, value: object) -> int:
    if (stride := _signed(name, value)) == 0:
        raise ArgumentError(f"{name} must not be 0.")
    return stride


class Walk(NamedTuple):
    """`length` reads along an axis, from `start` on. They are `inside` if none can leave the source."""

    start: Dim
    length: Dim
    inside: bool


@record
@dataclass(frozen=True)
class Window:
    """Along each axis, tap `t` of result `i` reads `offset + i * stride + (t - (size - 1) // 2) * dilation`.

    `offsets`, `strides`, `kernel_sizes` and `dilation_rates` are each one number for all axes, or a tuple. An offset
    of None is the end that its stride starts from. `edge_mode` says what lies outside the source.
    """

    offsets: Any = 0
    strides: PerAxis = 1
    kernel_sizes: PerAxis = 1
    dilation_rates: PerAxis = 1
    edge_mode: EdgeMode = EdgeMode.ZERO

    def __post_init__(self) -> None:
        settle(
            self,
            offsets=_one_or_each(optional(_signed)),
            strides=_one_or_each(_stride),
            kernel_sizes=_one_or_each(at_least(1)),
            dilation_rates=_one_or_each(at_least(1)),
            edge_mode=member_of(EdgeMode),
        )

    def _along(self, name: str, shape: Shape) -> tuple[Any, ...]:
        """The field `name` for each axis of `shape`."""
        return for_each_axis(name, getattr(self, name), shape)

    def _walks(self, shape: Shape, lengths: Sequence[Dim | None] | None = None) -> tuple[Walk, ...]:
        """Where a length is not given, the walk ends at the source's far edge."""
        walks = []
        given = for_each_axis("shape", None if lengths is None else tuple(lengths), shape)
        fields = zip(shape, given, self._along("offsets", shape), self._along("strides", shape), strict=True)
        for extent, length, offset, stride in fields:
            start = (0 if stride > 0 else extent - 1) if offset is None else offset
            behind, ahead = (start, extent - start) if stride > 0 else (extent - 1 - start, start + 1)
            fits = length is None or dims.at_most((length - 1) * abs(stride), ahead - 1)
            length = dims.maximum(dims.ceildiv(ahead, abs(stride)), 0) if length is None else length
            walks.append(Walk(start, length, length == 0 or (fits and dims.at_most(0, behind))))
        return tuple(walks)

    def _read(self, source: Operand, walks: Sequence[Walk], edge_value: Any) -> Operand:
        """`source` through the window. If any axis has several taps, the `kernel_sizes` become further axes."""
        x, fill = source.value, scalar(edge_value if self.edge_mode is EdgeMode.CONSTANT else 0, source.dtype)
        rank, sizes = x.ndim, self._along("kernel_sizes", x.shape)
        fields = zip(walks, self._along("strides", x.shape), sizes, self._along("dilation_rates", x.shape), strict=True)
        for axis, (walk, stride, size, dilation) in reversed(list(enumerate(fields))):
            if max(sizes) == 1:
                x = self._walk(x, axis, walk, stride, fill)
                continue
            grid = (walk.length, size)
            places = positions(grid, 0) * stride + (positions(grid, 1) - (size - 1) // 2) * dilation + walk.start
            if size > 1:
                x = take_with_edges(x, places, axis, self.edge_mode, fill)
            else:
                x = reshape(self._walk(x, axis, walk, stride, fill), (*x.shape[:axis], *grid, *x.shape[axis + 1 :]))
        order = range(rank) if x.ndim == rank else (*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
        return Operand(transpose(x, order), source.dtype)

    def _walk(self, x: Value, axis: int, walk: Walk, stride: int, fill: Value) -> Value:
        start, length, inside = walk
        if not inside and self.edge_mode not in (EdgeMode.ZERO, EdgeMode.CONSTANT):
            return take_with_edges(x, positions((length,), 0) * stride + start, axis, self.edge_mode, fill)
        if not inside:  # Padding that is never stored keeps the reads adjacent.
            low, high = (start, start + (length - 1) * stride)[:: 1 if stride > 0 else -1]
            before = dims.maximum(-low, 0)
            padded = with_length(x.shape, axis, before + dims.maximum(x.shape[axis], high + 1))
            x = Overlay(with_length((0,) * x.ndim, axis, before), (1,) * x.ndim)(broadcast(fill, padded), x)
            start += before
        return section(x, axis, start, length, stride)


PLAIN = Window()


def for_each_axis(name: str, value: Any, shape: Shape) -> tuple[Any, ...]:
    if isinstance(value, tuple) and len(value) != len(shape):
        raise ShapeError(f"{name} is {value}, but must have an entry for each axis of the source's shape {shape}.")
    return value if isinstance(value, tuple) else (value,) * len(shape)


def take_with_edges(x: Value, places: Value, axis: int, mode: EdgeMode, fill: Value) -> Value:
    """`x` with `axis` replaced by the axes of the int64 `places`, which may lie outside it."""
    extent = x.shape[axis]
    nearest = each.maximum(each.minimum(places, extent - 1), 0)
    if mode in (EdgeMode.ZERO, EdgeMode.CONSTANT):
        inside = reshape((places >= 0) & (places < extent), places.shape + (1,) * (x.ndim - axis - 1))
        return each.where(inside, take(x, nearest, axis), fill)
    x = require(x, [Requirement(extent - 1, f"shape {x.shape} has no edge to read along axis {axis}.")])
    if mode is EdgeMode.CLAMP:
        return take(x, nearest, axis)
    last = 2 * extent - (2 if mode is EdgeMode.MIRROR else 1)  # The place that is the mirror image of 0.
    phase = each.cast(places, DataType.INT64) % dims.maximum(last + (mode is EdgeMode.MIRROR_WITH_EDGE), 1)
    return take(x, each.where(phase < extent, phase, last - phase), axis)
