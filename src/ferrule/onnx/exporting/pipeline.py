"""From a function of any primitives to one of ONNX's operators."""

from collections import Counter

from ferrule.core.errors import UnsupportedError, blaming
from ferrule.ir.elementwise import Cast, Elementwise
from ferrule.ir.function import Function
from ferrule.ir.scan import Body, Scan
from ferrule.ir.user import UserKernel
from ferrule.ir.value import Value
from ferrule.ir.views import Broadcast, Reshape, Transpose
from ferrule.onnx.exporting import attention, indexing, normalization, reductions, resampling, views  # noqa: F401
from ferrule.onnx.exporting.operators import Loop
from ferrule.onnx.exporting.products import fused_product
from ferrule.onnx.exporting.translation import by_rule, rule, translate
from ferrule.passes.legalize import drop_empty
from ferrule.passes.quantized import keep_packed
from ferrule.passes.simplify import simplify

LIGHT = (Elementwise, Cast, Reshape, Transpose, Broadcast)


def as_operators(function: Function) -> Function:
    """The `LIGHT` primitives wait until all others have been translated, so that they can be simplified together."""
    function = keep_packed(function)
    uses = Counter([*function.outputs, *(operand for value in function.values for operand in value.operands)])
    shared = {value for value, count in uses.items() if count > 1}

    def heavy(y: Value) -> Value | None:
        return drop_empty(y) or fused_product(y, shared) or (None if isinstance(y.op, LIGHT) else by_rule(y))

    return translate(simplify(translate(function, heavy)), by_rule)


@rule(Scan)
def _scan(op: Scan, y: Value, *operands: Value) -> Value:
    results = op.result_types(*(x.type for x in operands))
    backward = int(op.reverse)
    attributes = {
        "body": Body(as_operators(op.body.function)),
        "num_scan_inputs": op.sequences,
        "scan_input_directions": (backward,) * op.sequences,
        "scan_output_directions": (backward,) * (len(results) - op.carries),
    }
    return Loop("Scan", tuple(results), tuple(attributes.items()), op.carries + op.sequences)(*operands)


@rule(UserKernel)
def _user_kernel(op: UserKernel, y: Value, *operands: Value) -> Value:
    with blaming(y.origin):
        raise UnsupportedError("ONNX cannot hold a custom kernel. To export the graph, write it with tensor functions.")
