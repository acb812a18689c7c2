"""Activation functions, and softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import axis_of
from ferrule.core.dtypes import working_type
from ferrule.graph.functions import elementary
from ferrule.graph.functions.shaping import broadcast_to, ones_like
from ferrule.graph.tensor import Tensor, apply
from ferrule.layers.activation import SELU_ALPHA, SELU_SCALE, Activation
from ferrule.layers.dropout import Dropout
from ferrule.onnx.operators.registry import STANDARD_BODY, Call, as_type, one_of, operator

LARGEST_HALF = 65504


def activate(x: Tensor, type: str, a: float | None = None, b: float | None = None) -> Tensor:
    return Activation(type, a, b).forward(x)


def softmax(x: Tensor, axis: int, *, logarithm: bool = False) -> Tensor:
    return apply("softmax", x, axis=axis_of(axis, x.ndim), logarithm=logarithm)


def widened(x: Tensor) -> Tensor:
    """`x` in the type that a formula of several steps should use, so that it rounds once."""
    return as_type(x, working_type(x.dtype))


operator("Relu")(lambda call, x: activate(x, "relu") if x.dtype.is_float else elementary.maximum(x, 0))
operator("LeakyRelu")(lambda call, x, *, alpha=0.01: activate(x, "relu", alpha))
operator("ThresholdedRelu")(lambda call, x, *, alpha=1.0: elementary.where(x > alpha, x, 0))
operator("PRelu")(lambda call, x, slope: elementary.where(x > 0, x, x * broadcast_to(slope, x.shape)))
operator("Sigmoid")(lambda call, x: activate(x, "sigmoid"))
operator("HardSigmoid")(lambda call, x, *, alpha=0.2, beta=0.5: activate(x, "hard_sigmoid", alpha, beta))
operator("HardSwish")(lambda call, x: activate(x, "hard_swish"))
operator("Softplus")(lambda call, x: activate(x, "soft_plus"))
operator("Softsign")(lambda call, x: activate(x, "soft_sign"))
operator("Elu")(lambda call, x, *, alpha=1.0: activate(x, "elu", alpha))
operator("Celu")(lambda call, x, *, alpha=1.0: activate(x, "celu", alpha))
operator("Selu")(lambda call, x, *, alpha=SELU_ALPHA, gamma=SELU_SCALE: gamma * activate(x, "elu", alpha))


@operator("Gelu")
@operator("Gelu", domain="com.microsoft")
def _gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return activate(x, one_of("approximate", approximate, {"none": "gelu", "tanh": "gelu_tanh"}))


@operator("Swish")
def _swish(call: Call, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return activate(x, "silu") if alpha == 1 else as_type(x * activate(alpha * widened(x), "sigmoid"), x.dtype)


@operator("Shrink")
def _shrink(call: Call, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return as_type(elementary.where(x < -lambd, x + bias, elementary.where(x > lambd, x - bias, 0)), x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, x.ndim)
    places = x.graph.arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))
    return (places == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _register(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name, since=13)
    def along_axis(call: Call, x: Tensor, *, axis: int = -1) -> Any:
        stepwise = call.importer.literal and name == "Softmax" and x.dtype == "float16"
        # The sum in the standard's body overflows on a longer axis.
        return STANDARD_BODY if stepwise and dims.at_most(x.shape[axis], LARGEST_HALF) else function(x, axis)

    @operator(name)
    def from_axis_on(call: Call, x: Tensor, *, axis: int = 1) -> Tensor:
        """Before opset 13, `axis` and all the axes after it count as one."""
        axis = axis_of(axis, x.ndim)
        if axis == x.ndim - 1:
            return function(x, axis)
        return function(x.reshape(*x.shape[:axis], dims.product(x.shape[axis:])), axis).reshape(x.shape)


_register("Softmax", softmax)
_register("LogSoftmax", partial(softmax, logarithm=True))
_register("Hardmax", _hardmax)


@operator("Dropout", repeatable=False)
def _dropout_by_mode(call: Call, x: Tensor, *, ratio: float = 0.5) -> list[Tensor]:
    """Before opset 12, the file leaves the mode to whoever runs it."""
    return _dropped(call, x, ratio, None, "bool" if call.opset >= 10 else x.dtype)


@operator("Dropout", since=12, repeatable=False)
def _dropout(
    call: Call, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int | None = None
) -> list[Tensor]:
    if training is None or not call.number(training, "training_mode"):
        return [x, ones_like(x, "bool")]
    rate = 0.5 if ratio is None else call.number(ratio, "the ratio")
    if not call.importer.literal:
        return _dropped(call, x, rate, seed, "bool")
    kept = call.graph.random_uniform(x.shape) >= rate
    return [elementary.where(kept, x / (1 - rate), 0), kept]


def _dropped(call: Call, x: Tensor, rate: float, seed: int | None, mask_type: str) -> list[Tensor]:
    """The result and its mask, in training mode; in inference mode, `x` and all ones."""
    layer = Dropout(rate, seed=None if seed is None else seed % 2**64)
    if not call.wants(1):
        return [layer.forward(x)]
    factors = layer.forward(ones_like(x))
    return [x * factors, (factors != 0).astype(mask_type)]
