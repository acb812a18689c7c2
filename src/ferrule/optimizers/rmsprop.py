"""RMSProp."""

from collections.abc import Mapping
from typing import Unpack

from ferrule.core.arguments import flag, number
from ferrule.graph.functions.elementary import sqrt
from ferrule.graph.optimizer import CommonSettings, LearningRate, Optimizer, Step, Updated
from ferrule.graph.tensor import Tensor


class RMSProp(Optimizer):
    """RMSProp, for a weight w with the gradient g:

        v = alpha * v + (1 - alpha) * g^2
        m = momentum * m + g / (sqrt(v) + epsilon)
        w -= learning_rate * m

    If `centered`, v - a^2 takes the place of v under the root, where a = alpha * a + (1 - alpha) * g. See `Optimizer`
    for the common settings.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        *,
        alpha: float = 0.99,
        momentum: float = 0,
        epsilon: float = 1e-8,
        centered: bool = False,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(learning_rate, **common)
        self._settings |= {
            "alpha": number("alpha", alpha, least=0, most=1),
            "momentum": number("momentum", momentum, least=0),
            "epsilon": number("epsilon", epsilon, least=0),
            "centered": flag("centered", centered),
        }
        self.slots = ("square", *["mean"] * centered, *["momentum"] * bool(momentum))

    def update(self, weight: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], step: Step) -> Updated:
        alpha, momentum = self._settings["alpha"], self._settings["momentum"]
        spread = alpha * slots["square"] + (1 - alpha) * gradient * gradient
        new = {"square": spread}
        if self._settings["centered"]:
            new["mean"] = alpha * slots["mean"] + (1 - alpha) * gradient
            spread = spread - new["mean"] * new["mean"]
        direction = gradient / (sqrt(spread) + self._settings["epsilon"])
        if momentum:
            new["momentum"] = direction = momentum * slots["momentum"] + direction
        return weight - step.learning_rate.astype(weight.dtype) * direction, new
