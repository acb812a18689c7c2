"""What an attention mask means: which keys it allows, and whether those are just the earlier ones."""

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

DEPTH = 5  # Operations between a mask and the positions that it compares.
WIDE = (DataType.INT32, DataType.INT64)  # Positions do not wrap around in these.


def allowing(mask: Value, hidden: float) -> Value | None:
    """Where the additive `mask` is 0, if it is `hidden` everywhere else."""
    mask = plain(mask)
    if isinstance(mask.op, Constant) and np.isin(mask.op.array, (0, hidden)).all():
        return constant(mask.op.array == 0)
    if mask.op is not each.where:
        return None
    condition, numbers = plain(mask.operands[0]), tuple(map(number, mask.operands[1:]))
    return condition if numbers == (0, hidden) else ~condition if numbers == (hidden, 0) else None


def is_just_causal(masks: Sequence[Value], hidden: float, dtype: DataType) -> bool:
    """Whether all that `masks` do is to give later keys the lowest finite score.

    Each query then sees its own key, beside which that score counts for as little as -infinity.
    """
    lowest = float(np.finfo(dtype.numpy).min)
    if len(masks) != 1:
        return False
    allowed = allowing(masks[0], lowest) if masks[0].dtype.is_float else masks[0] if hidden == lowest else None
    return allowed is not None and split_causal([with_rank(allowed, 4)]) == (True, [])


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
    """A size that is at least 0 just where the element of `condition` at `index` is true, or is not 0."""
    *_, (x, at) = sources(condition, index)
    if isinstance(x.op, Constant) and x.ndim >= 2:
        lower = (x.op.array != 0) == np.tri(*x.op.array.shape[-2:], dtype=np.bool_)
        return at[-2] - at[-1] if lower.all() else None if lower.any() else at[-1] - at[-2] - 1
    if x.op in (each.less, each.less_equal):
        low, high = (_position(operand, at, DEPTH) for operand in x.operands)
        return None if low is None or high is None else high - low - int(x.op is each.less)
    agrees = _follows_first_operand(x) if depth else None
    slack = None if agrees is None else _slack(x.operands[0], at, depth - 1)
    return slack if agrees or slack is None else -1 - slack


def _follows_first_operand(x: Value) -> bool | None:
    """True if `x` is 0 just where its first operand is, and False if just where that is not."""
    numbers = tuple(map(number, x.operands[1:]))
    if x.op is each.where and numbers in ((1, 0), (0, 1)):  # How a triangle is cut from a tensor of ones.
        return numbers == (1, 0)
    if x.op in (each.equal, each.not_equal) and numbers == (0,):
        return x.op is each.not_equal
    if isinstance(x.op, Cast) and DataType.BOOL in (x.dtype, x.operands[0].dtype):
        return True
    return False if x.op is each.invert and x.dtype is DataType.BOOL else None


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
