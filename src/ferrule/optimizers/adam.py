"""Adam, and its variant with decoupled weight decay."""

from collections.abc import Mapping
from typing import Unpack

from ferrule.core.arguments import flag, number
from ferrule.graph.functions.elementary import maximum, sqrt
from ferrule.graph.optimizer import CommonSettings, LearningRate, Optimizer, Step, Updated
from ferrule.graph.tensor import Tensor


class Adam(Optimizer):
    """Adam, for a weight w with the gradient g at step t:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        w -= learning_rate * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon)

    With `amsgrad`, the largest v so far takes the place of v in the last line. See `Optimizer` for the common settings.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(learning_rate, **common)
        self._settings |= {
            "beta1": number("beta1", beta1, least=0, below=1),
            "beta2": number("beta2", beta2, least=0, below=1),
            "epsilon": number("epsilon", epsilon, least=0),
            "amsgrad": flag("amsgrad", amsgrad),
        }
        self.slots = ("mean", "square", "largest_square") if amsgrad else ("mean", "square")

    def update(self, weight: Tensor, gradient: Tensor, slots: Mapping[str, Tensor], step: Step) -> Updated:
        beta1, beta2 = self._settings["beta1"], self._settings["beta2"]
        mean = beta1 * slots["mean"] + (1 - beta1) * gradient
        square = beta2 * slots["square"] + (1 - beta2) * gradient * gradient
        new = {"mean": mean, "square": square}
        if self._settings["amsgrad"]:
            new["largest_square"] = square = maximum(slots["largest_square"], square)
        # The correction of v moves into the two scalars, which leaves one root and one division per element.
        correction = sqrt(1 - beta2**step.count)
        size = (step.learning_rate * correction / (1 - beta1**step.count)).astype(weight.dtype)
        epsilon = (self._settings["epsilon"] * correction).astype(weight.dtype)
        return weight - size * mean / (sqrt(square) + epsilon), new


class AdamW(Adam):
    """w *= 1 - learning_rate * weight_decay, and then `Adam`."""

    def __init__(
        self,
        learning_rate: LearningRate = 1e-3,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        amsgrad: bool = False,
        weight_decay: float = 0.01,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(learning_rate, beta1=beta1, beta2=beta2, epsilon=epsilon, amsgrad=amsgrad, **common)
        self._settings["weight_decay"] = self._decoupled_decay = number("weight_decay", weight_decay, least=0)
