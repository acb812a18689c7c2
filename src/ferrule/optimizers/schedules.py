"""Learning rates that depend on the number of steps done. Any function of that number is a schedule too."""

import math
from collections.abc import Callable

from ferrule.core.arguments import integer, number
from ferrule.core.errors import ArgumentError
from ferrule.graph.optimizer import Savable

__all__ = ["cosine"]


class Cosine(Savable):
    def __init__(self, peak: float, steps: int, warmup: int) -> None:
        super().__init__(
            peak=number("peak", peak, least=0),
            steps=integer("steps", steps, least=1),
            warmup=integer("warmup", warmup, least=0),
        )
        if warmup >= steps:
            raise ArgumentError(f"warmup must be fewer than the {steps} steps, but is {warmup}.")

    def __call__(self, step: int) -> float:
        peak, steps, warmup = (self._settings[name] for name in ("peak", "steps", "warmup"))
        if step < warmup:
            return float(peak * (step + 1) / warmup)
        return float(peak * (1 + math.cos(math.pi * min((step - warmup) / (steps - warmup), 1))) / 2)


def cosine(peak: float, steps: int, warmup: int = 0) -> Callable[[int], float]:
    """Rises evenly to `peak` in `warmup` steps, falls along half a cosine to 0 at `steps`, and stays there."""
    return Cosine(peak, steps, warmup)
