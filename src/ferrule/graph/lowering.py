"""From a graph's nodes to an IR function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ferrule.core import dims
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, blaming
from ferrule.core.precision import Precision
from ferrule.core.settings import Optimization, Settings
from ferrule.graph.node import Node, nodes_behind
from ferrule.graph.operations import OPERATIONS, Context
from ferrule.ir import random
from ferrule.ir.elementwise import cast
from ferrule.ir.function import Function
from ferrule.ir.leaves import Input, State, constant, literal
from ferrule.ir.value import TensorType, Value, originating
from ferrule.ir.views import Detach, Identity, reshape
from ferrule.passes.recognize import recognize
from ferrule.passes.recognize.looking import Watched
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.graph.graph import Graph
    from ferrule.graph.tensor import Tensor
    from ferrule.graph.weight import Weight


def lower_node(node: Node, context: Context, sources: Sequence[Value]) -> tuple[Value, ...]:
    with blaming(node.label), originating(node.label):
        results = OPERATIONS[node.operation](context, *sources, **node.settings)
        # Every tensor needs a value of its own, or its gradient could not be told from its source's.
        return tuple(
            Identity()(x) if x in sources else x for x in (results if isinstance(results, tuple) else [results])
        )


class _Rehearsal:
    """The context in which a node is lowered just to check it and to learn its results' types."""

    training = False

    def random_key(self, seed: int | None = None) -> Value:
        return literal(0, DataType.UINT64)

    def is_frozen(self, parameter: Value) -> bool:
        return False

    def update(self, parameter: Value, change: Callable[[Value], Value]) -> None:
        change(parameter)


def result_types(node: Node) -> list[TensorType]:
    sources = [Input(number, source._type)() for number, source in enumerate(node.sources)]
    return [result.type for result in lower_node(node, _Rehearsal(), sources)]


class Lowering:
    """Builds one function from the tensors that are asked for.

    `own` gives the executable's storage for a state's node; `randomness` holds its seed, its number and its
    count of runs. The inputs in `fixed` are read from those weights.
    """

    def __init__(
        self,
        graph: Graph,
        own: Callable[[Node], Storage],
        randomness: Sequence[Storage],
        precision: Precision,
        fixed: Mapping[str, Weight],
        *,
        training: bool,
    ) -> None:
        self.graph, self.precision, self.training = graph, precision, training
        self._own, self._randomness, self._fixed = own, randomness, fixed
        self._stopped: set[Tensor] = set()
        self.values: dict[Tensor, Value] = {}
        self.inputs: dict[str, Value] = {}
        self.states: dict[Storage, Value] = {}
        self.weights: dict[Value, Weight] = {}
        self.trained: set[Value] = set()
        self.updates: dict[Value, Value] = {}
        self.companions: dict[Value, Value] = {}
        self.rank: Storage | None = None
        """That of this process, if each is to draw its own random numbers."""
        self._axes: set[str] = set()
        self._recognizing = Settings.read().enables(Optimization.RECOGNIZE)
        self._watched = {x for node in graph._nodes if node.operation == "gradient" for x in node.sources[1:]}

    def mark(self, *, watched: Iterable[Tensor], stopped: Iterable[Tensor]) -> None:
        """Before any lowering: the tensors whose gradients will be asked for, and those that let none pass."""
        self._watched.update(watched)
        self._stopped.update(tensor for tensor in stopped if tensor._node.sources)

    def lower(self, tensors: Sequence[Tensor]) -> list[Value]:
        for node in nodes_behind(tensors, self.values):
            self._axes |= node.named_axes()
            with originating(node.label):
                for tensor, value in zip(node.results, self._results(node), strict=True):
                    self.values[tensor] = Detach()(value) if tensor in self._stopped else value
        return [self.values[tensor] for tensor in tensors]

    def _results(self, node: Node) -> tuple[Value, ...]:
        match node.operation:
            case "input":
                return (self._input(node.name, node.results[0]._type),)
            case "parameter":
                value = self._weight(node.payload)
                self.weights[value] = node.payload
                return (value,)
            case "state":
                return (self.state(self._own(node)),)
            case "constant":
                return (self._recognized(node.results[0], constant(node.payload)),)
        results = lower_node(node, _NodeContext(self, node), [self.values[source] for source in node.sources])
        return tuple(map(self._recognized, node.results, results))

    def _input(self, name: str, type: TensorType) -> Value:
        weight = self._fixed.get(name)
        if weight is None or weight.storage.shape != type.shape:  # A fixed one is asked for only to name its axes.
            self.inputs[name] = Input(len(self.inputs), type)()
        if weight is None:
            return self.inputs[name]
        self.weights[self.state(weight.storage)] = weight
        return reshape(self.state(weight.storage), type.shape)

    def _recognized(self, tensor: Tensor, value: Value) -> Value:
        if not self._recognizing or tensor.graph is not self.graph:  # An optimizer's formulas hold no composites.
            return value
        return Watched()(recognize(value)) if tensor in self._watched else recognize(value)

    def _weight(self, weight: Weight) -> Value:
        if packed := weight.quantized:
            return cast(packed._value([self.state(part) for part in packed._storages]), weight.storage.dtype)
        if weight.literal:
            return reshape(constant(weight.storage.read().reshape(())), weight.storage.shape)
        return self.state(weight.storage)

    def state(self, storage: Storage) -> Value:
        if storage not in self.states:
            self.states[storage] = State(len(self.states), TensorType(storage.shape, storage.dtype))()
        return self.states[storage]

    def random_key(self, seed: int | None) -> Value:
        graph_seed, number, runs = map(self.state, self._randomness)
        self.updates[runs] = runs + 1
        number = number + (self.state(self.rank) << 32) if self.rank else number
        key = graph_seed if seed is None else literal(seed, DataType.UINT64)
        return random.derive(random.derive(key, number), runs)

    def lower_assignments(self) -> None:
        """Add the assignments to every state that is read, and to those that they read in turn."""
        pending = dict(self.graph._assignments)
        while due := [state for state in pending if state in self.values]:
            for state in due:
                (self.updates[self.values[state]],) = self.lower([pending.pop(state)])

    def function(self, outputs: Iterable[Value], *, changing: bool = True) -> Function:
        """The function of all that has been lowered. Unless `changing`, it leaves every state as it is."""
        self.find_axes()
        number = {value: position for position, value in enumerate(self.states.values())}
        return Function(
            inputs=tuple(value.type for value in self.inputs.values()),
            states=tuple(value.type for value in self.states.values()),
            outputs=tuple(outputs),
            updates={number[state]: new for state, new in self.updates.items() if changing},
            companions={number[slot]: number[parameter] for slot, parameter in self.companions.items()},
            precision=self.precision,
            trained=frozenset(number[weight] for weight in self.trained if weight in number),
            flushes=self.training,  # Gradients and an optimizer's averages decay into them.
            parameters=frozenset(number[weight] for weight in self.weights if weight in number),
        )

    def find_axes(self) -> None:
        """Ask for an input just for its shape, if a size is used that no other input gives."""
        for axis in sorted(self._axes):
            givers = [x for x in self.graph.inputs.values() if dims.Symbol(axis).dim in x.shape]
            if not any(giver in self.values for giver in givers):
                self.lower(givers[:1])


@dataclass(frozen=True)
class _NodeContext:
    lowering: Lowering
    node: Node

    @property
    def training(self) -> bool:
        return self.lowering.training and self.node.training

    def random_key(self, seed: int | None = None) -> Value:
        return random.derive(self.lowering.random_key(seed), self.node.stream)

    def is_frozen(self, parameter: Value) -> bool:
        return self._weight(parameter).frozen

    def update(self, parameter: Value, change: Callable[[Value], Value]) -> None:
        if self._weight(parameter).quantized:
            raise ArgumentError("the layer changes its weight as it runs, so that cannot be quantized.")
        updates = self.lowering.updates
        updates[parameter] = change(updates.get(parameter, parameter))

    def _weight(self, parameter: Value) -> Weight:
        if parameter not in self.lowering.weights:
            raise ArgumentError("the layer changes a parameter as it runs, so no other tensor can take its place.")
        return self.lowering.weights[parameter]
