"""A value whose gradient is given as other values."""

from dataclasses import dataclass

from ferrule.ir.autodiff import OlderThan
from ferrule.ir.composite import Composite
from ferrule.ir.value import TensorType, Value, ancestry, rebuild
from ferrule.ir.views import Detach


@dataclass(frozen=True)
class StandIn(Detach):
    """Holds the place of a value that only autodiff will know. The operand just gives it its type."""

    role: str


@dataclass(frozen=True)
class CustomGradient(Composite):
    """Its first operand, `y`. Then come stand-ins for the result's gradient and for the result, some sources, and
    the gradient of each in terms of those stand-ins. Only if it `captures` does a gradient flow into `y` too."""

    captures: bool

    def infer(self, y: TensorType, *others: TensorType) -> TensorType:
        return y

    def decompose(self, y: Value, *others: Value) -> Value:
        return y

    def gradient(
        self, dy: Value, result: Value, y: Value, dy_stand_in: Value, result_stand_in: Value, *others: Value
    ) -> tuple[Value | None, ...]:
        formulas = others[len(others) // 2 :]
        # What is older than the stand-ins stays as it is. Saying so keeps a chain of these linear.
        older = OlderThan(min(dy_stand_in.serial, result_stand_in.serial))
        read = [*formulas, *(x for value in ancestry(formulas, older) for x in value.operands)]
        known = {x: x for x in read if x in older} | {dy_stand_in: dy, result_stand_in: result}
        return (dy if self.captures else None, None, None, *rebuild(formulas, known), *[None] * len(formulas))
