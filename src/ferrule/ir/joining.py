"""Joining tensors along an axis, and the paddings that join a tensor to its own reflections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import HostArray, promote
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import cast
from ferrule.ir.layout import Keep
from ferrule.ir.value import Requirement, TensorType, Value
from ferrule.ir.views import Identity, Overlay, Slice, assume_shape, full, require

MOST_JOINED = 8  # Each element of a result tests every operand, so more than these are joined in stages.


def with_length(shape: Shape, axis: int, length: Dim) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def section(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """`length` positions along `axis`, all of which exist, from `start` on."""
    steps = tuple(step if number == axis else 1 for number in range(x.ndim))
    return Slice(with_length((0,) * x.ndim, axis, start), steps, with_length(x.shape, axis, length))(x)


@dataclass(frozen=True)
class KeepGradient(Identity):
    """The operand, whose gradient is computed once. See `Keep`."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (Keep()(dy),)


def sections(x: Value, axis: int, lengths: Sequence[Dim]) -> tuple[Value, ...]:
    """`x` cut along `axis` into pieces of `lengths`."""
    if len(lengths) > MOST_JOINED:  # In stages, because the gradient joins the pieces again.
        runs = [lengths[at : at + MOST_JOINED] for at in range(0, len(lengths), MOST_JOINED)]
        wholes = zip(sections(x, axis, [sum(run) for run in runs]), runs, strict=True)
        return tuple(piece for whole, run in wholes for piece in sections(KeepGradient()(whole), axis, run))
    starts = accumulate(lengths, initial=0)
    return tuple(section(x, axis, start, length) for start, length in zip(starts, lengths, strict=False))


@dataclass(frozen=True)
class Concatenate(Composite):
    """The operands one after another along `axis`. They have one type, and agree on every other axis."""

    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        length = sum(part.shape[self.axis] for part in parts)
        return replace(parts[0], shape=with_length(parts[0].shape, self.axis, length))

    def reference(self, *parts: HostArray) -> HostArray:
        return np.concatenate(parts, self.axis)

    def decompose(self, *parts: Value) -> Value:
        if len(parts) > MOST_JOINED:
            return self(*(Keep()(self(*parts[at : at + MOST_JOINED])) for at in range(0, len(parts), MOST_JOINED)))
        joined = self.infer(*(part.type for part in parts))
        result = full(joined.shape, 0, joined.dtype)
        start: Dim = 0
        for part in parts:
            result = Overlay(with_length((0,) * part.ndim, self.axis, start), (1,) * part.ndim)(result, part)
            start += part.shape[self.axis]
        return result

    def gradient(self, dy: Value, y: Value, *parts: Value) -> tuple[Value | None, ...]:
        return sections(dy, self.axis, [part.shape[self.axis] for part in parts])


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    """NumPy's `concatenate`. Where named axes leave open whether the shapes agree, each call checks it."""
    dtype, first = reduce(promote, (part.dtype for part in parts)), parts[0].shape
    operands = []
    for part in parts:
        message = f"cannot join shapes {first} and {part.shape} along axis {axis}. Make all other axes agree."
        shape = with_length(first, axis, part.shape[axis]) if part.ndim == len(first) else first
        operands.append(cast(assume_shape(part, shape, message), dtype))
    return Concatenate(axis)(*operands) if len(operands) > 1 else operands[0]


def mirror(x: Value, axis: int, before: Dim, after: Dim, *, repeat_edge: bool) -> Value:
    """`x` between reflections of its two ends along `axis`."""
    extent, skipped = x.shape[axis], 0 if repeat_edge else 1

    def reflection(start: Dim, length: Dim) -> list[Value]:
        # Read backwards in place, these would cost every vector of the result, or of the gradient, a gather.
        if isinstance(length, int) and 2 * length < MOST_JOINED:
            return [section(x, axis, start + step, 1) for step in reversed(range(length))]
        return [Keep()(section(Keep()(section(x, axis, start, length)), axis, length - 1, length, -1))]

    if widest := dims.maximum(before, after):
        message = (
            f"reflecting {widest} elements needs {widest + skipped} along axis {axis}, but the shape is {x.shape}. "
            "Pad by less."
        )
        x = require(x, [Requirement(extent - skipped - widest, message)])
    return concatenate([*reflection(skipped, before), x, *reflection(extent - skipped - after, after)], axis)
