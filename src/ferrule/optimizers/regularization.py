"""Penalties on weights."""

from ferrule.core.arguments import number
from ferrule.graph.functions.elementary import sign
from ferrule.graph.optimizer import Regularization
from ferrule.graph.tensor import Tensor


class L1(Regularization):
    """Adds scale * sign(w) to each gradient."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale=number("scale", scale, least=0))

    def gradient(self, weight: Tensor) -> Tensor:
        return sign(weight) * float(self._settings["scale"])


class L2(Regularization):
    """Adds scale * w to each gradient, as `weight_decay` does in PyTorch's SGD and Adam."""

    def __init__(self, scale: float) -> None:
        super().__init__(scale=number("scale", scale, least=0))

    def gradient(self, weight: Tensor) -> Tensor:
        return weight * float(self._settings["scale"])
