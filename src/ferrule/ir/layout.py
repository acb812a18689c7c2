"""Where a tensor's elements lie in memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import HostArray
from ferrule.ir.elements import Element, Inline, Reader
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import Identity, concrete, inverse


@dataclass(frozen=True)
class Layout:
    """The axes from slowest to fastest.

    With `tile`, the fastest axis is cut into panels of that width, each of which holds all the other axes.
    The last panel has the full width too; what lies beyond the tensor in it may be read, but reaches no result.
    With `strides`, the elements lie that far apart in a caller's array.
    """

    order: tuple[int, ...]
    tile: int | None = None
    strides: Shape | None = None

    @staticmethod
    def row_major(rank: int) -> Layout:
        return Layout(tuple(range(rank)))

    def physical_shape(self, shape: Shape) -> Shape:
        ordered = tuple(shape[axis] for axis in self.order)
        return (dims.ceildiv(ordered[-1], self.tile), *ordered[:-1], self.tile) if self.tile else ordered

    def size(self, shape: Shape) -> Dim:
        """The elements that a tensor of `shape` takes up, with those that fill its last panel."""
        return dims.product(self.physical_shape(shape))

    def nbytes(self, tensor: TensorType) -> int:
        """The memory that `tensor` needs at its largest."""
        return TensorType((dims.OPEN,) if self.strides else self.physical_shape(tensor.shape), tensor.dtype).nbytes

    def offset(self, index: Shape, shape: Shape) -> Dim:
        """How many elements from the start the one at `index` lies."""
        if self.strides:
            return sum(at * stride for at, stride in zip(index, self.strides, strict=True))
        at = [index[axis] for axis in self.order]
        if self.tile:
            at = [at[-1] // self.tile, *at[:-1], at[-1] % self.tile]
        return dims.ravel(at, self.physical_shape(shape))

    def pack(self, array: HostArray) -> HostArray:
        """A view or a copy of `array` whose row-major order is this layout."""
        ordered = array.transpose(self.order)
        if not self.tile:
            return ordered
        panels = concrete(self.physical_shape(array.shape))[0]
        spare = panels * self.tile - ordered.shape[-1]
        if spare:
            ordered = np.pad(ordered, [(0, 0)] * (array.ndim - 1) + [(0, spare)])
        return np.moveaxis(ordered.reshape(*ordered.shape[:-1], panels, self.tile), -2, 0)

    def unpack(self, packed: HostArray, shape: tuple[int, ...]) -> HostArray:
        """The inverse of `pack`."""
        if self.tile:
            joined = (*packed.shape[1:-1], packed.shape[0] * self.tile)
            packed = np.moveaxis(packed, 0, -2).reshape(joined)[..., : shape[self.order[-1]]]
        return packed.transpose(inverse(self.order))


@dataclass(frozen=True)
class Place(Identity):
    """The operand, in memory in row-major order, or with its last axis in panels of width `tile`.

    A back end puts this on what its schedules read. It costs a copy only if the operand cannot be
    given the layout in the first place.
    """

    tile: int | None = None


class _Marked(Inline):
    """The operand, under a mark that no rule takes for an idle view."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        return read(y.operands[0], index)

    def reference(self, x: HostArray) -> HostArray:
        return x


@dataclass(frozen=True)
class Keep(_Marked):
    """The operand, computed once instead of in each formula that uses it, in whichever layout suits it.

    Its gradient is kept too.
    """

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (self(dy),)


@dataclass(frozen=True)
class Recompute(_Marked):
    """The operand, computed again in each formula that uses it, because it is too large to hold."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (dy,)


@dataclass(frozen=True)
class Transient(_Marked):
    """The operand. What follows from it is computed in each run rather than prepared, and once for each `use`."""

    use: int


@dataclass(frozen=True)
class Result(Identity):
    """The operand, in the memory of the function's output, new state or status number `index`.

    Passes add these. A function has its own only to ask for a `layout` that is not the usual one.
    """

    kind: str
    index: int
    layout: Layout | None = None
