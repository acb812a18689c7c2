"""Reading and writing at positions that are data. Negative ones count from the end."""

from ferrule.core.arguments import axis_of
from ferrule.core.errors import ShapeError
from ferrule.graph.functions.elementary import where
from ferrule.graph.functions.taking import take, take_along_axis
from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.registry import Call, only, operator
from ferrule.onnx.operators.shaping import along


@operator("Gather")
def _gather(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if indices.ndim == 0 and indices in call.importer.folder.constants:  # A view, which costs nothing.
        return x[(*[slice(None)] * axis, *call.sizes(indices, "the index"))]
    return take(x, indices, axis)


@operator("GatherElements")
def _gather_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    reached = (
        slice(None if number == axis or have == want else want)
        for number, (have, want) in enumerate(zip(x.shape, indices.shape, strict=True))
    )
    return take_along_axis(x[tuple(reached)], indices, axis)


@operator("GatherND")
def _gather_nd(call: Call, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = indices.shape[-1]
    if not isinstance(depth, int) or not 1 <= depth <= x.ndim - batch_dims:
        raise ShapeError(f"indices of shape {indices.shape} do not fit the axes of {x.shape}.")
    batches = [along(call.graph.arange(indices.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return x[(*batches, *(indices[..., number] for number in range(depth)))]


@operator("OneHot")
def _one_hot(call: Call, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    """An index outside the depth gives no hot element. Negative ones count from the end since opset 11."""
    count = only(call.sizes(depth.astype("int64"), "the depth"), "the depth")
    axis = axis_of(axis, indices.ndim + 1)
    chosen = indices.astype("int64").reshape(*indices.shape[:axis], 1, *indices.shape[axis:])
    chosen = where(chosen < 0, chosen + count, chosen) if call.opset >= 11 else chosen
    return where(chosen == along(call.graph.arange(count), axis, chosen.ndim), values[1], values[0])


@operator("ReverseSequence")
def _reverse_sequence(call: Call, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps = along(call.graph.arange(x.shape[time_axis]), time_axis, x.ndim)
    limits = along(lengths, batch_axis, x.ndim)
    sources = where(steps < limits, limits - 1 - steps, steps)
    return take_along_axis(x, sources, time_axis)
