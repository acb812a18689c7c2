"""Operations that keep their identity for autodiff and for back ends, but are made of primitives."""

from typing import Any

from ferrule.ir.value import Primitive, Value


class Composite(Primitive):
    """A back end may take it whole; otherwise its decomposition stands in for it.

    A gradient that needs a value from inside the decomposition just builds it again. Equal values are
    merged before any kernel is made, so it is computed once and kept.
    """

    def decompose(self, *args: Any, **kwargs: Any) -> Value:
        """The same result from simpler operations, given each operand."""
        raise NotImplementedError
