"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Unpack

from ferrule.core.arguments import flag, number
from ferrule.core.errors import ArgumentError
from ferrule.graph.optimizer import CommonSettings, LearningRate, Optimizer, Step, Updated
from ferrule.graph.tensor import Tensor


class SGD(Optimizer):
    """Stochastic gradient descent, for a weight w with the gradient g:

        m = momentum * m + g
        w -= learning_rate * m

    With `nesterov`, g + momentum * m takes the place of m in the last line. See `Optimizer` for the common settings.
    """

    def __init__(
        self,
        learning_rate: LearningRate,
        *,
        momentum: float = 0,
        nesterov: bool = False,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(learning_rate, **common)
        self._settings |= {"momentum": number("momentum", momentum, least=0), "nesterov": flag("nesterov", nesterov)}
        if nesterov and not momentum:
            raise ArgumentError("nesterov needs a momentum above 0.")
        self.slots = ("momentum",) if momentum else ()

    def update(self, weight: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], step: Step) -> Updated:
        momentum, direction, new = self._settings["momentum"], gradient, {}
        if momentum:
            new["momentum"] = momentum * slots["momentum"] + gradient
            direction = gradient + momentum * new["momentum"] if self._settings["nesterov"] else new["momentum"]
        return weight - step.learning_rate.astype(weight.dtype) * direction, new
