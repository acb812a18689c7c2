"""Pooling, over windows or over all the spatial axes."""

import math
from typing import Any

from ferrule.core import dims
from ferrule.core.errors import UnsupportedError
from ferrule.graph.functions.elementary import isnan, square
from ferrule.graph.functions.shaping import broadcast_to, ones_like
from ferrule.graph.functions.taking import take_along_axis
from ferrule.graph.tensor import Tensor, apply
from ferrule.layers.sliding import AxisSettings, per_axis
from ferrule.onnx.operators.activation import widened
from ferrule.onnx.operators.convolution import axes_of_window, geometry
from ferrule.onnx.operators.reduction import norm, root
from ferrule.onnx.operators.registry import Call, Ints, as_type, operator
from ferrule.onnx.operators.scatter import scatter
from ferrule.onnx.operators.shaping import along


def pool(
    x: Tensor, type: str, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    return apply(
        "pooling",
        x,
        type=type,
        kernel_size=per_axis("kernel_shape", kernel_shape),
        count_includes_padding=bool(count_include_pad),
        ceil_mode=bool(ceil_mode) and window.get("auto_pad") not in ("SAME_UPPER", "SAME_LOWER"),
        **geometry(x.shape, kernel_shape, **window),
    )


def _spatial(x: Tensor) -> Ints:
    return tuple(range(2, x.ndim))


operator("GlobalAveragePool")(lambda call, x: x.mean(_spatial(x), keepdims=True))
operator("GlobalMaxPool")(lambda call, x: x.max(_spatial(x), keepdims=True))
operator("GlobalLpPool")(lambda call, x, *, p=2: as_type(norm(x, _spatial(x), True, p), x.dtype))


@operator("AveragePool")
def _average_pool(
    call: Call, x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Tensor:
    """What a last window reaches beyond the padding never counts, as in ONNX Runtime and PyTorch."""
    for axis in axes_of_window(x.shape, kernel_shape, **window) if ceil_mode and count_include_pad else ():
        if axis.dilation > 1 and axis.slide(ceil_mode=True) != axis.slide():
            raise UnsupportedError(
                "with dilations, ceil_mode and count_include_pad, ONNX Runtime and the standard's tests disagree on "
                "what the last window is divided by."
            )
    return pool(
        x, "average", kernel_shape=kernel_shape, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window
    )


@operator("MaxPool")
def _max_pool(
    call: Call, x: Tensor, *, kernel_shape: Ints, ceil_mode: int = 0, storage_order: int = 0, **window: Any
) -> list[Tensor]:
    y = pool(x, "max", kernel_shape=kernel_shape, ceil_mode=ceil_mode, **window)
    if not call.wants(1):
        return [y]
    return [y, _winners(call, x, y, bool(storage_order), axes_of_window(x.shape, kernel_shape, **window))]


def _winners(call: Call, x: Tensor, y: Tensor, column_major: bool, axes: list[AxisSettings]) -> Tensor:
    """The position in the flattened `x` of the first maximum of each window."""
    rank, taps, inside = len(axes), [], call.constant(True, "bool")
    for number, axis in enumerate(axes):
        starts = along(call.graph.arange(y.shape[2 + number]) * axis.stride - axis.sides()[0], number, 2 * rank)
        places = starts + along(call.graph.arange(axis.size) * axis.dilation, rank + number, 2 * rank)
        inside = inside & (places >= 0) & (places < axis.extent)
        taps.append(places.clip(0, axis.extent - 1))
    windows = x[(slice(None), slice(None), *taps)]
    wins = inside & ((windows == y.reshape(*y.shape, *[1] * rank)) | isnan(windows))
    numbers = call.graph.arange(x.size)
    if column_major:
        numbers = numbers.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    candidates = numbers.reshape(x.shape)[(slice(None), slice(None), *taps)].reshape(
        *y.shape, math.prod(a.size for a in axes)
    )
    first = wins.reshape(candidates.shape).argmax(-1, keepdims=True)
    return take_along_axis(candidates, first, -1).reshape(y.shape)


@operator("LpPool")
def _lp_pool(call: Call, x: Tensor, *, p: int = 2, kernel_shape: Ints, **window: Any) -> Tensor:
    if p == 2:
        return pool(x, "l2_norm", kernel_shape=kernel_shape, **window)
    # The square of the norm of ones counts the taps that each average is over.
    powers = pool(abs(widened(x)) ** p, "average", kernel_shape=kernel_shape, **window)
    counts = square(pool(ones_like(x[:1, :1], powers.dtype), "l2_norm", kernel_shape=kernel_shape, **window))
    return as_type(root(powers * counts, p), x.dtype)


@operator("MaxUnpool")
def _max_unpool(
    call: Call, x: Tensor, indices: Tensor, shape: Tensor | None = None, *, kernel_shape: Ints, **window: Any
) -> Tensor:
    axes = axes_of_window(x.shape, kernel_shape, **window)
    natural = (*x.shape[:2], *((a.extent - 1) * a.stride + a.reach - sum(a.sides()) for a in axes))
    wanted = natural if shape is None else tuple(call.sizes(shape, "the shape"))
    zeros = broadcast_to(call.constant(0, x.dtype), dims.product(wanted))
    return scatter(zeros, indices.flatten(), x.flatten(), 0).reshape(wanted)
