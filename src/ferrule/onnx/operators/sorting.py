"""The largest or smallest elements, in order. Equal ones keep their order, and NaN counts as the largest."""

from ferrule.core import dims
from ferrule.core.arguments import axis_of
from ferrule.core.dims import Dim
from ferrule.core.dtypes import limits
from ferrule.core.errors import ShapeError
from ferrule.graph.functions.elementary import isnan, where
from ferrule.graph.functions.joining import concatenate
from ferrule.graph.functions.shaping import broadcast_to, moveaxis, ones_like, zeros_like
from ferrule.graph.functions.taking import take_along_axis
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.operators.registry import Call, only, operator
from ferrule.onnx.operators.scatter import scatter

MOST_PICKED = 16  # Up to this many are picked one by one. For more, each element is compared with all the others.


@operator("TopK")
def _top(call: Call, x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Tensor]:
    """The result is in order even without `sorted`, which leaves its order open."""
    count, axis = only(call.sizes(k, "k"), "k") if isinstance(k, Tensor) else k, axis_of(axis, x.ndim)
    if dims.at_most(count, -1) or dims.at_most(x.shape[axis] + 1, count):
        raise ShapeError(f"k is {count}, but axis {axis} of shape {x.shape} has {x.shape[axis]} elements.")
    rows = moveaxis(x.detach(), axis, -1)
    if isinstance(count, int) and 0 < count <= MOST_PICKED:
        order = _picked(rows, count, bool(largest))
    else:
        order = _ranked(rows, count, bool(largest))
    # Nothing but this stops a run in which a named axis is shorter than k.
    shape = (*rows.shape[:-1], dims.minimum(count, x.shape[axis]))
    indices = moveaxis(apply("assume_shape", apply("assume_shape", order, shape=shape), shape=order.shape), -1, axis)
    return [take_along_axis(x, indices, axis), indices]


def _picked(x: Tensor, count: int, largest: bool) -> Tensor:
    places, free, picks = x.graph.arange(x.shape[-1]), ones_like(x, "bool"), []
    for _ in range(count):
        if largest:
            best = where(free, x, limits(x.dtype)[0]).max(-1, keepdims=True)
            winners = free & ((x == best) | isnan(x))
        else:
            numbers = free & ~isnan(x)
            best = where(numbers, x, limits(x.dtype)[1]).min(-1, keepdims=True)
            winners = free & ((x == best) | ~numbers.any(-1, keepdims=True))
        picks.append(winners.argmax(-1, keepdims=True))
        free = free & (places != picks[-1])
    return concatenate(picks, -1)


def _ranked(x: Tensor, count: Dim, largest: bool) -> Tensor:
    places, own, other = x.graph.arange(x.shape[-1]), x[..., None], x[..., None, :]
    above, below = (other, own) if largest else (own, other)
    tied = (own == other) | (isnan(own) & isnan(other))
    ahead = where(tied, places < places[:, None], (above > below) | isnan(above))
    order = scatter(zeros_like(x, "int64"), ahead.sum(-1), broadcast_to(places, x.shape), -1)
    return apply("assume_shape", order[..., :count], shape=(*x.shape[:-1], count))
