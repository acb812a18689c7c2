"""Gathering and scattering."""

from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.checks import CheckRange
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.indexing import Gather, Scatter, positions
from ferrule.ir.joining import with_length
from ferrule.ir.updating import UpdateSlice
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Reshape, broadcast, full, reshape
from ferrule.onnx.exporting.operators import operator, shaped
from ferrule.onnx.exporting.translation import rule


def _checked(indices: Value, extent: Dim) -> Value | None:
    """If a run fails unless `indices` lie within `extent`: them as they were given. ONNX too refuses such indices,
    and counts negative ones from the end."""
    views = []
    while isinstance(indices.op, Reshape | Broadcast | Cast):
        views.append(indices.op)
        (indices,) = indices.operands
    if indices.op is each.where and indices.operands[1].op is each.add:  # How `checked` counts from the end.
        given = indices.operands[2]
        check = given.operands[0] if isinstance(given.op, Cast) else given
        found = check.op == CheckRange("index", -extent, extent) and indices.operands[1].operands[0] is given
        indices = given
    else:
        found = indices.op == CheckRange("index", 0, extent)
    for view in reversed(views):
        indices = view(indices)
    return indices if found else None


def _within(indices: Value, extent: Dim) -> Value:
    """`indices` as ONNX takes them. Those that nothing checks may be out of range, and are clamped as in Ferrule."""
    given = _checked(indices, extent)
    if given is None:
        return each.maximum(each.minimum(cast(indices, DataType.INT64), extent - 1), 0)
    return given if given.dtype is DataType.INT32 else cast(given, DataType.INT64)


def taken(x: Value, indices: Value, axis: int) -> Value:
    """`x` with `axis` replaced by the axes of `indices`, which are in range."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return operator("Gather", shaped(x, shape), x, indices, axis=axis)


REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@rule(Gather)
def _gather(op: Gather, y: Value, x: Value, indices: Value) -> Value:
    indices = _within(indices, x.shape[op.axis])
    if any(extent != 1 for axis, extent in enumerate(indices.shape) if axis != op.axis):
        return operator("GatherElements", y.type, x, broadcast(indices, y.shape), axis=op.axis)
    # The result is about to get the shape that the indices had, so they are given that again.
    listed = indices.operands[0] if isinstance(indices.op, Reshape) else reshape(indices, [indices.size])
    return reshape(taken(x, listed, op.axis), y.shape)


@rule(Scatter)
def _scatter(op: Scatter, y: Value, indices: Value, updates: Value, *background: Value) -> Value:
    start = background[0] if background else full(y.shape, 0, y.dtype)
    indices = _within(indices, op.extent)
    if op.overwrite:  # ONNX does not say which of several updates stays, so all of them are made the last one.
        numbers = broadcast(positions(indices.shape, op.axis), indices.shape)
        zeros = full(with_length(indices.shape, op.axis, op.extent), 0, DataType.INT64)
        last = operator("ScatterElements", zeros.type, zeros, indices, numbers, axis=op.axis, reduction="max")
        winners = operator("GatherElements", numbers.type, last, indices, axis=op.axis)
        updates = operator("GatherElements", updates.type, updates, broadcast(winners, updates.shape), axis=op.axis)
    places, reduction = broadcast(indices, updates.shape), None if op.overwrite else REDUCTIONS[op.combine.name]
    return operator("ScatterElements", y.type, start, places, updates, axis=op.axis, reduction=reduction)


@rule(UpdateSlice)
def _update_slice(op: UpdateSlice, y: Value, x: Value, new: Value, start: Value) -> Value:
    places = broadcast(positions(new.shape, op.axis) + start, new.shape)
    return operator("ScatterElements", y.type, x, places, new, axis=op.axis)
