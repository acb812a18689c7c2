"""Reading and writing at positions that are data. Gather and scatter are each other's gradient.

Indices have the rank of the tensor that they index. On every axis but the indexed one they have its length,
or length 1 to serve all of it. An index out of range touches nothing outside the tensor, but the result is
then unspecified: `checked` is what reports it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, HostArray, working_type
from ferrule.core.errors import DataTypeError
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.composite import Composite
from ferrule.ir.elements import LOOKED_UP, Element, Inline, Lookup, Reader, Scalar, Scheduled
from ferrule.ir.elementwise import Elementwise, cast, where
from ferrule.ir.joining import section, with_length
from ferrule.ir.layout import Place
from ferrule.ir.leaves import Iota
from ferrule.ir.reductions import total
from ferrule.ir.value import TensorType, Value
from ferrule.ir.views import broadcast, choose, concrete, full, reshape

MOST_COMPARED = 4  # Up to this many indices, a scatter compares each with every position, which fuses.
MOST_PARTS = 32
SHORTEST_PART = 256  # Indices that make a partial sum worth its task.


@dataclass(frozen=True)
class Gather(Inline):
    """y[i, k, j] = x[i, indices[i, k, j], j], where `k` is on `axis`."""

    axis: int

    @property
    def cost(self) -> int:
        return 3

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        return replace(x, shape=with_length(x.shape, self.axis, indices.shape[self.axis]))

    def repeats(self, y: Value) -> bool:
        return dims.bound(y.size) > dims.bound(y.operands[0].size)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        x, indices = y.operands
        extent = x.shape[self.axis]
        # No formula holds `y` inside `y`, so with its serial in the name no other lookup can hide this symbol.
        at = dims.counter(f"{LOOKED_UP}{y.serial}", extent)
        body = choose([extent - 1], read, x, with_length(index, self.axis, at), Scalar(y.dtype, 0))
        symbol = dims.as_symbol(at)
        if symbol is None:
            return body
        source = tuple(0 if length == 1 else place for place, length in zip(index, indices.shape, strict=True))
        return Lookup(y.dtype, symbol, read(indices, source), body)

    def reference(self, x: HostArray, indices: HostArray) -> HostArray:
        return np.take_along_axis(x, indices.astype(np.int64).clip(0, x.shape[self.axis] - 1), self.axis)

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value) -> tuple[Value | None, ...]:
        return scatter_add(indices, dy, self.axis, x.shape[self.axis]), None


@dataclass(frozen=True)
class Scatter(Composite):
    """y[i, indices[i, k, j], j] += updates[i, k, j], where `k` is on `axis`, along which `y` has length `extent`.

    `y` starts as a third operand, or else as zeros. With `overwrite`, the update with the last `k` replaces it.
    Given that operand, `combine` may also be a product, a maximum or a minimum.
    """

    axis: int
    extent: Dim
    overwrite: bool
    combine: Elementwise = each.add

    def infer(self, indices: TensorType, updates: TensorType, *background: TensorType) -> TensorType:
        return replace(updates, shape=with_length(updates.shape, self.axis, self.extent))

    def reference(self, indices: HostArray, updates: HostArray, *background: HostArray) -> HostArray:
        shape = concrete(with_length(updates.shape, self.axis, self.extent))
        result = background[0].copy() if background else np.zeros(shape, updates.dtype)
        for number in range(updates.shape[self.axis]):
            at = indices.take([number], self.axis).astype(np.int64).clip(0, shape[self.axis] - 1)
            new = updates.take([number], self.axis)
            old = np.take_along_axis(result, at, self.axis)
            np.put_along_axis(result, at, new if self.overwrite else self.combine.numpy(old, new), self.axis)
        return result

    def decompose(self, indices: Value, updates: Value, *background: Value) -> Value:
        axis, count = self.axis, updates.shape[self.axis]
        shape = with_length(updates.shape, axis, self.extent)
        if isinstance(count, int) and count <= MOST_COMPARED:
            result = background[0] if background else full(shape, 0, updates.dtype)
            narrow = DataType.INT32 if dims.bound(self.extent) < 2**31 else DataType.INT64
            for number in range(count):
                hit = each.equal(cast(section(indices, axis, number, 1), narrow), positions(shape, axis, narrow))
                new = section(updates, axis, number, 1)
                result = where(hit, new if self.overwrite else self.combine(result, new), result)
            return result

        def in_planes(x: Value) -> Value:
            return Place()(reshape(x, (dims.product(x.shape[:axis]), x.shape[axis], dims.product(x.shape[axis + 1 :]))))

        before, after = (
            have if dims.product(have) == 1 else want
            for have, want in ((indices.shape[side], shape[side]) for side in (slice(axis), slice(axis + 1, None)))
        )
        operands = [in_planes(x) for x in (broadcast(indices, (*before, count, *after)), updates, *background)]
        # Many indices into few rows would leave few tasks, each with a long sum. They are summed in parts.
        walked, planes = dims.bound(count), max(dims.bound(operands[1].shape[0]), 1)
        parts = min(MOST_PARTS // planes, walked // max(4 * dims.bound(self.extent), SHORTEST_PART))
        divides = parts > 1 and not (self.overwrite or background or dims.is_open(count))
        chunk = math.ceil(walked / parts) if divides else None
        return reshape(
            total(ScatterRows(self.extent, self.overwrite, chunk, self.combine)(*operands), [0], window=True), shape
        )

    def gradient(
        self, dy: Value, y: Value, indices: Value, updates: Value, *background: Value
    ) -> tuple[Value | None, ...]:
        gather = Gather(self.axis)
        if self.combine is each.multiply:
            return None, *self._product_gradient(dy, indices, updates, *background)
        if self.combine is not each.add:
            return None, *self._extreme_gradient(dy, y, indices, updates, *background)
        if not self.overwrite:
            return None, gather(dy, indices), *(dy for _ in background)
        numbers = broadcast(positions(indices.shape, self.axis) + 1, indices.shape)
        winners = self(indices, numbers)
        won = each.equal(gather(winners, indices), numbers)
        return None, where(won, gather(dy, indices), 0), *(where(winners > 0, 0, dy) for _ in background)

    def _counted(self, indices: Value, among_updates: Value, in_background: Value) -> Value:
        """For each element of the result, how many of its terms are marked."""
        marks = (cast(marked, DataType.INT32) for marked in (among_updates, in_background))
        return replace(self, combine=each.add)(indices, *marks)

    def _extreme_gradient(self, dy: Value, y: Value, indices: Value, updates: Value, old: Value) -> tuple[Value, Value]:
        """Ties share it evenly."""
        gather = Gather(self.axis)
        won, kept = each.equal(updates, gather(y, indices)), each.equal(old, y)
        share = dy / self._counted(indices, won, kept)
        return where(won, gather(share, indices), 0), where(kept, share, 0)

    def _product_gradient(self, dy: Value, indices: Value, updates: Value, old: Value) -> tuple[Value, Value]:
        """The product of the other factors. Zeros are counted rather than multiplied, so none is divided by."""
        gather = Gather(self.axis)
        zeros = self._counted(indices, each.equal(updates, 0), each.equal(old, 0))
        scaled = dy * self(indices, *(where(each.equal(x, 0), 1, x) for x in (updates, old)))

        def of(x: Value, product: Value, count: Value) -> Value:
            zero = each.equal(x, 0)
            return where(each.equal(count, zero), product / where(zero, 1, x), 0)

        return of(updates, gather(scaled, indices), gather(zeros, indices)), of(old, scaled, zeros)


@dataclass(frozen=True)
class ScatterRows(Scheduled):
    """`Scatter` along the rows of (planes, rows, columns). Its result has a first axis of parts.

    With `chunk`, each part takes that many rows of the updates; otherwise there is one part.
    """

    rows: Dim
    overwrite: bool
    chunk: int | None
    combine: Elementwise

    def infer(self, indices: TensorType, updates: TensorType, *background: TensorType) -> TensorType:
        planes, count, columns = updates.shape
        return replace(
            updates, shape=(dims.ceildiv(count, self.chunk) if self.chunk else 1, planes, self.rows, columns)
        )

    def work(self, y: Value) -> Dim:
        return 8 * (y.size + y.operands[1].size)  # Traffic with memory, rather than arithmetic.


def positions(shape: Shape, axis: int, dtype: DataType = DataType.INT64) -> Value:
    """0, 1, ... along `axis` of `shape`, with length 1 on the other axes."""
    return reshape(Iota(shape[axis], dtype)(), with_length((1,) * len(shape), axis, shape[axis]))


def checked(indices: Value, extent: Dim, *, from_end: bool = False) -> Value:
    """`indices`, in a run that fails unless all lie within `extent`. With `from_end`, negative ones count back."""
    if not indices.dtype.is_integer:
        raise DataTypeError(f"indices must be integers, but are {indices.type}. Declare or convert them as 'int64'.")
    if not (from_end and indices.dtype.is_signed):
        return CheckRange("index", 0, extent)(indices)
    indices = cast(CheckRange("index", -extent, extent)(indices), DataType.INT64)
    return where(indices < 0, indices + extent, indices)


def take(x: Value, indices: Value, axis: int) -> Value:
    """`x` with `axis` replaced by the axes of `indices`."""
    listed = reshape(indices, with_length((1,) * x.ndim, axis, indices.size))
    return reshape(Gather(axis)(x, listed), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def scatter_add(indices: Value, updates: Value, axis: int, extent: Dim) -> Value:
    """The sum of the `updates` for each of `extent` positions along `axis`, 16-bit floats in float32."""
    return cast(Scatter(axis, extent, False)(indices, cast(updates, working_type(updates.dtype))), updates.dtype)


def scatter_into(
    background: Value, indices: Value, updates: Value, axis: int, *, overwrite: bool, combine: Elementwise = each.add
) -> Value:
    """`background` with `updates`, which have its type, written or combined."""
    wide = (cast(x, working_type(x.dtype)) for x in (updates, background))
    return cast(Scatter(axis, background.shape[axis], overwrite, combine)(indices, *wide), background.dtype)
