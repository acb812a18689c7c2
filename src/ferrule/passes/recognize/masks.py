"""What an attention mask means: which keys it allows, and whether those are just the earlier ones."""

import math
from collections.abc import Sequence

import numpy as np

from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast
from ferrule.ir.groups import index_symbols
from ferrule.ir.leaves import Constant, Iota, Literal, Size, constant
from ferrule.ir.value import Value
from ferrule.ir.views import broadcast
from ferrule.passes.recognize.looking import number, plain, sources, with_rank

DEPTH = 4  # Operations between a mask and the positions that it compares.
WIDE = (DataType.INT32, DataType.INT64)  # Positions do not wrap around in these.


def allowing(mask: Value) -> Value | None:
    """Where the additive `mask` is 0, if it is -infinity everywhere else."""
    mask = plain(mask)
    if isinstance(mask.op, Constant) and np.isin(mask.op.array, (0, -math.inf)).all():
        return constant(mask.op.array == 0)
    if mask.op is not each.where:
        return None
    condition, numbers = plain(mask.operands[0]), tuple(map(number, mask.operands[1:]))
    return condition if numbers == (0, -math.inf) else ~condition if numbers == (-math.inf, 0) else None


def split_causal(masks: Sequence[Value]) -> tuple[bool, list[Value]]:
    """Whether `masks`, of rank 4 and for square scores, hide all later keys; and masks for what else they do."""
    for position, mask in enumerate(masks):
        parts = _conjuncts(mask, DEPTH) if mask.dtype is DataType.BOOL and 1 not in mask.shape[2:] else []
        others = [part for part in parts if not _is_causal(broadcast(part, mask.shape))]
        if len(others) < len(parts):
            ranked = [with_rank(part, 4) for part in others if number(part) != 1]
            return True, [*masks[:position], *ranked, *masks[position + 1 :]]
    return False, list(masks)


def _conjuncts(mask: Value, depth: int) -> list[Value]:
    mask = plain(mask)
    if mask.op is each.bitwise_and and depth:
        return [part for operand in mask.operands for part in _conjuncts(operand, depth - 1)]
    return [mask]


def _is_causal(mask: Value) -> bool:
    index = index_symbols(mask.shape)
    return _slack(mask, index, DEPTH) == index[-2] - index[-1]


def _slack(condition: Value, index: Shape, depth: int) -> Dim | None:
    """A size that is at least 0 just where the element of `condition` at `index` is true."""
    *_, (x, at) = sources(condition, index)
    if isinstance(x.op, Constant) and x.ndim >= 2:
        lower = np.tri(*x.op.array.shape[-2:], dtype=np.bool_)
        if (x.op.array == lower).all():
            return at[-2] - at[-1]
        return at[-1] - at[-2] - 1 if (x.op.array != lower).all() else None
    if x.op is each.invert and depth:
        slack = _slack(x.operands[0], at, depth - 1)
        return None if slack is None else -1 - slack
    if x.op is each.where and depth:  # How a triangle is cut from a tensor of ones.
        numbers, slack = tuple(map(number, x.operands[1:])), _slack(x.operands[0], at, depth - 1)
        return None if slack is None else slack if numbers == (1, 0) else -1 - slack if numbers == (0, 1) else None
    if x.op not in (each.less, each.less_equal):
        return None
    low, high = (_position(operand, at, DEPTH) for operand in x.operands)
    return None if low is None or high is None else high - low - int(x.op is each.less)


def _position(value: Value, index: Shape, depth: int) -> Dim | None:
    """The integer at `index` of `value`, in terms of that index."""
    *_, (x, at) = sources(value, index)
    if x.dtype not in WIDE:
        return None
    match x.op:
        case Iota():
            return at[0]
        case Size(dim):
            return dim
        case Literal(known):
            return int(known) if abs(known) < 2**30 else None
    if not (depth and (isinstance(x.op, Cast) or x.op in (each.add, each.subtract))):
        return None
    first, *others = (_position(operand, at, depth - 1) for operand in x.operands)
    if first is None or not others:
        return first
    return None if others[0] is None else first + others[0] if x.op is each.add else first - others[0]
