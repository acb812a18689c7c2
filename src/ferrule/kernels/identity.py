"""Copying, converting and reshaping."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from ferrule.core.dims import Shape
from ferrule.core.errors import ShapeError, blaming
from ferrule.ir.views import concrete, filled_shape, reshape
from ferrule.kernels.access import Unknowns
from ferrule.kernels.arrangement import checked_shape
from ferrule.kernels.array import Array, as_array, shared
from ferrule.kernels.commands import CommandBuffer, Encoder, checked_buffer
from ferrule.kernels.gradients import UnaryGradientKernel
from ferrule.kernels.multiary import UnaryKernel
from ferrule.kernels.operand import Operand
from ferrule.kernels.properties import Property, at_least, optional, per_axis
from ferrule.kernels.temporary import Lease


class Identity(UnaryKernel, sealed=True):
    """A copy of the source, which makes a view contiguous. A destination of another type converts the values.

    With a `shape`, one of whose lengths may be -1, the copy has that shape and the same row-major order.
    """

    shape: Property[Any] = Property(None, optional(per_axis(at_least(-1))))
    _settable = ()
    _converts = True

    def reshape(
        self,
        cmd: CommandBuffer | None,
        source: Any,
        shape: Sequence[int],
        destination: Any = None,
        encoder: Encoder | None = None,
    ) -> Array | None:
        """`source` in `shape`: a copy into the `destination`, which is encoded in `cmd`; or with no destination a
        view, or None if the source's memory allows none. A view of a temporary array counts as a read of that."""
        with blaming(self._name):
            array = as_array(source)
            lengths = _resolved(array.shape, shape)
            if destination is not None:
                result: Array = self._with(shape=lengths).encode(
                    checked_buffer(cmd), array, destination, encoder=encoder
                )
                return result
            if cmd is not None or encoder is not None:
                checked_buffer(cmd, encoder)
            if lease := array._lease:
                lease.check(cmd or lease.cmd)
            if (arrangement := array._arrangement.reshaped(lengths)) is None or shared(source) is None:
                return None
            view = array._view(arrangement)
            if lease:
                view._lease = Lease(lease.cmd, lease.block)
                lease.set(lease.count - 1)
            return view

    def _define(self, sources: Sequence[Operand]) -> Operand:
        ((x, dtype, _),) = sources
        return Operand(x if self.shape is None else reshape(x, filled_shape(x.shape, self.shape)), dtype)

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        shape = self.shape and unknowns.shape(_resolved(shapes[0], self.shape))
        return self._with(shape=shape), [unknowns.shape(shapes[0])]


class IdentityGradient(UnaryGradientKernel, sealed=True):
    """dY, in the shape and type of the source."""

    _forward_type = Identity


def _resolved(source: tuple[int, ...], shape: object) -> tuple[int, ...]:
    lengths = concrete(filled_shape(source, checked_shape(shape, least=-1)))
    if math.prod(lengths) != math.prod(source):
        raise ShapeError(f"cannot reshape {source} to {shape}, which has another number of elements.")
    return lengths
