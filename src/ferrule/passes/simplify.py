"""Algebraic rules. Each is exact, for infinities and NaNs too, unless it says otherwise."""

import numpy as np

from ferrule.core.dtypes import Number
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.function import Function
from ferrule.ir.layout import Place, Result
from ferrule.ir.leaves import Literal, Size, literal
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.ir.views import (
    Broadcast,
    Identity,
    Overlay,
    Reshape,
    Slice,
    Transpose,
    View,
    broadcast,
    common_shape,
    full,
    reshape,
    transpose,
)
from ferrule.passes.rewrite import rewrite


def simplify(function: Function) -> Function:
    rules = [drop_idle, merge_views, fold_numbers, drop_neutral, expand_power, compute_before_broadcast]
    return rewrite(function, rules)


def uniform_number(value: Value) -> Number | None:
    """The number that every element of `value` is known to be."""
    while isinstance(value.op, View) and not isinstance(value.op, Place):
        (value,) = value.operands
    return value.op.number if isinstance(value.op, Literal) else None


def drop_idle(value: Value) -> Value | None:
    """Remove what leaves its operand as it is. Checks and requirements have been collected by now."""
    match value.op:
        case Place() | Result():
            return None
        case Identity():
            return value.operands[0]
        case Reshape() | Broadcast() | Reduce() if value.shape == value.operands[0].shape:
            return value.operands[0]
        case Slice(starts, steps) | Overlay(starts, steps) if value.shape == value.operands[-1].shape:
            return value.operands[-1] if not any(starts) and set(steps) <= {1} else None
    return None


def merge_views(value: Value) -> Value | None:
    """Two views of one kind in a row are one. This shortens the chain, so it ends."""
    if not isinstance(value.op, View) or not value.operands[0].operands:
        return None
    (inner,) = value.operands
    match value.op, inner.op:
        case Reshape(), Reshape():
            return reshape(inner.operands[0], value.shape)
        case Broadcast(), Broadcast():
            return broadcast(inner.operands[0], value.shape)
        case Transpose(outer), Transpose(order):
            return transpose(inner.operands[0], (order[axis] for axis in outer))
    return None


def fold_numbers(value: Value) -> Value | None:
    """Work out a function of known numbers. NumPy's `exp` and its like may round otherwise than ours."""
    if isinstance(value.op, Size) and isinstance(value.op.dim, int):
        return literal(value.op.dim, value.dtype)
    if not isinstance(value.op, Elementwise | Cast):
        return None
    numbers = [uniform_number(operand) for operand in value.operands]
    if any(number is None for number in numbers):
        return None
    with np.errstate(all="ignore"):
        arrays = (np.array(n, x.dtype.numpy) for n, x in zip(numbers, value.operands, strict=True))
        return full(value.shape, value.op.reference(*arrays).item(), value.dtype)


def drop_neutral(value: Value) -> Value | None:
    """x * 1, x / 1, x - 0 and -(-x) are x. A float's x + 0 is not, for x = -0; nor is x * 0 zero."""
    if value.op is each.negative and value.operands[0].op is each.negative:
        return value.operands[0].operands[0]
    if value.op is each.where and (condition := uniform_number(value.operands[0])) is not None:
        return value.operands[1 if condition else 2]
    if value.op in (each.multiply, each.divide, each.subtract):
        a, b = value.operands
        neutral = ("0", "0.0") if value.op is each.subtract else ("1", "1.0")  # As text, to leave out -0.0.
        if repr(uniform_number(b)) in neutral:
            return a
        if value.op is each.multiply and uniform_number(a) == 1:
            return b
    return None


def expand_power(value: Value) -> Value | None:
    """Small powers as products, as PyTorch computes them. This may change the last bit."""
    if value.op is not each.power:
        return None
    x, exponent = value.operands[0], uniform_number(value.operands[1])
    if exponent in (1, 2, 3):
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    if exponent in (0.5, -0.5, -1, -2) and x.dtype.is_float:
        return each.sqrt(x) if exponent == 0.5 else 1 / x**-exponent
    return None


def compute_before_broadcast(value: Value) -> Value | None:
    """A function of operands that all repeat along an axis is computed once, and then repeated."""
    if not isinstance(value.op, Elementwise | Cast):
        return None
    if not all(isinstance(operand.op, Broadcast) for operand in value.operands):
        return None
    sources = [operand.operands[0] for operand in value.operands]
    shape = common_shape(*(source.shape for source in sources))
    if shape == value.shape:
        return None
    return broadcast(Value(value.op, tuple(broadcast(source, shape) for source in sources)), value.shape)
