"""Strided slices, which also crop and pad."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.kernels.access import Unknowns
from ferrule.kernels.gradients import UnaryGradientKernel
from ferrule.kernels.multiary import UnaryKernel
from ferrule.kernels.operand import Operand
from ferrule.kernels.properties import Property, at_least, instance_of, optional, per_axis
from ferrule.kernels.window import Walk, Window


class StridedSlice(UnaryKernel, sealed=True):
    """Y[i] = X[offsets + i * strides] along each axis, for any type. Reads outside X follow `edge_mode`.

    An offset of None, the default, is 0, or the last position where the stride is negative. Each axis runs to the far
    edge of X, unless the destination or an entry of `shape` gives its length.
    """

    shape: Property[Any] = Property(None, optional(per_axis(optional(at_least(0)))))
    windows = Property((Window(offsets=None),), per_axis(instance_of(Window)))
    _settable = ("offsets", "strides", "edge_mode")
    _walks: tuple[Walk, ...] | None = None
    """In a plan, these take the place of the offsets and the shape."""

    def _seen(self, source: Operand, window: Window) -> Operand:
        return window._read(source, self._walks or window._walks(source.shape, self.shape), self.edge_value)

    def _define(self, sources: Sequence[Operand]) -> Operand:
        return sources[0]

    def _fitted(self, shape: tuple[int, ...]) -> Self:
        return self._with(shape=given_or(self.shape, shape))

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        def general(walk: Walk) -> Walk:
            start, length = dims.evaluate(walk.start, {}), dims.evaluate(walk.length, {})
            first = unknowns.place(start * bool(length)) if walk.inside else unknowns.offset(start)
            return Walk(first, unknowns.length(length), walk.inside)

        window = self._window(0)
        walks = tuple(map(general, window._walks(shapes[0], self.shape)))
        return self._with(windows=(replace(window, offsets=0),), shape=None, _walks=walks), [unknowns.shape(shapes[0])]


class StridedSliceGradient(UnaryGradientKernel, sealed=True):
    """Zeros in the shape of X, with each dY[i] added at the place that Y[i] was read from."""

    _forward_type = StridedSlice


def given_or(shape: Sequence[int | None] | None, others: tuple[int, ...]) -> tuple[int | None, ...]:
    """`shape`, with the lengths that it leaves open taken from `others`."""
    if shape is None or len(shape) != len(others):
        return others if shape is None else tuple(shape)
    return tuple(other if length is None else length for length, other in zip(shape, others, strict=True))
