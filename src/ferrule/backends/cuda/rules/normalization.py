"""Fewer passes over the 16-bit images of a normalization, each of which goes all the way to a GPU's memory."""

from ferrule.core import dims
from ferrule.ir import elementwise as each
from ferrule.ir.elementwise import Cast
from ferrule.ir.layout import Keep, Recompute
from ferrule.ir.reductions import count, mean, total
from ferrule.ir.value import Value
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
    if _form(centre, x) != _form(mean(x, axes), x):
        return None
    first = Recompute()(Slice((0,) * x.ndim, (1,) * x.ndim, centre.shape)(x))
    shifted, shift = x - first, centre - first
    return each.maximum(total(shifted * shifted, axes) - shift * shift * terms, 0)


def _form(y: Value, x: Value, depth: int = 4) -> object:
    """How `y` is made, if that is from `x` and numbers in a few steps."""
    return y if y is x or depth == 0 else (y.op, *(_form(operand, x, depth - 1) for operand in y.operands))


def gated_in_passing(gate: Value) -> Value | None:
    """A 16-bit gradient that has come back through a ReLU after a normalization, as a formula of that normalization's
    source. Its readers need the source anyway, and so neither read the ReLU's result nor store `gate`. Exact."""
    match _unrounded(gate):
        case Value(op=each.where, operands=[Value(op=each.less_equal, operands=[y, zero]), *choices]):
            result = _unrounded(y)
        case _:
            return None
    match result.op, result.operands:
        case each.relu, [Value(op=each.fma, operands=[Value(op=each.subtract, operands=[x, centre]), *factors]) as z]:
            if widened_from(x) and all(isinstance(small.op, Broadcast) for small in (centre, *factors)):
                again = _rounded_as(y, each.relu(Recompute()(z)))
                return Recompute()(_rounded_as(gate, each.where(again <= zero, *choices)))
    return None


def _unrounded(x: Value) -> Value:
    while isinstance(x.op, Cast | Keep):
        (x,) = x.operands
    return x


def _rounded_as(model: Value, x: Value) -> Value:
    """`x` after the casts that `model` ends in."""
    if not isinstance(model.op, Cast | Keep):
        return x
    inner = _rounded_as(model.operands[0], x)
    return model.op(inner) if isinstance(model.op, Cast) else inner
