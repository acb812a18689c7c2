"""Fewer passes over the 16-bit images of a normalization, each of which goes all the way to a GPU's memory."""

from ferrule.core import dims
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast, cast
from ferrule.ir.layout import Keep, Recompute
from ferrule.ir.products import widened
from ferrule.ir.reductions import count, mean, total
from ferrule.ir.value import Value, rebuild
from ferrule.ir.views import Broadcast, Slice
from ferrule.passes.precision import widened_from

LONGEST_SHIFTED = 2**14  # Terms. At worst, the shift of `in_one_pass` multiplies rounding errors by their number.


def in_one_pass(squares: Value, axes: tuple[int, ...]) -> Value | None:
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


def gated_in_passing(gradient: Value) -> Value | None:
    """`gradient`, if it has come back through a ReLU that follows a normalization, as a formula of the normalization's
    source. Its readers need that source anyway, and so neither read the ReLU's result nor store `gradient`. Exact."""
    match _unrounded(gradient):
        case Value(op=each.where, operands=[Value(op=each.less_equal, operands=[y, _]), _, _]):
            gate = _unrounded(y)
        case _:
            return None
    match gate.op, gate.operands:
        case each.relu, [Value(op=each.fma, operands=[Value(op=each.subtract, operands=[x, centre]), *factors]) as z]:
            if widened_from(x) and all(isinstance(small.op, Broadcast) for small in (centre, *factors)):
                again = widened(cast(each.relu(Recompute()(z)), widened_from(y) or y.dtype))
                return Recompute()(rebuild([gradient], {y: again})[0])
    return None


def _unrounded(x: Value) -> Value:
    while isinstance(x.op, Cast | Keep):
        (x,) = x.operands
    return x
