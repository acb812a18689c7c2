"""What inference and training graphs have in common: a device, private state, and calls by name."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import integer, text
from ferrule.core.dtypes import DataType, Number
from ferrule.core.errors import ArgumentError, DataTypeError, FerruleError, UnknownNameError, blaming, listing
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import Lowering
from ferrule.graph.node import Node
from ferrule.graph.options import CompilationOption, Options, chosen
from ferrule.graph.tensor import Tensor
from ferrule.ir.value import Value
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device, as_device, backend_of
from ferrule.runtime.executable import Executable
from ferrule.runtime.feeding import Feeder
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage


def check_known(names: Iterable[str], inputs: Mapping[str, Tensor]) -> None:
    if unknown := [name for name in names if name not in inputs]:
        raise UnknownNameError(f"the graph has no input {listing(unknown)}. Its inputs are {listing(inputs)}.")


class Routine:
    """A lowered function, called with inputs by name."""

    def __init__(self, lowering: Lowering, outputs: Mapping[str, Value], site: Site, *, changing: bool = True) -> None:
        function = lowering.function(outputs.values(), changing=changing)
        self.executable = Executable(function, list(lowering.inputs), list(lowering.states), site)
        self._graph, self._accept = lowering.graph, Feeder(site).accept
        self._inputs = [(name, value.dtype) for name, value in lowering.inputs.items()]
        self._outputs = list(outputs)

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if type(inputs) is not dict or len(inputs) != len(self._inputs):
            self._check_names(inputs)
        accept, arrays = self._accept, []
        try:
            for name, dtype in self._inputs:
                arrays.append(accept(inputs[name], dtype))
        except (FerruleError, KeyError):
            self._check_names(inputs)
            with blaming(f"input {name!r}"):
                raise
        return dict(zip(self._outputs, map(Array, self.executable.run(arrays)), strict=True))

    def _check_names(self, inputs: object) -> None:
        needed = [name for name, _ in self._inputs]
        if not isinstance(inputs, Mapping):
            raise DataTypeError(
                f"inputs must map the names {listing(needed)} to arrays, but is a {type(inputs).__name__}."
            )
        check_known(inputs, self._graph._inputs)
        if missing := [name for name in needed if name not in inputs]:
            raise UnknownNameError(f"input {listing(missing)} is missing. This call needs {listing(needed)}.")

    def compile(self, sizes: Mapping[str, int]) -> None:
        shapes = (tensor.shape for tensor in self.executable.function.inputs)
        needed = {symbol.name for shape in shapes for extent in shape for symbol in dims.symbols_of(extent)}
        if not isinstance(sizes, Mapping) or not needed <= set(sizes) <= self._graph._axes():
            raise UnknownNameError(
                f"compile needs a size for each of the axes {listing(sorted(needed))}, but got {sizes!r}."
            )
        self.executable.compile({name: integer(f"axis {name!r}", size, least=0) for name, size in sizes.items()})


class Runner:
    """A graph on a device."""

    def __init__(
        self,
        graph: Graph,
        device: Device | str,
        threads: int | None,
        precision: Precision | str | None,
        options: Options,
    ) -> None:
        if not isinstance(graph, Graph):
            raise DataTypeError(f"expected a Graph, but got a {type(graph).__name__}.")
        self._graph, self._device = graph, as_device(device)
        threads = sys.maxsize if threads is None else integer("threads", threads, least=1)
        self._precision = Precision.FLOAT32 if precision is None else Precision(precision)
        self._options = chosen(CompilationOption, options)
        unfused = CompilationOption.DISABLE_LAYER_FUSION in self._options
        self._site = Site(backend_of(self._device), threads, graph._guard, [Optimization.FUSE] * unfused)
        self._states: dict[str, Storage] = {}
        self._revision = graph._revision
        self._randomness = [self._scalar(start, DataType.UINT64) for start in (graph.seed, 0, 0)]

    @property
    def graph(self) -> Graph:
        """The graph that this runs."""
        return self._graph

    @property
    def device(self) -> Device:
        """Where it runs."""
        return self._device

    @property
    def precision(self) -> Precision:
        """What its products round their operands to."""
        return self._precision

    @property
    def options(self) -> frozenset[CompilationOption]:
        """The compilation options that were given."""
        return self._options

    @property
    def device_memory_size(self) -> int:
        """The bytes held for intermediate values. It is 0 at first, and final for the sizes compiled so far."""
        return self._site.arena.shape[0] + sum(routine.executable.prepared_bytes for routine in self._routines())

    def compile(self, sizes: Mapping[str, int] | None = None) -> None:
        """Compile now for the given length of each named axis, rather than at the first call."""
        self._main().compile({} if sizes is None else sizes)

    def reset_state(self) -> None:
        """Give every tensor from `Graph.state` its initial value again."""
        for name, storage in self._states.items():
            storage.write(self._graph._states[name]._node.payload.initial())

    def _take_number(self) -> None:
        """Executables of one graph draw different random numbers, by the order in which they were made.

        A constructor calls this last, so that one that fails does not count.
        """
        with self._graph._locked():
            self._randomness[1].write(np.array(self._graph._executables, np.uint64))
            self._graph._executables += 1

    def _main(self) -> Routine:
        raise NotImplementedError

    def _routines(self) -> Iterable[Routine]:
        return [self._main()]

    def _scalar(self, number: Number, dtype: DataType) -> Storage:
        return Storage((), dtype, lambda: np.array(number, dtype.numpy), self._graph._guard)

    def _own_state(self, node: Node) -> Storage:
        slot = node.payload
        return self._states.setdefault(slot.name, Storage(slot.shape, slot.dtype, slot.initial, self._graph._guard))

    def _lowering(self, *, training: bool) -> Lowering:
        if self._revision != self._graph._revision:
            raise ArgumentError("substitute has changed the graph since this executable was made. Make a new one.")
        return Lowering(self._graph, self._own_state, self._randomness, self._precision, training=training)

    def _named(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not isinstance(outputs, Mapping):
            raise DataTypeError(f"outputs must map names to tensors, but is a {type(outputs).__name__}.")
        for name, tensor in outputs.items():
            with blaming(f"output {text('the name of an output', name)!r}"):
                self._graph._member(tensor)
        return dict(outputs)

    def _forward(self, outputs: Mapping[str, Tensor], *, changing: bool = True) -> Routine:
        """The routine that computes `outputs` in inference mode."""
        lowering = self._lowering(training=False)
        values = lowering.lower(list(outputs.values()))
        lowering.lower_assignments()
        return Routine(lowering, dict(zip(outputs, values, strict=True)), self._site, changing=changing)
