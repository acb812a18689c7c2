"""A graph as a function of named inputs and initializers: state becomes inputs and outputs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from ferrule.core.dtypes import DataType, working_type
from ferrule.core.errors import ArgumentError
from ferrule.core.precision import Precision
from ferrule.graph.graph import Graph
from ferrule.graph.lowering import Lowering
from ferrule.graph.node import Node
from ferrule.ir.elementwise import cast
from ferrule.ir.function import Function
from ferrule.ir.leaves import Input
from ferrule.ir.value import TensorType, Value, originating
from ferrule.onnx.exporting import recurrent  # noqa: F401  (registers its rule)
from ferrule.onnx.exporting.layers import OPERATION_RULES
from ferrule.onnx.exporting.operators import Initializer
from ferrule.onnx.exporting.randomness import drawn
from ferrule.onnx.exporting.translation import translate
from ferrule.runtime.guards import Guard
from ferrule.runtime.storage import Storage

NEXT = ".next"
"""Ends the name of the output that holds a state's new value."""


@dataclass(frozen=True)
class Interface:
    """`function` takes `inputs` and gives `outputs`, in order. `names` are theirs and the initializers'."""

    function: Function
    inputs: dict[str, TensorType]
    outputs: list[str]
    names: set[str]


def interface_of(graph: Graph) -> Interface:
    """The graph's outputs in inference mode, with an operator in place of each node that has one."""
    guard = Guard()

    @cache
    def own(node: Node) -> Storage:
        return Storage(node.payload.shape, node.payload.dtype, node.payload.initial, guard)

    randomness = [Storage((), DataType.UINT64, lambda: np.zeros((), np.uint64), guard) for _ in range(3)]
    lowering = Lowering(graph, own, randomness, Precision.FLOAT32, {}, training=False)
    outputs = list(zip(graph.outputs, lowering.lower(list(graph.outputs.values())), strict=True))
    lowering.lower_assignments()
    lowering.find_axes()

    states = [(name, lowering.values[x]) for name, x in graph._states.items() if x in lowering.values]
    inputs = [(name, lowering.inputs[name]) for name in graph.inputs if name in lowering.inputs] + states
    outputs += [(name + NEXT, lowering.updates[x]) for name, x in states if x in lowering.updates]
    weights = dict(_initializers(lowering, {x.name for x in lowering.weights.values()} | dict(inputs + outputs).keys()))
    names = _distinct([*inputs, *((op.name, x) for x, op in weights.items()), *outputs])

    new = {x: op() for x, op in weights.items()}
    new |= {x: Input(number, x.type)() for number, (_, x) in enumerate(inputs)}
    for node in dict.fromkeys(tensor._node for tensor in lowering.values):
        with originating(node.label):
            new |= _as_operator(node, lowering)
    function = Function(tuple(x.type for _, x in inputs), (), tuple(x for _, x in outputs))
    return Interface(translate(function, new.get), {n: x.type for n, x in inputs}, [n for n, _ in outputs], names)


def _initializers(lowering: Lowering, taken: set[str]) -> Iterator[tuple[Value, Initializer]]:
    """The value of each weight, or of each part of a quantized one, with its initializer. Parts avoid `taken` names."""
    for value, weight in lowering.weights.items():
        if not (packed := weight.quantized):
            yield value, Initializer(weight.name, value.type, weight.storage.read, weight.trainable)
            continue
        for part, storage in packed._packing.parts(packed._storages).present().items():
            name, state = weight.name if part == "codes" else f"{weight.name}.{part}", lowering.state(storage)
            while part != "codes" and name in taken:
                name += "_"
            yield state, Initializer(name, state.type, storage.read, is_part=True)


def _distinct(named: list[tuple[str, Value]]) -> set[str]:
    """The names, of which none may stand for two values."""
    values: dict[str, Value] = {}
    for name, value in named:
        if values.setdefault(name, value) is not value:
            raise ArgumentError(
                f"two of the graph's inputs, outputs, parameters and states are called {name!r}, but an ONNX file "
                "knows each tensor by its name alone. Rename one."
            )
    return set(values)


def _as_operator(node: Node, lowering: Lowering) -> Mapping[Value, Value]:
    results = [lowering.values[tensor] for tensor in node.results]
    if node.operation == "random":
        return {results[0]: drawn(node.settings["distribution"], results[0].type, lowering.graph.seed, node.stream)}
    if node.operation not in OPERATION_RULES:
        return {}
    sources = (cast(x, working_type(x.dtype)) for x in map(lowering.values.__getitem__, node.sources))
    new = OPERATION_RULES[node.operation](results[0], *sources, **node.settings) or ()
    pairs = zip(results, new if isinstance(new, tuple) else [new], strict=False)
    return {old: cast(value, old.dtype) for old, value in pairs}
