"""A graph on a device: the state that it has there, and the routines that are lowered for it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ferrule.core.arguments import integer, text
from ferrule.core.dtypes import DataType, Number
from ferrule.core.errors import ArgumentError, DataTypeError, blaming, listing, one
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization
from ferrule.graph.graph import Graph
from ferrule.graph.ledger import StateDeclaration
from ferrule.graph.lowering import Lowering
from ferrule.graph.node import Node
from ferrule.graph.running.feeds import Feeds
from ferrule.graph.running.links import Links
from ferrule.graph.running.options import CompilationOption, Option, Options, chosen
from ferrule.graph.running.routine import Draft, Inputs, Observed, Outcome, Routine
from ferrule.graph.tensor import Tensor
from ferrule.graph.weight import Weight
from ferrule.runtime.array import Array
from ferrule.runtime.device import Device, Share, as_device, backend_of
from ferrule.runtime.feeding import Feeder
from ferrule.runtime.guards import Guard, Queue, combine
from ferrule.runtime.plan import Site
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.graph.layer import Layer

SWITCHES_OFF = {
    CompilationOption.DEBUG_LAYERS: Optimization.FUSE,
    CompilationOption.DISABLE_LAYER_FUSION: Optimization.FUSE,
    CompilationOption.DETERMINISTIC: Optimization.RACES,
}


class Deployment:
    """What an executable holds between its calls. `Runner` adds the calls."""

    _outputs: dict[str, Tensor]

    def __init__(
        self,
        graph: Graph,
        device: Device | str,
        threads: int | None,
        precision: Precision | str | None,
        options: Options,
    ) -> None:
        if not isinstance(graph, Graph):
            raise DataTypeError(f"expected a Graph, but got {one(type(graph))}.")
        self._graph, self._device, self._revision = graph, as_device(device), graph._revision
        threads = Share.threads if threads is None else integer("threads", threads, least=1)
        self._precision = Precision.FLOAT32 if precision is None else Precision(precision)
        self._options = chosen(options)
        backend = backend_of(self._device)
        disabled = [optimization for option, optimization in SWITCHES_OFF.items() if option in self._options]
        self._site = Site(backend, threads, graph._guard, disabled)
        self._feeds = Feeds(graph, Feeder(Site(backend, threads, Guard())))  # Feeding waits for no submitted work.
        self._links = Links(graph._guard, keeps=CompilationOption.LINK_GRAPHS in self._options)
        self._states: dict[StateDeclaration, Storage] = {}
        self._randomness = [self._scalar(start, DataType.UINT64) for start in (graph.seed, 0, 0)]
        self._changes_seen, self._premises = -1, list[object]()
        self._made: dict[Hashable, Routine] = {}
        self._compiled_sizes: list[Mapping[str, int]] = []
        self._queue = Queue()
        self._observed: dict[Observed, Array] = {}
        self._layer_profile: dict[str, float] = {}
        self._plain: Callable[[Inputs], Outcome] | None = None
        """What runs the main routine, while a call of it is all that `execute` has to do."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {listing(self._outputs)} on {self._device}>"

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
    def options(self) -> frozenset[Option]:
        """The options that were given."""
        return self._options

    # Routines

    def _main(self) -> Routine:
        raise NotImplementedError

    def _compiled(self) -> Iterable[Routine]:
        """What `compile` covers."""
        return [self._main()]

    def _ways_to_run(self) -> Iterable[Routine]:
        """What `device_memory_size` covers after it, and `compile` itself under the option `"link_graphs"`."""
        return [self._main()]

    def _routine(self, make: Callable[..., Draft], *arguments: Hashable) -> Routine:
        """The routine of the draft `make(self, *arguments)`. It is made again only if its premises have changed."""
        if self._changes_seen != Weight.changes or CompilationOption.DEBUG_LAYERS in self._options:
            self._changes_seen, earlier, self._premises = Weight.changes, self._premises, self._present_premises()
            if list(map(id, earlier)) != list(map(id, self._premises)):
                self._forget()
        key = make, arguments
        if key not in self._made:
            self._made[key] = Routine(make(self, *arguments), self._site, self._feeds.feeder)
        return self._made[key]

    def _present_premises(self) -> list[object]:
        """What routines depend on that can change without this executable being told."""
        weights = (parameter._weight for parameter in self._graph._parameters.values())
        return [*(weight.quantized or weight.literal for weight in weights), *self._debugged()]

    def _debugged(self) -> list[Layer]:
        debugging = CompilationOption.DEBUG_LAYERS in self._options
        return [layer for layer in self._graph.layers if layer.is_debugging_enabled] if debugging else []

    def _forget(self) -> None:
        self._made, self._plain, self._compiled_sizes = {}, None, []

    @contextmanager
    def _changing(self, *, lower_again: bool = True) -> Iterator[None]:
        """A block that replaces some attributes. If it fails, or the routines cannot be made, they are put back."""
        with self._locked():
            before = vars(self).copy()
            try:
                if lower_again:
                    self._forget()
                yield
                self._main()
            except BaseException:
                vars(self).update(before)
                raise

    def _lowering(self, *, training: bool) -> Lowering:
        if self._revision != self._graph._revision:
            raise ArgumentError("substitute has changed the graph since this executable was made. Make a new one.")
        return Lowering(
            self._graph, self._own_state, self._randomness, self._precision, self._feeds.fixed, training=training
        )

    def _forward(self, lowering: Lowering, outputs: Mapping[str, Tensor], *, changing: bool = True) -> Draft:
        """The draft that computes `outputs`. If it is `changing`, it also assigns states and gives the results of
        the debugged layers that it passes on the way."""
        draft = Draft(lowering, dict(zip(outputs, lowering.lower(list(outputs.values())), strict=True)), changing)
        if changing:
            lowering.lower_assignments()
            debugged = (tensor for layer in self._debugged() for tensor in self._graph.result_tensors(layer))
            draft.outputs |= {Observed(x, False): lowering.values[x] for x in debugged if x in lowering.values}
        return draft

    def _draft_inference(self) -> Draft:
        return self._forward(self._lowering(training=False), self._outputs)

    def _draft_inference_trial(self) -> Draft:
        return self._draft_inference().trial()

    # Setting up

    def _guards(self) -> set[Guard]:
        return self._graph._all_guards | self._links.guards

    def _locked(self) -> AbstractContextManager[object]:
        """Waits for submitted work, and keeps other threads from this graph and from those linked to it."""
        return combine(self._guards()).held if self._links.sources or self._links.readers else self._graph._locked()

    def _start(self) -> None:
        """Lower the main routine, and take a number: executables of one graph draw different random numbers, by the
        order in which they were made. A constructor calls this last, so that one that fails does not count."""
        with self._locked():
            self._main()
            self._randomness[1].write(np.array(self._graph._executables, np.uint64))
            self._graph._executables += 1

    def _scalar(self, number: Number, dtype: DataType) -> Storage:
        return Storage((), dtype, lambda: np.array(number, dtype.numpy), self._graph._guard)

    def _own_state(self, node: Node) -> Storage:
        declared = node.payload
        return self._states.setdefault(
            declared, Storage(declared.shape, declared.dtype, declared.initial, self._graph._guard)
        )

    def _named(self, outputs: Mapping[str, Tensor], noun: str = "output") -> dict[str, Tensor]:
        if not isinstance(outputs, Mapping):
            raise DataTypeError(f"{noun}s must map names to tensors, but is {one(type(outputs))}.")
        for name, tensor in outputs.items():
            with blaming(f"{noun} {text(f'the name of each {noun}', name)!r}"):
                self._graph._member(tensor)
        return dict(outputs)
