"""Kernels that compute one array from several."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

from ferrule.core.arguments import flag
from ferrule.core.dims import Shape
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, DeviceError, FerruleError, blaming, one
from ferrule.core.precision import Precision
from ferrule.core.recent import remember
from ferrule.graph.tensor import Tensor
from ferrule.ir.leaves import Input
from ferrule.ir.user import Signature
from ferrule.ir.value import TensorType
from ferrule.kernels.access import Unknowns
from ferrule.kernels.arrangement import Arrangement, checked_shape
from ferrule.kernels.array import Array, as_array, shared
from ferrule.kernels.binding import MOST_BINDINGS, Binding
from ferrule.kernels.choices import KernelOptions
from ferrule.kernels.commands import CommandBuffer, Encoder, checked_buffer, wait_for_committed
from ferrule.kernels.descriptor import ArrayDescriptor
from ferrule.kernels.nodes import add_node
from ferrule.kernels.operand import Operand
from ferrule.kernels.preparing import at_a_glance, binding_for, in_place, prepare
from ferrule.kernels.sources import BinarySources, MultiaryBase, UnarySource
from ferrule.kernels.state import GradientState
from ferrule.kernels.temporary import ordinary_allocator
from ferrule.kernels.window import PLAIN, Window
from ferrule.quantization.array import QuantizedArray
from ferrule.runtime.storage import Storage

GROUPED = KernelOptions.INSERT_DEBUG_GROUPS.value


class MultiaryKernel(MultiaryBase):
    """A kernel that computes one array from a list of sources.

    A source is an array of Ferrule's, of NumPy's or with DLPack, with any strides; so is a destination. A kernel on a
    GPU copies the sources that are on the host.
    """

    _state_type: ClassVar[type[GradientState]] = GradientState
    _converts: ClassVar[bool] = False
    """Whether a destination may have any type. Otherwise only a float result may go into another float type."""

    def __call__(self, *sources: Any, destination: Any = None, return_state: bool = False) -> Any:
        """Encode, commit and wait. Returns the destination, or with `return_state` also the gradient state.

        If a source is a graph's tensor, the result is too: the kernel adds a node, and other sources become constants.
        """
        if return_state is False:
            return self._call(sources, destination, *at_a_glance(sources, destination))
        with blaming(self._name):
            wanted, result = flag("return_state", return_state), self(*sources, destination=destination)
            if not wanted:
                return result
            self._fill(state := self._state_type(), sources, destination, None)
            return result, state

    def _call(self, sources: Sequence[Any], destination: Any, looks: Hashable, addresses: list[Any]) -> Any:
        """Arrays that look like those of an earlier call have passed every check that their addresses leave alone."""
        try:
            binding: Binding | None = self._memo.get(looks)
            if binding is None or (destination is not None and binding.near(addresses)):
                return self._call_afresh(sources, destination, looks)
            if destination is None:
                destination = binding.allocate()
                addresses.append(destination._address)
            elif type(destination) is not Array:
                destination = shared(destination)
            wait_for_committed()
            binding.run(addresses)
            return destination
        except FerruleError as error:  # `blaming` would take a fifth of a small call.
            error.culprit = error.culprit or self._name
            raise

    def _call_afresh(self, sources: Sequence[Any], destination: Any, looks: Hashable) -> Any:
        kernel, parts = self._expand(sources)
        for source in parts:
            if isinstance(source, Tensor):
                if destination is not None:
                    raise ArgumentError("a kernel on a graph's tensors returns a tensor, and takes no destination.")
                return kernel._add_node(parts)
        if self._allocator is not ordinary_allocator or self._options & GROUPED:
            cmd = CommandBuffer(self.device)
            result = self.encode(cmd, sources, destination)
            result._check_host_access()
            cmd.commit()
            cmd.wait_until_completed()
            return result
        result, step = prepare(kernel, parts, destination, None)
        wait_for_committed()
        step()
        if looks and (arrangements := in_place(kernel, parts, sources)):
            binding = binding_for(kernel, arrangements, None if destination is None else result._arrangement)
            remember(self._memo, looks, binding, MOST_BINDINGS)
        return result

    def encode(
        self,
        cmd: CommandBuffer,
        sources: Any,
        destination: Any = None,
        *,
        result_state: GradientState | None = None,
        return_state: bool = False,
        state_is_temporary: bool = False,
        encoder: Encoder | None = None,
    ) -> Any:
        """Record the work in `cmd`, with the properties as they are now. `sources` is a list, or the only source.

        Returns the destination, from `destination_allocator` if none is given; or with `return_state`, it and a
        gradient state. A `result_state` is filled in.
        """
        with blaming(self._name):
            checked_buffer(cmd, encoder)
            if cmd.device != self.device:
                raise DeviceError(f"the kernel is for {self.device}, but the command buffer is for {cmd.device}.")
            if result_state is not None and type(result_state) not in (GradientState, self._state_type):
                raise DataTypeError(f"result_state must be {one(self._state_type)}, but is {result_state!r}.")
            state = result_state or (self._state_type() if flag("return_state", return_state) else None)
            if flag("state_is_temporary", state_is_temporary) and state is None:
                raise ArgumentError("state_is_temporary needs return_state or a result_state.")
            kernel, parts = self._expand(sources := listed(sources))
            result, step = prepare(kernel, parts, destination, cmd)
            if state is not None:
                self._fill(state, sources, destination, cmd if state_is_temporary else None)
        cmd._add(self._name, step, grouped=bool(self._options & GROUPED))
        for lease in {source._lease for source in parts if isinstance(source, Array) and source._lease}:
            lease.set(lease.count - 1)
        return (result, state) if return_state else result

    def destination_descriptor(self, sources: Any, state: GradientState | None = None) -> ArrayDescriptor:
        """The type and shape of the result for `sources`, which may be descriptors. Nothing runs.

        With a `state`, the properties are those that it recorded.
        """
        with blaming(self._name):
            if state is not None:
                check_state(state, type(self))
            kernel, parts = (self if state is None else state._forward)._expand(listed(sources))
            shape, dtype = kernel._describe(list(map(signature_of, parts)))
            return ArrayDescriptor(dtype, checked_shape(shape))

    def result_state(self, sources: Any, source_states: Any = None, destination: Any = None) -> GradientState:
        """The gradient state of a call with these arrays, descriptors or tensors.

        A state describes one call alone, so the `source_states` are only checked to be states.
        """
        with blaming(self._name):
            for state in listed(source_states or ()):
                if state is not None:
                    check_state(state, MultiaryKernel)
            kernel, parts = self._expand(sources := listed(sources))
            kernel._describe(list(map(signature_of, parts)))
            state = self._state_type()
            self._fill(state, sources, destination, None)
            return state

    # What a kind of kernel supplies

    def _define(self, sources: Sequence[Operand]) -> Operand:
        """The result in the IR. This is also the shape rule, and refuses sources that do not suit.

        It sees the sizes of a call, the named axes of a graph, or what `_generalize` gave.
        """
        raise DataTypeError("a base of kernels computes nothing itself. Derive your own from fr.kernels.UserKernel.")

    def _typed(self, dtypes: Sequence[DataType]) -> Self:
        """The kernel with whatever it infers from its sources' types made explicit, for `_generalize`."""
        return self

    def _generalize(self, unknowns: Unknowns, shapes: Sequence[tuple[int, ...]]) -> tuple[Self, Sequence[Shape]]:
        """The kernel and the sources' `shapes`, with symbols for all that should not take a new plan."""
        return self, unknowns.alike(shapes)

    def _deduced(self, sources: Sequence[Signature]) -> Sequence[Shape]:
        """The shapes from `_generalize`, with any filled in that it takes a trace to know."""
        return [shape for shape, _ in sources]

    def _expand(self, sources: Sequence[Any]) -> tuple[MultiaryKernel, Sequence[Any]]:
        """A kernel and sources that do the same, with each source that stands for several replaced by those."""
        return self, sources

    def _fitted(self, shape: tuple[int, ...]) -> Self:
        """The kernel for a destination of `shape`, if a destination sets the lengths of its result."""
        return self

    def _clipped(self, destination: Arrangement) -> tuple[Self, Arrangement]:
        """The part of `destination` that a fitted kernel writes, and the kernel whose whole result that is."""
        return self, destination

    def _seen(self, source: Operand, window: Window) -> Operand:
        """`source` through its window."""
        return source if window == PLAIN else window._read(source, window._walks(source.shape), self.edge_value)

    def _overwritable(self, count: int) -> int | None:
        """Which of `count` sources the destination may be."""
        return None

    def _add_node(self, sources: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
        return add_node(self, sources)

    @property
    def _precision(self) -> Precision:
        return Precision.TF32 if KernelOptions.ALLOW_REDUCED_PRECISION in self._options else Precision.FLOAT32

    # Tracing

    def _trace(self, sources: Sequence[Operand]) -> Operand:
        """The result of `sources`, each seen through its window."""
        return self._define(self._all_seen(sources))

    def _trace_all(self, sources: Sequence[Operand]) -> Sequence[Operand]:
        """The results that a node has."""
        return [self._trace(sources)]

    def _all_seen(self, sources: Sequence[Operand]) -> list[Operand]:
        self._check_count(len(sources))
        return [self._seen(source, self._window(number)) for number, source in enumerate(sources)]

    def _describe(self, sources: Sequence[Signature]) -> Signature:
        result = self._trace(stand_ins(sources))
        return result.shape, result.dtype

    def _fill(self, state: GradientState, sources: Sequence[Any], destination: Any, cmd: CommandBuffer | None) -> None:
        kernel = self if destination is None else self._fitted(checked_shape(signature_of(destination)[0]))
        state._fill(kernel, list(map(signature_of, sources)), cmd)


class UnaryKernel(UnarySource, MultiaryKernel):
    """A kernel of one source, whose window is its `offsets`, `strides`, `kernel_sizes`, `dilation_rates` and
    `edge_mode`."""


class BinaryKernel(BinarySources, MultiaryKernel):
    """A kernel of a primary and a secondary source, whose windows are its `primary_offsets`, `secondary_strides`
    and so on."""


def stand_ins(sources: Sequence[Signature]) -> list[Operand]:
    return [Operand(Input(n, TensorType(shape, dtype.carrier))(), dtype) for n, (shape, dtype) in enumerate(sources)]


def listed(sources: Any) -> Sequence[Any]:
    return sources if isinstance(sources, list | tuple) else [sources]


def signature_of(source: Any) -> Signature:
    if isinstance(source, QuantizedArray):
        return source.shape, DataType.FLOAT32
    described = source if isinstance(source, Tensor | ArrayDescriptor | Storage) else as_array(source)
    return described.shape, described.dtype


def check_state(state: object, kind: type[MultiaryKernel]) -> None:
    if not isinstance(state, GradientState):
        raise DataTypeError(f"expected a GradientState, but got {state!r}.")
    if not isinstance(state._forward, kind):
        raise ArgumentError(f"the state is that of {one(type(state._forward))}, not of {one(kind)}.")
