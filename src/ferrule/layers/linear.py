"""Layers that multiply matrices."""

from typing import Any

from ferrule.core.arguments import flag, integer
from ferrule.graph.initializers import by_fan_in
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir.elementwise import cast
from ferrule.ir.matmul import matmul, swap
from ferrule.ir.value import Value
from ferrule.layers.sources import fixed_length, floats


class FullyConnected(Layer):
    """y = x @ weight.T + bias, taking (..., inputs) to (..., features). `init` sets the weight's first values."""

    def __init__(self, features: int, *, bias: bool = True, init: Any = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"features": integer("features", features, least=1), "bias": flag("bias", bias), "init": init}

    def forward(self, x: Tensor) -> Tensor:
        features, init = self._settings["features"], self._settings["init"]
        inputs = fixed_length(x, -1, "features", "(..., features)")
        weights = [self.parameter("weight", (features, inputs), by_fan_in(inputs) if init is None else init)]
        if self._settings["bias"]:
            weights.append(self.parameter("bias", (features,), by_fan_in(inputs)))
        return apply("fully_connected", x, *weights)


@operation("fully_connected")
def _fully_connected(context: Context, *sources: Value) -> Value:
    dtype, (x, weight, *bias) = floats(*sources)
    return cast(sum(bias, matmul(x, swap(weight))), dtype)
