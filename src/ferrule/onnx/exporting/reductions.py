"""Reductions, and running sums and products."""

from collections.abc import Sequence

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.leaves import literal
from ferrule.ir.reductions import Reduce
from ferrule.ir.running import Running
from ferrule.ir.value import Value
from ferrule.onnx.exporting.operators import computed, integers
from ferrule.onnx.exporting.translation import rule
from ferrule.onnx.exporting.unbounded import unbounded

NAMES = {each.add: "ReduceSum", each.maximum: "ReduceMax", each.minimum: "ReduceMin"}
SIGN_BIT = 2**63


def reduced(name: str, x: Value, axes: Sequence[int], *, keepdims: bool = True) -> Value:
    """The reduction `name` along `axes`, of which there is at least one."""
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes)
    return computed(name, shape, [x], integers(axes), keepdims=int(keepdims))


@rule(Reduce)
def _reduce(op: Reduce, y: Value, x: Value) -> Value:
    if x.dtype is DataType.UINT64 and op.combine is not each.add:  # Keeps their order as int64.
        return reduced(NAMES[op.combine], x ^ SIGN_BIT, op.axes) ^ SIGN_BIT
    return reduced(NAMES[op.combine], x, op.axes)


@rule(Running)
def _running(op: Running, y: Value, x: Value) -> Value:
    if op.combine is each.add:
        return computed("CumSum", y.shape, [x], literal(op.axis, DataType.INT64))
    return unbounded(op, x).decompose(x)
