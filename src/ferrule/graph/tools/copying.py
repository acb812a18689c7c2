"""Adding one graph's nodes to another: `Graph.copy`, `Graph.extract` and inlining."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.core import dims
from ferrule.core.arguments import text
from ferrule.core.dims import Dim, Symbol, Symbolic
from ferrule.core.dtypes import DataType
from ferrule.core.errors import ArgumentError, DataTypeError, ShapeError, UnknownNameError, blaming, listing
from ferrule.graph.descriptors import TensorDescriptor
from ferrule.graph.graph import Graph
from ferrule.graph.layer import Layer
from ferrule.graph.node import Call, Node, nodes_that_run
from ferrule.graph.recorded import RecordedLayer, kind_of, label_of
from ferrule.graph.tensor import Tensor, apply, graph_of, tensors
from ferrule.graph.weight import Weight


class _Replay:
    """Adds nodes of `source` to `target`, sharing weights. `twins` maps each tensor to its counterpart."""

    def __init__(self, source: Graph, target: Graph, prefix: str = "") -> None:
        self.source, self.target, self._prefix = source, target, prefix
        self.twins: dict[Tensor, Tensor] = {}
        self.sizes: dict[Symbol, Dim] = {}
        self.added: dict[Node, Node] = {}

    def add(self, nodes: Iterable[Node]) -> None:
        """Add `nodes`, and all that the source records about them. A tensor that has a twin already keeps it."""
        for node in nodes:
            with blaming(self.named(node.label)):
                for result, twin in zip(node.results, self._results(node), strict=True):
                    self.twins.setdefault(result, twin)
        for state, value in self.source._assignments.items():
            if state._node in self.added:
                self.target.assign(self.twins[state], self.twins[value])
        for label, tensor in self.source._labels.items():
            if tensor in self.twins and self.named(label) not in self.target._labels:
                self.target._label(self.named(label), self.twins[tensor])
        self._add_calls()
        self.target._reserve_names(node.name for node in self.added.values())

    def keep_random_numbers(self) -> None:
        """Let each node draw what it draws in the source, wherever it stands now."""
        for node, twin in self.added.items():
            twin.stream = node.stream
        self.target._settle_streams()

    def named(self, name: str) -> str:
        return ".".join(filter(None, [self._prefix, name]))

    def _weight(self, weight: Weight) -> Weight:
        return weight.renamed(self.named(weight.name)) if self._prefix else weight

    def _layer(self, call: Call) -> Layer:
        return call.layer

    def _results(self, node: Node) -> tuple[Tensor, ...]:
        target, count = self.target, len(self.target._nodes)
        match node.operation:
            case "input":
                results: tuple[Tensor, ...] = (target.input(node.name, node.results[0].descriptor),)
            case "parameter":
                results = (target._adopt_weight(self._weight(node.payload)),)
            case "state":
                declared = replace(node.payload, name=self.named(node.name)) if self._prefix else node.payload
                results = (target._adopt_state(declared),)
            case _:
                results = self._operation(node)
        if len(target._nodes) > count or node.operation == "state":  # A weight may be in the target already.
            self.added[node] = results[0]._node
        return results

    def _operation(self, node: Node) -> tuple[Tensor, ...]:
        twin = replace(
            node,
            sources=tuple(self.twins[source] for source in node.sources),
            settings={key: _resized(setting, self.sizes) for key, setting in node.settings.items()},
            name=self.named(node.name) or self.target._scope,
            training=node.training and self.target._training,
        )
        unchanged = not (self.sizes and node.named_axes()) and all(
            old._type == new._type for old, new in zip(node.sources, twin.sources, strict=True)
        )
        return self.target._append(twin, [result._type for result in node.results] if unchanged else None)

    def _add_calls(self) -> None:
        used = {node.call for node in self.added}
        for call in reversed(self.source._calls):  # Children come after their parents.
            if call in used or all(x in self.twins for x in (*call.sources, *call.results)):
                used |= {call, call.parent}
        calls: dict[Call | None, Call | None] = {None: self.target._call}
        for call in self.source._calls:
            if call in used:
                twin = Call(self._layer(call), self.named(call.name), calls[call.parent], self._kept(call.sources))
                self.target._calls.append(twin)
                self.target._end_call(twin, self._kept(call.results))
                calls[call] = twin
        for node, added in self.added.items():
            added.call = calls[node.call]

    def _kept(self, originals: Iterable[Tensor]) -> tuple[Tensor, ...]:
        return tuple(self.twins[x] for x in originals if x in self.twins)


class _Copy(_Replay):
    """Gives the target weights of its own. The source's layers would not use those, so records stand for them."""

    def __init__(self, source: Graph, target: Graph) -> None:
        super().__init__(source, target)
        self._records: dict[int, Layer] = {}

    def _weight(self, weight: Weight) -> Weight:
        return weight.copied(self.target._guard)

    def _layer(self, call: Call) -> Layer:
        layer = call.layer
        record = RecordedLayer(kind_of(layer), call.name, label_of(layer), layer.is_debugging_enabled)
        return self._records.setdefault(id(layer), record)


def _resized(setting: Any, sizes: Mapping[Symbol, Dim]) -> Any:
    if isinstance(setting, Symbolic):
        return dims.substitute(setting, sizes)
    return tuple(_resized(item, sizes) for item in setting) if sizes and isinstance(setting, tuple) else setting


def _needed(graph: Graph, outputs: Iterable[Tensor], given: Mapping[Tensor, object]) -> list[Node]:
    """The nodes that `outputs` need, short of `given`, with the inputs first."""
    nodes = nodes_that_run(outputs, graph._assignments, given)
    # An input may be needed just for the size of an axis.
    inputs = [*given, *(node.results[0] for node in nodes if node.operation == "input")]
    for axis in sorted({axis for node in nodes for axis in node.named_axes()}):
        if not any(Symbol(axis).dim in x.shape for x in inputs):
            inputs.append(next(x for x in graph._inputs.values() if Symbol(axis).dim in x.shape))
            nodes.add(inputs[-1]._node)
    return sorted(nodes, key=lambda node: (node.operation != "input", node.number))


def _finish(replay: _Replay, outputs: Mapping[str, Tensor]) -> Graph:
    replay.keep_random_numbers()
    for name, tensor in outputs.items():
        replay.target.output(name, replay.twins[tensor])
    return replay.target


def copy(graph: Graph) -> Graph:
    replay = _Copy(graph, Graph(seed=graph.seed, dtype=graph._dtype))
    with graph._locked():
        replay.add(graph._nodes)
    return _finish(replay, graph._outputs)


def extract(graph: Graph, outputs: object, inputs: object) -> Graph:
    results, cuts = _by_name(graph, "output", outputs), _by_name(graph, "input", {} if inputs is None else inputs)
    if not results:
        raise ArgumentError("there is nothing to extract: outputs is empty.")
    replay = _Replay(graph, Graph(seed=graph.seed, dtype=graph._dtype))
    for name, tensor in cuts.items():
        if tensor in replay.twins:
            raise ArgumentError(f"inputs holds {tensor} twice.")
        replay.twins[tensor] = replay.target.input(name, _as_input(tensor))
    replay.add(_needed(graph, results.values(), replay.twins))
    return _finish(replay, results)


def _as_input(tensor: Tensor) -> TensorDescriptor:
    """A length that was computed from named axes becomes an axis of its own, named by its formula."""
    shape = [length if isinstance(length, int) else str(length) for length in tensor.shape]
    return TensorDescriptor(shape, tensor.dtype, sequence_lengths=tensor.descriptor.sequence_lengths)


def _by_name(graph: Graph, role: str, chosen: object) -> dict[str, Tensor]:
    """Tensors by name, from a mapping, or from one or more tensors or names in `Graph.tensors`."""
    if isinstance(chosen, Mapping):
        return {text(f"the name of an {role}", name): graph._tensor(item) for name, item in chosen.items()}
    declared = {tensor: name for name, tensor in graph._outputs.items()}
    found: dict[str, Tensor] = {}
    for item in chosen if isinstance(chosen, list | tuple) else [chosen]:
        tensor = graph._tensor(item)
        name = item if isinstance(item, str) else declared.get(tensor, tensor.label)
        if found.setdefault(name, tensor) is not tensor:
            raise ArgumentError(f"two {role}s would be called {name!r}. Pass a mapping from names to tensors.")
    return found


def inline(graph: Graph, inputs: Mapping[str, Any], name: str | None, training: bool) -> dict[str, Tensor]:
    if not graph._outputs:
        raise ArgumentError("a graph needs outputs to be inlined. Declare them with Graph.output.")
    declared = {key: graph.inputs[key] for key in inputs}
    target = graph_of(*inputs.values())
    if target is graph:
        raise ArgumentError("a graph cannot be inlined in itself. Inline what its extract method returns.")
    nodes = _needed(graph, graph._outputs.values(), dict.fromkeys(declared.values()))
    if missing := [node.name for node in nodes if node.operation == "input"]:
        raise UnknownNameError(f"input {listing(missing)} is missing. The inlined graph's outputs need it.")

    prefix = "" if name is None else ".".join(filter(None, [target._scope, text("name", name)]))
    replay = _Replay(graph, target, prefix)
    with target._within(prefix or target._scope, training):
        for key, given in zip(inputs, tensors(*inputs.values()), strict=True):
            with target._within(replay.named(key), training), blaming(replay.named(key)):
                replay.twins[declared[key]] = _fitted(given, declared[key], replay.sizes)
        replay.sizes = {axis: size for axis, size in replay.sizes.items() if size != axis.dim}
        replay.add(nodes)
    return {key: replay.twins[tensor] for key, tensor in graph._outputs.items()}


def _fitted(given: Tensor, declared: Tensor, sizes: dict[Symbol, Dim]) -> Tensor:
    """`given` with the type of the input that it stands for. It tells `sizes` the length of each new axis.

    The result is a tensor of its own, so that a gradient with respect to it leaves out other uses of `given`.
    """
    have, want = given.dtype, declared.dtype
    lossless = want is not DataType.BOOL and not have.is_float and np.can_cast(have.numpy, want.numpy)
    if not (have is want or lossless or (have.is_float and want.is_float)):
        raise DataTypeError(f"expected {want} values, but got {have}. Convert them with astype.")
    if given.ndim != declared.ndim:
        raise ShapeError(f"expected shape {declared.shape}, but got {given.shape}.")
    shape = tuple(
        sizes.setdefault(axis, length) if (axis := dims.as_symbol(extent)) else extent
        for extent, length in zip(declared.shape, given.shape, strict=True)
    )
    return apply("assume_shape", given if have is want else given.astype(want), shape=shape)
