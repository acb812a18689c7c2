"""Looking through what does not change a value's meaning, and never further than `REACH` steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ferrule.core.dims import Shape
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.leaves import Constant, Literal
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Identity, Require, Reshape, Slice, Transpose, View, reshape

REACH = 12
MOVING = frozenset([Identity, Require, Reshape, Transpose, Broadcast, Slice])
NUMBER_DEPTH = 4  # Enough for sqrt(1 / sqrt(float(size))).


@dataclass(frozen=True)
class Watched(Identity):
    """The operand, whose gradient somebody asks for. No rule looks through this, so none bypasses it."""


def is_copy(value: Value) -> bool:
    """Whether `value` is its operand, for gradients too."""
    op = value.op
    if isinstance(op, Slice):
        return value.shape == value.operands[0].shape and not any(op.starts) and set(op.steps) <= {1}
    return type(op) in (Identity, Require)


def moves(value: Value) -> bool:
    """Whether `value` only rearranges its operand."""
    return type(value.op) in MOVING


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def with_rank(value: Value, rank: int) -> Value:
    """`value` with axes of length 1 in front."""
    return reshape(value, _padded(value.shape, rank))


def plain(value: Value) -> Value:
    """The oldest value that NumPy's broadcasting would turn into `value`."""
    found, rank = value, value.ndim
    for _ in range(REACH):
        if is_copy(value) or isinstance(value.op, Broadcast):
            if value is found:
                found = value.operands[0]
            elif not is_copy(value):
                break
        elif not isinstance(value.op, Reshape):
            break
        elif _padded(value.operands[0].shape, rank) == _padded(found.shape, rank):
            found = value.operands[0]
        (value,) = value.operands
    return found


def sources(value: Value, index: Shape) -> Iterator[tuple[Value, Shape]]:
    """`value` and each that it is a view of, with the place that the element at `index` has there."""
    yield value, index
    for _ in range(REACH):
        op = value.op
        if not (isinstance(op, View) and moves(value)):
            return
        value, index = value.operands[0], op.source(index, value.operands[0].type)
        yield value, index


def number(value: Value, depth: int = NUMBER_DEPTH) -> float | None:
    """The number that every element of `value` is known to be."""
    for _ in range(REACH):
        if not moves(value):
            break
        (value,) = value.operands
    if any(extent != 1 for extent in value.shape):
        return None
    if isinstance(value.op, Literal | Constant):
        return float(value.op.reference().item())
    if not (depth and isinstance(value.op, Elementwise | Cast)):
        return None
    numbers = [number(x, depth - 1) for x in value.operands]
    if None in numbers:
        return None
    with np.errstate(all="ignore"):
        arrays = (np.array(n).astype(x.dtype.numpy) for n, x in zip(numbers, value.operands, strict=True))
        return float(value.op.reference(*arrays))


def both_ways(value: Value, op: Elementwise) -> list[tuple[Value, Value]]:
    """The two operands of `value` in either order, if it applies `op`."""
    if value.op is not op:
        return []
    a, b = value.operands
    return [(a, b), (b, a)]
