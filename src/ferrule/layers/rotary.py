"""The rotary embedding of positions."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ferrule.core.arguments import flag, number
from ferrule.core.errors import DataTypeError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast
from ferrule.ir.leaves import constant
from ferrule.ir.rotary import Rotate, paired
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, broadcast, reshape
from ferrule.layers.attention import FORM
from ferrule.layers.sources import fixed_length, floats


class RotaryEmbedding(Layer):
    """Turns pair i of the features of x, (batch, heads, length, size), by the angle position * base^(-2i / size).

    Feature i pairs with i + size / 2; if `interleaved`, 2i pairs with 2i + 1. `positions` has shape (length,) or
    (batch, length), and by default counts from 0. `stretch`, for models with a lengthened context, has a number for
    each pair that divides its angle.
    """

    def __init__(
        self,
        *,
        base: float = 10000,
        interleaved: bool = False,
        stretch: Iterable[float] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self._settings = {"base": number("base", base, above=0), "interleaved": flag("interleaved", interleaved)}
        if stretch is not None:
            if not isinstance(stretch, Iterable):
                raise DataTypeError(f"stretch must have a number for each pair of features, but is {stretch!r}.")
            self._settings |= {"stretch": tuple(number("stretch", factor, above=0) for factor in stretch)}

    def forward(self, x: Tensor, positions: Any = None) -> Tensor:
        if fixed_length(x, -1, "features", FORM, least_rank=2) % 2:
            raise ShapeError(f"the input has shape {x.shape}, whose features cannot be paired. Use an even size.")
        sources = tensors(x, x.graph.arange(x.shape[-2]) if positions is None else positions)
        return apply("rotary_embedding", *sources, **self._settings)


@operation("rotary_embedding")
def _rotary_embedding(
    context: Context,
    x: Value,
    positions: Value,
    *,
    base: float,
    interleaved: bool,
    stretch: tuple[float, ...] | None = None,
) -> Value:
    dtype, (x,) = floats(x)
    length, size = x.shape[-2:]
    assert isinstance(size, int)
    message = (
        f"positions must have shape (length,) or (batch, length) for an input {x.shape}, but have {positions.shape}."
    )
    if not 1 <= positions.ndim <= min(x.ndim - 1, 2):
        raise ShapeError(message)
    batch = () if positions.ndim == 1 else (1 if positions.shape[0] == 1 else x.shape[0],)
    positions = assume_shape(positions, (*batch, length), message)
    positions = reshape(positions, (*batch, *[1] * (x.ndim - 2 - len(batch)), length, 1, 1))
    if stretch is not None and len(stretch) != size // 2:
        raise ShapeError(f"stretch has {len(stretch)} numbers, but an input {x.shape} has {size // 2} pairs.")
    speeds = (base ** (-np.arange(0, size, 2) / size) / np.asarray(stretch or 1)).astype(x.dtype.numpy)
    angles = cast(positions, x.dtype) * reshape(constant(speeds), paired(size // 2, 1, interleaved))
    return cast(_rotated(x, each.cos(angles), each.sin(angles), interleaved), dtype)


@operation("rotation")
def _rotation(context: Context, *sources: Value, interleaved: bool) -> Value:
    """Turns the pairs of the first source by the cosines and sines in the others, which have one for each pair."""
    dtype, (x, *tables) = floats(*sources)
    half = x.shape[-1] // 2
    tables = [broadcast(table, (*x.shape[:-1], half)) for table in tables]
    cos, sin = (reshape(table, (*table.shape[:-1], *paired(half, 1, interleaved))) for table in tables)
    return cast(_rotated(x, cos, sin, interleaved), dtype)


def _rotated(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    pairs = reshape(x, (*x.shape[:-1], *paired(x.shape[-1] // 2, 2, interleaved)))
    return reshape(Rotate(interleaved)(pairs, cos, sin), x.shape)
