"""Changing the length of an axis by repeating or interpolating its elements."""

import math
from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, HostArray
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast, where
from ferrule.ir.indexing import positions, take
from ferrule.ir.joining import with_length
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import size_of
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import View, reshape, squeeze


@dataclass(frozen=True)
class Repeat(View):
    """Each element `times` in a row along `axis`."""

    axis: int
    times: Dim

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=with_length(x.shape, self.axis, x.shape[self.axis] * self.times))

    def source(self, index: Shape, x: TensorType) -> Shape:
        return with_length(index, self.axis, dims.floordiv(index[self.axis], self.times))

    def repeats(self, y: Value) -> bool:
        return True

    def reference(self, x: HostArray) -> HostArray:
        return x.repeat(dims.evaluate(self.times, {}), self.axis)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        after = self.axis + 1
        copies = reshape(dy, (*x.shape[:after], self.times, *x.shape[after:]))
        return (squeeze(total(copies, [after], window=True), [after]),)


def repeat(x: Value, axis: int, times: Dim) -> Value:
    return x if times == 1 else Repeat(axis, times)(x)


@dataclass(frozen=True)
class Sampling:
    """Sample `j` of `count` lies at (rate * j + shift) / unit on an axis of length `extent`, clamped to its ends.

    Positions are fractions of integers, so no rounding ever picks another neighbour.
    """

    extent: Dim
    count: Dim
    rate: Dim
    shift: Dim
    unit: Dim

    def place(self, sample: Value) -> Value:
        """Where `sample` lies, in parts of which `unit` make one element."""
        return each.minimum(each.maximum(sample * self.rate + self.shift, 0), (self.extent - 1) * self.unit)


@dataclass(frozen=True)
class Interpolate(Composite):
    """Samples of `axis`: the element at or before each, or if `linear` a blend of the two around it.

    That is a product with a banded matrix. `transposed` uses its transpose, which is its gradient: each
    element collects the few samples that it had a share in, so nothing is scattered.
    """

    axis: int
    sampling: Sampling
    linear: bool
    transposed: bool = False

    def infer(self, x: TensorType) -> TensorType:
        length = self.sampling.extent if self.transposed else self.sampling.count
        return replace(x, shape=with_length(x.shape, self.axis, length))

    def decompose(self, x: Value) -> Value:
        s = self.sampling
        if self.transposed:
            reach = 2 if self.linear else 1
            most = math.ceil(reach * dims.bound(s.unit) / max(dims.interval_of(s.rate)[0], 1))
            band = (max(min(most, dims.bound(s.count)), 1), s.extent)
            elements = positions(band, 1)
            # The first sample that lies at the element, or if `linear`, beyond the one before it.
            lowest = (elements - 1) * s.unit + 1 if self.linear else elements * s.unit
            samples = each.maximum(-((s.shift - lowest) // s.rate), 0) + positions(band, 0)
            taps, weights = samples, where(samples < s.count, self._shares(elements, samples, x.dtype), 0)
        else:
            band = (2 if self.linear else 1, s.count)
            samples = positions(band, 1)
            taps = s.place(samples) // s.unit + positions(band, 0)
            weights = self._shares(taps, samples, x.dtype)
        # Both tables are small, and made once unless the axis is named. Gathering clamps the taps beyond the end.
        narrow = DataType.INT32 if dims.at_most(x.shape[self.axis], 2**30 - 1) else DataType.INT64
        terms = take(x, Keep()(cast(taps, narrow)), self.axis)
        if self.linear or self.transposed:
            weights = reshape(Keep()(weights), band + (1,) * (x.ndim - self.axis - 1))
            terms = where(each.equal(weights, 0), 0, terms * weights)  # An infinity with no share adds no NaN.
        return squeeze(total(terms, [self.axis], window=True), [self.axis])

    def _shares(self, elements: Value, samples: Value, dtype: DataType) -> Value:
        """The weight of each of `elements` in each of `samples`."""
        unit = self.sampling.unit
        distance = self.sampling.place(samples) - elements * unit
        if not self.linear:
            return cast((distance >= 0) & (distance < unit), dtype)
        return cast(each.maximum(unit - abs(distance), 0), dtype) / cast(size_of(unit), dtype)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (replace(self, transposed=not self.transposed)(dy),)
