"""Combining elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, HostArray, Number, limits, working_type
from ferrule.ir import elementwise as each
from ferrule.ir.elements import Apply, Element, Inline, Reader, Total
from ferrule.ir.elementwise import Elementwise, cast
from ferrule.ir.leaves import Iota
from ferrule.ir.value import OPERATORS, Primitive, Requirement, TensorType, Value
from ferrule.ir.views import Detach, broadcast, concrete, reshape

MOST_UNROLLED = 27  # Enough for a 3x3x3 window.


@dataclass(frozen=True)
class Reduce(Primitive):
    """Combine the elements along `axes`, which stay in the result with length 1.

    With `chunk`, the first of `axes` is combined only in runs of that length, each giving one result.
    """

    combine: Elementwise
    axes: tuple[int, ...]
    chunk: int | None = None

    def infer(self, x: TensorType) -> TensorType:
        shape = [1 if axis in self.axes else extent for axis, extent in enumerate(x.shape)]
        if self.chunk:
            shape[self.axes[0]] = dims.ceildiv(x.shape[self.axes[0]], self.chunk)
        return replace(x, shape=tuple(shape))

    def requirements(self, x: TensorType) -> Iterable[Requirement]:
        message = f"cannot take the {self.combine} along an empty axis of shape {x.shape}."
        return [] if self.combine is each.add else [Requirement(x.shape[a] - 1, message) for a in self.axes]

    def identity(self, dtype: DataType) -> Number:
        low, high = limits(dtype)
        return {each.add: 0, each.maximum: low, each.minimum: high}[self.combine]

    def reference(self, x: HostArray) -> HostArray:
        ufunc = self.combine.numpy
        assert isinstance(ufunc, np.ufunc)
        axes = self.axes
        if self.chunk:
            x, axes = ufunc.reduceat(x, range(0, x.shape[axes[0]], self.chunk), axes[0], x.dtype), axes[1:]
        return np.asarray(ufunc.reduce(x, axes, x.dtype, keepdims=True))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        if self.combine is each.add:
            return (broadcast(dy, x.shape),)
        extreme = cast(each.equal(x, y), x.dtype)  # Ties share the gradient evenly.
        return (extreme * (dy / total(extreme, self.axes)),)

    def result_index(self, index: Shape) -> Shape:
        """The index of the result that the operand's element at `index` goes into."""
        result = [0 if axis in self.axes else at for axis, at in enumerate(index)]
        if self.chunk:
            result[self.axes[0]] = index[self.axes[0]] // self.chunk
        return tuple(result)

    def total_of(self, term: Element) -> Element:
        return Total(term.dtype, self.combine.emit, self.identity(term.dtype), term)


@dataclass(frozen=True)
class UnrolledReduce(Reduce, Inline):
    """A reduction over a few elements, written out in full so that it fuses like an element-wise one."""

    @property
    def cost(self) -> int:
        return self.combine.cost

    def terms(self, y: Value) -> int:
        return dims.bound(count(y.operands[0], self.axes))

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        (x,) = y.operands
        choices: list[Sequence[Dim]] = [[at] for at in index]
        for axis, extent in zip(self.axes, concrete(x.shape[axis] for axis in self.axes), strict=True):
            choices[axis] = range(extent)
        result, *others = (read(x, at) for at in product(*choices))
        for term in others:
            result = Apply(y.dtype, self.combine.emit, (result, term), self.cost)
        return result


def count(x: Value, axes: Iterable[int]) -> Dim:
    """How many elements of `x` a reduction over `axes` combines into each result."""
    return dims.product(x.shape[axis] for axis in axes)


def reduce(combine: Elementwise, x: Value, axes: Iterable[int], *, window: bool = False) -> Value:
    """Combine along `axes`, 16-bit floats in float32. The axes of a `window` are unrolled if they are short."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    if not axes:
        return x
    terms = count(x, axes)
    kind = UnrolledReduce if window and isinstance(terms, int) and 0 < terms <= MOST_UNROLLED else Reduce
    return cast(kind(combine, axes)(cast(x, working_type(x.dtype))), x.dtype)


def total(x: Value, axes: Iterable[int], *, window: bool = False) -> Value:
    return reduce(each.add, x, axes, window=window)


def mean(x: Value, axes: Sequence[int]) -> Value:
    average = total(each.as_float(x), axes) / count(x, axes)
    return cast(average, x.dtype) if x.dtype.is_float else average


def sum_to(x: Value, shape: Shape) -> Value:
    """The gradient of broadcasting: `x` summed over the axes that `shape` lacks or has with length 1."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return reshape(total(x, (axis for axis, extent in enumerate(padded) if extent == 1)), shape)


def first_extreme(combine: Elementwise, x: Value, axes: Sequence[int]) -> Value:
    """The row-major position, among `axes`, of the first maximum or minimum. A NaN counts as one."""
    found = each.equal(x, reduce(combine, x, axes)) | each.not_equal(x, x)
    shape = tuple(extent if axis in axes else 1 for axis, extent in enumerate(x.shape))
    positions = reshape(Iota(count(x, axes), DataType.INT64)(), shape)
    return reduce(each.minimum, each.where(found, positions, limits(DataType.INT64)[1]), axes)


def total_type(dtype: DataType) -> DataType:
    """The type of a sum or product of `dtype`: Booleans and integers widen to 64 bits."""
    return dtype if dtype.is_float or dtype is DataType.UINT64 else DataType.INT64


def _widened_total(x: Value, axes: Sequence[int]) -> Value:
    return total(cast(x, total_type(x.dtype)), axes)


def any_of(x: Value, axes: Sequence[int]) -> Value:
    """Whether any element is not zero. A sum of Booleans is their logical or."""
    return total(cast(x, DataType.BOOL), axes)


def all_of(x: Value, axes: Sequence[int]) -> Value:
    return ~any_of(~cast(x, DataType.BOOL), axes)


def log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    """ln sum(e^x). The shift by the maximum keeps `exp` from overflowing, and cancels in the gradient."""
    wide = each.as_float(x)
    peak = Detach()(reduce(each.maximum, wide, axes))
    shift = each.where(abs(peak) < math.inf, peak, 0)
    result = each.log(total(each.exp(wide - shift), axes)) + shift
    return cast(result, x.dtype) if x.dtype.is_float else result


BY_NAME: Mapping[str, Callable[[Value, Sequence[int]], Value]] = {
    "sum": _widened_total,
    "mean": mean,
    "max": partial(reduce, each.maximum),
    "min": partial(reduce, each.minimum),
    "argmax": partial(first_extreme, each.maximum),
    "argmin": partial(first_extreme, each.minimum),
    "any": any_of,
    "all": all_of,
    "logsumexp": log_sum_exp,
}
OPERATORS["sum"] = total  # For the gradient of `Broadcast`, which this module builds on.
