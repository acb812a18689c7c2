"""Rules for programs in 16 bits, whose own kernels would otherwise be bound by arithmetic or by a second pass."""

from ferrule.backends.cuda.epilogues import with_bias
from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir import elementwise as each
from ferrule.ir.activations import GeluSlope
from ferrule.ir.elements import Scheduled
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.layout import Keep, Recompute
from ferrule.ir.products import source_of, unconverted
from ferrule.ir.reductions import Reduce, count, mean, total
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Slice
from ferrule.lang import kernel as lang
from ferrule.passes.precision import NARROW_TYPES, widened_from

LONGEST_SHIFTED = 2**14  # Terms. At worst, the shift of `_in_one_pass` multiplies rounding errors by their number.


def _quick_exp(x: lang.Value) -> lang.Value:
    return x.kernel.apply("quick_exp", x)


def _quick_sigmoid(x: lang.Value) -> lang.Value:
    return x.kernel.apply("quick_divide", 1.0, 1.0 + _quick_exp(-x))


QUICK = {
    exact: Elementwise(f"quick_{exact}", exact.numpy, emit, domain=exact.domain, cost=cost)
    for exact, emit, cost in ((each.exp, _quick_exp, 4), (each.sigmoid, _quick_sigmoid, 8))
}
"""By the GPU's own approximations, whose relative error is about 1e-7 times (2 + |x|)."""


def for_halves(value: Value, precision: Precision) -> Value | None:
    match value.op, value.operands:
        case Cast(dtype), [x] if dtype in NARROW_TYPES.values():
            return unconverted(x) if widened_from(x) is dtype else with_bias(x, dtype)
        case Keep(), [x] if value.dtype.itemsize == 2 and isinstance(source_of(x).op, Scheduled):
            return x  # It is in memory already.
        case Reduce(each.add, axes, None), [squares] if type(value.op) is Reduce:
            return _in_one_pass(squares, axes)
        case GeluSlope() as op, [x] if precision in NARROW_TYPES:
            return op.formula(x)  # Its source has half the bytes.
        case Elementwise() as op, [x] if op in QUICK and precision in NARROW_TYPES and x.dtype is DataType.FLOAT32:
            return QUICK[op](x)
    return None


def _in_one_pass(squares: Value, axes: tuple[int, ...]) -> Value | None:
    """The sum of `squares` of deviations from the mean over an image, without waiting for that mean: an image does not
    stay in a GPU's caches for a second pass.

    The deviations are taken from the first element instead, and the sum is corrected. That cancels a few of float32's
    digits, so it is only for 16-bit elements, which have far fewer.
    """
    match squares.op, squares.operands:
        case each.multiply, [Value(op=each.subtract, operands=[x, Value(op=Broadcast(), operands=[centre])]) as a, b]:
            terms = count(x, axes)
        case _:
            return None
    if not (a is b and len(axes) > 1 and widened_from(x) and dims.at_most(terms, LONGEST_SHIFTED)):
        return None
    if not _are_equal(centre, mean(x, axes)):
        return None
    first = Recompute()(Slice((0,) * x.ndim, (1,) * x.ndim, centre.shape)(x))
    shifted, shift = x - first, centre - first
    return each.maximum(total(shifted * shifted, axes) - shift * shift * terms, 0)


def _are_equal(a: Value, b: Value) -> bool:
    return a is b or (a.op == b.op and all(map(_are_equal, a.operands, b.operands)))
