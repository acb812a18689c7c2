"""Softmax and the normalizations."""

from ferrule.core.dtypes import DataType
from ferrule.ir.attention import SoftmaxOrZeros
from ferrule.ir.normalization import GroupNormalize, LogSoftmax, Normalize, RMSNormalize, Softmax
from ferrule.ir.value import Value
from ferrule.ir.views import broadcast, reshape
from ferrule.onnx.exporting.operators import operator
from ferrule.onnx.exporting.translation import rule
from ferrule.passes.simplify import uniform_number


@rule(Softmax, LogSoftmax)
def _softmax(op: Softmax | LogSoftmax, y: Value, x: Value) -> Value | None:
    return None if isinstance(op, SoftmaxOrZeros) else operator(type(op).__name__, y.type, x, axis=op.axis)


def _along(x: Value, axes: tuple[int, ...], *terms: Value) -> list[Value] | None:
    """Each of `terms` with just the lengths of `x` along `axes`, if it varies along no others."""
    if x.dtype is not DataType.FLOAT32:
        return None
    if any(extent != 1 for term in terms for axis, extent in enumerate(term.shape) if axis not in axes):
        return None
    spread = tuple(extent if axis in axes else 1 for axis, extent in enumerate(x.shape))
    return [reshape(broadcast(term, spread), (x.shape[axis] for axis in axes)) for term in terms]


def _are_last(axes: tuple[int, ...], x: Value) -> bool:
    return bool(axes) and axes == tuple(range(axes[0], x.ndim))


@rule(Normalize)
def _normalize(op: Normalize, y: Value, x: Value, gain: Value, bias: Value) -> Value | None:
    if not _are_last(op.axes, x):
        return None
    by_feature = _along(x, op.axes, gain, bias)
    if op.axes[0] == 2 and (x.ndim > 3 or not by_feature) and (by_channel := _along(x, (1,), gain, bias)):
        return operator("InstanceNormalization", y.type, x, *by_channel, epsilon=float(op.epsilon))
    if not by_feature:
        return None
    terms = by_feature[: 1 if uniform_number(bias) == 0 else 2]
    return operator("LayerNormalization", y.type, x, *terms, axis=op.axes[0] - x.ndim, epsilon=float(op.epsilon))


@rule(GroupNormalize)
def _group_normalize(op: GroupNormalize, y: Value, x: Value, gain: Value, bias: Value) -> Value | None:
    if x.ndim < 3 or not (terms := _along(x, (1,), gain, bias)):
        return None
    return operator("GroupNormalization", y.type, x, *terms, num_groups=op.groups, epsilon=float(op.epsilon))


@rule(RMSNormalize)
def _rms_normalize(op: RMSNormalize, y: Value, x: Value, gain: Value) -> Value | None:
    if not (_are_last(op.axes, x) and (terms := _along(x, op.axes, gain))):
        return None
    return operator("RMSNormalization", y.type, x, *terms, axis=op.axes[0] - x.ndim, epsilon=float(op.epsilon))
