"""Finding the composites that an exporter, or a user, has written out in simple operations.

It happens while a graph is lowered, to each node's results in turn, so autodiff and export meet the composite.
A rule looks a bounded way back from one value, which keeps the time linear. It builds a new value and changes no
old one, so whoever else uses a part of the pattern still finds it. For finite operands, results change only by
rounding.
"""

from ferrule.core.dtypes import working_type
from ferrule.ir.value import Value, ancestry
from ferrule.ir.views import require
from ferrule.passes.recognize.activations import activation, log_softmax, softmax
from ferrule.passes.recognize.attention import attention
from ferrule.passes.recognize.normalization import affine, normalization
from ferrule.passes.recognize.polynomials import ARITHMETIC, nearby
from ferrule.passes.recognize.rotary import rotary


def recognize(value: Value) -> Value:
    """`value` as a composite, if it is the last step of one."""
    if value.dtype.is_float and (logarithms := log_softmax(value)):
        return _with_requirements(logarithms, value)
    # Each step of a 16-bit formula rounds and may overflow, which one composite would not repeat.
    if not value.dtype.is_float or working_type(value.dtype) is not value.dtype:
        return value
    found = affine(value) or rotary(value) or attention(value)
    if found is None and value.op in ARITHMETIC:
        near = nearby(value)
        found = activation(value, near) or normalization(value, near) or softmax(value, near)
    return value if found is None else _with_requirements(found, value)


def _with_requirements(new: Value, old: Value) -> Value:
    """`new`, which stands for `old`, with what the values that it bypasses ask of the sizes."""
    made, kept = [new], set()
    for value in made:
        made += [x for x in value.operands if x.serial > old.serial]
        kept |= {x for x in value.operands if x.serial <= old.serial}
    return require(new, dict.fromkeys(need for value in ancestry([old], kept) for need in value.requirements()))
