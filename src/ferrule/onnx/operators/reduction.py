"""Operators that combine the elements along axes."""

from collections.abc import Callable, Mapping

from ferrule.core.arguments import axes_of, axis_of
from ferrule.core.dtypes import DataType, limits
from ferrule.graph.functions import elementary
from ferrule.graph.functions.cumulative import cumprod, cumsum, prod
from ferrule.graph.functions.padding import pad
from ferrule.graph.functions.reducing import logsumexp
from ferrule.graph.functions.shaping import flip, full_like
from ferrule.graph.tensor import Tensor
from ferrule.onnx.operators.activation import widened
from ferrule.onnx.operators.registry import Call, Ints, as_type, operator
from ferrule.onnx.operators.shaping import cut

Reduction = Callable[[Tensor, Ints, bool], Tensor]


def _total(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims=keepdims)


def _mean(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    return (x if x.dtype.is_float else x.astype(DataType.FLOAT64)).mean(axes, keepdims=keepdims)


def _product(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    for axis in sorted(axes, reverse=True):
        x = prod(x, axis, keepdims=keepdims)
    return x


def _extreme(method: Callable[..., Tensor], end: int) -> Reduction:
    """The extreme of nothing is the opposite end of the type's range."""

    def reduction(x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
        if any(x.shape[axis] == 0 for axis in axes):
            return full_like(x.sum(axes, keepdims=keepdims), limits(x.dtype)[end], x.dtype)
        return method(x, axes, keepdims=keepdims)

    return reduction


def root(powers: Tensor, p: float) -> Tensor:
    """The `p`th root. Where it is 0, so is its gradient."""
    empty = powers == 0
    return powers if p == 1 else elementary.where(empty, 0, elementary.where(empty, 1, powers) ** (1 / p))


def norm(x: Tensor, axes: Ints, keepdims: bool, p: float = 2) -> Tensor:
    x = widened(x)
    return root(_total(x * x if p == 2 else abs(x) ** p, axes, keepdims), p)


REDUCTIONS: Mapping[str, Reduction] = {
    "ReduceSum": _total,
    "ReduceMean": _mean,
    "ReduceProd": _product,
    "ReduceMax": _extreme(Tensor.max, 0),
    "ReduceMin": _extreme(Tensor.min, 1),
    "ReduceL1": lambda x, axes, keepdims: _total(abs(x), axes, keepdims),
    "ReduceL2": norm,
    "ReduceSumSquare": lambda x, axes, keepdims: _total(elementary.square(widened(x)), axes, keepdims),
    "ReduceLogSum": lambda x, axes, keepdims: elementary.log(_total(widened(x), axes, keepdims)),
    "ReduceLogSumExp": _extreme(logsumexp, 0),
}


def _reducing(reduction: Reduction) -> Callable[..., Tensor]:
    def function(
        call: Call, x: Tensor, axes: Tensor | Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = call.axes(axes) or (() if noop_with_empty_axes else None)
        return as_type(reduction(x, axes_of(chosen, x.ndim), bool(keepdims)), x.dtype)

    return function


def _locating(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - method(flip(x, axis), axis, keepdims=bool(keepdims))
        return method(x, axis, keepdims=bool(keepdims))

    return function


def _running(accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    def function(call: Call, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        position = axis_of(call.number(axis, "the axis"), x.ndim)
        y = flip(x, position) if reverse else x
        if exclusive:
            widths = [(int(number == position), 0) for number in range(x.ndim)]
            y = cut(pad(y, widths, constant_values=neutral), position, slice(x.shape[position]))
        y = as_type(accumulate(y, position), x.dtype)
        return flip(y, position) if reverse else y

    return function


for _name, _reduction in REDUCTIONS.items():
    operator(_name)(_reducing(_reduction))
operator("ArgMax")(_locating(Tensor.argmax))
operator("ArgMin")(_locating(Tensor.argmin))
operator("CumSum")(_running(cumsum, 0))
operator("CumProd")(_running(cumprod, 1))
