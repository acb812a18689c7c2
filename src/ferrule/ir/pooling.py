"""Pooling over sliding windows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType, limits
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.leaves import Iota
from ferrule.ir.reductions import reduce, total
from ferrule.ir.value import Requirement, TensorType, Value
from ferrule.ir.views import full, reshape, squeeze
from ferrule.ir.windows import Slides, counts, extents, fold, sizes, tap_axes, windows


@dataclass(frozen=True)
class MaxPool(Composite):
    """The largest element of each window. Its gradient goes to the first such element, never to padding."""

    slides: Slides

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=x.shape[: -len(self.slides)] + counts(self.slides))

    def requirements(self, x: TensorType) -> Iterable[Requirement]:
        return [slide.requirement() for slide in self.slides]

    def decompose(self, x: Value) -> Value:
        taps = self._taps(x)
        axes = tap_axes(taps, self.slides)
        return squeeze(reduce(each.maximum, taps, axes, window=True), axes)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        taps, area = self._taps(x), math.prod(sizes(self.slides))
        per_window = y.shape + (1,) * len(self.slides)
        numbers = reshape(Iota(area, DataType.INT32)(), sizes(self.slides))
        real = windows(full(extents(self.slides), True, DataType.BOOL), self.slides, False)
        wins = real & (each.equal(taps, reshape(y, per_window)) | each.not_equal(taps, taps))
        winner = reduce(each.minimum, each.where(wins, numbers, area), tap_axes(taps, self.slides), window=True)
        return (fold(each.where(each.equal(numbers, winner), reshape(dy, per_window), 0), self.slides),)

    def _taps(self, x: Value) -> Value:
        return windows(x, self.slides, limits(x.dtype)[0])


def window_sums(x: Value, slides: Slides) -> Value:
    taps = windows(x, slides)
    return squeeze(total(taps, tap_axes(taps, slides), window=True), tap_axes(taps, slides))


def average_pool(x: Value, slides: Slides, counted_padding: Shape | None) -> Value:
    """The mean of each window. Padding counts as zeros if `counted_padding` gives its length after each axis.

    That may be less than the last window reaches, whose taps beyond it then do not count.
    """
    counted = slides
    if counted_padding is not None:
        pairs = zip(slides, counted_padding, strict=True)
        counted = tuple(replace(s, before=0, extent=s.before + s.extent + after) for s, after in pairs)
    sums = window_sums(each.as_float(x), slides)
    if all(slide.padded == slide.extent for slide in counted):
        return sums / math.prod(sizes(slides))
    return sums / window_sums(full(extents(counted), 1, sums.dtype), counted)
