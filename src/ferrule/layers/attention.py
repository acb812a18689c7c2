"""Attention, and the rotary embedding of positions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ferrule.core.arguments import flag, number
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir import attention
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import cast
from ferrule.ir.leaves import constant, literal
from ferrule.ir.rotary import Rotate, paired
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, broadcast, reshape
from ferrule.layers.sources import fixed_length, floats

FORM = "(batch, heads, length, size)"


class Attention(Layer):
    """softmax(scale * q @ k.T + mask) @ v, for tensors of shape (batch, heads, length, size).

    `k` and `v` may have fewer heads than `q`, each serving that many neighbouring queries' heads. `scale` is
    1 / sqrt(size) by default. A Boolean `mask` is true where a query may attend, and a float one is added to the
    scores; it broadcasts to (batch, heads, queries, keys). A query that may attend to nothing gives zeros.

    With `causal`, query i sees keys up to `offset` + i. `offset` may be an integer tensor, and keys that no query
    sees may hold anything, as the rest of a cache does. Memory grows with the length, not with its square.
    """

    def __init__(self, *, causal: bool = False, scale: float | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        self._settings = {"causal": flag("causal", causal), "scale": None if scale is None else number("scale", scale)}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *, mask: Any = None, offset: Any = None) -> Tensor:
        if offset is not None and not self._settings["causal"]:
            raise ArgumentError("offset only has an effect with causal=True.")
        sources = tensors(q, k, v, 0 if offset is None else offset, *([] if mask is None else [mask]))
        return apply("attention", *sources, **self._settings)


@operation("attention")
def _attention(
    context: Context, q: Value, k: Value, v: Value, offset: Value, *masks: Value, causal: bool, scale: float | None
) -> Value:
    dtype, (q, k, v) = floats(q, k, v)
    message = (
        f"q {q.shape}, k {k.shape} and v {v.shape} must be {FORM}, with one batch; q and k of one size; "
        "and k and v of one length and number of heads."
    )
    if any(x.ndim != 4 for x in (q, k, v)):
        raise ShapeError(message)
    k = assume_shape(k, (q.shape[0], *k.shape[1:3], q.shape[3]), message)
    v = assume_shape(v, (*k.shape[:3], v.shape[3]), message)
    if k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        raise ShapeError(
            f"the {q.shape[1]} heads of q {q.shape} must be a multiple of the {k.shape[1]} of k {k.shape}."
        )
    if not offset.dtype.is_integer or offset.size != 1:
        raise DataTypeError(f"offset must be one integer, but is {offset.type}.")
    checked = [checked_mask("mask", mask, (*q.shape[:3], k.shape[2])) for mask in masks]
    return cast(attend(q, k, v, checked, causal=causal, scale=scale, offset=reshape(offset, ())), dtype)


def checked_mask(name: str, mask: Value, scores: Shape) -> Value:
    """`mask` with the rank of `scores`, and for each axis either its length or 1."""
    if not (mask.dtype.is_float or mask.dtype is DataType.BOOL):
        raise DataTypeError(f"{name} must be Booleans, true to attend, or floats to add, but is {mask.type}.")
    message = f"{name} has shape {mask.shape}, which does not broadcast to (batch, heads, queries, keys) = {scores}."
    mask = reshape(mask, (1,) * (len(scores) - mask.ndim) + mask.shape)
    return assume_shape(
        mask, tuple(1 if have == 1 else want for have, want in zip(mask.shape, scores, strict=False)), message
    )


def attend(
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value],
    *,
    causal: bool,
    scale: float | None = None,
    offset: Value | None = None,
    unmasked: int = 0,
    dropout: float = 0,
    random_key: Value | None = None,
) -> Value:
    """Attention on checked operands of rank 4. See `ir.attention.Attention` for the settings."""
    if scale is None:
        if not isinstance(q.shape[3], int):
            raise ShapeError(f"q has shape {q.shape}, whose last axis is named. Fix its length, or give a scale.")
        scale = 1 / math.sqrt(max(q.shape[3], 1))
    heads = k.shape[1], q.shape[1] // k.shape[1]

    def grouped(x: Value) -> Value:
        return reshape(x, (x.shape[0], *((1, 1) if x.shape[1] == 1 else heads), *x.shape[2:]))

    masks = [grouped(mask if mask.dtype is DataType.BOOL else cast(mask, q.dtype)) for mask in masks]
    scalars = cast(offset or literal(0, DataType.INT64), DataType.INT64), random_key or literal(0, DataType.UINT64)
    y = attention.Attention(scale, causal, unmasked, dropout)(grouped(q), k, v, *scalars, *masks)
    return reshape(y, (*q.shape[:3], v.shape[3]))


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
