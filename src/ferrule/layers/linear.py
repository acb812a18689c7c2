"""Layers that multiply matrices."""

from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import flag, integer, number
from ferrule.core.errors import ShapeError
from ferrule.graph.initializers import by_fan_in
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensor, tensors
from ferrule.ir.elementwise import cast
from ferrule.ir.matmul import Gram, matmul, swap
from ferrule.ir.value import Value
from ferrule.ir.views import reshape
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


class MatMul(Layer):
    """alpha * x @ y, taking (..., m, k) and (..., k, n) to (..., m, n). The leading axes broadcast.

    With `transpose_x` or `transpose_y`, that source's last two axes are exchanged first.
    """

    def __init__(
        self, *, alpha: float = 1, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self._settings = {
            "alpha": number("alpha", alpha),
            "transpose_x": flag("transpose_x", transpose_x),
            "transpose_y": flag("transpose_y", transpose_y),
        }

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        x, y = tensors(x, y)
        if min(x.ndim, y.ndim) < 2:
            raise ShapeError(
                f"both inputs need at least two axes, but have {x.shape} and {y.shape}. Use @ for vectors."
            )
        x = x.swapaxes(-1, -2) if self._settings["transpose_x"] else x
        y = y.swapaxes(-1, -2) if self._settings["transpose_y"] else y
        return apply("scaled_matmul", x, y, alpha=self._settings["alpha"])


class GramMatrix(Layer):
    """y[n, c, d] = scale * sum(x[n, c] * x[n, d]), taking (batch, channels, ...) to (batch, channels, channels)."""

    def __init__(self, scale: float = 1, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"scale": number("scale", scale)}

    def forward(self, x: Tensor) -> Tensor:
        if tensor(x).ndim < 3:
            raise ShapeError(f"the input must have shape (batch, channels, length, ...), but has {x.shape}.")
        return apply("gram_matrix", x, **self._settings)


@operation("gram_matrix")
def _gram_matrix(context: Context, x: Value, *, scale: float) -> Value:
    dtype, (x,) = floats(x)
    return cast(Gram()(reshape(x, (*x.shape[:2], dims.product(x.shape[2:])))) * scale, dtype)


@operation("scaled_matmul")
def _scaled_matmul(context: Context, x: Value, y: Value, *, alpha: float) -> Value:
    if alpha == 1:
        return matmul(x, y)
    dtype, (x, y) = floats(x, y)  # A sum that overflows 16 bits may fit once it is scaled.
    return cast(matmul(x, y) * alpha, dtype)
