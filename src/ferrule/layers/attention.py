"""Attention."""

import math
from collections.abc import Sequence
from typing import Any

from ferrule.core.arguments import flag, number
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError
from ferrule.graph.layer import Layer
from ferrule.graph.operations import Context, operation
from ferrule.graph.tensor import Tensor, apply, tensors
from ferrule.ir import attention
from ferrule.ir.elementwise import cast
from ferrule.ir.leaves import literal
from ferrule.ir.value import Value
from ferrule.ir.views import assume_shape, reshape
from ferrule.layers.sources import floats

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
