"""bfloat16 products on a CPU that multiplies two terms at a time.

Neighbours along the summed axis are joined into one 32-bit element. What is left is a product of half the depth,
whose layouts, tiles and loops are those of float32.
"""

from dataclasses import dataclass

from ferrule.core import dims
from ferrule.core.dims import Dim, Shape
from ferrule.core.dtypes import DataType
from ferrule.ir.convolution import Convolution, ImageGradient, WeightGradient
from ferrule.ir.elements import Apply, Element, Inline, Reader
from ferrule.ir.elementwise import Cast
from ferrule.ir.layout import Keep
from ferrule.ir.products import Product, source_of
from ferrule.ir.value import TensorType, Value, rebuild
from ferrule.ir.views import Broadcast, Transpose, broadcast, pad, reshape, transpose
from ferrule.lang import kernel as lang

PAIR = DataType.UINT32


@dataclass(frozen=True)
class Pairs(Inline):
    """Each two neighbours along `axis` of a bfloat16 tensor, the first in the low half. Its length is even."""

    axis: int

    @property
    def cost(self) -> int:
        return 2

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(_with(x.shape, self.axis, x.shape[self.axis] // 2), PAIR)

    def element(self, y: Value, index: Shape, read: Reader) -> Element:
        (x,), even = y.operands, 2 * index[self.axis]
        return Apply(PAIR, _join, tuple(read(x, _with(index, self.axis, at)) for at in (even, even + 1)), self.cost)


def _with(shape: Shape, axis: int, *entries: Dim) -> Shape:
    return (*shape[:axis], *entries, *shape[axis + 1 :])


def _join(first: lang.Value, second: lang.Value) -> lang.Value:
    """In a register, a bfloat16 is a float32 whose low half is zero."""
    return (first.bitcast(PAIR) >> 16) | second.bitcast(PAIR)


def dot_pairs(a: lang.Value, b: lang.Value, total: lang.Value) -> lang.Value:
    """`total` plus both products of the pairs `a` and `b`. Subnormal numbers count as zero."""
    return total.kernel.pure("dot_pairs", (total, a.splat(), b.splat()), total.dtype, True)


def paired_operands(op: Product, first: Value, second: Value) -> tuple[Value, Value]:
    """The operands of `op` in pairs along an axis that it sums over."""
    match op:
        case Convolution(_, groups):
            return _within_groups(first, 1, groups), _pairs(second, 1)
        case ImageGradient(_, groups):
            return _within_groups(first, 1, groups), _within_groups(second, 0, groups)
        case WeightGradient():
            return _pairs(first, 0), _pairs(second, 0)
    return _pairs(first, first.ndim - 1), _pairs(second, second.ndim - 2)


def _within_groups(x: Value, axis: int, groups: int) -> Value:
    members = x.shape[axis] // groups
    if groups == 1 or members % 2 == 0:
        return _pairs(x, axis)
    pairs = _pairs(reshape(x, _with(x.shape, axis, groups, members)), axis + 1)
    return reshape(pairs, _with(x.shape, axis, groups * pairs.shape[axis + 1]))


def _pairs(x: Value, axis: int) -> Value:
    count = dims.ceildiv(x.shape[axis], 2)
    match x.op:
        case Transpose(order):
            return transpose(_pairs(x.operands[0], order[axis]), order)
        case Broadcast() if x.shape[axis] == x.operands[0].shape[axis]:
            return broadcast(_pairs(x.operands[0], axis), _with(x.shape, axis, count))
    source = source_of(x)
    if isinstance(source.op, Cast) and source.operands[0].operands:
        # An activation is rounded by the kernel that computes it, which cannot also join neighbours.
        (x,) = rebuild([x], {source: Keep()(source)})
    even = pad(x, (0,) * x.ndim, _with(x.shape, axis, 2 * count))
    # Along the lanes, padding needs a mask, with which only adjacent elements are quick to read.
    return Pairs(axis)(Keep()(even) if even is not x and axis == x.ndim - 1 else even)
