"""Limits on gradients."""

from collections.abc import Sequence

from ferrule.core.arguments import number
from ferrule.graph.functions.elementary import maximum, minimum, sqrt
from ferrule.graph.optimizer import Clipping
from ferrule.graph.tensor import Tensor


class ByValue(Clipping):
    """Limits each element of every gradient to the range from `low` to `high`."""

    def __init__(self, low: float = -1, high: float = 1) -> None:
        super().__init__(low=number("low", low), high=number("high", high, least=number("low", low)))

    def clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        return [minimum(maximum(gradient, self._settings["low"]), self._settings["high"]) for gradient in gradients]


class ByNorm(Clipping):
    """g *= min(1, limit / norm(g)) for each parameter's gradient g, by the L2 norm."""

    def __init__(self, limit: float = 1) -> None:
        super().__init__(limit=number("limit", limit, above=0))

    def clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        return [scaled for gradient in gradients for scaled in _scaled_down([gradient], self._settings["limit"])]


class ByGlobalNorm(Clipping):
    """g *= min(1, limit / norm) for every gradient g, by the L2 norm of all of them together.

    `custom_global_norm`, unless it is None or 0, is used in place of the measured norm.
    """

    def __init__(self, limit: float = 1, *, custom_global_norm: float | None = None) -> None:
        custom = None if custom_global_norm is None else number("custom_global_norm", custom_global_norm, least=0)
        super().__init__(limit=number("limit", limit, above=0), custom_global_norm=custom)

    def clip(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        limit, norm = self._settings["limit"], self._settings["custom_global_norm"]
        return (
            [gradient * (limit / max(norm, limit)) for gradient in gradients]
            if norm
            else _scaled_down(gradients, limit)
        )


def _scaled_down(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    first, *others = ((gradient * gradient).sum() for gradient in gradients)
    factor = limit / maximum(sqrt(sum(others, first)), limit)
    return [gradient * factor.astype(gradient.dtype) for gradient in gradients]
