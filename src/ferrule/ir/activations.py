"""The activations that other formats and libraries know by name."""

import math
from dataclasses import dataclass
from functools import reduce

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.layout import Keep
from ferrule.ir.leaves import literal
from ferrule.ir.value import TensorType, Value

TANH_SLOPE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
# The normal distribution's tail beyond x is e^(-x^2 / 2) * t * TAIL(t), for t = 1 / (1 + TAIL_RATE * x). That is
# cheaper than `erf`, and the slope needs the same exponential. The least-squares fit, highest power first, is
# within 2e-8.
TAIL_RATE = 0.39
TAIL = (0.05357227, -0.25718752, 0.37356383, -0.015432583, 0.19399218, 0.15149179)


@dataclass(frozen=True)
class Gelu(Composite):
    """x * (1 + erf(x / sqrt 2)) / 2, or with `tanh`, x * (1 + tanh(TANH_SLOPE * (x + TANH_CUBIC * x^3))) / 2."""

    tanh: bool

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        return x * _gate(x, self.tanh)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None, ...]:
        return (dy * GeluSlope(self.tanh)(x),)


@dataclass(frozen=True)
class GeluSlope(Composite):
    """The derivative of `Gelu`."""

    tanh: bool

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        # It is worked out beside the result, so it is all that the backward pass has to read.
        return Keep()(self.formula(x))

    def formula(self, x: Value) -> Value:
        gate = _gate(x, self.tanh)
        if self.tanh:
            growth = gate * (1 - gate) * each.fma(x * x, 6 * TANH_SLOPE * TANH_CUBIC, 2 * TANH_SLOPE)
        else:
            growth = _bell(x) * (1 / math.sqrt(2 * math.pi))
        return each.fma(x, growth, gate)


def _gate(x: Value, tanh: bool) -> Value:
    if tanh:  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
        return each.sigmoid(x * each.fma(x * x, 2 * TANH_SLOPE * TANH_CUBIC, 2 * TANH_SLOPE))
    if x.dtype is not DataType.FLOAT32:
        return 0.5 + 0.5 * each.erf(x * math.sqrt(0.5))
    t = 1 / each.fma(each.where(x < 0, -x, x), TAIL_RATE, 1)
    tail = reduce(lambda sum, term: each.fma(sum, t, term), TAIL[1:], literal(TAIL[0], x.dtype)) * t * _bell(x)
    return each.where(x < 0, tail, 1 - tail)


def _bell(x: Value) -> Value:
    return each.exp(x * x * -0.5)


@dataclass(frozen=True)
class Silu(Composite):
    """x * sigmoid(x)."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        return x * each.sigmoid(x)
