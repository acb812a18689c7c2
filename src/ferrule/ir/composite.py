"""Operations that keep their identity for autodiff and for back ends, but are made of primitives."""

from dataclasses import dataclass
from typing import Any

from ferrule.ir.autodiff import backpropagate, or_zeros
from ferrule.ir.value import Primitive, TensorType, Value
from ferrule.ir.views import Identity


class Composite(Primitive):
    """A back end may take it whole; otherwise its decomposition stands in for it.

    A gradient that needs a value from inside the decomposition just builds it again. Equal values are
    merged before any kernel is made, so it is computed once and kept.
    """

    def decompose(self, *args: Any, **kwargs: Any) -> Value:
        """The same result from simpler operations, given each operand."""
        raise NotImplementedError

    def gradient(self, *args: Any, **kwargs: Any) -> tuple[Value | None, ...]:
        """Unless a subclass knows a shorter way, that of the decomposition."""
        dy, _, *operands = args
        return tuple(GradientOf(self, n)(dy, *operands) if x.dtype.is_float else None for n, x in enumerate(operands))


@dataclass(frozen=True)
class GradientOf(Composite):
    """The gradient of operand `index` of `op`, given that of its result and all its operands.

    It differentiates the decomposition only when that is made, which may depend on the bucket of sizes.
    """

    op: Composite
    index: int

    def infer(self, dy: TensorType, *operands: TensorType) -> TensorType:
        return operands[self.index]

    def decompose(self, dy: Value, *operands: Value) -> Value:
        # All gradients are built each time, so that the work which they share comes out equal, and merges.
        sources = [Identity()(x) if x.dtype.is_float else x for x in operands]
        floats = [x for x in sources if x.dtype.is_float]
        gradients = dict(zip(floats, backpropagate({self.op.decompose(*sources): dy}, floats), strict=True))
        return or_zeros(gradients[sources[self.index]], operands[self.index])
