"""Dropout."""

from ferrule.core.arguments import integer, number
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.setting_types import Rate
from ferrule.graph.tensor import Tensor, apply
from ferrule.ir import random
from ferrule.ir.elementwise import cast, where
from ferrule.ir.leaves import literal
from ferrule.ir.value import Value
from ferrule.layers.sources import floats


class Dropout(Layer):
    """In training mode, zeroes each element of any shape with chance `rate` and divides the rest by 1 - rate.

    Masks are fresh in every run and the same on every device. They derive from `seed`, or else from the graph's.
    """

    def __init__(self, rate: float, *, seed: int | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {
            "rate": number("rate", rate, least=0, below=1),
            "seed": None if seed is None else integer("seed", seed, least=0) % 2**64,
        }

    def forward(self, x: Tensor) -> Tensor:
        return apply("dropout", x, **self._settings)


@operation("dropout")
def dropout(context: Context, x: Value, *, rate: Rate, seed: int | None = None) -> Value:
    dtype, (wide,) = floats(x)
    if not (context.training and rate):
        return x
    dropped = random.bernoulli(context.random_key(seed), x.shape, rate)
    return cast(wide * where(dropped, 0, literal(1 / (1 - rate), wide.dtype)), dtype)
