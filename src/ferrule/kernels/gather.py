"""Picking elements by index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from ferrule.core.arguments import axis_of, integer
from ferrule.core.dims import Shape
from ferrule.core.errors import DataTypeError, ShapeError
from ferrule.ir.indexing import checked, take
from ferrule.kernels.access import Unknowns
from ferrule.kernels.gradients import BinaryPrimaryGradientKernel
from ferrule.kernels.multiary import BinaryKernel
from ferrule.kernels.operand import Operand
from ferrule.kernels.properties import Property
from ferrule.kernels.state import GradientState


class GatherGradientState(GradientState):
    """The gradient state of a `Gather`."""

    @property
    def axis(self) -> int:
        """The axis that was indexed."""
        assert isinstance(self._forward, Gather)
        return self._forward.axis


class Gather(BinaryKernel, sealed=True):
    """Y[a..., j, b...] = X[a..., indices[j], b...], along `axis`, for data of any type and a list of indices.

    Negative indices count from the end. One that is out of range is an `IndexError`, and nothing is written.
    """

    axis = Property(-1, integer)
    _settable = ()
    _state_type = GatherGradientState

    def _define(self, sources: Sequence[Operand]) -> Operand:
        x, indices = sources
        if len(indices.shape) != 1:
            raise ShapeError(f"the indices must have one axis, but have shape {indices.shape}.")
        if not indices.dtype.is_integer:
            raise DataTypeError(f"the indices must be integers of 8 to 64 bits, but are {indices.dtype}.")
        axis = axis_of(self.axis, len(x.shape))
        return Operand(take(x.value, checked(indices.value, x.shape[axis], from_end=True), axis), x.dtype)

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        return self, list(map(unknowns.shape, shapes))


class GatherGradient(BinaryPrimaryGradientKernel, sealed=True):
    """dX[a..., p, b...] is the sum of dY[a..., j, b...] over all j that picked p: in float32, and in order of j."""

    _forward_type = Gather
