"""Rearranging elements, and tensors of sizes and positions."""

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType, Number, limits
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast, where
from ferrule.ir.indexing import take
from ferrule.ir.joining import Concatenate, with_length
from ferrule.ir.layout import Keep, Recompute, Transient
from ferrule.ir.leaves import Iota, Size, literal, size_of
from ferrule.ir.resampling import Repeat
from ferrule.ir.value import Primitive, Value
from ferrule.ir.views import (
    Broadcast,
    Identity,
    Overlay,
    Reshape,
    Slice,
    Transpose,
    broadcast,
    full,
    reshape,
)
from ferrule.onnx.exporting.elementwise import unbroadcast
from ferrule.onnx.exporting.operators import computed, integers, operator, runnable, shaped
from ferrule.onnx.exporting.translation import rule
from ferrule.passes.simplify import uniform_number

FIRST, LAST = map(int, limits(DataType.INT64))  # Bounds that Slice clamps to the ends of any axis.


@rule(Identity, Keep, Recompute, Transient)
def _note(op: Primitive, y: Value, x: Value) -> Value:
    return x


@rule(Size)
def _size(op: Size, y: Value) -> Value:
    return reshape(integers([op.dim]), ())


@rule(Iota)
def _iota(op: Iota, y: Value) -> Value:
    start, step = literal(0, DataType.INT64), literal(1, DataType.INT64)
    return cast(operator("Range", shaped(start, y.shape), start, size_of(op.length), step), y.dtype)


def _extra_axes(longer: Shape, shorter: Shape) -> list[int] | None:
    """The axes of length 1 without which `longer` is `shorter`, if there are such."""
    extra: list[int] = []
    for axis, extent in enumerate(longer):
        if shorter[axis - len(extra) :][:1] != (extent,):
            extra.append(axis)
    return extra if len(longer) - len(extra) == len(shorter) and all(longer[axis] == 1 for axis in extra) else None


@rule(Reshape)
def _reshape(op: Reshape, y: Value, x: Value) -> Value:
    if axes := _extra_axes(y.shape, x.shape):
        return operator("Unsqueeze", y.type, x, integers(axes))
    if axes := _extra_axes(x.shape, y.shape):
        return operator("Squeeze", y.type, x, integers(axes))
    # A constant shape is neater and faster than a computed one. In it, 0 keeps a length and -1 takes the rest.
    named = [axis for axis, extent in enumerate(y.shape) if not isinstance(extent, int)]
    kept = all(x.shape[axis : axis + 1] == (y.shape[axis],) for axis in named)
    if 0 not in y.shape and (kept or len(named) == 1):
        shape = [extent if isinstance(extent, int) else 0 if kept else -1 for extent in y.shape]
        return operator("Reshape", y.type, x, integers(shape))
    return operator("Reshape", y.type, x, integers(y.shape), allowzero=1)


@rule(Transpose)
def _transpose(op: Transpose, y: Value, x: Value) -> Value:
    return operator("Transpose", y.type, x, perm=op.order)


@rule(Broadcast)
def _broadcast(op: Broadcast, y: Value, x: Value) -> Value:
    shape = (1 if have == want else want for have, want in zip(x.shape, y.shape, strict=True))
    return computed("Expand", y.shape, [unbroadcast(x)], integers(shape))


@rule(Repeat)
def _repeat(op: Repeat, y: Value, x: Value) -> Value:
    head, tail = x.shape[: op.axis + 1], x.shape[op.axis + 1 :]
    return reshape(broadcast(reshape(x, (*head, 1, *tail)), (*head, op.times, *tail)), y.shape)


def _bound(position: Dim, extent: Dim) -> Dim:
    """`position` as Slice takes it: if possible, as a number that counts from either end."""
    if isinstance(position, int):
        return position
    back = position - extent
    return LAST if dims.at_most(0, back) else back if isinstance(back, int) else position


@rule(Slice)
def _slice(op: Slice, y: Value, x: Value) -> Value:
    # A backward slice of a named axis may be empty, which Slice cannot say. So it goes forward, and is then turned.
    rows: list[Shape] = []
    turned: list[Shape] = []
    for axis, (start, step, length, extent) in enumerate(zip(op.starts, op.steps, y.shape, x.shape, strict=True)):
        if step < 0:
            start, step = start + (length - 1) * step, -step
            turned.append((-1, FIRST, axis, -1))
        if (start, step, length) != (0, 1, extent):
            rows.append((_bound(start, extent), _bound(start + length * step, extent), axis, step))
    for table in (rows, turned):
        x = operator("Slice", y.type, x, *map(integers, zip(*table, strict=True))) if table else x
    return x


@rule(Concatenate)
def _concatenate(op: Concatenate, y: Value, *parts: Value) -> Value:
    return operator("Concat", y.type, *(part for part in parts if part.size != 0), axis=op.axis)


@rule(Overlay)
def _overlay(op: Overlay, y: Value, background: Value, x: Value) -> Value:
    if x.size == 0:
        return background
    if (fill := uniform_number(background)) is not None:
        return _placed(op, x, y.shape, fill)
    covered = [have == want and start == 0 for have, want, start in zip(x.shape, y.shape, op.starts, strict=True)]
    inside = full(tuple(1 if whole else n for whole, n in zip(covered, x.shape, strict=True)), True, DataType.BOOL)
    mask = _placed(op, inside, tuple(1 if whole else n for whole, n in zip(covered, y.shape, strict=True)), False)
    return where(mask, _placed(op, x, y.shape, 0), background)


def _placed(op: Overlay, x: Value, shape: Shape, fill: Number) -> Value:
    """`x` where `op` puts it, in a tensor of `shape` that otherwise holds `fill`."""
    before = list(op.starts)
    for axis, (start, step) in enumerate(zip(op.starts, op.steps, strict=True)):
        if step != 1:  # Each position looks up its element, or one more that holds `fill`.
            length = x.shape[axis]
            distance = Iota(shape[axis], DataType.INT64)() - start
            source = distance // step
            hit = each.equal(source * step, distance) & (source >= 0) & (source < length)
            longer = _padded(x, [0] * x.ndim, with_length(x.shape, axis, length + 1), fill)
            x, before[axis] = take(longer, where(hit, source, length), axis), 0
    return _padded(x, before, shape, fill)


def _padded(x: Value, before: list[Dim], shape: Shape, fill: Number) -> Value:
    after = [want - have - start for want, have, start in zip(shape, x.shape, before, strict=True)]
    if not any(before + after):
        return x
    wide = runnable("Pad", x)
    value = literal(fill, wide.dtype) if fill else None
    return cast(operator("Pad", shaped(wide, shape), wide, integers(before + after), value), x.dtype)
