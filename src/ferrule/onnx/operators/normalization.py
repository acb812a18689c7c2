"""Normalizations. They compute in at least float32, even where `stash_type` allows less."""

from ferrule.core import dims
from ferrule.core.arguments import axis_of, integer
from ferrule.core.dtypes import working_type
from ferrule.core.errors import ShapeError, UnsupportedError
from ferrule.graph.functions.elementary import sqrt, square, where
from ferrule.graph.functions.padding import pad
from ferrule.graph.functions.shaping import broadcast_to, repeat
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.element_types import data_type
from ferrule.onnx.operators.activation import widened
from ferrule.onnx.operators.reduction import norm
from ferrule.onnx.operators.registry import Call, as_type, one_of, operator
from ferrule.onnx.operators.shaping import along, cut

MOST_CHANNELS = 4096  # In a window of `LRN`, which takes a node for each.


def _check_stash_type(x: Tensor, stash_type: int) -> None:
    if data_type(stash_type).itemsize > working_type(x.dtype).itemsize:
        raise UnsupportedError(f"stash_type asks for more precision than {x.dtype} is normalized in. Cast the input.")


@operator("BatchNormalization", repeatable=False)
def _batch_normalization(
    call: Call,
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Tensor]:
    """Running statistics start frozen, unless the node was exported in training mode."""
    one_of("spatial", spatial, {1: None})
    training = bool(training_mode) or (call.opset < 14 and len(call.wanted) > 1)
    literal = training and (any(call.wanted[1:]) or call.importer.literal)
    if isinstance(mean, Parameter) and isinstance(variance, Parameter) and not literal:
        for statistic in (mean, variance):
            statistic._weight.statistic, statistic._weight.frozen, statistic._weight.literal = True, not training, False
        y = apply("batch_normalization", x, mean, variance, gain, bias, epsilon=epsilon, momentum=1 - momentum)
        return [as_type(y, x.dtype)]
    others, wide = (0, *range(2, x.ndim)), widened(x)
    moments = (wide.mean(others), wide.var(others)) if training else (widened(mean), widened(variance))
    y = (wide - along(moments[0], 1, x.ndim)) * along(gain / sqrt(moments[1] + epsilon), 1, x.ndim)
    moved = (
        as_type(old * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((mean, variance), moments, strict=True)
    )
    return [as_type(y + along(bias, 1, x.ndim), x.dtype), *(moved if training else ())]


@operator("InstanceNormalization")
def _instance_normalization(call: Call, x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    if dims.product(x.shape[2:]) == 1:  # The layer refuses this, as PyTorch does.
        return x - x + along(bias, 1, x.ndim)
    return apply("instance_normalization", x, gain, bias, epsilon=epsilon)


@operator("GroupNormalization")
def _group_normalization(
    call: Call, x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    """Before opset 21, the gain and the bias have an element for each group rather than for each channel."""
    _check_stash_type(x, stash_type)
    if x.shape[1] % integer("num_groups", num_groups, least=1) != 0:
        raise ShapeError(f"{num_groups} groups cannot share the channels of input {x.shape} evenly.")
    if call.opset < 21 and gain.shape == (num_groups,):
        gain, bias = (repeat(term, x.shape[1] // num_groups) for term in (gain, bias))
    return apply("group_normalization", x, gain, bias, groups=num_groups, epsilon=epsilon)


@operator("LayerNormalization")
def _layer_normalization(
    call: Call,
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    _check_stash_type(x, stash_type)
    axis = axis_of(axis, x.ndim)
    axes, shape = tuple(range(axis, x.ndim)), x.shape[axis:]
    affine = [gain, call.constant(0, x.dtype) if bias is None else bias]
    if all(term.ndim <= len(shape) for term in affine):
        affine = [term if term.shape == shape else broadcast_to(term, shape) for term in affine]
        y = apply("layer_normalization", x, *affine, axis=axis, epsilon=epsilon)
    else:
        y = apply("layer_normalization", x, axis=axis, epsilon=epsilon) * affine[0] + affine[1]
    if not any(call.wanted[1:]):
        return [y]
    moments = widened(x).mean(axes, keepdims=True), 1 / sqrt(widened(x).var(axes, keepdims=True) + epsilon)
    return [y, *(as_type(moment, data_type(stash_type)) for moment in moments)]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(
    call: Call, x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    _check_stash_type(x, stash_type)
    axes = tuple(range(axis_of(axis, x.ndim), x.ndim))
    if len(axes) == 1 and gain.shape == x.shape[-1:]:
        return as_type(apply("rms_normalization", x, gain, epsilon=epsilon), gain.dtype)
    return as_type(x / sqrt(square(widened(x)).mean(axes, keepdims=True) + epsilon) * gain, gain.dtype)


@operator("LpNormalization")
def _lp_normalization(call: Call, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = norm(x, (axis,), True, p)
    return as_type(x / where(length == 0, 1, length), x.dtype)


@operator("LRN")
def _local_response(
    call: Call, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    reach = integer("size", size, least=1, most=MOST_CHANNELS) - 1
    squares = pad(square(widened(x)), [(0, 0), (reach // 2, reach - reach // 2), *[(0, 0)] * (x.ndim - 2)])
    first, *others = (cut(squares, 1, slice(start, start + x.shape[1])) for start in range(size))
    return as_type(x / (bias + alpha / size * sum(others, first)) ** beta, x.dtype)
