"""Activation functions and softmax."""

import math
from collections.abc import Callable, Mapping
from enum import auto
from numbers import Real

from ferrule.core.arguments import Choice, axis_of, integer, number
from ferrule.core.errors import ArgumentError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir import elementwise as each
from ferrule.ir import normalization
from ferrule.ir.activations import Gelu, Silu
from ferrule.ir.elementwise import cast, where
from ferrule.ir.value import Value
from ferrule.layers.sources import floats

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


class ActivationType(Choice):
    """The functions of `Activation`, of an element x and the settings a and b."""

    NONE = auto()
    """x"""
    RELU = auto()
    """x if x > 0, else a * x. By default a = 0"""
    LINEAR = auto()
    """a * x + b. By default a = 1, b = 0"""
    SIGMOID = auto()
    """1 / (1 + e^-x)"""
    HARD_SIGMOID = auto()
    """a * x + b, clamped to 0 and 1; PyTorch's has a = 1/6. By default a = 0.2, b = 0.5"""
    TANH = auto()
    """a * tanh(b * x). By default a = 1, b = 1"""
    ABSOLUTE = auto()
    """abs(x)"""
    SOFT_PLUS = auto()
    """a * ln(1 + e^(b * x)). By default a = 1, b = 1"""
    SOFT_SIGN = auto()
    """x / (1 + abs(x))"""
    ELU = auto()
    """x if x > 0, else a * (e^x - 1). By default a = 1"""
    RELUN = auto()
    """min(x if x > 0 else a * x, b). By default a = 1, b = 1"""
    LOG_SIGMOID = auto()
    """-ln(1 + e^-x)"""
    SELU = auto()
    """1.0507 times `ELU` with a = 1.6733"""
    CELU = auto()
    """x if x > 0, else a * (e^(x / a) - 1). By default a = 1"""
    HARD_SHRINK = auto()
    """x if abs(x) > a, else 0. By default a = 0.5"""
    SOFT_SHRINK = auto()
    """x - a * sign(x) if abs(x) > a, else 0. By default a = 0.5"""
    TANH_SHRINK = auto()
    """x - tanh(x)"""
    THRESHOLD = auto()
    """x if x > a, else b. By default a = 1, b = 1"""
    GELU = auto()
    """x * (1 + erf(x / sqrt(2))) / 2"""
    GELU_TANH = auto()
    """x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2"""
    HARD_SWISH = auto()
    """x * min(max(x + 3, 0), 6) / 6"""
    CLAMP = auto()
    """min(max(x, a), b). By default a = 1, b = 1"""
    SILU = auto()
    """x * sigmoid(x)"""


# Each comparison is written so that NaN takes the branch that passes it on, and a kink has PyTorch's gradient.


def _leaky(x: Value, a: float) -> Value:
    return where(x <= 0, a * x, x) if a else each.relu(x)


def _saturate(x: Value, low: float, high: float) -> Value:
    return where(x <= low, low, where(x >= high, high, x))


def soft_plus(x: Value) -> Value:
    """ln(1 + e^x), without overflow."""
    positive = x > 0
    return where(positive, x, 0) + each.log1p(each.exp(where(positive, -x, x)))


def _elu(x: Value, a: float, width: float = 1) -> Value:
    # The branch that is not taken must stay finite, or its gradient would be 0 times infinity.
    return where(x > 0, x, a * each.expm1(where(x > 0, 0, x) / width))


def _relun(x: Value, a: float, b: float) -> Value:
    y = _leaky(x, a)
    return where(y >= b, b, y)


def _clamp(x: Value, a: float, b: float) -> Value:
    raised = where(x < a, a, x)
    return where(raised > b, b, raised)


FUNCTIONS: Mapping[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    # Each function of x and its settings, and the defaults of those: none, a, or a and b.
    "none": (lambda x: x, ()),
    "relu": (_leaky, (0,)),
    "linear": (lambda x, a, b: a * x + b, (1, 0)),
    "sigmoid": (each.sigmoid, ()),
    "hard_sigmoid": (lambda x, a, b: _saturate(a * x + b, 0, 1), (0.2, 0.5)),
    "tanh": (lambda x, a, b: each.tanh(x) if a == b == 1 else a * each.tanh(b * x), (1, 1)),
    "absolute": (each.absolute, ()),
    "soft_plus": (lambda x, a, b: a * soft_plus(b * x), (1, 1)),
    "soft_sign": (lambda x: x / (1 + abs(x)), ()),
    "elu": (_elu, (1,)),
    "relun": (_relun, (1, 1)),
    "log_sigmoid": (lambda x: -soft_plus(-x), ()),
    "selu": (lambda x: SELU_SCALE * _elu(x, SELU_ALPHA), ()),
    "celu": (lambda x, a: _elu(x, a, a), (1,)),
    "hard_shrink": (lambda x, a: where(abs(x) <= a, 0, x), (0.5,)),
    "soft_shrink": (lambda x, a: where(abs(x) <= a, 0, x - a * each.sign(x)), (0.5,)),
    "tanh_shrink": (lambda x: x - each.tanh(x), ()),
    "threshold": (lambda x, a, b: where(x <= a, b, x), (1, 1)),
    "gelu": (Gelu(tanh=False), ()),
    "gelu_tanh": (Gelu(tanh=True), ()),
    "hard_swish": (lambda x: x * _saturate(x + 3, 0, 6) / 6, ()),
    "clamp": (_clamp, (1, 1)),
    "silu": (Silu(), ()),
}


class Activation(Layer):
    """y = f(x) for each element of any shape, where f is an `ActivationType` or its name.

    Some have settings `a` and `b`: `Activation("relu", 0.01)` is a leaky ReLU, `Activation("relun", 0, 6)` ReLU6.
    """

    def __init__(
        self, type: ActivationType | str, a: float | None = None, b: float | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        kind = ActivationType(type)
        defaults = dict(zip("ab", FUNCTIONS[kind][1], strict=False))
        self._settings = {"type": kind}
        for key, given in {"a": a, "b": b}.items():
            if given is not None and key not in defaults:
                raise ArgumentError(f"the activation {kind.value!r} has no setting {key}.")
            if given is None:
                self._settings[key] = defaults.get(key)
            elif kind is ActivationType.CLAMP and isinstance(given, Real) and math.isinf(given):
                self._settings[key] = float(given)
            else:
                self._settings[key] = number(key, given)
        if kind is ActivationType.CELU and a == 0:
            raise ArgumentError("the activation 'celu' divides by a, which cannot be 0.")

    def forward(self, x: Tensor) -> Tensor:
        return apply("activation", x, **self._settings)


@operation("activation")
def activation(context: Context, x: Value, *, type: str, a: float | None, b: float | None) -> Value:
    dtype, (x,) = floats(x)
    return cast(FUNCTIONS[type][0](x, *(setting for setting in (a, b) if setting is not None)), dtype)


class SoftmaxOperation(Choice):
    """What `Softmax` computes."""

    SOFTMAX = auto()
    LOG_SOFTMAX = auto()


class Softmax(Layer):
    """y = e^x / sum(e^x) along `axis`, in the shape of x; or with `operation="log_softmax"`, its logarithm."""

    def __init__(
        self, *, axis: int = -1, operation: SoftmaxOperation | str = "softmax", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._settings = {"axis": integer("axis", axis), "operation": SoftmaxOperation(operation)}

    def forward(self, x: Tensor) -> Tensor:
        logarithm = self._settings["operation"] is SoftmaxOperation.LOG_SOFTMAX
        return apply("softmax", x, axis=self._settings["axis"], logarithm=logarithm)


@operation("softmax")
def _softmax(context: Context, x: Value, *, axis: int, logarithm: bool) -> Value:
    dtype, (x,) = floats(x)
    kind = normalization.LogSoftmax if logarithm else normalization.Softmax
    return cast(kind(axis_of(axis, x.ndim))(x), dtype)
