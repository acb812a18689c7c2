"""Attention, on both sides of the length at which it is tiled; multi-head attention; rotary embedding."""

import torch
from harness import Case, Named, booleans, given, integers, normal
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as attention

from ferrule.layers import Attention, MultiheadAttention, RotaryEmbedding

BATCH, LONG = Named("batch", 2), Named("length", 259)


def qkv(queries, keys, *, heads=3, groups=3, size=9, width=9):
    return [normal(BATCH, heads, queries, size), normal(BATCH, groups, keys, size), normal(BATCH, groups, keys, width)]


def masked(q, k, v, mask):
    return Attention()(q, k, v, mask=mask)


def from_offset(q, k, v, offset):
    mask = torch.arange(k.shape[2]) <= offset + torch.arange(q.shape[2])[:, None]
    return attention(q, k, v, mask)


class Multihead(nn.MultiheadAttention):
    """PyTorch's, with our order of arguments and our meaning of Boolean masks."""

    def __init__(self, *arguments, causal=False, masks=(), **settings):
        super().__init__(*arguments, batch_first=True, **settings)
        self.causal, self.masks = causal, masks

    def forward(self, *inputs):
        query, *sources = inputs[: len(inputs) - len(self.masks)]
        key = sources[0] if sources else query
        masks = {name: x if x.is_floating_point() else ~x for name, x in zip(self.masks, inputs[::-1], strict=False)}
        if self.causal:
            masks["attn_mask"] = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool).triu(1)
        return super().forward(query, key, sources[-1] if sources else key, need_weights=False, **masks)[0]


def rotate(x, positions, base=10000, interleaved=False):
    """The rotation as a product of complex numbers."""
    half = x.shape[-1] // 2
    angles = positions[..., None] * base ** (-torch.arange(half, dtype=x.dtype) / half)
    turn = torch.polar(torch.ones_like(angles), angles)
    pairs = torch.complex(x[..., ::2], x[..., 1::2]) if interleaved else torch.complex(x[..., :half], x[..., half:])
    y = pairs * (turn[:, None] if positions.ndim == 2 else turn)
    return torch.view_as_real(y).flatten(-2) if interleaved else torch.cat([y.real, y.imag], -1)


CASES = [
    Case("plain", Attention(), attention, qkv(7, 17, width=5)),
    Case("causal", Attention(causal=True, scale=0.7), lambda *x: attention(*x, is_causal=True, scale=0.7), qkv(5, 11)),
    Case("grouped", Attention(), lambda *x: attention(*x, enable_gqa=True), qkv(5, 9, heads=6, groups=2)),
    Case("boolean-mask-with-blind-queries", masked, attention, [*qkv(9, 3), booleans(BATCH, 1, 9, 3, chance=0.3)]),
    Case("float-mask", masked, attention, [*qkv(5, 9), normal(3, 5, 9)]),
    Case(
        "offset",
        lambda q, k, v, offset: Attention(causal=True)(q, k, v, offset=offset),
        from_offset,
        [*qkv(3, 17), given(6, "int32")],
    ),
    Case("tiled-causal", Attention(causal=True), lambda *x: attention(*x, is_causal=True), qkv(LONG, LONG)),
    Case(
        "tiled-grouped-with-mask",
        masked,
        lambda *x: attention(*x, enable_gqa=True),
        [*qkv(261, 19, heads=4, groups=2, width=5), normal(4, 261, 19)],
    ),
    Case("tiled-with-mask-of-keys", masked, attention, [*qkv(384, 9), normal(BATCH, 1, 1, 9)]),
    Case(
        "causal-in-bands-with-mask",
        lambda q, k, v, mask: Attention(causal=True)(q, k, v, mask=mask),
        lambda q, k, v, mask: attention(q, k, v, mask + torch.full_like(mask, -torch.inf).triu(1)),
        [*qkv(Named("length", 133), 140, heads=1, groups=1), normal(Named("length", 133), 140)],
    ),
    Case("bfloat16", Attention(), attention, [normal(1, 2, 9, 8, dtype="bfloat16")] * 3),
    Case("multihead-self", MultiheadAttention(3), Multihead(27, 3), [normal(BATCH, Named("length", 7), 27)]),
    Case(
        "multihead-cross-with-masks",
        lambda q, k, mask, keys: MultiheadAttention(2, bias=False)(q, k, mask=mask, key_mask=keys),
        Multihead(10, 2, bias=False, masks=("key_padding_mask", "attn_mask")),
        [normal(2, 5, 10), normal(2, 9, 10), normal(4, 5, 9), normal(2, 9)],
    ),
    Case(
        "multihead-other-widths-and-appended-keys",
        lambda q, k, v, keys: MultiheadAttention(2, attention_biases=True, zero_attention=True)(q, k, v, key_mask=keys),
        Multihead(6, 2, kdim=5, vdim=9, add_bias_kv=True, add_zero_attn=True, masks=("key_padding_mask",)),
        [
            normal(BATCH, 3, 6),
            normal(BATCH, Named("keys", 7), 5),
            normal(BATCH, Named("keys", 7), 9),
            booleans(BATCH, 7),
        ],
    ),
    Case(
        "multihead-causal-tiled",
        MultiheadAttention(2, causal=True, attention_biases=True),
        Multihead(8, 2, add_bias_kv=True, causal=True),
        [normal(1, 260, 8)],
    ),
    Case("rotary", RotaryEmbedding(), lambda x: rotate(x, torch.arange(7)), [normal(BATCH, 3, Named("length", 7), 18)]),
    Case(
        "rotary-interleaved-by-sample",
        RotaryEmbedding(base=100, interleaved=True),
        lambda x, positions: rotate(x, positions, 100, interleaved=True),
        [normal(BATCH, 3, 5, 10), integers(BATCH, 5, high=30)],
    ),
]
