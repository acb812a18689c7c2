"""Gradient kernels. None has code of its own: each differentiates the forward kernel that its state recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, OutOfRangeError, ShapeError, blaming
from ferrule.core.recent import remember
from ferrule.ir.autodiff import backpropagate, or_zeros
from ferrule.ir.elementwise import cast
from ferrule.ir.user import Signature
from ferrule.ir.views import Identity, assume_shape
from ferrule.kernels.access import Unknowns
from ferrule.kernels.arrangement import checked_shape
from ferrule.kernels.binding import MOST_BINDINGS
from ferrule.kernels.commands import CommandBuffer, Encoder
from ferrule.kernels.descriptor import ArrayDescriptor
from ferrule.kernels.multiary import MultiaryKernel, check_state, listed, signature_of
from ferrule.kernels.operand import Operand
from ferrule.kernels.preparing import at_a_glance
from ferrule.kernels.properties import Property, at_least, instance_of
from ferrule.kernels.sources import BinarySources, MultiaryBase, UnarySource
from ferrule.kernels.state import GradientState
from ferrule.kernels.temporary import ordinary_allocator
from ferrule.quantization.array import QuantizedArray


class Backward(MultiaryKernel, sealed=True):
    """The gradient of source `index` of `forward`, from that of its result and then all its sources."""

    forward: Property[Any] = Property(None, instance_of(MultiaryKernel))
    index = Property(0, at_least(0))
    _settable = ()

    def _expand(self, sources: Sequence[Any]) -> tuple[MultiaryKernel, Sequence[Any]]:
        forward, parts = self.forward._expand(sources[1:])
        return self if forward is self.forward else self._variant(forward=forward), [sources[0], *parts]

    def _typed(self, dtypes: Sequence[DataType]) -> Self:
        return self._with(forward=self.forward._typed(dtypes[1:]))

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        forward, general = self.forward._generalize(unknowns, shapes[1:])
        return self._with(forward=forward), [(0,) * len(shapes[0]), *general]

    def _deduced(self, sources: Sequence[Signature]) -> Sequence[Shape]:
        return [self.forward._describe(sources[1:])[0], *(shape for shape, _ in sources[1:])]

    def _define(self, sources: Sequence[Operand]) -> Operand:
        dy, *others = sources
        if self.index >= len(others):
            raise OutOfRangeError(f"source_gradient_index is {self.index}, but there are {len(others)} sources.")
        chosen = others[self.index]
        if not chosen.dtype.is_float:
            raise DataTypeError(f"only floats have gradients, but source {self.index} holds {chosen.dtype}.")
        if not dy.dtype.is_float:
            raise DataTypeError(f"source_gradient must hold floats, but holds {dy.dtype}.")
        x = Identity()(chosen.value)  # A value of its own, even if the same tensor is another source too.
        others[self.index] = Operand.of(x)
        result = self.forward._trace(others)
        y = result.exact or result.value
        message = f"source_gradient has shape {dy.shape}, but the forward result has shape {y.shape}."
        seed = cast(assume_shape(dy.value, y.shape, message), y.dtype)
        return Operand.of(or_zeros(backpropagate({y: seed}, [x])[0] if y.dtype.is_float else None, x))


class MultiaryGradientKernel(MultiaryBase, sealed=True):
    """The gradient of source `source_gradient_index` of any kernel, whose gradient state tells which.

    `source_gradient` is the gradient of the forward result. The result has the shape and type of the chosen source.
    """

    source_gradient_index = Property(0, at_least(0))
    _settable = ()
    _forward_type: ClassVar[type[MultiaryKernel]] = MultiaryKernel
    _index: ClassVar[int | None] = None
    """The only source that this kind of kernel serves."""

    def __init__(self, source_gradient_index: int | None = None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.source_gradient_index = (self._index or 0) if source_gradient_index is None else source_gradient_index

    def __call__(self, *sources: Any, source_gradient: Any, state: GradientState, destination: Any = None) -> Any:
        """Encode, commit and wait. On a graph's tensors, add a node instead."""
        arrays = (source_gradient, *sources)
        looks, addresses = at_a_glance(arrays, destination)
        forward = state._kernel if isinstance(state, GradientState) and state._cmd is None else None
        key = (looks, forward._key(), *state._sources) if looks and forward else None
        if (backward := self._memo.get(key)) is None:  # Otherwise the like of this call has passed the checks.
            backward = self._backward(sources, state, None)
            if key and self._allocator is ordinary_allocator:
                remember(self._memo, key, backward, MOST_BINDINGS)
        return backward._call(arrays, destination, looks, addresses)

    def encode(
        self,
        cmd: CommandBuffer,
        sources: Any,
        source_gradient: Any,
        state: GradientState,
        destination: Any = None,
        *,
        encoder: Encoder | None = None,
    ) -> Any:
        """Record the work in `cmd`. Returns the destination, which is overwritten."""
        backward = self._backward(listed(sources), state, cmd)
        return backward.encode(cmd, [source_gradient, *listed(sources)], destination, encoder=encoder)

    def destination_descriptor(self, sources: Any, state: GradientState | None = None) -> ArrayDescriptor:
        """The type and shape of the result: those of the chosen source."""
        with blaming(self._name):
            if state is not None:
                check_state(state, self._forward_type)
            shape, dtype = signature_of(self._chosen(listed(sources)))
            return ArrayDescriptor(dtype, checked_shape(shape))

    def _chosen(self, sources: Sequence[Any]) -> Any:
        index = self.source_gradient_index
        self._check_count(len(sources))
        if self._index not in (None, index):
            raise ArgumentError(
                f"source_gradient_index is {index}, but this kind of kernel serves source {self._index}."
            )
        if index >= len(sources):
            raise OutOfRangeError(f"source_gradient_index is {index}, but there are {len(sources)} sources.")
        if isinstance(sources[index], QuantizedArray):
            raise DataTypeError(f"only floats have gradients, but source {index} is a QuantizedArray.")
        return sources[index]

    def _backward(self, sources: Sequence[Any], state: GradientState, cmd: CommandBuffer | None) -> Backward:
        with blaming(self._name):
            check_state(state, self._forward_type)
            self._chosen(sources)
            if state.is_temporary and state._cmd is not cmd:
                raise ArgumentError("a temporary state can be used only in the command buffer that filled it.")
            if (given := list(map(signature_of, sources))) != state._sources:
                shown = (
                    ", ".join(f"{dtype}{list(shape)}" for shape, dtype in each) for each in (state._sources, given)
                )
                raise ShapeError("the state is that of sources {}, but these are {}.".format(*shown))
        key = state._forward._key()
        if (backward := self._memo.get(key)) is None:
            backward = self._sibling(Backward, {"forward": state._forward, "index": self.source_gradient_index})
            backward._label = self._name
            remember(self._memo, key, backward, MOST_BINDINGS)
        if self._allocator is not ordinary_allocator:  # It is told of this kernel, whose copies share the memo.
            backward = backward.copy()
            backward._allocator = lambda cmd, descriptor, _: self._allocator(cmd, descriptor, self)
        return backward


class UnaryGradientKernel(UnarySource, MultiaryGradientKernel, sealed=True):
    """The gradient of the source of a kernel that has one."""

    _index = 0


class BinaryPrimaryGradientKernel(BinarySources, MultiaryGradientKernel, sealed=True):
    """The gradient of the first source of a kernel that has two."""

    _index = 0


class BinarySecondaryGradientKernel(BinarySources, MultiaryGradientKernel, sealed=True):
    """The gradient of the second source of a kernel that has two."""

    _index = 1
