"""GELU, SiLU and softmax."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ferrule.core.dtypes import working_type
from ferrule.ir import elementwise as each
from ferrule.ir.activations import TANH_CUBIC, TANH_SLOPE, Gelu, Silu
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import Cast, Elementwise, cast
from ferrule.ir.normalization import LogSoftmax, Softmax
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.ir.views import Detach, broadcast
from ferrule.passes.recognize.looking import plain
from ferrule.passes.recognize.polynomials import expand, matches, nearby


class Form(NamedTuple):
    """`composite` of x is the polynomial `outer` in x and f, where f is `function` of the polynomial `inner` in x."""

    composite: Composite
    function: Elementwise
    inner: Mapping[str, float]
    outer: Mapping[str, float]


FORMS = (
    Form(Gelu(tanh=False), each.erf, {"x": math.sqrt(0.5)}, {"x": 0.5, "x f": 0.5}),
    Form(Gelu(tanh=True), each.tanh, {"x": TANH_SLOPE, "x x x": TANH_SLOPE * TANH_CUBIC}, {"x": 0.5, "x f": 0.5}),
    Form(Gelu(tanh=True), each.sigmoid, {"x": 2 * TANH_SLOPE, "x x x": 2 * TANH_SLOPE * TANH_CUBIC}, {"x f": 1}),
    Form(Silu(), each.sigmoid, {"x": 1}, {"x f": 1}),
)


def activation(value: Value, near: Sequence[Value]) -> Value | None:
    for f, form in ((f, form) for f in near for form in FORMS if f.op is form.function):
        (argument,) = f.operands
        for x in [plain(argument)] if form.inner == {"x": 1} else nearby(argument):
            if x in near and all(
                matches(expand(y, {x: "x", f: "f"}.get, since=x), wanted, value.dtype)
                for y, wanted in ((argument, form.inner), (value, form.outer))
            ):
                return broadcast(form.composite(x), value.shape)
    return None


def softmax(value: Value, near: Sequence[Value]) -> Value | None:
    """e^(x - max x) over its sum. Without the shift it would overflow, which `Softmax` does not."""
    for total in near:
        found = _sum_of_powers(total, value)
        if found and matches(expand(value, {found.powers: "e", total: "sum"}.get), {"e 1/sum": 1}, value.dtype):
            return Softmax(found.axis)(broadcast(found.x, value.shape))
    return None


def log_softmax(value: Value) -> Value | None:
    """x - max x, less the logarithm of the sum of its powers. No step can overflow, so this takes 16 bits too."""
    if value.op is not each.subtract or (logarithm := plain(value.operands[1])).op is not each.log:
        return None
    found = _sum_of_powers(logarithm.operands[0], value)
    if not (found and plain(found.powers.operands[0]) is plain(value.operands[0])):
        return None
    return cast(LogSoftmax(found.axis)(cast(broadcast(found.x, value.shape), working_type(value.dtype))), value.dtype)


class Powers(NamedTuple):
    """`powers` is e^(x - max x) along `axis`."""

    powers: Value
    x: Value
    axis: int


def _sum_of_powers(total: Value, value: Value) -> Powers | None:
    """What `total` adds up, if that has the shape of `value`."""
    if not (summed := _reduced(total, each.add)):
        return None
    terms, axis = summed
    powers = plain(terms)
    if powers.op is not each.exp or (shifted := plain(powers.operands[0])).op is not each.subtract:
        return None
    x, peak = map(plain, shifted.operands)
    peak = plain(peak.operands[0]) if peak.op == Detach() else peak  # Its gradient cancels anyway.
    match _reduced(peak, each.maximum):
        case (compared, along) if along == axis and plain(compared) is x:
            return Powers(powers, x, axis) if compared.shape == terms.shape == value.shape else None
    return None


def _reduced(value: Value, combine: Elementwise) -> tuple[Value, int] | None:
    """The operand and the axis, if `value` combines along one. 16-bit floats are widened for that."""
    narrow = working_type(value.dtype) is not value.dtype and value.op == Cast(value.dtype)
    result = value.operands[0] if narrow else value
    if not (isinstance(result.op, Reduce) and result.op == Reduce(combine, result.op.axes[:1])):
        return None
    (terms,) = result.operands
    if narrow and not (terms.op == Cast(result.dtype) and terms.operands[0].dtype is value.dtype):
        return None
    return terms.operands[0] if narrow else terms, result.op.axes[0]
