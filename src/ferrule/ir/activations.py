"""The activations that other formats and libraries know by name."""

import math
from dataclasses import dataclass

from ferrule.ir import elementwise as each
from ferrule.ir.composite import Composite
from ferrule.ir.value import TensorType, Value

TANH_SLOPE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@dataclass(frozen=True)
class Gelu(Composite):
    """x * (1 + erf(x / sqrt 2)) / 2, or with `tanh`, x * (1 + tanh(TANH_SLOPE * (x + TANH_CUBIC * x^3))) / 2."""

    tanh: bool

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        if self.tanh:  # (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper.
            return x * each.sigmoid(x * (2 * TANH_SLOPE + 2 * TANH_SLOPE * TANH_CUBIC * (x * x)))
        return x * (0.5 + 0.5 * each.erf(x * math.sqrt(0.5)))


@dataclass(frozen=True)
class Silu(Composite):
    """x * sigmoid(x)."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def decompose(self, x: Value) -> Value:
        return x * each.sigmoid(x)
