"""Replacing a slice that starts at a place known only at run time, as in a cache of keys and values."""

from collections.abc import Iterable
from dataclasses import dataclass

from ferrule.core import dims
from ferrule.core.dims import Dim
from ferrule.ir.composite import Composite
from ferrule.ir.elements import Scheduled
from ferrule.ir.elementwise import where
from ferrule.ir.indexing import Gather, positions
from ferrule.ir.value import Requirement, TensorType, Value
from ferrule.ir.views import full


@dataclass(frozen=True)
class UpdateSlice(Composite):
    """`x` with `new` in place of as many positions along `axis`, from the int64 `start` on.

    If they do not lie within `x`, the result is unspecified.
    """

    axis: int

    def infer(self, x: TensorType, new: TensorType, start: TensorType) -> TensorType:
        return x

    def requirements(self, x: TensorType, new: TensorType, start: TensorType) -> Iterable[Requirement]:
        message = f"a slice of shape {new.shape} does not fit along axis {self.axis} of shape {x.shape}."
        return [Requirement(x.shape[self.axis] - new.shape[self.axis], message)]

    def decompose(self, x: Value, new: Value, start: Value) -> Value:
        within, length = positions(x.shape, self.axis) - start, new.shape[self.axis]
        return x if length == 0 else where((within >= 0) & (within < length), Gather(self.axis)(new, within), x)

    def gradient(self, dy: Value, y: Value, x: Value, new: Value, start: Value) -> tuple[Value | None, ...]:
        covered = Gather(self.axis)(dy, positions(new.shape, self.axis) + start)
        return self(dy, full(new.shape, 0, new.dtype), start), covered, None


@dataclass(frozen=True)
class WriteSlice(Scheduled):
    """`UpdateSlice` of a state, which touches just the slice if the result can take the state's memory."""

    axis: int

    overwrites_operand = True

    def infer(self, x: TensorType, new: TensorType, start: TensorType) -> TensorType:
        return x

    def work(self, y: Value) -> Dim:
        return 8 * dims.bound(y.operands[1].size)  # Traffic with memory, rather than arithmetic.
