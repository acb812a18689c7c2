"""GELU, SiLU and softmax."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ferrule.ir import elementwise as each
from ferrule.ir.activations import TANH_CUBIC, TANH_SLOPE, Gelu, Silu
from ferrule.ir.composite import Composite
from ferrule.ir.elementwise import Elementwise
from ferrule.ir.normalization import Softmax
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
        if not (isinstance(total.op, Reduce) and total.op == Reduce(each.add, total.op.axes[:1])):
            continue
        powers = plain(total.operands[0])
        if powers.op is not each.exp or (shifted := plain(powers.operands[0])).op is not each.subtract:
            continue
        x, peak = map(plain, shifted.operands)
        peak = plain(peak.operands[0]) if peak.op == Detach() else peak  # Its gradient cancels anyway.
        if (
            peak.op == Reduce(each.maximum, total.op.axes)
            and plain(peak.operands[0]) is x
            and peak.operands[0].shape == total.operands[0].shape == value.shape
            and matches(expand(value, {powers: "e", total: "sum"}.get), {"e 1/sum": 1}, value.dtype)
        ):
            return Softmax(total.op.axes[0])(broadcast(x, value.shape))
    return None
