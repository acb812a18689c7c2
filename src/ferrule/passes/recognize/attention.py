"""Attention: a batch of products, scaled and masked, then a softmax, then another batch of products."""

import math
from dataclasses import dataclass, replace

from ferrule.core import dims
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.attention import Attention
from ferrule.ir.groups import index_symbols
from ferrule.ir.leaves import literal
from ferrule.ir.matmul import MatMul, swap
from ferrule.ir.normalization import Softmax
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Require, Reshape, assume_shape, broadcast, reshape, transpose
from ferrule.passes.recognize.looking import REACH, both_ways, is_copy, number, plain, sources, with_rank
from ferrule.passes.recognize.masks import allowing, is_just_causal, split_causal

MOST_MASKS = 3


@dataclass(frozen=True)
class Scores:
    """scale * q @ k, and then `masks`, each with the shape of the scores that it met.

    A key that a Boolean mask hides scores `hidden`.
    """

    q: Value
    k: Value
    scale: float
    masks: tuple[tuple[Value, Shape], ...] = ()
    hidden: float | None = None


def attention(value: Value) -> Value | None:
    # One matrix on the right is a layer's weight, and is better off packed as one.
    if value.op != MatMul() or value.ndim < 3 or value.operands[0].size == 0:
        return None
    weights, zeros = _without_guard(_matrices(value.operands[0]))
    if weights.op != Softmax(weights.ndim - 1) or (scores := _scores(weights.operands[0], MOST_MASKS)) is None:
        return None
    # Exporters merge batch and heads for the products, and part them again for a mask.
    outer = max((value.shape, *(shape for _, shape in scores.masks)), key=len)[:-2]
    batch, heads = dims.product(outer[:-1]), outer[-1]
    q, k, v = (reshape(x, (batch, heads, *x.shape[-2:])) for x in (scores.q, swap(scores.k), value.operands[1]))
    v = assume_shape(v, (*k.shape[:3], v.shape[3]), f"keys {k.shape} and values {v.shape} differ in length.")
    k, v = _shared_heads(k, v)
    group = k.shape[1], heads // k.shape[1] if k.shape[1] != heads else 1

    def grouped(x: Value) -> Value:
        return reshape(x, (x.shape[0], *((1, 1) if x.shape[1] == 1 else group), *x.shape[2:]))

    masks = [_fitted(mask, shape, outer, (q.shape[2], k.shape[2])) for mask, shape in scores.masks]
    hidden = -math.inf if scores.hidden is None else scores.hidden
    square, causal = q.shape[2] == k.shape[2], False
    if square and is_just_causal(masks, hidden, value.dtype):
        causal, masks, hidden = True, [], -math.inf
    elif square and hidden == -math.inf:
        causal, masks = split_causal(masks)
    op = Attention(scores.scale, causal, unmasked=0, dropout=0, hidden=hidden, zeros=zeros)
    y = op(grouped(q), k, v, literal(0, DataType.INT64), literal(0, DataType.UINT64), *map(grouped, masks))
    return reshape(y, value.shape)


def _matrices(value: Value) -> Value:
    """The oldest value that holds the matrices of `value`, in the same order."""
    for _ in range(REACH):
        if not (is_copy(value) or (isinstance(value.op, Reshape) and _keeps_matrices(value))):
            break
        (value,) = value.operands
    return value


def _keeps_matrices(reshaped: Value) -> bool:
    """Whether the last two axes stay as long as they are, if only because each call checks that they do."""
    (x,) = reshaped.operands
    checked = {slack for slack, _ in x.op.conditions} if isinstance(x.op, Require) else set()
    lengths = zip(x.shape[-2:], reshaped.shape[-2:], strict=False)
    return min(x.ndim, reshaped.ndim) >= 3 and all(a == b or {a - b, b - a} <= checked for a, b in lengths)


def _without_guard(weights: Value) -> tuple[Value, bool]:
    """PyTorch exports where(isnan(w), 0, w), for the queries that see no key. This gives w, and whether it did."""
    if weights.op is each.where and number(weights.operands[1]) == 0:
        test, inner = plain(weights.operands[0]), weights.operands[2]
        if test.op is each.not_equal and all(plain(x) is plain(inner) for x in test.operands):
            return _matrices(inner), True
    return weights, False


def _scores(value: Value, most_masks: int) -> Scores | None:
    product, scale = _unscaled(value)
    if product.op == MatMul() and product.ndim >= 3:
        (q, q_scale), (k, k_scale) = map(_unscaled, product.operands)
        fits = (q.shape[-2:], k.shape[-2:]) == tuple(x.shape[-2:] for x in product.operands)
        return Scores(q, k, scale * q_scale * k_scale) if fits else None
    value = _matrices(value)
    for inner, mask, hidden in _maskings(value) if most_masks else ():
        if (scores := _scores(inner, most_masks - 1)) and (hidden is None or scores.hidden in (None, hidden)):
            masks = (*scores.masks, (mask, value.shape))
            return replace(scores, masks=masks, hidden=scores.hidden if hidden is None else hidden)
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    """`value` as another, and an ordinary number that multiplies it."""
    scale = 1.0
    for _ in range(REACH):
        value = _matrices(value)
        factors = [(x, number(y)) for x, y in both_ways(value, each.multiply)]
        if value.op is each.divide and (divisor := number(value.operands[1])):
            factors = [(value.operands[0], 1 / divisor)]
        if not (found := [(x, factor) for x, factor in factors if factor and 1e-6 < abs(factor) < 1e6]):
            break
        value, scale = found[0][0], scale * found[0][1]
    return value, scale


def _maskings(value: Value) -> list[tuple[Value, Value, float | None]]:
    """The ways to read `value` as scores, a mask, and the score of what that hides if it is Boolean."""
    if value.op is each.where:
        condition, chosen, other = value.operands
        if (hidden := number(other)) is not None:
            return [(chosen, plain(condition), hidden)]
        return [] if (hidden := number(chosen)) is None else [(other, ~plain(condition), hidden)]
    if value.op is each.subtract:
        return [(value.operands[0], -plain(value.operands[1]), None)]
    ways: list[tuple[Value, Value, float | None]] = []
    for scores, mask in both_ways(value, each.add):
        # Only -infinity hides a key whatever its score. The lowest finite number leaves a blind query an average.
        allowed = allowing(mask, -math.inf)
        ways += [(scores, allowed, -math.inf)] if allowed else []
        ways.append((scores, plain(mask), None))
    return ways


def _fitted(mask: Value, met: Shape, outer: Shape, matrix: Shape) -> Value:
    """`mask`, which broadcasts to `met`, for scores whose axes are `outer`, merged but for the last, and `matrix`."""
    mask = with_rank(mask, len(met))
    lengths = tuple(1 if have == 1 else want for have, want in zip(mask.shape[-2:], matrix, strict=True))
    mask = assume_shape(mask, (*mask.shape[:-2], *lengths), f"a mask {mask.shape} does not fit the scores {met}.")
    if set(mask.shape[:-2]) == {1}:
        return reshape(mask, (1, 1, *lengths))
    if met[:-2] != outer:
        mask = reshape(broadcast(mask, (*met[:-2], *lengths)), (*outer, *lengths))
    elif set(mask.shape[:-3]) != {1}:
        mask = broadcast(mask, (*outer[:-1], *mask.shape[-3:]))
    return reshape(mask, (dims.product(mask.shape[:-3]), *mask.shape[-3:]))


def _shared_heads(k: Value, v: Value) -> tuple[Value, Value]:
    """Keys and values with one head for each run of heads that are copies of each other, as grouped queries have."""
    heads = k.shape[1]
    for x, _ in sources(v, index_symbols(v.shape)):
        copies = x.size // x.operands[0].size if isinstance(x.op, Broadcast) and x.size != 0 else None
        if isinstance(heads, int) and isinstance(copies, int) and copies > 1 and heads % copies == 0:
            fewer_k, fewer_v = _one_of_each(k, copies), _one_of_each(v, copies)
            if fewer_k and fewer_v:
                return fewer_k, fewer_v
    return _one_of_each(k, 1) or k, v


def _one_of_each(x: Value, copies: int) -> Value | None:
    """Every `copies`-th head of `x`, if the others repeat those, as one transposition of a value that `x` views."""
    shape = (x.shape[0], x.shape[1] // copies, *x.shape[2:])
    *index, copy = index_symbols((*shape, copies))
    wanted = [(at, extent) for at, extent in zip(index, shape, strict=True) if at != 0]
    found = None
    for base, place in sources(x, (index[0], index[1] * copies + copy, *index[2:])):
        kept = [(at, extent) for at, extent in zip(place, base.shape, strict=True) if at != 0]
        if base.size == dims.product(shape) and set(kept) == set(wanted):
            found = base, kept
    if found is None:
        return None
    base, kept = found
    return reshape(transpose(reshape(base, (extent for _, extent in kept)), map(kept.index, wanted)), shape)
