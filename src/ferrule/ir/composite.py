"""Operations that keep their identity for autodiff and for back ends, but are made of primitives."""

from typing import Any

from ferrule.ir.autodiff import backpropagate
from ferrule.ir.value import Primitive, Value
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
        sources = [Identity()(x) if x.dtype.is_float else x for x in operands]
        floats = [x for x in sources if x.dtype.is_float]
        gradients = dict(zip(floats, backpropagate({self.decompose(*sources): dy}, floats), strict=True))
        return tuple(map(gradients.get, sources))
