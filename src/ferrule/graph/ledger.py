"""The tables behind a graph, and the steps by which nodes, calls, weights and states enter them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from ferrule.core import dims
from ferrule.core.arguments import text
from ferrule.core.dims import Dim
from ferrule.core.dtypes import DataType, HostArray
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, UnknownNameError, blaming, listing, one
from ferrule.core.limits import check_shape
from ferrule.graph.initializers import first_values
from ferrule.graph.lowering import result_types
from ferrule.graph.node import Call, Node
from ferrule.graph.parameters import Parameter
from ferrule.graph.tensor import Tensor, lengths
from ferrule.graph.weight import Weight
from ferrule.ir.value import TensorType
from ferrule.quantization.array import QuantizedArray
from ferrule.runtime.guards import Guard, combine
from ferrule.runtime.storage import Storage

if TYPE_CHECKING:
    from ferrule.graph.graph import Graph
    from ferrule.graph.layer import Layer

DEEPEST_BLOCK = 100  # Of those whose names are reserved. The time for a name grows with the square of its depth.


@dataclass(frozen=True, eq=False)
class StateDeclaration:
    """What `Graph.state` was told. Each executable has its own storage for the state."""

    name: str
    shape: tuple[int, ...]
    dtype: DataType
    initial: Callable[[], HostArray]


class Ledger:
    """The part of `Graph` that the rest of this package uses, and users do not."""

    def __init__(self, seed: int, dtype: DataType) -> None:
        self._seed, self._dtype = seed, dtype
        self._nodes: list[Node] = []
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        self._parameters: dict[str, Parameter] = {}
        self._adopted: dict[object, Parameter] = {}  # By `Weight.identity`.
        self._states: dict[str, Tensor] = {}
        self._assignments: dict[Tensor, Tensor] = {}
        self._layer_names: dict[str, None] = {}
        self._calls: list[Call] = []  # In the order in which they began.
        self._labels: dict[str, Tensor] = {}
        self._layer_results: dict[str, Tensor] = {}
        self._scope, self._training = "", True
        self._call: Call | None = None
        self._guard = Guard()
        self._all_guards = {self._guard}  # Also those of the weights that come from other graphs.
        self._executables = 0
        self._revision = 0  # Counts the changes to nodes that were already there.
        self._skipped_streams = 0

    def _as_graph(self) -> Graph:
        return cast("Graph", self)

    def _locked(self) -> AbstractContextManager[object]:
        """Keeps other threads from every storage that this graph uses."""
        return combine(self._all_guards).held

    def _member(self, tensor: object) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise DataTypeError(f"expected a tensor, but got {one(type(tensor))}.")
        if tensor.graph is not self._as_graph():
            raise ArgumentError(f"{tensor} belongs to another graph.")
        if self._nodes[tensor._node.number : tensor._node.number + 1] != [tensor._node]:
            raise ArgumentError(f"{tensor} has left its graph: substitute replaced it, or its layer's call failed.")
        return tensor

    def _members(self, sources: object) -> list[Tensor]:
        if not isinstance(sources, Sequence):
            raise DataTypeError(f"expected a list of tensors, but got {one(type(sources))}.")
        return list(map(self._member, sources))

    def _begin_call(self, layer: Layer, name: str, sources: tuple[Tensor, ...]) -> Call:
        """Nodes belong to this call until the block of `_within` ends."""
        self._call = Call(layer, name, self._call, sources)
        self._calls.append(self._call)
        return self._call

    def _end_call(self, call: Call, results: tuple[Tensor, ...]) -> None:
        call.results = tuple(map(self._member, results))
        for number, result in enumerate(results if call.name else ()):
            self._layer_results.setdefault(f"{call.name}:{number}" if number else call.name, result)

    def _label(self, name: str, tensor: Tensor) -> None:
        """Enter `tensor` in `tensors`. It may have several names."""
        if self._labels.setdefault(text("label", name), tensor) is not tensor:
            raise ArgumentError(f"another tensor of the graph has the label {name!r}.")
        tensor._label = name

    def _axes(self) -> set[str]:
        """The names of the inputs' axes."""
        return {symbol.name for x in self._inputs.values() for symbol in map(dims.as_symbol, x.shape) if symbol}

    def _apply(self, operation: str, sources: Sequence[Tensor], settings: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return self._append(Node(0, operation, tuple(sources), settings, self._scope, self._training))

    def _append(self, node: Node, types: Sequence[TensorType] | None = None) -> tuple[Tensor, ...]:
        """Add `node`. Unless the `types` of its results are known, it is checked and they are inferred."""
        if (axes := node.named_axes()) and (unknown := axes - self._axes()):
            raise UnknownNameError(
                f"no input has the axis {listing(sorted(unknown))}. The named axes are {listing(sorted(self._axes()))}."
            )
        node.results = tuple(Tensor(self._as_graph(), node, result) for result in types or result_types(node))
        self._enter(node)
        return node.results

    def _leaf(self, kind: type[Tensor], operation: str, name: str, type: TensorType, payload: object = None) -> Tensor:
        node = Node(0, operation, (), {}, name, payload=payload)
        node.results = (kind(self._as_graph(), node, type),)
        self._enter(node)
        return node.results[0]

    def _enter(self, node: Node) -> None:
        with blaming(node.label):
            for result in node.results:
                check_shape(result.shape)
        node.number, node.stream, node.call = len(self._nodes), len(self._nodes) + self._skipped_streams, self._call
        self._nodes.append(node)

    def _arrange(self, nodes: list[Node]) -> None:
        """Have just `nodes`, in this order. Each keeps its random numbers."""
        self._nodes = nodes
        for number, node in enumerate(nodes):
            node.number = number
        self._settle_streams()

    def _settle_streams(self) -> None:
        """After nodes have been given the streams that they had elsewhere, keep later ones clear of those."""
        self._skipped_streams = max([0, *(node.stream + 1 - len(self._nodes) for node in self._nodes)])

    def _reserve_names(self, names: Iterable[str]) -> None:
        """Keep layers that are added later clear of each of `names`, and of the blocks that it lies in."""
        paths = (name.split(".", DEEPEST_BLOCK) for name in dict.fromkeys(names))
        self._layer_names |= {".".join(path[:length]): None for path in paths for length in range(len(path) + 1)}

    def _declare_state(self, name: str, shape: Sequence[Dim], dtype: DataType | str, init: Any) -> StateDeclaration:
        with blaming(name):
            sizes = lengths(shape)
            fixed = tuple(size for size in sizes if isinstance(size, int))
            if fixed != sizes:
                raise ShapeError(f"its shape would be {sizes}, but a named axis cannot size what outlives a run.")
            return StateDeclaration(
                name, fixed, DataType(dtype), first_values(init, name, fixed, DataType(dtype), self._seed)
            )

    def _new_weight(
        self, name: str, shape: Sequence[Dim], init: Any, dtype: DataType | str | None, statistic: bool = False
    ) -> Weight:
        packed = isinstance(init, QuantizedArray)
        declared = self._declare_state(name, shape, dtype or self._dtype, 0 if packed else init)
        weight = Weight(
            name, Storage(declared.shape, declared.dtype, declared.initial, self._guard), statistic=statistic
        )
        if packed:
            weight.write(weight.checked(init))
        return weight

    def _adopt_weight(self, weight: Weight) -> Parameter:
        """A weight is one parameter of a graph, under the name by which it came first."""
        if weight.identity not in self._adopted:
            stored = TensorType(weight.storage.shape, weight.storage.dtype)
            self._adopted[weight.identity] = self._adopt(self._parameters, Parameter, "parameter", weight, stored)
            self._all_guards.add(weight.storage.guard)
        return self._adopted[weight.identity]

    def _adopt_state(self, declared: StateDeclaration) -> Tensor:
        state: Tensor = self._adopt(self._states, Tensor, "state", declared, TensorType(declared.shape, declared.dtype))
        return state

    def _adopt(
        self,
        known: dict[str, Any],
        kind: type[Tensor],
        operation: str,
        payload: Weight | StateDeclaration,
        type: TensorType,
    ) -> Any:
        """This graph's tensor for `payload`, which may have come from another graph."""
        if payload.name not in known:
            known[payload.name] = self._leaf(kind, operation, payload.name, type, payload)
        elif known[payload.name]._node.payload is not payload:
            raise ArgumentError(
                f"the graph has another {operation} called {payload.name!r}. Give each layer or graph its own name."
            )
        return known[payload.name]

    @contextmanager
    def _within(self, scope: str, training: bool) -> Iterator[None]:
        """Add nodes for the layer called `scope`. If that fails, the graph is left as it was."""
        outer = self._scope, self._training, self._call
        tables: list[Any] = [self._inputs, self._outputs, self._parameters, self._states, self._assignments]
        tables += [self._adopted, self._labels, self._layer_results]
        nodes, calls, sizes = len(self._nodes), len(self._calls), [len(table) for table in tables]
        self._scope, self._training = scope, self._training and training
        try:
            yield
        except BaseException:
            del self._nodes[nodes:], self._calls[calls:]
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            raise
        finally:
            self._scope, self._training, self._call = outer
