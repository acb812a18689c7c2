"""Attention, and the rotary embedding."""

import math
from functools import reduce

import numpy as np

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.attention import Attention
from ferrule.ir.elementwise import where
from ferrule.ir.leaves import Iota
from ferrule.ir.rotary import Rotate
from ferrule.ir.value import Value
from ferrule.ir.views import broadcast, reshape, squeeze
from ferrule.onnx.exporting.elementwise import unbroadcast
from ferrule.onnx.exporting.operators import operator, shaped
from ferrule.onnx.exporting.translation import rule
from ferrule.onnx.exporting.unbounded import unbounded
from ferrule.passes.simplify import uniform_number

LOWEST = float(np.finfo(np.float32).min)
ABSORBING = -1e30  # Adding a score to this leaves it as it is, so to add it is to replace the score.


@rule(Attention)
def _attention(
    op: Attention, y: Value, q: Value, k: Value, v: Value, offset: Value, key: Value, *masks: Value
) -> Value:
    # ONNX takes the root of the scale, and its heads are counted in attributes.
    fixed = all(isinstance(extent, int) for extent in (*q.shape[1:3], q.shape[4], v.shape[3]))
    usual = op.scale > 0 and op.hidden <= ABSORBING and not op.dropout
    if y.dtype is not DataType.FLOAT32 or not (usual and fixed) or 0 in k.shape:
        return unbounded(op).decompose(q, k, v, offset, key, *masks)
    queries, keys = q.shape[3], k.shape[2]
    triangular = op.causal and uniform_number(offset) == 0 and not op.unmasked and (op.hidden == -math.inf or not masks)
    terms = [_by_head(mask, q) for mask in masks]
    if op.causal and not (triangular and queries == keys):
        seen = reshape(op._visible(k, offset + (queries - 1)), (keys, 1))  # The others may hold anything, NaN too.
        k, v = where(seen, k, 0), where(seen, v, 0)
    if op.causal and not triangular:
        rows = reshape(Iota(queries, DataType.INT64)(), (queries, 1))
        terms.append(op._visible(k, offset + rows))
    mask = None
    if terms:
        mask = _combined(terms, op.hidden)
        mask = broadcast(mask, (*mask.shape[:-2], queries, keys))  # Runtimes broadcast only the batch and the heads.
    q = _by_head(q, q)
    result = shaped(y, (*q.shape[:3], v.shape[3]))
    attended = operator("Attention", result, q, k, v, mask, scale=float(op.scale), is_causal=int(triangular))
    return reshape(attended, y.shape)


def _by_head(x: Value, q: Value) -> Value:
    """`x`, which broadcasts to the groups and heads of `q`, with one axis for both."""
    if x.shape[1:3] != (1, 1):
        x = broadcast(x, (x.shape[0], *q.shape[1:3], *x.shape[3:]))
    return reshape(x, (x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]))


def _combined(masks: list[Value], hidden: float) -> Value:
    if hidden == -math.inf and all(mask.dtype is DataType.BOOL for mask in masks):
        return reduce(each.bitwise_and, masks)
    first, *others = masks
    bias = where(first, 0.0, hidden) if first.dtype is DataType.BOOL else first
    for mask in others:
        bias = where(mask, bias, hidden) if mask.dtype is DataType.BOOL else bias + mask
    # To ONNX Runtime the lowest float is -infinity, so a query that has nothing else would give zeros.
    return where(each.equal(bias, LOWEST), float(np.nextafter(np.float32(LOWEST), 0)), bias)


@rule(Rotate)
def _rotate(op: Rotate, y: Value, pairs: Value, *tables: Value) -> Value | None:
    """The operator takes (batch, heads, length, size), and angles that all heads and both members of a pair share."""
    if y.dtype is not DataType.FLOAT32 or y.ndim != 5 or not isinstance(y.shape[1] * y.shape[3] * y.shape[4], int):
        return None
    tables = tuple(reshape(x, (1,) * (5 - x.ndim) + x.shape) for x in map(unbroadcast, tables))
    batch, heads, length = y.shape[:3]
    members, half = (4, y.shape[3]) if op.interleaved else (3, y.shape[4])
    if any(x.shape[1] != 1 or x.shape[members] != 1 for x in tables):
        return None
    cos, sin = (broadcast(squeeze(x, [1, members]), (batch, length, half)) for x in tables)
    x = reshape(pairs, (batch, heads, length, 2 * half))
    return reshape(operator("RotaryEmbedding", x.type, x, cos, sin, interleaved=int(op.interleaved)), y.shape)
