"""Rules for programs in 16 bits, whose own kernels would otherwise be bound by arithmetic or by a second pass."""

import math

from ferrule.backends.cuda.rules.epilogues import with_bias
from ferrule.backends.cuda.rules.normalization import gated_in_passing, in_one_pass
from ferrule.backends.cuda.rules.pieces import reassembled
from ferrule.core.dtypes import DataType
from ferrule.core.precision import Precision
from ferrule.ir import elementwise as each
from ferrule.ir.activations import GeluSlope
from ferrule.ir.elements import Scheduled
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.layout import Keep
from ferrule.ir.products import source_of, unconverted
from ferrule.ir.reductions import Reduce
from ferrule.ir.value import Value
from ferrule.ir.views import Overlay
from ferrule.lang import kernel as lang
from ferrule.passes.precision import NARROW_TYPES, widened_from


def _quick_exp(x: lang.Value) -> lang.Value:
    return x.kernel.apply("quick_exp2", x * math.log2(math.e))


def _quick_sigmoid(x: lang.Value) -> lang.Value:
    return x.kernel.apply("quick_reciprocal", 1.0 + _quick_exp(-x))


QUICK = {each.exp: each.exp.approximated(_quick_exp, 4), each.sigmoid: each.sigmoid.approximated(_quick_sigmoid, 8)}
"""By the GPU's own approximations, whose relative error is about 1e-7 times (2 + |x|). They flush subnormals to 0."""


def for_halves(value: Value, precision: Precision) -> Value | None:
    match value.op, value.operands:
        case Cast(dtype), [x] if dtype in NARROW_TYPES.values():
            return unconverted(x) if widened_from(x) is dtype else with_bias(x, dtype)
        case Cast(DataType.FLOAT32), [Value(op=Cast())]:
            return gated_in_passing(value)
        case Keep(), [x] if value.dtype.itemsize == 2 and isinstance(source_of(x).op, Scheduled):
            return x  # It is in memory already.
        case each.add, [_, Value(op=Overlay())] | [Value(op=Overlay()), _]:
            return reassembled(value)
        case Reduce(each.add, axes, None), [squares] if type(value.op) is Reduce:
            return in_one_pass(squares, axes)
        case GeluSlope() as op, [x] if precision in NARROW_TYPES:
            return op.formula(x)  # Its source has half the bytes.
        case Elementwise() as op, [x] if op in QUICK and precision in NARROW_TYPES and x.dtype is DataType.FLOAT32:
            return QUICK[op](x)
    return None
