"""Windows that slide over the last axes of a tensor, as convolution and pooling use them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import HostArray, Number
from ferrule.ir.composite import Composite
from ferrule.ir.elements import Element, Inline, Reader, Scalar
from ferrule.ir.reductions import total
from ferrule.ir.value import Requirement, TensorType, Value
from ferrule.ir.views import Slice, View, choose, concrete, pad, squeeze


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis of length `extent`.

    There are `count` windows. Tap `t` of window `o` is at `o * stride + t * dilation - before`; a place
    outside the axis is padding.
    """

    size: int
    stride: int
    dilation: int
    before: Dim
    extent: Dim
    count: Dim

    @property
    def reach(self) -> int:
        """The distance that one window covers."""
        return (self.size - 1) * self.dilation + 1

    @property
    def padded(self) -> Dim:
        """The length of the axis with its padding."""
        return dims.maximum((self.count - 1) * self.stride + self.reach, self.before + self.extent)

    @property
    def live_taps(self) -> range:
        """The taps that remain without those at either end that lie on padding in every window."""
        places = [tap * self.dilation - self.before for tap in range(self.size)]
        early = sum(dims.at_most(place + (self.count - 1) * self.stride, -1) for place in places)
        late = sum(dims.at_most(self.extent, place) for place in places)
        while early and not (early < self.size and dims.at_most(places[early], 0)):
            early -= 1  # The padding before the first tap cannot be negative.
        return range(early, max(self.size - late, early + 1))

    def trimmed(self) -> Slide:
        """The slide of the `live_taps`."""
        return replace(self, size=len(self.live_taps), before=self.before - self.live_taps.start * self.dilation)

    def requirement(self) -> Requirement:
        message = f"a window that covers {self.reach} does not fit in an axis of length {self.extent}."
        return Requirement(dims.minimum(self.count, self.extent) - 1, message)


Slides = tuple[Slide, ...]


def counts(slides: Slides) -> Shape:
    return tuple(slide.count for slide in slides)


def sizes(slides: Slides) -> tuple[int, ...]:
    return tuple(slide.size for slide in slides)


def extents(slides: Slides) -> Shape:
    return tuple(slide.extent for slide in slides)


def tap_axes(x: Value, slides: Slides) -> range:
    """The axes of the windows `x` that run over a window's taps."""
    return range(x.ndim - len(slides), x.ndim)


def _places(slides: Slides) -> tuple[HostArray, ...]:
    """For each sliding axis, the padded position of every tap, laid out as (*counts, *sizes)."""
    grid = np.indices(concrete(counts(slides) + sizes(slides)))
    return tuple(grid[i] * s.stride + grid[len(slides) + i] * s.dilation for i, s in enumerate(slides))


@dataclass(frozen=True)
class Windows(View):
    """(..., *padded) seen as (..., *counts, *sizes)."""

    slides: Slides

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=x.shape[: -len(self.slides)] + counts(self.slides) + sizes(self.slides))

    def requirements(self, x: TensorType) -> Iterable[Requirement]:
        return [slide.requirement() for slide in self.slides]

    def source(self, index: Shape, x: TensorType) -> Shape:
        n = len(self.slides)
        axes = zip(self.slides, index[-2 * n : -n], index[-n:], strict=True)
        return index[: -2 * n] + tuple(window * s.stride + tap * s.dilation for s, window, tap in axes)

    def repeats(self, y: Value) -> bool:
        return any(slide.reach > slide.stride and slide.count != 1 for slide in self.slides)

    def reference(self, x: HostArray) -> HostArray:
        return x[(..., *_places(self.slides))]  # type: ignore[arg-type]

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (Fold(self.slides)(dy),)


@dataclass(frozen=True)
class Fold(Composite):
    """The reverse of `Windows`: each place gets the sum of the taps that lie on it."""

    slides: Slides

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=x.shape[: -2 * len(self.slides)] + tuple(s.padded for s in self.slides))

    def reference(self, x: HostArray) -> HostArray:
        result = np.zeros(x.shape[: -2 * len(self.slides)] + concrete(s.padded for s in self.slides), x.dtype)
        np.add.at(result, (..., *_places(self.slides)), x)  # type: ignore[arg-type]
        return result

    def decompose(self, x: Value) -> Value:
        # Each place collects its own terms, so no two tasks ever add to the same element.
        terms = Covering(self.slides)(x)
        axes = tap_axes(terms, self.slides)
        return squeeze(total(terms, axes, window=True), axes)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (Windows(self.slides)(dy),)


@dataclass(frozen=True)
class Covering(Inline):
    """(..., *counts, *sizes) as (..., *padded, *candidates): the taps that lie on each place, or 0."""

    slides: Slides

    def infer(self, x: TensorType) -> TensorType:
        candidates = tuple(math.ceil(s.size / s.stride) if s.dilation == 1 else s.size for s in self.slides)
        return replace(x, shape=Fold(self.slides).infer(x).shape + candidates)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        n = len(self.slides)
        windows, taps, conditions = [], [], []
        for s, place, candidate in zip(self.slides, index[-2 * n : -n], index[-n:], strict=True):
            tap = place % s.stride + candidate * s.stride if s.dilation == 1 else candidate
            start = place - tap * s.dilation
            windows.append(start // s.stride)
            taps.append(tap)
            conditions += [windows[-1], s.count - 1 - windows[-1], s.size - 1 - tap, -(start % s.stride)]
        source = (*index[: -2 * n], *windows, *taps)
        return choose(conditions, read, y.operands[0], source, Scalar(y.dtype, 0))


def padded(x: Value, slides: Slides, fill: Number = 0) -> Value:
    """`x` with the padding that `slides` ask for."""
    leading = x.shape[: -len(slides)]
    before = (0,) * len(leading) + tuple(slide.before for slide in slides)
    return pad(x, before, leading + tuple(slide.padded for slide in slides), fill)


def unpadded(x: Value, slides: Slides) -> Value:
    """The reverse of `padded`."""
    leading = x.shape[: -len(slides)]
    starts = (0,) * len(leading) + tuple(slide.before for slide in slides)
    return Slice(starts, (1,) * x.ndim, leading + extents(slides))(x)


def windows(x: Value, slides: Slides, fill: Number = 0) -> Value:
    """(..., *extents) as (..., *counts, *sizes), with `fill` for the taps on padding."""
    return Windows(slides)(padded(x, slides, fill))


def fold(x: Value, slides: Slides) -> Value:
    """(..., *counts, *sizes) summed back into (..., *extents)."""
    return unpadded(Fold(slides)(x), slides)
