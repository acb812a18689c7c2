"""Attention and the rotary embedding."""

from typing import Any

from ferrule.core import dims
from ferrule.core.arguments import integer
from ferrule.core.errors import ShapeError
from ferrule.graph.functions.joining import concatenate
from ferrule.graph.functions.taking import take
from ferrule.graph.tensor import Tensor, apply
from ferrule.onnx.operators.registry import STANDARD_BODY, Call, as_type, given, operator


def _by_head(x: Tensor, heads: int | None, name: str) -> Tensor:
    """(batch, length, heads * size) as (batch, heads, length, size), which it may be already."""
    if x.ndim != 3:
        return x
    count = integer(name, heads, least=1)
    return x.reshape(*x.shape[:2], count, x.shape[2] // count).swapaxes(1, 2)


def _like(y: Tensor, x: Tensor) -> Tensor:
    """The inverse of `_by_head(x)`."""
    return y.swapaxes(1, 2).reshape(y.shape[0], y.shape[2], y.shape[1] * y.shape[3]) if x.ndim == 3 else y


@operator("Attention")
def _attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    softcap: float = 0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    """The common forms are the layer's, whose memory is linear in the length."""
    windowed = max(left_window_size, right_window_size) >= 0
    if lengths is not None or softcap or windowed or call.wants(3) or softmax_precision not in (None, 1):
        return STANDARD_BODY
    q = _by_head(query, q_num_heads, "q_num_heads")
    k, v = (_by_head(x, kv_num_heads, "kv_num_heads") for x in (key, value))
    offset = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        k, v = concatenate([past_key, k], 2), concatenate([past_value, v], 2)
    if mask is not None:
        short = mask.shape[-1] != k.shape[2] and dims.at_most(mask.shape[-1] + 1, k.shape[2]) and call.opset >= 24
        if short or mask.dtype.is_integer:
            return STANDARD_BODY
    y = apply("attention", q, k, v, call.graph.constant(offset), *given(mask), causal=bool(is_causal), scale=scale)
    return [_like(as_type(y, query.dtype), query), k, v]


@operator("RotaryEmbedding")
def _rotary_embedding(
    call: Call,
    source: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    x = _by_head(source, num_heads, "num_heads")
    if x.ndim != 4:
        raise ShapeError(f"the input must have 3 or 4 axes, but has shape {x.shape}.")
    width = rotary_embedding_dim or x.shape[3]
    tables = [
        (table if positions is None else take(table, positions, 0))[:, None, :, : width // 2] for table in (cos, sin)
    ]
    turned = apply("rotation", x[..., :width], *tables, interleaved=bool(interleaved))
    return _like(turned if width == x.shape[3] else concatenate([turned, x[..., width:]], 3), source)
