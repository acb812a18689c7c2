"""Writing at positions that are data. Negative ones count from the end."""

from ferrule.core import dims
from ferrule.core.arguments import axis_of
from ferrule.core.dims import Dim
from ferrule.core.errors import ShapeError
from ferrule.graph.functions.elementary import where
from ferrule.graph.functions.shaping import broadcast_to, ones_like
from ferrule.graph.functions.taking import take
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.operators.activation import widened
from ferrule.onnx.operators.registry import Call, as_type, one_of, operator
from ferrule.onnx.operators.shaping import along

REDUCTIONS = {"none": "none", "add": "sum", "mean": "sum", "mul": "product", "max": "max", "min": "min"}


def scatter(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none") -> Tensor:
    """`x` with `updates` at `indices`, which are not negative."""
    settings = {"axis": axis, "reduction": one_of("reduction", reduction, REDUCTIONS)}
    if reduction != "mean":
        return apply("scatter", updates, indices, x, **settings)
    counts = apply("scatter", ones_like(indices, "int64"), indices, ones_like(x, "int64"), **settings)
    wide = x if x.dtype.is_float else x.astype("int64" if x.dtype.is_signed else "uint64")
    sums = apply("scatter", updates, indices, widened(wide), **settings)
    return as_type(sums / counts if x.dtype.is_float else sums // counts.astype(sums.dtype), x.dtype)


@operator("Scatter", "ScatterElements")
def _scatter_elements(
    call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    extent = x.shape[axis_of(axis, x.ndim)]
    return scatter(x, where((indices < 0) & (indices >= -extent), indices + extent, indices), updates, axis, reduction)


@operator("ScatterND")
def _scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    if not isinstance(depth, int) or depth > x.ndim or updates.ndim != indices.ndim - 1 + x.ndim - depth:
        raise ShapeError(f"indices {indices.shape} and updates {updates.shape} do not fit the axes of {x.shape}.")
    count, width = dims.product(indices.shape[:-1]), dims.product(x.shape[depth:])
    rows = call.constant(0, "int64")
    for axis, extent in enumerate(x.shape[:depth]):
        rows = rows * extent + _checked(indices.reshape(count, depth)[:, axis : axis + 1], extent)
    table = x.reshape(dims.product(x.shape[:depth]), width)
    return scatter(table, broadcast_to(rows, (count, width)), updates.reshape(count, width), 0, reduction).reshape(
        x.shape
    )


def _checked(indices: Tensor, extent: Dim) -> Tensor:
    """`indices`, counted from the start, in a run that fails if one lies outside `extent`."""
    return take(indices.graph.arange(extent), indices, 0)


@operator("TensorScatter")
def _tensor_scatter(
    call: Call, cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    places = along(call.graph.arange(update.shape[axis]), axis, update.ndim)
    places = places if starts is None else places + along(starts, 0, update.ndim)
    if one_of("mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[axis]
    return scatter(cache, broadcast_to(places, update.shape), update, axis)
