"""Values whose gradients are given as other values."""

from collections.abc import Mapping
from dataclasses import dataclass

from ferrule.core.dtypes import DataType
from ferrule.ir.autodiff import OlderThan, or_zeros
from ferrule.ir.composite import Composite
from ferrule.ir.leaves import literal
from ferrule.ir.parts import OneOfSeveral
from ferrule.ir.value import TensorType, Value, ancestry, rebuild
from ferrule.ir.views import Detach


@dataclass(frozen=True)
class StandIn(Detach):
    """Holds the place of a value that only autodiff will know. The operand just gives it its type."""

    role: str


@dataclass(frozen=True)
class CustomGradient(Composite):
    """The handle of `count` results. Its operands are those results, stand-ins for their gradients and for themselves,
    some sources, and the gradient of each source in terms of the stand-ins.

    Only if it `captures` do gradients flow into the results too.
    """

    count: int
    captures: bool

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((), DataType.FLOAT32)

    def decompose(self, *operands: Value) -> Value:
        return literal(0, DataType.FLOAT32)

    def gradient(self, dys: Mapping[int, Value], handle: Value, *operands: Value) -> tuple[Value | None, ...]:
        count = self.count
        ys, stand_ins, others = operands[:count], operands[count : 3 * count], operands[3 * count :]
        formulas = others[len(others) // 2 :]
        incoming = [or_zeros(dys.get(number), y) for number, y in enumerate(ys)]
        # What is older than the stand-ins stays as it is. Saying so keeps a chain of these linear.
        older = OlderThan(min(stand_in.serial for stand_in in stand_ins))
        read = [*formulas, *(x for value in ancestry(formulas, older) for x in value.operands)]
        known = {x: x for x in read if x in older}
        known |= dict(zip(stand_ins, [*incoming, *results_of(handle)], strict=True))
        captured = (dys.get(number) if self.captures else None for number in range(count))
        return (*captured, *[None] * len(stand_ins), *rebuild(formulas, known), *[None] * len(formulas))


@dataclass(frozen=True)
class CustomResult(OneOfSeveral, Composite):
    """Its second operand, whose gradient goes to the first, a `CustomGradient`."""

    def infer(self, handle: TensorType, y: TensorType) -> TensorType:
        return y

    def decompose(self, handle: Value, y: Value) -> Value:
        return y


def results_of(handle: Value) -> tuple[Value, ...]:
    assert isinstance(handle.op, CustomGradient)
    return tuple(CustomResult(number)(handle, y) for number, y in enumerate(handle.operands[: handle.op.count]))
