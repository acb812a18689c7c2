"""The graph's operations that ONNX has an operator for, although the IR has no primitive.

A rule takes the node's sources and settings, as its operation does. It gives the results, or None if the operator
does not cover the case, which is then exported as its IR. Gradients always are.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType, Number
from ferrule.ir.elementwise import cast
from ferrule.ir.leaves import constant, literal
from ferrule.ir.parts import Part
from ferrule.ir.value import Value
from ferrule.ir.views import full, reshape
from ferrule.layers.sliding import axis_settings
from ferrule.layers.sources import floats
from ferrule.onnx.exporting.operators import computed, integers, operator, shaped
from ferrule.onnx.exporting.reductions import reduced
from ferrule.onnx.exporting.windows import sliding_attributes
from ferrule.onnx.integer_operators import OPERATORS

Rule = TypeVar("Rule", bound=Callable[..., Value | tuple[Value, ...] | None])
OPERATION_RULES: dict[str, Callable[..., Value | tuple[Value, ...] | None]] = {}


def operation_rule(*names: str) -> Callable[[Rule], Rule]:
    """Register `translate(y, *sources, **settings)`, where `y` is the node's first result.

    Floats come in the type that they are computed in, and the results are converted back.
    """

    def register(translate: Rule) -> Rule:
        OPERATION_RULES.update(dict.fromkeys(names, translate))
        return translate

    return register


def _unary(name: str, x: Value, *others: Value | None, **attributes: Any) -> Value:
    return operator(name, x.type, x, *others, **attributes)


def _clip(x: Value, low: float, high: float) -> Value | None:
    return _unary("Clip", x, literal(low, x.dtype), literal(high, x.dtype)) if low <= high else None


ACTIVATIONS: Mapping[str, Callable[[Value, Any, Any], Value | None]] = {
    "relu": lambda x, a, b: _unary("LeakyRelu", x, alpha=float(a)) if a else None,
    "hard_sigmoid": lambda x, a, b: _unary("HardSigmoid", x, alpha=float(a), beta=float(b)),
    "soft_plus": lambda x, a, b: a * _unary("Softplus", b * x),
    "soft_sign": lambda x, a, b: _unary("Softsign", x),
    "elu": lambda x, a, b: _unary("Elu", x, alpha=float(a)),
    "relun": lambda x, a, b: None if a else _clip(x, 0, b),
    "log_sigmoid": lambda x, a, b: -_unary("Softplus", -x),
    "selu": lambda x, a, b: _unary("Selu", x),
    "celu": lambda x, a, b: _unary("Celu", x, alpha=float(a)) if a > 0 else None,
    "hard_shrink": lambda x, a, b: _unary("Shrink", x, lambd=float(a), bias=0.0) if a >= 0 else None,
    "soft_shrink": lambda x, a, b: _unary("Shrink", x, lambd=float(a), bias=float(a)) if a >= 0 else None,
    "threshold": lambda x, a, b: None if b else _unary("ThresholdedRelu", x, alpha=float(a)),
    "hard_swish": lambda x, a, b: _unary("HardSwish", x),
    "clamp": _clip,
}


@operation_rule("activation")
def _activation(y: Value, x: Value, *, type: str, a: float | None, b: float | None) -> Value | None:
    return ACTIVATIONS[type](x, a, b) if type in ACTIVATIONS and x.dtype is DataType.FLOAT32 else None


@operation_rule("batch_normalization", "tracked_instance_normalization")
def _batch_normalization(y: Value, *sources: Value, epsilon: float, momentum: float) -> Value:
    _, (x, mean, variance, *affine) = floats(*sources)
    gain, bias = affine or (full(mean.shape, start, x.dtype) for start in (1, 0))
    return operator("BatchNormalization", x.type, x, gain, bias, mean, variance, epsilon=float(epsilon))


@operation_rule("pooling")
def _pooling(
    y: Value, x: Value, *, type: str, count_includes_padding: bool, ceil_mode: bool, **window: Any
) -> Value | None:
    axes = axis_settings(x.shape, **window)
    pads = [axis.sides()[side] for side in (0, 1) for axis in axes]
    fixed = all(isinstance(width, int) and width < axis.size for width, axis in zip(pads, axes * 2, strict=True))
    if x.dtype is not DataType.FLOAT32 or not fixed:
        return None
    slides = tuple(axis.slide(ceil_mode=ceil_mode) for axis in axes)
    attributes = sliding_attributes(slides) | {"pads": pads}
    if slides != tuple(axis.slide() for axis in axes):
        attributes["ceil_mode"] = 1
    if type == "average":
        attributes["count_include_pad"] = int(count_includes_padding)
    name = {"max": "MaxPool", "average": "AveragePool", "l2_norm": "LpPool"}[type]
    return operator(name, shaped(x, y.shape), x, **attributes)


@operation_rule("upsample")
def _upsample(y: Value, x: Value, *, size: Any, scale: Any, mode: str, align_corners: bool) -> Value | None:
    """`Resize` finds its samples with floats, so it serves only where rounding cannot pick another element."""
    if x.dtype is not DataType.FLOAT32:
        return None
    spatial, factors = x.ndim - 2, None
    if scale is not None and not align_corners:
        given = scale if isinstance(scale, tuple) else (scale,) * spatial
        factors = np.array([1] * (x.ndim - len(given)) + list(given), np.float64)
    elif all(isinstance(extent, int) for extent in x.shape[2:] + y.shape[2:]):
        factors = np.array([1, 1, *np.divide(y.shape[2:], x.shape[2:])])  # type: ignore[arg-type]
    exact = factors is not None and all(factors * 256 % 1 == 0)
    scales = constant(factors.astype(np.float32)) if factors is not None and exact else None
    if mode == "nearest":
        if factors is None or any(factors % 1):
            return None
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif exact or scale is None or align_corners:
        attributes = {"coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"}
    else:
        return None
    sizes = None if scales else integers(y.shape)
    return operator("Resize", shaped(x, y.shape), x, None, scales, sizes, mode=str(mode), **attributes)


@operation_rule("pad")
def _pad(y: Value, x: Value, *, widths: tuple[tuple[Dim, Dim], ...], mode: str, value: Number) -> Value | None:
    pads = integers(pair[side] for side in (0, 1) for pair in widths)
    return computed("Pad", y.shape, [x], pads, mode="reflect") if mode == "reflect" else None


@operation_rule("reduce")
def _reduce(y: Value, x: Value, *, function: str, axes: tuple[int, ...], keepdims: bool) -> Value | None:
    if not axes or not x.dtype.is_float or x.size == 0:
        return None
    if function in ("argmax", "argmin") and len(axes) == 1:
        return operator(f"Arg{function[3:].title()}", y.type, x, axis=axes[0], keepdims=int(keepdims))
    if function == "mean" and x.dtype is DataType.FLOAT32 and x.ndim > 3 and sorted(axes) == list(range(2, x.ndim)):
        return reshape(operator("GlobalAveragePool", shaped(x, (*x.shape[:2], *[1] * len(axes))), x), y.shape)
    names = {"sum": "ReduceSum", "mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}
    return reduced(names[function], x, axes, keepdims=keepdims) if function in names else None


@operation_rule("running")
def _running(y: Value, x: Value, *, function: str, axis: int) -> Value | None:
    return reduced("ReduceProd", x, [axis]) if function == "prod" and x.dtype.is_float else None


@operation_rule("centred_codes")
def _centred_codes(y: Value, codes: Value, zero_points: Value) -> Value:
    return cast(codes, y.dtype) - cast(zero_points, y.dtype)


@operation_rule("known_as")
def _known_as(y: Value, *sources: Value, present: tuple[bool, ...], **described: Any) -> tuple[Value, ...] | None:
    if described["operator"] not in OPERATORS:
        return None
    count = len(sources) - sum(present)
    results, given = [x.type for x in sources[:count]], iter(sources[count:])
    operands = (next(given) if there else None for there in present)
    node = operator(described["operator"], results, *operands, **dict(described["attributes"]))
    return tuple(Part(index, result)(node) for index, result in enumerate(results)) if count > 1 else (node,)
