"""NumPy's subscripts on tensors."""

from collections.abc import Sequence
from numbers import Integral
from typing import Annotated, Any

from ferrule.core import dims
from ferrule.core.arguments import dim, integer
from ferrule.core.dims import Dim, Symbolic
from ferrule.core.errors import ArgumentError, OutOfRangeError
from ferrule.graph.functions.taking import as_indices
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir.value import Requirement, Value
from ferrule.ir.views import Slice, require, squeeze

Bound = Dim | None
Step = Annotated[int, lambda step, rank: step != 0]


def subscript(x: Tensor, index: Any) -> Tensor:
    items = list(index) if isinstance(index, tuple) else [index]
    spare = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    ellipses = [number for number, item in enumerate(items) if item is Ellipsis] or [len(items)]
    if spare < 0 or len(ellipses) > 1:
        raise OutOfRangeError(f"the subscript {index!r} does not fit a tensor of shape {x.shape}.")
    # Beside an array, an integer counts as one too. Arrays that are not neighbours put their axes first.
    chosen = [
        number for number, item in enumerate(items) if not (item is None or item is Ellipsis or isinstance(item, slice))
    ]
    has_arrays = not all(isinstance(items[number], Integral | Symbolic) for number in chosen)
    items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    if not has_arrays:
        return _sliced(x, items)
    axes = tuple(axis for axis, item in enumerate(items) if not (item is None or isinstance(item, slice)))
    indices = [as_indices(x, items[axis], sum(item is not None for item in items[:axis])) for axis in axes]
    y = _sliced(x, [slice(None) if axis in axes else item for axis, item in enumerate(items)])
    return apply("take", y, *indices, axes=axes, destination=axes[0] if chosen[-1] - chosen[0] < len(chosen) else 0)


def _sliced(x: Tensor, items: Sequence[Any]) -> Tensor:
    y = apply("slice", x, items=tuple(_setting(item) for item in items if item is not None))
    remaining = iter(y.shape)
    shape = [1 if item is None else next(remaining) for item in items if item is None or isinstance(item, slice)]
    return y if len(shape) == y.ndim else y.reshape(shape)


def _setting(item: Any) -> Dim | tuple[Bound, Bound, int]:
    if not isinstance(item, slice):
        return dim("an index", item)
    step = 1 if item.step is None else integer("a slice's step", item.step)
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0.")
    start, stop = (None if end is None else dim("an index", end) for end in (item.start, item.stop))
    return start, stop, step


def _from_start(position: Dim, extent: Dim) -> Dim:
    """`position`, which counts from the end if it is negative."""
    return position + extent * dims.minimum(dims.maximum(-position, 0), 1)


def _range(start: Bound, stop: Bound, step: int, extent: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of a slice, by Python's rules."""
    low, high = (0, extent) if step > 0 else (-1, extent - 1)
    first, last = (
        default if end is None else dims.minimum(dims.maximum(_from_start(end, extent), low), high)
        for end, default in zip((start, stop), (low, high) if step > 0 else (high, low), strict=True)
    )
    span = last - first if step > 0 else first - last
    if step > 0 and dims.is_long(extent) and isinstance(start, int | None) and isinstance(stop, int | None):
        span = _short_span(start or 0, stop, extent) or span
    return first, dims.maximum(dims.ceildiv(span, abs(step)), 0)


def _short_span(start: int, stop: int | None, extent: Dim) -> Dim | None:
    """The span of a slice, unless it is empty, in a formula that names `extent` once; or None if there is none.

    The usual one cancels against its neighbours', but doubles in length with each slice of a slice.
    """
    if stop is None or stop < 0:
        return (extent - start if start >= 0 else dims.minimum(-start, extent)) + (stop or 0)
    return dims.minimum(stop, extent) - start if start >= 0 else None


@operation("slice")
def _slice(context: Context, x: Value, *, items: tuple[Dim | tuple[Bound, Bound, Step], ...]) -> Value:
    """An item for each axis: a position, which drops the axis, or (start, stop, step)."""
    starts, steps, shape, dropped = [], [], [], []
    for axis, (item, extent) in enumerate(zip(items, x.shape, strict=True)):
        if isinstance(item, tuple):
            (start, length), step = _range(*item, extent), item[2]
        else:
            start, length, step = _from_start(item, extent), 1, 1
            message = f"index {item} is outside axis {axis} of shape {x.shape}."
            if dims.at_most(start, -1) or dims.at_most(extent, start):
                raise OutOfRangeError(message)
            x = require(x, [Requirement(start, message), Requirement(extent - 1 - start, message)])
            dropped.append(axis)
        starts.append(start)
        steps.append(step)
        shape.append(length)
    return squeeze(Slice(tuple(starts), tuple(steps), tuple(shape))(x), dropped)
