"""Pooling, over windows or over all the spatial axes."""

from typing import Any

from ferrule.graph.tensor import Tensor, apply
from ferrule.layers.sliding import per_axis
from ferrule.onnx.operators.convolution import geometry
from ferrule.onnx.operators.reduction import norm
from ferrule.onnx.operators.registry import Call, Ints, as_type, operator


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


operator("AveragePool")(lambda call, x, **window: pool(x, "average", **window))
operator("GlobalAveragePool")(lambda call, x: x.mean(_spatial(x), keepdims=True))
operator("GlobalMaxPool")(lambda call, x: x.max(_spatial(x), keepdims=True))
operator("GlobalLpPool")(lambda call, x, *, p=2: as_type(norm(x, _spatial(x), True, p), x.dtype))


@operator("MaxPool")
def _max_pool(call: Call, x: Tensor, *, storage_order: int = 0, **window: Any) -> Tensor:
    return pool(x, "max", **window)
