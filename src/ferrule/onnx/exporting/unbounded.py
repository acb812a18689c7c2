"""Other decompositions for the composites whose own depend on a bucket of sizes. A file has no buckets."""

from dataclasses import dataclass, replace

from ferrule.core.dtypes import DataType
from ferrule.ir import elementwise as each
from ferrule.ir.attention import Attention
from ferrule.ir.composite import Composite, GradientOf
from ferrule.ir.joining import section, with_length
from ferrule.ir.leaves import literal
from ferrule.ir.running import Running
from ferrule.ir.scan import scan
from ferrule.ir.value import Value
from ferrule.ir.views import full, move_axis, pad
from ferrule.onnx.exporting.operators import computed
from ferrule.onnx.exporting.translation import rule


@dataclass(frozen=True)
class WholeAttention(Attention):
    """Attention whose decomposition holds all the scores at once."""

    _tile_by_tile = Attention._tile


@dataclass(frozen=True)
class RunningInSteps(Running):
    """A running product as a loop over the elements."""

    def decompose(self, x: Value) -> Value:
        def step(carries: list[Value], elements: list[Value]) -> tuple[list[Value], list[Value]]:
            combined = [self.combine(carries[0], elements[0])]
            return combined, combined

        # One more step lets the axis be empty.
        steps = move_axis(x, self.axis, 0)
        longer = pad(steps, (0,) * x.ndim, with_length(steps.shape, 0, steps.shape[0] + 1), self.identity)
        _, (stacked,) = scan(step, [full(steps.shape[1:], self.identity, x.dtype)], [longer])
        return move_axis(section(stacked, 0, 0, steps.shape[0]), 0, self.axis)


def unbounded(op: Composite, *operands: Value) -> Composite:
    """`op`, or its like with a decomposition for any sizes."""
    if isinstance(op, GradientOf):
        return replace(op, op=unbounded(op.op, *operands[1:]))
    if isinstance(op, Running) and not isinstance(operands[0].shape[op.axis], int):
        return RunningInSteps(**vars(op))
    return WholeAttention(**vars(op)) if isinstance(op, Attention) else op


@rule(GradientOf)
def _gradient(op: GradientOf, y: Value, dy: Value, *operands: Value) -> Value:
    if isinstance(op.op, Running) and op.op.combine is each.add:
        return computed("CumSum", y.shape, [dy], literal(op.op.axis, DataType.INT64), reverse=1)
    return unbounded(op, dy, *operands).decompose(dy, *operands)
