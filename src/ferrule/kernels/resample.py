"""Scaling, shifting and cropping images."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import auto
from typing import Any, NamedTuple, Self

from ferrule.core import dims
from ferrule.core.arguments import Choice
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, blaming
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import as_float, cast, where
from ferrule.ir.indexing import positions
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import size_of
from ferrule.ir.value import Value
from ferrule.ir.views import pad, reshape
from ferrule.kernels.access import Unknowns
from ferrule.kernels.arrangement import Arrangement, checked_shape
from ferrule.kernels.choices import ChannelFormat, EdgeMode
from ferrule.kernels.geometry import NO_CLIP, Offset, Origin, Region, ScaleTransform, Size
from ferrule.kernels.gradients import UnaryGradientKernel
from ferrule.kernels.multiary import UnaryKernel, signature_of
from ferrule.kernels.operand import Operand, scalar
from ferrule.kernels.properties import Property, at_least, instance_of, member_of, optional, per_axis
from ferrule.kernels.slicing import given_or
from ferrule.kernels.window import Window, take_with_edges

RGBA = 4
FARTHEST = 2.0**52  # Positions beyond this have no fraction, and would soon leave int64.


class ResampleMode(Choice):
    """How `Resample` finds a value between pixels."""

    NEAREST = auto()
    BILINEAR = auto()


class _Sweep(NamedTuple):
    """Along one axis, `written` of the result's `length` pixels are written, from `first` on."""

    length: Dim
    first: Dim
    written: Dim
    offset: Dim
    scale: Any
    """None to stretch the source over those pixels."""
    translate: Any


def _clip_rect(name: str, value: Any) -> Region:
    region: Region = instance_of(Region)(name, value)
    if any(number % 1 for pair in region._ranges() for number in pair):
        raise ArgumentError(f"{name} must be whole pixels, but is {value}.")
    return region


class Resample(UnaryKernel, sealed=True):
    """Images (N, H, W, C) at another size. Along x and y, pixel j of the `clip_rect` samples the source at index
    (j + 0.5 - translate) / scale - 0.5 + offset, by `mode`; taps outside it follow `edge_mode`.

    Without a `scale_transform`, the source is stretched over the clip rectangle. The destination or `shape` gives
    the result's lengths, and otherwise they are the source's, scaled. Its type is `channel_format`. Four channels
    from fewer are read as RGBA: missing colours are 0, and alpha is 1.
    """

    mode = Property(ResampleMode.BILINEAR, member_of(ResampleMode))
    scale_transform: Property[ScaleTransform | None] = Property(None, optional(instance_of(ScaleTransform)))
    offset = Property(Offset(), instance_of(Offset))
    clip_rect = Property(NO_CLIP, _clip_rect)
    channel_format = Property(ChannelFormat.NONE, member_of(ChannelFormat))
    shape: Property[Any] = Property(None, optional(per_axis(optional(at_least(0)))))
    _settable = ("edge_mode",)
    _converts = True
    _sweeps: tuple[_Sweep, ...] | None = None
    """In a plan, these take the place of the geometry."""

    def source_region(self, source: Any, tile: Region, destination: Any = None) -> Region:
        """The pixels of `source` that the pixels in `tile` of the result read. It may reach beyond the source."""
        with blaming(self._name):
            shape = signature_of(source)[0]
            kernel = self if destination is None else self._fitted(checked_shape(signature_of(destination)[0]))
            kernel._describe([signature_of(source)])
            starts, lengths, reach = [], [], 1 + (self.mode is ResampleMode.BILINEAR)
            boxes = zip(kernel._sweep(shape), shape, _clip_rect("tile", tile)._ranges(), strict=False)
            for axis, (sweep, extent, (start, length)) in enumerate(boxes):
                first, count, offset, extent = (dims.evaluate(n, {}) for n in (*sweep[1:4], extent))
                low, high = max(start - first, 0), min(start + length - first, count) - 1
                scale, taps = sweep.scale or max(count, 1) / max(extent, 1), reach if axis else 1
                indices = ((j + 0.5 - sweep.translate) / scale - 0.5 + offset for j in (low, high))
                ends = [math.floor(min(max(index, -FARTHEST), FARTHEST) + taps % 2 / 2) for index in indices]
                starts.append(ends[0])
                lengths.append(ends[1] - ends[0] + taps if low <= high else 0)
            return Region(Origin(*reversed(starts)), Size(*reversed(lengths)))

    def _sweep(self, source: Shape) -> tuple[_Sweep, ...]:
        """The geometry along N, H and W."""
        t, offsets = self.scale_transform, (self.offset.z, self.offset.y, self.offset.x)
        maps = [(1.0, 0.0), *([(t.scale_y, t.translate_y), (t.scale_x, t.translate_x)] if t else [(None, 0.0)] * 2)]
        sweeps = []
        axes = zip(source, self.shape or (None,) * 3, self.clip_rect._ranges(), offsets, maps, strict=False)
        for extent, length, (start, size), offset, (scale, translate) in axes:
            if length is None and scale not in (None, 1) and not isinstance(extent, int):
                raise ShapeError(f"the named axis {extent} cannot be scaled by {scale}. Give the result's shape.")
            if length is None:
                length = (
                    extent
                    if scale is None or scale == 1
                    else math.floor(min(dims.bound(extent) * scale + 0.5, FARTHEST))
                )
            first = dims.minimum(max(int(start), 0), length)
            last = length if start + size >= dims.OPEN else dims.minimum(max(int(start + size), 0), length)
            sweeps.append(_Sweep(length, first, last - first, offset, scale, translate))
        return tuple(sweeps)

    def _seen(self, source: Operand, window: Window) -> Operand:
        return source

    def _define(self, sources: Sequence[Operand]) -> Operand:
        (source,) = sources
        if len(source.shape) != 4 or len(self.shape or source.shape) != 4:
            raise ShapeError(f"images are (N, H, W, C), but got shape {source.shape}, to become {self.shape}.")
        if not (source.dtype.is_float or source.dtype.is_normalized):
            raise DataTypeError(f"an image holds floats or normalized numbers, but got {source.dtype}.")
        x, sweeps = as_float(source.numbers()), self._sweeps or self._sweep(source.shape)
        fill = scalar(self.edge_value if self.edge_mode is EdgeMode.CONSTANT else 0, x.dtype)
        x = take_with_edges(x, positions((sweeps[0].written,), 0) + sweeps[0].offset, 0, self.edge_mode, fill)
        for axis in (1, 2):
            x = self._sample(x, axis, sweeps[axis], fill)
        x = _with_channels(x, self.shape and self.shape[3])
        x = pad(x, (*(sweep.first for sweep in sweeps), 0), (*(sweep.length for sweep in sweeps), x.shape[3]))
        chosen = self.channel_format
        return Operand.rounding(x, source.dtype if chosen is ChannelFormat.NONE else chosen.dtype)

    def _sample(self, x: Value, axis: int, sweep: _Sweep, fill: Value) -> Value:
        def real(size: Dim) -> Value:
            return cast(size_of(size), DataType.FLOAT64)

        def tap(place: Value) -> Value:
            return take_with_edges(x, Keep()(cast(place, DataType.INT64)), axis, self.edge_mode, fill)

        stretch = real(sweep.written) / real(dims.maximum(x.shape[axis], 1))
        scale = stretch if sweep.scale is None else scalar(sweep.scale, DataType.FLOAT64)
        pixels = cast(positions((sweep.written,), 0), DataType.FLOAT64)
        index = (pixels + 0.5 - scalar(sweep.translate, DataType.FLOAT64)) / scale - 0.5 + real(sweep.offset)
        index = each.maximum(each.minimum(index, FARTHEST), -FARTHEST)
        if self.mode is ResampleMode.NEAREST:
            return tap(each.floor(index + 0.5))
        before = each.floor(index)
        share = reshape(Keep()(cast(index - before, x.dtype)), (sweep.written, *(1,) * (3 - axis)))
        # An infinity that has no share adds no NaN.
        return tap(before) * (1 - share) + where(share > 0, tap(before + 1) * share, 0)

    def _fitted(self, shape: tuple[int, ...]) -> Self:
        return self._with(shape=given_or(self.shape, shape))

    def _clipped(self, destination: Arrangement) -> tuple[Self, Arrangement]:
        if self.channel_format is not ChannelFormat.NONE and destination.dtype is not self.channel_format.dtype:
            raise DataTypeError(
                f"the destination holds {destination.dtype}, but channel_format is {self.channel_format}."
            )
        for axis, sweep in enumerate(self._sweep(destination.shape)):
            destination = destination.sliced(axis, dims.evaluate(sweep.first, {}), dims.evaluate(sweep.written, {}))
        return self._with(clip_rect=NO_CLIP, shape=destination.shape), destination

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        def general(sweep: _Sweep) -> _Sweep:
            length, first, count, offset = (dims.evaluate(number, {}) for number in sweep[:4])
            whole = unknowns.length(length)
            part = (0, whole) if count == length else (unknowns.place(first), unknowns.length(count))
            scale = sweep.scale and unknowns.number(sweep.scale)
            return _Sweep(whole, *part, unknowns.offset(offset), scale, unknowns.number(sweep.translate))

        (*images, channels), wanted = shapes[0], self.shape and self.shape[3]
        plain = {
            "scale_transform": None,
            "offset": None,
            "clip_rect": None,
            "shape": (None, None, None, wanted or channels),
        }
        kernel = self._with(**plain, _sweeps=tuple(map(general, self._sweep(shapes[0]))))
        return kernel, [(*unknowns.shape(images), channels)]


class ResampleGradient(UnaryGradientKernel, sealed=True):
    """Each source pixel collects dY of the pixels that it had a share in, by those shares."""

    _forward_type = Resample


def _with_channels(x: Value, wanted: int | None) -> Value:
    channels = x.shape[3]
    if wanted in (None, channels):
        return x
    if wanted != RGBA or not dims.at_most(channels, RGBA):
        raise ShapeError(
            f"the source has {channels} channels, so the result must have as many, or 4 for RGBA, not {wanted}."
        )
    colours = pad(x, (0,) * 4, (*x.shape[:3], RGBA - 1))
    return pad(colours, (0,) * 4, (*x.shape[:3], RGBA), 1)
