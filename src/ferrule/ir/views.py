"""Primitives that only rearrange elements. They become index arithmetic in whichever kernel reads them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, HostArray, Number
from ferrule.core.errors import ShapeError
from ferrule.ir.elements import Choose, Element, Inline, Reader
from ferrule.ir.leaves import literal
from ferrule.ir.value import OPERATORS, Requirement, TensorType, Value, equality
from ferrule.lang.indexing import Guards, undecided


class View(Inline):
    """Each element of the result is one element of the only operand."""

    def source(self, index: Shape, x: TensorType) -> Shape:
        """The index in the operand of the result's element at `index`."""
        raise NotImplementedError

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        (x,) = y.operands
        return read(x, self.source(index, x.type))


def through_views(x: Value, index: Shape) -> Iterator[tuple[Value, Shape]]:
    """`x` and in turn each value of which it is a view, with the index in that of the element at `index`."""
    yield x, index
    while isinstance(x.op, View):
        index, x = x.op.source(index, x.operands[0].type), x.operands[0]
        yield x, index


def index_in(base: Value, x: Value, index: Shape) -> Shape:
    """Where the element at `index` of `x` lies in `base`, of which `x` is a view."""
    return next(at for value, at in through_views(x, index) if value is base)


def concrete(shape: Iterable[Dim]) -> tuple[int, ...]:
    """`shape`, once its named axes have been given their sizes."""
    return tuple(dims.evaluate(extent, {}) for extent in shape)


@dataclass(frozen=True)
class Identity(View):
    """The operand itself, as a value of its own. Subclasses attach a note to it."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def source(self, index: Shape, x: TensorType) -> Shape:
        return index

    def reference(self, x: HostArray) -> HostArray:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (dy,)


@dataclass(frozen=True)
class Detach(Identity):
    """The operand, with no gradient flowing back to it."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (None,)


@dataclass(frozen=True)
class Require(Identity):
    """The operand, in a function that only runs with sizes that meet `conditions`."""

    conditions: tuple[Requirement, ...]

    def requirements(self, x: TensorType) -> Iterable[Requirement]:
        return self.conditions


@dataclass(frozen=True)
class Reshape(View):
    """The same elements in the same row-major order."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=self.shape)

    def requirements(self, x: TensorType) -> Iterable[Requirement]:
        message = f"cannot reshape {x.shape} to {self.shape}, which has another number of elements."
        return equality(dims.product(x.shape), dims.product(self.shape), message)

    def source(self, index: Shape, x: TensorType) -> Shape:
        # Each run of axes that holds the same elements on both sides is converted apart from the others.
        result: list[Dim] = []
        start = 0
        for stop in range(1, len(index) + 1):
            run, rest = self.shape[start:stop], x.shape[len(result) :]
            widths = (n for n in range(len(rest) + 1) if dims.product(rest[:n]) == dims.product(run))
            width = len(rest) if stop == len(index) else next(widths, None)
            if width is not None:
                result += dims.unravel(dims.ravel(index[start:stop], run), rest[:width])
                start = stop
        return tuple(result) if index else (0,) * len(x.shape)

    def reference(self, x: HostArray) -> HostArray:
        return x.reshape(concrete(self.shape))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (reshape(dy, x.shape),)


@dataclass(frozen=True)
class Transpose(View):
    """Axis `k` of the result is axis `order[k]` of the operand."""

    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=tuple(x.shape[axis] for axis in self.order))

    def source(self, index: Shape, x: TensorType) -> Shape:
        return tuple(index[axis] for axis in inverse(self.order))

    def reference(self, x: HostArray) -> HostArray:
        return x.transpose(self.order)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (transpose(dy, inverse(self.order)),)


@dataclass(frozen=True)
class Broadcast(View):
    """Axes of length 1 repeated to fill `shape`, which has the operand's rank."""

    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=self.shape)

    def source(self, index: Shape, x: TensorType) -> Shape:
        return tuple(0 if extent == 1 else at for at, extent in zip(index, x.shape, strict=True))

    def repeats(self, y: Value) -> bool:
        return y.shape != y.operands[0].shape

    def reference(self, x: HostArray) -> HostArray:
        return np.broadcast_to(x, concrete(self.shape))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (OPERATORS["sum"](dy, [axis for axis in range(x.ndim) if x.shape[axis] != y.shape[axis]]),)


@dataclass(frozen=True)
class Slice(View):
    """y[i] = x[starts + i * steps], on each axis. Steps may be negative, and every index is in range."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=self.shape)

    def source(self, index: Shape, x: TensorType) -> Shape:
        return tuple(start + at * step for start, at, step in zip(self.starts, index, self.steps, strict=True))

    def reference(self, x: HostArray) -> HostArray:
        return np.asarray(x[np.ix_(*_places(self.starts, self.steps, self.shape))])

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (Overlay(self.starts, self.steps)(full(x.shape, 0, x.dtype), dy),)


@dataclass(frozen=True)
class Overlay(Inline):
    """A `background` with x[i] written at `starts + i * steps`: padding, joining and the reverse of slicing.

    Elements that fall outside the background are dropped, in which case there is no gradient.
    """

    starts: Shape
    steps: tuple[int, ...]

    def infer(self, background: TensorType, x: TensorType) -> TensorType:
        return background

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        background, x = y.operands
        source: list[Dim] = []
        conditions: list[Dim] = []
        single: list[Dim] = []  # Along an axis of length 1 the element is always there to read, for all lanes alike.
        for at, start, step, extent in zip(index, self.starts, self.steps, x.shape, strict=True):
            distance = at - start if step > 0 else start - at
            source.append(0 if extent == 1 else distance // abs(step))
            within = [distance, extent - 1 - distance // abs(step), -(distance % abs(step))]
            (single if extent == 1 else conditions).extend(within)
        return choose(conditions, read, x, tuple(source), read(background, index), single)

    def reference(self, background: HostArray, x: HostArray) -> HostArray:
        places = _places(self.starts, self.steps, x.shape)
        kept = [(at >= 0) & (at < extent) for at, extent in zip(places, background.shape, strict=True)]
        result = background.copy()
        result[np.ix_(*(at[keep] for at, keep in zip(places, kept, strict=True)))] = x[np.ix_(*kept)]
        return result

    def gradient(self, dy: Value, y: Value, background: Value, x: Value) -> tuple[Value | None, ...]:
        return self(dy, full(x.shape, 0, x.dtype)), Slice(self.starts, self.steps, x.shape)(dy)


@dataclass(frozen=True)
class Strided(View):
    """A flat operand seen as `shape`: y[i] = x[offset + i . strides]. It describes a caller's array."""

    shape: Shape
    strides: Shape
    offset: Dim

    def infer(self, x: TensorType) -> TensorType:
        return replace(x, shape=self.shape)

    def source(self, index: Shape, x: TensorType) -> Shape:
        return (self.offset + dims.dot(index, self.strides),)

    def repeats(self, y: Value) -> bool:
        return True

    def reference(self, x: HostArray) -> HostArray:
        offsets = np.tensordot(concrete(self.strides), np.indices(concrete(self.shape)), 1)
        return np.asarray(x[offsets.astype(int) + dims.evaluate(self.offset, {})])


def choose(
    conditions: Sequence[Dim], read: Reader, x: Value, index: Shape, outside: Element, others: Sequence[Dim] = ()
) -> Element:
    """The element of `x` at `index` where `conditions`, which keep that in range, and `others` hold; else `outside`."""
    guards: Guards | None = undecided([*conditions, *others])
    if guards is None:
        return outside
    return Choose(x.dtype, guards, read(x, index, undecided(conditions) or ()), outside) if guards else read(x, index)


def _places(starts: Shape, steps: Sequence[int], shape: Shape) -> list[HostArray]:
    axes = zip(concrete(starts), steps, concrete(shape), strict=True)
    return [start + step * np.arange(extent) for start, step, extent in axes]


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    shape = tuple(shape)
    return x if shape == x.shape else Reshape(shape)(x)


def filled_shape(source: Shape, shape: Shape) -> Shape:
    """`shape`, with the length that its -1 stands for if it is to hold as many elements as `source`."""
    given = dims.product(length for length in shape if length != -1)
    if shape.count(-1) > 1 or (-1 in shape and given == 0):
        raise ShapeError(f"cannot reshape {source} to {shape}: the length that -1 stands for is ambiguous.")
    return tuple(dims.product(source) // given if length == -1 else length for length in shape)


def transpose(x: Value, order: Iterable[int]) -> Value:
    order = tuple(order)
    return x if order == tuple(range(x.ndim)) else Transpose(order)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, order)


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    """`x` without `axes`, which have length 1."""
    return reshape(x, (extent for axis, extent in enumerate(x.shape) if axis not in axes))


def require(x: Value, conditions: Iterable[Requirement]) -> Value:
    """`x`, in a function that only runs with sizes that meet `conditions`."""
    open_conditions = tuple(condition for condition in conditions if not dims.at_most(0, condition.slack))
    return Require(open_conditions)(x) if open_conditions else x


def assume_shape(x: Value, shape: Shape, message: str) -> Value:
    """`x` as having `shape`. Where named axes leave that open, each call checks it."""
    if x.ndim != len(shape):
        raise ShapeError(message)

    def conditions() -> Iterator[Requirement]:
        for have, want in zip(x.shape, shape, strict=True):
            yield from equality(have, want, message)

    return x if x.shape == shape else reshape(require(x, conditions()), shape)


def common_shape(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to, if they do. A named axis is never taken to have length 1."""
    result = []
    for extents in zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
        longer = [extent for extent in extents if extent != 1]
        if len({extent for extent in longer if isinstance(extent, int)}) > 1:
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together.")
        result.append(min(longer, key=lambda extent: not isinstance(extent, int), default=1))
    return tuple(reversed(result))


def broadcast(x: Value, shape: Shape) -> Value:
    """`x` repeated to fill `shape`, by NumPy's rules."""
    if x.shape == shape:
        return x
    message = f"shape {x.shape} does not broadcast to {shape}."
    if x.ndim > len(shape):
        raise ShapeError(message)
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    x = assume_shape(x, tuple(1 if have == 1 else want for have, want in zip(x.shape, shape, strict=True)), message)
    return x if x.shape == shape else Broadcast(shape)(x)


def full(shape: Shape, number: Number, dtype: DataType) -> Value:
    return broadcast(literal(number, dtype), shape)


def pad(x: Value, before: Shape, shape: Shape, fill: Number = 0) -> Value:
    """`x`, placed `before` elements into a tensor of `shape` that otherwise holds `fill`."""
    if shape == x.shape and not any(before):
        return x
    return Overlay(before, (1,) * x.ndim)(full(shape, fill, x.dtype), x)
